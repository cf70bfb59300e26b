//! A pool that has been dropped gives its memory back, with no trim to ask for it.

use std::any::Any;
use std::sync::{Arc, Mutex};

use ebbtide::sim::{Schedule, Sim};
use ebbtide::{PoolOptions, Result, Runtime, Stream};

use crate::harness::{Bench, MIB, assert_at_most, check_sim, empty, open};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_plain_pool_for_each_request_takes_bounded_memory,
    a_reserved_pool_for_each_request_takes_bounded_memory,
    a_registered_pool_for_each_request_takes_bounded_memory,
    a_graph_pool_for_each_request_takes_bounded_memory,
    plain_pools_pass_their_pages_on_while_the_host_is_ahead,
    the_eviction_callback_can_make_room_by_dropping_a_graph,
    the_eviction_callback_can_make_room_by_dropping_a_reservation,
);
suite!(Plan::ranks(1).alone(), [sim, host, cuda]:
    the_device_stays_under_the_limit_once_a_pool_with_moved_pages_has_gone,
);
// Elsewhere only a wait shows that the device is idle, and that would tell the allocator too.
suite!(Plan::ranks(1), [sim]: pools_of_every_kind_return_on_an_idle_device_that_nobody_waits_for);

const REQUESTS: u32 = 40;

/// Each request takes 64 MiB and waits for its work, so the device is idle when its pool goes.
fn serve(t: &Bench, request: impl Fn(&Stream, u32) -> Result<()>) -> Result<()> {
    let (runtime, a) = t.open()?;
    (0..REQUESTS).try_for_each(|number| request(&a, number))?;
    let bound = 4 * t.mib(64) + t.slack();
    assert_at_most("four requests", runtime.stats().peak_reserved_bytes, bound);
    empty(&runtime)
}

fn serve_from(t: &Bench, options: PoolOptions) -> Result<()> {
    serve(t, |a, number| {
        let mut x = a.runtime().pool(options.clone())?.alloc(a, t.words(64))?;
        a.fill(&mut x, number)?;
        t.expect(a, &x, number)?;
        a.synchronize()
    })
}

fn a_plain_pool_for_each_request_takes_bounded_memory(t: &Bench) -> Result<()> {
    serve_from(t, PoolOptions::new("request"))
}

fn a_reserved_pool_for_each_request_takes_bounded_memory(t: &Bench) -> Result<()> {
    serve_from(t, PoolOptions::new("request").reserve(t.mib(64)))
}

fn a_registered_pool_for_each_request_takes_bounded_memory(t: &Bench) -> Result<()> {
    serve_from(t, PoolOptions::new("request").registered(t.mib(64)))
}

fn a_graph_pool_for_each_request_takes_bounded_memory(t: &Bench) -> Result<()> {
    serve(t, |a, number| {
        let (graph, ()) = a.capture(&a.runtime().graph_pool(), || {
            let mut scratch = a.alloc(t.words(64))?;
            a.fill(&mut scratch, number)?;
            t.expect(a, &scratch, number)
        })?;
        graph.launch(a)?;
        a.synchronize()
    })
}

fn plain_pools_pass_their_pages_on_while_the_host_is_ahead(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let gate = a.hold()?;
    for number in 0..REQUESTS {
        let mut x = runtime.pool(PoolOptions::new("request"))?.alloc(&a, t.words(64))?;
        a.fill(&mut x, number)?;
        t.expect(&a, &x, number)?;
    }
    drop(gate);
    let bound = 4 * t.mib(64) + t.slack();
    assert_at_most("four requests", runtime.stats().peak_reserved_bytes, bound);
    empty(&runtime)
}

fn pools_of_every_kind_return_on_an_idle_device_that_nobody_waits_for(t: &Bench) -> Result<()> {
    let (named, words) = (PoolOptions::new("request"), t.words(64));
    let kinds = [named.clone(), named.clone().reserve(64 * MIB), named.registered(64 * MIB)];
    for options in kinds.into_iter().map(Some).chain([None]) {
        let sim = Sim::builder().schedule(Schedule::Eager).build();
        let (runtime, a) = open(Runtime::builder().sim(sim.clone()))?;
        for _ in 0..REQUESTS {
            let scratch = || a.fill(&mut a.alloc::<u32>(words)?, 1);
            match options.clone() {
                Some(options) => a.fill(&mut runtime.pool(options)?.alloc(&a, words)?, 1u32)?,
                None => a.capture(&runtime.graph_pool(), scratch)?.0.launch(&a)?,
            }
        }
        let bound = 4 * t.mib(64) + t.slack();
        assert_at_most(&format!("{options:?}"), sim.peak_physical_bytes(), bound);
        drop((runtime, a));
        check_sim(&sim);
    }
    Ok(())
}

/// `make` takes three quarters of the limit, so half of it fits only once that has been dropped.
fn evict(t: &Bench, make: impl FnOnce(&Stream) -> Result<Box<dyn Any + Send>>) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let cache = Arc::new(Mutex::new(Some(make(&a)?)));
    a.synchronize()?;
    let evictable = Arc::downgrade(&cache);
    runtime.on_pressure(move |_| {
        evictable.upgrade().is_some_and(|cache| cache.lock().unwrap().take().is_some())
    });

    let mut x = a.alloc(t.words(256))?;
    assert!(cache.lock().unwrap().is_none());
    a.fill(&mut x, 2)?;
    t.expect(&a, &x, 2)
}

fn the_eviction_callback_can_make_room_by_dropping_a_graph(t: &Bench) -> Result<()> {
    evict(t, |a| {
        let scratch = || a.fill(&mut a.alloc::<u32>(t.words(384))?, 1);
        let (graph, ()) = a.capture(&a.runtime().graph_pool(), scratch)?;
        graph.launch(a)?;
        Ok(Box::new(graph))
    })
}

fn the_eviction_callback_can_make_room_by_dropping_a_reservation(t: &Bench) -> Result<()> {
    evict(t, |a| Ok(Box::new(a.runtime().pool(PoolOptions::new("kv").reserve(t.mib(384)))?)))
}

/// A page holds its memory for as long as any of its addresses is mapped, released or not.
fn the_device_stays_under_the_limit_once_a_pool_with_moved_pages_has_gone(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(1024))?;
    let outside = t.device_use(&runtime)?;
    let _weights = a.alloc::<u32>(t.words(384))?;

    let pool = runtime.pool(PoolOptions::new("batch"))?;
    // The wall shares the hole's last page, so the hole cannot grow where it is.
    let (hole, wall) =
        (pool.alloc::<u32>(&a, t.words(384) - 64)?, pool.alloc::<u32>(&a, t.words(128))?);
    drop(hole);
    drop((pool.alloc::<u32>(&a, t.words(448))?, wall, pool));
    assert!(runtime.stats().pages_moved > 0);
    a.synchronize()?;

    let _small = a.alloc::<u32>(t.words(64))?;
    let _large = a.alloc::<u32>(t.words(512))?;
    let held = match &t.sim {
        Some(sim) => sim.peak_physical_bytes(),
        None => t.device_use(&runtime)?.saturating_sub(outside),
    };
    assert_at_most("on the device", held, t.mib(1024));
    Ok(())
}
