//! Allocating and freeing by address.

use std::ffi::c_void;
use std::ptr;

use ebbtide::Error;

use crate::runtime::{RuntimeHandle, lock, shared};
use crate::status::{Out, Status, guarded, returning};
use crate::stream::{StreamHandle, handle};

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
        let buffer = stream.alloc::<u8>(bytes)?;
        let address = buffer.address();
        lock(&owner.blocks).insert(address, buffer);
        Ok(address as *mut c_void)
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
        lock(&owner.blocks)
            .get(&(block as u64))
            .ok_or_else(|| not_live(block))?
            .record_stream(stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_free(runtime: Option<&RuntimeHandle>, block: *mut c_void) -> Status {
    guarded(|| {
        // The table is unlocked again before the buffer is dropped.
        let buffer = lock(&shared(runtime)?.blocks).remove(&(block as u64));
        if buffer.is_some() || block.is_null() { Ok(()) } else { Err(not_live(block)) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_block_size(
    runtime: Option<&RuntimeHandle>,
    block: *mut c_void,
    bytes: Out<usize>,
) -> Status {
    returning(bytes, || {
        Ok(lock(&shared(runtime)?.blocks)
            .get(&(block as u64))
            .ok_or_else(|| not_live(block))?
            .len())
    })
}

fn not_live(block: *mut c_void) -> Error {
    Error::InvalidArgument(format!("{block:p} is not a live block of this runtime"))
}
