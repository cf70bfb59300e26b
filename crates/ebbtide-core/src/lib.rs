//! Clocks, placement and page policy of the ebbtide GPU memory runtime.
//!
//! This crate decides and never calls a device. When a decision needs the device, it hands the
//! caller an order (record this fence, map these pages) to carry out with no lock held, and is
//! told the outcome afterwards.
//!
//! It is an implementation detail of the `ebbtide` crate: only what that crate re-exports is a
//! stable interface.

#![forbid(unsafe_code)]

mod bins;
mod clock;
mod heap;
mod history;
mod policy;
mod snapshot;
mod space;
mod stats;
mod timeline;
mod uses;

pub use clock::{Stamp, StreamId};
pub use heap::{
    Advice, Attempt, BlockId, Growth, Heap, Lane, Mapping, PageHandle, PoolId, PoolKind, PoolSpec,
    Refusal, Release, Request,
};
pub use history::{Action, CollectiveId, Event, Holder, Origin};
pub use policy::{Policy, Rounding};
pub use snapshot::{Block, BlockState, Segment, Snapshot, StreamInfo};
pub use stats::{PoolStats, Stats, Trimmed, Usage};
pub use timeline::{Ticket, Timeline};
pub use uses::{AccessKind, Span};
