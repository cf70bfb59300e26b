//! Runs a test's body in new processes, which may be NCCL ranks sharing one GPU.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ebbtide::{CommId, Communicator, Runtime};

use crate::{Outcome, on_gpu};

const PATIENCE: Duration = Duration::from_secs(40);

pub struct Process {
    pub rank: usize,
    pub world: usize,
    /// Shared by the test's processes.
    pub folder: PathBuf,
}

pub fn uses_p2p() -> bool {
    env::var("TEST_TRANSPORT").is_ok_and(|transport| transport == "p2p")
}

/// `body` must be a closure written in the test itself: its type gives the test's name.
pub fn in_processes(
    world: usize,
    variables: &[(&str, &OsStr)],
    body: impl FnOnce(&Process) -> Outcome,
) -> Outcome {
    if let (Ok(rank), Some(folder)) = (env::var("TEST_RANK"), env::var_os("TEST_FOLDER")) {
        let (rank, folder) = (rank.parse()?, PathBuf::from(folder));
        let process = Process { rank, world, folder };
        body(&process)?;
        return process.post(&format!("passed-{rank}"), &[]);
    }

    let closure = std::any::type_name_of_val(&body).trim_end_matches("::{{closure}}");
    let (_crate, test) = closure.split_once("::").ok_or("the body has no path")?;
    let folder = tempfile::tempdir()?;
    let mut children = Vec::new();
    for rank in 0..world {
        let mut child = Command::new(env::current_exe()?);
        child.args([test, "--exact", "--include-ignored", "--nocapture"]);
        child.env("TEST_RANK", rank.to_string()).env("TEST_FOLDER", folder.path());
        match uses_p2p() {
            true => child.env("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
            // NCCL takes them for two machines.
            false => child.env("NCCL_HOSTID", format!("test-host-{rank}")),
        };
        child.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
        children.push(child.envs(variables.iter().copied()).stdout(Stdio::null()).spawn()?);
    }
    for (rank, mut child) in children.into_iter().enumerate() {
        let status = wait_for(|| child.try_wait().ok().flatten());
        _ = child.kill();
        let passed = folder.path().join(format!("passed-{rank}")).exists();
        assert!(passed && child.wait()?.success(), "rank {rank} ended with {status:?}");
    }
    Ok(())
}

impl Process {
    /// On a GPU of its own, if there are enough.
    pub fn open(&self) -> Outcome<Runtime> {
        Ok(on_gpu().device(self.rank % ebbtide::cuda::device_count()?).open()?)
    }

    pub fn join(&self, runtime: &Runtime, name: &str) -> Outcome<Communicator> {
        if self.rank == 0 {
            self.post(name, &CommId::new(runtime)?.to_bytes())?;
        }
        let id = CommId::from_bytes(self.fetch(name)?[..].try_into()?);
        Ok(Communicator::join(runtime, id, self.rank, self.world)?)
    }

    /// Waits for every process, without using the GPU.
    pub fn meet(&self, place: &str) -> Outcome {
        self.post(&format!("{place}-{}", self.rank), &[])?;
        (0..self.world).try_for_each(|rank| self.fetch(&format!("{place}-{rank}")).map(drop))
    }

    pub fn post(&self, name: &str, contents: &[u8]) -> Outcome {
        let draft = self.folder.join(format!("draft-{}", self.rank));
        fs::write(&draft, contents)?;
        Ok(fs::rename(draft, self.folder.join(name))?)
    }

    pub fn fetch(&self, name: &str) -> Outcome<Vec<u8>> {
        let contents = wait_for(|| fs::read(self.folder.join(name)).ok());
        Ok(contents.ok_or(format!("no process posted {name}"))?)
    }
}

fn wait_for<T>(mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let answer = ask();
        if answer.is_some() || started.elapsed() > PATIENCE {
            return answer;
        }
        thread::sleep(Duration::from_millis(2));
    }
}
