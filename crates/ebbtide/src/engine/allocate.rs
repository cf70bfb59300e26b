//! Serving a request: one lock if a block is free, and otherwise the heap's advice, carried out
//! until the request is served or nothing is left.

use std::cell::Cell;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ebbtide_core::{Advice, Attempt, BlockId, Lane, PoolId, Request, Stamp};

use super::mapping::Mapped;
use super::reclaim::GRACE;
use super::{Engine, Storage, StreamState};
use crate::{Element, Error, OutOfMemory, Result, lock};

const SITES_IN_ERROR: usize = 5;
/// The longest that the host waits for a pending block where the device must not.
const HOST_TIMEOUT: Duration = Duration::from_millis(500);

thread_local! {
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

impl StreamState {
    /// Returns the block and its address.
    #[track_caller]
    #[inline(always)]
    pub fn allocate<T: Element>(self: &Arc<Self>, len: usize) -> Result<(Storage, u64)> {
        let request = self.engine.request::<T>(self.lane, len)?;
        if self.may_capture.load(Relaxed)
            && let Some(capture) = self.current_capture()?
        {
            return Ok(self.own(capture.allocate(request)?));
        }
        let mut state = self.engine.state();
        if let Some((block, address)) = state.heap.allocate(&request) {
            return Ok((Storage::new(&mut state, self, block), address));
        }
        drop(state);
        Ok(self.own(self.engine.allocate_slowly(&request, Some(self))?))
    }

    #[inline]
    pub(super) fn own(self: &Arc<Self>, (block, address): (BlockId, u64)) -> (Storage, u64) {
        (Storage::new(&mut self.engine.state(), self, block), address)
    }
}

impl Engine {
    #[track_caller]
    #[inline]
    pub(super) fn request<T: Element>(&self, lane: Lane, len: usize) -> Result<Request> {
        #[cold]
        fn overflow(len: usize, name: &str) -> Error {
            Error::InvalidArgument(format!("the size of {len} {name} elements overflows"))
        }
        let requested = (len as u64).checked_mul(size_of::<T>() as u64);
        // Leaves room to add sizes up without overflow.
        let requested = requested.filter(|&bytes| bytes < 1 << 62);
        match requested.zip(requested.and_then(|bytes| self.rounding.apply(bytes))) {
            Some((requested, bytes)) => {
                Ok(Request { lane, bytes, requested, origin: self.origin(Location::caller()) })
            }
            None => Err(overflow(len, T::DTYPE.name())),
        }
    }

    /// Serves a request. `waiter` is the stream to give waits to, if it can take them.
    #[cold]
    pub(super) fn allocate_slowly(
        &self,
        request: &Request,
        waiter: Option<&StreamState>,
    ) -> Result<(BlockId, u64)> {
        let mut swept = false;
        loop {
            if let Some(served) = self.follow_advice(request, waiter)? {
                return Ok(served);
            }
            if !std::mem::replace(&mut swept, true) {
                // With no waits on the device, only this can reach what other streams hold.
                let only_way = waiter.is_some_and(StreamState::is_for_untracked_use);
                self.sweep(if only_way { self.settings.deadline } else { GRACE })?;
            } else if !self.evict(request.bytes) {
                return Err(self.out_of_memory(request));
            }
        }
    }

    fn follow_advice(
        &self,
        request: &Request,
        waiter: Option<&StreamState>,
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
    fn wait_to_reuse(&self, stream: &StreamState, work: Stamp) -> Result<bool> {
        if !stream.is_for_untracked_use() {
            stream.order_after(work)?;
            tracing::trace!("inserted a wait to reuse a block");
            self.state().heap.count_inserted_wait();
            return Ok(true);
        }
        // The work may be a receive whose sender waits for this thread. That costs one wait.
        let given_up_on = *lock(&stream.given_up_on);
        if given_up_on.is_some_and(|work| !self.state().heap.timeline.seen(work)) {
            return Ok(false);
        }
        let finished = self.finishes(work, HOST_TIMEOUT)?;
        *lock(&stream.given_up_on) = (!finished).then_some(work);
        Ok(finished)
    }

    #[track_caller]
    pub fn reserve_default(&self, bytes: u64) -> Result<()> {
        self.reserve(PoolId::DEFAULT, bytes)?;
        self.state().heap.want(bytes);
        Ok(())
    }

    /// Grows a pool to `bytes`, at the cost of other pools' idle pages if need be.
    #[track_caller]
    pub(super) fn reserve(&self, pool: PoolId, bytes: u64) -> Result<()> {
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
    pub(super) fn pool_out_of_memory(&self, pool: PoolId, bytes: u64) -> Error {
        let (lane, origin) = (self.state().heap.lane(pool, None), self.origin(Location::caller()));
        self.out_of_memory(&Request { lane, bytes, requested: bytes, origin })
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
        let (device, device_free_bytes) = (self.backend.device(), self.backend_free());
        let hook = lock(&self.hooks).out_of_memory.clone();
        let mut state = self.state();
        let heap = &mut state.heap;
        heap.count_out_of_memory(request, device_free_bytes);
        let (stats, (pool, cap)) = (heap.stats(), heap.describe(request.lane));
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
