//! Pinned host buffers, the copies that reach them, and awaiting those.

use ebbtide::Result;

use crate::harness::{Bench, MIB, block_on, open_soon, out_of_memory};

suite!(Plan::ranks(1), [sim, host, cuda]:
    scattered_blocks_go_to_the_host_and_back,
    thousands_of_blocks_across_pages_queue_behind_a_stuck_stream,
    the_host_waits_only_for_copies_of_its_own_range,
    a_dropped_buffer_is_reused_only_after_its_copy,
    pinned_memory_is_pooled_capped_and_barely_rounded,
    bad_copies_are_refused,
    a_fence_can_be_awaited_and_cancelled,
    an_awaited_fence_has_a_deadline,
);
suite!(Plan::ranks(1), [host]: threads_share_the_last_slab);

fn scattered_blocks_go_to_the_host_and_back(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut host) = (runtime.stream()?, runtime.pinned::<u32>(8)?);
    let mut cache = a.upload(&[0u32, 1, 10, 11, 20, 21, 30, 31])?;
    host.get_mut(6..)?.copy_from_slice(&[8, 9]);
    block_on(b.download_blocks(&cache, &mut host, 2, &[(3, 0), (1, 2), (0, 1)])?)?;
    assert!(t.sim.is_some() || host.get(..)? == [30, 31, 0, 1, 10, 11, 8, 9]);
    a.upload_blocks(&host, &mut cache, 2, &[(3, 0), (0, 1)])?;
    b.copy_blocks(&mut cache, 2, &[(0, 2), (0, 3)])?;
    a.upload_from(&host, 3, &mut cache.slice_mut(7..)?)?;
    host.get_mut(..)?.fill(0);
    t.assert_holds(&b, &cache, &[8, 9, 30, 31, 8, 9, 8, 1])
}

fn thousands_of_blocks_across_pages_queue_behind_a_stuck_stream(t: &Bench) -> Result<()> {
    const BLOCKS: usize = 4000;
    // No page is a multiple of it.
    const WORDS: usize = 1001;
    let (runtime, a) = t.open_with("page_size", "2MiB")?;
    let words = Vec::from_iter(0..(BLOCKS * WORDS) as u32);
    let (mut cache, mut host) = (a.upload(&words)?, runtime.pinned::<u32>(words.len())?);
    let reversed = Vec::from_iter((0..BLOCKS).zip((0..BLOCKS).rev()));
    let stuck = a.hold()?;
    a.download_blocks(&cache, &mut host, WORDS, &reversed)?;
    a.fill(&mut cache, 0)?;
    a.upload_blocks(&host, &mut cache, WORDS, &reversed)?;
    drop(stuck);
    assert!(t.sim.is_some() || host.get(..)?.rchunks(WORDS).eq(words.chunks(WORDS)));
    t.assert_holds(&a, &cache, &words)
}

fn the_host_waits_only_for_copies_of_its_own_range(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("deadline", "200ms")?;
    let (mut x, mut host) = (a.upload(&[4u32; 2])?, runtime.pinned::<u32>(6)?);
    let slow = a.hold()?;
    a.download(&x, &mut host, 0)?;
    a.upload_from(&host, 2, &mut x)?;
    assert_refused!(host.get(1..2), Timeout, "a copy to or from a host buffer");
    assert_refused!(host.get_mut(3..), Timeout, "a copy to or from a host buffer");
    host.get(2..)?;
    host.get_mut(4..)?;
    drop(slow);
    assert!(host.get(..2)? == [4, 4] || t.sim.is_some());
    Ok(())
}

fn a_dropped_buffer_is_reused_only_after_its_copy(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (x, mut first) = (a.upload(&[4u32; 64])?, runtime.pinned::<u32>(64)?);
    let (address, slow) = (first.get(..)?.as_ptr(), a.hold()?);
    let landed = a.download(&x, &mut first, 0)?;
    drop(first);
    runtime.trim()?;
    assert_ne!(runtime.pinned::<u32>(64)?.get_mut(..)?.as_ptr(), address);
    drop(slow);
    landed.synchronize()?;
    assert_eq!(runtime.pinned::<u32>(64)?.get_mut(..)?.as_ptr(), address);
    Ok(())
}

fn pinned_memory_is_pooled_capped_and_barely_rounded(t: &Bench) -> Result<()> {
    let (runtime, _) = t.open_with("host_limit", "200MiB")?;
    let held = || [runtime.stats().host_live_bytes, runtime.stats().host_reserved_bytes];
    let large = runtime.pinned::<u8>(259 << 19)?;
    assert_eq!(held(), [259 << 19, 130 * MIB]);
    let refusal = out_of_memory(runtime.pinned::<u8>(80 << 20)).to_string();
    assert!(refusal.contains("`host_limit`"), "{refusal}");
    drop(large);
    let halves = [runtime.pinned::<u8>(65 << 20)?, runtime.pinned::<u8>(65 << 20)?];
    assert_eq!(held(), [130 * MIB; 2]);
    drop(halves);
    drop(runtime.pinned::<u8>(150 << 20)?);
    assert_eq!(held(), [0, 150 * MIB]);
    runtime.trim()?;
    assert_eq!((held(), runtime.stats().reserved_bytes), ([0, 0], 0));
    Ok(())
}

fn bad_copies_are_refused(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (mut x, mut host) = (a.alloc::<u32>(4)?, runtime.pinned::<u32>(4)?);
    assert_refused!(a.download(&x, &mut host, 1), InvalidArgument, "4 elements");
    assert_refused!(a.upload_blocks(&host, &mut x, 2, &[(2, 0)]), InvalidArgument, "no block 2");
    assert_refused!(a.upload_blocks(&host, &mut x, 2, &[(0, 1), (1, 1)]), InvalidArgument, "twice");
    assert_refused!(a.copy_blocks(&mut x, 1, &[(0, 1), (1, 2)]), InvalidArgument, "both read");
    assert_refused!(
        a.download(&x, &mut t.open()?.0.pinned(4)?, 0),
        InvalidArgument,
        "another runtime"
    );
    let captured = a.capture(&runtime.graph_pool(), || a.upload_from(&host, 0, &mut x));
    assert_refused!(captured, Capture, "the host");
    a.download(&x.slice(..0)?, &mut runtime.pinned(0)?, 0)?.synchronize()
}

fn a_fence_can_be_awaited_and_cancelled(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut x) = (runtime.stream()?, a.alloc::<u32>(4)?);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut x, 6))?;
    let (_stuck, slow) = (b.hold()?, a.hold()?);
    let mut never = std::pin::pin!(b.fence()?.into_future());
    let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
    assert!(never.as_mut().poll(context).is_pending());
    graph.launch(&a)?;
    open_soon(slow);
    let launched = a.fence()?;
    block_on(launched.clone())?;
    assert!(launched.is_finished()?);
    Ok(())
}

fn an_awaited_fence_has_a_deadline(t: &Bench) -> Result<()> {
    let (_, a) = t.open_with("deadline", "100ms")?;
    let _stuck = a.hold()?;
    assert_refused!(block_on(a.fence()?), Timeout, "100ms");
    Ok(())
}

fn threads_share_the_last_slab(t: &Bench) -> Result<()> {
    let ((runtime, _), round) = (t.open_with("host_limit", "2MiB")?, std::sync::Barrier::new(4));
    let refusals = || {
        let is_refused = |_: &u32| {
            round.wait();
            let refused = runtime.pinned::<u8>(1).is_err();
            round.wait().is_leader().then(|| runtime.trim());
            refused
        };
        (0..2000).filter(is_refused).count()
    };
    let threads =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(refusals)).map(|t| t.join()));
    assert_eq!(threads.map(Result::unwrap), [0; 4]);
    Ok(())
}
