//! Pinned host memory: getting slabs from the driver, and letting the host at a buffer's bytes.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_core::{AccessKind, BlockId, PoolId, Request, Rounding, Slice};

use super::allocate::await_others;
use super::reclaim::GRACE;
use super::{Engine, State};
use crate::{Element, Error, OutOfMemory, Result};

/// The ownership of a pinned block.
pub(crate) struct PinnedBlock {
    pub engine: Arc<Engine>,
    pub block: BlockId,
    pub address: u64,
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        let State { heap, timeline, tracker, .. } = &mut *self.engine.state();
        heap.free_pinned(timeline, tracker, self.block);
    }
}

impl Engine {
    #[track_caller]
    pub fn allocate_pinned<T: Element>(self: &Arc<Self>, len: usize) -> Result<PinnedBlock> {
        let (requested, origin) = (self.sizes::<T>(len)?.0, self.origin(Location::caller()));
        let bytes = Rounding { multiple: 1, divisions: None }.apply(requested).unwrap_or(u64::MAX);
        let (mut has_polled, mut waited) = (false, Duration::ZERO);
        let (mut new_slab, mut waiting_since) = (None, None);
        loop {
            // Under one lock, so that no other thread takes the new slab or gives it back first.
            let mut state = self.state();
            let State { heap, timeline, slabs, .. } = &mut *state;
            if let Some((slab @ (address, _), size)) = new_slab.take() {
                heap.end_slab(Some(address), size);
                slabs.extend([slab]);
            }
            let list = heap.list(PoolId::DEFAULT, None);
            let request = Request { list, bytes, requested, origin: origin.clone() };
            if let Some((block, address)) = heap.allocate_pinned(timeline, &request) {
                return Ok(PinnedBlock { engine: self.clone(), block, address });
            }
            let copies = heap.pinned_work(timeline);
            if !std::mem::replace(&mut has_polled, true) && !copies.is_empty() {
                drop(state);
                self.poll(&copies, Duration::ZERO)?;
                continue;
            }
            // Only now, since the default takes a system call.
            let limit = self.host_limit();
            let (size, is_changing) = (heap.begin_slab(bytes, limit), heap.slabs_are_coming());
            let could_fit = bytes <= limit.saturating_sub(heap.stats(timeline).host_live_bytes);
            drop(state);
            if let Some(size) = size {
                let slab = self.backend.allocate_pinned(size);
                new_slab =
                    Some((slab.inspect_err(|_| self.state().heap.end_slab(None, size))?, size));
                continue;
            }
            if could_fit && is_changing && await_others(&mut waiting_since) {
                continue;
            }
            let step = waited.max(GRACE).min(self.settings.deadline.saturating_sub(waited));
            let is_first = waited.is_zero();
            waited += step;
            // Another thread may give idle slabs back first, so there is always a second look.
            let may_wait = is_first || !copies.is_empty() && !step.is_zero();
            if !(could_fit && (self.release_idle_slabs(step)? || may_wait)) {
                let report = OutOfMemory::on_host(requested, limit, self.stats());
                return Err(Error::OutOfMemory(Box::new(report)));
            }
        }
    }

    fn host_limit(&self) -> u64 {
        self.settings.host_limit.unwrap_or_else(|| crate::backend::host::physical_bytes() / 2)
    }

    /// Gives copies `timeout` to finish, and says whether any slab was then idle.
    pub(super) fn release_idle_slabs(&self, timeout: Duration) -> Result<bool> {
        self.poll(&self.with_heap(|heap, timeline| heap.pinned_work(timeline)), timeout)?;
        let idle: Vec<_> = {
            let State { heap, timeline, slabs, .. } = &mut *self.state();
            heap.take_idle_slabs(timeline).iter().map(|address| slabs.remove(address)).collect()
        };
        Ok(!idle.is_empty())
    }

    /// Waits for the copies that conflict with the host's own access to a pinned slice, and fails
    /// if what they brought may come from a collective that did not succeed.
    pub fn await_copies(&self, slice: Slice, kind: AccessKind) -> Result<()> {
        let (writes, uses): (Vec<_>, Vec<_>) = {
            let State { heap, timeline, tracker, .. } = &mut *self.state();
            heap.track(tracker, slice.block)?;
            let uses = tracker.last_uses(timeline, slice).filter(|_| kind == AccessKind::Write);
            (tracker.writes(slice).collect(), uses.collect())
        };
        let what = "a copy to or from a host buffer";
        writes.iter().chain(&uses).try_for_each(|&work| self.wait_on_host(work, what))?;
        if self.has_failures() {
            let State { tracker, failures, .. } = &mut *self.state();
            failures.mark_followers(tracker, slice);
            writes.iter().try_for_each(|&work| failures.check_work(work))?;
        }
        self.backend.announce_on_host(slice.start, slice.end - slice.start, kind);
        self.check_contents(slice)
    }
}
