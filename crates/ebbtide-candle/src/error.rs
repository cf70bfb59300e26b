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

/// Not a `From`, which would make an internal type part of the interface.
#[cfg(feature = "cuda")]
pub(crate) fn from_allocator(error: ebbtide_interpose::Error) -> Error {
    match error {
        ebbtide_interpose::Error::Runtime(error) => Error::Runtime(error),
        ebbtide_interpose::Error::Driver(error) => {
            Error::Candle(candle_core::cuda::CudaError::from(error).into())
        }
        ebbtide_interpose::Error::InvalidArgument(message) => Error::InvalidArgument(message),
    }
}

pub(crate) fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::InvalidArgument(message.into()))
}
