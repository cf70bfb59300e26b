//! Serves `cuMemAllocAsync` and `cuMemFreeAsync` from ebbtide, for `ebbtide-candle` and
//! `ebbtide-preload`. It is internal: any release may change it.
//!
//! It keeps the driver's contract: memory is ready for work queued on the allocating stream after
//! the call, and is reused only behind the work queued on the freeing stream before the free.

mod current;
mod error;
mod gpu;
mod stand_ins;
mod thread;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use current::Current;
use ebbtide::cudarc::driver::sys::CUstream;
pub use error::{Error, Result};
pub use gpu::{Gpu, MAX_GPUS};
pub use thread::Relaxed;

/// Whether the handle is one of the driver's built-in ones (null, legacy, per-thread), whose
/// meaning depends on the calling thread.
pub fn is_built_in(stream: CUstream) -> bool {
    stream.addr() <= 2
}

/// No update under these locks can be left half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
