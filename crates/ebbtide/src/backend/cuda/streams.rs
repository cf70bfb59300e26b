//! Streams, ours and the application's, and the events between them.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaStream, result};

use super::context::{Context, check, driver, during};
use super::{graphs, lock, timeout};
use crate::backend::{RawEvent, RawStream};
use crate::{Error, Result};

/// The legacy stream has two names: null and this one.
const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

impl RawStream {
    pub(super) fn cuda(self) -> sys::CUstream {
        self.0 as _
    }
}

impl RawEvent {
    pub(super) fn cuda(self) -> sys::CUevent {
        self.0 as _
    }
}

pub(super) struct Streams {
    context: Context,
    /// Each stream, once for every time it was adopted.
    held: Mutex<HashMap<RawStream, Vec<Arc<CudaStream>>>>,
    own: Mutex<Option<Arc<CudaStream>>>,
}

impl Streams {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), held: Mutex::default(), own: Mutex::default() }
    }

    /// A stream for the backend's own copies. cudarc synchronises the device each time a context
    /// goes from no streams to one; keeping this one means that it happens at most once.
    pub fn own(&self) -> Result<RawStream> {
        let existing = lock(&self.own).as_deref().map(name_of);
        if let Some(stream) = existing {
            return Ok(stream);
        }
        let _entered = self.context.enter_relaxed()?;
        let made = self.context.cudarc().new_stream();
        let made = made.map_err(during("cuStreamCreate"))?;
        Ok(name_of(lock(&self.own).get_or_insert(made)))
    }

    /// Goes through cudarc, so that it knows to track the application's slices across streams.
    pub fn create(&self, urgent: bool) -> Result<RawStream> {
        self.own()?;
        let _entered = self.context.enter_relaxed()?;
        let (_, greatest) =
            result::stream::get_priority_range().map_err(during("cuCtxGetStreamPriorityRange"))?;
        let priority = if urgent { greatest } else { 0 };
        let made = self.context.cudarc().new_stream_with_priority(priority);
        Ok(self.keep(made.map_err(during("cuStreamCreateWithPriority"))?))
    }

    pub fn adopt(&self, stream: Arc<CudaStream>) -> Result<RawStream> {
        self.check_trackable(&stream)?;
        Ok(self.keep(stream))
    }

    #[inline]
    pub fn check_trackable(&self, stream: &CudaStream) -> Result<()> {
        if stream.cu_stream() as u64 == PER_THREAD {
            return Err(Error::InvalidArgument(
                "cannot attach the per-thread default stream: its handle names a different stream \
                 on each thread. Make a stream with `new_stream` (in candle, open the device with \
                 `Device::new_cuda_with_stream`)"
                    .to_owned(),
            ));
        }
        self.check_owner(stream.context().cu_ctx())
    }

    /// # Safety
    ///
    /// The stream must outlive the backend's hold on it.
    pub unsafe fn adopt_raw(&self, stream: sys::CUstream) -> Result<RawStream> {
        let _entered = self.context.enter_relaxed()?;
        // Asking a stream about itself can break a capture; recording an event checks it later.
        if graphs::capture_of(RawStream(stream as u64))?.is_none() {
            let mut owner = ptr::null_mut();
            // SAFETY: the caller vouches for the stream.
            unsafe { driver!(cuStreamGetCtx(stream, &mut owner)) }?;
            self.check_owner(owner)?;
        }
        // SAFETY: the caller vouches for the stream.
        self.adopt(unsafe { self.context.cudarc().wrap_borrowed_stream(stream) })
    }

    fn check_owner(&self, owner: sys::CUcontext) -> Result<()> {
        let context = self.context.cudarc();
        if owner == context.cu_ctx() {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!(
            "the stream belongs to another CUDA context than this runtime's, which is on GPU {}; \
             open the runtime with `cuda_context`",
            context.ordinal()
        )))
    }

    fn keep(&self, stream: Arc<CudaStream>) -> RawStream {
        let name = name_of(&stream);
        lock(&self.held).entry(name).or_default().push(stream);
        name
    }

    pub fn get(&self, stream: RawStream) -> Option<Arc<CudaStream>> {
        lock(&self.held).get(&stream)?.first().cloned()
    }

    pub fn release(&self, stream: RawStream) {
        let mut held = lock(&self.held);
        let last = held.get_mut(&stream).and_then(Vec::pop);
        if held.get(&stream).is_some_and(Vec::is_empty) {
            held.remove(&stream);
        }
        drop(held);
        let _entered = self.context.enter_relaxed();
        drop(last);
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        let _entered = self.context.enter_relaxed();
        lock(&self.held).clear();
        lock(&self.own).take();
    }
}

fn name_of(stream: &CudaStream) -> RawStream {
    match stream.cu_stream() as u64 {
        LEGACY => RawStream(0),
        handle => RawStream(handle),
    }
}

/// The context must be current, here and below.
pub(super) fn create_event() -> Result<RawEvent> {
    let mut event = ptr::null_mut();
    let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: the pointer is valid for the call.
    unsafe { driver!(cuEventCreate(&mut event, flags)) }?;
    Ok(RawEvent(event as u64))
}

pub(super) fn destroy_event(event: RawEvent) {
    // SAFETY: the event is alive, and is not used again.
    unsafe { sys::cuEventDestroy_v2(event.cuda()) };
}

#[inline]
pub(super) fn record(event: RawEvent, stream: RawStream) -> Result<()> {
    // SAFETY: both handles are alive.
    unsafe { driver!(cuEventRecord(event.cuda(), stream.cuda())) }
}

#[inline]
pub(super) fn finished(event: RawEvent, timeout: Duration) -> Result<bool> {
    // SAFETY: the event is alive.
    let ask = || match unsafe { sys::cuEventQuery(event.cuda()) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(None),
        code => check("cuEventQuery", code).map(Some),
    };
    Ok(timeout::poll(timeout, ask)?.is_some())
}
