//! Sizes, reservations, trimming, and running out.

use std::sync::{Arc, Mutex};

use ebbtide::{Buffer, Reduce, Result};

use crate::harness::{Bench, MIB, assert_at_most, empty, eventually, open, out_of_memory};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_reservation_serves_every_size_and_stream,
    every_rounding_aligns_and_no_size_overflows,
    allocating_beside_a_communicator_makes_no_device_call,
    running_out_says_who_holds_the_memory_and_is_recoverable,
    pending_blocks_are_used_before_running_out,
    the_eviction_callback_runs_until_the_request_fits,
    idle_pages_go_back_by_themselves,
    fills_and_copies_reach_exactly_their_range,
);
suite!(Plan::ranks(1).alone(), [sim, host, cuda]: a_model_unloads_from_any_thread_beside_another);
suite!(Plan::ranks(2).alone(), [sim, host, cuda]: a_communicator_works_when_the_cache_fills_the_device);

fn a_reservation_serves_every_size_and_stream(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("reserve", t.mib(1024))?;
    let streams = [a, runtime.stream()?];
    let before = runtime.stats();
    assert_eq!(before.reserved_bytes, t.mib(1024));
    let rising: Vec<usize> = (0..=t.mib(64).ilog2()).map(|power| 1 << power).collect();
    for (batch, &bytes) in rising.iter().chain(rising.iter().rev()).enumerate() {
        let stream = &streams[batch % 2];
        let mut buffers = Vec::new();
        for extra in 0..12 {
            buffers.push(stream.alloc::<u8>(bytes + extra)?);
            stream.fill(&mut buffers[extra], 0)?;
        }
    }
    assert_eq!(runtime.stats().pages_created, before.pages_created);
    empty(&runtime)
}

fn every_rounding_aligns_and_no_size_overflows(t: &Bench) -> Result<()> {
    for multiple in [256, 512, 4096, 2 * MIB] {
        for divisions in ["off", "1", "4", "1024"] {
            let builder = t.builder().set("round_to", &multiple.to_string());
            let (runtime, a) = open(builder.set("roundup_power2_divisions", divisions))?;
            let sizes = [0, 1, 511, 513, MIB as usize + 1];
            let buffers = sizes.map(|bytes| a.alloc::<u8>(bytes).unwrap());
            for pair in buffers.windows(2) {
                let (low, high) = (&pair[0], &pair[1]);
                assert!(low.address().abs_diff(high.address()) >= low.len().max(1) as u64);
            }
            assert!(buffers.iter().all(|buffer| buffer.address().is_multiple_of(256)));
            assert!(runtime.stats().live_bytes.is_multiple_of(multiple));

            let before = runtime.stats().reserved_bytes;
            assert_refused!(a.alloc::<u8>(usize::MAX), InvalidArgument, "overflows");
            assert_refused!(a.alloc::<u64>(usize::MAX / 4), InvalidArgument, "overflows");
            out_of_memory(a.alloc::<u8>(1 << 61));
            assert_eq!(runtime.stats().reserved_bytes, before);
            runtime.check_invariants().unwrap();
        }
    }
    Ok(())
}

fn allocating_beside_a_communicator_makes_no_device_call(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let _comm = t.join_warm(&a, 2048)?;
    let cycle = || a.alloc::<u8>(8 << 10)?.write_on(&a).map(drop);
    let activity = || {
        let stats = runtime.stats();
        let calls = t.sim.as_ref().map(|sim| sim.calls());
        (stats.fences, stats.events, stats.pages_created, stats.pages_moved, calls)
    };
    cycle()?;
    let warm = activity();
    (0..100_000).try_for_each(|_| cycle())?;
    assert_eq!(activity(), warm);
    Ok(())
}

fn running_out_says_who_holds_the_memory_and_is_recoverable(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(1024))?;
    let (sender, reported) = std::sync::mpsc::channel();
    runtime.on_out_of_memory(move |report, snapshot| {
        sender.send((report.requested_bytes, snapshot.stats.live_bytes)).unwrap();
    });
    let _small = a.alloc::<u32>(t.words(128))?;
    let tag = ebbtide::tag("kv cache");
    let (_cache, line) = (a.alloc::<u32>(t.words(512))?, line!());
    drop(tag);

    let report = out_of_memory(a.alloc::<u32>(t.words(512)));
    assert_eq!((report.requested_bytes, report.limit), (t.mib(512), Some(t.mib(1024))));
    assert_eq!(report.stats.live_bytes, t.mib(640));
    let largest = report.largest[0];
    assert_eq!((largest.tag, largest.site.line(), largest.bytes), ("kv cache", line, t.mib(512)));
    assert!(report.to_string().contains(&format!("memory.rs:{line}")), "{report}");
    assert_eq!(reported.try_iter().collect::<Vec<_>>(), [(t.mib(512), t.mib(640))]);

    runtime.check_invariants().unwrap();
    let mut rest = a.alloc(t.words(384))?;
    a.fill(&mut rest, 9)?;
    t.expect(&a, &rest, 9)
}

fn pending_blocks_are_used_before_running_out(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    runtime.set_pending_budget(None);
    let b = runtime.stream()?;
    let gate = b.hold()?;
    for value in 0..4 {
        let mut x = a.alloc(t.words(128))?;
        b.fill(&mut x, value)?;
        t.expect(&b, &x, value)?;
        b.fence()?;
    }
    let mut x = a.alloc(t.words(128))?;
    a.fill(&mut x, 9)?;
    let stats = runtime.stats();
    assert_eq!((stats.inserted_waits, stats.pending_bytes), (1, t.mib(384)));
    drop(gate);
    runtime.synchronize()?;
    t.expect(&a, &x, 9)
}

fn the_eviction_callback_runs_until_the_request_fits(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let entries = (0..8).map(|_| a.alloc::<u32>(t.words(64)));
    let cache = Arc::new(Mutex::new(entries.collect::<Result<Vec<_>>>()?));
    let evictable = Arc::downgrade(&cache);
    runtime.on_pressure(move |_| evictable.upgrade().unwrap().lock().unwrap().pop().is_some());

    let _fits = a.alloc::<u32>(t.words(192))?;
    assert_eq!(cache.lock().unwrap().len(), 5);

    // A callback that claims success and frees nothing must not loop for ever.
    runtime.on_pressure(|_| true);
    out_of_memory(a.alloc::<u32>(t.words(64)));
    Ok(())
}

fn idle_pages_go_back_by_themselves(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("idle_release", "10ms")?;
    let (mut kept, mut burst) = (a.alloc(t.words(64))?, a.alloc::<u32>(t.words(512))?);
    a.fill(&mut kept, 1)?;
    a.fill(&mut burst, 2)?;
    drop(burst);
    eventually("the burst's pages have gone", || {
        Ok(runtime.stats().reserved_bytes <= t.mib(64) + t.slack())
    })?;
    t.expect(&a, &kept, 1)
}

fn fills_and_copies_reach_exactly_their_range(t: &Bench) -> Result<()> {
    let (_, a) = t.open()?;
    let mut expected: Vec<u64> = (0..300_001).collect();
    let mut x = a.upload(&expected)?;
    let wide = 0x0102_0304_0506_0708;
    a.fill(&mut x.slice_mut(3..100_000)?, wide)?;
    expected[3..100_000].fill(wide);
    a.fill(&mut x.slice_mut(1..2)?.cast_mut::<u8>()?, 0xff)?;
    expected[1] = u64::MAX;
    a.copy(&a.upload(&[7, 8])?, &mut x.slice_mut(299_999..)?)?;
    expected[299_999..].copy_from_slice(&[7, 8]);
    a.fill(&mut x.slice_mut(5..5)?, 0)?;
    t.assert_holds(&a, &x, &expected)?;

    assert_refused!(x.slice(..300_002), InvalidArgument, "300001 elements");
    assert_refused!(a.write(&[1], &mut x), InvalidArgument, "1 elements into 300001");
    let (_, stranger) = t.open()?;
    assert_refused!(stranger.fill(&mut x, 0), InvalidArgument, "another runtime");
    Ok(())
}

fn a_model_unloads_from_any_thread_beside_another(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let mut other = a.alloc(t.words(256))?;
    a.fill(&mut other, 42)?;
    let load = || -> Result<Vec<Buffer<u32>>> {
        let stream = runtime.stream()?;
        let layers = (0..8).map(|_| stream.alloc(t.words(1024)));
        let mut layers = layers.collect::<Result<Vec<_>>>()?;
        for layer in &mut layers {
            stream.fill(&mut layer.slice_mut(..1024)?, 1)?;
        }
        Ok(layers)
    };
    for _ in 0..20 {
        let model = std::thread::scope(|scope| scope.spawn(load).join().unwrap())?;
        let loaded = t.device_use(&runtime)?;
        let unload = || {
            drop(model);
            runtime.synchronize()?;
            runtime.trim().map(|trimmed| assert_eq!(trimmed.unfinished_bytes, 0))
        };
        std::thread::scope(|scope| scope.spawn(unload).join().unwrap())?;
        let fall = loaded.saturating_sub(t.device_use(&runtime)?);
        assert_at_most("the fall's error", fall.abs_diff(t.mib(8192)), t.slack());
    }
    t.expect(&a, &other, 42)
}

fn a_communicator_works_when_the_cache_fills_the_device(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("page_size", "64MiB")?;
    // Ranks on one GPU take half each; on the other backends each has a device to itself.
    for (rank, share) in [(0, 2), (1, 1), (0, 1)] {
        t.barrier();
        let free = runtime.account()?.device_free_bytes.saturating_sub(64 * MIB);
        if rank == t.rank {
            runtime.reserve(runtime.stats().reserved_bytes + free / share)?;
        }
    }
    assert_at_most("free", runtime.account()?.device_free_bytes, 128 * MIB);

    let comm = t.join(&runtime)?;
    comm.warm_up()?;
    let mut y = a.alloc(1 << 16)?;
    a.fill(&mut y, 4)?;
    t.expect(&a, &comm.all_reduce(&a, y, Reduce::Sum)?.synchronize()?, 8)?;
    let given_up = t.share(&[u8::from(runtime.stats().pages_released > 0)]);
    assert!(given_up.contains(&vec![1]), "no rank made room");
    Ok(())
}
