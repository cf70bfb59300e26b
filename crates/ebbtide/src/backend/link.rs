//! A backend's end of a communicator.

use std::sync::Arc;
use std::time::Duration;

use super::{Opaque, RawStream};
use crate::{DType, Reduce, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    AllReduce(Reduce),
    ReduceScatter(Reduce),
    AllGather,
    Broadcast { root: usize },
    Send { to: usize },
    Receive { from: usize },
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all-reduce",
            Self::ReduceScatter(_) => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast { .. } => "broadcast",
            Self::Send { .. } => "send",
            Self::Receive { .. } => "receive",
        }
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send { .. } | Self::Receive { .. })
    }
}

/// One operation, with its sizes and ranks already checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub operation: Operation,
    pub dtype: DType,
    /// Elements; for reduce-scatter and all-gather, those in one rank's part. May be zero.
    pub count: usize,
    /// Equal to `output` in place and for a broadcast; zero for a receive.
    pub input: u64,
    /// Zero for a send.
    pub output: u64,
}

/// Behaves as NCCL does: calls run in the order submitted, even on different streams, and one
/// that cannot finish keeps its stream busy until [`Link::abort`]. So a call that finished
/// before any abort has succeeded. Deadlines are the caller's business.
pub(crate) trait Link: Send + Sync {
    /// Queues the calls as one group, and returns only once they are on the stream. Called by
    /// one thread at a time.
    fn submit(&self, stream: RawStream, calls: &[Call]) -> Result<()>;

    /// The transport's description of a fatal error, if there has been one. Does not block, and
    /// may be called during any other method.
    fn fault(&self) -> Option<String>;

    /// Makes running and queued calls end, and frees the link. May be called during any other
    /// method, and more than once; later calls fail. May block while a graph holds the link.
    fn abort(&self);

    /// Frees an idle link in an orderly way, aborting it after `patience`.
    fn close(&self, patience: Duration) -> Result<()>;

    /// Joins `members`, which are ranks of this link in their new order. Every rank calls it at
    /// the same point, with an empty list if it stays out.
    fn split(&self, members: &[usize], patience: Duration) -> Result<Option<Arc<dyn Link>>>;

    /// Registers one whole mapped page until the result is dropped, which may come after the
    /// link has closed. Registering a `window` is collective.
    fn register(&self, address: u64, bytes: u64, window: bool) -> Result<Opaque>;

    /// The `ncclComm_t`, if this link has one and has not ended.
    fn nccl_handle(&self) -> Option<u64> {
        None
    }
}
