//! Page-locked host memory.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys;

use super::context::{Context, driver};
use super::timeout;
use crate::Result;
use crate::background::Teardown;

/// Allocations that are freed together.
pub(super) struct Pinned {
    context: Context,
    addresses: Vec<usize>,
}

impl Pinned {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), addresses: Vec::new() }
    }

    /// Returns the address of new memory, which is the same on the host and on the device.
    pub fn allocate(&mut self, bytes: usize) -> Result<usize> {
        let _entered = self.context.enter_relaxed()?;
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        self.addresses.push(memory as usize);
        Ok(memory as usize)
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.addresses.append(&mut other.addresses);
    }
}

impl Drop for Pinned {
    /// Freeing pinned memory waits for the whole device. That protects copies in flight, but may
    /// never end, so it happens on another thread.
    fn drop(&mut self) {
        const COURTESY: Duration = Duration::from_millis(200);
        if self.addresses.is_empty() {
            return;
        }
        let (context, addresses) = (self.context.clone(), std::mem::take(&mut self.addresses));
        let teardown = Teardown::begin();
        let freeing = timeout::in_background("ebbtide-unpin", move || {
            let (_teardown, _entered) = (teardown, context.enter_relaxed());
            for address in addresses {
                // SAFETY: the address came from `allocate`, and the host has finished with it.
                unsafe { sys::cuMemFreeHost(address as _) };
            }
        });
        // On an idle device, it is then over before the caller queues work that it would wait for.
        _ = freeing.map(|done| done.recv_timeout(COURTESY));
    }
}
