//! Blocks that are stitched from holes, beside sleep, reset, graphs and a driver that fails.

use ebbtide::sim::{Schedule, Sim, ViolationKind};
use ebbtide::{Buffer, DType, Pool, PoolOptions, Reduce, Result, Runtime, Sleep, Stream};

use crate::harness::{MIB, alone, check_sim, empty, open};

const PAGE: usize = 2 * MIB as usize;

fn open_on(sim: &Sim) -> Result<(Runtime, Stream)> {
    open(Runtime::builder().sim(sim.clone()).set("page_size", "2MiB"))
}

/// A block of two pages that lie apart, and the wall between them.
fn stitched(pool: &Pool, a: &Stream) -> Result<[Buffer<u8>; 2]> {
    let (below, wall) = (pool.alloc::<u8>(a, PAGE)?, pool.alloc(a, PAGE)?);
    drop((below, pool.alloc::<u8>(a, PAGE)?));
    Ok([pool.alloc(a, 2 * PAGE)?, wall])
}

fn pool_of_three_pages(runtime: &Runtime) -> Result<Pool> {
    runtime.pool(PoolOptions::new("three").cap(3 * PAGE as u64))
}

#[test]
fn the_simulator_sees_a_race_between_a_view_and_its_home() -> Result<()> {
    let sim = Sim::default();
    let (runtime, a) = open_on(&sim)?;
    let (pool, b, comm) = (pool_of_three_pages(&runtime)?, runtime.stream()?, alone(&runtime)?);
    let [mut block, wall] = stitched(&pool, &a)?;
    let home = wall.address() - PAGE as u64;
    assert_ne!(block.address(), home);
    a.fill(&mut block, 1)?;
    // SAFETY: the address is mapped, and the simulator has no bytes to race on.
    unsafe { comm.inline().all_reduce_raw(&b, home, home, 64, DType::U32, Reduce::Sum) }?;
    assert_eq!(sim.violations().first().map(|found| found.kind), Some(ViolationKind::Race));
    Ok(())
}

#[test]
fn a_view_that_is_trimmed_while_its_pool_sleeps_leaves_no_addresses_behind() -> Result<()> {
    let sim = Sim::default();
    let (runtime, a) = open_on(&sim)?;
    let pool = runtime.pool(PoolOptions::new("three").cap(6 * MIB).reserve(6 * MIB))?;
    for _ in 0..20 {
        drop(stitched(&pool, &a)?);
        pool.sleep(Sleep::Discard)?;
        runtime.trim()?;
        pool.wake()?;
        runtime.check_invariants().unwrap();
    }
    runtime.trim()?;
    assert_eq!((sim.resources().mappings, runtime.stats().mapped_address_bytes), (3, 6 * MIB));
    Ok(())
}

fn tour(runtime: &Runtime, a: &Stream) -> Result<()> {
    let (pool, b) = (pool_of_three_pages(runtime)?, runtime.stream()?);
    let [mut block, wall] = stitched(&pool, a)?;
    b.fill(&mut block, 1)?;
    let slept = pool.sleep(Sleep::Offload).and_then(|()| runtime.trim()).and_then(|_| pool.wake());
    pool.wake().or_else(|_| pool.wake()).expect("another wake");
    slept?;
    let (graph, ()) = a.capture(&runtime.graph_pool(), || {
        let (below, mut wall) = (a.alloc::<u8>(4 * PAGE)?, a.alloc::<u8>(PAGE)?);
        drop(below);
        a.fill(&mut a.alloc::<u8>(5 * PAGE)?, 2)?;
        a.copy(&block.slice(..PAGE)?, &mut wall)
    })?;
    drop(block);
    runtime.trim()?;
    graph.launch(&b)?;
    drop((graph, wall));
    pool.reset()?;
    runtime.synchronize()?;
    let [mut block, _wall] = stitched(&pool, a)?;
    b.fill(&mut block, 3)?;
    pool.reset()?;
    a.fill(&mut pool.alloc::<u8>(a, 3 * PAGE)?, 4)?;
    pool.sleep(Sleep::Discard)
}

#[test]
fn a_failure_at_any_call_around_a_view_leaks_nothing() -> Result<()> {
    for (schedule, trims) in [(Schedule::HostAhead, true), (Schedule::Eager, false)] {
        for nth in 1.. {
            let sim = Sim::builder().schedule(schedule).build();
            let (runtime, a) = open_on(&sim)?;
            sim.fail_call(Some(nth));
            if let Err(error) = tour(&runtime, &a) {
                assert!(error.to_string().contains("injected failure"), "call {nth}: {error}");
                tour(&runtime, &a).expect("a second tour");
            }
            runtime.check_invariants().unwrap();
            assert!(runtime.stats().pages_moved > 0);
            if trims {
                empty(&runtime).or_else(|_| empty(&runtime))?;
            }
            drop((a, runtime));
            check_sim(&sim);
            if sim.failed_call().is_none() {
                break;
            }
        }
    }
    Ok(())
}

/// Requests of mixed sizes, which never add up to more than a quarter of the limit.
fn churn(runtime: &Runtime, streams: &[Stream], seed: u64) -> Result<()> {
    let (mut rng, mut blocks) = (fastrand::Rng::with_seed(seed), Vec::<Buffer<u8>>::new());
    let mut pool = runtime.pool(PoolOptions::new("first"))?;
    for _ in 0..300 {
        let [on, user] = [(); 2].map(|()| &streams[rng.usize(..streams.len())]);
        if blocks.len() == 4 {
            blocks.swap_remove(rng.usize(..4));
        }
        let bytes = rng.usize(1..=4 * PAGE) >> (4 * rng.u8(..2));
        let mut block = if rng.bool() { pool.alloc(on, bytes)? } else { on.alloc(bytes)? };
        user.fill(&mut block, 1)?;
        blocks.push(block);
        match rng.u8(..24) {
            0 => drop(runtime.trim()?),
            1 => pool.sleep(Sleep::Discard).and_then(|()| pool.wake())?,
            2 => pool = runtime.pool(PoolOptions::new("next"))?,
            3 => runtime.check_invariants().unwrap(),
            _ => {}
        }
    }
    Ok(())
}

#[test]
fn threads_stitch_trim_and_sleep_at_once_under_a_limit() -> Result<()> {
    for seed in 0..8 {
        let sim = Sim::builder().granularity(MIB / 4).schedule(Schedule::Seeded(seed)).build();
        let (runtime, a) = open(Runtime::builder().sim(sim.clone()).limit("128MiB"))?;
        let streams = [a, runtime.stream()?, runtime.stream()?];
        std::thread::scope(|scope| {
            for thread in 0..3 {
                let (runtime, streams) = (&runtime, &streams);
                scope.spawn(move || churn(runtime, streams, 3 * seed + thread).unwrap());
            }
        });
        assert!(runtime.stats().pages_moved > 0 && sim.peak_physical_bytes() <= 128 * MIB);
        empty(&runtime)?;
        drop((streams, runtime));
        check_sim(&sim);
    }
    Ok(())
}
