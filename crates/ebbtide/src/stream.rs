//! Streams, and allocation on them.

use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cudarc::driver::CudaStream;
use ebbtide_core::{Lane, PoolId, Request, Stamp, StreamId};

use crate::backend::cuda::CudaBackend;
use crate::backend::host::HostBackend;
use crate::backend::{Backend, Opaque, RawStream};
use crate::graph::Session;
use crate::runtime::{Shared, State, StreamSlot};
use crate::{Buffer, Element, Error, Result, Runtime};

/// A queue of device work that runs in order. Clones are handles to the same stream.
///
/// Work that goes through ebbtide is ordered after earlier conflicting uses of its buffers, on
/// whichever stream those were.
///
/// ```
/// let runtime = ebbtide::Runtime::builder().open()?;
/// let (first, second) = (runtime.stream()?, runtime.stream()?);
/// let mut x = first.alloc::<u32>(4)?;
/// first.fill(&mut x, 7)?;
/// assert_eq!(second.read(&x)?, [7; 4]); // `second` waits for the fill by itself
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    pub(crate) inner: Arc<StreamInner>,
}

/// Aligned so that threads with their own streams share no cache line but the allocator's.
#[repr(align(64))]
pub(crate) struct StreamInner {
    pub runtime: Runtime,
    pub id: StreamId,
    lane: Lane,
    pub raw: RawStream,
    serial: u64,
    /// Whether a capture could be under way, ours or the application's.
    pub may_capture: AtomicBool,
    pub capture: Mutex<Option<Session>>,
    /// Work that the host has waited for in vain on behalf of an allocation here.
    pub given_up_on: Mutex<Option<Stamp>>,
    /// Dropped before `device`: the backend's last drop leaves the thread's context alone.
    pub cuda: Option<Arc<CudaStream>>,
    pub device: Arc<DeviceStream>,
}

/// The backend's stream, which lasts for as long as any thread might put a fence on it.
pub(crate) struct DeviceStream {
    backend: Arc<dyn Backend>,
    pub raw: RawStream,
    /// The application has the raw handle, so it can begin a capture without telling us.
    watched: AtomicBool,
    /// Set if this is a second identity of that stream, whose fences cover the whole device.
    owner: Option<Arc<DeviceStream>>,
}

impl DeviceStream {
    pub fn is_watched(&self) -> bool {
        self.watched.load(Relaxed)
    }

    pub fn fences_device(&self) -> bool {
        self.owner.is_some()
    }
}

impl Drop for DeviceStream {
    fn drop(&mut self) {
        if self.owner.is_none() {
            self.backend.destroy_stream(self.raw);
        }
    }
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        self.runtime.shared.state().heap.timeline.end_stream(self.id);
        self.runtime.shared.close_ended_streams();
    }
}

impl Stream {
    pub(crate) fn create(runtime: &Runtime, urgent: bool) -> Result<Self> {
        // Streams that have drained give up their index, which keeps the clocks short.
        let ended: Vec<_> = runtime.shared.state().heap.timeline.ended().collect();
        runtime.shared.poll(&ended, Duration::ZERO)?;
        Ok(Self::from_raw(runtime, runtime.shared.backend.create_stream(urgent)?))
    }

    /// Takes over one hold on a backend stream. One that is known already keeps its identity.
    pub(crate) fn from_raw(runtime: &Runtime, raw: RawStream) -> Self {
        Self::track(runtime, raw, true, None)
    }

    /// As [`Stream::from_raw`], under an identity that nobody else can find and so prolong.
    pub(crate) fn for_one_call(runtime: &Runtime, raw: RawStream) -> Self {
        Self::track(runtime, raw, false, None)
    }

    fn track(
        runtime: &Runtime,
        raw: RawStream,
        findable: bool,
        owner: Option<Arc<DeviceStream>>,
    ) -> Self {
        let shared = &runtime.shared;
        let cuda = shared.backend_as::<CudaBackend>().and_then(|backend| backend.stream(raw));
        let device = Arc::new(DeviceStream {
            backend: shared.backend.clone(),
            raw,
            watched: false.into(),
            owner,
        });
        let mut state = shared.state();
        if findable && let Some(known) = Self::find(&state.streams, raw) {
            drop(state);
            return known;
        }
        let State { heap, failures, .. } = &mut *state;
        let id = heap.timeline.add_stream();
        failures.spare_new_stream(heap.timeline.now(id));
        if device.fences_device() {
            heap.timeline.fence_whole_device(id);
        }
        let inner = Arc::new(StreamInner {
            runtime: runtime.clone(),
            id,
            lane: state.heap.lane(PoolId::DEFAULT, Some(id)),
            raw,
            serial: state.heap.timeline.serial(id),
            may_capture: false.into(),
            capture: Mutex::new(None),
            given_up_on: Mutex::new(None),
            device: device.clone(),
            cuda,
        });
        let count = state.streams.len().max(id.index() + 1);
        state.streams.resize_with(count, StreamSlot::default);
        let handle = if findable { Arc::downgrade(&inner) } else { Weak::new() };
        let slot = StreamSlot { device: Some(device), handle, buffers: 0 };
        let replaced = std::mem::replace(&mut state.streams[id.index()], slot);
        drop(state);
        drop(replaced);
        Self { inner }
    }

    /// The caller must let go of the lock before it drops the result.
    pub(crate) fn find(slots: &[StreamSlot], raw: RawStream) -> Option<Self> {
        let same =
            |slot: &&StreamSlot| slot.device.as_ref().is_some_and(|device| device.raw == raw);
        slots.iter().filter(same).find_map(|slot| slot.handle.upgrade()).map(|inner| Self { inner })
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.inner.runtime.shared
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.inner.raw
    }

    pub(crate) fn watch_for_captures(&self) {
        let device = &self.inner.device;
        device.owner.as_ref().unwrap_or(device).watched.store(true, Relaxed);
        self.inner.may_capture.store(true, Relaxed);
    }

    pub(crate) fn order_after(&self, stamp: Stamp) -> Result<()> {
        self.shared().order_after((self.inner.id, self.inner.raw), stamp)
    }

    /// Orders this stream after work whose results it may use.
    pub(crate) fn depend_on(&self, work: Stamp) -> Result<()> {
        self.order_after(work)?;
        if self.shared().has_failures() {
            let state = &mut *self.shared().state();
            state.failures.pass_on(&mut state.heap.timeline, work, self.inner.id);
        }
        Ok(())
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> &Runtime {
        &self.inner.runtime
    }

    /// Its number in snapshots, which no other stream of the runtime ever has.
    pub fn id(&self) -> u64 {
        self.inner.serial
    }

    /// Names it in snapshots.
    pub fn set_name(&self, name: &str) {
        self.shared().state().heap.timeline.set_name(self.inner.id, name);
    }

    /// The same queue of work, for allocating on behalf of a program that may use the buffers on
    /// any stream without saying so, as PyTorch allows.
    ///
    /// Its dropped buffers are reused here at once. They go to another stream, or to the driver,
    /// only once the host has seen *every* stream of the device pass the drop. No wait is inserted
    /// on it: over the `pending_budget`, an allocation waits on the host for up to half a second,
    /// and then takes more memory. Give [`Buffer::record_stream`] the original streams.
    ///
    /// On CUDA, a fence over every stream ruins a capture that is open on one that the runtime does
    /// not know. Attach such streams.
    pub fn for_untracked_use(&self) -> Self {
        let owner = Some(self.inner.device.clone());
        let stream = Self::track(self.runtime(), self.raw(), false, owner);
        stream.inner.may_capture.store(true, Relaxed);
        stream
    }

    #[inline]
    pub(crate) fn is_for_untracked_use(&self) -> bool {
        self.inner.device.fences_device()
    }

    /// Allocates `len` elements with unspecified contents, aligned to 256 bytes or better.
    ///
    /// The buffer can be used on this stream at once, also through its bare address. The host
    /// does not wait for the device.
    #[track_caller]
    #[inline]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let request = self.request::<T>(self.inner.lane, len)?;
        if self.inner.may_capture.load(Relaxed)
            && let Some(capture) = self.current_capture()?
        {
            return Ok(Buffer::new(self, capture.allocate(request)?, len));
        }
        let mut state = self.shared().state();
        if let Some(served) = state.heap.allocate(&request) {
            return Ok(Buffer::counted_in(&mut state, self, served, len));
        }
        drop(state);
        let served = self.shared().allocate_slowly(&request, Some(self))?;
        Ok(Buffer::new(self, served, len))
    }

    #[track_caller]
    #[inline]
    pub(crate) fn request<T: Element>(&self, lane: Lane, len: usize) -> Result<Request> {
        #[cold]
        fn overflow(len: usize, name: &str) -> Error {
            Error::InvalidArgument(format!("the size of {len} {name} elements overflows"))
        }
        let requested = (len as u64).checked_mul(size_of::<T>() as u64);
        // Leaves room to add sizes up without overflow.
        let requested = requested.filter(|&bytes| bytes < 1 << 62);
        match requested.zip(requested.and_then(|bytes| self.shared().rounding.apply(bytes))) {
            Some((requested, bytes)) => Ok(Request {
                lane,
                bytes,
                requested,
                origin: self.shared().origin(Location::caller()),
            }),
            None => Err(overflow(len, T::DTYPE.name())),
        }
    }

    /// Marks the work queued so far.
    pub fn fence(&self) -> Result<Fence> {
        let stamp = self.shared().fence_now(self.inner.id)?;
        Ok(Fence { runtime: self.runtime().clone(), stamp: Some(stamp) })
    }

    /// Makes this stream's later work follow the fence. The host does not wait.
    pub fn wait(&self, fence: &Fence) -> Result<()> {
        self.wait_in(&fence.runtime, fence.stamp)
    }

    pub(crate) fn wait_in(&self, runtime: &Runtime, work: Option<Stamp>) -> Result<()> {
        self.runtime().check_owns(runtime, "fence")?;
        let Some(stamp) = work else { return Ok(()) };
        match self.current_capture()? {
            // A graph cannot wait for work outside it, so that work must be over before it exists.
            Some(_) if stamp.stream != self.inner.id => {
                Fence { runtime: runtime.clone(), stamp: work }.synchronize()
            }
            Some(_) => Ok(()),
            None => self.depend_on(stamp),
        }
    }

    /// Makes this stream's later work follow everything queued on `other` so far.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        if Arc::ptr_eq(&self.inner, &other.inner) {
            return Ok(());
        }
        self.wait(&other.fence()?)
    }

    /// Blocks until the work queued so far has finished, at most for the `deadline` setting.
    /// Fails if that work follows a collective that did not succeed.
    pub fn synchronize(&self) -> Result<()> {
        self.fence()?.synchronize()
    }

    /// Stops the stream here until the gate is dropped, so that a test can make a race certain.
    ///
    /// On CUDA, a kernel's first launch can block the host behind a held stream. Warm up first.
    pub fn hold(&self) -> Result<Gate> {
        self.refuse_in_capture("holding a stream")?;
        Ok(Gate { _closed: self.shared().backend.hold(self.inner.raw)?, _stream: self.clone() })
    }

    /// Queues a kernel on the host backend. A graph runs it again at each launch.
    ///
    /// # Safety
    ///
    /// The kernel may touch a buffer only as an [`Access`](crate::Access) on this stream allows,
    /// and that guard must be alive during this call.
    pub unsafe fn enqueue(&self, kernel: impl Fn() + Send + Sync + 'static) -> Result<()> {
        let backend = self.shared().backend_as::<HostBackend>().ok_or_else(|| {
            Error::Unsupported("only the host backend runs closures as kernels".into())
        })?;
        backend.enqueue(self.inner.raw, Arc::new(kernel))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.id()).finish()
    }
}

/// A point in a stream's work, which other streams and the host can wait for.
#[derive(Clone, Debug)]
pub struct Fence {
    pub(crate) runtime: Runtime,
    /// `None` for work that was captured, not run.
    pub(crate) stamp: Option<Stamp>,
}

impl Fence {
    /// Whether the work has finished. Does not block.
    pub fn is_finished(&self) -> Result<bool> {
        let (shared, stamp) = (&self.runtime.shared, self.stamp()?);
        let finished = shared.finishes(stamp, Duration::ZERO)?;
        shared.check_failures(stamp).map(|()| finished)
    }

    /// Blocks until the work has finished, at most for the `deadline` setting.
    pub fn synchronize(&self) -> Result<()> {
        let (shared, stamp) = (&self.runtime.shared, self.stamp()?);
        shared.wait_on_host(stamp, "a stream's work")?;
        shared.check_failures(stamp)
    }

    pub(crate) fn stamp(&self) -> Result<Stamp> {
        self.stamp.ok_or_else(|| Error::Capture("the host cannot wait for captured work".into()))
    }
}

/// Holds a stream until it is dropped. See [`Stream::hold`].
#[must_use = "the stream goes on when this is dropped"]
pub struct Gate {
    _closed: Opaque,
    _stream: Stream,
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}
