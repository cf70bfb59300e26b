//! A collective against what another thread can do to its communicator or its stream.

use super::{CHECKING, Switch, both, explore, unless_captured, written};
use crate::Reduce::Sum;
use crate::sim::CallKind;
use crate::{Buffer, CommId, Communicator, DType, Error, Result, Runtime, Stream};

fn join(runtime: &Runtime) -> Result<Communicator> {
    Communicator::join(runtime, CommId::new(runtime)?, 0, 2)
}

fn is_failure<T>(outcome: &Result<T>) -> bool {
    matches!(outcome, Err(Error::Collective(_)))
}

#[test]
fn a_call_that_meets_an_abort_leaves_its_output_untouched_or_unreadable() {
    explore(|runtime, sim| {
        let (a, comm) = (runtime.stream()?, join(runtime)?);
        let mut y = written(&a, 1).unwrap();
        // Keeps the call from succeeding before the abort.
        let gate = a.hold()?;
        // An abort holds real mutexes that the call needs, so it runs as one step.
        let abort = || {
            drop(Switch);
            CHECKING.set(false);
            comm.abort();
            CHECKING.set(true);
        };
        let (called, ()) = both(|| comm.all_reduce(&a, &mut y, Sum).map(drop), abort);
        assert!(called.is_ok() || is_failure(&called), "{called:?}");
        assert!(is_failure(&comm.shutdown()));
        drop((gate, comm));

        let read = runtime.stream()?.read(&y.slice(..1)?);
        match sim.calls().of(CallKind::Submit) {
            0 => assert!(called.is_err() && read.is_ok(), "{called:?}, and then {read:?}"),
            _ => assert!(is_failure(&read), "{read:?}"),
        }
        Ok(())
    });
}

#[test]
fn another_threads_fence_hides_neither_a_call_nor_its_failure() {
    explore(|runtime, sim| {
        let (a, b, comm) = (runtime.stream()?, runtime.stream()?, join(runtime)?.inline());
        let (mut y, mut copy) = (written(&a, 1).unwrap(), written(&b, 1).unwrap());
        sim.stall_peer();
        let (called, waited) = both(
            || comm.all_reduce(&a, &mut y, Sum).map(drop),
            || (0..2).try_for_each(|_| b.wait_for(&a)),
        );
        called.and(waited)?;
        b.copy(&y, &mut copy)?;
        comm.abort();
        assert!(is_failure(&comm.shutdown()) && is_failure(&b.read(&copy.slice(..1)?)));
        Ok(())
    });
}

/// `call` all-reduces the buffer, and no graph may swallow that.
fn against_a_capture(call: fn(&Communicator, &Stream, &mut Buffer<u8>) -> Result<()>) {
    explore(move |runtime, sim| {
        let (a, b, comm) = (runtime.stream()?, runtime.stream()?, join(runtime)?);
        let (pool, mut y) = (runtime.graph_pool(), written(&a, 1).unwrap());
        let (called, captured) = both(
            || unless_captured(call(&comm, &a, &mut y)),
            || unless_captured(a.capture(&pool, || a.alloc::<u8>(1).map(drop))),
        );
        // A refusal can also come from the wait, after the call has been queued.
        assert!(called.is_none() || sim.calls().of(CallKind::Submit) == 1);
        // If the graph had the call, these would race.
        a.fill(&mut y, 2)?;
        captured.iter().try_for_each(|(graph, ())| graph.launch(&b))?;
        drop(captured);
        runtime.synchronize()?;
        comm.shutdown()
    });
}

#[test]
fn a_call_stays_out_of_a_capture_that_begins() {
    against_a_capture(|comm, a, y| comm.all_reduce(a, y, Sum)?.wait(a).map(drop));
}

#[test]
fn an_inline_call_with_no_buffers_stays_out_of_a_capture_that_begins() {
    against_a_capture(|comm, a, y| {
        let at = y.address();
        // SAFETY: `y` was allocated on `a`, where the call runs.
        unsafe { comm.inline().all_reduce_raw(a, at, at, y.len(), DType::U8, Sum) }.map(drop)
    });
}
