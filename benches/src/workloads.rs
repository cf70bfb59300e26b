//! What is played: recorded traces, and generated loads on streams, threads, holes and lifetimes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ebbtide_trace::{Op, Recording};
use fastrand::Rng;
use serde::Serialize;

use crate::script::{Block, Recorder, Script};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A family of workloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// PyTorch memory snapshots, each played on one stream.
    Traces,
    /// Several streams, driven by one thread.
    Streams,
    /// Eight threads, each with a stream.
    Threads,
    /// Small requests among 100 and among 100,000 holes.
    Holes,
    /// Blocks that outlive their neighbours: small ones between large ones, and at random.
    Lifetimes,
}

/// One script for each thread.
#[derive(Debug)]
pub struct Workload {
    /// The name in the report.
    pub name: String,
    pub(crate) family: Family,
    pub(crate) scripts: Vec<Script>,
}

impl Workload {
    /// The calls of a PyTorch memory snapshot, followed by a free of each block that it leaves.
    pub fn from_trace(path: &Path) -> Result<Self> {
        let trace = Recording::open(path).and_then(|recording| recording.trace(None));
        let trace = trace.with_context(|| format!("cannot play {}", path.display()))?;
        let mut recorder = Recorder::default();
        let mut live: Vec<Option<Block>> = (0..trace.slots).map(|_| None).collect();
        for op in trace.ops {
            match op {
                Op::Allocate { slot, bytes, .. } => {
                    live[slot as usize] = Some(recorder.allocate(bytes, 0))
                }
                Op::Free { slot } => recorder.free_all(live[slot as usize].take()),
            }
        }
        recorder.free_all(live.into_iter().flatten());
        ensure!(recorder.recorded() > 0, "{} has no allocations", path.display());
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let name = file.trim_end_matches(".gz").trim_end_matches(".pickle");
        Ok(Self::new(name, Family::Traces, vec![recorder.finish()]))
    }

    /// The generated workloads of `family`. They are the same on every run.
    pub fn generated(family: Family) -> Vec<Self> {
        match family {
            Family::Traces => Vec::new(),
            Family::Streams => vec![Self::turns(4), Self::hand_over()],
            Family::Threads => vec![Self::threads(8)],
            Family::Holes => vec![Self::holes(100), Self::holes(100_000)],
            Family::Lifetimes => vec![
                Self::survivors("survivors", |_| 4 * KIB),
                Self::survivors("mixed_survivors", |rng| size(rng, 256, 4 * MIB)),
                Self::random_lifetimes(),
            ],
        }
    }

    /// Streams take turns at a burst of blocks. An allocator with a pool for each stream keeps every burst.
    fn turns(streams: u8) -> Self {
        let (mut recorder, mut rng) = (Recorder::default(), Rng::with_seed(1));
        for stream in (0..streams).cycle().take(32) {
            let mut burst: Vec<_> = (0..256)
                .map(|_| recorder.allocate(size(&mut rng, 4 * KIB, 64 * MIB), stream))
                .collect();
            rng.shuffle(&mut burst);
            recorder.free_all(burst);
        }
        Self::new(&format!("{streams}_streams"), Family::Streams, vec![recorder.finish()])
    }

    /// One stream allocates each block, and a second one uses it last.
    fn hand_over() -> Self {
        let (mut recorder, mut rng) = (Recorder::default(), Rng::with_seed(2));
        churn(&mut recorder, 4096, 64, |recorder| {
            let mut block = recorder.allocate(size(&mut rng, 4 * KIB, 64 * MIB), 0);
            recorder.hand_over(&mut block, 1);
            block
        });
        Self::new("hand_over", Family::Streams, vec![recorder.finish()])
    }

    fn threads(count: u8) -> Self {
        let script = |stream| {
            let (mut recorder, mut rng) = (Recorder::default(), Rng::with_seed(u64::from(stream)));
            churn(&mut recorder, 8192, 64, |recorder| {
                recorder.allocate(size(&mut rng, 512, 16 * MIB), stream)
            });
            recorder.finish()
        };
        Self::new(&format!("{count}_threads"), Family::Threads, (0..count).map(script).collect())
    }

    /// The same timed calls for every `count`, in a heap where live blocks keep `count` holes apart.
    fn holes(count: usize) -> Self {
        let small =
            |recorder: &mut Recorder, rng: &mut Rng| recorder.allocate(size(rng, 512, 16 * KIB), 0);
        let (mut recorder, mut rng) = (Recorder::default(), Rng::with_seed(3));
        let (holes, walls): (Vec<_>, Vec<_>) =
            (0..count).map(|_| (small(&mut recorder, &mut rng), recorder.allocate(512, 0))).unzip();
        // These two orders keep the untimed parts linear for an allocator with a sorted free list.
        recorder.free_all(holes.into_iter().rev());
        let start = recorder.recorded();
        let mut rng = Rng::with_seed(4);
        churn(&mut recorder, 1024, 32, |recorder| small(recorder, &mut rng));
        let timed = start..recorder.recorded();
        recorder.free_all(walls);
        Self::new(&format!("{count}_holes"), Family::Holes, vec![recorder.finish_timing(timed)])
    }

    /// A small block outlives each large one, and then one request wants all that the large ones had.
    fn survivors(name: &str, small: fn(&mut Rng) -> u64) -> Self {
        const PAIRS: u64 = 160;
        const LARGE: u64 = 12 * MIB;
        let (mut recorder, mut rng) = (Recorder::default(), Rng::with_seed(6));
        let (large, survivors): (Vec<_>, Vec<_>) = (0..PAIRS)
            .map(|_| (recorder.allocate(LARGE, 0), recorder.allocate(small(&mut rng), 0)))
            .unzip();
        recorder.free_all(large);
        let whole = recorder.allocate(PAIRS * LARGE, 0);
        recorder.free(whole);
        recorder.free_all(survivors);
        Self::new(name, Family::Lifetimes, vec![recorder.finish()])
    }

    /// A thousand blocks of all sizes, replaced at random.
    fn random_lifetimes() -> Self {
        let (mut recorder, mut rng) = (Recorder::default(), Rng::with_seed(7));
        churn(&mut recorder, 20_000, 1000, |recorder| {
            recorder.allocate(size(&mut rng, 256, 64 * MIB), 0)
        });
        Self::new("random_lifetimes", Family::Lifetimes, vec![recorder.finish()])
    }

    /// The calls in one pass, over all threads.
    pub fn operations(&self) -> usize {
        self.scripts.iter().map(|script| script.pass.len()).sum()
    }

    /// The most requested bytes that are live at once. With threads, the sum of their peaks.
    pub fn peak_live_bytes(&self) -> u64 {
        self.scripts.iter().map(|script| script.peak_live_bytes).sum()
    }

    pub(crate) fn streams(&self) -> usize {
        self.scripts.iter().map(|script| script.streams).max().unwrap_or(1)
    }

    fn new(name: &str, family: Family, scripts: Vec<Script>) -> Self {
        Self { name: name.to_owned(), family, scripts }
    }
}

/// Makes `count` blocks, and frees a random one whenever `window` are live.
fn churn(
    recorder: &mut Recorder,
    count: usize,
    window: usize,
    mut make: impl FnMut(&mut Recorder) -> Block,
) {
    let (mut live, mut rng) = (Vec::new(), Rng::with_seed(5));
    for _ in 0..count {
        live.push(make(recorder));
        if live.len() == window {
            recorder.free(live.swap_remove(rng.usize(..window)));
        }
    }
    recorder.free_all(live);
}

/// A size between two powers of two, with each doubling equally likely.
fn size(rng: &mut Rng, least: u64, most: u64) -> u64 {
    let floor = 1 << rng.u32(least.ilog2()..most.ilog2());
    rng.u64(floor..2 * floor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timed_calls_are_the_same_among_few_and_many_holes() {
        let calls = |count| {
            let script = Workload::holes(count).scripts.remove(0);
            assert_eq!((script.setup.len(), script.teardown.len()), (3 * count, count));
            script
                .pass
                .iter()
                .map(|operation| (operation.kind, operation.bytes))
                .collect::<Vec<_>>()
        };
        assert_eq!(calls(100), calls(1000));
    }
}
