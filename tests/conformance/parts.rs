//! Work on one part of a buffer never waits for another's, and a failure spoils only its own bytes.

use ebbtide::{Error, Readable, Result};

use crate::harness::{Bench, abort, empty, failure};
use crate::spoilt::doomed;

suite!(Plan::ranks(1), [sim, host, cuda]:
    work_on_one_block_does_not_wait_for_another,
    overlapping_parts_are_still_ordered,
    owned_parts_move_to_threads_and_are_freed_with_the_last,
    one_guard_follows_a_block_table,
    a_launch_uses_only_the_ranges_that_were_captured,
    bad_cuts_are_refused_and_lose_nothing,
);
suite!(Plan::ranks(2), [sim, host, cuda]: a_failed_receive_spoils_only_its_own_bytes);

const BLOCK: usize = 1 << 12;

fn work_on_one_block_does_not_wait_for_another(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut cache) = (runtime.stream()?, a.alloc::<u32>(32 * BLOCK)?);
    let mut out = b.alloc::<u32>(BLOCK)?;
    a.fill(&mut cache, 1)?;
    b.copy(&cache.slice(..BLOCK)?, &mut out)?;
    let slow = b.hold()?;
    b.copy(&cache.slice(..BLOCK)?, &mut out)?;
    a.fill(&mut cache.slice_mut(BLOCK..)?, 2)?;
    a.synchronize()?;

    a.fill(&mut cache.slice_mut(BLOCK - 1..BLOCK)?, 3)?;
    let overlapping = a.fence()?;
    assert!(!overlapping.is_finished()?);
    drop(slow);
    t.assert_holds(&b, &out, &[1; BLOCK])
}

fn overlapping_parts_are_still_ordered(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, c, mut x) = (runtime.stream()?, runtime.stream()?, a.alloc::<u32>(6)?);
    let (mut low, mut high) = x.split_at_mut(3)?;
    b.fill(&mut low, 1)?;
    c.fill(&mut high, 2)?;
    a.fill(&mut x.slice_mut(2..4)?, 3)?;
    for (mut chunk, on) in x.chunks_mut(5)?.zip([&c, &b]) {
        on.fill(&mut chunk.slice_mut(..1)?, 4)?;
    }
    t.assert_holds(&a, &x, &[4, 1, 3, 3, 2, 4])
}

fn owned_parts_move_to_threads_and_are_freed_with_the_last(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let whole = a.alloc::<u8>(12 * BLOCK)?.into_cast::<u32>()?;
    let mut parts = whole.into_parts(&[BLOCK, 0, 2 * BLOCK])?;
    let (mut last, b) = (parts.remove(2), runtime.stream()?);
    let filler = b.clone();
    let last = std::thread::spawn(move || filler.fill(&mut last, 7).map(|()| last));
    a.fill(&mut parts[0], 5)?;
    let last = last.join().unwrap()?;
    t.expect(&a, &parts[0], 5)?;
    drop(parts);
    assert_eq!(runtime.stats().live_bytes, 12 * BLOCK as u64);

    let slow = b.hold()?;
    t.expect(&b, &last, 7)?;
    drop(last);
    assert_eq!(runtime.stats().pending_bytes, 12 * BLOCK as u64);
    drop(slow);
    empty(&runtime)
}

fn one_guard_follows_a_block_table(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut cache) = (runtime.stream()?, a.alloc::<u32>(8 * BLOCK)?);
    b.fill(&mut cache, 0)?;
    a.wait_for(&b)?;
    let slow = b.hold()?;
    b.fill(&mut cache.slice_mut(3 * BLOCK..4 * BLOCK)?, 1)?;
    drop(cache.blocks_on(&a, BLOCK, &[5, 2, 4, 2], &[7, 2])?);
    a.synchronize()?;
    assert_refused!(cache.blocks_on(&a, BLOCK, &[8], &[]), InvalidArgument, "no block 8");

    let (base, mut blocks) = (cache.address(), cache.into_parts(&[BLOCK; 8])?);
    let [first, second, .., last] = &mut blocks[..] else { unreachable!() };
    let guard = a.access([second.view(), first.view()], [last.slice_mut(..)?])?;
    assert_eq!(guard.address(), base);
    drop(guard);
    a.synchronize()?;
    drop(a.access([blocks[3].view()], [])?);
    assert!(!a.fence()?.is_finished()?);
    drop(slow);
    Ok(())
}

fn a_launch_uses_only_the_ranges_that_were_captured(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut x) = (runtime.stream()?, a.upload(&[0u32; 4])?);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut x.slice_mut(2..)?, 2))?;
    b.fill(&mut x, 0)?;
    graph.launch(&a)?;
    let slow = b.hold()?;
    b.fill(&mut x.slice_mut(..2)?, 1)?;
    graph.launch(&a)?;
    a.synchronize()?;
    drop(slow);
    t.assert_holds(&b, &x, &[1, 1, 2, 2])
}

fn bad_cuts_are_refused_and_lose_nothing(t: &Bench) -> Result<()> {
    let (_, a) = t.open()?;
    let x = a.upload(&[1u8, 2, 3])?;
    let x = x.into_parts(&[usize::MAX, 4]).unwrap_err().buffer;
    let mut x = x.into_cast::<u32>().unwrap_err().buffer;
    assert_refused!(x.split_at_mut(4), InvalidArgument, "3 elements");
    assert!(x.chunks_mut(0).is_err() && x.blocks_on(&a, 0, &[0], &[]).is_err());
    t.assert_holds(&a, &x, &[1, 2, 3])
}

fn a_failed_receive_spoils_only_its_own_bytes(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (b, _tag) = (runtime.stream()?, ebbtide::tag("kv cache"));
    let (mut cache, mut host) = (a.alloc::<u32>(4 * BLOCK)?, runtime.pinned::<u32>(2 * BLOCK)?);
    cache.set_label("request 7");
    a.fill(&mut cache, 7)?;
    drop(comm.broadcast(&b, cache.slice_mut(4..12)?, 1)?);
    b.download(&cache.slice(..BLOCK)?, &mut host, BLOCK)?;
    a.fill(&mut cache.slice_mut(BLOCK..)?, 8)?;
    a.synchronize()?;
    abort(&comm);
    drop(comm);
    t.barrier();

    t.assert_holds(&a, &cache.slice(12..14)?, &[7, 7])?;
    let error = Error::Collective(failure(a.read(&cache)).into()).to_string();
    assert!(
        error.contains("bytes 16..48 of the buffer from tests/conformance/parts.rs"),
        "{error}"
    );
    assert!(error.contains("(kv cache) (request 7)"), "{error}");
    failure(host.get(BLOCK + 11..));
    failure(a.upload_from(&host, BLOCK, &mut a.alloc(5)?));
    host.get(BLOCK + 12..)?;

    drop(cache.write_on(&a)?);
    failure(cache.blocks_on(&a, BLOCK, &[], &[0]));
    a.fill(&mut cache.slice_mut(..8)?, 0)?;
    failure(a.read(&cache));
    a.fill(&mut cache.slice_mut(8..BLOCK)?, 0)?;
    a.read(&cache).map(drop)
}
