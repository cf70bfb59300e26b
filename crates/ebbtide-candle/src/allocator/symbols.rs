//! The two driver functions that `global_allocator!` replaces. Public only for that macro.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

pub use ebbtide::cudarc::driver::sys::{CUdeviceptr, CUresult, CUstream};
use ebbtide::cudarc::driver::{CudaSlice, CudaStream};
use ebbtide_interpose::{Current, Error, Gpu, Result};

use super::{BYPASSED, LAST_FAILURE, open};
use crate::error::from_allocator;

#[doc(hidden)]
#[macro_export]
macro_rules! __define_driver_symbols {
    () => {
        const _: () = {
            use $crate::allocator::symbols::{CUdeviceptr, CUresult, CUstream, allocate, free};

            #[unsafe(no_mangle)]
            unsafe extern "C" fn cuMemAllocAsync(
                address: *mut CUdeviceptr,
                bytes: usize,
                stream: CUstream,
            ) -> CUresult {
                // SAFETY: the contract is this function's own.
                let code = unsafe { allocate(address, bytes, stream) };
                // Not a tail call, since a snapshot finds the call site above this frame.
                ::std::hint::black_box(code)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn cuMemFreeAsync(
                address: CUdeviceptr,
                stream: CUstream,
            ) -> CUresult {
                // SAFETY: the contract is this function's own.
                unsafe { free(address, stream) }
            }
        };
    };
}

type Allocate = unsafe extern "C" fn(*mut CUdeviceptr, usize, CUstream) -> CUresult;
type Free = unsafe extern "C" fn(CUdeviceptr, CUstream) -> CUresult;

static DRIVER_ALLOCATE: LazyLock<Option<Allocate>> = LazyLock::new(|| {
    // SAFETY: this is the driver's signature, and a null pointer becomes `None`.
    unsafe { std::mem::transmute::<*mut c_void, Option<Allocate>>(replaced(c"cuMemAllocAsync")) }
});
static DRIVER_FREE: LazyLock<Option<Free>> = LazyLock::new(|| {
    // SAFETY: as above.
    unsafe { std::mem::transmute::<*mut c_void, Option<Free>>(replaced(c"cuMemFreeAsync")) }
});
static CALLED: AtomicBool = AtomicBool::new(false);

/// The definition of `name` that the binary's own one hides.
fn replaced(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is a C string, and `RTLD_NEXT` is a valid handle.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

/// Whether cudarc's allocations arrive here, found by making an empty one.
pub(super) fn are_linked(stream: &Arc<CudaStream>) -> bool {
    let _ = stream.null::<u8>().map(CudaSlice::leak);
    CALLED.load(Ordering::Relaxed)
}

/// # Safety
///
/// As for `cuMemAllocAsync`.
pub unsafe fn allocate(address: *mut CUdeviceptr, bytes: usize, stream: CUstream) -> CUresult {
    if bytes == 0 {
        CALLED.store(true, Ordering::Relaxed);
    } else if !address.is_null() && !BYPASSED.load(Ordering::Relaxed) {
        // SAFETY: the caller passes a live stream.
        let serve = |current: Current| unsafe { current.allocate(bytes, stream, open) };
        match guarded(|| Current::find()?.map_or(Ok(None), serve)) {
            Ok(Some(ours)) => {
                // SAFETY: the caller passes a pointer that can be written.
                unsafe { address.write(ours) };
                return CUresult::CUDA_SUCCESS;
            }
            Ok(None) => {}
            Err(code) => return code,
        }
    }
    match *DRIVER_ALLOCATE {
        // SAFETY: the arguments are the caller's, unchanged.
        Some(driver) => unsafe { driver(address, bytes, stream) },
        None => CUresult::CUDA_ERROR_NOT_FOUND,
    }
}

/// # Safety
///
/// As for `cuMemFreeAsync`.
pub unsafe fn free(address: CUdeviceptr, stream: CUstream) -> CUresult {
    if let Some(gpu) = Gpu::owning(address) {
        // SAFETY: the caller passes a live stream.
        let freed = guarded(|| unsafe { gpu.free(address, stream) });
        return freed.err().unwrap_or(CUresult::CUDA_SUCCESS);
    }
    match *DRIVER_FREE {
        // SAFETY: the arguments are the caller's, unchanged.
        Some(driver) => unsafe { driver(address, stream) },
        None => CUresult::CUDA_ERROR_NOT_FOUND,
    }
}

/// Turns errors and panics into the driver's codes, and keeps the cause.
fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Result<T, CUresult> {
    let result = catch_unwind(AssertUnwindSafe(call)).or(Err(CUresult::CUDA_ERROR_UNKNOWN))?;
    result.map_err(|error| {
        tracing::error!(%error, "cannot allocate or free a tensor");
        let code = match error {
            Error::Runtime(ebbtide::Error::OutOfMemory(_)) => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
            Error::InvalidArgument(_) => CUresult::CUDA_ERROR_INVALID_VALUE,
            _ => CUresult::CUDA_ERROR_UNKNOWN,
        };
        // Fails only while the thread is ending, when nobody is left to ask.
        let _ = LAST_FAILURE.try_with(|last| last.replace(Some(from_allocator(error))));
        code
    })
}
