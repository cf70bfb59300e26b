//! Calls with a deadline of their own, or none.

use std::time::Duration;

use ebbtide::Reduce::Sum;
use ebbtide::{BackendKind, Communicator, FailureCause, Result, Stream};

use crate::harness::{Bench, block_on, eventually, failure, open};

suite!(Plan::ranks(2), [sim, host, cuda]:
    an_idle_receive_outlasts_the_setting_and_so_does_what_follows_it,
    a_task_that_has_long_awaited_a_receive_is_woken,
    a_longer_deadline_still_ends,
    a_shorter_deadline_runs_once_an_idle_receive_has_finished,
    a_launch_has_the_deadline_of_its_captured_calls,
    a_receive_with_no_deadline_ends_with_a_lost_peer_or_a_shutdown,
);
suite!(Plan::ranks(2).in_own_processes(), [host, cuda]:
    a_deadline_ends_a_receive_beside_which_another_communicator_closes,
);

const SHORT: Duration = Duration::from_millis(300);

/// Long enough for NCCL to connect, or for a busy machine to run the other rank.
fn setting(t: &Bench) -> Duration {
    match t.backend {
        BackendKind::Cuda => Duration::from_secs(5),
        BackendKind::Host => Duration::from_secs(2),
        _ => SHORT,
    }
}

fn open_with_setting(t: &Bench) -> Result<Stream> {
    let builder = t.builder().set("deadline", &format!("{}ms", setting(t).as_millis()));
    Ok(open(builder.set("shutdown_deadline", "300ms"))?.1)
}

/// A communicator on which rank 1 can send to rank 0.
fn pipeline(t: &Bench, a: &Stream) -> Result<Communicator> {
    let comm = t.join_warm(a, 1024)?;
    t.connect(&comm, a, [1, 0])?;
    t.barrier();
    Ok(comm)
}

/// A stage queues its receive, and behind it an all-reduce on another communicator.
fn an_idle_receive_outlasts_the_setting_and_so_does_what_follows_it(t: &Bench) -> Result<()> {
    let a = open_with_setting(t)?;
    let (stages, shards) = (pipeline(t, &a)?, t.join_warm(&a, 1024)?);
    // A wait on the host gives the watchdog up to one more deadline.
    let idle = setting(t) + 3 * SHORT;
    let mut batch = a.upload(&[20 + t.rank as u32; 1024])?;
    // Imaginary senders are never late, so a gate stands in for one.
    let gate = t.sim.as_ref().map(|_| stages.stream().hold()).transpose()?;
    match t.rank {
        0 => drop(stages.with_deadline(None).receive(&a, &mut batch, 1)?.wait(&a)?),
        _ => {
            std::thread::sleep(idle);
            stages.with_deadline(None).send(&a, &batch, 0)?.wait(&a)?;
        }
    }
    let sum = shards.all_reduce(&a, batch, Sum)?.wait(&a)?;
    std::thread::scope(|scope| {
        scope.spawn(move || gate.inspect(|_| std::thread::sleep(idle)));
        t.assert_holds(&a, &sum, &[42; 1024])
    })?;
    stages.check().and(shards.check())?;
    t.barrier();
    Ok(())
}

fn a_task_that_has_long_awaited_a_receive_is_woken(t: &Bench) -> Result<()> {
    let a = open_with_setting(t)?;
    let comm = pipeline(t, &a)?.with_deadline(None);
    let (batch, gate) = (a.upload(&[t.rank as u32; 64])?, comm.stream().hold()?);
    let batch = std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(5 * SHORT);
            drop(gate);
        });
        match t.rank {
            0 => block_on(comm.receive(&a, batch, 1)?),
            _ => block_on(comm.send(&a, &batch, 0)?).map(|()| batch),
        }
    })?;
    t.assert_holds(&a, &batch, &[1; 64])?;
    t.barrier();
    Ok(())
}

fn a_longer_deadline_still_ends(t: &Bench) -> Result<()> {
    let a = open_with_setting(t)?;
    let (comm, deadline) = (pipeline(t, &a)?, setting(t) + 3 * SHORT);
    if t.rank == 0 {
        t.lose_peer();
        let patient = comm.with_deadline(Some(deadline)).inline();
        let error = failure(patient.receive(&a, a.alloc::<u8>(4)?, 1)?.synchronize());
        assert_eq!((error.operation, error.cause), ("receive", FailureCause::Deadline(deadline)));
    }
    t.barrier();
    Ok(())
}

fn a_shorter_deadline_runs_once_an_idle_receive_has_finished(t: &Bench) -> Result<()> {
    let (_, a) = t.open()?;
    let comm = pipeline(t, &a)?;
    let mut batch = a.upload(&[0u32; 64])?;
    if t.rank == 1 {
        t.barrier();
        comm.send(&a, &batch, 0)?.synchronize()?;
    } else {
        let gate = comm.stream().hold()?;
        let receiving = comm.with_deadline(None).receive(&a, &mut batch, 1)?;
        t.lose_peer();
        let reducing =
            comm.with_deadline(Some(SHORT)).all_reduce(&a, a.alloc::<u32>(1024)?, Sum)?;
        std::thread::sleep(2 * SHORT);
        comm.check()?;
        drop(gate);
        t.barrier();
        let error = failure(block_on(reducing));
        assert_eq!((error.operation, error.cause), ("all-reduce", FailureCause::Deadline(SHORT)));
        receiving.wait(&a)?;
    }
    t.barrier();
    Ok(())
}

fn a_launch_has_the_deadline_of_its_captured_calls(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, mut y) = (t.join_warm(&a, 1024)?, a.alloc::<u32>(1024)?);
    let deadline = setting(t);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || {
        comm.with_deadline(Some(deadline)).all_reduce(&a, &mut y, Sum)?.wait(&a).map(drop)
    })?;
    t.barrier();
    if t.rank == 0 {
        t.lose_peer();
        graph.launch(&a)?;
        eventually("the launch fails", || Ok(comm.check().is_err()))?;
        let error = failure(comm.check());
        assert_eq!(error.operation, "graph launch");
        assert_eq!(error.cause, FailureCause::Deadline(deadline));
    }
    t.barrier();
    Ok(())
}

fn a_receive_with_no_deadline_ends_with_a_lost_peer_or_a_shutdown(t: &Bench) -> Result<()> {
    for peer_aborts in [true, false] {
        let a = open_with_setting(t)?;
        let comm = pipeline(t, &a)?.with_deadline(None);
        t.lose_peer();
        let receiving =
            (t.rank == 0).then(|| comm.receive(&a, a.alloc::<u8>(4)?, 1)).transpose()?;
        t.barrier();
        match (t.rank, peer_aborts) {
            (0, true) => t.sim.iter().for_each(|sim| sim.abort_peer()),
            (0, false) => assert_eq!(failure(comm.shutdown()).cause, FailureCause::Deadline(SHORT)),
            (_, true) => comm.abort(),
            _ => {}
        }
        if let Some(receiving) = receiving {
            assert_eq!(failure(receiving.synchronize()).operation, "receive");
        }
        t.barrier();
    }
    Ok(())
}

/// NCCL frees a communicator only on an idle device, and no work can be queued while it waits.
fn a_deadline_ends_a_receive_beside_which_another_communicator_closes(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (stages, other, b) = (pipeline(t, &a)?, t.join_warm(&a, 1024)?, runtime.stream()?);
    let (batch, mut x) = (a.alloc::<u32>(64)?, b.alloc::<u32>(64)?);
    let patient = stages.with_deadline(Some(10 * SHORT));
    let stuck = (t.rank == 0).then(|| patient.receive(&a, batch, 1)).transpose()?;
    drop(other);
    std::thread::sleep(5 * SHORT);
    b.fill(&mut x, 1)?;
    if let Some(stuck) = stuck {
        assert_eq!(failure(stuck.synchronize()).cause, FailureCause::Deadline(10 * SHORT));
    }
    t.barrier();
    t.assert_holds(&b, &x, &[1; 64])
}
