//! Why a call failed.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It converts into candle's error, so `?` works in a model's `forward`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// ebbtide failed: a deadline passed, a rank died, or memory ran out.
    #[error(transparent)]
    Runtime(#[from] ebbtide::Error),
    /// candle failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// The tensor, the device or the runtime does not suit the call.
    #[error("{0}")]
    InvalidArgument(String),
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::msg(other),
        }
    }
}

pub(crate) fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::InvalidArgument(message.into()))
}
