//! Memory that peers reach by themselves: registered pools, and the operands of captured calls.

use ebbtide::Reduce::Sum;
use ebbtide::{
    Buffer, Communicator, Pool, PoolOptions, Registration, Result, Runtime, Sleep, Stream,
};

use crate::harness::{Bench, MIB, abort, assert_at_most, empty, eventually, failure};

suite!(Plan::ranks(2), [sim, host, cuda]:
    a_communicator_can_end_before_its_registered_pool,
    a_dropped_pool_is_deregistered_with_no_further_call,
    a_failure_retires_registered_memory_and_the_pool_takes_new,
    captured_transfers_stay_right_across_a_sleep_and_a_trim,
);
// Only NCCL keeps pages, and only from ranks in other processes.
suite!(Plan::ranks(2).alone().in_own_processes(), [cuda]: a_captured_collective_leaks_no_page);

const WORDS: usize = 1 << 20;

/// A pool that the peers have used, so that they have it mapped.
fn registered(t: &Bench, comm: &Communicator, a: &Stream, how: Registration) -> Result<Pool> {
    let pool = a.runtime().pool(PoolOptions::new("nccl").registered(16 * MIB))?;
    comm.register(&pool, how)?;
    t.expect(a, &reduce_in(&pool, comm, a)?, 2)?;
    a.synchronize()?;
    t.barrier();
    Ok(pool)
}

fn reduce_in(pool: &Pool, comm: &Communicator, a: &Stream) -> Result<Buffer<u32>> {
    let mut x = pool.alloc(a, WORDS)?;
    a.fill(&mut x, 1)?;
    comm.all_reduce_into(a, &x, pool.alloc(a, WORDS)?, Sum)?.wait(a)
}

fn a_communicator_can_end_before_its_registered_pool(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    for how in t.registrations() {
        for orderly in [true, false] {
            let comm = t.join(&runtime)?;
            let pool = registered(t, &comm, &a, how)?;
            match orderly {
                true => comm.shutdown()?,
                false => abort(&comm),
            }
            assert!(t.sim.iter().all(|sim| sim.resources().registrations == 0));
            drop((comm, pool));
            empty(&runtime)?;
        }
    }
    Ok(())
}

fn a_dropped_pool_is_deregistered_with_no_further_call(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    for how in t.registrations() {
        drop(registered(t, &comm, &a, how)?);
        eventually("its page is released", || Ok(runtime.stats().reserved_bytes == 0))?;
        t.barrier();
    }
    comm.shutdown()
}

/// Rank 1's kernel runs only after rank 0 has aborted and has a new buffer.
fn a_failure_retires_registered_memory_and_the_pool_takes_new(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    for how in t.registrations() {
        let comm = t.join(&runtime)?;
        let pool = registered(t, &comm, &a, how)?;
        let (old_base, b) = (pool.base_address()?, runtime.stream()?);
        let gate = (t.rank == 1).then(|| comm.stream().hold()).transpose()?;
        t.lose_peer();
        let mut old = reduce_in(&pool, &comm, &a)?;
        t.barrier();
        comm.abort();
        if t.rank == 0 {
            failure(a.synchronize());
        }
        failure(b.fill(&mut old, 0));
        let mut bystander = pool.alloc(&b, 4 * WORDS)?;
        assert_ne!(pool.base_address()?, old_base);
        if t.rank == 0 {
            b.fill(&mut bystander, 5)?;
            b.synchronize()?;
        }
        t.barrier();
        drop(gate);
        failure(a.synchronize());
        t.barrier();
        if t.rank == 0 {
            t.expect(&b, &bystander, 5)?;
        }
        failure(comm.shutdown());
        drop((comm, bystander));
        assert_refused!(b.fill(&mut old, 0), Unavailable, "communicator that failed");

        let replacement = t.join(&runtime)?;
        replacement.register(&pool, how)?;
        t.expect(&a, &reduce_in(&pool, &replacement, &a)?, 2)?;
        replacement.shutdown()?;
        drop((old, pool));
        empty(&runtime)?;
    }
    Ok(())
}

/// Captures an exchange between the two ranks, and checks it with `between` after its first launch.
fn exchange_in_a_graph(
    t: &Bench,
    (comm, a): (&Communicator, &Stream),
    pool: &Pool,
    between: impl Fn() -> Result<()>,
) -> Result<()> {
    let (mut ours, mut theirs) = (pool.alloc(a, WORDS / 4)?, pool.alloc(a, WORDS / 4)?);
    let peer = 1 - t.rank;
    let exchange = |ours: &Buffer<u32>, theirs: &mut Buffer<u32>| {
        let calls = comm.group(a, |group| {
            group.send(ours, peer)?;
            group.receive(theirs, peer)
        });
        calls?.wait(a).map(drop)
    };
    exchange(&ours, &mut theirs)?;
    a.synchronize()?;
    t.barrier();
    let (graph, ()) = a.capture(&a.runtime().graph_pool(), || exchange(&ours, &mut theirs))?;
    for round in [10, 20] {
        a.fill(&mut ours, round + t.rank as u32)?;
        t.barrier();
        graph.launch(a)?;
        t.expect(a, &theirs, round + peer as u32)?;
        a.synchronize()?;
        t.barrier();
        between()?;
    }
    Ok(())
}

fn open_with_pool(t: &Bench, page_size: &str) -> Result<(Runtime, Stream, Communicator, Pool)> {
    let (runtime, a) = t.open_with("page_size", page_size)?;
    let (comm, pool) = (t.join(&runtime)?, runtime.pool(PoolOptions::new("activations"))?);
    Ok((runtime, a, comm, pool))
}

fn captured_transfers_stay_right_across_a_sleep_and_a_trim(t: &Bench) -> Result<()> {
    let (runtime, a, comm, pool) = open_with_pool(t, "8MiB")?;
    for _ in 0..2 {
        exchange_in_a_graph(t, (&comm, &a), &pool, || {
            pool.sleep(Sleep::Discard).and_then(|()| pool.wake())
        })?;
        empty(&runtime)?;
    }
    Ok(())
}

fn a_captured_collective_leaks_no_page(t: &Bench) -> Result<()> {
    let (runtime, a, comm, pool) = open_with_pool(t, "256MiB")?;
    let mut free = Vec::new();
    for _ in 0..3 {
        exchange_in_a_graph(t, (&comm, &a), &pool, || Ok(()))?;
        empty(&runtime)?;
        t.barrier();
        free.push(runtime.account()?.device_free_bytes);
        t.barrier();
    }
    assert_at_most("lost to two captures", free[0].saturating_sub(free[2]), 64 * MIB);
    Ok(())
}
