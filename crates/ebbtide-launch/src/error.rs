//! Why a job could not start or finish.

use std::process::ExitStatus;

/// Why a job could not start or finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request, the launcher and the machine do not fit together.
    #[error("{0}")]
    Usage(String),
    /// A rank that this process started has failed, after printing its own reason if it could.
    #[error("rank {rank} failed ({status})")]
    #[non_exhaustive]
    RankFailed {
        /// The first rank to fail.
        rank: usize,
        /// How its process ended.
        status: ExitStatus,
    },
    /// The ranks could not exchange a message, usually because one has gone.
    #[error("cannot reach the other ranks: {0}")]
    Exchange(String),
    /// The operating system refused a process, thread or socket.
    #[error("cannot start the ranks: {0}")]
    Start(#[source] std::io::Error),
    /// The runtime or the communicator failed.
    #[error(transparent)]
    Runtime(#[from] ebbtide::Error),
}

impl Error {
    /// Whether the user can mend it by changing arguments or settings. A rank says so by exiting
    /// with status 2.
    pub fn is_usage(&self) -> bool {
        match self {
            Self::Usage(_) | Self::Runtime(ebbtide::Error::Setting(_)) => true,
            Self::RankFailed { status, .. } => status.code() == Some(2),
            _ => false,
        }
    }
}
