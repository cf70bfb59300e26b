//! Calls about a GPU's memory as a whole, in which ebbtide stands for its default pool.

use std::ffi::c_int;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};

use ebbtide::cudarc::driver::result;
use ebbtide::cudarc::driver::sys::{
    self, CUdevice, CUmemAccess_flags, CUmemLocationType, CUmemPoolHandle_st, CUmemoryPool,
};
use ebbtide_interpose::{self as interpose, Gpu, MAX_GPUS, Result};

use crate::{Code, SUCCESS, log, process};

/// `CUmemAccessDesc`, whose fields cudarc names differently for each CUDA version.
#[repr(C)]
pub(crate) struct Access {
    kind: c_int,
    device: c_int,
    flags: c_int,
}

/// Null if the GPU has none.
fn default_pool(ordinal: usize) -> CUmemoryPool {
    static POOLS: [AtomicPtr<CUmemPoolHandle_st>; MAX_GPUS] =
        [const { AtomicPtr::new(ptr::null_mut()) }; _];
    let mut pool = POOLS[ordinal].load(Relaxed);
    if pool.is_null() {
        // SAFETY: the pointer is to a local, which a failure leaves null.
        unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, ordinal as CUdevice) };
        POOLS[ordinal].store(pool, Relaxed);
    }
    pool
}

/// A pool that the program chose may have properties that our memory lacks, such as sharing with
/// other processes. It may have been chosen through the CUDA runtime, so this asks each time.
pub(crate) fn uses_default_pool(ordinal: usize) -> bool {
    let mut pool = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    if unsafe { sys::cuDeviceGetMemPool(&mut pool, ordinal as CUdevice) }.result().is_err() {
        return false;
    }
    let is_default = pool == default_pool(ordinal);
    if !is_default {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| tracing::warn!("the program's own pool is left to the driver"));
    }
    is_default
}

/// Idle pages count as free, and stay where they are: some programs ask at every layer.
///
/// # Safety
///
/// As for `cuMemGetInfo`.
pub(crate) unsafe fn memory_info(
    free: *mut usize,
    total: *mut usize,
    driver: impl Fn() -> Code,
) -> Code {
    let Some(current) = process::current() else { return driver() };
    let runtime = match process::opening(current.ordinal(), |open| current.gpu(open)) {
        Ok(Some(gpu)) => gpu.runtime(),
        Ok(None) => return driver(),
        Err(error) => return log::failure(&error),
    };
    // Read first, so that another thread's growth meanwhile cannot be counted as free twice.
    let reserved = runtime.stats().reserved_bytes;
    let code = driver();
    if code == SUCCESS {
        let limit = runtime.settings().limit().unwrap_or(u64::MAX);
        // SAFETY: the driver has written each pointer that is not null.
        unsafe {
            if let Some(total) = total.as_mut() {
                *total = limit.min(*total as u64) as usize;
            }
            if let Some(free) = free.as_mut() {
                let in_whole_pages = limit - limit % runtime.device().granularity;
                let reachable = in_whole_pages.min(*free as u64 + reserved);
                *free = reachable.saturating_sub(runtime.taken_bytes()) as usize;
            }
        }
    }
    code
}

pub(crate) fn trim_pool(pool: CUmemoryPool, keep: u64, driver: impl Fn() -> Code) -> Code {
    then(driver, || {
        let gpu = process::served().find(|gpu| default_pool(gpu.ordinal()) == pool);
        let Some(runtime) = gpu.map(Gpu::runtime) else { return Ok(()) };
        if runtime.stats().reserved_bytes > keep {
            runtime.trim()?;
            // If another process has been quicker, the trim has still done its work.
            _ = runtime.reserve(keep);
        }
        Ok(())
    })
}

/// Access that is taken away again stays.
///
/// # Safety
///
/// As for `cuMemPoolSetAccess`.
pub(crate) unsafe fn set_access(
    pool: CUmemoryPool,
    list: *const Access,
    count: usize,
    driver: impl Fn() -> Code,
) -> Code {
    then(driver, || {
        if count == 0 || !process::start() {
            return Ok(());
        }
        let gpus = 0..result::device::get_count()? as usize;
        let mut served = gpus.filter(|&ordinal| process::is_served(ordinal));
        let Some(ordinal) = served.find(|&ordinal| default_pool(ordinal) == pool) else {
            return Ok(());
        };
        let opened = process::opening(ordinal, |open| Gpu::get_or_open(ordinal, open).map(Some));
        let Some(gpu) = opened? else { return Ok(()) };
        // SAFETY: the driver has just read that many.
        for access in unsafe { std::slice::from_raw_parts(list, count) } {
            if access.kind == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int
                && access.flags != CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE as c_int
            {
                gpu.runtime().share_memory_with(access.device as usize)?;
            }
        }
        Ok(())
    })
}

/// The driver's pool gives its idle memory back at each synchronisation, and libraries whose
/// allocations we do not see may need that. Ours goes back when the GPU is short of `headroom`.
pub(crate) fn keep_headroom_after(driver: impl Fn() -> Code) -> Code {
    let code = driver();
    if code == SUCCESS
        && process::served().next().is_some()
        && let Some(current) = process::current()
        && let Some(gpu) = Gpu::get(current.ordinal())
        && let Err(error) = keep_headroom(gpu)
    {
        tracing::warn!("cannot give idle memory back: {error}");
    }
    code
}

fn keep_headroom(gpu: &Gpu) -> Result<()> {
    /// The number of pages made when the GPU last had room. Asking the driver takes microseconds.
    static HAD_ROOM_AT: [AtomicU64; MAX_GPUS] = [const { AtomicU64::new(0) }; _];
    let (runtime, had_room_at) = (gpu.runtime(), &HAD_ROOM_AT[gpu.ordinal()]);
    let stats = runtime.stats();
    if stats.pages_created == had_room_at.load(Relaxed) {
        return Ok(());
    }
    let _relaxed = interpose::Relaxed::new()?;
    if result::mem_get_info()?.0 as u64 >= runtime.settings().headroom() {
        had_room_at.store(stats.pages_created, Relaxed);
    } else if runtime.taken_bytes() < stats.reserved_bytes {
        runtime.trim()?;
    }
    Ok(())
}

/// A reset destroys the runtime's streams and events.
pub(crate) fn reset(device: CUdevice, driver: impl Fn() -> Code) -> Code {
    if let Some(gpu) = process::served().find(|gpu| gpu.ordinal() as CUdevice == device) {
        process::leave_to_driver(gpu.ordinal(), &"the program has reset it");
        // A reset often follows a fault, after which this fails too.
        _ = gpu.runtime().trim();
    }
    driver()
}

/// The driver goes first, and so judges the arguments.
fn then(driver: impl Fn() -> Code, ours: impl FnOnce() -> Result<()>) -> Code {
    match driver() {
        SUCCESS => ours().map_or_else(|error| log::failure(&error), |()| SUCCESS),
        code => code,
    }
}
