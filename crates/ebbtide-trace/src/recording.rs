//! A snapshot in memory, whichever allocator it came from.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::names::{Name, Names, Stack};

/// A memory snapshot, PyTorch's or ebbtide's: how memory stood, and the history that led there.
///
/// ```
/// let recording = ebbtide_trace::Recording::open("tests/snapshots/healthy.pickle.gz")?;
/// assert_eq!(recording.trace(None)?.peak_live_bytes, 111_771_648);
/// # Ok::<(), ebbtide_trace::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Recording {
    /// Only devices with memory or history, by ordinal.
    pub(crate) devices: BTreeMap<u32, Device>,
    pub(crate) names: Names,
    /// `None` for PyTorch's snapshots.
    pub(crate) ebbtide: Option<EbbtideDetails>,
}

/// What only ebbtide's snapshots say.
#[derive(Debug, Default)]
pub(crate) struct EbbtideDetails {
    pub page_bytes: u64,
    /// `None` when the budget is off.
    pub pending_budget: Option<u64>,
    pub stream_names: BTreeMap<u64, Name>,
}

#[derive(Debug, Default)]
pub(crate) struct Device {
    pub segments: Vec<Segment>,
    pub events: Vec<Event>,
    /// Ordered by position.
    pub collectives: Vec<Collective>,
    /// Whether a free has the stack of its allocation, as in ebbtide, and not a stack of its own.
    pub frees_name_allocation: bool,
}

impl Device {
    /// Told to record state alone, PyTorch still keeps the last event.
    pub fn has_history(&self) -> bool {
        self.events.len() > 1
    }
}

#[derive(Debug, Default)]
pub(crate) struct Segment {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// `(0, 0)` is the default pool.
    pub pool: (u64, u64),
    /// Mapped page by page, so that its free pages can be given back.
    pub paged: bool,
    /// The blocks that are not free.
    pub blocks: Vec<Block>,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub address: u64,
    pub size: u64,
    pub requested: u64,
    pub pending: bool,
    pub origin: Origin,
    pub holder: Option<Box<Holder>>,
}

/// Who asked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin {
    pub stream: u64,
    pub stack: Stack,
    pub tag: Name,
}

/// What keeps a dropped block from being reused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Holder {
    pub stream: u64,
    /// Empty when ordinary work holds the block.
    pub collective: Name,
    pub sequence: u64,
}

#[derive(Debug)]
pub(crate) struct Event {
    pub action: Action,
    /// For [`Action::OutOfMemory`], the bytes that the device had free.
    pub address: u64,
    pub size: u64,
    /// Zero when the file has no times.
    pub time_us: u64,
    pub origin: Origin,
    pub holder: Option<Box<Holder>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allocate,
    FreeRequested,
    FreeCompleted,
    SegmentAllocate,
    SegmentFree,
    Map,
    Unmap,
    /// The second half of a page move, which takes nothing from the driver.
    MoveIn,
    MoveOut,
    OutOfMemory,
}

impl Action {
    pub fn adds_range(self) -> bool {
        matches!(self, Self::SegmentAllocate | Self::Map | Self::MoveIn)
    }

    pub fn removes_range(self) -> bool {
        matches!(self, Self::SegmentFree | Self::Unmap | Self::MoveOut)
    }
}

#[derive(Debug)]
pub(crate) struct Collective {
    /// Such as `all-reduce`.
    pub operation: Name,
    /// How many of the device's events came before it.
    pub position: usize,
    pub time_us: u64,
    /// PyTorch records none of these.
    pub call: Option<CollectiveCall>,
}

#[derive(Debug)]
pub(crate) struct CollectiveCall {
    pub stream: u64,
    pub sequence: u64,
    pub address: u64,
    pub bytes: u64,
}

impl Recording {
    /// The allocator that the snapshot came from.
    pub(crate) fn producer(&self) -> &'static str {
        if self.ebbtide.is_some() { "ebbtide" } else { "PyTorch" }
    }

    /// How to turn that allocator's history on.
    pub(crate) fn how_to_record(&self) -> &'static str {
        match self.ebbtide {
            Some(_) => "Open the runtime with `history` on.",
            None => "Call `torch.cuda.memory._record_memory_history()` before the job starts.",
        }
    }

    /// The device asked for, or else the one with the longest history, then the most memory.
    pub(crate) fn device(&self, wanted: Option<u32>) -> Result<(u32, &Device)> {
        static IDLE: Device = Device {
            segments: Vec::new(),
            events: Vec::new(),
            collectives: Vec::new(),
            frees_name_allocation: false,
        };
        let Some(wanted) = wanted else {
            let reserved = |device: &Device| device.segments.iter().map(|s| s.size).sum::<u64>();
            let busiest =
                self.devices.iter().rev().max_by_key(|(_, d)| (d.events.len(), reserved(d)));
            return Ok(busiest.map_or((0, &IDLE), |(&ordinal, device)| (ordinal, device)));
        };
        self.devices.get(&wanted).map(|device| (wanted, device)).ok_or_else(|| {
            let present: Vec<_> = self.devices.keys().collect();
            Error::NoDevice(format!(
                "the snapshot has nothing for device {wanted}; its devices are {present:?}"
            ))
        })
    }

    /// Such as `all-reduce #3 on stream 2`, or the stream alone.
    pub(crate) fn holder_label(&self, holder: &Holder) -> String {
        let stream = self.stream_label(holder.stream);
        match &self.names[holder.collective] {
            "" => stream,
            operation => format!("{operation} #{} on {stream}", holder.sequence),
        }
    }

    pub(crate) fn stream_label(&self, stream: u64) -> String {
        match self.ebbtide.as_ref().and_then(|ours| ours.stream_names.get(&stream)) {
            Some(&name) if !name.is_empty() => format!("stream {stream} \"{}\"", &self.names[name]),
            _ => format!("stream {stream}"),
        }
    }
}
