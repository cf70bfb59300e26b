//! A request that does not fit: the waits and callbacks that may make room, and the error.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_core::{PoolId, PressureCause, Request};

use super::reclaim::GRACE;
use super::{Engine, State};
use crate::{Error, OutOfMemory, Pressure, Result, Snapshot, Trimmed, lock};

const SITES_IN_ERROR: usize = 5;
/// How long callbacks may go on saying that they helped while nothing is freed.
const FRUITLESS_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) type EvictionHook = Arc<dyn Fn(&Pressure) -> bool + Send + Sync>;
type OutOfMemoryHook = Arc<dyn Fn(&OutOfMemory, &Snapshot) + Send + Sync>;

#[derive(Default)]
pub(super) struct Hooks {
    /// Oldest first, each with its number and the pool at whose cap it can help.
    evictors: Vec<(u64, Option<PoolId>, EvictionHook)>,
    evictors_added: u64,
    /// Asked last, and at any pool's cap, since nothing says where its buffers lie.
    on_pressure: Option<EvictionHook>,
    out_of_memory: Option<OutOfMemoryHook>,
}

/// What a thread's requests do when they do not fit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Manner {
    Usual,
    /// A hook that allocates must not recurse.
    InHook,
    /// No hook, no long wait and no report.
    Trying,
}

thread_local! {
    static MANNER: Cell<Manner> = const { Cell::new(Manner::Usual) };
}

/// Restores the thread's earlier manner when it is dropped.
pub(crate) struct Scope(Manner);

impl Scope {
    pub fn trying() -> Self {
        Self(MANNER.replace(Manner::Trying))
    }

    fn in_hook() -> Self {
        Self(MANNER.replace(Manner::InHook))
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        MANNER.set(self.0);
    }
}

/// One request's efforts to make room.
#[derive(Default)]
pub(super) struct Squeeze {
    began: Option<Instant>,
    /// The count of frees, and since when it has stood there.
    frees: Option<(u64, Instant)>,
    waited: Duration,
    pub waited_for_deregistering: Duration,
    is_last_try: bool,
    has_trimmed: bool,
}

impl Engine {
    /// Returns the number that removes it.
    pub fn add_evictor(&self, pool: Option<PoolId>, evict: EvictionHook) -> u64 {
        let hooks = &mut *lock(&self.hooks);
        hooks.evictors_added += 1;
        hooks.evictors.push((hooks.evictors_added, pool, evict));
        hooks.evictors_added
    }

    pub fn remove_evictor(&self, number: u64) {
        let removed = lock(&self.hooks).evictors.extract_if(.., |known| known.0 == number).next();
        drop(removed);
    }

    pub fn on_pressure(&self, evict: EvictionHook) {
        let replaced = lock(&self.hooks).on_pressure.replace(evict);
        drop(replaced);
    }

    pub fn on_out_of_memory(&self, report: OutOfMemoryHook) {
        let replaced = lock(&self.hooks).out_of_memory.replace(report);
        drop(replaced);
    }

    /// Does the next thing that could make room, and says whether to try the request again. One
    /// that `waits_on_host` has no stream to order behind the work that holds memory back.
    pub(super) fn make_room(
        &self,
        request: &Request,
        squeeze: &mut Squeeze,
        waits_on_host: bool,
    ) -> Result<bool> {
        let (began, device_free) =
            (*squeeze.began.get_or_insert_with(Instant::now), self.backend_free());
        let shortage = self.state().heap.shortage(request, device_free);
        let Some((cause, shortfall)) = shortage.filter(|_| MANNER.get() != Manner::Trying) else {
            return Ok(false);
        };
        let left = self.settings.deadline.saturating_sub(squeeze.waited);
        if shortfall == 0 && !left.is_zero() && self.has_work_to_wait_for(waits_on_host) {
            // In growing steps, since only some of that work may need to end.
            let step = squeeze.waited.max(GRACE).min(left);
            squeeze.waited += step;
            return self.sweep(step, &mut squeeze.waited_for_deregistering).map(|_| true);
        }

        let frees = self.stats().frees;
        let standing = squeeze.frees.filter(|known| known.0 == frees);
        let (_, since) = *squeeze.frees.insert(standing.unwrap_or((frees, Instant::now())));
        if MANNER.get() == Manner::InHook
            || since.elapsed() > FRUITLESS_TIMEOUT
            || began.elapsed() > self.settings.deadline + squeeze.waited
        {
            return Ok(false);
        }
        match self.evict(request, cause, shortfall) {
            None => Ok(false),
            // Another thread's callback may have dropped the last of what could go.
            Some(false) => Ok(!std::mem::replace(&mut squeeze.is_last_try, true)),
            Some(true) => {
                squeeze.is_last_try = false;
                self.state().heap.count_eviction();
                // A dropped graph or pool frees nothing until its pages have been let go.
                self.sweep(GRACE, &mut squeeze.waited_for_deregistering).map(|_| true)
            }
        }
    }

    /// Whether memory is held back by work that only the host can wait for. A growable buffer's
    /// released pages go through the driver, so no stream can. A send or a receive does not count,
    /// since its peer may be waiting for this thread.
    fn has_work_to_wait_for(&self, waits_on_host: bool) -> bool {
        self.with_heap(|heap, timeline| {
            let work = match waits_on_host {
                true => heap.unfinished(timeline),
                false => heap.released_pages_work(timeline),
            };
            work.into_iter().any(|work| !timeline.is_behind_transfer(None, work))
        })
    }

    /// As [`Engine::make_room`], for a request that only new pages can serve.
    pub(super) fn make_room_at_driver(
        &self,
        request: &Request,
        squeeze: &mut Squeeze,
    ) -> Result<bool> {
        let is_first = !std::mem::replace(&mut squeeze.has_trimmed, true);
        let could_fit = request.bytes <= self.state().heap.policy.limit;
        if !(could_fit && (is_first || self.make_room(request, squeeze, true)?)) {
            return Ok(false);
        }
        self.release_idle(u64::MAX, &mut squeeze.waited_for_deregistering)?;
        self.await_page_changes();
        Ok(true)
    }

    /// Asks each callback in turn, until one has dropped something. `None` if none can help.
    fn evict(&self, request: &Request, cause: PressureCause, shortfall: u64) -> Option<bool> {
        let (id, pool) = self.with_heap(|heap, _| {
            (heap.pool_of_list(request.list), heap.spec_of(request.list).name.clone())
        });
        let helpers: Vec<_> = {
            let Hooks { evictors, on_pressure, .. } = &*lock(&self.hooks);
            let can_help = |pool| cause != PressureCause::PoolCap || pool == Some(id);
            let evictors = evictors.iter().filter(|known| can_help(known.1)).map(|known| &known.2);
            evictors.chain(on_pressure).cloned().collect()
        };
        // Free bytes that are no use, as in a graph's pool, leave a request short all the same.
        let least = request.bytes.min(self.backend.device().granularity);
        let shortfall_bytes = if shortfall == 0 { least } else { shortfall };
        let pressure = Pressure { pool, cause, requested_bytes: request.bytes, shortfall_bytes };
        let _span = tracing::debug_span!("evict", bytes = request.bytes).entered();
        let _scope = Scope::in_hook();
        (!helpers.is_empty()).then(|| helpers.iter().any(|evict| evict(&pressure)))
    }

    fn backend_free(&self) -> u64 {
        self.backend.free_bytes().unwrap_or(0)
    }

    pub(super) fn out_of_memory(&self, request: &Request) -> Error {
        let (device, device_free_bytes) = (self.backend.device(), self.backend_free());
        let (manner, hook) = (MANNER.get(), lock(&self.hooks).out_of_memory.clone());
        let hook = hook.filter(|_| manner == Manner::Usual);
        let mut state = self.state();
        let State { heap, timeline, limit, .. } = &mut *state;
        let (mut kept, mut largest) = (Trimmed::default(), Vec::new());
        if manner != Manner::Trying {
            heap.count_out_of_memory(timeline, request, device_free_bytes);
            kept = heap.explain_kept(timeline).0;
            largest.extend(heap.usage().into_iter().take(SITES_IN_ERROR));
        }
        let (stats, pool) = (heap.stats(timeline), heap.spec_of(request.list));
        let report = OutOfMemory {
            requested_bytes: request.requested,
            pool: pool.name.clone(),
            pool_cap: Some(pool.cap).filter(|&cap| cap < u64::MAX),
            limit: *limit,
            stats,
            device_free_bytes,
            outside_bytes: (device.total_bytes)
                .saturating_sub(device_free_bytes + stats.reserved_bytes),
            largest,
            kept,
            on_host: false,
        };
        let snapshot = hook.is_some().then(|| heap.snapshot(timeline, device.ordinal));
        drop(state);
        if manner != Manner::Trying {
            tracing::warn!("{report}");
        }
        if let Some((hook, snapshot)) = hook.zip(snapshot) {
            let _scope = Scope::in_hook();
            hook(&report, &snapshot);
        }
        Error::OutOfMemory(Box::new(report))
    }
}
