//! Serving a request: one lock if a block is free, and otherwise the planner's steps, carried out
//! until the request is served or nothing is left.

use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_core::{Attempt, BlockId, Mapping, PoolId, Request, Stamp, Step};

use super::mapping::Mapped;
use super::pressure::Squeeze;
use super::reclaim::GRACE;
use super::storage::Counted;
use super::{Engine, State, Storage, StreamState};
use crate::{Element, Error, Result, lock};

/// The longest that the host waits for a pending block where the device must not.
const HOST_TIMEOUT: Duration = Duration::from_millis(500);
/// The longest that a request waits for other threads' calls to the driver.
const OTHERS_TIMEOUT: Duration = Duration::from_secs(10);

impl StreamState {
    /// Returns the block and its address.
    #[track_caller]
    #[inline(always)]
    pub fn allocate<T: Element>(self: &Arc<Self>, len: usize) -> Result<(Storage, u64)> {
        let (engine, (requested, bytes)) = (&self.engine, self.engine.sizes::<T>(len)?);
        let origin = engine.origin(Location::caller());
        let request = Request { list: self.list, bytes, requested, origin };
        // The paths meet in plain numbers. Copying larger values out of a `Result` stalls the CPU.
        let (block, address) = 'served: {
            if let Some(capture) = self.current_capture()? {
                break 'served self.own(capture.allocate(request, self)?);
            }
            {
                let state = &mut *engine.state();
                if let Some((block, address)) = state.heap.allocate(&state.timeline, &request) {
                    break 'served (Storage::count(state, self, block), address);
                }
            }
            self.own(engine.allocate_slowly(&request, Some(self))?)
        };
        Ok((Storage::new(self, block), address))
    }

    #[inline]
    pub(super) fn own(self: &Arc<Self>, (block, address): (BlockId, u64)) -> (Counted, u64) {
        (Storage::count(&mut self.engine.state(), self, block), address)
    }
}

impl Engine {
    /// The bytes of `len` elements, and those of their block.
    #[inline]
    pub fn sizes<T: Element>(&self, len: usize) -> Result<(u64, u64)> {
        #[cold]
        fn overflow(len: usize, name: &str) -> Error {
            Error::InvalidArgument(format!("the size of {len} {name} elements overflows"))
        }
        let requested = (len as u64).checked_mul(size_of::<T>() as u64);
        // Leaves room to add sizes up without overflow.
        let requested = requested.filter(|&bytes| bytes < 1 << 62);
        let sizes = requested.zip(requested.and_then(|bytes| self.rounding.apply(bytes)));
        sizes.ok_or_else(|| overflow(len, T::DTYPE.name()))
    }

    /// Serves a request. `waiter` is the stream to give waits to, if it can take them.
    #[cold]
    pub(super) fn allocate_slowly(
        &self,
        request: &Request,
        waiter: Option<&StreamState>,
    ) -> Result<(BlockId, u64)> {
        let (mut attempt, mut waiting_since) = (Attempt::default(), None);
        let mut squeeze = Squeeze::default();
        let (mut mapped, mut has_mapped): (Option<Mapping>, _) = (None, false);
        loop {
            attempt.cannot_wait |= waiter.is_none();
            let step = {
                // Under one lock, so that no other thread takes the new pages first.
                let State { heap, timeline, .. } = &mut *self.state();
                match mapped.take().and_then(|mapping| heap.commit(timeline, mapping, request)) {
                    Some((block, address)) => Step::Done(block, address),
                    None => heap.next_step(timeline, request, &mut attempt)?,
                }
            };
            match step {
                Step::Done(block, address) => {
                    if has_mapped {
                        self.tidy();
                    }
                    return Ok((block, address));
                }
                Step::Poll(work) => self.poll(&work, Duration::ZERO)?,
                Step::Wait(work) => {
                    attempt.cannot_wait = !waiter.map_or(Ok(false), |on| on.wait_to_reuse(work))?;
                }
                Step::Map(mapping) => match self.map(mapping)? {
                    Mapped::Whole(mapping) => (mapped, has_mapped) = (Some(mapping), true),
                    Mapped::DeviceFull(room) => attempt.device_room = Some(room),
                },
                Step::FreeAddresses => self.unmap_idle_views(true, self.settings.deadline)?,
                Step::Later => attempt.cannot_await_others = !await_others(&mut waiting_since),
                Step::Sweep => {
                    self.sweep(self.sweep_timeout(waiter), &mut squeeze.waited_for_deregistering)?;
                    self.make_room_under_cap(request)?;
                }
                Step::Evict if self.make_room(request, &mut squeeze, waiter.is_none())? => {}
                Step::Evict => return Err(self.out_of_memory(request)),
            }
        }
    }

    /// Pages change pool only whole, so those too large for a cap must go through the driver.
    fn make_room_under_cap(&self, request: &Request) -> Result<()> {
        let ops = self.with_heap(|heap, timeline| heap.take_page_beyond_cap(timeline, request));
        self.unmap(ops).map(drop)
    }

    /// With no waits on the device, only a sweep can reach what other streams hold.
    fn sweep_timeout(&self, waiter: Option<&StreamState>) -> Duration {
        let only_way = waiter.is_some_and(StreamState::is_for_untracked_use);
        if only_way { self.settings.deadline } else { GRACE }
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
        let request = self.request_for_pool(pool, bytes);
        let (mut waiting_since, mut squeeze) = (None, Squeeze::default());
        loop {
            let step =
                self.with_heap(|heap, timeline| heap.next_step_to_reserve(timeline, &request));
            match step {
                None => break,
                Some(Step::Later) if await_others(&mut waiting_since) => continue,
                Some(Step::Map(mapping)) => {
                    if let Mapped::Whole(mapping) = self.map(mapping)? {
                        self.with_heap(|heap, timeline| heap.commit(timeline, mapping, &request));
                        break;
                    }
                }
                Some(_) => {}
            }
            let held = self.state().heap.pool_stats(pool).reserved_bytes;
            let missing = Request { bytes: bytes.saturating_sub(held), ..request.clone() };
            if bytes > self.state().heap.policy.limit
                || !self.make_room_at_driver(&missing, &mut squeeze)?
            {
                return Err(self.out_of_memory(&request));
            }
        }
        self.tidy();
        Ok(())
    }

    #[track_caller]
    pub(super) fn request_for_pool(&self, pool: PoolId, bytes: u64) -> Request {
        let origin = self.origin(Location::caller());
        Request { list: self.state().heap.list(pool, None), bytes, requested: bytes, origin }
    }
}

impl StreamState {
    /// Orders the stream after work that holds a block back, and says whether it could.
    fn wait_to_reuse(&self, work: Stamp) -> Result<bool> {
        let engine = &self.engine;
        if !self.is_for_untracked_use() {
            let waits = self.try_order_after(engine.state(), work)?.1.is_ok();
            if waits {
                tracing::trace!("inserted a wait to reuse a block");
                engine.state().heap.count_inserted_wait();
            }
            return Ok(waits);
        }
        // The work may be a receive whose sender waits for this thread. That costs one wait.
        let given_up_on = *lock(&self.given_up_on);
        if given_up_on.is_some_and(|work| !engine.state().timeline.seen(work)) {
            return Ok(false);
        }
        engine.poll(&[work], HOST_TIMEOUT)?;
        let finished = engine.state().timeline.seen(work);
        *lock(&self.given_up_on) = (!finished).then_some(work);
        Ok(finished)
    }
}

/// Lets other threads run for a moment, unless they have had long enough.
pub(super) fn await_others(since: &mut Option<Instant>) -> bool {
    std::thread::sleep(Duration::from_micros(50));
    since.get_or_insert_with(Instant::now).elapsed() < OTHERS_TIMEOUT
}
