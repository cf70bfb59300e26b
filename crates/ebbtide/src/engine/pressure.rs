//! A request that does not fit: the application's callbacks, and the error.

use std::cell::Cell;

use ebbtide_core::Request;

use super::reclaim::GRACE;
use super::{Engine, State};
use crate::{Error, OutOfMemory, Result, lock};

const SITES_IN_ERROR: usize = 5;

thread_local! {
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

impl Engine {
    /// Asks the application for memory, and says whether that changed anything.
    pub(super) fn evict(&self, bytes: u64) -> Result<bool> {
        let Some(evict) = lock(&self.hooks).evict.clone() else { return Ok(false) };
        let progress = || {
            let stats = self.stats();
            (stats.live_bytes, stats.reserved_bytes, self.backend_free())
        };
        let _span = tracing::debug_span!("evict", bytes).entered();
        let before = progress();
        if outside_hooks(|| evict(bytes)) != Some(true) {
            return Ok(false);
        }
        // A dropped graph or pool moves no counter until its pages have been let go.
        self.sweep(GRACE)?;
        Ok(progress() != before)
    }

    fn backend_free(&self) -> u64 {
        self.backend.free_bytes().unwrap_or(0)
    }

    pub(super) fn out_of_memory(&self, request: &Request) -> Error {
        let (device, device_free_bytes) = (self.backend.device(), self.backend_free());
        let hook = lock(&self.hooks).out_of_memory.clone();
        let (report, snapshot) = {
            let State { heap, timeline, .. } = &mut *self.state();
            heap.count_out_of_memory(timeline, request, device_free_bytes);
            let (kept, _) = heap.explain_kept(timeline);
            let (stats, pool) = (heap.stats(timeline), heap.spec_of(request.list));
            let report = OutOfMemory {
                requested_bytes: request.requested,
                pool: pool.name.clone(),
                pool_cap: Some(pool.cap).filter(|&cap| cap < u64::MAX),
                limit: self.settings.limit,
                stats,
                device_free_bytes,
                outside_bytes: device
                    .total_bytes
                    .saturating_sub(device_free_bytes + stats.reserved_bytes),
                largest: heap.usage().into_iter().take(SITES_IN_ERROR).collect(),
                kept,
            };
            (report, hook.is_some().then(|| heap.snapshot(timeline, device.ordinal)))
        };
        tracing::warn!("{report}");
        if let Some((hook, snapshot)) = hook.zip(snapshot) {
            outside_hooks(|| hook(&report, &snapshot));
        }
        Error::OutOfMemory(Box::new(report))
    }
}

/// Runs a hook, unless this thread is in one already: a hook that allocates must not recurse.
fn outside_hooks<R>(hook: impl FnOnce() -> R) -> Option<R> {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            IN_HOOK.set(false);
        }
    }
    (!IN_HOOK.replace(true)).then(|| {
        let _leave = Leave;
        hook()
    })
}
