//! Aborts and injected failures, and the reads that must then be refused.

use std::sync::atomic::Ordering::SeqCst;

use ebbtide::{Error, Result, Stream};

use super::collectives::{call, communicator};
use super::stream;
use crate::random::actor::{Actor, Block};
use crate::random::world::World;

/// Aborts under a call that a gate has kept from finishing, or with whatever is running.
pub fn abort_here(a: &mut Actor) -> Result<()> {
    if !a.world.uses_aborts {
        return Ok(());
    }
    let comm = communicator(a)?.handle;
    a.world.has_aborted.store(true, SeqCst);
    // Another thread would run into the gate.
    let on = stream(a);
    let gate = (!a.forked && a.rng.u8(..4) > 0).then(|| on.hold()).transpose()?;
    let called = if gate.is_some() { call(a, &comm, &on, true) } else { Ok(()) };
    comm.abort();
    called
}

/// The runtime hears of it only when it next looks, so a call straight after it is accepted.
pub fn abort_by_peer(a: &mut Actor) -> Result<()> {
    if !a.world.uses_aborts {
        return Ok(());
    }
    let (comm, on) = (communicator(a)?.handle, stream(a));
    a.world.has_aborted.store(true, SeqCst);
    let mut aborts = a.world.peer_aborts.lock().unwrap();
    a.world.sim.abort_peer();
    *aborts += 1;
    drop(aborts);
    call(a, &comm, &on, true)
}

/// Panics if the block holds a failed call's output and that can be read.
pub fn refuse_read(world: &World, block: &Block, on: &Stream) -> Result<()> {
    if !block.spoilt || block.rewritten {
        return Ok(());
    }
    let read = on.read(&block.buffer.slice(block.buffer.len() - 1..)?);
    match read.expect_err("a failed call's output was read as data") {
        Error::Collective(_) => _ = world.refused_reads.fetch_add(1, SeqCst),
        other => return Err(other),
    }
    Ok(())
}

pub fn read_failed_result(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    a.blocks.iter().try_for_each(|block| refuse_read(a.world, block, &on))
}

pub fn inject_failure(a: &mut Actor) -> Result<()> {
    if a.world.uses_failures {
        a.world.has_injected.store(true, SeqCst);
        a.world.sim.fail_call(Some(a.rng.u64(1..25)));
    }
    Ok(())
}
