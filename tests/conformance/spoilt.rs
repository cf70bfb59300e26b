//! What a failed collective wrote never comes back as data, by any route.

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, Error, Result, Stream};

use crate::harness::{Bench, eventually};

suite!(Plan::ranks(2), [sim, host]:
    a_failure_reaches_streams_that_come_after_the_host_has_seen_it,
    a_failed_result_stays_an_error_until_all_of_it_is_written,
    a_failure_outlives_the_index_of_its_stream,
    what_a_failed_launch_wrote_is_an_error,
);

fn is_failure<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Collective(_)))
}

/// Returns once the link has let go of its streams, which `abort` alone does not wait for.
fn abort(comm: &Communicator) {
    comm.abort();
    assert!(is_failure(comm.shutdown()));
}

/// On rank 0, the result of an all-reduce that rank 1 never joins, which `a` has waited for.
fn lonely(t: &Bench, a: &Stream, comm: &Communicator) -> Result<Option<Buffer<u32>>> {
    if t.rank == 1 {
        t.barrier();
        return Ok(None);
    }
    t.sim.iter().for_each(|sim| sim.stall_peer());
    comm.all_reduce(a, a.alloc(64)?, Sum)?.wait(a).map(Some)
}

fn a_failure_reaches_streams_that_come_after_the_host_has_seen_it(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let Some(y) = lonely(t, &a, &comm)? else { return Ok(()) };
    let mut derived = a.alloc(64)?;
    a.copy(&y, &mut derived)?;
    let fence = a.fence()?;
    abort(&comm);
    t.barrier();
    assert!(is_failure(a.synchronize()));

    let [copier, reader, waiter, bystander] = [(); 4].map(|()| runtime.stream().unwrap());
    assert!(is_failure(copier.copy(&y, &mut copier.alloc(64)?)));
    assert!(is_failure(reader.read(&derived)));
    waiter.wait(&fence)?;
    assert!(is_failure(waiter.synchronize()));
    bystander.synchronize()
}

fn a_failed_result_stays_an_error_until_all_of_it_is_written(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let Some(mut y) = lonely(t, &a, &comm)? else { return Ok(()) };
    abort(&comm);
    t.barrier();
    assert!(is_failure(a.synchronize()));
    let alone = Communicator::join(&runtime, ebbtide::CommId::new(&runtime)?, 0, 1)?;

    assert!(is_failure(alone.all_reduce(&a, &mut y, Sum)));
    assert!(is_failure(alone.broadcast(&a, &mut y, 0)));
    assert!(is_failure(alone.all_gather(&a, &y, a.alloc(64)?)));
    a.fill(&mut y.slice_mut(..1)?, 0)?;
    assert!(is_failure(a.read(&y)));
    a.fill(&mut y, 0)?;
    assert_eq!(a.read(&y)?, [0; 64]);
    Ok(())
}

fn a_failure_outlives_the_index_of_its_stream(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("shutdown_deadline", "50ms")?;
    let comm = t.join(&runtime)?;
    let Some(y) = lonely(t, &a, &comm)? else { return Ok(()) };
    let mut derived = a.alloc(64)?;
    a.copy(&y, &mut derived)?;
    drop((comm, y));
    eventually("the abandoned stream drains", || {
        runtime.trim()?;
        Ok(runtime.snapshot().streams.len() == 1)
    })?;
    t.barrier();
    let _successor = runtime.stream()?;
    assert!(is_failure(a.read(&derived)));
    Ok(())
}

fn what_a_failed_launch_wrote_is_an_error(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    if t.rank == 1 {
        t.barrier();
        return Ok(());
    }
    t.sim.iter().for_each(|sim| sim.stall_peer());
    let mut y = a.alloc::<u32>(64)?;
    let reduce = || comm.all_reduce(&a, &mut y, Sum).map(drop);
    let (graph, ()) = a.capture(&runtime.graph_pool(), reduce)?;
    graph.launch(&a)?;
    abort(&comm);
    t.barrier();
    assert!(is_failure(a.synchronize()));
    drop((graph, comm));
    a.synchronize()?;
    assert!(is_failure(a.read(&y)));
    Ok(())
}
