//! The driver's functions that this library replaces.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbtide::cudarc::driver::sys::{CUdevice, CUdeviceptr, CUmemoryPool, CUresult, CUstream};

use crate::device::{self, Access};
use crate::lookup::DriverFunction;
use crate::{Code, allocation, process};

/// Each body is given the caller's arguments, and under the last name a call of the driver's own
/// function with them. It runs under the contract of that function.
macro_rules! replace {
    ($(fn $name:ident($($argument:ident: $type:ty),*) |$driver:ident| $body:expr;)*) => {
        /// Our functions, at addresses that no other library's exports can take the place of.
        mod own {
            use super::*;
            $(
                pub unsafe extern "C" fn $name($($argument: $type),*) -> Code {
                    static DRIVER: DriverFunction =
                        DriverFunction::new(concat!(stringify!($name), "\0"));
                    let $driver = || match DRIVER.address() {
                        // SAFETY: the signature in cuda.h, and the caller's arguments.
                        Some(address) => unsafe {
                            type Function = unsafe extern "C" fn($($type),*) -> Code;
                            std::mem::transmute::<*mut c_void, Function>(address.as_ptr())(
                                $($argument),*
                            )
                        },
                        None => CUresult::CUDA_ERROR_NOT_INITIALIZED as Code,
                    };
                    let Some(_inside) = process::enter() else { return $driver() };
                    #[allow(unused_unsafe)]
                    // SAFETY: the caller keeps the contract of the driver's function.
                    let serve = AssertUnwindSafe(|| unsafe { $body });
                    catch_unwind(serve).unwrap_or(CUresult::CUDA_ERROR_UNKNOWN as Code)
                }
            )*
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> Code {
                // SAFETY: the contract is this function's own.
                unsafe { own::$name($($argument),*) }
            }
        )*

        /// Our function of this name, if there is one. It neither allocates nor locks.
        pub(crate) fn replacement(name: &CStr) -> Option<*mut c_void> {
            $(if name.to_bytes() == stringify!($name).as_bytes() {
                return Some(own::$name as *mut c_void);
            })*
            None
        }
    };
}

replace! {
    fn cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream)
        |driver| allocation::allocate(address, bytes, stream, driver);
    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream)
        |driver| allocation::free(address, driver, |gpu| gpu.free(address, stream));
    fn cuMemFree_v2(address: CUdeviceptr)
        |driver| allocation::free(address, driver, |gpu| gpu.free_finished(address));

    fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize)
        |driver| allocation::make_room_for(driver);
    fn cuMemAllocPitch_v2(
        address: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint
    ) |driver| allocation::make_room_for(driver);
    fn cuMemAllocFromPoolAsync(
        address: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream
    ) |driver| allocation::make_room_for(driver);
    fn cuMemCreate(handle: *mut u64, bytes: usize, properties: *const c_void, flags: u64)
        |driver| allocation::make_room_for(driver);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize)
        |driver| device::memory_info(free, total, driver);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize)
        |driver| device::trim_pool(pool, keep as u64, driver);
    fn cuMemPoolSetAccess(pool: CUmemoryPool, list: *const Access, count: usize)
        |driver| device::set_access(pool, list, count, driver);
    fn cuStreamSynchronize(stream: CUstream) |driver| device::keep_headroom_after(driver);
    fn cuCtxSynchronize() |driver| device::keep_headroom_after(driver);
    fn cuDevicePrimaryCtxReset_v2(gpu: CUdevice) |driver| device::reset(gpu, driver);
}
