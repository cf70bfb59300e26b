//! One stream's share of a pool that the application's own graphs refer to.

use std::panic::Location;
use std::sync::Arc;

use ebbtide_core::{ListId, PoolSpec, Request};

use super::pools::OpenPool;
use super::{State, Storage, StreamState};
use crate::{Error, Result};

/// A fixed pool with one stream. That stream has an identity that nothing else allocates under, and
/// its fences cover the whole device, so no other request follows the pool's work by accident.
pub(crate) struct Silo {
    open: OpenPool,
    list: ListId,
    pub stream: Arc<StreamState>,
}

impl Silo {
    /// `name` is given the number of the silo's stream.
    pub fn new(stream: &StreamState, name: impl FnOnce(u64) -> String) -> Self {
        let stream = stream.for_untracked_use();
        let name = name(stream.serial);
        let spec = PoolSpec { name, cap: u64::MAX, fixed: true, ..PoolSpec::default() };
        let open = OpenPool::new(&stream.engine, spec);
        let list = stream.engine.state().heap.list(open.id, Some(stream.id));
        Self { open, list, stream }
    }

    #[track_caller]
    fn request(&self, len: usize) -> Result<Request> {
        let engine = &self.open.engine;
        let (requested, bytes) = engine.sizes::<u8>(len)?;
        Ok(Request { list: self.list, bytes, requested, origin: engine.origin(Location::caller()) })
    }

    #[track_caller]
    pub fn allocate(&self, len: usize) -> Result<(Storage, u64)> {
        let (engine, request) = (&self.open.engine, self.request(len)?);
        let at_hand = engine.with_heap(|heap, timeline| {
            heap.hold_each_view_once(self.open.id);
            heap.allocate(timeline, &request)
        });
        let slowly = || engine.allocate_slowly(&request, Some(&self.stream));
        let (block, address) = self.stream.own(at_hand.map_or_else(slowly, Ok)?);
        Ok((Storage::new(&self.stream, block), address))
    }

    #[track_caller]
    pub fn allocate_at(&self, address: u64, len: usize) -> Result<(Storage, u64)> {
        let (engine, request) = (&self.open.engine, self.request(len)?);
        let block =
            engine.with_heap(|heap, timeline| heap.allocate_at(timeline, &request, address));
        let taken = || Error::Unavailable(format!("the {len} bytes at {address:#x} are not free"));
        let (block, address) = self.stream.own((block.ok_or_else(taken)?, address));
        Ok((Storage::new(&self.stream, block), address))
    }

    pub fn live(&self) -> Vec<(u64, u64)> {
        self.open.engine.state().heap.live_in(self.open.id)
    }

    pub fn may_hold_back(&self) -> bool {
        let State { heap, tracker, .. } = &*self.open.engine.state();
        heap.may_hold_back(tracker, self.open.id)
    }
}

impl Drop for Silo {
    fn drop(&mut self) {
        let (pool, stream) = (self.open.id, self.stream.id);
        self.open.engine.with_heap(|heap, timeline| heap.unfix(timeline, pool, stream));
    }
}
