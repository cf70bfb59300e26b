//! A history as a flat list of operations that any allocator can be given.

use foldhash::HashMap;

use crate::Recording;
use crate::error::Result;
use crate::ledger::{Ledger, NEVER};

/// One step of a [`Trace`]. Keep the blocks in an array of [`Trace::slots`] entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Allocate a block.
    Allocate {
        /// An empty slot to keep it in.
        slot: u32,
        /// The size that the program asked for.
        bytes: u64,
        /// The stream, numbered from 0 in order of first use.
        stream: u32,
    },
    /// Free a block.
    Free {
        /// The slot that holds it.
        slot: u32,
    },
}

/// One device's allocations and frees, in order.
///
/// A block lives from its `alloc` to its `free_completed`. Blocks older than the history are
/// allocated first, and blocks that outlive it are never freed.
///
/// ```
/// use ebbtide_trace::{Op, Recording};
///
/// let trace = Recording::open("tests/snapshots/healthy.pickle.gz")?.trace(None)?;
/// let mut blocks = vec![0; trace.slots];
/// for &op in &trace.ops {
///     match op {
///         Op::Allocate { slot, bytes, .. } => blocks[slot as usize] = bytes,
///         Op::Free { slot } => blocks[slot as usize] = 0,
///     }
///     assert!(blocks.iter().sum::<u64>() <= trace.peak_live_bytes);
/// }
/// # Ok::<(), ebbtide_trace::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The operations.
    pub ops: Vec<Op>,
    /// The most blocks alive at once. Every slot is below this.
    pub slots: usize,
    /// Every stream number is below this.
    pub streams: usize,
    /// How many of the operations allocate.
    pub allocations: u64,
    /// How many of those are for blocks older than the history.
    pub older_blocks: u64,
    /// The most requested bytes alive at once.
    pub peak_live_bytes: u64,
    /// The most that the recorded allocator held from the driver.
    pub recorded_peak_reserved_bytes: u64,
    /// The device's ordinal.
    pub device: u32,
}

impl Recording {
    /// The operations of one device, or of the one with the longest history if `device` is `None`.
    pub fn trace(&self, device: Option<u32>) -> Result<Trace> {
        let (ordinal, device) = self.device(device)?;
        Ok(flatten(&Ledger::new(device), ordinal))
    }
}

pub(crate) fn flatten(ledger: &Ledger<'_>, device: u32) -> Trace {
    // Within a moment, frees sort first.
    let mut steps = Vec::with_capacity(2 * ledger.lives.len());
    for (life, index) in ledger.lives.iter().zip(0u32..) {
        steps.push((life.born, true, index));
        if life.ended != NEVER {
            steps.push((life.ended, false, index));
        }
    }
    steps.sort_unstable();

    let mut trace = Trace { device, ops: Vec::with_capacity(steps.len()), ..Trace::default() };
    let mut slot_of = vec![0; ledger.lives.len()];
    let (mut empty_slots, mut streams, mut live) = (Vec::new(), HashMap::default(), 0);
    for &(moment, allocates, index) in &steps {
        let (life, slot) = (&ledger.lives[index as usize], &mut slot_of[index as usize]);
        if allocates {
            *slot = empty_slots.pop().unwrap_or(trace.slots as u32);
            trace.slots = trace.slots.max(*slot as usize + 1);
            let next_stream = streams.len() as u32;
            let stream = *streams.entry(life.origin.stream).or_insert(next_stream);
            trace.ops.push(Op::Allocate { slot: *slot, bytes: life.size, stream });
            trace.allocations += 1;
            trace.older_blocks += u64::from(moment == 0);
            live += life.size;
            trace.peak_live_bytes = trace.peak_live_bytes.max(live);
        } else {
            empty_slots.push(*slot);
            trace.ops.push(Op::Free { slot: *slot });
            live -= life.size;
        }
    }
    trace.streams = streams.len();
    trace.recorded_peak_reserved_bytes =
        ledger.levels().map(|(level, _)| level.reserved).max().unwrap_or(0);
    trace
}
