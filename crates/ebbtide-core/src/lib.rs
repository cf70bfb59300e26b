//! Clocks, placement and page policy of the ebbtide GPU memory runtime.
//!
//! This crate decides and never calls a device. When a decision needs the device, it hands the
//! caller a step (record this fence, map these pages) to carry out with no lock held, and is told
//! the outcome afterwards.
//!
//! It is an implementation detail of the `ebbtide` crate: only what that crate re-exports is a
//! stable interface.

#![forbid(unsafe_code)]

mod blocks;
mod capture;
mod clock;
mod heap;
mod pages;
mod pending;
mod planner;
mod policy;
mod pools;
mod report;
mod stretches;
mod timeline;
mod tracker;

pub use blocks::ListId;
pub use capture::CaptureOrder;
pub use clock::{Stamp, StreamId};
pub use heap::{Heap, Mapping, PressureCause, Request};
pub use pages::{PageHandle, PageOp};
pub use planner::{Attempt, Step};
pub use policy::{Policy, Rounding};
pub use pools::{PoolId, PoolSpec, Refusal};
pub use report::{
    Action, Block, BlockState, CollectiveId, Event, Holder, METRICS, Metric, Origin, PoolStats,
    Segment, Snapshot, Stats, StreamInfo, Trimmed, Usage, metric,
};
pub use stretches::Stretches;
pub use timeline::{Ticket, Timeline};
pub use tracker::{AccessKind, BlockId, Contents, Slice, Span, Tracker};
