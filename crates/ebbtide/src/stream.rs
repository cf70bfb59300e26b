//! Streams, and allocation on them.

use std::fmt;
use std::sync::Arc;

use crate::backend::Opaque;
use crate::engine::{Engine, Point, StreamState};
use crate::{Buffer, Element, Fence, Result, Runtime};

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
#[repr(transparent)]
pub struct Stream {
    pub(crate) inner: Arc<StreamState>,
}

impl Stream {
    /// The handle that the engine's own reference amounts to.
    #[inline]
    pub(crate) fn wrap(inner: &Arc<StreamState>) -> &Self {
        // SAFETY: `Stream` is a transparent wrapper of this type.
        unsafe { &*std::ptr::from_ref(inner).cast() }
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.inner.engine
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> &Runtime {
        Runtime::wrap(&self.inner.engine)
    }

    /// Its number in snapshots, which no other stream of the runtime ever has.
    pub fn id(&self) -> u64 {
        self.inner.serial
    }

    /// Names it in snapshots.
    pub fn set_name(&self, name: &str) {
        self.inner.set_name(name);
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
        Self { inner: self.inner.for_untracked_use() }
    }

    /// Allocates `len` elements with unspecified contents, aligned to 256 bytes or better.
    ///
    /// The buffer can be used on this stream at once, also through its bare address. The host
    /// waits for the device only when memory or addresses have run out.
    #[track_caller]
    #[inline]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Ok(Buffer::new(self.inner.allocate::<T>(len)?, len))
    }

    /// Marks the work queued so far.
    pub fn fence(&self) -> Result<Fence> {
        Ok(Fence { runtime: self.runtime().clone(), point: Some(self.inner.mark()?) })
    }

    /// Makes this stream's later work follow the fence. The host does not wait.
    ///
    /// A fence from a [capture](Stream::capture) that is still open takes this stream into it.
    pub fn wait(&self, fence: &Fence) -> Result<()> {
        self.wait_in(&fence.runtime, fence.point.as_ref())
    }

    pub(crate) fn wait_in(&self, runtime: &Runtime, point: Option<&Point>) -> Result<()> {
        self.engine().check_owns(&runtime.engine, "fence")?;
        point.map_or(Ok(()), |point| self.inner.wait_at(point))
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
        self.inner.refuse_in_capture("holding a stream")?;
        Ok(Gate { _closed: self.engine().backend.hold(self.inner.raw)?, _stream: self.clone() })
    }

    /// Queues a kernel on the host backend. A graph runs it again at each launch.
    ///
    /// # Safety
    ///
    /// The kernel may touch a buffer only as an [`Access`](crate::Access) on this stream allows,
    /// and that guard must be alive during this call.
    pub unsafe fn enqueue(&self, kernel: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.engine().backend.enqueue(self.inner.raw, Arc::new(kernel))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.id()).finish()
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
