//! The allocator's state at one moment, as plain data.

use super::{Event, Holder, Origin, Stats};

/// Every block and page of a runtime, with the history that led there.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The device's ordinal.
    pub device: usize,
    /// The counters at the same moment.
    pub stats: Stats,
    /// The size of the smallest pages that the allocator makes.
    pub page_bytes: u64,
    /// The pending budget in force, or `None` if it is off.
    pub pending_budget: Option<u64>,
    /// The streams that exist.
    pub streams: Vec<StreamInfo>,
    /// Mapped memory, in address order.
    pub segments: Vec<Segment>,
    /// The history, oldest first; empty unless it is being recorded.
    pub events: Vec<Event>,
    /// Events that the bounded history has forgotten.
    pub overwritten_events: u64,
}

/// A stream in a [`Snapshot`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamInfo {
    /// Counted from 1, and never reused.
    pub id: u64,
    /// Empty unless the stream was named.
    pub name: String,
}

/// Adjacent pages of one pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// The first address.
    pub address: u64,
    /// The length.
    pub bytes: u64,
    /// The pool's name.
    pub pool: String,
    /// The pool's number; 0 is the default pool.
    pub pool_id: u64,
    /// Whether the pool is asleep, so that its pages hold no device memory.
    pub asleep: bool,
    /// The blocks, which cover the segment exactly, in address order.
    pub blocks: Vec<Block>,
}

/// A block in a [`Segment`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block {
    /// The first address.
    pub address: u64,
    /// The length after rounding.
    pub bytes: u64,
    /// The bytes asked for; zero if free.
    pub requested_bytes: u64,
    /// Whether it is in use.
    pub state: BlockState,
    /// The id of the stream that allocated it or last used it; zero if there is none.
    pub stream: u64,
    /// Who allocated it, unless it is free.
    pub origin: Option<Origin>,
    /// The name that its buffer was given, or an empty string.
    pub label: String,
    /// What holds it, if it is pending.
    pub holders: Vec<Holder>,
}

/// Whether a [`Block`] is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockState {
    /// A buffer or a graph owns it.
    Live,
    /// Dropped, but another stream may still use it.
    Pending,
    /// Cached for reuse.
    Free,
}
