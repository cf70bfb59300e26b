//! A directory through which ranks talk, whether they are threads or processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::eventually;

pub struct Meeting {
    directory: PathBuf,
    rank: usize,
    world: usize,
    rounds: AtomicUsize,
}

pub fn has_succeeded(directory: &Path, rank: usize) -> bool {
    directory.join(format!("passed.{rank}")).exists()
}

impl Meeting {
    pub fn new(directory: &Path, rank: usize, world: usize) -> Self {
        Self { directory: directory.to_owned(), rank, world, rounds: AtomicUsize::new(0) }
    }

    fn post(&self, topic: &str, bytes: &[u8]) {
        let draft = self.directory.join(format!("draft.{}", self.rank));
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.directory.join(format!("{topic}.{}", self.rank))).unwrap();
    }

    pub fn share(&self, ours: &[u8]) -> Vec<Vec<u8>> {
        let round = self.rounds.fetch_add(1, Ordering::Relaxed).to_string();
        self.post(&round, ours);
        let from = |rank| {
            let path = self.directory.join(format!("{round}.{rank}"));
            let failed = self.directory.join(format!("failed.{rank}"));
            eventually("the other ranks arrive", || Ok(path.exists() || failed.exists())).unwrap();
            fs::read(path).unwrap_or_else(|_| panic!("rank {rank} has failed"))
        };
        (0..self.world).map(from).collect()
    }

    pub fn report_success(&self) {
        self.post("passed", &[]);
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.post("failed", &[]);
        }
    }
}
