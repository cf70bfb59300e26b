//! The runtime: one device's memory and streams.

mod builder;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use builder::Builder;

use crate::engine::Engine;
use crate::{Device, OutOfMemory, Result, Settings, Snapshot, Stats, Stream, Trimmed};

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
#[repr(transparent)]
pub struct Runtime {
    pub(crate) engine: Arc<Engine>,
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

impl Runtime {
    /// Starts from the default settings and [`BackendKind::Auto`](crate::BackendKind::Auto).
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The device and its backend.
    pub fn device(&self) -> &Device {
        self.engine.backend.device()
    }

    /// Why this backend was taken.
    pub fn backend_reason(&self) -> &str {
        &self.engine.backend_reason
    }

    /// The settings that it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.engine.settings
    }

    /// The addresses that its buffers lie in, and nothing else does.
    pub fn address_range(&self) -> Range<u64> {
        self.engine.addresses.clone()
    }

    /// Makes a stream that is ordered after nothing.
    pub fn stream(&self) -> Result<Stream> {
        self.engine.create_stream(false).map(|inner| Stream { inner })
    }

    /// Makes a stream whose kernels the GPU starts ahead of other streams' waiting ones.
    pub fn urgent_stream(&self) -> Result<Stream> {
        self.engine.create_stream(true).map(|inner| Stream { inner })
    }

    /// The counters. This makes no device call.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// Lowers each peak, in every pool, to its present value.
    pub fn reset_peaks(&self) {
        self.engine.reset_peaks();
    }

    /// Takes memory from the driver until the default pool holds `bytes`, for requests of any
    /// size on any stream. Idle release leaves that much alone until the next [`Runtime::trim`].
    #[track_caller]
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.engine.reserve_default(bytes)
    }

    /// Returns every free page to the driver, and says why it kept the rest.
    ///
    /// It gives running work 10 ms to finish and keeps the pages of work that does not. To get
    /// those too, call [`Runtime::synchronize`] first.
    pub fn trim(&self) -> Result<Trimmed> {
        self.engine.trim()
    }

    /// Waits, at most for the `deadline` setting, until every stream has finished its work so far.
    ///
    /// Each stream has that long. Free blocks then merge across streams and sizes, so a job that
    /// calls this between repeats starts each from the same heap.
    pub fn synchronize(&self) -> Result<()> {
        self.engine.synchronize()
    }

    /// Changes the `pending_budget` setting. With `None`, the allocator takes more memory for as
    /// long as it can, and only then makes one stream wait for another.
    pub fn set_pending_budget(&self, bytes: Option<u64>) {
        self.engine.set_pending_budget(bytes);
    }

    /// Changes the `limit` setting. Under a lower one idle pages go back at once, buffers stay, and
    /// no memory is taken until the runtime is below it.
    pub fn set_limit(&self, bytes: Option<u64>) {
        self.engine.set_limit(bytes);
    }

    /// Sets what is called, with a snapshot, when an allocation has failed.
    pub fn on_out_of_memory(
        &self,
        report: impl Fn(&OutOfMemory, &Snapshot) + Send + Sync + 'static,
    ) {
        self.engine.on_out_of_memory(Arc::new(report));
    }

    /// Starts a new history, or with `None` stops recording and forgets it.
    pub fn record_history(&self, options: Option<HistoryOptions>) {
        let backtraces = options.is_some_and(|options| options.backtraces);
        self.engine.record_history(options.map(|options| options.max_events), backtraces);
    }

    /// Every block, with the history if one is being recorded.
    pub fn snapshot(&self) -> Snapshot {
        self.engine.snapshot()
    }

    /// Recomputes the allocator's lists and counters, and describes the first that is wrong. It
    /// takes time in proportion to the number of blocks; it is meant for tests.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.engine.check_invariants()
    }

    /// The handle that the engine's own reference amounts to.
    #[inline]
    pub(crate) fn wrap(engine: &Arc<Engine>) -> &Self {
        // SAFETY: `Runtime` is a transparent wrapper of this type.
        unsafe { &*std::ptr::from_ref(engine).cast() }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("device", self.device()).finish_non_exhaustive()
    }
}
