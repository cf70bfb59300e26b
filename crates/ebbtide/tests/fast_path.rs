//! A warm allocation or drop touches neither the backend nor the host's heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ebbtide::sim::Sim;
use ebbtide::{Buffer, PoolOptions, Runtime, Stream};

thread_local! {
    static HEAP_CALLS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn open() -> (Sim, Runtime, Stream) {
    let sim = Sim::default();
    let runtime = Runtime::builder().sim(sim.clone()).open().unwrap();
    let stream = runtime.stream().unwrap();
    (sim, runtime, stream)
}

#[track_caller]
fn assert_warm_pass_calls_nothing(sim: &Sim, alloc: impl Fn(usize) -> Buffer<u8>) {
    let pass = || {
        let before = HEAP_CALLS.get();
        let mut live = [const { None }; 61];
        for step in 0..5_000_usize {
            live[step * step % 61] = Some(alloc(1 << (step % 23)));
        }
        drop(live);
        HEAP_CALLS.get() - before
    };
    assert!(pass() > 0, "the first pass grows the allocator's tables");
    pass();
    let calls = sim.calls().total();
    assert_eq!(pass(), 0);
    assert_eq!(sim.calls().total(), calls);
}

#[test]
fn a_warm_pass_makes_no_backend_call_and_no_heap_call() {
    let (sim, runtime, stream) = open();
    runtime.reserve(1 << 30).unwrap();
    assert_warm_pass_calls_nothing(&sim, |bytes| stream.alloc(bytes).unwrap());
}

#[test]
fn a_warm_pass_in_a_named_pool_makes_no_backend_call_and_no_heap_call() {
    let named = PoolOptions::new("kv");
    for options in [named.clone(), named.clone().cap(1 << 30), named.reserve(1 << 30)] {
        let (sim, runtime, stream) = open();
        let pool = runtime.pool(options).unwrap();
        // Otherwise later passes may still be moving pages.
        drop(pool.alloc::<u8>(&stream, 1 << 30).unwrap());
        assert_warm_pass_calls_nothing(&sim, |bytes| pool.alloc(&stream, bytes).unwrap());
    }
}
