//! Allocating for a program that does not say which streams use its buffers.

use ebbtide::{Result, Stream};

use crate::harness::{Bench, assert_at_most, empty, eventually};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_block_leaves_its_stream_only_once_every_stream_has_passed_its_drop,
    a_recorded_block_returns_once_that_stream_alone_has_passed,
    a_recorded_stream_that_is_stuck_costs_memory_and_holds_up_no_other,
    a_capture_survives_requests_on_other_streams,
);

// No real device is small enough to run short of addresses in a test.
suite!(Plan::ranks(1), [sim]: a_stream_that_stays_stuck_does_not_use_up_the_addresses);

fn a_stream_that_stays_stuck_does_not_use_up_the_addresses(_: &Bench) -> Result<()> {
    let sim = ebbtide::sim::Sim::builder().capacity(1 << 30).build();
    let runtime = ebbtide::Runtime::builder().sim(sim).open()?;
    let (a, _gate) = (runtime.stream()?.for_untracked_use(), runtime.stream()?.hold()?);
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..20_000 {
        if live.len() == 5 {
            live.swap_remove(random.usize(..5));
        }
        live.push(a.alloc::<u8>(random.usize(1..=100) << 20)?);
    }
    assert!(runtime.stats().mapped_address_bytes > 4 << 30, "too few pages moved to show it");
    Ok(())
}

fn untracked(t: &Bench) -> Result<(Stream, Stream, Stream)> {
    let (runtime, a) = t.open()?;
    Ok((a.for_untracked_use(), runtime.stream()?.for_untracked_use(), runtime.stream()?))
}

fn a_block_leaves_its_stream_only_once_every_stream_has_passed_its_drop(t: &Bench) -> Result<()> {
    let (a, b, unnamed) = untracked(t)?;
    let (runtime, x) = (a.runtime(), a.alloc::<u32>(t.words(256))?);
    let (address, gate) = (x.address(), unnamed.hold()?);
    drop(x);
    assert_eq!(runtime.trim()?.released_bytes, 0);
    let other = b.alloc::<u32>(t.words(256))?;
    assert_eq!((runtime.stats().pages_moved, runtime.stats().inserted_waits), (0, 0));
    assert_ne!(other.address(), address);
    assert_eq!(a.alloc::<u32>(t.words(256))?.address(), address);

    drop(gate);
    runtime.synchronize()?;
    let created = runtime.stats().pages_created;
    drop((b.alloc::<u32>(t.words(256))?, other));
    assert_eq!(runtime.stats().pages_created, created);
    empty(runtime)
}

fn a_recorded_block_returns_once_that_stream_alone_has_passed(t: &Bench) -> Result<()> {
    let (a, _, side) = untracked(t)?;
    let (runtime, receiving) = (a.runtime(), a.runtime().stream()?);
    let _gate = receiving.hold()?;
    for _ in 0..20 {
        a.alloc::<u32>(t.words(256))?.record_stream(&side)?;
    }
    assert_at_most("reserved", runtime.stats().peak_reserved_bytes, 2 * t.mib(256) + t.slack());
    assert_eq!(runtime.stats().inserted_waits, 0);
    Ok(())
}

fn a_recorded_stream_that_is_stuck_costs_memory_and_holds_up_no_other(t: &Bench) -> Result<()> {
    let (runtime, original) = t.open()?;
    let (a, side) = (original.for_untracked_use(), runtime.stream()?);
    let gate = side.hold()?;
    for _ in 0..4 {
        a.alloc::<u32>(t.words(256))?.record_stream(&side)?;
        original.synchronize()?;
    }
    assert_eq!(runtime.stats().pending_bytes, 4 * t.mib(256));
    drop(gate);
    eventually("the blocks return", || runtime.trim().map(|_| runtime.stats().pending_bytes == 0))
}

fn a_capture_survives_requests_on_other_streams(t: &Bench) -> Result<()> {
    let (a, b, capturing) = untracked(t)?;
    let mut y = capturing.alloc::<u32>(64)?;
    drop(a.alloc::<u32>(t.words(256))?);
    let (graph, ()) = capturing.capture(&a.runtime().graph_pool(), || {
        drop(b.alloc::<u32>(t.words(256))?);
        capturing.fill(&mut y, 3)
    })?;
    graph.launch(&capturing)?;
    t.expect(&capturing, &y, 3)
}
