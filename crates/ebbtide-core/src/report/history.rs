//! A bounded record of what the allocator did.

use std::backtrace::Backtrace;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Who asked for a block.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Origin {
    /// The call that allocated.
    pub site: &'static Location<'static>,
    /// The thread's tag at the time, or an empty string.
    pub tag: &'static str,
    /// The whole stack, if history with backtraces was on.
    pub backtrace: Option<Arc<Backtrace>>,
}

impl Origin {
    #[doc(hidden)]
    #[inline]
    pub fn new(
        site: &'static Location<'static>,
        tag: &'static str,
        backtrace: Option<Arc<Backtrace>>,
    ) -> Self {
        Self { site, tag, backtrace }
    }
}

/// One call on a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CollectiveId {
    /// The communicator's number in this runtime.
    pub communicator: u64,
    /// Such as `all-reduce`.
    pub operation: &'static str,
    /// The call's number on its communicator, counted from 1.
    pub sequence: u64,
}

impl CollectiveId {
    #[doc(hidden)]
    pub fn new(communicator: u64, operation: &'static str, sequence: u64) -> Self {
        Self { communicator, operation, sequence }
    }
}

/// What keeps a dropped block from being reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The id of the stream whose work may still use the block.
    pub stream: u64,
    /// The last collective that used the block.
    pub collective: Option<CollectiveId>,
}

/// What happened in an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A block was handed out.
    Alloc,
    /// A block was dropped. With a holder it is pending; without, its completion comes next.
    FreeRequested(Option<Holder>),
    /// A dropped block became reusable.
    FreeCompleted,
    /// A new page was mapped.
    PageCreated,
    /// A page went back to the driver.
    PageReleased,
    /// Free bytes left the address given here for the event's: for a stitched block, or back home.
    PageMoved(u64),
    /// A collective was queued. The address and bytes are those of its larger operand.
    Collective(CollectiveId),
    /// A request failed, with this many bytes free on the device.
    OutOfMemory(u64),
}

/// One entry of the history.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// Host time since recording began.
    pub time: Duration,
    /// What happened.
    pub action: Action,
    /// Where; zero for a failed request.
    pub address: u64,
    /// For a block, the bytes requested.
    pub bytes: u64,
    /// The id of the stream; for a block, the one that allocated it. Zero if there is none.
    pub stream: u64,
    /// For a block, also when it is freed, who allocated it.
    pub origin: Option<Origin>,
}

/// What happened, in a form that is cheap for the fast path to write.
pub(crate) enum Happening {
    Alloc,
    /// Both halves of a free.
    Free,
    Other(Box<(Action, Option<Origin>)>),
}

struct Entry {
    nanoseconds: u64,
    address: u64,
    bytes: u64,
    stream: u64,
    origin: Option<(&'static Location<'static>, &'static str)>,
    happening: Happening,
}

/// A ring of entries, each of which stands for one or two events.
pub(crate) struct History {
    entries: Vec<Entry>,
    oldest: usize,
    capacity: usize,
    events_seen: u64,
    began: Instant,
}

impl History {
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.max(1);
        Self { entries: Vec::new(), oldest: 0, capacity, events_seen: 0, began: Instant::now() }
    }

    /// `origin` serves an allocation or a free; any other happening carries its own.
    #[inline]
    pub fn push(
        &mut self,
        happening: Happening,
        (address, bytes): (u64, u64),
        stream: u64,
        origin: Option<&Origin>,
    ) {
        self.events_seen += if matches!(happening, Happening::Free) { 2 } else { 1 };
        let nanoseconds = self.began.elapsed().as_nanos() as u64;
        let origin = origin.map(|origin| (origin.site, origin.tag));
        let entry = Entry { nanoseconds, address, bytes, stream, origin, happening };
        if self.entries.len() < self.capacity {
            return self.entries.push(entry);
        }
        self.entries[self.oldest] = entry;
        self.oldest = if self.oldest + 1 == self.capacity { 0 } else { self.oldest + 1 };
    }

    /// The latest events, oldest first, and the number before them that are forgotten.
    pub fn events(&self) -> (Vec<Event>, u64) {
        let (newer, older) = self.entries.split_at(self.oldest);
        let mut events = Vec::with_capacity(self.entries.len());
        for entry in older.iter().chain(newer) {
            let Entry { address, bytes, stream, .. } = *entry;
            let time = Duration::from_nanos(entry.nanoseconds);
            let mut add = |action, origin| {
                events.push(Event { time, action, address, bytes, stream, origin })
            };
            let origin = entry.origin.map(|(site, tag)| Origin::new(site, tag, None));
            match &entry.happening {
                Happening::Alloc => add(Action::Alloc, origin),
                Happening::Free => {
                    add(Action::FreeRequested(None), origin.clone());
                    add(Action::FreeCompleted, origin);
                }
                Happening::Other(other) => add(other.0, other.1.clone()),
            }
        }
        events.drain(..events.len().saturating_sub(self.capacity));
        let forgotten = self.events_seen - events.len() as u64;
        (events, forgotten)
    }
}
