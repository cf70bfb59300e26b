//! Named pools: control over where buffers live, and sleep.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ebbtide_core::{PageHandle, PoolId, PoolKind, PoolSpec, Refusal};

use crate::access::Operand;
use crate::backend::Opaque;
use crate::runtime::Shared;
use crate::{Buffer, Element, Error, PoolStats, Result, Runtime, Stream, lock};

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
        let spec = PoolSpec { name: name.into(), kind: PoolKind::Movable, cap: u64::MAX };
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
        self.spec.kind = PoolKind::Registered;
        self.reserve(bytes)
    }

    fn open(&self, runtime: &Runtime) -> OpenPool {
        let open = OpenPool::new(runtime, self.spec.clone());
        runtime.shared.state().heap.guarantee(open.id, self.reserve);
        open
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
    inner: Arc<PoolInner>,
}

struct PoolInner {
    runtime: Runtime,
    /// Replaced when a failure has retired it.
    open: Mutex<Arc<OpenPool>>,
    options: PoolOptions,
    /// The offloaded contents. Held while the pool falls asleep or wakes.
    saved: Mutex<Option<Opaque>>,
}

/// A pool of the heap, closed on drop.
pub(crate) struct OpenPool {
    pub runtime: Runtime,
    pub id: PoolId,
}

impl OpenPool {
    pub fn new(runtime: &Runtime, spec: PoolSpec) -> Self {
        Self { id: runtime.shared.state().heap.add_pool(spec), runtime: runtime.clone() }
    }
}

impl Drop for OpenPool {
    fn drop(&mut self) {
        self.runtime.shared.state().heap.close_pool(self.id);
    }
}

type Page = (u64, u64, PageHandle);

impl Runtime {
    /// Makes a named pool.
    #[track_caller]
    pub fn pool(&self, options: PoolOptions) -> Result<Pool> {
        let (spec, reserve) = (&options.spec, options.reserve);
        let problem = if reserve > spec.cap {
            Some(format!("its reservation of {reserve} bytes exceeds its cap of {}", spec.cap))
        } else {
            (spec.kind == PoolKind::Registered && reserve == 0).then(|| "its size is zero".into())
        };
        if let Some(problem) = problem {
            return Err(Error::InvalidArgument(format!("pool {:?}: {problem}", spec.name)));
        }
        let open = Mutex::new(Arc::new(options.open(self)));
        self.shared.reserve(lock(&open).id, reserve)?;
        let inner = PoolInner { runtime: self.clone(), open, options, saved: Mutex::default() };
        Ok(Pool { inner: Arc::new(inner) })
    }
}

impl Pool {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.inner.options.spec.name
    }

    /// As [`Stream::alloc`], from this pool.
    ///
    /// A registered pool's buffer must first be used through ebbtide, not by its bare address:
    /// that use is what waits for the memory's previous users.
    #[track_caller]
    pub fn alloc<T: Element>(&self, stream: &Stream, len: usize) -> Result<Buffer<T>> {
        self.inner.runtime.check_owns(stream.runtime(), "stream")?;
        let open = self.usable()?;
        let lane = self.shared().state().heap.lane(open.id, Some(stream.inner.id));
        let (request, capture) = (stream.request::<T>(lane, len)?, stream.current_capture()?);
        let waiter = capture.is_none().then_some(stream);
        let served = self.shared().allocate_slowly(&request, waiter)?;
        let buffer = Buffer::new(stream, served, len);
        if let Some(capture) = capture {
            capture.note_use(Operand::touching(served.0))?;
        }
        Ok(buffer)
    }

    /// Its counters.
    pub fn stats(&self) -> PoolStats {
        let open = self.open();
        let heap = &mut self.shared().state().heap;
        heap.settle();
        heap.pool_stats(open.id)
    }

    /// Frees all its buffers at once, as if each had been dropped. Using one afterwards is an
    /// error. Fails while a graph or an [`Access`](crate::Access) refers to one.
    pub fn reset(&self) -> Result<()> {
        let open = self.open();
        let outcome = self.shared().state().heap.reset_pool(open.id);
        Ok(outcome?)
    }

    /// Waits for the work on its buffers, then returns all its pages to the driver. The buffers
    /// keep their addresses, and using one is an error until [`Pool::wake`].
    pub fn sleep(&self, contents: Sleep) -> Result<()> {
        let _span = tracing::info_span!("sleep", pool = self.name()).entered();
        if self.is_registered() {
            let message = format!("pool {:?} is registered, so it cannot sleep", self.name());
            return Err(Error::Unsupported(message));
        }
        let (shared, id, mut saved) = (self.shared(), self.open().id, lock(&self.inner.saved));
        if self.stats().asleep {
            return Ok(());
        }
        let orders = shared.state().heap.take_idle_of(id);
        shared.release(orders)?;
        let work = shared.state().heap.begin_sleep(id)?;
        let pages = shared.state().heap.pages_of(id);
        let outcome =
            work.iter().try_for_each(|&stamp| shared.wait_on_host(stamp, "a pool's work"));
        match outcome.and_then(|()| self.unmap_all(&pages, contents)) {
            Ok(offloaded) => *saved = offloaded,
            Err(error) => {
                shared.state().heap.cancel_sleep(id);
                return Err(error);
            }
        }
        // A page that the driver refuses is offered again at the next trim.
        pages.iter().for_each(|&(_, _, page)| _ = shared.release_page(page));
        shared.state().heap.finish_sleep(id);
        Ok(())
    }

    /// Saves and unmaps every page, or leaves them all mapped.
    fn unmap_all(&self, pages: &[Page], contents: Sleep) -> Result<Option<Opaque>> {
        let (backend, deadline) = (&self.shared().backend, self.shared().settings.deadline);
        // A moved page's memory returns only once its old address is unmapped too.
        self.shared().unmap_retired()?;
        let ranges: Vec<_> = pages.iter().map(|&(address, bytes, _)| (address, bytes)).collect();
        let saved = (contents == Sleep::Offload).then(|| backend.offload(&ranges, deadline));
        let saved = saved.transpose()?;
        for (done, &(address, bytes, _)) in pages.iter().enumerate() {
            if let Err(error) = backend.unmap(address, bytes) {
                for &(address, bytes, page) in &pages[..done] {
                    backend.map(address, bytes, page)?;
                    backend.grant_access(address, bytes)?;
                }
                return Err(error);
            }
        }
        Ok(saved)
    }

    /// Gives a sleeping pool its memory back, at the same addresses. If that fails, it stays
    /// asleep with its contents kept.
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        let _span = tracing::info_span!("wake", pool = self.name()).entered();
        let (shared, id, mut saved) = (self.shared(), self.open().id, lock(&self.inner.saved));
        let pages = shared.state().heap.pages_of(id);
        if self.try_wake(&pages, saved.as_ref())? || {
            shared.release_idle(u64::MAX)?;
            self.try_wake(&pages, saved.as_ref())?
        } {
            *saved = None;
            return Ok(());
        }
        drop(saved);
        Err(shared.pool_out_of_memory(id, pages.iter().map(|page| page.1).sum()))
    }

    /// Returns false if there is no room.
    fn try_wake(&self, pages: &[Page], saved: Option<&Opaque>) -> Result<bool> {
        let (shared, id) = (self.shared(), self.open().id);
        let begun = shared.state().heap.begin_wake(id);
        match begun {
            Ok(true) => {}
            Ok(false) => return Ok(true),
            Err(Refusal::OverLimit(_)) => return Ok(false),
            Err(refusal) => return Err(refusal.into()),
        }
        let (mut handles, mut mapped) = (Vec::new(), 0);
        let mut map_all = || {
            for &(address, bytes, _) in pages {
                let Some(page) = shared.backend.create_page(bytes, false)? else {
                    return Ok(false);
                };
                handles.push(page);
                shared.backend.map(address, bytes, page)?;
                mapped += 1;
                shared.backend.grant_access(address, bytes)?;
            }
            if let Some(contents) = saved {
                shared.backend.restore(contents, shared.settings.deadline)?;
            }
            Ok(true)
        };
        let outcome = map_all();
        let awake = matches!(outcome, Ok(true));
        if !awake {
            pages[..mapped]
                .iter()
                .for_each(|&(address, bytes, _)| _ = shared.backend.unmap(address, bytes));
            handles.iter().for_each(|&page| _ = shared.release_page(page));
        }
        shared.state().heap.finish_wake(id, awake.then_some(&handles));
        outcome
    }

    /// The addresses of a registered pool's one page.
    #[track_caller]
    pub(crate) fn registered_range(
        &self,
        runtime: &Runtime,
    ) -> Result<(Arc<OpenPool>, Range<u64>)> {
        runtime.check_owns(&self.inner.runtime, "pool")?;
        let open = self.usable()?;
        let pages = self.shared().state().heap.pages_of(open.id);
        match pages[..] {
            [(address, bytes, _)] if self.is_registered() => Ok((open, address..address + bytes)),
            _ => Err(Error::InvalidArgument(format!(
                "pool {:?} was not made with `PoolOptions::registered`",
                self.name()
            ))),
        }
    }

    /// The first address of a registered pool, which its buffers' offsets count from. It changes
    /// if a communicator that the pool is registered with fails.
    pub fn base_address(&self) -> Result<u64> {
        self.registered_range(&self.inner.runtime).map(|(_, addresses)| addresses.start)
    }

    fn is_registered(&self) -> bool {
        self.inner.options.spec.kind == PoolKind::Registered
    }

    fn open(&self) -> Arc<OpenPool> {
        lock(&self.inner.open).clone()
    }

    /// As [`Pool::open`], with new memory if a failure has retired the old.
    #[track_caller]
    fn usable(&self) -> Result<Arc<OpenPool>> {
        let (PoolInner { runtime, options, .. }, mut open) = (&*self.inner, lock(&self.inner.open));
        if self.is_registered() && runtime.shared.has_failures() {
            if runtime.shared.state().heap.is_retired(open.id) {
                *open = Arc::new(options.open(runtime));
            }
            runtime.shared.reserve(open.id, options.reserve)?;
        }
        Ok(open.clone())
    }

    fn shared(&self) -> &Shared {
        &self.inner.runtime.shared
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.name()).finish()
    }
}
