//! Every way that reading or replaying a snapshot can fail.

use std::collections::TryReserveError;
use std::io;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a snapshot could not be read or replayed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened or read.
    #[error(transparent)]
    Io(io::Error),
    /// The file is some other kind of file.
    #[error("not a memory snapshot: {0}")]
    Foreign(String),
    /// The file ends too early.
    #[error("the file is cut off (truncated): it ends before the snapshot does")]
    CutOff,
    /// The compression or the pickle is damaged.
    #[error("the file is corrupt: {0}")]
    Corrupt(String),
    /// The pickle holds more than data. Nothing was run.
    #[error(
        "refused: the pickle would run code when loaded (opcode {0}); a snapshot holds only data"
    )]
    RunsCode(&'static str),
    /// The file exceeds one of the reader's limits.
    #[error("the snapshot is too large: {0}")]
    TooLarge(String),
    /// A field is missing or has an impossible value.
    #[error("invalid snapshot: {0}")]
    Invalid(String),
    /// The snapshot has nothing for the device that was asked for.
    #[error("{0}")]
    NoDevice(String),
    /// The allocator refused one of the recorded requests.
    #[error(transparent)]
    Replay(ebbtide::Error),
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::TooLarge("memory ran out while reading it; check limits such as `ulimit -v`".into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutOff,
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
                Self::Corrupt(error.to_string())
            }
            _ => Self::Io(error),
        }
    }
}
