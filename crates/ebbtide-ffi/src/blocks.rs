//! Allocating and freeing by address.

use std::ffi::c_void;
use std::ptr;

use ebbtide::{Buffer, Error, Result};

use crate::runtime::{RuntimeHandle, Shared, lock, shared};
use crate::status::{Out, Status, guarded, returning};
use crate::stream::{StreamHandle, handle};

impl Shared {
    /// Serves a request with `alloc`, and enters the block in the table.
    #[inline]
    pub fn serve(&self, alloc: impl Fn() -> Result<Buffer<u8>>) -> Result<*mut c_void> {
        self.peers.collect();
        let buffer = match alloc() {
            Err(Error::OutOfMemory(_)) if self.peers.wait().unwrap_or(false) => alloc(),
            outcome => outcome,
        }?;
        let address = buffer.address();
        lock(&self.blocks).insert(buffer);
        Ok(address as *mut c_void)
    }

    /// Returns whether the block was live.
    #[inline]
    pub fn free(&self, address: u64) -> bool {
        // The table is unlocked again before the buffer is dropped.
        let buffer = lock(&self.blocks).remove(address);
        buffer.map(|buffer| self.peers.free(buffer)).is_some()
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_alloc(
    stream: Option<&StreamHandle>,
    bytes: usize,
    block: Out<*mut c_void>,
) -> Status {
    returning(block, || {
        let StreamHandle { stream, owner } = handle(stream)?;
        if bytes == 0 {
            return Ok(ptr::null_mut());
        }
        owner.serve(|| match stream.alloc(bytes) {
            Err(error @ Error::OutOfMemory(_)) => owner.pools.lend(stream, bytes).ok_or(error),
            outcome => outcome,
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_record_stream(
    stream: Option<&StreamHandle>,
    block: *mut c_void,
) -> Status {
    guarded(|| {
        let StreamHandle { stream, owner } = handle(stream)?;
        if block.is_null() {
            return Ok(());
        }
        lock(&owner.blocks).get(block as u64).ok_or_else(|| not_live(block))?.record_stream(stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_record_peer_stream(
    runtime: Option<&RuntimeHandle>,
    stream: Option<&StreamHandle>,
    block: *mut c_void,
) -> Status {
    guarded(|| {
        let (owner, stream) = (shared(runtime)?, &handle(stream)?.stream);
        if !block.is_null() {
            let blocks = lock(&owner.blocks);
            blocks.get(block as u64).ok_or_else(|| not_live(block))?;
            owner.peers.note_use(block as u64, stream);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_free(runtime: Option<&RuntimeHandle>, block: *mut c_void) -> Status {
    guarded(|| {
        let was_live = shared(runtime)?.free(block as u64);
        if was_live || block.is_null() { Ok(()) } else { Err(not_live(block)) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_block_size(
    runtime: Option<&RuntimeHandle>,
    block: *mut c_void,
    bytes: Out<usize>,
) -> Status {
    returning(bytes, || {
        Ok(lock(&shared(runtime)?.blocks).get(block as u64).ok_or_else(|| not_live(block))?.len())
    })
}

fn not_live(block: *mut c_void) -> Error {
    Error::InvalidArgument(format!("{block:p} is not a live block of this runtime"))
}
