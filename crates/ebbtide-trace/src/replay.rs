//! Plays a recorded history through the real allocator.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use ebbtide::{Buffer, Runtime, Stats, Stream};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::trace::{self, Op, Trace};
use crate::units::Bytes;
use crate::{Recording, Sample, timeline};

const JSON_VERSION: u32 = 1;
/// PyTorch's own stream pools hold this many. Beyond it, recorded streams share.
const MOST_STREAMS: usize = 128;
/// One part in this many of the recorded peak is enough to skew the comparison.
const NOTICEABLE: u64 = 10;

/// What ebbtide reserves for a recorded job. It displays as a report, and serialises as JSON.
///
/// ```
/// use ebbtide::{BackendKind, Runtime};
///
/// let recording = ebbtide_trace::Recording::open("tests/snapshots/healthy.pickle.gz")?;
/// let replay = recording.replay(&Runtime::builder().backend(BackendKind::Sim).open()?, None)?;
/// assert!(replay.peak_reserved_bytes >= replay.peak_live_bytes);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Replay {
    /// The version of the JSON form.
    pub version: u32,
    /// The backend that it ran on.
    pub backend: String,
    /// The name of the device that it ran on.
    pub device_name: String,
    /// The ordinal of the recorded device.
    pub device: u32,
    /// The blocks allocated in one pass, older ones included.
    pub allocations: u64,
    /// How many of them were older than the history.
    pub older_blocks: u64,
    /// The most requested bytes alive at once.
    pub peak_live_bytes: u64,
    /// The most that ebbtide reserved in the first pass.
    pub peak_reserved_bytes: u64,
    /// How many times the history was played.
    pub passes: u32,
    /// The most that ebbtide reserved in any pass.
    pub settled_peak_reserved_bytes: u64,
    /// The allocator that the recording came from.
    pub recorded_by: &'static str,
    /// The most that it reserved.
    pub recorded_peak_reserved_bytes: u64,
    /// The pages that ebbtide mapped again elsewhere in the first pass.
    pub pages_moved: u64,
    /// How often the last pass went to the driver for a page: to take one, to map one again
    /// elsewhere, or to give one back. Zero once the heap has settled.
    pub last_pass_driver_calls: u64,
    /// The first pass's time, which includes taking memory from the backend.
    pub first_pass_ms: f64,
    /// The last pass's time for each allocation or free.
    pub ns_per_op: f64,
    /// Why the figures may mislead, and what was not played.
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub(crate) recorded_timeline: Vec<Sample>,
    #[serde(skip)]
    pub(crate) reserved_timeline: Vec<u64>,
}

impl Replay {
    /// The passes of [`Recording::replay`]: one on an empty heap, and one warm.
    pub const DEFAULT_PASSES: NonZeroU32 = NonZeroU32::new(2).unwrap();
}

impl Recording {
    /// Plays one device's [`Trace`] on `runtime` twice: once for memory, and again, warm, for time.
    ///
    /// The runtime should be new, since whatever it holds counts towards the peak.
    pub fn replay(&self, runtime: &Runtime, device: Option<u32>) -> Result<Replay> {
        self.replay_passes(runtime, device, Replay::DEFAULT_PASSES)
    }

    /// As [`Recording::replay`], with any number of passes, to show where the peak settles.
    pub fn replay_passes(
        &self,
        runtime: &Runtime,
        device: Option<u32>,
        passes: NonZeroU32,
    ) -> Result<Replay> {
        let (ordinal, device) = self.device(device)?;
        let ledger = Ledger::new(device);
        let trace = trace::flatten(&ledger, ordinal);
        let recorded_timeline = timeline::of_ledger(&ledger);
        let mut player = Player::new(runtime, &trace)?;

        runtime.reset_peaks();
        let at_start = runtime.stats();
        let (mut first_pass, mut played, mut reserved_timeline) = (Duration::ZERO, 0, Vec::new());
        for until in stretch_ends(&trace, &recorded_timeline) {
            first_pass += player.play(&trace.ops[played..until])?;
            reserved_timeline.push(runtime.stats().reserved_bytes);
            played = until;
        }
        let after_first = runtime.stats();

        let (mut last_pass, mut before_last) = (first_pass, at_start);
        for _ in 1..passes.get() {
            player.blocks.fill_with(|| None);
            runtime.synchronize().map_err(Error::Replay)?;
            before_last = runtime.stats();
            last_pass = player.play(&trace.ops)?;
        }
        let at_end = runtime.stats();

        Ok(Replay {
            version: JSON_VERSION,
            backend: runtime.device().backend.to_string(),
            device_name: runtime.device().name.clone(),
            device: ordinal,
            allocations: trace.allocations,
            older_blocks: trace.older_blocks,
            peak_live_bytes: trace.peak_live_bytes,
            peak_reserved_bytes: after_first.peak_reserved_bytes,
            passes: passes.get(),
            settled_peak_reserved_bytes: at_end.peak_reserved_bytes,
            recorded_by: self.producer(),
            recorded_peak_reserved_bytes: trace.recorded_peak_reserved_bytes,
            pages_moved: after_first.pages_moved - at_start.pages_moved,
            last_pass_driver_calls: page_calls(&at_end) - page_calls(&before_last),
            first_pass_ms: first_pass.as_secs_f64() * 1e3,
            ns_per_op: match trace.ops.len() {
                0 => 0.0,
                ops => last_pass.as_nanos() as f64 / ops as f64,
            },
            warnings: self.replay_warnings(&ledger, &trace),
            recorded_timeline,
            reserved_timeline,
        })
    }

    fn replay_warnings(&self, ledger: &Ledger<'_>, trace: &Trace) -> Vec<String> {
        let (mut warnings, producer) = (Vec::new(), self.producer());
        let at_start = ledger.levels().next().map_or(0, |(level, _)| level.reserved);
        let inherited = at_start.saturating_sub(trace.peak_live_bytes);
        if !ledger.device.has_history() || trace.allocations == trace.older_blocks {
            warnings.push(format!(
                "No history of allocations was recorded, so the figures do not compare: {producer}'s comes from a whole run, and the replay has only the blocks that were left. {}",
                self.how_to_record(),
            ));
        } else if inherited > trace.recorded_peak_reserved_bytes / NOTICEABLE {
            warnings.push(format!(
                "When the history began, {producer} already held {} more than the history ever uses. What needed it is not replayed, so the figures do not compare. Record from the start of the job, with room for every event.",
                Bytes(inherited),
            ));
        }
        let others = self.devices.keys().filter(|&&ordinal| ordinal != trace.device);
        let others: Vec<_> = others.map(u32::to_string).collect();
        if !others.is_empty() {
            warnings.push(format!(
                "Only device {} was played, and the other devices were left out: {}. Choose one with `--device`.",
                trace.device,
                others.join(", "),
            ));
        }
        warnings
    }
}

fn page_calls(stats: &Stats) -> u64 {
    stats.pages_created + stats.pages_moved + stats.pages_released
}

/// For each sample, how many operations come before the next one's allocation.
fn stretch_ends(trace: &Trace, timeline: &[Sample]) -> Vec<usize> {
    let allocations =
        trace.ops.iter().enumerate().filter(|(_, op)| matches!(op, Op::Allocate { .. }));
    let positions: Vec<_> =
        allocations.skip(trace.older_blocks as usize).map(|(position, _)| position).collect();
    let end =
        |next: &Sample| positions.get(next.at as usize - 1).copied().unwrap_or(trace.ops.len());
    timeline.iter().skip(1).map(end).chain([trace.ops.len()]).collect()
}

struct Player {
    blocks: Vec<Option<Buffer<u8>>>,
    streams: Vec<Stream>,
}

impl Player {
    fn new(runtime: &Runtime, trace: &Trace) -> Result<Self> {
        let streams = (0..trace.streams.min(MOST_STREAMS)).map(|_| runtime.stream());
        Ok(Self {
            blocks: (0..trace.slots).map(|_| None).collect(),
            streams: streams.collect::<ebbtide::Result<_>>().map_err(Error::Replay)?,
        })
    }

    fn play(&mut self, ops: &[Op]) -> Result<Duration> {
        let began = Instant::now();
        for &op in ops {
            match op {
                Op::Allocate { slot, bytes, stream } => {
                    let stream = &self.streams[stream as usize % MOST_STREAMS];
                    self.blocks[slot as usize] =
                        Some(stream.alloc(bytes as usize).map_err(Error::Replay)?);
                }
                Op::Free { slot } => self.blocks[slot as usize] = None,
            }
        }
        Ok(began.elapsed())
    }
}
