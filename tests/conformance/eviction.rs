//! A cache that fills the runtime gives way to requests, and loses no more than they need.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ebbtide::{
    Buffer, Evictor, PoolOptions, Pressure, PressureCause, Reduce, Registration, Result, Runtime,
    Sleep, Stream,
};

use crate::harness::{Bench, MIB, empty, open, open_soon, out_of_memory};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_try_calls_nobody_back_and_is_no_failure,
    two_threads_never_fail_while_something_can_go,
    eviction_goes_on_past_an_entry_that_is_still_shared,
    a_request_that_can_never_fit_evicts_nothing,
    a_pools_cap_concerns_only_its_own_evictors,
    a_pool_whose_free_bytes_are_scattered_evicts_nothing_elsewhere,
    a_commit_that_can_never_fit_evicts_nothing,
    a_capture_evicts_only_what_it_needs,
    a_wake_and_a_reservation_evict,
    evictors_are_asked_in_turn_until_they_are_dropped,
    the_budget_fits_beside_named_pools,
    a_limit_can_change,
    a_paged_cache_loses_only_as_many_blocks_as_the_request_needs,
    a_request_waits_only_once_for_a_registration_that_cannot_end,
);
suite!(Plan::ranks(1), [host, cuda]:
    a_capture_waits_for_a_busy_device_before_it_fails,
    an_allocation_waits_for_released_pages_before_it_evicts,
);
suite!(Plan::ranks(2), [host, cuda]: a_commit_evicts_rather_than_wait_for_a_receive);

const ENTRY: usize = 2 << 20;

#[derive(Clone, Default)]
struct Cache(Arc<Mutex<VecDeque<Arc<Buffer<u8>>>>>);

impl Cache {
    /// Takes all the memory that is left, and evicts the oldest entry under pressure.
    fn filling(a: &Stream) -> (Self, Evictor) {
        let cache = Self::default();
        std::iter::from_fn(|| a.try_alloc(ENTRY).unwrap()).for_each(|entry| cache.push(entry));
        let evicted = cache.clone();
        (cache, a.runtime().add_evictor(move |_| evicted.pop()))
    }

    fn push(&self, entry: Buffer<u8>) {
        self.0.lock().unwrap().push_back(Arc::new(entry));
    }

    fn pop(&self) -> bool {
        self.0.lock().unwrap().pop_front().is_some()
    }

    fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

fn limited(t: &Bench) -> Result<(Runtime, Stream)> {
    open(t.builder().limit("64MiB").set("page_size", "2MiB"))
}

fn a_try_calls_nobody_back_and_is_no_failure(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (cache, _evictor) = Cache::filling(&a);
    runtime.on_out_of_memory(|_, _| panic!("a try was reported"));
    let (mut entries, pool) = (cache.0.lock().unwrap(), runtime.pool(PoolOptions::new("other"))?);
    assert!(a.try_alloc::<u8>(ENTRY)?.is_none() && pool.try_alloc::<u8>(&a, ENTRY)?.is_none());
    entries.pop_front();
    assert!(a.try_alloc::<u8>(ENTRY)?.is_some());
    assert_eq!((entries.len(), runtime.stats().out_of_memory), (31, 0));
    Ok(())
}

fn two_threads_never_fail_while_something_can_go(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (cache, _evictor) = Cache::filling(&a);
    let insert = || {
        let own = runtime.stream()?;
        (0..1000).try_for_each(|_| own.alloc(ENTRY).map(|entry| cache.push(entry)))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(insert);
        insert().and(other.join().unwrap())
    })
}

fn eviction_goes_on_past_an_entry_that_is_still_shared(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (cache, _evictor) = Cache::filling(&a);
    let _running: Vec<_> = cache.0.lock().unwrap().iter().take(3).cloned().collect();
    a.alloc::<u8>(ENTRY)?;
    assert_eq!((cache.len(), runtime.stats().evictions), (28, 4));
    Ok(())
}

fn a_request_that_can_never_fit_evicts_nothing(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let small = runtime.pool(PoolOptions::new("small").cap(4 * MIB))?;
    let (cache, _evictor) = Cache::filling(&a);
    runtime.on_pressure(|_| panic!("it cannot help"));
    out_of_memory(a.alloc::<u8>(65 << 20));
    out_of_memory(small.alloc::<u8>(&a, 5 << 20));
    out_of_memory(runtime.pool(PoolOptions::new("huge").reserve(65 * MIB)));
    assert_eq!(cache.len(), 32);
    Ok(())
}

fn a_pools_cap_concerns_only_its_own_evictors(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let adapters = runtime.pool(PoolOptions::new("adapters").cap(4 * MIB))?;
    let loaded = Mutex::new(Some(adapters.alloc::<u8>(&a, 4 << 20)?));
    let (cache, _evictor) = Cache::filling(&a);
    out_of_memory(adapters.alloc::<u8>(&a, 1 << 20));
    let _own = adapters.add_evictor(move |pressure| {
        let Pressure { pool, cause, shortfall_bytes, .. } = pressure;
        assert_eq!((&**pool, *cause, *shortfall_bytes), ("adapters", PressureCause::PoolCap, MIB));
        loaded.lock().unwrap().take().is_some()
    });
    adapters.alloc::<u8>(&a, 1 << 20)?;
    assert_eq!(cache.len(), 30);
    Ok(())
}

fn a_pool_whose_free_bytes_are_scattered_evicts_nothing_elsewhere(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let adapters = runtime.pool(PoolOptions::new("adapters").cap(8 * MIB))?;
    let halves = (0..6).map(|_| adapters.alloc::<u8>(&a, ENTRY / 2));
    let _kept: Vec<_> = halves.collect::<Result<Vec<_>>>()?.into_iter().step_by(2).collect();
    let (cache, _evictor) = Cache::filling(&a);
    cache.0.lock().unwrap().truncate(20);
    runtime.synchronize()?;
    runtime.trim()?;
    out_of_memory(adapters.alloc::<u8>(&a, 5 << 20));
    assert_eq!(cache.len(), 20);
    Ok(())
}

/// The victims are scattered, so the last block moves into each one's place.
fn a_paged_cache_loses_only_as_many_blocks_as_the_request_needs(t: &Bench) -> Result<()> {
    const WORDS: usize = 16 << 10;
    let (runtime, a) = limited(t)?;
    let (mut blocks, owners) = (a.growable::<u32>(1024 * WORDS)?, Vec::from_iter(0..1024u32));
    blocks.commit(..)?;
    for (mut block, &owner) in blocks.chunks_mut(WORDS)?.zip(&owners) {
        a.fill(&mut block, owner)?;
    }
    let cache = Arc::new(Mutex::new((blocks, owners, fastrand::Rng::with_seed(1))));
    let (evicted, copies) = (cache.clone(), a.clone());
    let _evictor = runtime.add_evictor(move |pressure| {
        let (blocks, owners, random) = &mut *evicted.lock().unwrap();
        for _ in 0..pressure.shortfall_bytes.div_ceil(4 * WORDS as u64) {
            let last = owners.len() - 1;
            let victim = random.usize(..last);
            copies.copy_blocks(blocks, WORDS, &[(last, victim)]).unwrap();
            owners.swap_remove(victim);
        }
        blocks.release(owners.len() * WORDS..).is_ok()
    });
    let _request = a.alloc::<u8>(8 << 20)?;
    let (blocks, owners, _) = &*cache.lock().unwrap();
    assert_eq!(owners.len(), 1024 - 128);
    for (place, &owner) in owners.iter().enumerate() {
        t.expect(&a, &blocks.slice(place * WORDS..(place + 1) * WORDS)?, owner)?;
    }
    Ok(())
}

/// A wait after each eviction would outlast the closing communicator's deadline, and fail its call.
fn a_request_waits_only_once_for_a_registration_that_cannot_end(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (b, comm) = (runtime.stream()?, t.join(&runtime)?);
    let pool = runtime.pool(PoolOptions::new("nccl").registered(2 * MIB))?;
    comm.register(&pool, Registration::Buffers)?;
    let gate = comm.stream().hold()?;
    let call = comm.all_reduce(&b, b.alloc::<u32>(64)?, Reduce::Sum)?;
    let (_cache, _evictor) = Cache::filling(&a);
    drop((comm, pool));
    a.alloc::<u8>(12 * ENTRY)?;
    a.growable::<u8>(24 * ENTRY)?.commit(..)?;
    drop(gate);
    call.synchronize().map(drop)
}

fn a_commit_that_can_never_fit_evicts_nothing(t: &Bench) -> Result<()> {
    let (_, a) = limited(t)?;
    let mut x = a.growable::<u8>(33 * ENTRY)?;
    x.commit(..16 * ENTRY)?;
    let (cache, _evictor) = Cache::filling(&a);
    out_of_memory(x.commit(16 * ENTRY..));
    assert_eq!(cache.len(), 16);
    x.commit(16 * ENTRY..32 * ENTRY)
}

fn a_commit_evicts_rather_than_wait_for_a_receive(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let comm = t.join(&runtime)?;
    t.connect(&comm, &a, [1, 0])?;
    empty(&runtime)?;
    let message = a.alloc::<u8>(2 * ENTRY)?;
    if t.rank == 1 {
        t.barrier();
        return comm.send(&a, &message, 0)?.synchronize().map(drop);
    }
    let received = comm.receive(&a, message, 1)?.fence();
    let (cache, _evictor) = Cache::filling(&a);
    a.growable::<u8>(ENTRY)?.commit(..)?;
    assert_eq!(cache.len(), 29);
    t.barrier();
    received.synchronize()
}

fn a_capture_evicts_only_what_it_needs(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let (cache, _evictor) = Cache::filling(&a);
    let record = || a.fill(&mut a.alloc::<u8>(2 * ENTRY)?, 1);
    let (graph, ()) = a.capture(&runtime.graph_pool(), record)?;
    assert_eq!(cache.len(), 30);
    graph.launch(&a)
}

fn a_capture_waits_for_a_busy_device_before_it_fails(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    a.fill(&mut a.alloc::<u8>(40 << 20)?, 1)?;
    let busy = a.hold()?;
    a.fill(&mut a.alloc::<u8>(40 << 20)?, 1)?;
    runtime.on_pressure(|_| panic!("nothing needs to go"));
    open_soon(busy);
    let (graph, ()) =
        a.capture(&runtime.graph_pool(), || a.fill(&mut a.alloc::<u8>(32 << 20)?, 1))?;
    graph.launch(&a)
}

fn an_allocation_waits_for_released_pages_before_it_evicts(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let mut cache = a.growable::<u8>(32 * ENTRY)?;
    cache.commit(..)?;
    a.fill(&mut cache, 1)?;
    let busy = a.hold()?;
    a.fill(&mut cache, 2)?;
    cache.release(..2 * ENTRY)?;
    runtime.on_pressure(|_| panic!("nothing more needs to go"));
    open_soon(busy);
    a.alloc::<u8>(2 * ENTRY).map(drop)
}

fn a_wake_and_a_reservation_evict(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let sleeper = runtime.pool(PoolOptions::new("sleeper"))?;
    let _kept = sleeper.alloc::<u8>(&a, 4 * ENTRY)?;
    sleeper.sleep(Sleep::Discard)?;
    assert_refused!(sleeper.sleep(Sleep::Offload), Unavailable, "discarded");
    let (cache, _evictor) = Cache::filling(&a);
    sleeper.wake()?;
    assert_eq!(cache.len(), 28);
    let _reserved = runtime.pool(PoolOptions::new("reserved").reserve(6 * MIB))?;
    assert_eq!(cache.len(), 25);
    Ok(())
}

fn evictors_are_asked_in_turn_until_they_are_dropped(t: &Bench) -> Result<()> {
    let ((runtime, a), asked) = (limited(t)?, Arc::new(Mutex::new(Vec::new())));
    let log = asked.clone();
    let first = runtime.add_evictor(move |pressure| {
        log.lock().unwrap().push((pressure.cause, pressure.shortfall_bytes / MIB));
        false
    });
    let (cache, second) = Cache::filling(&a);
    let _large = a.alloc::<u8>(3 * ENTRY)?;
    assert_eq!(*asked.lock().unwrap(), [6, 4, 2].map(|mib| (PressureCause::Limit, mib)));
    drop((first, second));
    out_of_memory(a.alloc::<u8>(ENTRY));
    assert_eq!((cache.len(), asked.lock().unwrap().len()), (29, 3));
    Ok(())
}

fn the_budget_fits_beside_named_pools(t: &Bench) -> Result<()> {
    for (limit, page) in [("256MiB", "auto"), ("1001MiB", "auto"), ("300MiB", "6MiB")] {
        for weights in [1, (33 << 20) + 5, 100 << 20] {
            for batch in [&[5 << 20][..], &[1000, 9 << 20, 3 << 20], &[(17 << 20) + 1, 64]] {
                let (runtime, a) = open(t.builder().limit(limit).set("page_size", page))?;
                let _weights =
                    runtime.pool(PoolOptions::new("weights"))?.alloc::<u8>(&a, weights)?;
                let run =
                    || batch.iter().map(|&len| a.alloc::<u8>(len)).collect::<Result<Vec<_>>>();
                runtime.reset_peaks();
                run()?;
                let budget = runtime.budget()?;
                assert!(budget.available_bytes - budget.transient_bytes - budget.bytes < 24 * MIB);
                let cache = runtime.pool(PoolOptions::new("cache"))?;
                let _cache = cache.alloc::<u8>(&a, budget.bytes as usize)?;
                run()?;
            }
        }
    }
    Ok(())
}

fn a_limit_can_change(t: &Bench) -> Result<()> {
    let (runtime, a) = limited(t)?;
    let kept = a.alloc::<u8>(16 << 20)?;
    drop(a.alloc::<u8>(32 << 20)?);
    runtime.set_limit(Some(8 * MIB));
    assert_eq!(out_of_memory(a.alloc::<u8>(1)).limit, Some(8 * MIB));
    assert_eq!(runtime.stats().reserved_bytes, 16 * MIB);
    runtime.check_invariants().unwrap();
    drop(kept);
    runtime.set_limit(None);
    a.alloc::<u8>(100 << 20).map(drop)
}
