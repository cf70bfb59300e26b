//! Giving a growable buffer memory, and taking it away.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_core::{AccessKind, BlockId, Mapping, Request, Slice, Step};

use super::allocate::await_others;
use super::mapping::Mapped;
use super::pressure::Squeeze;
use super::reclaim::GRACE;
use super::{Engine, State, Storage, StreamState};
use crate::out_of_memory::Size;
use crate::{Element, Error, Result};

impl StreamState {
    /// Returns a block that has no memory, and its address.
    #[track_caller]
    pub fn reserve_addresses<T: Element>(self: &Arc<Self>, len: usize) -> Result<(Storage, u64)> {
        let (engine, (requested, bytes)) = (&self.engine, self.engine.sizes::<T>(len)?);
        let request = Request {
            list: self.list,
            bytes,
            requested,
            origin: engine.origin(Location::caller()),
        };
        let add = || engine.with_heap(|heap, timeline| heap.add_region(timeline, &request));
        let added = match add() {
            None => engine.free_addresses().map(|()| add())?,
            added => added,
        };
        let (block, address) = self.own(added.ok_or_else(|| {
            let (wanted, all) =
                (Size(requested), Size(engine.addresses.end - engine.addresses.start));
            Error::InvalidArgument(format!(
                "the runtime's {all} of addresses have no run of {wanted} left"
            ))
        })?);
        Ok((Storage::new(self, block), address))
    }

    /// This is the stream that reserved the slice's buffer. If it fails, nothing has changed.
    pub fn commit(&self, slice: Slice) -> Result<()> {
        let engine = &self.engine;
        let outcome = engine.map_slice(slice);
        if outcome.is_err() {
            let State { heap, timeline, tracker, .. } = &mut *engine.state();
            heap.drop_uncommitted(timeline, tracker, slice, Some(timeline.now(self.id)));
        }
        engine.tidy();
        outcome
    }

    /// This is the stream that reserved the slice's buffer.
    pub fn release(&self, slice: Slice) -> Result<()> {
        let mut since = None;
        loop {
            let mut state = self.engine.state();
            let State { heap, timeline, tracker, .. } = &mut *state;
            // A launch that has found the memory there must be queued before it can go.
            if !tracker.is_contended(slice, AccessKind::Write) {
                heap.release(timeline, tracker, slice, timeline.now(self.id));
                drop(state);
                self.engine.tidy();
                return Ok(());
            }
            drop(state);
            if !await_others(&mut since) {
                return Err(Error::Unavailable("a graph's launch is still using the range".into()));
            }
        }
    }
}

impl Engine {
    /// The size of a growable buffer's pages, and the bytes of those that it uses.
    pub fn region_bytes(&self, block: BlockId) -> (u64, u64) {
        self.state().heap.region_bytes(block)
    }

    /// Lets go of the addresses that dropped growable buffers and idle views still hold.
    fn free_addresses(&self) -> Result<()> {
        self.sweep(GRACE, &mut Duration::default())?;
        self.unmap_idle_views(true, Duration::ZERO)?;
        self.await_page_changes();
        Ok(())
    }

    fn map_slice(&self, slice: Slice) -> Result<()> {
        let (mut squeeze, mut waiting_since) = (Squeeze::default(), None);
        let (mut reached, mut mapped): (_, Option<Mapping>) = (0, None);
        let request = self.state().heap.request_to_commit(slice);
        // No callback can shrink this buffer, which the caller has to itself.
        let whole = self.region_bytes(slice.block).1 + request.bytes;
        loop {
            // Under one lock, so that no other thread gives the new pages back first.
            let step = self.with_heap(|heap, timeline| {
                mapped.take().map(|mapping| heap.commit(timeline, mapping, &request));
                heap.next_step_to_commit(timeline, slice, &mut reached)
            });
            match step {
                None => return Ok(()),
                Some(Step::Map(mapping)) => {
                    if let Mapped::Whole(mapping) = self.map(mapping)? {
                        mapped = Some(mapping);
                        continue;
                    }
                }
                // A page that was here is on its way out.
                Some(Step::Later) if await_others(&mut waiting_since) => {
                    self.retry_refused()?;
                    continue;
                }
                Some(_) => {}
            }
            let missing = self.state().heap.request_to_commit(slice);
            let could_fit = whole <= self.state().heap.policy.limit;
            if !(could_fit && self.make_room_at_driver(&missing, &mut squeeze)?) {
                return Err(self.out_of_memory(&request));
            }
        }
    }
}
