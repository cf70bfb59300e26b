//! Work that the runtime is not told of, in each of the ways that it allows.

use ebbtide::Reduce::Sum;
use ebbtide::{Communicator, DType, Result, Stream};

use super::collectives::communicator;
use super::{stream, words};
use crate::random::actor::{Actor, any};

/// Writes by address, after a fence, so that no earlier stamp covers the write.
///
/// # Safety
///
/// `on` may write these `len` words until the work has finished.
unsafe fn write(comm: &Communicator, on: &Stream, address: u64, len: usize) -> Result<()> {
    on.fence()?;
    // SAFETY: the caller's promise.
    unsafe { comm.inline().all_reduce_raw(on, address, address, len, DType::U32, Sum) }.map(drop)
}

/// On a new buffer's own stream, or on a recorded one, which may end before the buffer does.
pub fn use_bare_address(a: &mut Actor) -> Result<()> {
    let (comm, home) = (communicator(a)?.handle, stream(a));
    let user = if a.rng.u8(..4) == 0 { a.runtime.stream()? } else { stream(a) };
    let buffer = home.alloc::<u32>(words(a))?;
    if user.id() != home.id() {
        user.wait_for(&home)?;
        buffer.record_stream(&user)?;
    }
    // SAFETY: nothing else uses the buffer, and its drop is ordered after `user`'s work.
    let written = unsafe { write(&comm, &user, buffer.address(), buffer.len()) };
    drop(user);
    written
}

/// On the stream that allocated any of the program's buffers, such as a capture's output.
pub fn use_by_address_and_drop(a: &mut Actor) -> Result<()> {
    let comm = communicator(a)?.handle;
    // Another thread could put its pool to sleep, or launch a graph over it.
    let is_ours = |&at: &usize| !a.forked && !a.blocks[at].captured && !a.blocks[at].guarded;
    let ours: Vec<_> = (0..a.blocks.len()).filter(is_ours).collect();
    let mut buffer = a.blocks.swap_remove(or_skip!(a.rng.choice(ours))).buffer;
    let home = buffer.stream().clone();
    drop(buffer.write_on(&home)?);
    // SAFETY: its own stream follows every other use of it, and no more can come.
    unsafe { write(&comm, &home, buffer.address(), buffer.len()) }
}

pub fn forget_guard(a: &mut Actor) -> Result<()> {
    if !a.world.forgets_guards {
        return Ok(());
    }
    let (comm, on) = (communicator(a)?.handle, stream(a));
    let block = or_skip!(any(&mut a.rng, &mut a.blocks).filter(|b| !b.captured && !b.rewritten));
    let len = block.buffer.len();
    let guard = block.buffer.write_on(&on)?;
    (block.guarded, block.spoilt) = (true, false);
    // SAFETY: the guard allows the write.
    let written = unsafe { write(&comm, &on, guard.address(), len) };
    std::mem::forget(guard);
    written
}

/// As a PyTorch program does: it uses the buffer on any stream, and then either records that
/// stream or makes the buffer's own wait for it.
pub fn allocate_untracked(a: &mut Actor) -> Result<()> {
    if !a.world.uses_untracked {
        return Ok(());
    }
    if a.untracked.len() < 2 {
        let original = stream(a);
        a.untracked.push((original.for_untracked_use(), original));
    }
    let (untracked, original) = a.untracked[a.rng.usize(..a.untracked.len())].clone();
    let (comm, user) = (communicator(a)?.handle, stream(a));
    let buffer = untracked.alloc::<u32>(words(a))?;
    user.wait_for(&original)?;
    // An injected failure could lose the wait.
    let is_recorded = a.world.uses_failures || a.rng.bool();
    if is_recorded {
        buffer.record_stream(&user)?;
    }
    // SAFETY: nothing else uses the buffer, and its drop is ordered after `user`'s work.
    let written = unsafe { write(&comm, &user, buffer.address(), buffer.len()) };
    if !is_recorded {
        original.wait_for(&user).unwrap();
    }
    written
}
