//! Overwrites small allocations as they are freed, so that a schedule which follows a pointer out
//! of one crashes instead of passing.

use std::alloc::{GlobalAlloc, Layout, System};

const MOST_BYTES: usize = 1024;

struct Poisoning;

#[global_allocator]
static ALLOCATOR: Poisoning = Poisoning;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Poisoning {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up `layout.size()` bytes that `System` gave.
        unsafe {
            memory.write_bytes(0xdd, layout.size().min(MOST_BYTES));
            System.dealloc(memory, layout);
        }
    }
}
