//! What a failed collective wrote never comes back as data, by any route.

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, CommId, Communicator, Result, Runtime, Stream};

use crate::harness::{Bench, abort, alone, eventually, failure};

suite!(Plan::ranks(2), [sim, host, cuda]:
    a_failure_reaches_streams_that_come_after_the_host_has_seen_it,
    a_failed_result_stays_an_error_until_all_of_it_is_written,
    a_refused_call_does_not_count_as_writing_its_output,
    a_second_communicator_does_not_hide_the_first_ones_failure,
    a_failure_outlives_the_index_of_its_stream,
    a_failure_outlives_the_index_of_a_stream_that_followed_it,
    work_from_before_a_failed_call_is_still_good,
    what_follows_a_known_failure_is_not_sent,
    what_a_failed_launch_wrote_is_an_error,
    a_launch_fails_with_any_of_its_communicators,
    a_launch_that_replaces_a_failed_result_makes_it_readable,
);
// These need hundreds of communicators, dozens of ranks, or an abort at an exact moment.
suite!(Plan::ranks(1), [sim]: another_threads_fence_does_not_hide_a_follower);
suite!(Plan::ranks(20), [host]: garbage_does_not_outrun_the_notice_down_a_long_pipeline);
suite!(Plan::ranks(1), [sim]: a_wait_under_way_fails_with_a_graph_of_the_applications);
// Imaginary ranks pass nothing on.
suite!(Plan::ranks(3), [host, cuda]: a_send_queued_behind_a_failed_call_fails_at_both_ends);

/// A stream, and a communicator whose next call only rank 0 will make. The other rank gets `None`,
/// once rank 0 has come to its next barrier.
pub fn doomed(t: &Bench, runtime: &Runtime) -> Result<Option<(Stream, Communicator)>> {
    let a = runtime.stream()?;
    let comm = t.join_warm(&a, 64)?;
    if t.rank == 1 {
        t.barrier();
        return Ok(None);
    }
    t.lose_peer();
    Ok(Some((a, comm)))
}

/// The result of an all-reduce, which `a` has waited for, and a copy of it.
pub fn result_and_copy(a: &Stream, comm: &Communicator) -> Result<[Buffer<u32>; 2]> {
    let (y, mut derived) = (comm.all_reduce(a, a.alloc(64)?, Sum)?.wait(a)?, a.alloc(64)?);
    a.copy(&y, &mut derived)?;
    Ok([y, derived])
}

fn a_failure_reaches_streams_that_come_after_the_host_has_seen_it(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let [y, derived] = result_and_copy(&a, &comm)?;
    let fence = a.fence()?;
    abort(&comm);
    t.barrier();
    failure(a.synchronize());

    let [copier, reader, waiter, bystander] = [(); 4].map(|()| runtime.stream().unwrap());
    failure(copier.copy(&y, &mut copier.alloc(64)?));
    failure(reader.read(&derived));
    waiter.wait(&fence)?;
    failure(waiter.synchronize());
    bystander.synchronize()
}

fn a_failed_result_stays_an_error_until_all_of_it_is_written(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let [mut y, _] = result_and_copy(&a, &comm)?;
    abort(&comm);
    t.barrier();
    failure(a.synchronize());
    let alone = alone(&runtime)?;

    failure(alone.all_reduce(&a, &mut y, Sum));
    failure(alone.broadcast(&a, &mut y, 0));
    failure(alone.all_gather(&a, &y, a.alloc(64)?));
    let mut copy = a.alloc(64)?;
    let read_then_write = || a.copy(&y, &mut copy).and_then(|()| a.fill(&mut y, 0));
    failure(a.capture(&runtime.graph_pool(), read_then_write)?.0.launch(&a));
    a.fill(&mut y.slice_mut(..1)?, 0)?;
    failure(a.read(&y));
    a.fill(&mut y, 0)?;
    t.assert_holds(&a, &y, &[0; 64])
}

fn a_refused_call_does_not_count_as_writing_its_output(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (x, [mut y, _]) = (a.upload(&[1; 64])?, result_and_copy(&a, &comm)?);
    abort(&comm);
    t.barrier();
    failure(comm.all_reduce_into(&a, &x, &mut y, Sum));
    drop(comm);
    let alone = alone(&runtime)?;
    let abandoned = alone.group(&a, |group| {
        group.all_reduce_into(&x, &mut y, Sum)?;
        group.send(&x, 1)
    });
    assert_refused!(abandoned, InvalidArgument, "no rank 1");
    failure(a.read(&y));
    t.assert_holds(&a, &alone.all_reduce_into(&a, &x, y, Sum)?.wait(&a)?, &[1; 64])
}

fn a_second_communicator_does_not_hide_the_first_ones_failure(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, failing)) = doomed(t, &runtime)? else { return Ok(()) };
    let (other, mut y) = (alone(&runtime)?, a.upload(&[1u32; 128])?);
    failing.all_reduce(&a, y.slice_mut(..64)?, Sum)?.wait(&a)?;
    other.all_reduce(&a, y.slice_mut(64..)?, Sum)?.wait(&a)?;
    abort(&failing);
    t.barrier();
    drop((failing, other));
    assert_eq!(failure(a.read(&y.slice(..64)?)).world, 2);
    Ok(())
}

fn a_failure_outlives_the_index_of_its_stream(t: &Bench) -> Result<()> {
    let runtime = t.builder().set("shutdown_deadline", "50ms").open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let [_, derived] = result_and_copy(&a, &comm)?;
    drop(comm);
    eventually("the abandoned stream drains", || {
        runtime.trim()?;
        Ok(runtime.snapshot().streams.len() == 1)
    })?;
    t.barrier();
    let _successor = runtime.stream()?;
    failure(a.read(&derived));
    Ok(())
}

fn a_failure_outlives_the_index_of_a_stream_that_followed_it(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (request, mut answer) = (runtime.stream()?, a.alloc(64)?);
    request.copy(&result_and_copy(&request, &comm)?[1], &mut answer)?;
    let done = request.fence()?;
    drop(request);
    abort(&comm);
    t.barrier();
    failure(runtime.synchronize());

    let next_request = runtime.stream()?;
    failure(done.synchronize());
    failure(a.read(&answer));
    next_request.synchronize()
}

fn work_from_before_a_failed_call_is_still_good(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (b, mut earlier) = (runtime.stream()?, a.alloc(64)?);
    a.copy(&a.upload(&[5u32; 64])?, &mut earlier)?;
    let _spoilt = result_and_copy(&a, &comm.inline())?;
    abort(&comm);
    t.barrier();
    failure(a.synchronize());
    t.assert_holds(&b, &earlier, &[5; 64])
}

fn what_follows_a_known_failure_is_not_sent(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let other = alone(&runtime)?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (b, [_, derived]) = (runtime.stream()?, result_and_copy(&a, &comm)?);
    abort(&comm);
    t.barrier();
    failure(other.all_gather(&a, &derived, a.alloc(64)?));
    failure(other.all_gather(&b, &derived, b.alloc(64)?));
    other.check()
}

/// Ranks 0 and 1 are one pipeline stage, and rank 2 is the next.
fn a_send_queued_behind_a_failed_call_fails_at_both_ends(t: &Bench) -> Result<()> {
    let (_runtime, a) = t.open()?;
    let pipeline = t.join_warm(&a, 66)?;
    let stage = pipeline.split(Some(t.rank as u32 / 2), 0)?.expect("a colour was given");
    stage.all_reduce(&a, a.alloc::<u32>(64)?, Sum)?.synchronize()?;
    t.connect(&pipeline, &a, [0, 2])?;
    t.barrier();
    match t.rank {
        0 => {
            let [_, derived] = result_and_copy(&a, &stage)?;
            let sending = pipeline.send(&a, &derived, 2)?;
            t.barrier();
            stage.abort();
            failure(sending.synchronize());
        }
        1 => t.barrier(),
        _ => {
            let receiving = pipeline.receive(&a, a.alloc::<u32>(64)?, 0)?;
            t.barrier();
            let message = failure(receiving.synchronize()).to_string();
            assert!(message.contains("another communicator"), "{message}");
            stage.check()?;
        }
    }
    t.barrier();
    Ok(())
}

fn what_a_failed_launch_wrote_is_an_error(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let mut y = a.alloc::<u32>(64)?;
    let reduce = || comm.all_reduce(&a, &mut y, Sum).map(drop);
    let (graph, ()) = a.capture(&runtime.graph_pool(), reduce)?;
    graph.launch(&a)?;
    comm.abort();
    failure(a.synchronize());
    t.barrier();
    drop((graph, comm));
    // The abort happens in the background, and the simulator's waits do not last until then.
    eventually("the stream drains", || Ok(a.synchronize().is_ok()))?;
    failure(a.read(&y));
    Ok(())
}

fn a_launch_fails_with_any_of_its_communicators(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (other, mut y) = (alone(&runtime)?, a.alloc::<u32>(64)?);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || {
        [&comm, &other].iter().try_for_each(|comm| comm.all_reduce(&a, &mut y, Sum).map(drop))
    })?;
    graph.launch(&a)?;
    comm.abort();
    failure(a.synchronize());
    t.barrier();
    drop((graph, comm, other));
    assert_eq!(failure(a.read(&y)).world, 2);
    Ok(())
}

fn a_launch_that_replaces_a_failed_result_makes_it_readable(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let (x, [mut y, _]) = (a.upload(&[1; 64])?, result_and_copy(&a, &comm)?);
    abort(&comm);
    t.barrier();
    drop(comm);
    let alone = alone(&runtime)?;
    let reduce = || alone.all_reduce_into(&a, &x, &mut y, Sum).map(drop);
    let (graph, ()) = a.capture(&runtime.graph_pool(), reduce)?;
    failure(a.read(&y));
    graph.launch(&a)?;
    t.assert_holds(&a, &y, &[1; 64])
}

fn another_threads_fence_does_not_hide_a_follower(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let b = runtime.stream()?;
    for _ in 0..200 {
        let (comm, mut y, mut copy) = (alone(&runtime)?, a.alloc::<u32>(4)?, b.alloc(4)?);
        t.lose_peer();
        let (fences, called) = (runtime.stats().fences, std::sync::OnceLock::new());
        std::thread::scope(|scope| {
            scope.spawn(|| while called.get().is_none() && a.fence().is_ok() {});
            while runtime.stats().fences == fences {}
            called.get_or_init(|| comm.inline().all_reduce(&a, &mut y, Sum).map(drop)).clone()
        })?;
        b.copy(&y, &mut copy)?;
        abort(&comm);
        failure(b.read(&copy));
    }
    Ok(())
}

/// Each rank has a communicator with the one before it and another with the one after.
fn garbage_does_not_outrun_the_notice_down_a_long_pipeline(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let ids = t.share(&CommId::new(&runtime)?.to_bytes());
    let link = |maker: usize, rank| {
        Communicator::join(
            &runtime,
            CommId::from_bytes(ids[maker][..].try_into().unwrap()),
            rank,
            2,
        )
    };
    let before = (t.rank > 0).then(|| link(t.rank - 1, 1)).transpose()?;
    let after = (t.rank + 1 < t.world).then(|| link(t.rank, 0)).transpose()?;
    let Some(before) = before else {
        t.barrier();
        t.barrier();
        return Ok(());
    };
    let arriving = match t.rank {
        1 => before.all_reduce(&a, a.alloc::<u32>(4)?, Sum),
        _ => before.receive(&a, a.alloc(4)?, 0),
    };
    let y = arriving?.wait(&a)?;
    after.iter().try_for_each(|after| after.send(&a, &y, 1).map(drop))?;
    t.barrier();
    if t.rank == 1 {
        before.abort();
    }
    failure(a.read(&y));
    t.barrier();
    Ok(())
}

fn a_wait_under_way_fails_with_a_graph_of_the_applications(t: &Bench) -> Result<()> {
    let ((runtime, a), sim) = (t.open()?, t.sim.as_ref().unwrap());
    let (comm, mut y) = (alone(&runtime)?, a.alloc::<u32>(4)?);
    let (graph, captured) =
        sim.foreign_capture(&a, || comm.all_reduce(&a, &mut y, Sum).map(drop))?;
    captured?;
    sim.stall_peer();
    graph.launch(&a)?;
    let fence = a.fence()?;
    sim.abort_peer();
    failure(fence.synchronize());
    Ok(())
}
