//! Buffers that grow and shrink in place.

use std::sync::{Arc, Mutex};

use ebbtide::{Result, Runtime, Stream};

use crate::harness::{Bench, MIB, empty, open, out_of_memory};

suite!(Plan::ranks(1), [sim, host, cuda]:
    it_holds_only_the_pages_that_are_committed,
    a_range_without_memory_is_refused_by_every_route,
    a_release_goes_behind_the_last_use,
    a_range_that_is_committed_again_follows_its_earlier_uses,
    a_graph_stays_valid_as_it_shrinks_and_grows,
    a_commit_that_does_not_fit_changes_nothing,
    two_buffers_and_the_allocator_trade_memory_under_one_limit,
);
suite!(Plan::ranks(1), [sim]:
    addresses_come_back_when_it_is_dropped,
    a_lack_of_addresses_costs_the_pools_nothing,
);

/// In elements.
const PAGE: usize = (2 << 20) / 4;

fn limited(t: &Bench) -> Result<(Runtime, Stream)> {
    open(t.builder().limit("16MiB").set("page_size", "2MiB"))
}

fn it_holds_only_the_pages_that_are_committed(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let mut x = a.growable::<u32>(1000 * PAGE)?;
    assert_eq!(runtime.stats().reserved_bytes, 0);
    x.commit(PAGE - 1..PAGE + 1)?;
    x.commit(999 * PAGE..)?;
    a.fill(&mut x.slice_mut(PAGE - 1..PAGE + 1)?, 5)?;
    x.commit(PAGE..3 * PAGE)?;
    assert_eq!([x.held_bytes(), runtime.stats().live_bytes], [8 * MIB; 2]);

    x.release(PAGE + 1..)?;
    runtime.synchronize()?;
    assert_eq!([x.held_bytes(), runtime.stats().reserved_bytes], [4 * MIB; 2]);
    t.assert_holds(&a, &x.slice(PAGE - 1..PAGE + 1)?, &[5, 5])?;
    runtime.check_invariants().unwrap();
    drop(x);
    empty(&runtime)
}

fn a_range_without_memory_is_refused_by_every_route(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (mut x, comm) = (a.growable::<u32>(8)?, t.join(&runtime)?);
    x.commit(..6)?;
    x.release(2..4)?;
    let words = "bytes 8..16 of the growable buffer have no memory";
    assert_refused!(a.fill(&mut x, 1), Unavailable, words);
    assert_refused!(a.read(&x.slice(..6)?), Unavailable, words);
    assert_refused!(x.blocks_on(&a, 2, &[0], &[1]), Unavailable, words);
    assert_refused!(a.download(&x, &mut runtime.pinned(8)?, 0), Unavailable, words);
    assert_refused!(comm.broadcast(&a, &mut x, 0), Unavailable, words);
    assert_refused!(x.commit(..9), InvalidArgument, "8 elements");
    assert_refused!(a.growable::<u8>(1 << 61), InvalidArgument, "addresses");
    a.fill(&mut x.slice_mut(4..6)?, 1)
}

fn a_release_goes_behind_the_last_use(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (b, mut x) = (runtime.stream()?, a.growable::<u32>(2 * PAGE)?);
    x.commit(..)?;
    a.fill(&mut x, 3)?;
    t.expect(&b, &x.slice(PAGE..)?, 3)?;
    b.synchronize()?;
    let slow = b.hold()?;
    t.expect(&b, &x.slice(PAGE..)?, 3)?;
    x.release(..)?;
    a.synchronize()?;
    assert_eq!(runtime.trim()?.unfinished_bytes, 2 * MIB);
    drop(slow);
    runtime.synchronize()?;
    assert_eq!(runtime.stats().reserved_bytes, 0);
    Ok(())
}

fn a_range_that_is_committed_again_follows_its_earlier_uses(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (b, mut x) = (runtime.stream()?, a.growable::<u32>(PAGE)?);
    x.commit(..)?;
    a.fill(&mut x, 3)?;
    t.expect(&b, &x, 3)?;
    b.synchronize()?;
    let slow = b.hold()?;
    t.expect(&b, &x, 3)?;
    x.release(..)?;
    x.commit(..)?;
    a.fill(&mut x, 4)?;
    drop(slow);
    assert_eq!((runtime.stats().pages_created, runtime.stats().pending_bytes), (1, 0));
    t.expect(&b, &x, 4)
}

fn a_graph_stays_valid_as_it_shrinks_and_grows(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let mut x = a.growable::<u32>(2 * PAGE)?;
    x.commit(PAGE..)?;
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut x.slice_mut(PAGE..)?, 9))?;
    graph.launch(&a)?;
    x.release(..)?;
    assert_refused!(graph.launch(&a), Unavailable, "no memory");
    runtime.synchronize()?;
    x.commit(..)?;
    graph.launch(&runtime.stream()?)?;
    t.expect(&a, &x.slice(PAGE..)?, 9)?;
    drop(x);
    graph.launch(&a)?;
    drop(graph);
    empty(&runtime)
}

fn a_commit_that_does_not_fit_changes_nothing(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (_other, mut x) = (a.alloc::<u32>(4 * PAGE)?, a.growable::<u32>(100 * PAGE)?);
    x.commit(2 * PAGE..3 * PAGE)?;
    a.fill(&mut x.slice_mut(2 * PAGE..3 * PAGE)?, 1)?;
    assert!(!x.try_commit(..5 * PAGE)?);
    assert_eq!(out_of_memory(x.commit(..)).requested_bytes, 198 * MIB);
    assert_eq!(x.held_bytes(), 2 * MIB);
    assert_refused!(a.read(&x.slice(..1)?), Unavailable, "no memory");
    assert!(x.try_commit(..4 * PAGE)?);
    runtime.check_invariants().unwrap();
    t.expect(&a, &x.slice(2 * PAGE..3 * PAGE)?, 1)
}

fn two_buffers_and_the_allocator_trade_memory_under_one_limit(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (mut first, mut second) = (a.growable::<u32>(8 * PAGE)?, a.growable::<u32>(8 * PAGE)?);
    a.fill(&mut a.alloc::<u32>(8 * PAGE)?, 0)?;
    first.commit(..)?;
    a.fill(&mut first, 1)?;
    first.release(4 * PAGE..)?;
    second.commit(..4 * PAGE)?;

    let first = Arc::new(Mutex::new(first));
    let shrinking = first.clone();
    let _evictor = runtime.add_evictor(move |pressure| {
        let mut first = shrinking.lock().unwrap();
        let kept = first.held_bytes().saturating_sub(pressure.shortfall_bytes);
        first.held_bytes() > 0 && first.release(kept as usize / 4..).is_ok()
    });
    second.commit(..6 * PAGE)?;
    let _activations = a.alloc::<u32>(PAGE)?;
    assert_eq!(first.lock().unwrap().held_bytes(), 2 * MIB);
    assert_eq!(runtime.stats().peak_reserved_bytes, 16 * MIB);
    Ok(())
}

fn addresses_come_back_when_it_is_dropped(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let half = runtime.address_range().count() / 2;
    for _ in 0..5 {
        let mut x = a.growable::<u8>(half + 1)?;
        x.commit(half / 2..half / 2 + 1)?;
        a.fill(&mut x.slice_mut(half / 2..half / 2 + 1)?, 1)?;
    }
    empty(&runtime)
}

fn a_lack_of_addresses_costs_the_pools_nothing(t: &Bench) -> Result<()> {
    let (runtime, a) = open(t.builder().set("reserve", "8MiB"))?;
    drop(runtime.pinned::<u8>(1)?);
    assert_refused!(a.growable::<u8>(1 << 61), InvalidArgument, "addresses");
    let stats = runtime.stats();
    assert_eq!([stats.reserved_bytes, stats.host_reserved_bytes], [8 * MIB, 2 * MIB]);
    Ok(())
}
