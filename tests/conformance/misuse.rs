//! Programs that compile but would race or hang get an error, or run safely.

use std::sync::{Mutex, mpsc};

use ebbtide::Reduce::Sum;
use ebbtide::{Error, PoolOptions, Result};

use crate::harness::{Bench, MIB, PATIENCE};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_graph_is_refused_once_its_communicator_has_shut_down,
    a_launch_is_refused_while_an_access_to_its_buffer_is_held,
    a_capture_excludes_other_threads_and_earlier_accesses,
    an_allocation_queues_no_wait_into_a_capture_that_begins_meanwhile,
    groups_cannot_be_swapped,
    a_group_collected_in_a_capture_is_tracked_where_it_runs,
    a_registered_block_waits_only_for_its_own_addresses,
    no_wait_is_inserted_behind_a_graph_that_receives,
);

fn a_graph_is_refused_once_its_communicator_has_shut_down(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, mut y) = (t.join(&runtime)?, a.alloc::<u32>(64)?);
    let reduce = || comm.all_reduce(&a, &mut y, Sum).map(drop);
    let (graph, ()) = a.capture(&runtime.graph_pool(), reduce)?;
    comm.shutdown()?;
    assert!(matches!(graph.launch(&a), Err(Error::Unavailable(_))));
    Ok(())
}

fn a_launch_is_refused_while_an_access_to_its_buffer_is_held(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut y) = (runtime.stream()?, a.alloc::<u32>(64)?);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut y, 1))?;
    let reading = y.read_on(&b)?;
    assert!(matches!(graph.launch(&a), Err(Error::Unavailable(_))));
    drop(reading);
    graph.launch(&a)?;
    t.expect(&b, &y, 1)
}

fn a_capture_excludes_other_threads_and_earlier_accesses(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (pool, mut y) = (runtime.graph_pool(), a.alloc::<u32>(64)?);
    let writing = y.write_on(&a)?;
    assert!(matches!(a.capture(&pool, || Result::<()>::Ok(())), Err(Error::Capture(_))));
    drop(writing);
    let elsewhere =
        || std::thread::scope(|scope| scope.spawn(|| a.fill(&mut y, 1)).join().unwrap());
    assert!(matches!(a.capture(&pool, elsewhere), Err(Error::Capture(_))));
    a.fill(&mut y, 2)?;
    t.expect(&a, &y, 2)
}

fn an_allocation_queues_no_wait_into_a_capture_that_begins_meanwhile(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let (b, mut y) = (runtime.stream()?, a.alloc::<u32>(64)?);
    let (mut busy, gate) = (b.alloc::<u32>(t.words(320))?, b.hold()?);
    b.fill(&mut busy, 1)?;

    // The callback stops the allocation half way, and then leaves it a block that needs a wait.
    let ((stopped, has_stopped), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let cache = Mutex::new(Some((busy, resumed)));
    runtime.on_pressure(move |_| {
        let Some((_evicted, resumed)) = cache.lock().unwrap().take() else { return false };
        stopped.send(()).unwrap();
        resumed.recv_timeout(PATIENCE).is_ok()
    });
    let (graph, allocated) = std::thread::scope(|scope| {
        let allocating = scope.spawn(|| a.alloc::<u32>(t.words(320)));
        has_stopped.recv_timeout(PATIENCE).unwrap();
        a.capture(&runtime.graph_pool(), || {
            resume.send(()).unwrap();
            let allocated = allocating.join().unwrap();
            a.fill(&mut y, 2).map(|()| allocated)
        })
    })?;
    assert!(t.sim.iter().all(|sim| sim.violations().is_empty()));
    assert!(matches!(allocated, Err(Error::Capture(_) | Error::OutOfMemory(_))), "{allocated:?}");

    graph.launch(&a)?;
    t.expect(&a, &y, 2)?;
    a.synchronize()?;
    drop(gate);
    Ok(())
}

fn groups_cannot_be_swapped(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (first, second) = (t.join(&runtime)?, t.join(&runtime)?);
    let outer = first.group(&a, |ours| {
        let inner = second.group(&a, |theirs| {
            std::mem::swap(ours, theirs);
            Ok(())
        });
        assert!(matches!(inner, Err(Error::InvalidArgument(_))));
        Ok(())
    });
    assert!(matches!(outer, Err(Error::InvalidArgument(_))));
    Ok(())
}

fn a_group_collected_in_a_capture_is_tracked_where_it_runs(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, comm, pool) = (runtime.stream()?, t.join(&runtime)?.inline(), runtime.graph_pool());
    let (x, mut y) = (b.upload(&[7u32; 64])?, b.upload(&[0u32; 64])?);
    comm.all_reduce_into(&a, &x, b.alloc(64)?, Sum)?.synchronize()?;
    let gate = a.hold()?;
    drop(comm.group(&a, |group| {
        a.capture(&pool, || group.all_reduce_into(&x, &mut y, Sum)).map(drop)
    })?);
    t.expect(&b, &y, 7)?;
    assert!(!b.fence()?.is_finished()?);
    drop(gate);
    b.synchronize()
}

fn a_registered_block_waits_only_for_its_own_addresses(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool) = (runtime.stream()?, runtime.pool(PoolOptions::new("p").registered(2 * MIB))?);
    let (mut busy, _wall) = (pool.alloc::<u32>(&b, 64)?, pool.alloc::<u32>(&a, 64)?);
    let gate = b.hold()?;
    b.fill(&mut busy, 1)?;
    let address = busy.address();
    drop(busy);
    a.fill(&mut pool.alloc::<u32>(&a, 1024)?, 2)?;
    a.synchronize()?;

    let mut heir = pool.alloc::<u32>(&a, 64)?;
    assert_eq!(heir.address(), address);
    a.fill(&mut heir, 3)?;
    assert!(!a.fence()?.is_finished()?);
    drop(gate);
    t.expect(&a, &heir, 3)
}

fn no_wait_is_inserted_behind_a_graph_that_receives(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("pending_budget", 0)?;
    let (b, comm) = (runtime.stream()?, t.join(&runtime)?);
    let (sent, mut received) = (b.alloc::<u32>(64)?, b.alloc::<u32>(64)?);
    let (graph, ()) = b.capture(&runtime.graph_pool(), || {
        let exchange = comm.group(&b, |group| {
            group.send(&sent, 0)?;
            group.receive(&mut received, 0)
        });
        exchange.map(drop)
    })?;
    let gate = b.hold()?;
    graph.launch(&b)?;
    drop(b.alloc::<u32>(t.words(256))?);
    let _other = a.alloc::<u32>(t.words(256))?;
    assert_eq!(runtime.stats().inserted_waits, 0);
    drop(gate);
    b.synchronize()
}
