//! Calls on either of two communicators, which are joined again when they have failed.

use std::sync::atomic::Ordering::SeqCst;

use ebbtide::Reduce::Sum;
use ebbtide::{CommId, Communicator, Error, Result, Stream};

use super::{stream, words};
use crate::random::actor::{Actor, Comm, any, take};

pub fn communicator(a: &mut Actor) -> Result<Comm> {
    // Each has a thread, so the second is rare.
    let slot = &mut a.comms[usize::from(a.rng.u8(..6) == 0)];
    // A program often learns of a failure from its next call.
    if let Some(comm) =
        slot.as_ref().filter(|comm| a.rng.u8(..3) == 0 || comm.handle.check().is_ok())
    {
        return Ok(comm.clone());
    }
    // The failed one goes before the join, or after it.
    slot.take_if(|_| a.rng.bool());
    a.world.joins.fetch_add(1, SeqCst);
    let handle = Communicator::join(&a.runtime, CommId::new(&a.runtime)?, a.rng.usize(..2), 2)?;
    // Under the lock, so that an abort that this link has escaped is counted.
    let joined_after = *a.world.peer_aborts.lock().unwrap();
    Ok(slot.insert(Comm { handle, joined_after }).clone())
}

pub fn collective(a: &mut Actor) -> Result<()> {
    let (comm, on) = (communicator(a)?, stream(a));
    call(a, &comm.handle, &on, comm.is_doomed(a.world))
}

/// Makes any call. If it is `doomed`, whatever it writes is spoilt.
pub fn call(a: &mut Actor, comm: &Communicator, on: &Stream, doomed: bool) -> Result<()> {
    let comm = if a.rng.u8(..4) == 0 { comm.inline() } else { comm.clone() };
    // Only a deadline ends a wait behind the program's own gate.
    let is_patient = a.rng.u8(..4) == 0 && !a.world.uses_gates;
    let comm = if is_patient { comm.with_deadline(None) } else { comm };
    let block = or_skip!(any(&mut a.rng, &mut a.blocks));
    let (x, spoilt) = (&mut block.buffer, &mut block.spoilt);
    let (len, half, peer) = (x.len(), x.len() / 2, 1 - comm.rank());
    let new = |len| on.alloc::<u32>(len);
    let call = match a.rng.u8(..12) {
        0 => {
            let reducing = comm.all_reduce(on, x, Sum)?;
            *spoilt |= doomed;
            return reducing.wait(on).map(drop);
        }
        1 => {
            let queued = comm.broadcast(on, x.slice_mut(half..)?, 0).map(drop);
            return if comm.rank() == 0 { queued } else { replace(spoilt, queued, doomed) };
        }
        2 => return comm.send(on, x, peer).map(drop),
        3 => {
            let mut other = new(len)?;
            comm.group(on, |group| {
                group.receive(&mut other, peer)?;
                group.all_reduce(x, Sum)
            })?;
            *spoilt |= doomed;
            return Ok(());
        }
        4 => return replace(spoilt, comm.receive(on, x, peer).map(drop), doomed),
        5 => {
            return replace(spoilt, comm.all_reduce_into(on, &new(len)?, x, Sum).map(drop), doomed);
        }
        6 => comm.all_reduce_into(on, x, new(len)?, Sum)?,
        7 => comm.all_gather(on, &x.slice(..=half)?, new(2 * half + 2)?)?,
        8 if half > 0 => comm.reduce_scatter(on, &x.slice(..2 * half)?, new(half)?, Sum)?,
        9 => comm.receive(on, new(len)?, peer)?,
        10 => {
            let kept = a.rng.usize(..=len);
            let (mut sends, mut receives) = ([kept; 2], [kept; 2]);
            (sends[peer], receives[peer]) = (len - kept, a.rng.usize(1..=len));
            comm.all_to_all(on, x, &sends, new(kept + receives[peer])?, &receives)?
        }
        _ => comm.all_reduce(on, new(len)?, Sum)?,
    };
    a.in_flight.push((call, doomed));
    Ok(())
}

/// Notes a call that writes over a buffer. One that a failure refuses has replaced nothing good.
fn replace(spoilt: &mut bool, queued: Result<()>, doomed: bool) -> Result<()> {
    match queued {
        Ok(()) => *spoilt = doomed,
        // The work may or may not have been queued.
        Err(Error::Driver { .. }) => *spoilt = false,
        Err(_) => {}
    }
    queued
}

pub fn end_collective(a: &mut Actor) -> Result<()> {
    let ((call, doomed), on) = (or_skip!(take(&mut a.rng, &mut a.in_flight)), stream(a));
    let (buffer, has_succeeded) = match a.rng.u8(..6) {
        0 => (Some(call.synchronize()?), true),
        1 | 2 => (None, call.is_finished()?),
        _ => (Some(call.wait(&on)?), false),
    };
    assert!(!(doomed && has_succeeded), "a failed call passed for a success");
    a.keep(or_skip!(buffer), None).spoilt = doomed;
    Ok(())
}

pub fn leave(a: &mut Actor) -> Result<()> {
    a.comms[a.rng.usize(..2)] = None;
    Ok(())
}

/// A gate stands for a sender who waits for this rank's other work, which must therefore finish.
pub fn work_beside_late_receive(a: &mut Actor) -> Result<()> {
    if !a.is_undisturbed() {
        return Ok(());
    }
    let (comm, asker, len) = (communicator(a)?.handle, stream(a), words(a));
    let (reducer, bystander) = (a.runtime.stream()?, a.runtime.stream()?);
    let (mut question, answer) = (asker.alloc::<u32>(64)?, asker.alloc::<u32>(64)?);
    let sum = reducer.alloc::<u32>(len)?;
    a.runtime.synchronize()?;

    let _gate = comm.stream().hold()?;
    let receiving = comm.receive(&asker, answer, 1 - comm.rank())?;
    if a.rng.bool() {
        asker.fill(&mut question, 1)?;
        receiving.wait(&asker)?;
        bystander.read(&question).expect("it was written before the wait for the receive");
    } else {
        // The simulator lets this overtake the receive, so only the count shows a wait behind it.
        comm.inline().all_reduce(&reducer, sum, Sum)?;
        let waits = a.runtime.stats().inserted_waits;
        // An eviction would free blocks that it is right to wait for.
        let _spared = std::mem::take(&mut *a.cache.lock().unwrap());
        let _next = bystander.alloc::<u32>(len)?;
        assert_eq!(a.runtime.stats().inserted_waits, waits, "a wait went behind a receive");
    }
    Ok(())
}
