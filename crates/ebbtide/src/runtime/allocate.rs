//! The slow path: carrying out the heap's advice until a request is served or nothing is left.

use std::cell::Cell;
use std::panic::Location;
use std::time::{Duration, Instant};

use ebbtide_core::{Advice, Attempt, BlockId, Growth, PoolId, Request, Stamp};

use super::Shared;
use super::reclaim::GRACE;
use crate::{Error, OutOfMemory, Result, Stream, lock};

/// Growth from this size up asks the device first, so that a request which cannot fit does not
/// take all that is left before it fails.
const ASK_FIRST_BYTES: u64 = 1 << 30;
const SITES_IN_ERROR: usize = 5;
/// The longest that the host waits for a pending block where the device must not.
const HOST_PATIENCE: Duration = Duration::from_millis(500);

thread_local! {
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

enum Mapped {
    Whole(Growth),
    /// The growth was abandoned; the device has at most this much room.
    DeviceFull(u64),
}

impl Shared {
    /// Serves a request. `waiter` is the stream to give waits to, if it can take them.
    #[cold]
    pub fn allocate_slowly(
        &self,
        request: &Request,
        waiter: Option<&Stream>,
    ) -> Result<(BlockId, u64)> {
        let mut swept = false;
        loop {
            if let Some(served) = self.follow_advice(request, waiter)? {
                return Ok(served);
            }
            if !std::mem::replace(&mut swept, true) {
                // With no waits on the device, only this can reach what other streams hold.
                let only_way = waiter.is_some_and(Stream::is_for_untracked_use);
                self.sweep(if only_way { self.settings.deadline } else { GRACE })?;
            } else if !self.evict(request.bytes) {
                return Err(self.out_of_memory(request));
            }
        }
    }

    fn follow_advice(
        &self,
        request: &Request,
        waiter: Option<&Stream>,
    ) -> Result<Option<(BlockId, u64)>> {
        let mut attempt = Attempt::default();
        attempt.cannot_wait = waiter.is_none();
        let (mut waiting_since, mut drained) = (None, false);
        loop {
            let advice = self.state().heap.advise(request, &mut attempt)?;
            match advice {
                Advice::Done(block, address) => return Ok(Some((block, address))),
                Advice::Poll(work) => self.poll(&work, Duration::ZERO)?,
                Advice::Wait(stamp) => match waiter.map(|waiter| self.wait_to_reuse(waiter, stamp))
                {
                    Some(Ok(true)) => {}
                    None | Some(Ok(false) | Err(Error::Capture(_))) => attempt.cannot_wait = true,
                    Some(Err(error)) => return Err(error),
                },
                Advice::Grow(growth) => match self.map(growth)? {
                    Mapped::Whole(growth) => {
                        let served = self.state().heap.commit_and_allocate(growth, request);
                        self.tidy();
                        return Ok(Some(served));
                    }
                    Mapped::DeviceFull(room) => attempt.device_room = room,
                },
                Advice::Later => {
                    let since = *waiting_since.get_or_insert_with(Instant::now);
                    if since.elapsed() > self.settings.shutdown_deadline {
                        return Ok(None);
                    }
                    std::thread::sleep(Duration::from_micros(50));
                }
                // The host is many times the device's size ahead; only its catching up can help.
                Advice::OutOfAddresses if !std::mem::replace(&mut drained, true) => {
                    self.sweep(self.settings.deadline)?;
                }
                Advice::OutOfAddresses | Advice::Exhausted => return Ok(None),
            }
        }
    }

    /// Orders `stream` after work that holds a block back, and says whether it could.
    fn wait_to_reuse(&self, stream: &Stream, work: Stamp) -> Result<bool> {
        if !stream.is_for_untracked_use() {
            stream.order_after(work)?;
            tracing::trace!("inserted a wait to reuse a block");
            self.state().heap.count_inserted_wait();
            return Ok(true);
        }
        // The work may be a receive whose sender waits for this thread. That costs one wait.
        let given_up_on = *lock(&stream.inner.given_up_on);
        if given_up_on.is_some_and(|work| !self.state().heap.timeline.seen(work)) {
            return Ok(false);
        }
        let finished = self.finishes(work, HOST_PATIENCE)?;
        *lock(&stream.inner.given_up_on) = (!finished).then_some(work);
        Ok(finished)
    }

    /// Grows a pool to `bytes`, at the cost of other pools' idle pages if need be.
    #[track_caller]
    pub fn reserve(&self, pool: PoolId, bytes: u64) -> Result<()> {
        for last_try in [false, true] {
            let plan = self.state().heap.plan_reserve(pool, bytes);
            match plan {
                Ok(None) => return Ok(()),
                Ok(Some(growth)) => {
                    if let Mapped::Whole(growth) = self.map(growth)? {
                        self.state().heap.commit(growth);
                        return Ok(());
                    }
                }
                Err(_) => {}
            }
            if last_try || !self.state().heap.could_reserve(pool, bytes) {
                break;
            }
            self.release_idle(u64::MAX)?;
        }
        Err(self.pool_out_of_memory(pool, bytes))
    }

    #[track_caller]
    pub fn pool_out_of_memory(&self, pool: PoolId, bytes: u64) -> Error {
        let (lane, origin) = (self.state().heap.lane(pool, None), self.origin(Location::caller()));
        self.out_of_memory(&Request { lane, bytes, requested: bytes, origin })
    }

    /// Maps all of a growth's pages, or abandons it.
    fn map(&self, mut growth: Growth) -> Result<Mapped> {
        let (bytes, new_bytes) = (growth.bytes(), growth.new_bytes());
        let _span =
            tracing::debug_span!("grow", new_bytes, moved_bytes = bytes - new_bytes).entered();
        let mut mapped = 0;
        let outcome = self.map_pages(&mut growth, &mut mapped);
        if let Ok(None) = outcome {
            return Ok(Mapped::Whole(growth));
        }
        let created = growth.pages.iter().filter(|page| page.is_new());
        let created: Vec<_> = created.filter_map(|page| page.handle).collect();
        self.state().heap.abandon(growth, mapped);
        // Whatever cannot be undone now stays listed, and the next trim tries again.
        let _ = self.unmap_retired();
        for page in created {
            let _ = self.release_page(page);
        }
        let room = outcome?.unwrap_or(0);
        Ok(Mapped::DeviceFull(room.min(self.backend.free_bytes()?)))
    }

    /// Returns a bound on the device's room if it is full.
    fn map_pages(&self, growth: &mut Growth, mapped: &mut usize) -> Result<Option<u64>> {
        let new_bytes = growth.new_bytes();
        if new_bytes >= ASK_FIRST_BYTES && self.backend.free_bytes()? < new_bytes {
            return Ok(Some(new_bytes - 1));
        }
        let mut created = 0;
        for page in &mut growth.pages {
            if page.is_new() {
                page.handle = self.backend.create_page(page.bytes, growth.exportable)?;
                created += page.bytes;
            }
            let Some(handle) = page.handle else { return Ok(Some(created - 1)) };
            self.backend.map(page.address, page.bytes, handle)?;
            *mapped += 1;
        }
        self.backend.grant_access(growth.pages[0].address, growth.bytes()).map(|()| None)
    }

    /// Asks the application for memory, and says whether that changed anything.
    fn evict(&self, bytes: u64) -> bool {
        let Some(evict) = lock(&self.hooks).evict.clone() else { return false };
        let progress = || {
            let device_free = self.backend_free();
            let stats = self.state().heap.stats();
            (stats.live_bytes, stats.reserved_bytes, device_free)
        };
        let _span = tracing::debug_span!("evict", bytes).entered();
        let before = progress();
        outside_hooks(|| evict(bytes)) == Some(true) && progress() != before
    }

    fn backend_free(&self) -> u64 {
        self.backend.free_bytes().unwrap_or(0)
    }

    fn out_of_memory(&self, request: &Request) -> Error {
        let device_free_bytes = self.backend_free();
        let hook = lock(&self.hooks).out_of_memory.clone();
        let mut state = self.state();
        let heap = &mut state.heap;
        heap.count_out_of_memory(request, device_free_bytes);
        let (stats, (pool, cap)) = (heap.stats(), heap.describe(request.lane));
        let device = self.backend.device();
        let report = OutOfMemory {
            requested_bytes: request.requested,
            pool: pool.to_owned(),
            pool_cap: Some(cap).filter(|&cap| cap < u64::MAX),
            limit: self.settings.limit,
            stats,
            device_free_bytes,
            outside_bytes: device
                .total_bytes
                .saturating_sub(device_free_bytes + stats.reserved_bytes),
            largest: heap.usage().into_iter().take(SITES_IN_ERROR).collect(),
        };
        let snapshot = hook.is_some().then(|| heap.snapshot(device.ordinal));
        drop(state);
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
