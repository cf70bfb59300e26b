//! A bounded record of what the allocator did.

use std::backtrace::Backtrace;
use std::collections::VecDeque;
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
    /// A free page left the address given here for the event's.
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

pub(crate) struct History {
    pub events: VecDeque<Event>,
    pub overwritten: u64,
    capacity: usize,
    began: Instant,
}

impl History {
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.max(1);
        Self { events: VecDeque::new(), overwritten: 0, capacity, began: Instant::now() }
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn push(&mut self, event: Event) {
        if self.events.len() == self.capacity {
            self.events.pop_front();
            self.overwritten += 1;
        }
        self.events.push_back(event);
    }
}
