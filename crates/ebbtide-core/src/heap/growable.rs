//! Buffers that have addresses for life, and memory only where they are committed.
//!
//! Such a buffer is a *handle*, which the tracker follows, and a pool of its own. Each page that a
//! committed byte lies in is one live block of that pool. Releasing the page drops that block with
//! the handle's last uses there, so it is pending, then free, then unmapped like any other.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Heap, Request};
use crate::blocks::{NodeId, State};
use crate::clock::Stamp;
use crate::pages::PageOp;
use crate::planner::Step;
use crate::pools::{PoolSpec, Refusal};
use crate::stretches::Stretches;
use crate::timeline::Timeline;
use crate::tracker::{BlockId, Slice, Tracker};

pub(super) struct Region {
    start: u64,
    page: u64,
    committed: Stretches<bool>,
    /// The live pages' blocks, by address.
    live: BTreeMap<u64, NodeId>,
    /// Each released page's last block and the number of its drop. It may have gone since.
    released: BTreeMap<u64, (NodeId, u64)>,
}

impl Region {
    fn pages_under(&self, slice: Slice) -> Range<u64> {
        let (from, to) = (slice.start - self.start, slice.end - self.start);
        match from < to {
            true => slice.start - from % self.page..self.start + to.next_multiple_of(self.page),
            false => 0..0,
        }
    }

    fn mark(&mut self, slice: Slice, committed: bool) {
        self.committed.update(slice.range(), |value| *value = committed);
        self.committed.join(slice.range());
    }
}

impl Heap {
    /// Makes the handle of a growable buffer, if there are addresses for it.
    pub fn add_region(&mut self, timeline: &Timeline, request: &Request) -> Option<(BlockId, u64)> {
        let page = self.policy.page_size.unwrap_or(self.policy.granularity);
        let start = self.pages.add_region(request.bytes.checked_next_multiple_of(page)?)?.start;
        let name = Some(request.origin.tag).filter(|tag| !tag.is_empty()).unwrap_or("growable");
        let spec =
            PoolSpec { name: name.into(), cap: u64::MAX, growable: true, ..PoolSpec::default() };
        let pool = self.add_pool(timeline, spec);
        let block =
            self.add_handle(start, &Request { list: self.pools[pool].ready, ..request.clone() });
        let (committed, live, released) = Default::default();
        self.regions.insert(block.0, Region { start, page, committed, live, released });
        Some((block, start))
    }

    /// The size of a growable buffer's pages, and the bytes of those that are live.
    pub fn region_bytes(&self, block: BlockId) -> (u64, u64) {
        let region = &self.regions[&block.0];
        (region.page, region.page * region.live.len() as u64)
    }

    /// The request that a slice's missing pages amount to.
    pub fn request_to_commit(&self, slice: Slice) -> Request {
        let region = &self.regions[&slice.block.0];
        let pages = region.pages_under(slice);
        let held = region.live.range(pages.clone()).count() as u64 * region.page;
        let (bytes, id) = (pages.end - pages.start - held, slice.block.0);
        Request {
            list: self.blocks[id].list,
            bytes,
            requested: bytes,
            origin: self.owners.origin(id),
        }
    }

    /// Gives a slice its pages, from `reached` on, and commits it; or says what must happen first.
    pub fn next_step_to_commit(
        &mut self,
        timeline: &Timeline,
        slice: Slice,
        reached: &mut u64,
    ) -> Option<Step> {
        let (id, region) = (slice.block.0, &self.regions[&slice.block.0]);
        let (pages, page, list) = (region.pages_under(slice), region.page, self.blocks[id].list);
        for address in (pages.start.max(*reached)..pages.end).step_by(page as usize) {
            *reached = address;
            if self.regions[&id].live.contains_key(&address) || self.revive(timeline, id, address) {
                continue;
            }
            let Some(gap) = self.pages.gaps_at(address).containing(address) else {
                return Some(Step::Later);
            };
            let bytes = gap.end.min(pages.end) - address;
            return Some(match bytes <= self.room() {
                true => Step::Map(self.begin_growth(
                    list,
                    address,
                    &vec![page; (bytes / page) as usize],
                )),
                false => Step::Evict,
            });
        }
        self.regions.get_mut(&id)?.mark(slice, true);
        None
    }

    /// Makes a page live if it has memory. The handle's record orders its new uses after the old.
    fn revive(&mut self, timeline: &Timeline, handle: NodeId, address: u64) -> bool {
        let (list, pool) = (self.blocks[handle].list, self.pool_of(handle));
        let Some(region) = self.regions.get_mut(&handle) else { return false };
        let bytes = region.page;
        if let Some((id, number)) = region.released.remove(&address)
            && (self.blocks[id].state, self.blocks[id].address) == (State::Pending, address)
        {
            let last_uses = &self.dropped[id as usize].last_uses;
            self.pools[pool].pending.withdraw(list, last_uses, number, id);
            self.end_pending(timeline, id, list);
        }
        let has_it = |&id: &NodeId| self.blocks[id].range().contains(&address);
        let Some(hole) = self.blocks.at_least(list, 0).find(has_it) else { return false };
        let id = self.blocks.carve(hole, address..address + bytes);
        let request = Request { list, bytes, requested: bytes, origin: self.owners.origin(handle) };
        self.hand_out(timeline, id, list, &request);
        self.regions.entry(handle).and_modify(|region| _ = region.live.insert(address, id));
        true
    }

    /// Takes a slice's memory away, behind its uses and the `unannounced` work.
    pub fn release(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        slice: Slice,
        unannounced: Stamp,
    ) {
        self.regions.entry(slice.block.0).and_modify(|region| region.mark(slice, false));
        self.start_tracking(tracker, slice.block);
        tracker.overwrite(slice, false);
        self.drop_uncommitted(timeline, tracker, slice, Some(unannounced));
    }

    /// Drops the pages under a slice that have no committed byte.
    pub fn drop_uncommitted(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        slice @ Slice { block, .. }: Slice,
        unannounced: Option<Stamp>,
    ) {
        self.releasing.insert(self.pool_of(block.0));
        let region = &self.regions[&block.0];
        let is_needed = |home: &Range<u64>| region.committed.over(home.clone()).any(|run| *run.1);
        let pages = region.live.range(region.pages_under(slice));
        let pages = pages.map(|(&start, &id)| (start..start + region.page, id));
        // The application launches its own graphs unannounced, on whichever stream it likes.
        let anywhere = timeline.all_work().filter(|_| tracker.is_in_foreign_graph(block));
        let work: Vec<_> = anywhere.chain(unannounced).collect();
        for (home, id) in pages.filter(|(home, _)| !is_needed(home)).collect::<Vec<_>>() {
            let uses = tracker.last_uses(timeline, Slice::new(block, home.clone()));
            let uses = timeline.unseen(uses.chain(work.iter().copied()));
            tracker.start(Slice::new(BlockId(id), home.clone()), uses);
            self.end_unless_retained(timeline, tracker, BlockId(id));
            if let Some(region) = self.regions.get_mut(&block.0) {
                region.live.remove(&home.start);
                region.released.insert(home.start, (id, self.stats.frees));
            }
        }
    }

    /// The work that released pages wait for.
    pub fn released_pages_work(&self, timeline: &Timeline) -> Vec<Stamp> {
        let pools = self.releasing.iter().map(|&pool| &self.pools[pool]);
        timeline.unseen(pools.flat_map(|pool| pool.pending.latest_uses.stamps()))
    }

    /// Takes out the released pages whose work the host has seen finish.
    pub fn take_released_pages(&mut self, timeline: &Timeline) -> Vec<PageOp> {
        let mut ops = Vec::new();
        for pool in std::mem::take(&mut self.releasing) {
            ops.extend(self.take_idle(timeline, pool, 0));
            self.releasing
                .extend((self.pools[pool].reserved > self.pools[pool].live).then_some(pool));
        }
        ops
    }

    pub(super) fn check_committed(&self, slice: Slice) -> Result<(), Refusal> {
        let Some(Region { committed, start, .. }) = self.regions.get(&slice.block.0) else {
            return Ok(());
        };
        match committed.over(slice.range()).find(|run| !*run.1) {
            Some((hole, _)) => Err(Refusal::Uncommitted(hole.start - start..hole.end - start)),
            None => Ok(()),
        }
    }

    pub(super) fn end_region(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        block: BlockId,
    ) {
        let (all, pool) = (self.requested(block), self.pool_of(block.0));
        self.regions.entry(block.0).and_modify(|region| region.mark(all, false));
        self.drop_uncommitted(timeline, tracker, all, None);
        tracker.forget(block);
        self.regions.remove(&block.0);
        self.pages.remove_region(all.start);
        self.remove_handle(block.0);
        self.releasing.remove(&pool);
        self.close_pool(pool);
    }
}
