//! What a runtime is filled with, and the call that is then measured.

use std::iter::repeat_with;

use anyhow::{Result, ensure};
use ebbtide::sim::{Schedule, Sim};
use ebbtide::{
    Buffer, CommId, Communicator, Error, Pool, PoolOptions, Reduce, Runtime, Sleep, Stream,
};

use crate::cost::Cost;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const DEVICE_BYTES: usize = 1 << 40;
const PENDING_BUDGET: usize = 32 * MIB;
/// For a call that leaves the state as it was.
const ANY_NUMBER: usize = usize::MAX;

pub struct Case {
    pub name: &'static str,
    pub few: usize,
    /// Measures the call in a new runtime that holds this many.
    pub cost: fn(usize) -> Result<Cost>,
}

const fn case(name: &'static str, few: usize, cost: fn(usize) -> Result<Cost>) -> Case {
    Case { name, few, cost }
}

pub const CASES: &[Case] = &[
    case("pending blocks: hand over a buffer", 64, hand_over_at_the_budget),
    case("pending blocks: all-reduce a buffer", 64, all_reduce_at_the_budget),
    case("pending blocks: read the counters", 64, stats_among_pending),
    case("pending blocks: launch a graph", 64, launch_among_pending),
    case("dropped pools: peak memory, with reservations", 8, peak_of_reserving_pools),
    case("dropped pools: peak memory, with no host wait", 16, peak_of_used_pools),
    case("dropped pools: use and drop another", 16, pool_after_pools),
    case("dropped graph pools: drop another", 128, graph_pool_after_graph_pools),
    case("live buffers: allocate and drop", 1000, hit_among_live),
    case("live buffers: refuse a request", 1000, refusal_among_live),
    case("live buffers: reset another pool", 1000, reset_among_live),
    case("live buffers: sleep and wake another pool", 1000, sleep_among_live),
    case("holes of a busy stream: grow on another", 1000, growth_among_holes),
    case("unfinished ranges: use a registered pool", 64, registered_among_unfinished),
    case("queued calls: abort, for each call", 64, abort_among_calls),
    case("aborted communicators: fill a buffer", 64, fill_after_aborts),
    case("unfinished blocks of a cache: write another", 64, write_among_parts),
    case("committed pages: commit and release another", 64, commit_among_pages),
    case("host buffers: allocate and drop another", 64, pinned_among_pinned),
    case("idle streams: synchronize, for each stream", 16, synchronize_among_streams),
];

struct Scene {
    runtime: Runtime,
    stream: Stream,
}

impl Scene {
    /// On this device, work finishes only when the host waits for it.
    fn busy() -> Result<Self> {
        Self::open(Schedule::HostAhead)
    }

    fn idle() -> Result<Self> {
        Self::open(Schedule::Eager)
    }

    fn open(schedule: Schedule) -> Result<Self> {
        let sim = Sim::builder().capacity(DEVICE_BYTES as u64).schedule(schedule).build();
        // Pages that grew with the heap would spare the larger state some calls.
        let runtime = Runtime::builder().sim(sim).set("page_size", "2MiB").open()?;
        runtime.set_pending_budget(Some(PENDING_BUDGET as u64));
        Ok(Self { stream: runtime.stream()?, runtime })
    }

    fn alloc(&self, bytes: usize) -> Result<Buffer<u8>> {
        Ok(self.stream.alloc(bytes)?)
    }

    fn buffers(&self, count: usize) -> Result<Vec<Buffer<u8>>> {
        repeat_with(|| self.alloc(KIB)).take(count).collect()
    }

    fn pool(&self) -> Result<Pool> {
        Ok(self.runtime.pool(PoolOptions::new("pool"))?)
    }

    fn alloc_in(&self, pool: &Pool) -> Result<Buffer<u8>> {
        Ok(pool.alloc(&self.stream, KIB)?)
    }

    fn use_a_pool(&self) -> Result<()> {
        self.alloc_in(&self.pool()?).map(drop)
    }

    fn communicator(&self) -> Result<Communicator> {
        Ok(Communicator::join(&self.runtime, CommId::new(&self.runtime)?, 0, 2)?)
    }

    /// Leaves a block pending behind a fence of its own, so that one wait need not free the next.
    fn hand_over(&self, bytes: usize, user: &Stream) -> Result<()> {
        drop(self.alloc(bytes)?.write_on(user)?);
        user.fence()?;
        Ok(())
    }

    /// Leaves `count` blocks pending on the stream that it returns.
    fn pending(&self, count: usize) -> Result<Stream> {
        let user = self.runtime.stream()?;
        repeat(count, || self.hand_over(256, &user))?;
        Ok(user)
    }

    /// Times `leave_pending`, given a size of which `count` blocks fill the budget, once they have.
    fn at_the_budget(
        &self,
        count: usize,
        leave_pending: impl Fn(usize) -> Result<()>,
    ) -> Result<Cost> {
        let bytes = PENDING_BUDGET.div_ceil(count);
        // The last page's room is used up first, so the first wait comes a little after `count`.
        for _ in 0..2 * count {
            leave_pending(bytes)?;
            if self.runtime.stats().inserted_waits > 0 {
                break;
            }
        }
        ensure!(self.runtime.stats().inserted_waits > 0, "the budget was never reached");
        Cost::of_call(8192, || leave_pending(bytes))
    }

    fn peak(&self) -> Cost {
        Cost::of_memory(self.runtime.stats().peak_reserved_bytes)
    }
}

fn repeat(count: usize, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    (0..count).try_for_each(|_| step())
}

fn hand_over_at_the_budget(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let user = scene.runtime.stream()?;
    scene.at_the_budget(count, |bytes| scene.hand_over(bytes, &user))
}

fn all_reduce_at_the_budget(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let comm = scene.communicator()?;
    scene.at_the_budget(count, |bytes| {
        drop(comm.all_reduce(&scene.stream, scene.alloc(bytes)?, Reduce::Sum)?);
        Ok(())
    })
}

fn stats_among_pending(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let _user = scene.pending(count)?;
    Cost::of_call(ANY_NUMBER, || {
        ensure!(scene.runtime.stats().pending_bytes > 0, "nothing is pending");
        Ok(())
    })
}

fn launch_among_pending(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let (pool, mut buffer) = (scene.runtime.graph_pool(), scene.alloc(KIB)?);
    let (graph, ()) = scene.stream.capture(&pool, || scene.stream.fill(&mut buffer, 1))?;
    let _user = scene.pending(count)?;
    Cost::of_call(ANY_NUMBER, || Ok(graph.launch(&scene.stream)?))
}

fn peak_of_reserving_pools(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    repeat(count, || {
        drop(scene.runtime.pool(PoolOptions::new("pool").reserve(16 * MIB as u64))?);
        Ok(scene.runtime.synchronize()?)
    })?;
    Ok(scene.peak())
}

fn peak_of_used_pools(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    repeat(count, || scene.use_a_pool())?;
    Ok(scene.peak())
}

fn pool_after_pools(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    repeat(count, || scene.use_a_pool())?;
    Cost::of_call(32, || scene.use_a_pool())
}

fn graph_pool_after_graph_pools(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    let make_and_drop = || {
        drop(scene.runtime.graph_pool());
        Ok(())
    };
    repeat(count, make_and_drop)?;
    Cost::of_call(64, make_and_drop)
}

fn hit_among_live(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let _live = scene.buffers(count)?;
    Cost::of_call(ANY_NUMBER, || scene.alloc(KIB).map(drop))
}

fn refusal_among_live(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let _live = scene.buffers(count)?;
    Cost::of_call(ANY_NUMBER, || {
        let outcome = scene.stream.alloc::<u8>(2 * DEVICE_BYTES);
        ensure!(matches!(outcome, Err(Error::OutOfMemory(_))), "not refused: {outcome:?}");
        Ok(())
    })
}

fn reset_among_live(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let (_live, pool) = (scene.buffers(count)?, scene.pool()?);
    Cost::of_call(ANY_NUMBER, || {
        let _forfeit = scene.alloc_in(&pool)?;
        Ok(pool.reset()?)
    })
}

fn sleep_among_live(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    let (_live, pool) = (scene.buffers(count)?, scene.pool()?);
    let _sleeper = scene.alloc_in(&pool)?;
    Cost::of_call(ANY_NUMBER, || {
        pool.sleep(Sleep::Discard)?;
        Ok(pool.wake()?)
    })
}

fn growth_among_holes(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let (mut holes, _walls): (Vec<_>, Vec<_>) =
        repeat_with(|| Ok((scene.alloc(KIB)?, scene.alloc(KIB)?)))
            .take(count)
            .collect::<Result<_>>()?;
    // With no work queued, the holes would count as finished.
    scene.stream.fill(&mut holes[0], 1)?;
    drop(holes);
    let other = scene.runtime.stream()?;
    // The first miss queues each hole, which is part of the cost of freeing it.
    let mut grown = vec![other.alloc::<u8>(8 * MIB)?];
    Cost::of_call(128, || {
        grown.push(other.alloc::<u8>(8 * MIB)?);
        Ok(())
    })
}

fn registered_among_unfinished(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let pool = scene.runtime.pool(PoolOptions::new("pool").registered(128 * MIB as u64))?;
    drop(repeat_with(|| scene.alloc_in(&pool)).take(count).collect::<Result<Vec<_>>>()?);
    Cost::of_call(ANY_NUMBER, || scene.alloc_in(&pool).map(drop))
}

fn fill_after_aborts(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    repeat(count, || scene.communicator().map(|comm| comm.abort()))?;
    let mut buffer = scene.alloc(KIB)?;
    Cost::of_call(ANY_NUMBER, || Ok(scene.stream.fill(&mut buffer, 1)?))
}

fn synchronize_among_streams(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    let _streams =
        repeat_with(|| scene.runtime.stream()).take(count - 1).collect::<Result<Vec<_>, _>>()?;
    scene.runtime.synchronize()?;
    Ok(Cost::of_call(ANY_NUMBER, || Ok(scene.runtime.synchronize()?))?.for_each_of(count))
}

fn write_among_parts(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let (mut cache, mut next) = (scene.alloc(count * KIB)?, (0..count).cycle());
    let mut write = || {
        drop(cache.blocks_on(&scene.stream, KIB, &[], next.next().as_slice())?);
        Ok(scene.stream.fence().map(drop)?)
    };
    repeat(count, &mut write)?;
    Cost::of_call(8192, write)
}

fn commit_among_pages(count: usize) -> Result<Cost> {
    let scene = Scene::idle()?;
    let mut cache = scene.stream.growable::<u8>(4 * count * MIB)?;
    (0..count).try_for_each(|page| cache.commit(4 * page * MIB..=4 * page * MIB))?;
    Cost::of_call(ANY_NUMBER, || {
        cache.commit(2 * MIB..3 * MIB)?;
        Ok(cache.release(2 * MIB..3 * MIB)?)
    })
}

fn pinned_among_pinned(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let pinned = || scene.runtime.pinned::<u8>(KIB);
    let all = repeat_with(pinned).take(2 * count).collect::<Result<Vec<_>, _>>()?;
    let _between_holes: Vec<_> = all.into_iter().step_by(2).collect();
    Cost::of_call(ANY_NUMBER, || Ok(pinned().map(drop)?))
}

fn abort_among_calls(count: usize) -> Result<Cost> {
    let scene = Scene::busy()?;
    let (comm, mut x, _held) = (scene.communicator()?, scene.alloc(KIB)?, scene.stream.hold()?);
    repeat(count, || {
        Ok(comm.all_reduce(&scene.stream, &mut x, Reduce::Sum)?.wait(&scene.stream).map(drop)?)
    })?;
    let abort = || {
        comm.abort();
        Ok(())
    };
    Ok(Cost::of_call(1, abort)?.for_each_of(count))
}
