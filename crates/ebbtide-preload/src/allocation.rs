//! Allocating and freeing, on ebbtide or on the driver.

use ebbtide::cudarc::driver::sys::{CUdeviceptr, CUstream};
use ebbtide_interpose::{Error, Gpu, Result};

use crate::{Code, OUT_OF_MEMORY, SUCCESS, device, log, process, snapshots, stacks};

/// # Safety
///
/// As for `cuMemAllocAsync`.
pub(crate) unsafe fn allocate(
    address: *mut CUdeviceptr,
    bytes: usize,
    stream: CUstream,
    driver: impl Fn() -> Code,
) -> Code {
    let current = (bytes > 0 && !address.is_null()).then(process::current).flatten();
    let Some(current) = current.filter(|current| device::uses_default_pool(current.ordinal()))
    else {
        return make_room_for(driver);
    };
    let served = process::opening(current.ordinal(), |open| {
        let _stack = snapshots::are_wanted().then(stacks::tag_this_one);
        // SAFETY: the caller passes a live stream.
        unsafe { current.allocate(bytes, stream, open) }
    });
    match served {
        Ok(Some(ours)) => {
            // SAFETY: the caller passes a pointer that can be written.
            unsafe { address.write(ours) };
            SUCCESS
        }
        Ok(None) => make_room_for(driver),
        Err(error) => {
            let code = log::failure(&error);
            if let (Error::Runtime(ebbtide::Error::OutOfMemory(_)), Some(gpu)) =
                (error, Gpu::get(current.ordinal()))
            {
                snapshots::write(gpu, "oom");
            }
            code
        }
    }
}

pub(crate) fn free(
    address: CUdeviceptr,
    driver: impl Fn() -> Code,
    ours: impl FnOnce(&Gpu) -> Result<()>,
) -> Code {
    match Gpu::owning(address) {
        None => driver(),
        // Its context was reset, and took the runtime's streams and events with it.
        Some(gpu) if !process::is_served(gpu.ordinal()) => SUCCESS,
        Some(gpu) => ours(gpu).map_or_else(|error| log::failure(&error), |()| SUCCESS),
    }
}

/// The driver takes back its pool's idle memory for any other allocation, so we give ours up too.
pub(crate) fn make_room_for(driver: impl Fn() -> Code) -> Code {
    let code = driver();
    if code != OUT_OF_MEMORY {
        return code;
    }
    let trimmed = process::served().filter_map(|gpu| gpu.runtime().trim().ok());
    // Another thread's trim may have just released what this one would have.
    if trimmed.count() > 0 { driver() } else { code }
}
