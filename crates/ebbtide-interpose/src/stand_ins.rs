//! Streams of our own, which stand for those that we cannot keep.
//!
//! The runtime records events on a stream long after it allocated there, and from any thread. That
//! is safe on a stream that we keep alive. Any other might be destroyed first, or be the
//! per-thread handle, which means another stream on each thread. On the legacy stream, such an
//! event would order all blocking streams after one another, and break their captures.
//!
//! So the runtime sees a *stand-in*. A free records an event on the caller's stream, and the
//! stand-in waits for the latest when the runtime puts a fence on it, which is rare. It has no work
//! of its own, so the caller's stream waits for it only after the runtime has given it a wait.
//!
//! A stand-in serves one stream at a time. Were it shared, one stream would wait for another's
//! work, which may be a receive whose sender is waiting for the first.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ebbtide::cudarc::driver::result::stream::StreamKind;
use ebbtide::cudarc::driver::sys::{self, CUcontext, CUevent_flags, CUevent_wait_flags, CUstream};
use ebbtide::cudarc::driver::{CudaEvent, result};
use ebbtide::{Runtime, Stream};
use rustc_hash::FxHashMap;

use crate::thread::{Entered, Relaxed, context_of, is_capturing};
use crate::{Result, is_built_in, lock};

/// Nothing tells us when a stream ends. From this many on, a new stream takes over an idle
/// stand-in if there is one, so that a thread for each request leaks nothing.
const PLENTY: usize = 16;

const WAIT: CUevent_wait_flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;

/// One GPU's stand-ins. Its context must be current for every call.
#[derive(Default)]
pub(crate) struct StandIns(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By the id of the stream that each serves, with the number of its last use.
    serving: FxHashMap<u64, (Arc<StandIn>, u64)>,
    uses: u64,
    /// Follows frees on other contexts' streams. It never allocates, so they can share it.
    foreign: Option<Stream>,
}

/// It goes to no other stream while a caller holds it.
pub(crate) struct StandIn {
    pub stream: Stream,
    /// On the served stream, after every free. Locked so that its records keep their order.
    freed: Mutex<CudaEvent>,
    /// On `stream`, after every wait that has been passed on. Locked from a record until the wait
    /// for it is queued.
    waited: Mutex<CudaEvent>,
    /// How many of the runtime's waits on `stream` the served stream follows.
    waits_passed_on: AtomicU64,
}

impl StandIns {
    /// Gives `None` for a stream of another context.
    ///
    /// # Safety
    ///
    /// `stream` is live and not capturing.
    pub unsafe fn get(&self, runtime: &Runtime, stream: CUstream) -> Result<Option<Arc<StandIn>>> {
        let mut id = 0;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { sys::cuStreamGetId(stream, &mut id) }.result()?;
        let table = &mut *lock(&self.0);
        table.uses += 1;
        if let Some((found, last_use)) = table.serving.get_mut(&id) {
            *last_use = table.uses;
            return Ok(Some(found.clone()));
        }
        let _relaxed = Relaxed::new()?;
        let ours = runtime.cuda_context()?.cu_ctx();
        // SAFETY: the caller's promise.
        if !is_built_in(stream) && unsafe { context_of(stream) }? != ours {
            return Ok(None);
        }
        let stand_in = table.take_idle().map_or_else(|| StandIn::new(runtime), Ok)?;
        table.serving.insert(id, (stand_in.clone(), table.uses));
        Ok(Some(stand_in))
    }

    /// A stream of ours that follows what is queued on a stream of another context.
    ///
    /// # Safety
    ///
    /// `stream` is live, and means a stream of `context` when that is current.
    pub unsafe fn follow_foreign(
        &self,
        runtime: &Runtime,
        context: CUcontext,
        stream: CUstream,
    ) -> Result<Stream> {
        let _relaxed = Relaxed::new()?;
        let follower = match &mut lock(&self.0).foreign {
            Some(follower) => follower.clone(),
            empty => empty.insert(new_stream(runtime, "other contexts")?).clone(),
        };
        // An event is recorded only in its own context, which may end at any time after this call.
        let entered = Entered::new(context)?;
        // SAFETY: the caller's promise.
        if !matches!(unsafe { is_capturing(stream) }, Ok(false)) {
            // The driver would refuse a free there, so the program did not mean that stream.
            return Ok(follower);
        }
        let later = follower.cuda_stream()?.cu_stream();
        let event = result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: the caller's promise, and the event is destroyed once, after its wait is queued.
        unsafe {
            let recorded = result::event::record(event, stream);
            drop(entered);
            let waited = recorded.and_then(|()| result::stream::wait_event(later, event, WAIT));
            waited.and(result::event::destroy(event))?;
        }
        Ok(follower)
    }
}

impl Table {
    /// The longest unused of those that the device has caught up with, which tie the next stream
    /// to nothing.
    fn take_idle(&mut self) -> Option<Arc<StandIn>> {
        if self.serving.len() < PLENTY {
            return None;
        }
        let idle = self
            .serving
            .iter()
            .filter(|(_, (stand_in, _))| Arc::strong_count(stand_in) == 1 && stand_in.is_idle());
        let (&id, _) = idle.min_by_key(|(_, (_, last_use))| last_use)?;
        self.serving.remove(&id).map(|(stand_in, _)| stand_in)
    }
}

impl StandIn {
    fn new(runtime: &Runtime) -> Result<Arc<Self>> {
        let context = runtime.cuda_context()?;
        let (freed, waited) = (context.new_event(None)?, context.new_event(None)?.into());
        let stream = new_stream(runtime, "stand-in")?;
        // SAFETY: the stream is new, and a stand-in stays in its table as long as the process lasts.
        unsafe { stream.put_fences_behind(freed.cu_event()) };
        Ok(Arc::new(Self { stream, freed: freed.into(), waited, waits_passed_on: 0.into() }))
    }

    fn is_idle(&self) -> bool {
        // SAFETY: our own stream is never destroyed.
        let has_drained = |ours| unsafe { sys::cuStreamQuery(ours) }.result().is_ok();
        lock(&self.freed).is_complete() && self.handle().is_ok_and(has_drained)
    }

    /// Makes `served` follow the waits that the runtime has queued on this stand-in.
    ///
    /// # Safety
    ///
    /// `served` is live.
    pub unsafe fn precede(&self, served: CUstream) -> Result<()> {
        let waits = self.stream.waits();
        if self.waits_passed_on.load(Ordering::Acquire) < waits {
            let waited = lock(&self.waited);
            // SAFETY: the caller's promise, and our own stream is never destroyed.
            unsafe {
                result::event::record(waited.cu_event(), self.handle()?)?;
                result::stream::wait_event(served, waited.cu_event(), WAIT)?;
            }
            self.waits_passed_on.fetch_max(waits, Ordering::Release);
        }
        Ok(())
    }

    /// Makes this stand-in's later fences follow what is queued on `served`.
    ///
    /// # Safety
    ///
    /// `served` is live.
    pub unsafe fn follow(&self, served: CUstream) -> Result<()> {
        let freed = lock(&self.freed);
        // SAFETY: the caller's promise.
        Ok(unsafe { result::event::record(freed.cu_event(), served) }?)
    }

    fn handle(&self) -> Result<CUstream> {
        Ok(self.stream.cuda_stream()?.cu_stream())
    }
}

fn new_stream(runtime: &Runtime, name: &str) -> Result<Stream> {
    // Not through cudarc's context, whose first new stream synchronises the device.
    let handle = result::stream::create(StreamKind::NonBlocking)?;
    // SAFETY: the stream is never destroyed.
    let stream = unsafe { runtime.attach_raw(handle) }?;
    stream.set_name(name);
    Ok(stream)
}
