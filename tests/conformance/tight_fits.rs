//! Requests that fit only if idle memory of another pool, stream or size is found.

use ebbtide::sim::Sim;
use ebbtide::{PoolOptions, Result, Runtime, Stream};

use crate::harness::{MIB, open};

const LIMIT: usize = 1 << 30;

fn open_with_limit() -> Result<(Runtime, Stream)> {
    open(Runtime::builder().sim(Sim::default()).limit(&LIMIT.to_string()))
}

#[test]
fn a_pool_gets_room_from_idle_pages_that_are_larger_than_its_cap() -> Result<()> {
    let (runtime, a) = open_with_limit()?;
    drop(a.alloc::<u8>(LIMIT)?);
    let pool = runtime.pool(PoolOptions::new("small").cap(4 * MIB))?;
    let _all = pool.alloc::<u8>(&a, 4 * MIB as usize)?;
    assert!(runtime.stats().reserved_bytes > LIMIT as u64 / 2, "the whole cache went");
    Ok(())
}

#[test]
fn a_small_request_waits_for_another_stream_s_large_hole() -> Result<()> {
    let (runtime, a) = open_with_limit()?;
    let (b, hole) = (runtime.stream()?, 5 * MIB as usize);
    drop(a.alloc::<u8>(LIMIT)?);
    let (_rest, mut last) = (a.alloc::<u8>(LIMIT - hole)?, a.alloc::<u8>(hole)?);
    let _gate = a.hold()?;
    a.fill(&mut last, 1)?;
    drop(last);
    b.fill(&mut b.alloc::<u8>(1024)?, 2)
}

#[test]
fn the_budget_fits_although_small_and_large_blocks_each_end_in_part_of_a_page() -> Result<()> {
    let (runtime, a) = open_with_limit()?;
    let _first = [a.alloc::<u8>(LIMIT / 2 + MIB as usize)?, a.alloc::<u8>(1024)?];
    let budget = runtime.budget()?.bytes;
    assert!(budget >= LIMIT as u64 / 2 - 4 * MIB, "{budget}");
    a.alloc::<u8>(budget as usize).map(drop)
}

#[test]
fn a_request_takes_no_more_of_a_dropped_pool_s_scattered_pages_than_it_needs() -> Result<()> {
    let (runtime, a) = open(Runtime::builder().sim(Sim::default()).set("page_size", "4MiB"))?;
    let (pool, page) = (runtime.pool(PoolOptions::new("old").reserve(4800 * MIB))?, 4 << 20);
    let mut blocks = (0..1200).map(|_| pool.alloc::<u8>(&a, page)).collect::<Result<Vec<_>>>()?;
    let _gate = a.hold()?;
    blocks.iter_mut().try_for_each(|block| a.fill(block, 1))?;
    blocks.retain(|block| (block.address() / page as u64).is_multiple_of(2));
    drop(pool);
    let new = runtime.pool(PoolOptions::new("new"))?;
    let _block = new.alloc::<u8>(&a, 257 * page)?;
    assert!(new.stats().reserved_bytes < 300 * page as u64, "{:?}", new.stats());
    Ok(())
}

#[test]
fn the_budget_fits_although_unfinished_holes_lie_between_live_blocks() -> Result<()> {
    let (runtime, a) = open_with_limit()?;
    let blocks = (0..512).map(|_| a.alloc::<u8>(MIB as usize));
    let mut blocks = blocks.collect::<Result<Vec<_>>>()?;
    blocks.retain(|block| (block.address() / MIB).is_multiple_of(2));
    drop(a.alloc::<u8>(LIMIT / 4)?);
    let available = runtime.budget()?.available_bytes;
    assert!(available >= LIMIT as u64 / 2 - 16 * MIB, "{available}");
    a.alloc::<u8>(available as usize).map(drop)
}

#[test]
fn a_full_pool_finds_the_one_hole_that_fits_behind_many_that_nearly_do() -> Result<()> {
    let (runtime, a) = open_with_limit()?;
    let (options, near) = (PoolOptions::new("full"), 48 << 10);
    for options in [options.clone().cap(6 * MIB), options.registered(6 * MIB)] {
        let pool = runtime.pool(options)?;
        let sizes = [near + 256].into_iter().chain([near; 100]);
        let pairs = sizes.map(|len| Ok((pool.alloc::<u8>(&a, len)?, pool.alloc::<u8>(&a, 1)?)));
        let (holes, _walls): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        let _rest = pool.alloc::<u8>(&a, pool.stats().free_bytes as usize)?;
        drop(holes);
        pool.alloc::<u8>(&a, near + 256)?;
    }
    Ok(())
}
