//! Named pools: control over where buffers live, and sleep.

use std::fmt;
use std::sync::Arc;

use ebbtide_core::PoolSpec;

use crate::engine::NamedPool;
use crate::{Buffer, Element, Error, PoolStats, Result, Runtime, Stream};

/// What a new [`Pool`] is to be.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    spec: PoolSpec,
    reserve: u64,
}

impl PoolOptions {
    /// A pool with no cap and no reservation.
    pub fn new(name: impl Into<String>) -> Self {
        let spec = PoolSpec { name: name.into(), cap: u64::MAX, ..PoolSpec::default() };
        Self { spec, reserve: 0 }
    }

    /// The most that it may reserve. Only whole pages count, so it is rounded down to 2 MiB.
    pub fn cap(mut self, bytes: u64) -> Self {
        self.spec.cap = bytes;
        self
    }

    /// Memory that it takes at once, and that neither a trim nor another pool takes from it.
    pub fn reserve(self, bytes: u64) -> Self {
        Self { reserve: bytes, ..self }
    }

    /// Makes it one piece of physical memory that
    /// [`Communicator::register`](crate::Communicator::register) accepts. It never grows, and
    /// ranks that allocate and drop in the same order get the same offsets, whatever the timing.
    pub fn registered(mut self, bytes: u64) -> Self {
        (self.spec.fixed, self.spec.symmetric) = (true, true);
        self.reserve(bytes)
    }
}

/// What becomes of a sleeping pool's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sleep {
    /// They are unspecified after waking.
    Discard,
    /// They wait in pinned host memory.
    Offload,
}

/// Pages set apart for one purpose, such as weights or a KV cache. Clones are handles to it.
///
/// A pool that runs short takes other pools' idle pages before it fails. Its buffers outlive it.
///
/// ```
/// use ebbtide::{PoolOptions, Runtime, Sleep};
///
/// let runtime = Runtime::builder().open()?;
/// let stream = runtime.stream()?;
/// let weights = runtime.pool(PoolOptions::new("weights").cap(1 << 30))?;
/// let mut w = weights.alloc::<f32>(&stream, 2)?;
/// stream.write(&[0.5, 2.0], &mut w)?;
///
/// weights.sleep(Sleep::Offload)?;
/// assert_eq!(runtime.stats().reserved_bytes, 0);
/// weights.wake()?;
/// assert_eq!(stream.read(&w)?, [0.5, 2.0]);
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    pub(crate) inner: Arc<NamedPool>,
}

impl Runtime {
    /// Makes a named pool.
    #[track_caller]
    pub fn pool(&self, options: PoolOptions) -> Result<Pool> {
        let (spec, reserve) = (&options.spec, options.reserve);
        let problem = if reserve > spec.cap {
            Some(format!("its reservation of {reserve} bytes exceeds its cap of {}", spec.cap))
        } else {
            (spec.symmetric && reserve == 0).then(|| "its size is zero".into())
        };
        if let Some(problem) = problem {
            return Err(Error::InvalidArgument(format!("pool {:?}: {problem}", spec.name)));
        }
        Ok(Pool { inner: Arc::new(NamedPool::new(&self.engine, options.spec, reserve)?) })
    }
}

impl Pool {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.inner.spec.name
    }

    /// As [`Stream::alloc`], from this pool.
    ///
    /// A registered pool's buffer must first be used through ebbtide, not by its bare address:
    /// that use is what waits for the memory's previous users.
    #[track_caller]
    pub fn alloc<T: Element>(&self, stream: &Stream, len: usize) -> Result<Buffer<T>> {
        self.inner.engine.check_owns(stream.engine(), "stream")?;
        Ok(Buffer::new(self.inner.allocate::<T>(&stream.inner, len)?, len))
    }

    /// Its counters.
    pub fn stats(&self) -> PoolStats {
        self.inner.open().stats()
    }

    /// Frees all its buffers at once, as if each had been dropped. Using one afterwards is an
    /// error. Fails while a graph or an [`Access`](crate::Access) refers to one.
    pub fn reset(&self) -> Result<()> {
        self.inner.reset()
    }

    /// Waits for the work on its buffers, then returns all its pages to the driver. The buffers
    /// keep their addresses, and using one is an error until [`Pool::wake`]. Offloading a pool
    /// whose contents a sleep has discarded is an error too.
    pub fn sleep(&self, contents: Sleep) -> Result<()> {
        let _span = tracing::info_span!("sleep", pool = self.name()).entered();
        if self.inner.is_registered() {
            let message = format!("pool {:?} is registered, so it cannot sleep", self.name());
            return Err(Error::Unsupported(message));
        }
        self.inner.open().sleep(contents == Sleep::Offload, || Ok(()))
    }

    /// Gives a sleeping pool its memory back, at the same addresses. If that fails, it stays
    /// asleep with its contents kept.
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        let _span = tracing::info_span!("wake", pool = self.name()).entered();
        self.inner.open().wake()
    }

    /// The first address of a registered pool, which its buffers' offsets count from. It changes
    /// if a communicator that the pool is registered with fails.
    pub fn base_address(&self) -> Result<u64> {
        self.inner.registered_range().map(|(_, addresses)| addresses.start)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.name()).finish()
    }
}
