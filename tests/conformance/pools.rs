//! Named and registered pools.

use ebbtide::{PoolOptions, Reduce, Registration, Result, Sleep};

use crate::harness::{Bench, MIB, assert_at_most, empty, out_of_memory};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_cap_binds_its_own_pool_only,
    a_reservation_survives_trims_and_other_pools,
    idle_pages_flow_to_the_pool_that_needs_them,
    a_reset_revokes_buffers_but_respects_their_work,
    a_pool_sleeps_and_wakes_at_the_same_addresses,
    a_wake_that_does_not_fit_changes_nothing,
    a_registered_block_waits_for_its_previous_users,
);
suite!(Plan::ranks(2), [sim, host, cuda]:
    registered_buffers_have_the_same_offsets_on_every_rank,
    registered_windows_have_the_same_offsets_on_every_rank,
);

fn a_cap_binds_its_own_pool_only(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let pool = runtime.pool(PoolOptions::new("kv").cap(t.mib(256)))?;
    let _most = pool.alloc::<u32>(&a, t.words(192))?;
    let report = out_of_memory(pool.alloc::<u32>(&a, t.words(128)));
    assert_eq!((&*report.pool, report.pool_cap), ("kv", Some(t.mib(256))));

    let _elsewhere = a.alloc::<u32>(t.words(512))?;
    let _rest = pool.alloc::<u32>(&a, t.words(64))?;
    let stats = pool.stats();
    assert_eq!([stats.live_bytes, stats.peak_reserved_bytes], [t.mib(256); 2]);
    let impossible = PoolOptions::new("odd").cap(MIB).reserve(2 * MIB);
    assert_refused!(runtime.pool(impossible), InvalidArgument, "exceeds its cap");
    Ok(())
}

fn a_reservation_survives_trims_and_other_pools(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let pool = runtime.pool(PoolOptions::new("kv").reserve(t.mib(256)))?;
    assert_eq!(runtime.trim()?.reservation_bytes, t.mib(256));
    out_of_memory(a.alloc::<u32>(t.words(384)));

    let created = runtime.stats().pages_created;
    let outlives_its_pool = pool.alloc::<u32>(&a, t.words(256))?;
    assert_eq!(runtime.stats().pages_created, created);
    drop(pool);
    drop(outlives_its_pool);
    drop(a.alloc::<u32>(t.words(512))?);
    empty(&runtime)
}

fn idle_pages_flow_to_the_pool_that_needs_them(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let pools = ["prefill", "decode"].map(|name| runtime.pool(PoolOptions::new(name)).unwrap());
    let streams = [a, runtime.stream()?];
    let gate = streams[0].hold()?;
    for round in 0..6 {
        let (pool, stream) = (&pools[round % 2], &streams[round / 2 % 2]);
        let mut x = pool.alloc(stream, t.words(384))?;
        stream.fill(&mut x, round as u32)?;
        t.expect(stream, &x, round as u32)?;
    }
    drop(gate);
    assert_at_most("reserved", runtime.stats().peak_reserved_bytes, t.mib(512));
    empty(&runtime)
}

fn a_reset_revokes_buffers_but_respects_their_work(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool) = (runtime.stream()?, runtime.pool(PoolOptions::new("step").cap(t.mib(64)))?);
    let mut old = pool.alloc(&a, t.words(64))?;
    let access = old.read_on(&a)?;
    assert_refused!(pool.reset(), Unavailable, "step");
    drop(access);

    let gate = b.hold()?;
    b.fill(&mut old, 1)?;
    t.expect(&b, &old, 1)?;
    pool.reset()?;
    assert_eq!(pool.stats().live_bytes, 0);
    assert_refused!(a.fill(&mut old, 2), Unavailable, "reset");

    let mut new = pool.alloc(&a, t.words(64))?;
    a.fill(&mut new, 3)?;
    drop((old, gate));
    assert_eq!(pool.stats().live_bytes, t.mib(64));
    runtime.synchronize()?;
    t.expect(&a, &new, 3)
}

fn a_pool_sleeps_and_wakes_at_the_same_addresses(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool) = (runtime.stream()?, runtime.pool(PoolOptions::new("weights"))?);
    let mut w = pool.alloc(&a, t.words(200))?;
    for contents in [Sleep::Offload, Sleep::Discard] {
        b.fill(&mut w, 5)?;
        let doomed = pool.alloc::<u32>(&a, 1)?;
        pool.sleep(contents)?;
        assert!(pool.stats().asleep);
        assert_eq!(runtime.stats().reserved_bytes, 0);
        assert!(t.sim.iter().all(|sim| sim.physical_bytes() == 0));
        assert_refused!(a.fill(&mut w, 6), Unavailable, "weights");
        assert_refused!(pool.alloc::<u32>(&a, 1), Unavailable, "weights");
        drop(doomed);

        pool.wake()?;
        assert_eq!(runtime.stats().live_bytes, t.mib(200));
        if contents == Sleep::Discard {
            a.fill(&mut w, 5)?;
        }
        t.expect(&a, &w, 5)?;
    }
    pool.sleep(Sleep::Offload)?;
    drop((pool, w));
    empty(&runtime)
}

fn a_wake_that_does_not_fit_changes_nothing(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let pool = runtime.pool(PoolOptions::new("weights"))?;
    let mut w = pool.alloc(&a, t.words(256))?;
    a.fill(&mut w, 5)?;
    pool.sleep(Sleep::Offload)?;

    let mut trainer = a.alloc::<u32>(t.words(384))?;
    a.fill(&mut trainer, 6)?;
    out_of_memory(pool.wake());
    assert!(pool.stats().asleep);
    runtime.check_invariants().unwrap();

    drop(trainer);
    runtime.synchronize()?;
    pool.wake()?;
    t.expect(&a, &w, 5)
}

fn a_registered_block_waits_for_its_previous_users(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool) =
        (runtime.stream()?, runtime.pool(PoolOptions::new("nccl").registered(2 * MIB))?);
    let words = 2 * MIB as usize / 4;
    let gate = b.hold()?;
    b.fill(&mut pool.alloc::<u32>(&a, words)?, 1)?;
    let mut next = pool.alloc(&a, words)?;
    a.fill(&mut next, 2)?;
    assert!(!a.fence()?.is_finished()?);
    drop(gate);
    out_of_memory(pool.alloc::<u32>(&a, 1));
    assert_refused!(pool.sleep(Sleep::Discard), Unsupported, "registered");
    runtime.synchronize()?;
    t.expect(&a, &next, 2)
}

fn offsets_agree(t: &Bench, registration: Registration) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, comm) = (runtime.stream()?, t.join_warm(&a, 1024)?);
    let extra = (t.rank == 1).then(|| a.alloc::<u8>(3 * MIB as usize)).transpose()?;
    let pool = runtime.pool(PoolOptions::new("nccl").registered(4 * MIB))?;
    assert!(t.sim.iter().all(|sim| sim.resources().registrations == 0));
    if !t.registrations().contains(&registration) {
        assert_refused!(comm.register(&pool, registration), Unsupported, "2.29.7");
        return Ok(());
    }
    comm.register(&pool, registration)?;
    assert!(t.sim.iter().all(|sim| sim.resources().registrations == 1));

    // One rank sees each block's work finish before the next request; the other sees none.
    let gate = (t.rank == 0).then(|| b.hold()).transpose()?;
    let (mut offsets, mut kept) = (Vec::new(), Vec::new());
    for (round, words) in [5000, 70_000, 64, 90_000, 5000, 20_000].into_iter().enumerate() {
        let mut x = pool.alloc::<u32>(&a, words)?;
        b.fill(&mut x, 3)?;
        offsets.extend((x.address() - pool.base_address()?).to_le_bytes());
        kept.extend((round % 2 == 0).then_some(x));
        if gate.is_none() {
            runtime.synchronize()?;
        }
    }
    drop(gate);
    assert_eq!(t.share(&offsets)[1 - t.rank], offsets);
    for x in kept {
        t.expect(&a, &comm.all_reduce(&a, x, Reduce::Sum)?.synchronize()?, 6)?;
    }

    let ordinary = runtime.pool(PoolOptions::new("plain"))?;
    assert_refused!(comm.register(&ordinary, registration), InvalidArgument, "plain");
    drop((pool, extra));
    empty(&runtime)
}

fn registered_buffers_have_the_same_offsets_on_every_rank(t: &Bench) -> Result<()> {
    offsets_agree(t, Registration::Buffers)
}

fn registered_windows_have_the_same_offsets_on_every_rank(t: &Bench) -> Result<()> {
    offsets_agree(t, Registration::Window)
}
