//! Why a call failed, and the driver's code for it.

use ebbtide::cudarc::driver::DriverError;
use ebbtide::cudarc::driver::sys::CUresult;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// ebbtide failed.
    #[error(transparent)]
    Runtime(#[from] ebbtide::Error),
    /// The driver refused a call of this crate's.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// The address or the GPU does not suit the call.
    #[error("{0}")]
    InvalidArgument(String),
}

impl Error {
    /// What the driver would return. It is a number, since a driver may know more codes than cudarc.
    pub fn code(&self) -> u32 {
        match self {
            Self::Driver(error) => error.0 as u32,
            Self::Runtime(ebbtide::Error::Driver { call, code, .. }) if call.starts_with("cu") => {
                code.cast_unsigned()
            }
            Self::Runtime(ebbtide::Error::OutOfMemory(_)) => {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32
            }
            Self::InvalidArgument(_)
            | Self::Runtime(ebbtide::Error::InvalidArgument(_) | ebbtide::Error::Setting(_)) => {
                CUresult::CUDA_ERROR_INVALID_VALUE as u32
            }
            Self::Runtime(_) => CUresult::CUDA_ERROR_UNKNOWN as u32,
        }
    }
}

pub(crate) fn invalid<T>(message: String) -> Result<T> {
    Err(Error::InvalidArgument(message))
}
