//! `LD_PRELOAD=libebbtide_preload.so program` puts a cudarc program on ebbtide's allocator.
//!
//! The library defines a few of the CUDA driver's functions. A program that links the driver finds
//! them first, and one that loads the driver is given them by our `dlsym`. Nothing runs, and
//! nothing is loaded, until the program calls one.

mod allocation;
mod device;
mod exports;
mod log;
mod lookup;
mod process;
mod snapshots;
mod stacks;

use ebbtide::cudarc::driver::sys::CUresult;

/// A `CUresult`, as a number: the driver may know more codes than cudarc's enum has.
type Code = u32;

const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
