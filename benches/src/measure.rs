//! Times one allocator on one workload.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

use crate::Workload;
use crate::allocators::Allocator;
use crate::script::{Operation, Script};
use crate::spread::Spread;

/// An allocator that is slower than this at laying out a heap is reported, not waited for.
const UNTIMED_LIMIT: Duration = Duration::from_secs(4);
const MOST_WARM_PASSES: usize = 200;

/// How long to measure.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// How many times a workload is played on a new, empty allocator.
    pub first_passes: usize,
    /// Warm passes go on until they have taken this long, and until `settled_passes`.
    pub warm_time: Duration,
    /// The settled peak is read after this many passes, however fast the allocator is.
    pub settled_passes: usize,
}

/// One allocator's figures on one workload.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Measurement {
    /// The peak of the first pass, by the allocator's own count.
    pub peak_reserved_bytes: u64,
    /// The peak over the first `settled_passes` passes.
    pub settled_peak_reserved_bytes: u64,
    /// The same number for every allocator but a preset one, which has 1.
    pub settled_passes: usize,
    /// The peak over all passes, of which a faster allocator makes more.
    pub warm_peak_reserved_bytes: u64,
    /// The allocator's own count at the end of the first pass.
    pub end_reserved_bytes: u64,
    /// The fall in the device's free memory from before opening to the end of the first pass.
    pub driver_bytes: Option<u64>,
    /// The time to open the allocator and its streams, which is not part of the first pass.
    pub open_ms: f64,
    /// The median of `first_passes_ms`.
    pub first_pass_ms: f64,
    /// Their lower and upper quartile.
    pub first_pass_ms_quartiles: [f64; 2],
    /// The time of each first pass.
    pub first_passes_ms: Vec<f64>,
    /// The median warm pass, divided by its operations. With threads, wall time over all their operations.
    pub warm_ns_per_op: f64,
    /// The same for the lower and the upper quartile.
    pub warm_ns_per_op_quartiles: [f64; 2],
    /// The same for the fastest and the slowest warm pass.
    pub warm_ns_per_op_range: [f64; 2],
    /// How many warm passes were timed.
    pub warm_passes: usize,
}

/// Measures the allocators that `open` makes. `free_bytes` asks the driver, if there is one.
pub fn measure<A: Allocator>(
    workload: &Workload,
    effort: Effort,
    open: impl Fn() -> Result<A>,
    free_bytes: impl Fn() -> Result<Option<u64>>,
) -> Result<Measurement> {
    let mut first_passes_ms = Vec::new();
    for _ in 1..effort.first_passes {
        let first = with_players(workload, open()?, |allocator, players| pass(allocator, players))?;
        first_passes_ms.push(milliseconds(first));
    }

    let free_before = free_bytes()?;
    let opening = Instant::now();
    let allocator = open()?;
    let open_ms = milliseconds(opening.elapsed());
    with_players(workload, allocator, |allocator, players| {
        first_passes_ms.push(milliseconds(pass(allocator, players)?));
        let reserved = allocator.reserved()?;
        let driver_bytes =
            free_before.zip(free_bytes()?).map(|(before, now)| before.saturating_sub(now));

        let mut peaks = vec![reserved.peak];
        let (mut warm, warming) = (Vec::new(), Instant::now());
        while warm.len() < (effort.settled_passes - 1).max(3)
            || (warm.len() < MOST_WARM_PASSES && warming.elapsed() < effort.warm_time)
        {
            warm.push(pass(allocator, players)?.as_nanos() as f64 / workload.operations() as f64);
            peaks.push(allocator.reserved()?.peak);
        }

        let (first_ms, warm_ns) = (Spread::of(&first_passes_ms), Spread::of(&warm));
        Ok(Measurement {
            peak_reserved_bytes: reserved.peak,
            settled_peak_reserved_bytes: peaks[effort.settled_passes - 1],
            settled_passes: effort.settled_passes,
            warm_peak_reserved_bytes: allocator.reserved()?.peak,
            end_reserved_bytes: reserved.now,
            driver_bytes,
            open_ms,
            first_pass_ms: first_ms.median,
            first_pass_ms_quartiles: first_ms.quartiles,
            first_passes_ms,
            warm_ns_per_op: warm_ns.median,
            warm_ns_per_op_quartiles: warm_ns.quartiles,
            warm_ns_per_op_range: warm_ns.range,
            warm_passes: warm.len(),
        })
    })
}

/// One thread's script, and the blocks that it holds.
struct Player<'a, A: Allocator> {
    script: &'a Script,
    slots: Vec<A::Slot>,
}

impl<'a, A: Allocator> Player<'a, A> {
    /// Plays the script's setup. Every later call must be given the same `allocator`.
    fn start(allocator: &A, script: &'a Script) -> Result<Self> {
        let mut player =
            Self { script, slots: (0..script.slots).map(|_| A::Slot::default()).collect() };
        player.play_untimed(allocator, &script.setup).context("the setup failed")?;
        Ok(player)
    }

    fn play_untimed(&mut self, allocator: &A, operations: &[Operation]) -> Result<()> {
        let start = Instant::now();
        operations.chunks(256).try_for_each(|chunk| {
            ensure!(
                start.elapsed() < UNTIMED_LIMIT,
                "{} calls took over {UNTIMED_LIMIT:?}",
                operations.len()
            );
            self.play(allocator, chunk)
        })
    }

    fn timed_pass(&mut self, allocator: &A) -> Result<(Instant, Instant)> {
        let start = Instant::now();
        self.play(allocator, &self.script.pass)?;
        Ok((start, Instant::now()))
    }

    fn play(&mut self, allocator: &A, operations: &[Operation]) -> Result<()> {
        // SAFETY: this module plays the setup, whole passes and the teardown in that order, and stops at an error.
        unsafe { allocator.play(operations, &mut self.slots) }
    }
}

/// Runs `body` between the workload's setup and its teardown, and closes the allocator whatever happens.
fn with_players<A: Allocator, R>(
    workload: &Workload,
    allocator: A,
    body: impl FnOnce(&A, &mut [Player<A>]) -> Result<R>,
) -> Result<R> {
    let players: Result<Vec<_>> =
        workload.scripts.iter().map(|script| Player::start(&allocator, script)).collect();
    let outcome = players.and_then(|mut players| {
        let outcome = body(&allocator, &mut players)?;
        for player in &mut players {
            player
                .play_untimed(&allocator, &player.script.teardown)
                .context("the teardown failed")?;
        }
        Ok(outcome)
    });
    let closed = allocator.close();
    outcome.and_then(|outcome| closed.map(|()| outcome))
}

/// The host's time from the first thread's first call to the last thread's last, and then to wait
/// for the device. An allocator may put work off until that wait, so it counts.
fn pass<A: Allocator>(allocator: &A, players: &mut [Player<A>]) -> Result<Duration> {
    let spans = match players {
        [player] => vec![player.timed_pass(allocator)?],
        _ => pass_on_threads(allocator, players)?,
    };
    let waiting = Instant::now();
    allocator.synchronize()?;
    let wait = waiting.elapsed();
    let (starts, ends): (Vec<_>, Vec<_>) = spans.into_iter().unzip();
    let (start, end) =
        starts.iter().min().zip(ends.iter().max()).context("the workload has no script")?;
    Ok(*end - *start + wait)
}

fn pass_on_threads<A: Allocator>(
    allocator: &A,
    players: &mut [Player<A>],
) -> Result<Vec<(Instant, Instant)>> {
    let absent = AtomicUsize::new(players.len());
    let run = |player: &mut Player<A>| {
        let bound = allocator.bind_thread();
        // A sleeping barrier wakes its threads so far apart that short passes would hardly overlap.
        absent.fetch_sub(1, Ordering::Relaxed);
        while absent.load(Ordering::Relaxed) > 0 {
            thread::yield_now();
        }
        bound.and_then(|()| player.timed_pass(allocator))
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            players.iter_mut().map(|player| scope.spawn(|| run(player))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
            .collect()
    })
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
