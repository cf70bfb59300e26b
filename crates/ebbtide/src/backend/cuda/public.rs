//! Finding the CUDA libraries, which load at run time.
//!
//! cudarc panics when it cannot find a library, and does not look inside pip's wheels. Call
//! [`load`] first: it looks in more places, and reports a failure as an error.
//!
//! ```
//! use ebbtide::cuda::{self, Library};
//!
//! match cuda::load(Library::CublasLt) {
//!     Ok(found) => println!("cuBLASLt {} at {}", found.version, found.path.display()),
//!     Err(missing) => println!("{missing}"),
//! }
//! ```

use std::fmt;
use std::path::PathBuf;

use cudarc::driver::{CudaContext, sys};

use super::context::driver_error;
use super::loader;
use crate::Result;

/// A shared library that ebbtide can find and load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Library {
    /// The CUDA driver, for CUDA 12.8 or later.
    Driver,
    /// NCCL, which communicators use.
    Nccl,
    /// cuBLAS.
    Cublas,
    /// cuBLASLt.
    CublasLt,
    /// NVRTC, the run-time compiler.
    Nvrtc,
    /// NVML, from which the account takes each process's memory.
    Nvml,
}

impl Library {
    /// Every library.
    pub const ALL: &[Self] =
        &[Self::Driver, Self::Nccl, Self::Cublas, Self::CublasLt, Self::Nvrtc, Self::Nvml];
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Driver => "CUDA driver",
            Self::Nccl => "NCCL",
            Self::Cublas => "cuBLAS",
            Self::CublasLt => "cuBLASLt",
            Self::Nvrtc => "NVRTC",
            Self::Nvml => "NVML",
        })
    }
}

/// A library that has been loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// The name people know it by, such as `cuBLASLt`.
    pub name: String,
    /// The file that was loaded.
    pub path: PathBuf,
    /// The version that the library reports. For the driver, the newest CUDA that it runs.
    pub version: String,
}

/// Loads a library for the rest of the process, and makes it the one that cudarc finds.
///
/// A copy that is already loaded comes first. Then it tries the folders in
/// `EBBTIDE_LIBRARY_PATH`, the system's search path, CUDA toolkits, and NVIDIA's pip wheels in the
/// Python environments that the process can see. Of cuBLAS and NVRTC it prefers the driver's own
/// major version.
///
/// # Errors
///
/// [`Error::MissingLibrary`](crate::Error::MissingLibrary) if there is no such file, or it lacks
/// a function that ebbtide calls.
pub fn load(library: Library) -> Result<LibraryInfo> {
    let loaded = loader::load(library)?;
    Ok(LibraryInfo {
        name: library.to_string(),
        path: loaded.path.clone(),
        version: loaded.version.clone(),
    })
}

/// The number of GPUs that this process can see. It creates no context.
///
/// # Errors
///
/// If there is no driver, or the driver cannot start.
pub fn device_count() -> Result<usize> {
    loader::load(Library::Driver)?;
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE => Ok(0),
        Err(error) => Err(driver_error("cuInit", error.0)),
    }
}

/// Why this process has no GPU, or `None` if it has one. [`BackendKind::Auto`] takes the host for
/// these reasons only: there is no driver, the driver is the toolkit's stub, or it sees no device.
///
/// # Errors
///
/// If there is a driver, but it is damaged, is too old or cannot start.
///
/// [`BackendKind::Auto`]: crate::BackendKind::Auto
pub fn why_no_gpu() -> Result<Option<String>> {
    match loader::driver_or_device_absent() {
        None => Ok((device_count()? == 0).then(|| "CUDA sees no GPU".into())),
        reason => Ok(reason),
    }
}
