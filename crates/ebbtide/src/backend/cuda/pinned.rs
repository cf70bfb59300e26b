//! Page-locked host memory.
//!
//! `cuMemFreeHost` waits for the whole device, and no other thread can queue work meanwhile. Beside
//! a receive whose sender is waiting for this process, that is a deadlock. So the memory is mapped
//! as the device's pages are, if the driver can do that, which it can from CUDA 13.

use std::mem::ManuallyDrop;
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys;
use cudarc::driver::sys::CUmemLocationType::{
    CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_LOCATION_TYPE_HOST,
};

use super::context::{Context, driver};
use super::pages::{access_from, location, properties_at, set_access};
use super::timeout;
use crate::Result;
use crate::background::Teardown;

/// Allocations that are freed together. Drop it only once the device has finished with them.
pub(super) struct Pinned {
    context: Context,
    allocations: Vec<Allocation>,
}

/// The context must be current when one is made or dropped.
enum Allocation {
    Mapped { address: u64, bytes: usize },
    Allocated { address: u64 },
}

impl Allocation {
    fn map(device: sys::CUdevice, bytes: usize) -> Result<Self> {
        let host = location(CU_MEM_LOCATION_TYPE_HOST, 0);
        let (properties, mut unit, mut address, mut page) = (properties_at(host), 0, 0, 0);
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the pointers are valid for each call, and the addresses are newly reserved.
        unsafe {
            driver!(cuMemGetAllocationGranularity(&mut unit, &properties, least))?;
            let bytes = bytes.checked_next_multiple_of(unit).unwrap_or(bytes);
            driver!(cuMemAddressReserve(&mut address, bytes, 0, 0, 0))?;
            let allocation = Self::Mapped { address, bytes };
            driver!(cuMemCreate(&mut page, bytes, &properties, 0))?;
            // The mapping keeps the memory.
            driver!(cuMemMap(address, bytes, 0, page, 0)).and(driver!(cuMemRelease(page)))?;
            let users = [host, location(CU_MEM_LOCATION_TYPE_DEVICE, device)];
            set_access(address, bytes as u64, &users.map(access_from)).map(|()| allocation)
        }
    }

    fn allocate(bytes: usize) -> Result<Self> {
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        Ok(Self::Allocated { address: memory as u64 })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's own, and neither the host nor the device is using it.
        unsafe {
            match *self {
                Self::Mapped { address, bytes } => {
                    sys::cuMemUnmap(address, bytes);
                    sys::cuMemAddressFree(address, bytes)
                }
                Self::Allocated { address } => sys::cuMemFreeHost(address as _),
            }
        };
    }
}

impl Pinned {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), allocations: Vec::new() }
    }

    /// Returns the address of new memory, which is the same on the host and on the device.
    pub fn allocate(&mut self, bytes: usize) -> Result<usize> {
        let _entered = self.context.enter_relaxed()?;
        let allocation = Allocation::map(self.context.cudarc().cu_device(), bytes)
            .or_else(|_| Allocation::allocate(bytes))?;
        let (Allocation::Mapped { address, .. } | Allocation::Allocated { address }) = allocation;
        self.allocations.push(allocation);
        Ok(address as usize)
    }

    /// For memory that a copy may still use.
    pub fn leak(&mut self) {
        self.allocations.drain(..).for_each(std::mem::forget);
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.allocations.append(&mut other.allocations);
    }
}

impl Drop for Pinned {
    /// On another thread, since gigabytes take seconds and `cuMemFreeHost` may never return.
    fn drop(&mut self) {
        const COURTESY: Duration = Duration::from_millis(200);
        if self.allocations.is_empty() {
            return;
        }
        // With no thread to be had, they are leaked.
        let allocations = ManuallyDrop::new(std::mem::take(&mut self.allocations));
        let (context, teardown) = (self.context.clone(), Teardown::begin());
        let freeing = timeout::in_background("ebbtide-unpin", move || {
            let (_teardown, context) = (teardown, context);
            let _entered = context.enter_relaxed();
            drop(ManuallyDrop::into_inner(allocations));
        });
        // On an idle device, it is then over before the caller queues work that it would wait for.
        _ = freeing.map(|done| done.recv_timeout(COURTESY));
    }
}
