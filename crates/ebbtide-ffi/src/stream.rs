//! Streams, made here or lent by the application.

use std::ffi::c_void;
use std::sync::Arc;

use ebbtide::{Result, Runtime, Stream};

use crate::runtime::{RuntimeHandle, Shared, shared};
use crate::status::{Out, Status, destroy, guarded, present, returning};

/// `ebbtide_stream`
pub struct StreamHandle {
    pub stream: Stream,
    pub owner: Arc<Shared>,
}

pub fn handle(stream: Option<&StreamHandle>) -> Result<&StreamHandle> {
    present(stream, "the stream")
}

fn wrap(
    runtime: Option<&RuntimeHandle>,
    make: impl FnOnce(&Runtime) -> Result<Stream>,
) -> Result<Box<StreamHandle>> {
    let owner = Arc::clone(shared(runtime)?);
    Ok(Box::new(StreamHandle { stream: make(&owner.runtime)?, owner }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_create(
    runtime: Option<&RuntimeHandle>,
    stream: Out<Box<StreamHandle>>,
) -> Status {
    returning(stream, || wrap(runtime, Runtime::stream))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbtide_stream_attach(
    runtime: Option<&RuntimeHandle>,
    cuda_stream: *mut c_void,
    stream: Out<Box<StreamHandle>>,
) -> Status {
    // SAFETY: the header asks for a stream that outlives the wrapper and its blocks.
    let attach = |runtime: &Runtime| unsafe { runtime.attach_raw(cuda_stream.cast()) };
    returning(stream, || wrap(runtime, attach))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_for_untracked_use(
    stream: Option<&StreamHandle>,
    untracked: Out<Box<StreamHandle>>,
) -> Status {
    returning(untracked, || {
        let StreamHandle { stream, owner } = handle(stream)?;
        Ok(Box::new(StreamHandle { stream: stream.for_untracked_use(), owner: Arc::clone(owner) }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_destroy(stream: Option<Box<StreamHandle>>) {
    destroy(stream);
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_handle(
    stream: Option<&StreamHandle>,
    cuda_stream: Out<*mut c_void>,
) -> Status {
    returning(cuda_stream, || Ok(handle(stream)?.stream.cuda_stream()?.cu_stream().cast()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_id(stream: Option<&StreamHandle>, id: Out<u64>) -> Status {
    returning(id, || Ok(handle(stream)?.stream.id()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_wait_for(
    stream: Option<&StreamHandle>,
    earlier: Option<&StreamHandle>,
) -> Status {
    guarded(|| handle(stream)?.stream.wait_for(&handle(earlier)?.stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_stream_synchronize(stream: Option<&StreamHandle>) -> Status {
    guarded(|| handle(stream)?.stream.synchronize())
}
