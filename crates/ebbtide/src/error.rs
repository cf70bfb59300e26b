//! Every way a call can fail.

use std::fmt;
use std::time::Duration;

use crate::OutOfMemory;

/// The result of a call into ebbtide.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A failed call leaves the allocator as it was.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shared library, or a function in it, could not be loaded.
    #[error("cannot load {name}: {detail}")]
    #[non_exhaustive]
    MissingLibrary {
        /// The library's file name.
        name: String,
        /// What was tried, and what would help.
        detail: String,
    },
    /// The driver, NCCL or the operating system refused a call.
    #[error("{call} failed: {message} (code {code})")]
    #[non_exhaustive]
    Driver {
        /// The function that failed.
        call: &'static str,
        /// Its own error code.
        code: i32,
        /// Its own description of the code.
        message: String,
    },
    /// A request did not fit, even after every way of making room.
    #[error("{0}")]
    OutOfMemory(Box<OutOfMemory>),
    /// An argument is out of range or contradicts another.
    #[error("{0}")]
    InvalidArgument(String),
    /// A setting has an unknown key or a bad value.
    #[error("{0}")]
    Setting(String),
    /// The host stopped waiting for the device.
    #[error("{what} did not finish within {after:?}")]
    #[non_exhaustive]
    Timeout {
        /// What was awaited.
        what: &'static str,
        /// The deadline in force.
        after: Duration,
    },
    /// A communicator failed. It stays failed; join a new one.
    #[error("{0}")]
    Collective(Box<CollectiveError>),
    /// The call is not allowed during a graph capture, or the capture broke.
    #[error("graph capture: {0}")]
    Capture(String),
    /// The pool is asleep, was reset, or is in use.
    #[error("{0}")]
    Unavailable(String),
    /// This backend or library version cannot do it.
    #[error("{0}")]
    Unsupported(String),
}

/// The error of a call that takes a buffer, with that buffer. `?` turns it into an [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<B> {
    /// Why the call failed.
    pub error: Error,
    /// The buffer, as it was.
    pub buffer: B,
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

/// Which collective failed, on which rank, and why.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub struct CollectiveError {
    /// The rank that reports the failure, which need not be the one that caused it.
    pub rank: usize,
    /// The number of ranks.
    pub world: usize,
    /// Such as `all-reduce`, `join` or `shutdown`.
    pub operation: &'static str,
    /// The call's number on this communicator, counted from 1. Joining is 0.
    pub sequence: u64,
    /// What went wrong.
    pub cause: FailureCause,
    /// If a read was refused: which bytes of which buffer the failure has spoilt.
    pub(crate) spoilt: Option<String>,
}

impl fmt::Display for CollectiveError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world, operation, sequence, cause, spoilt } = self;
        write!(f, "rank {rank} of {world}: {operation} #{sequence} failed: {cause}")?;
        spoilt.iter().try_for_each(|bytes| write!(f, "; write {bytes} again before reading them"))
    }
}

/// Why a communicator failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureCause {
    /// A peer did not take part within this deadline.
    Deadline(Duration),
    /// The application aborted the communicator.
    Aborted,
    /// A peer has gone or has failed, the transport reported an error, or a call was queued
    /// behind another communicator's failed one.
    Transport(String),
    /// The ranks made different calls.
    Mismatch(String),
}

impl fmt::Display for FailureCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deadline(after) => write!(f, "a peer did not take part within {after:?}"),
            Self::Aborted => f.write_str("the communicator was aborted"),
            Self::Transport(message) => f.write_str(message),
            Self::Mismatch(message) => write!(f, "the ranks disagree: {message}"),
        }
    }
}

impl From<ebbtide_core::Refusal> for Error {
    fn from(refusal: ebbtide_core::Refusal) -> Self {
        use ebbtide_core::Refusal;
        Self::Unavailable(match refusal {
            Refusal::Revoked => "the buffer's pool was reset, which freed it".into(),
            Refusal::Asleep(pool) => format!("pool {pool:?} is asleep; wake it first"),
            Refusal::Busy(pool) => {
                format!("pool {pool:?} is in use by a graph, an access guard or another thread")
            }
            Refusal::OverLimit(pool) => format!("pool {pool:?} does not fit under the limit"),
            Refusal::Uncommitted(bytes) => {
                format!("bytes {bytes:?} of the growable buffer have no memory; commit them first")
            }
            Refusal::Retired(pool) => format!(
                "pool {pool:?} was registered with a communicator that failed, and a peer may \
                 still write into its old buffers; allocate new ones"
            ),
        })
    }
}
