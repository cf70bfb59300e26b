//! The runtime: one device's memory and streams.
//!
//! All bookkeeping sits in [`State`] behind one lock, which is never held across a backend call,
//! nor while a handle that could lead back here is dropped.

mod allocate;
mod builder;
#[cfg(test)]
mod model_check;
mod order;
mod reclaim;
mod state_lock;
mod teardown;

use std::any::Any;
use std::backtrace::Backtrace;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};

pub use builder::Builder;
use ebbtide_core::{BlockId, Heap, Origin, PageHandle, PoolId, Rounding};
pub(crate) use order::StreamSlot;
pub(crate) use state_lock::StateGuard;
use state_lock::StateLock;

use crate::account::Ledger;
use crate::backend::Backend;
use crate::comm::{Communicators, Failures};
use crate::{Device, OutOfMemory, Result, Settings, Snapshot, Stats, Stream, Trimmed, lock};

/// One device's allocator, with the tracker that its streams and communicators share.
///
/// Clones are handles to the same runtime. Streams, buffers, pools and graphs keep it alive, and
/// its memory returns to the driver when the last of them has gone and its work has finished.
///
/// ```
/// let runtime = ebbtide::Runtime::builder().open()?;
/// let stream = runtime.stream()?;
/// drop(stream.alloc::<f32>(1 << 20)?);
/// assert_eq!(runtime.stats().peak_live_bytes, 4 << 20);
///
/// runtime.synchronize()?;
/// runtime.trim()?;
/// assert_eq!(runtime.stats().reserved_bytes, 0);
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone)]
pub struct Runtime {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    state: StateLock<State>,
    pub backend: Arc<dyn Backend>,
    pub settings: Settings,
    pub rounding: Rounding,
    pub ledger: Ledger,
    pub communicators: Communicators,
    /// Set before any link is aborted. Until then, checks for failure need no lock.
    pub any_failure: AtomicBool,
    backtraces: AtomicBool,
    hooks: Mutex<Hooks>,
    addresses: Range<u64>,
    backend_reason: String,
    /// Dropping it stops the idle-release thread.
    _idle_release: mpsc::Sender<()>,
}

pub(crate) struct State {
    pub heap: Heap,
    /// By stream index.
    pub streams: Vec<StreamSlot>,
    pub failures: Failures,
    /// Streams on which a buffer has a use that is still open, and which must not end before it.
    pub borrowers: HashMap<BlockId, Vec<Stream>>,
    /// A pool once for each of its registrations, which must end before its page is unmapped.
    pub registered: Vec<PoolId>,
    /// Unmapped pages that the driver would not take back, to be offered again.
    pub orphans: Vec<PageHandle>,
}

type EvictionHook = Arc<dyn Fn(u64) -> bool + Send + Sync>;
type OutOfMemoryHook = Arc<dyn Fn(&OutOfMemory, &Snapshot) + Send + Sync>;

#[derive(Clone, Default)]
struct Hooks {
    evict: Option<EvictionHook>,
    out_of_memory: Option<OutOfMemoryHook>,
}

/// How much history to keep.
#[derive(Clone, Copy, Debug)]
pub struct HistoryOptions {
    max_events: usize,
    backtraces: bool,
}

impl HistoryOptions {
    /// Keeps the latest `max_events`, at about 70 bytes each.
    pub fn new(max_events: usize) -> Self {
        Self { max_events, backtraces: false }
    }

    /// Also keeps each allocation's whole stack, which costs microseconds.
    pub fn backtraces(self, backtraces: bool) -> Self {
        Self { backtraces, ..self }
    }
}

impl State {
    fn new(heap: Heap) -> Self {
        Self {
            heap,
            streams: Vec::new(),
            failures: Failures::default(),
            borrowers: HashMap::new(),
            registered: Vec::new(),
            orphans: Vec::new(),
        }
    }
}

impl Shared {
    #[inline]
    pub fn state(&self) -> StateGuard<'_, State> {
        self.state.lock()
    }

    pub fn backend_as<B: Backend>(&self) -> Option<&B> {
        (&*self.backend as &dyn Any).downcast_ref()
    }

    #[inline]
    pub fn origin(&self, site: &'static Location<'static>) -> Origin {
        #[cold]
        fn capture() -> Arc<Backtrace> {
            Arc::new(Backtrace::force_capture())
        }
        Origin::new(site, crate::tag::current(), self.backtraces.load(Relaxed).then(capture))
    }
}

impl Runtime {
    /// Starts from the default settings and [`BackendKind::Auto`](crate::BackendKind::Auto).
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The device and its backend.
    pub fn device(&self) -> &Device {
        self.shared.backend.device()
    }

    /// Why this backend was taken.
    pub fn backend_reason(&self) -> &str {
        &self.shared.backend_reason
    }

    /// The settings that it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// The addresses that its buffers lie in, and nothing else does.
    pub fn address_range(&self) -> Range<u64> {
        self.shared.addresses.clone()
    }

    /// Makes a stream that is ordered after nothing.
    pub fn stream(&self) -> Result<Stream> {
        Stream::create(self, false)
    }

    /// The counters. This makes no device call.
    pub fn stats(&self) -> Stats {
        let mut state = self.shared.state();
        state.heap.settle();
        state.heap.stats()
    }

    /// Lowers each peak, in every pool, to its present value.
    pub fn reset_peaks(&self) {
        self.shared.state().heap.reset_peaks();
    }

    /// Takes memory from the driver until the default pool holds `bytes`, for requests of any
    /// size on any stream. Idle release leaves that much alone until the next [`Runtime::trim`].
    #[track_caller]
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.shared.reserve(PoolId::DEFAULT, bytes)?;
        self.shared.state().heap.want(bytes);
        Ok(())
    }

    /// Returns every free page to the driver, and says why it kept the rest.
    ///
    /// It gives running work 10 ms to finish and keeps the pages of work that does not. To get
    /// those too, call [`Runtime::synchronize`] first.
    pub fn trim(&self) -> Result<Trimmed> {
        self.shared.state().heap.want(0);
        let released = self.shared.release_idle(u64::MAX)?;
        Ok(self.shared.state().heap.explain_kept(released))
    }

    /// Waits, at most for the `deadline` setting, until every stream has finished its work so far.
    pub fn synchronize(&self) -> Result<()> {
        let work: Vec<_> = {
            let timeline = &self.shared.state().heap.timeline;
            timeline.streams().map(|stream| timeline.now(stream)).collect()
        };
        work.iter().try_for_each(|&stamp| self.shared.wait_on_host(stamp, "a stream's work"))?;
        self.shared.unmap_retired()?;
        work.iter().try_for_each(|&stamp| self.shared.check_failures(stamp))
    }

    /// Changes the `pending_budget` setting. With `None`, the allocator takes more memory for as
    /// long as it can, and only then makes one stream wait for another.
    pub fn set_pending_budget(&self, bytes: Option<u64>) {
        self.shared.state().heap.policy.pending_budget = bytes.unwrap_or(u64::MAX);
    }

    /// Sets what is called, with the size of the request, just before an allocation fails.
    ///
    /// The callback drops what it can spare and says whether it did; the request is then tried
    /// again. It runs on the allocating thread with no lock of ebbtide's held. If it owns buffers,
    /// it keeps the runtime alive until it is replaced, so prefer a [`Weak`](std::sync::Weak).
    pub fn on_pressure(&self, evict: impl Fn(u64) -> bool + Send + Sync + 'static) {
        let replaced = lock(&self.shared.hooks).evict.replace(Arc::new(evict));
        drop(replaced);
    }

    /// Sets what is called, with a snapshot, when an allocation has failed.
    pub fn on_out_of_memory(
        &self,
        report: impl Fn(&OutOfMemory, &Snapshot) + Send + Sync + 'static,
    ) {
        let replaced = lock(&self.shared.hooks).out_of_memory.replace(Arc::new(report));
        drop(replaced);
    }

    /// Starts a new history, or with `None` stops recording and forgets it.
    pub fn record_history(&self, options: Option<HistoryOptions>) {
        self.shared.backtraces.store(options.is_some_and(|options| options.backtraces), Relaxed);
        self.shared.state().heap.record_history(options.map(|options| options.max_events));
    }

    /// Every block, with the history if one is being recorded.
    pub fn snapshot(&self) -> Snapshot {
        let mut state = self.shared.state();
        state.heap.settle();
        state.heap.snapshot(self.device().ordinal)
    }

    /// Recomputes the allocator's lists and counters, and describes the first that is wrong. It
    /// takes time in proportion to the number of blocks; it is meant for tests.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.shared.state().heap.check()
    }

    pub(crate) fn check_owns(&self, other: &Self, what: &str) -> Result<()> {
        if Arc::ptr_eq(&self.shared, &other.shared) {
            return Ok(());
        }
        Err(crate::Error::InvalidArgument(format!("the {what} belongs to another runtime")))
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("device", self.device()).finish_non_exhaustive()
    }
}
