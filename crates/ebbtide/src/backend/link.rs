//! A backend's end of a communicator.

use std::sync::Arc;
use std::time::Duration;

use super::{Opaque, RawStream};
use crate::notices::Wires;
use crate::{DType, Reduce, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    AllReduce(Reduce),
    ReduceScatter(Reduce),
    AllGather,
    Broadcast {
        root: usize,
    },
    Send {
        to: usize,
    },
    Receive {
        from: usize,
    },
    /// An all-to-all is one of these and then a receive for each rank in turn, even the empty
    /// ones. They travel as any others do, but every rank makes them, so they are a collective.
    AllToAllSend {
        to: usize,
    },
    AllToAllReceive {
        from: usize,
    },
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
            Self::AllToAllSend { .. } | Self::AllToAllReceive { .. } => "all-to-all",
        }
    }

    pub fn reduction(self) -> Option<Reduce> {
        match self {
            Self::AllReduce(how) | Self::ReduceScatter(how) => Some(how),
            _ => None,
        }
    }

    /// The other end of a send or a receive.
    pub fn peer(self) -> Option<usize> {
        match self {
            Self::Send { to: peer } | Self::Receive { from: peer } => Some(peer),
            _ => None,
        }
    }

    pub fn is_point_to_point(self) -> bool {
        self.peer().is_some()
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
    /// For the watchdog, not the link. `Duration::MAX` is none.
    pub deadline: Duration,
}

impl Call {
    /// The calls as the application made them: each alone, but an all-to-all's together.
    pub fn as_made(calls: &[Self]) -> impl Iterator<Item = &[Self]> {
        calls.chunk_by(|_, next| {
            use Operation::{AllToAllReceive, AllToAllSend};
            matches!(next.operation, AllToAllSend { to: 1.. } | AllToAllReceive { .. })
        })
    }
}

/// What a join gives.
pub(crate) struct Joined {
    pub link: Arc<dyn Link>,
    /// To the other ranks, and to those of any link that is split from this one.
    pub wires: Option<Box<dyn Wires>>,
}

/// Behaves as NCCL does: calls run in the order submitted, even on different streams, and one
/// that cannot finish keeps its stream busy until an abort. After an abort *on any rank*, calls
/// finish over garbage, and nothing here says so. Deadlines are the caller's business.
pub(crate) trait Link: Send + Sync {
    /// Queues the calls as one group, and returns only once they are on the stream. Called by
    /// one thread at a time. Calls that are `new` may make it take memory.
    fn submit(&self, stream: RawStream, calls: &[Call], new: bool) -> Result<()>;

    /// Fails if this link's library or device cannot reduce fp8.
    fn check_reduces_fp8(&self) -> Result<()> {
        Ok(())
    }

    /// The transport's description of a fatal error, if there has been one. Does not block, and
    /// may be called during any other method.
    fn fault(&self) -> Option<String>;

    /// Makes running and queued calls end, and later ones fail. Does not block, and may be called
    /// during any other method, and more than once.
    fn interrupt(&self);

    /// As [`Link::interrupt`], and frees the link. May block while a graph holds it.
    fn abort(&self) {
        self.interrupt();
    }

    /// Frees an idle link in an orderly way, aborting it after `timeout`.
    fn close(&self, timeout: Duration) -> Result<()>;

    /// Joins `members`, which are ranks of this link in their new order. Every rank calls it at
    /// the same point, with an empty list if it stays out. After an error, only an abort helps.
    fn split(&self, members: &[usize], timeout: Duration) -> Result<Option<Arc<dyn Link>>>;

    /// Registers one whole mapped page until the result is dropped or the link is freed.
    /// Registering a `window` is collective, and dropping the result can wait for a peer.
    fn register(&self, address: u64, bytes: u64, window: bool) -> Result<Opaque>;

    /// Whether a captured call hands its operands' pages to the peers.
    fn registers_in_captures(&self) -> bool {
        false
    }

    /// The `ncclComm_t`, if this link has one and has not ended.
    fn nccl_handle(&self) -> Option<u64> {
        None
    }
}
