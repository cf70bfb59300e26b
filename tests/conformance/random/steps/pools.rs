//! Pools that come and go, sleep, and give their memory back.

use ebbtide::{Error, Pool, PoolOptions, Registration, Result, Sleep};

use super::{one_of, stream};
use crate::harness::MIB;
use crate::random::actor::{Actor, any, take};

pub fn trim_or_reserve(a: &mut Actor) -> Result<()> {
    match a.rng.u8(..4) {
        0 => a.runtime.reserve(a.rng.u64(..64 * MIB)),
        _ => a.runtime.trim().map(drop),
    }
}

/// A pool's name begins with its kind.
pub fn is_registered(pool: &Pool) -> bool {
    pool.name().starts_with("0 ")
}

pub fn add_or_drop_pool(a: &mut Actor) -> Result<()> {
    if a.pools.len() > a.rng.usize(..4) {
        take(&mut a.rng, &mut a.pools);
        return Ok(());
    }
    let (kind, bytes) = (a.rng.u8(..4), a.rng.u64(1..32 * MIB));
    let options = PoolOptions::new(format!("{kind} {:x}", a.rng.u64(..)));
    let pool = a.runtime.pool(match kind {
        0 => options.registered(bytes),
        1 => options.cap(bytes),
        2 => options.reserve(bytes),
        _ => options,
    })?;
    a.pools.push(pool.clone());
    match &a.comms[a.rng.usize(..2)] {
        Some(comm) if kind == 0 => comm.handle.register(&pool, Registration::Buffers),
        _ => Ok(()),
    }
}

pub fn reset_sleep_or_wake(a: &mut Actor) -> Result<()> {
    let pool = or_skip!(any(&mut a.rng, &mut a.pools));
    match a.rng.u8(..3) {
        _ if pool.stats().asleep => pool.wake(),
        0 if !a.forked && a.in_flight.is_empty() => {
            pool.reset()?;
            let ours = a.blocks.iter_mut().filter(|b| b.pool.as_deref() == Some(pool.name()));
            ours.for_each(|block| block.revoked = true);
            Ok(())
        }
        _ => match pool.sleep(one_of(&mut a.rng, &[Sleep::Discard, Sleep::Offload])) {
            Err(Error::Unsupported(_)) if is_registered(pool) => Ok(()),
            outcome => outcome,
        },
    }
}

/// Such a pool leaves old addresses behind, which hold memory once their pages are released.
pub fn drop_pool_with_moved_pages(a: &mut Actor) -> Result<()> {
    let (on, pool) = (stream(a), a.runtime.pool(PoolOptions::new("moved"))?);
    let bytes = a.rng.usize(2..12) * 2 * MIB as usize;
    let (mut hole, _wall) = (pool.alloc::<u8>(&on, bytes - 256)?, pool.alloc::<u8>(&on, 256)?);
    on.fill(&mut hole, 1)?;
    drop(hole);
    on.fill(&mut pool.alloc::<u8>(&on, bytes + 256)?, 2)
}

/// A pool for each request on an idle device. Only dropped pools can hold what that adds.
pub fn serve_requests(a: &mut Actor) -> Result<()> {
    if !a.is_undisturbed() {
        return Ok(());
    }
    a.runtime.synchronize()?;
    let (on, kind, bytes) = (stream(a), a.rng.u8(..4), 2 * MIB);
    let (before, mut largest) = (a.world.sim.physical_bytes(), 0);
    for _ in 0..6 {
        let options = PoolOptions::new("request");
        let taken = if kind == 0 {
            let pool = a.runtime.graph_pool();
            let scratch = || on.fill(&mut on.alloc::<u8>(bytes as usize)?, 1);
            let (graph, ()) = on.capture(&pool, scratch)?;
            graph.launch(&on)?;
            on.synchronize()?;
            pool.stats().reserved_bytes
        } else {
            let pool = a.runtime.pool(match kind {
                1 => options.registered(bytes),
                2 => options.reserve(bytes),
                _ => options,
            })?;
            let mut buffer = pool.alloc::<u8>(&on, bytes as usize)?;
            on.fill(&mut buffer, 1)?;
            on.synchronize()?;
            pool.stats().reserved_bytes
        };
        largest = largest.max(taken);
    }
    let added = a.world.sim.physical_bytes().saturating_sub(before);
    assert!(added <= 4 * largest, "dropped pools of at most {largest} bytes hold {added}");
    Ok(())
}

/// Fills a small device until the callback drops an idle graph, whose memory must then serve.
pub fn evict_graph(a: &mut Actor) -> Result<()> {
    if !a.is_undisturbed() || a.world.room > 128 * MIB {
        return Ok(());
    }
    let (on, bytes) = (stream(a), 8 * MIB as usize);
    let scratch = || on.fill(&mut on.alloc::<u8>(2 * bytes)?, 1);
    let (graph, ()) = on.capture(&a.runtime.graph_pool(), scratch)?;
    graph.launch(&on)?;
    a.runtime.synchronize()?;
    let cached = || a.cache.lock().unwrap().len();
    let (others, mut taken) = (cached(), Vec::new());
    a.cache.lock().unwrap().push(Box::new(graph));
    while cached() > others {
        taken.push(on.alloc::<u8>(bytes).expect("the graph's memory would do"));
    }
    Ok(())
}
