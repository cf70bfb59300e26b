//! Captures, ours and other libraries'.

use std::any::Any;
use std::sync::Arc;

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, Error, PoolOptions, Result, Sleep, Stream};

use crate::harness::{
    Bench, assert_at_most, empty, empty_after_foreign_graphs, eventually, failure, out_of_memory,
};

suite!(Plan::ranks(2), [sim, host, cuda]:
    graphs_of_every_batch_share_one_pool_and_give_the_same_bits,
    a_graph_dropped_beside_a_receive_holds_up_no_other_work,
    dropping_the_graph_first_ends_cleanly,
    dropping_the_communicator_first_ends_cleanly,
    dropping_the_buffer_first_ends_cleanly,
    dropping_the_runtime_first_ends_cleanly,
);
suite!(Plan::ranks(1), [sim, host, cuda]:
    a_capture_that_fails_leaves_the_stream_as_it_was,
    a_graph_keeps_and_orders_the_buffers_that_it_uses,
    graphs_of_one_pool_never_run_at_the_same_time,
    a_buffer_from_a_capture_follows_earlier_launches_of_its_pool,
);
// A capture in global mode forbids calls to every thread, and so to other ranks in its process.
suite!(Plan::ranks(2).in_own_processes(), [sim, cuda]: allocating_and_reducing_in_a_foreign_capture_is_safe);
suite!(Plan::ranks(2), [sim]: a_dropped_graph_waits_for_receives_and_not_for_collectives);
// Only the runtime can capture on the host.
suite!(Plan::ranks(1), [sim, cuda]: a_pool_does_not_sleep_under_the_launch_of_a_foreign_graph);

const LAYERS: u32 = 4;

/// Each layer makes a new buffer from the last and all-reduces it, which doubles it.
fn forward(
    comm: &Communicator,
    a: &Stream,
    input: &Buffer<u32>,
    output: &mut Buffer<u32>,
    words: usize,
) -> Result<()> {
    let mut x = a.alloc(words)?;
    a.copy(&input.slice(..words)?, &mut x)?;
    for _ in 0..LAYERS {
        let mut y = a.alloc(words)?;
        a.copy(&x, &mut y)?;
        x = comm.all_reduce(a, y, Sum)?.wait(a)?;
    }
    a.copy(&x, &mut output.slice_mut(..words)?)
}

fn graphs_of_every_batch_share_one_pool_and_give_the_same_bits(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, pool) = (t.join_warm(&a, t.words(64))?, runtime.graph_pool());
    let (mut input, mut output) = (a.alloc(t.words(64))?, a.alloc(t.words(64))?);
    let mut graphs = Vec::new();
    for words in [64, 32, 8, 1].map(|batch| t.words(batch)) {
        a.fill(&mut input, 1)?;
        forward(&comm, &a, &input, &mut output, words)?;
        t.expect(&a, &output.slice(..words)?, 1 << LAYERS)?;
        let (graph, ()) = a.capture(&pool, || forward(&comm, &a, &input, &mut output, words))?;
        graphs.push((graph, words));
        t.meet_if_sharing_a_context();
    }
    assert_at_most("the pool", pool.stats().reserved_bytes, 2 * t.mib(64) + t.slack());

    for (value, (graph, words)) in (2..).zip(graphs.iter().chain(&graphs)) {
        runtime.trim()?;
        let mut bystander = a.alloc(t.words(128))?;
        a.fill(&mut bystander, 99)?;
        a.fill(&mut input, value)?;
        graph.launch(&a)?;
        t.expect(&a, &output.slice(..*words)?, value << LAYERS)?;
        t.expect(&a, &bystander, 99)?;
    }
    drop((graphs, pool, input, output));
    empty(&runtime)
}

/// The sender never comes, as if it were waiting for that other work.
fn a_graph_dropped_beside_a_receive_holds_up_no_other_work(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let (b, comm) = (runtime.stream()?, t.join_warm(&a, words)?);
    t.connect(&comm, &a, [1, 0])?;
    let (mut input, mut output, message) = (a.alloc(words)?, a.alloc(words)?, a.alloc::<u32>(64)?);
    a.fill(&mut input, 1)?;
    let (graph, ()) =
        a.capture(&runtime.graph_pool(), || forward(&comm, &a, &input, &mut output, words))?;
    t.barrier();
    graph.launch(&a)?;
    a.synchronize()?;
    t.barrier();
    if t.rank == 0 {
        t.lose_peer();
        let receiving = comm.receive(&a, message, 1)?;
        drop(graph);
        b.fill(&mut output, 2)?;
        t.expect(&b, &output, 2)?;
        b.synchronize()?;
        comm.check()?;
        comm.abort();
        failure(receiving.synchronize());
    }
    t.barrier();
    Ok(())
}

/// A server may have a collective unfinished at every moment.
fn a_dropped_graph_waits_for_receives_and_not_for_collectives(t: &Bench) -> Result<()> {
    let ((runtime, a), sim) = (t.open()?, t.sim.as_ref().unwrap());
    let (b, reducing, receiving) = (runtime.stream()?, t.join(&runtime)?, t.join(&runtime)?);
    let (mut x, pool) = (a.alloc::<u32>(64)?, runtime.graph_pool());
    let graphs: Result<Vec<_>> = (0..3).map(|_| a.capture(&pool, || a.fill(&mut x, 1))).collect();
    t.lose_peer();
    let _reduced = reducing.all_reduce(&a, a.alloc::<u32>(64)?, Sum)?;
    let _received = receiving.receive(&b, b.alloc::<u32>(64)?, 1 - t.rank)?;
    drop(graphs?);
    assert_eq!(sim.resources().graphs, 3);
    receiving.abort();
    eventually("the graphs have gone", || Ok(sim.resources().graphs == 0))?;
    reducing.check()?;
    reducing.abort();
    Ok(())
}

/// Drops graph, communicator, buffer and runtime in the six orders that begin with `first`.
fn drop_in_every_order(t: &Bench, first: usize) -> Result<()> {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (runtime, a) = t.open()?;
        let alive = Arc::new(());
        let held_by_runtime = alive.clone();
        runtime.on_pressure(move |_| Arc::strong_count(&held_by_runtime) == 0);

        let (comm, mut y) = (t.join(&runtime)?, a.alloc::<u32>(1024)?);
        a.fill(&mut y, 1)?;
        comm.all_reduce(&a, &mut y, Sum)?.wait(&a)?;
        let (graph, ()) =
            a.capture(&runtime.graph_pool(), || comm.all_reduce(&a, &mut y, Sum).map(drop))?;
        graph.launch(&a)?;
        t.expect(&a, &y, 4)?;

        let parts: [Box<dyn Any>; 4] =
            [Box::new(graph), Box::new(comm), Box::new(y), Box::new((runtime, a))];
        let mut parts = Vec::from(parts.map(Some));
        parts.remove(first);
        order.into_iter().for_each(|index| parts[index] = None);
        eventually("the runtime has gone", || Ok(Arc::strong_count(&alive) == 1))?;
    }
    Ok(())
}

fn dropping_the_graph_first_ends_cleanly(t: &Bench) -> Result<()> {
    drop_in_every_order(t, 0)
}

fn dropping_the_communicator_first_ends_cleanly(t: &Bench) -> Result<()> {
    drop_in_every_order(t, 1)
}

fn dropping_the_buffer_first_ends_cleanly(t: &Bench) -> Result<()> {
    drop_in_every_order(t, 2)
}

fn dropping_the_runtime_first_ends_cleanly(t: &Bench) -> Result<()> {
    drop_in_every_order(t, 3)
}

fn a_capture_that_fails_leaves_the_stream_as_it_was(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let (pool, mut x) = (runtime.graph_pool(), a.alloc(1024)?);
    a.fill(&mut x, 1)?;
    out_of_memory(a.capture(&pool, || {
        a.fill(&mut x, 2)?;
        let _fits = a.alloc::<u32>(t.words(256))?;
        a.alloc::<u32>(t.words(256))
    }));
    assert_refused!(a.capture(&pool, || a.read(&x)), Capture, "to the host");
    assert_refused!(a.capture(&pool, || a.synchronize()), Capture, "captured");
    assert_refused!(
        a.capture(&pool, || a.capture(&pool, || a.fill(&mut x, 2))),
        Capture,
        "another capture"
    );
    t.expect(&a, &x, 1)?;

    let (graph, ()) = a.capture(&pool, || a.fill(&mut x, 3))?;
    graph.launch(&a)?;
    t.expect(&a, &x, 3)?;
    drop((graph, pool, x));
    empty(&runtime)
}

fn a_graph_keeps_and_orders_the_buffers_that_it_uses(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let b = runtime.stream()?;
    let (mut input, mut output) = (a.alloc(words)?, a.alloc(words)?);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.copy(&input, &mut output))?;

    let gate = b.hold()?;
    b.fill(&mut input, 5)?;
    drop(input);
    let mut other = b.alloc::<u32>(words)?;
    b.fill(&mut other, 6)?;
    graph.launch(&a)?;
    assert!(!a.fence()?.is_finished()?);
    drop((gate, graph, other));
    t.expect(&b, &output, 5)?;
    drop(output);
    empty(&runtime)
}

fn graphs_of_one_pool_never_run_at_the_same_time(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool) = (runtime.stream()?, runtime.graph_pool());
    let capture = |value| {
        a.capture(&pool, || {
            let mut scratch = a.alloc(t.words(64))?;
            a.fill(&mut scratch, value)?;
            t.expect(&a, &scratch, value)
        })
    };
    let ((first, ()), (second, ())) = (capture(1)?, capture(2)?);
    first.launch(&a)?;
    second.launch(&b)?;
    let gate = a.hold()?;
    first.launch(&a)?;
    second.launch(&b)?;
    assert!(!b.fence()?.is_finished()?);

    // Launches that are queued still need the pool's pages.
    drop((first, second, pool));
    assert_eq!(runtime.trim()?.released_bytes, 0);
    drop(gate);
    empty(&runtime)
}

fn a_buffer_from_a_capture_follows_earlier_launches_of_its_pool(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let (b, pool) = (runtime.stream()?, runtime.graph_pool());
    let (graph, ()) = a.capture(&pool, || a.fill(&mut a.alloc::<u32>(words)?, 1))?;
    graph.launch(&b)?;
    let gate = b.hold()?;
    graph.launch(&b)?;
    // It gets the memory that the first graph uses as scratch.
    let mut output = a.capture(&pool, || a.alloc::<u32>(words))?.1;
    a.fill(&mut output, 2)?;
    assert!(!a.fence()?.is_finished()?);
    drop(gate);
    runtime.synchronize()?;
    t.expect(&a, &output, 2)
}

fn allocating_and_reducing_in_a_foreign_capture_is_safe(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let (b, comm) = (runtime.stream()?, t.join_warm(&a, words)?);
    let (mut input, mut output) = (a.alloc(words)?, a.alloc(words)?);
    b.fill(&mut input, 1)?;
    let launch = t.foreign_capture(&a, || forward(&comm, &a, &input, &mut output, words))?;
    drop(input);
    for _ in 0..3 {
        runtime.trim()?;
        let mut bystander = b.alloc(3 * words)?;
        b.fill(&mut bystander, 99)?;
        a.fill(&mut output, 0)?;
        launch();
        t.expect(&a, &output, 1 << LAYERS)?;
        t.expect(&b, &bystander, 99)?;
    }
    drop((launch, output));
    empty_after_foreign_graphs(&runtime)
}

/// The runtime sees no launch, and the graph's stream has no tracked use of the buffer.
fn a_pool_does_not_sleep_under_the_launch_of_a_foreign_graph(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("deadline", "1s")?;
    let (loader, pool) = (runtime.stream()?, runtime.pool(PoolOptions::new("kv"))?);
    let mut cache = pool.alloc(&loader, 1024)?;
    let launch = t.foreign_capture(&a, || a.fill(&mut cache, 1))?;
    launch();
    runtime.synchronize()?;

    let gate = a.hold()?;
    launch();
    let slept = pool.sleep(Sleep::Offload);
    assert!(matches!(slept, Err(Error::Timeout { .. } | Error::Unavailable(_))), "{slept:?}");
    assert!(!pool.stats().asleep);
    drop(gate);
    t.expect(&a, &cache, 1)?;
    drop((launch, cache, pool));
    empty_after_foreign_graphs(&runtime)
}
