//! Giving pages and addresses back. Only what the *host* has seen finish is ever unmapped.

use std::cmp::Reverse;

use super::paging::Part;
use super::{Heap, Request};
use crate::blocks::ListId;
use crate::clock::Stamp;
use crate::pages::PageOp;
use crate::planner::VIEWS_SEARCHED;
use crate::pools::{Phase, PoolId};
use crate::report::{Action, Trimmed};
use crate::timeline::Timeline;

impl Heap {
    /// The latest work on each stream that keeps free pages from being unmapped.
    pub fn unfinished(&mut self, timeline: &Timeline) -> Vec<Stamp> {
        let work: Vec<_> =
            self.pools.ids().flat_map(|pool| self.unfinished_in(timeline, pool)).collect();
        timeline.unseen(work)
    }

    pub(super) fn unfinished_in(&mut self, timeline: &Timeline, pool: PoolId) -> Vec<Stamp> {
        self.collect(timeline, pool, None, u64::MAX);
        let launches =
            self.pools[pool].unfinished_work.stamps().filter(|_| self.pools[pool].closed);
        timeline.unseen(self.blocked_bytes(pool, None).1.into_iter().chain(launches))
    }

    /// Merges all that has finished, and returns small blocks' empty pages to the large ones. A job
    /// that waits for the device between repeats then starts each from the same heap, and so finds
    /// its views again.
    pub fn level(&mut self, timeline: &Timeline) {
        for pool in self.pools.ids() {
            self.collect(timeline, pool, None, u64::MAX);
            let pages: Vec<_> = self.idle_pages(pool, &[true]).collect();
            self.transfer(timeline, &pages, self.pools[pool].ready);
        }
    }

    /// Takes out up to `bytes` of the idle pages that no reservation needs.
    pub fn take_idle_up_to(&mut self, timeline: &Timeline, mut bytes: u64) -> Vec<PageOp> {
        let ops = self.pools.ids().flat_map(|pool| {
            let ops =
                self.take_idle(timeline, pool, self.pools[pool].reserved.saturating_sub(bytes));
            bytes = bytes.saturating_sub(ops.iter().map(|op| op.bytes).sum());
            ops
        });
        ops.collect()
    }

    /// Takes out one idle page of another pool that the request's cap is too small to borrow. That
    /// makes all the room that the cap can use.
    pub fn take_page_beyond_cap(&mut self, timeline: &Timeline, request: &Request) -> Vec<PageOp> {
        let id = self.blocks.list(request.list).pool;
        let (pool, room) = (&self.pools[id], self.pools[id].room());
        let could_fit = request.bytes <= pool.spec.cap.saturating_sub(pool.live);
        if pool.spec.symmetric || !could_fit || room < self.policy.granularity {
            return Vec::new();
        }
        for lender in self.pools.ids().filter(|&lender| lender != id) {
            if !self.pools[lender].lends() {
                continue;
            }
            self.collect(timeline, lender, None, u64::MAX);
            let spare = self.pools[lender].spare();
            let helps = |(_, home): &Part| {
                let bytes = home.end - home.start;
                room < bytes && bytes <= spare
            };
            let page = self.idle_pages(lender, &[false, true]).find(helps);
            if let Some(page) = page {
                return self.take_out(timeline, lender, &[page]);
            }
        }
        Vec::new()
    }

    /// Ends a period of idle release. Takes out the pages that each pool has not needed in this
    /// period, nor the application reserved.
    pub fn take_unneeded(&mut self, timeline: &Timeline) -> Vec<PageOp> {
        let ops = self.pools.ids().flat_map(|pool| {
            let keep = self.pools[pool].end_period();
            self.take_idle(timeline, pool, keep)
        });
        ops.collect()
    }

    /// Takes out one pool's idle pages, highest first, while it keeps `keep` bytes.
    pub fn take_idle(&mut self, timeline: &Timeline, pool_id: PoolId, keep: u64) -> Vec<PageOp> {
        let pool = &self.pools[pool_id];
        // A sleeping pool has only addresses to give, and keeps them while a block could wake.
        let is_over = pool.phase == Phase::Asleep && pool.closed && pool.live == 0;
        let is_over = is_over && self.pages.are_unmapped(pool_id);
        if pool.spec.fixed || !(pool.phase == Phase::Awake || is_over) {
            return Vec::new();
        }
        let mut allowance = pool.spare().min(pool.reserved.saturating_sub(keep));
        self.collect(timeline, pool_id, None, u64::MAX);
        let mut pages: Vec<_> = self.idle_pages(pool_id, &[false, true]).collect();
        pages.sort_unstable_by_key(|(_, home)| Reverse(home.start));
        pages.retain(|(_, home)| {
            allowance.checked_sub(home.end - home.start).map(|left| allowance = left).is_some()
        });
        self.take_out(timeline, pool_id, &pages)
    }

    fn take_out(&mut self, timeline: &Timeline, pool_id: PoolId, pages: &[Part]) -> Vec<PageOp> {
        let has_memory = self.pools[pool_id].holds_memory();
        let ops = self.carve_all(pages).into_iter().filter_map(|id| {
            let (node, pool) = (self.blocks[id], &mut self.pools[pool_id]);
            pool.lose(node.bytes, node.list.is_small());
            pool.peaks.forget_record(pool.live);
            self.blocks.space.detach(id);
            if has_memory {
                self.stats.reserved_bytes -= node.bytes;
                self.stats.pages_released += 1;
            }
            self.log(timeline, Action::PageReleased, (node.address, node.bytes), None, None);
            self.pages.remove(node.address)
        });
        ops.collect()
    }

    /// Each page that lies wholly in a ready block, among the small ones, the large ones or both.
    fn idle_pages(&self, pool: PoolId, sizes: &[bool]) -> impl Iterator<Item = Part> {
        let lists = sizes.iter().map(move |&small| self.pools[pool].ready.sized(small));
        let holes = lists.flat_map(|list| self.blocks.at_least(list, self.policy.granularity));
        holes.flat_map(|id| self.pages.within(self.blocks[id].range()).map(move |home| (id, home)))
    }

    /// Takes out the idle views whose work has been seen: `all` of them, or those too old to be
    /// searched. Also returns the work that the first of the others waits for.
    pub fn take_idle_views(&mut self, timeline: &Timeline, all: bool) -> (Vec<PageOp>, Vec<Stamp>) {
        let idle = self.pages.views.idle();
        let unwanted = idle.len().saturating_sub(if all { 0 } else { VIEWS_SEARCHED });
        let (mut due, mut work) = (Vec::new(), Vec::new());
        for (id, view) in idle.take(unwanted) {
            match timeline.unseen(view.last_uses.stamps()) {
                unseen if unseen.is_empty() => due.push(id),
                unseen => work.extend(unseen),
            }
            if !all && work.len() >= VIEWS_SEARCHED {
                break;
            }
        }
        let awake = |pool| self.pools[pool].phase == Phase::Awake;
        let ops = due.into_iter().flat_map(|id| self.pages.remove_view(id, awake));
        (ops.collect(), timeline.unseen(work))
    }

    /// Takes an unmap back. What the driver refused of it is kept for [`Heap::take_refused`].
    pub fn finish_unmap(&mut self, op: PageOp) {
        self.pages.finish_unmap(op);
    }

    /// The unmaps to try again.
    pub fn take_refused(&mut self) -> Vec<PageOp> {
        self.pages.take_refused()
    }

    /// Every page, for a runtime that is closing and has drained its streams.
    pub fn take_all(&mut self) -> Vec<PageOp> {
        self.pages.take_all()
    }

    /// Whether some thread is mapping or unmapping pages.
    pub fn pages_are_changing(&self) -> bool {
        self.pages.are_changing()
    }

    /// The reserved bytes that a new block cannot count on, even once all work has finished.
    pub fn taken_bytes(&self) -> u64 {
        let gives = |&id: &PoolId| self.pools[id].lends() || self.pools[id].spec.growable;
        let lending = self.pools.ids().filter(gives);
        let unpromised = lending.filter(|&id| self.pools[id].guaranteed == 0);
        self.stats.reserved_bytes - unpromised.map(|id| self.unoccupied_bytes(id)).sum::<u64>()
    }

    /// The bytes of a pool's pages that have no live block.
    fn unoccupied_bytes(&self, pool: PoolId) -> u64 {
        let (blocks, pool) = (&self.blocks, &self.pools[pool]);
        let free = pool.lists().flat_map(ListId::both).flat_map(|list| blocks.at_least(list, 0));
        let pending = pool.pending.iter().flat_map(|entry| match blocks[entry.id].is_stitched() {
            true => blocks.extents(entry.id),
            false => vec![entry.id],
        });
        let mut holes: Vec<_> = free.chain(pending).map(|id| blocks[id].range()).collect();
        holes.sort_unstable_by_key(|hole| hole.start);
        let runs = holes.chunk_by(|below, above| below.end == above.start);
        let whole = runs.filter_map(|run| self.pages.whole_part(run[0].start..run.last()?.end));
        whole.map(|pages| pages.end - pages.start).sum()
    }

    /// Says why each reserved byte is still held. Idle pages that nothing holds come second.
    pub fn explain_kept(&mut self, timeline: &Timeline) -> (Trimmed, u64) {
        let (mut kept, mut idle) = (Trimmed::default(), 0);
        for id in self.pools.ids() {
            self.collect(timeline, id, None, u64::MAX);
            let pool = &self.pools[id];
            if !pool.holds_memory() {
                continue;
            }
            kept.live_bytes += pool.live;
            if pool.spec.fixed {
                kept.pinned_bytes += pool.reserved - pool.live;
                continue;
            }
            let unfinished = self.blocked_bytes(id, None).0;
            let whole: u64 =
                self.idle_pages(id, &[false, true]).map(|(_, home)| home.end - home.start).sum();
            let promised = if pool.guaranteed > 0 { whole } else { 0 };
            kept.unfinished_bytes += unfinished;
            kept.reservation_bytes += promised;
            kept.fragmented_bytes += pool.reserved - pool.live - unfinished - whole;
            idle += whole - promised;
        }
        (kept, idle)
    }
}
