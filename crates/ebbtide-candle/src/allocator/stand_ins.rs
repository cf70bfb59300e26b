//! Streams of our own, which stand for those that we cannot keep.
//!
//! The runtime records events on a stream long after it allocated there, and from any thread. That
//! is safe on a stream that we keep alive. Any other might be destroyed first, or be the
//! per-thread handle, which means another stream on each thread. So the runtime sees a *stand-in*,
//! which the caller's stream waits for after an allocation, and which waits for it before a free.
//!
//! A stand-in serves one stream at a time. Were it shared, one stream would wait for another's
//! work, which may be a receive whose sender is waiting for the first.

use std::sync::{Arc, Mutex};

use candle_core::cuda::WrapErr;
use ebbtide::cudarc::driver::result::stream::StreamKind;
use ebbtide::cudarc::driver::sys::{self, CUevent_wait_flags, CUstream};
use ebbtide::cudarc::driver::{CudaEvent, result};
use ebbtide::{Runtime, Stream};
use rustc_hash::FxHashMap;

use super::lock;
use super::thread::Relaxed;
use crate::error::Result;

/// Nothing tells us when a stream ends. From this many on, a new stream takes over an idle
/// stand-in if there is one, so that a thread for each request leaks nothing.
const PLENTY: usize = 16;

/// One GPU's stand-ins. Its context must be current for every call.
#[derive(Default)]
pub(super) struct StandIns(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By the id of the stream that each serves, with the number of its last use.
    serving: FxHashMap<u64, (Arc<StandIn>, u64)>,
    uses: u64,
}

/// It goes to no other stream while a caller holds it.
pub(super) struct StandIn {
    pub stream: Stream,
    /// Marks the last allocation or free. Locked from a record until the wait for it is queued.
    event: Mutex<CudaEvent>,
}

impl StandIns {
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn get(&self, runtime: &Runtime, stream: CUstream) -> Result<Arc<StandIn>> {
        let mut id = 0;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { sys::cuStreamGetId(stream, &mut id) }.result().w()?;
        let table = &mut *lock(&self.0);
        table.uses += 1;
        if let Some((found, last_use)) = table.serving.get_mut(&id) {
            *last_use = table.uses;
            return Ok(found.clone());
        }
        let _relaxed = Relaxed::new()?;
        let stand_in = table.take_idle().map_or_else(|| StandIn::new(runtime), Ok)?;
        table.serving.insert(id, (stand_in.clone(), table.uses));
        Ok(stand_in)
    }
}

impl Table {
    /// The longest unused of those that the device has caught up with, which tie the next stream
    /// to nothing.
    fn take_idle(&mut self) -> Option<Arc<StandIn>> {
        if self.serving.len() < PLENTY {
            return None;
        }
        let idle = self.serving.iter().filter(|(_, (stand_in, _))| {
            Arc::strong_count(stand_in) == 1 && lock(&stand_in.event).is_complete()
        });
        let (&id, _) = idle.min_by_key(|(_, (_, last_use))| last_use)?;
        self.serving.remove(&id).map(|(stand_in, _)| stand_in)
    }
}

impl StandIn {
    fn new(runtime: &Runtime) -> Result<Arc<Self>> {
        let event = Mutex::new(runtime.cuda_context()?.new_event(None).w()?);
        // Not through cudarc's context, whose first new stream synchronises the device.
        let handle = result::stream::create(StreamKind::NonBlocking).w()?;
        // SAFETY: the stream is never destroyed.
        let stream = unsafe { runtime.attach_raw(handle) }?;
        stream.set_name("candle stand-in");
        Ok(Arc::new(Self { stream, event }))
    }

    /// Makes `served` wait for what is queued on this stand-in.
    ///
    /// # Safety
    ///
    /// `served` is live.
    pub unsafe fn precede(&self, served: CUstream) -> Result<()> {
        // SAFETY: the caller's promise, and our own stream is never destroyed.
        unsafe { self.order(self.stream.cuda_stream()?.cu_stream(), served) }
    }

    /// Makes this stand-in wait for what is queued on `served`.
    ///
    /// # Safety
    ///
    /// `served` is live.
    pub unsafe fn follow(&self, served: CUstream) -> Result<()> {
        // SAFETY: the caller's promise, and our own stream is never destroyed.
        unsafe { self.order(served, self.stream.cuda_stream()?.cu_stream()) }
    }

    /// # Safety
    ///
    /// Both streams are live.
    unsafe fn order(&self, earlier: CUstream, later: CUstream) -> Result<()> {
        let event = lock(&self.event);
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the caller's promise, and the event is ours.
        unsafe {
            result::event::record(event.cu_event(), earlier).w()?;
            Ok(result::stream::wait_event(later, event.cu_event(), flags).w()?)
        }
    }
}
