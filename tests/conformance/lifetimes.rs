//! Buffers that collectives use: never reused early, never kept longer than needed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::{Context, Waker};

use ebbtide::{Buffer, Communicator, Error, Reduce::Sum, Result, Stream};

use crate::harness::{Bench, assert_at_most, empty};

suite!(Plan::ranks(2), [sim, host, cuda]:
    a_loop_with_all_reduces_peaks_as_one_without,
    handles_dropped_unwaited_neither_leak_nor_corrupt,
    a_block_is_not_reused_under_a_collective_that_another_stream_waited_for,
    gathering_a_layer_ahead_needs_three_blocks_whichever_stream_is_slow,
    a_block_behind_a_receive_is_not_waited_for,
);

type Layer<'a> = &'a dyn Fn(Buffer<u32>, u32) -> Result<()>;

/// Queues 40 layers behind a gate, so the host cannot have waited. Returns the peak reserved.
fn peak_of_layers(a: &Stream, words: usize, consume: Layer) -> Result<u64> {
    let gate = a.hold()?;
    for layer in 1..=40 {
        let mut y = a.alloc(words)?;
        a.fill(&mut y, layer)?;
        consume(y, layer)?;
    }
    assert!(!a.fence()?.is_finished()?);
    drop(gate);
    let peak = a.runtime().stats().peak_reserved_bytes;
    empty(a.runtime())?;
    Ok(peak)
}

fn a_loop_with_all_reduces_peaks_as_one_without(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let comm = t.join_warm(&a, words)?;
    let without = peak_of_layers(&a, words, &|y, layer| t.expect(&a, &y, layer))?;
    assert_at_most("one buffer", without, t.mib(64) + t.slack());

    let whole = peak_of_layers(&a, words, &|y, layer| {
        t.expect(&a, &comm.all_reduce(&a, y, Sum)?.wait(&a)?, 2 * layer)
    })?;
    let through_views = peak_of_layers(&a, words, &|mut y, layer| {
        let view = comm.all_reduce(&a, y.slice_mut(..)?, Sum)?.wait(&a)?;
        t.expect(&a, &view.cast::<u8>()?.slice(64..)?.cast::<u32>()?, 2 * layer)
    })?;
    assert_eq!([whole, through_views], [without; 2]);
    assert_eq!(runtime.stats().inserted_waits, 0);
    Ok(())
}

/// Loses the handle in one of the ways that programs do.
fn abandon(comm: &Communicator, a: &Stream, y: Buffer<u32>, way: u32) -> Result<()> {
    let reducing = comm.all_reduce(a, y, Sum)?;
    match way % 4 {
        0 => drop(reducing),
        1 => {
            let early_return = || {
                a.alloc::<u32>(usize::MAX)?;
                reducing.wait(a)
            };
            assert!(matches!(early_return(), Err(Error::InvalidArgument(_))));
        }
        2 => {
            let unwind = move || {
                let _held = reducing;
                resume_unwind(Box::new(()))
            };
            assert!(catch_unwind::<_, ()>(AssertUnwindSafe(unwind)).is_err());
        }
        _ => {
            let future = std::pin::pin!(reducing.into_future());
            let _ = future.poll(&mut Context::from_waker(Waker::noop()));
        }
    }
    Ok(())
}

fn handles_dropped_unwaited_neither_leak_nor_corrupt(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(16));
    let comm = t.join_warm(&a, words)?;
    let mut gate = Some(comm.stream().hold()?);
    for round in 1..=t.pick(10_000, 100) {
        let mut y = a.alloc(words)?;
        a.fill(&mut y, round)?;
        t.expect(&a, &y, round)?;
        abandon(&comm, &a, y, round)?;
        // A GPU's queues are not deep enough to hold them all.
        gate.take_if(|_| round == 40);
    }
    let mut last = a.alloc(words)?;
    a.fill(&mut last, 1)?;
    runtime.synchronize()?;
    t.expect(&a, &last, 1)?;
    drop(last);

    let bound = t.mib(32 + 2 * 16) + t.slack();
    assert_at_most("the budget and two buffers", runtime.stats().peak_reserved_bytes, bound);
    empty(&runtime)
}

fn a_block_is_not_reused_under_a_collective_that_another_stream_waited_for(
    t: &Bench,
) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let (b, comm) = (runtime.stream()?, t.join_warm(&a, words)?);
    // With no budget the block is reused behind a wait; with no bound it is left alone.
    for budget in [Some(0), None] {
        runtime.set_pending_budget(budget);
        let mut y = a.alloc::<u32>(words)?;
        a.fill(&mut y, 7)?;
        let (address, gate) = (y.address(), comm.stream().hold()?);
        drop(comm.all_reduce(&b, y, Sum)?.wait(&b)?);
        assert_eq!(runtime.stats().pending_bytes, t.mib(64));

        let mut next = a.alloc(words)?;
        a.fill(&mut next, 1)?;
        assert_eq!(next.address() == address, budget.is_some());
        match budget {
            Some(_) => assert!(!a.fence()?.is_finished()?),
            None => a.synchronize()?,
        }
        drop(gate);
        runtime.synchronize()?;
        t.expect(&a, &next, 1)?;
        drop(next);
        empty(&runtime)?;
    }
    Ok(())
}

fn gathering_a_layer_ahead_needs_three_blocks_whichever_stream_is_slow(t: &Bench) -> Result<()> {
    let mib = t.pick(400, 128);
    let ((runtime, a), words) = (t.open()?, t.words(mib));
    let comm = t.join_warm(&a, words)?;
    let mut peaks = Vec::new();
    for slow in [comm.stream(), &a] {
        let mut shard = a.alloc::<u32>(words / 2)?;
        let resident = runtime.stats().reserved_bytes;
        let gate = slow.hold()?;
        let mut gather = |layer| {
            a.fill(&mut shard, layer)?;
            comm.all_gather(&a, &shard, a.alloc(words)?)
        };
        let mut ahead = gather(0)?;
        for layer in 0..48 {
            let this = std::mem::replace(&mut ahead, gather(layer + 1)?);
            t.expect(&a, &this.wait(&a)?, layer)?;
        }
        peaks.push(runtime.stats().peak_reserved_bytes - resident);
        drop((gate, ahead, shard));
        empty(&runtime)?;
    }
    assert_at_most("three blocks", peaks[0], 3 * t.mib(mib));
    assert_eq!(peaks[0], peaks[1]);
    Ok(())
}

/// The sender goes on only after the receiver's compute stream has, so a wait would deadlock.
fn a_block_behind_a_receive_is_not_waited_for(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open_with("pending_budget", 0)?, t.words(64));
    let comm = t.join(&runtime)?;
    let mut data = a.alloc::<u32>(words)?;
    if t.rank == 0 {
        comm.send(&a, &data, 1)?.synchronize()?;
        t.barrier();
        return comm.send(&a, &data, 1)?.synchronize();
    }
    comm.receive(&a, &mut data, 0)?.synchronize()?;
    let gate = comm.stream().hold()?;
    drop(comm.receive(&a, data, 0)?);
    let mut next = a.alloc::<u32>(words)?;
    a.fill(&mut next, 1)?;
    assert_eq!(runtime.stats().inserted_waits, 0);
    a.synchronize()?;
    drop(gate);
    t.barrier();
    runtime.synchronize()?;
    t.expect(&a, &next, 1)
}
