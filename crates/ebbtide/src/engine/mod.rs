//! Carries out on a backend what the core decides.
//!
//! All bookkeeping sits in [`State`] behind one lock, which only this module can take. It is never
//! held across a backend call, nor while a handle that could lead back here is dropped.

mod access;
mod allocate;
mod capture;
mod comm;
mod discard;
mod failures;
mod growable;
mod kept;
mod lanes;
mod launch;
mod mapping;
#[cfg(test)]
mod model_check;
mod open;
mod order;
mod pause;
mod pinned;
mod pools;
mod pressure;
mod reclaim;
mod session;
mod silo;
mod sleep;
mod state_lock;
mod storage;
mod streams;
mod submit;
mod teardown;
#[cfg(all(test, debug_assertions))]
mod tests;
mod wakers;

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub(crate) use access::{Begun, Operand, Queued};
use comm::Communicators;
pub(crate) use comm::{Calls, Member, Watchdog};
use ebbtide_core::{BlockId, Heap, Origin, Rounding, Stamp, Timeline, Tracker};
use failures::Failures;
use kept::KeptStreams;
pub(crate) use lanes::Point;
pub(crate) use launch::{CapturePool, Captured};
pub use pause::Pause;
use pause::Pauses;
pub(crate) use pinned::PinnedBlock;
pub(crate) use pools::NamedPool;
use pressure::Hooks;
pub(crate) use pressure::{EvictionHook, Scope};
pub(crate) use silo::Silo;
use state_lock::{StateGuard, StateLock};
pub(crate) use storage::Storage;
use streams::StreamSlot;
pub(crate) use streams::StreamState;
pub(crate) use wakers::Awaited;

use crate::backend::{Backend, Opaque};
use crate::locks::{Ranked, Unlocked};
use crate::{Error, PoolStats, Result, Settings, Snapshot, Stats};

pub(crate) struct Engine {
    state: StateLock<State>,
    pub backend: Unlocked<dyn Backend>,
    pub settings: Settings,
    rounding: Rounding,
    communicators: Communicators,
    /// Set before any link is aborted. Until then, checks for failure need no lock.
    any_failure: AtomicBool,
    backtraces: AtomicBool,
    pauses: Pauses,
    hooks: Ranked<Hooks>,
    wakers: Ranked<wakers::Wakers>,
    discarded: discard::Discarded,
    pub addresses: Range<u64>,
    pub backend_reason: String,
    /// Dropping it stops the idle-release thread.
    _idle_release: mpsc::Sender<()>,
}

struct State {
    heap: Heap,
    timeline: Timeline,
    tracker: Tracker,
    /// As the application last gave it. The heap's is also bounded by the device.
    limit: Option<u64>,
    /// By stream index.
    streams: Vec<StreamSlot>,
    failures: Failures,
    kept_streams: KeptStreams,
    /// For a block that has been cut into parts: its owners, beyond one.
    further_owners: BTreeMap<BlockId, usize>,
    /// Pinned host memory, by its address.
    slabs: BTreeMap<u64, Opaque>,
    /// The work of the streams that have ended and still lack their last fence.
    unfenced: Vec<Stamp>,
}

impl State {
    fn new(heap: Heap, limit: Option<u64>) -> Self {
        Self {
            heap,
            limit,
            timeline: Timeline::default(),
            tracker: Tracker::default(),
            streams: Vec::new(),
            failures: Failures::default(),
            kept_streams: KeptStreams::default(),
            further_owners: BTreeMap::new(),
            slabs: BTreeMap::new(),
            unfenced: Vec::new(),
        }
    }
}

impl Engine {
    #[inline]
    fn state(&self) -> StateGuard<'_, State> {
        self.state.lock()
    }

    fn with_heap<R>(&self, change: impl FnOnce(&mut Heap, &Timeline) -> R) -> R {
        let State { heap, timeline, .. } = &mut *self.state();
        change(heap, timeline)
    }

    #[inline]
    fn origin(&self, site: &'static Location<'static>) -> Origin {
        #[cold]
        fn capture() -> Arc<Backtrace> {
            Arc::new(Backtrace::force_capture())
        }
        Origin::new(site, crate::tag::current(), self.backtraces.load(Relaxed).then(capture))
    }

    pub fn check_owns(&self, other: &Self, what: &str) -> Result<()> {
        if std::ptr::eq(self, other) {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("the {what} belongs to another runtime")))
    }

    /// Charges what `work` takes outside the allocator to the account's line `name`.
    pub fn charge<R>(&self, name: &str, work: impl FnOnce() -> R) -> R {
        let _scope = self.backend.meter().map(|meter| meter.charge(name));
        work()
    }

    pub fn stats(&self) -> Stats {
        self.with_heap(|heap, timeline| {
            heap.free_pending(timeline);
            heap.stats(timeline)
        })
    }

    pub fn stats_by_pool(&self) -> (Stats, Vec<(String, PoolStats)>) {
        self.with_heap(|heap, timeline| {
            heap.free_pending(timeline);
            let pools = heap.all_pool_stats().map(|(name, stats)| (name.to_owned(), stats));
            (heap.stats(timeline), pools.collect())
        })
    }

    pub fn reset_peaks(&self) {
        self.state().heap.reset_peaks();
    }

    pub fn set_pending_budget(&self, bytes: Option<u64>) {
        self.state().heap.policy.pending_budget = bytes.unwrap_or(u64::MAX);
    }

    pub fn limit(&self) -> Option<u64> {
        self.state().limit
    }

    pub fn set_limit(&self, bytes: Option<u64>) {
        let most = bytes.unwrap_or(u64::MAX).min(self.backend.device().total_bytes);
        let mut state = self.state();
        state.limit = bytes;
        state.heap.set_limit(most);
        let excess = state.heap.stats(&state.timeline).reserved_bytes.saturating_sub(most);
        drop(state);
        if excess > 0
            && let Err(error) = self.release_idle(u64::MAX, &mut Duration::default())
        {
            tracing::warn!(%error, "could not give back the pages beyond a new limit");
        }
    }

    pub fn record_history(&self, max_events: Option<usize>, backtraces: bool) {
        self.backtraces.store(backtraces, Relaxed);
        self.state().heap.record_history(max_events);
    }

    pub fn snapshot(&self) -> Snapshot {
        let ordinal = self.backend.device().ordinal;
        self.with_heap(|heap, timeline| {
            heap.free_pending(timeline);
            heap.snapshot(timeline, ordinal)
        })
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        self.state().heap.check()
    }
}
