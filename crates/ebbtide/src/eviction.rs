//! Making room: callbacks that drop what they can spare, and requests that never call them.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::engine::{Engine, EvictionHook, Scope};
use crate::{Buffer, Element, Error, Pool, Pressure, Result, Runtime, Stream};

/// Keeps a callback of [`Runtime::add_evictor`] or [`Pool::add_evictor`] in place. A call that
/// another thread has begun may outlast it.
#[must_use = "the callback is removed when this is dropped"]
pub struct Evictor {
    engine: Weak<Engine>,
    number: u64,
    /// So that no other pool takes its place.
    _pool: Option<Pool>,
}

impl Evictor {
    fn add(engine: &Arc<Engine>, pool: Option<&Pool>, evict: EvictionHook) -> Self {
        let number = engine.add_evictor(pool.map(|pool| pool.inner.open().id), evict);
        Self { engine: Arc::downgrade(engine), number, _pool: pool.cloned() }
    }
}

impl Drop for Evictor {
    fn drop(&mut self) {
        self.engine.upgrade().inspect(|engine| engine.remove_evictor(self.number));
    }
}

impl fmt::Debug for Evictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Evictor").finish_non_exhaustive()
    }
}

impl Runtime {
    /// Adds a callback for when a request does not fit under the limit or on the device.
    ///
    /// It drops something and returns `true`, and the request is tried again; or it returns `false`,
    /// and the next callback is asked. It is not called for a request that could never fit.
    ///
    /// It runs on the thread that asked, with no lock of ebbtide's held. **While you hold a lock
    /// that it takes, allocate only with [`Stream::try_alloc`]**, or the thread deadlocks.
    ///
    /// ```
    /// use std::sync::{Arc, Mutex};
    ///
    /// let runtime = ebbtide::Runtime::builder().limit("4MiB").open()?;
    /// let stream = runtime.stream()?;
    /// let cache = Arc::new(Mutex::new(vec![stream.alloc::<u8>(4 << 20)?]));
    /// let _evictor = runtime.add_evictor(move |_| cache.lock().unwrap().pop().is_some());
    /// assert!(stream.try_alloc::<u8>(1)?.is_none());
    /// stream.alloc::<u8>(1)?;
    /// # Ok::<(), ebbtide::Error>(())
    /// ```
    pub fn add_evictor(
        &self,
        evict: impl Fn(&Pressure) -> bool + Send + Sync + 'static,
    ) -> Evictor {
        Evictor::add(&self.engine, None, Arc::new(evict))
    }

    /// Sets one more callback, which learns only the size of the request. It is asked after those
    /// of [`Runtime::add_evictor`], under the same rules, and at every pool's cap too.
    ///
    /// If it owns buffers, it keeps the runtime alive until it is replaced, so prefer a [`Weak`].
    pub fn on_pressure(&self, evict: impl Fn(u64) -> bool + Send + Sync + 'static) {
        self.engine.on_pressure(Arc::new(move |pressure| evict(pressure.requested_bytes)));
    }
}

impl Pool {
    /// As [`Runtime::add_evictor`], for a callback that drops buffers of this pool. It is also
    /// called when this pool is at its cap.
    pub fn add_evictor(
        &self,
        evict: impl Fn(&Pressure) -> bool + Send + Sync + 'static,
    ) -> Evictor {
        Evictor::add(&self.inner.engine, Some(self), Arc::new(evict))
    }

    /// As [`Stream::try_alloc`], from this pool.
    #[track_caller]
    pub fn try_alloc<T: Element>(&self, stream: &Stream, len: usize) -> Result<Option<Buffer<T>>> {
        let _scope = Scope::trying();
        if_it_fits(self.alloc(stream, len))
    }
}

impl Stream {
    /// As [`Stream::alloc`], but `None` if the request does not fit as things are. It calls no
    /// callback, and is not counted or logged as a failure.
    #[track_caller]
    pub fn try_alloc<T: Element>(&self, len: usize) -> Result<Option<Buffer<T>>> {
        let _scope = Scope::trying();
        if_it_fits(self.alloc(len))
    }
}

pub(crate) fn if_it_fits<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::OutOfMemory(_)) => Ok(None),
        other => other.map(Some),
    }
}
