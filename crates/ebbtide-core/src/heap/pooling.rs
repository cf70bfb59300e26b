//! A pool's life: its opening, reset, sleep and end.

use super::Heap;
use crate::blocks::ListId;
use crate::clock::{Stamp, StreamId};
use crate::pages::PageOp;
use crate::pools::{Phase, PoolId, PoolSpec, Refusal};
use crate::report::PoolStats;
use crate::timeline::Timeline;
use crate::tracker::{BlockId, Slice, Tracker};

impl Heap {
    /// Adds an empty pool.
    pub fn add_pool(&mut self, timeline: &Timeline, spec: PoolSpec) -> PoolId {
        // More than one for each pool that opens, so that emptied ones cannot pile up.
        for _ in 0..2 {
            self.next_draining(timeline).inspect(|&pool| self.pools.drain_later(pool));
        }
        let small_below =
            if spec.fixed || spec.growable { 0 } else { self.policy.small_below(spec.cap) };
        let id = self.pools.add(spec, |id| self.blocks.add_lists(id, None));
        self.pools[id].small_below = small_below;
        id
    }

    /// The pool as `stream` sees it. With no stream, as a capture does: blocks that no stream uses.
    pub fn list(&mut self, id: PoolId, stream: Option<StreamId>) -> ListId {
        let pool = &mut self.pools[id];
        let (ready, Some(stream)) = (pool.ready, stream) else { return pool.ready };
        let add = || self.blocks.add_lists(id, Some((stream, ready)));
        *pool.by_stream.entry(stream).or_insert_with(add)
    }

    /// Whether [`Heap::allocate`] may serve the pool.
    pub fn is_at_hand(&self, pool: PoolId) -> bool {
        self.pools[pool].phase == Phase::Awake && !self.pools[pool].retired
    }

    /// Fails unless the pool has its memory and takes work.
    pub fn check_awake(&self, pool: PoolId) -> Result<(), Refusal> {
        self.pools[pool].check_awake()
    }

    /// The pool that a list belongs to.
    pub fn pool_of_list(&self, list: ListId) -> PoolId {
        self.blocks.list(list).pool
    }

    /// What a list's pool was made as.
    pub fn spec_of(&self, list: ListId) -> &PoolSpec {
        &self.pools[self.blocks.list(list).pool].spec
    }

    /// Promises the pool `bytes` that neither a trim nor another pool takes.
    pub fn guarantee(&mut self, pool: PoolId, bytes: u64) {
        self.pools[pool].guaranteed = bytes;
    }

    /// Keeps `bytes` of the default pool from idle release.
    pub fn want(&mut self, bytes: u64) {
        self.pools[PoolId::DEFAULT].wanted = bytes;
    }

    /// One pool's counters.
    pub fn pool_stats(&self, pool: PoolId) -> PoolStats {
        self.pools[pool].stats()
    }

    /// The home address and the size of each of the pool's pages.
    pub fn pages_of(&self, pool: PoolId) -> Vec<(u64, u64)> {
        self.pages.ops_for(pool).iter().map(|op| (op.addresses[0], op.bytes)).collect()
    }

    fn check_idle(&self, id: PoolId, is_busy: impl Fn(BlockId) -> bool) -> Result<(), Refusal> {
        let pool = &self.pools[id];
        pool.check_awake()?;
        match pool.open_maps > 0 || pool.members.iter().map(|&id| BlockId(id)).any(is_busy) {
            true => Err(Refusal::Busy(pool.spec.name.clone())),
            false => Ok(()),
        }
    }

    /// Frees every block of the pool. Their handles stay valid, but are refused.
    pub fn reset_pool(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        pool: PoolId,
    ) -> Result<(), Refusal> {
        self.check_idle(pool, |block| {
            tracker.is_being_accessed(block) || tracker.is_retained(block)
        })?;
        while let Some(&id) = self.pools[pool].members.last()
            && let Some(home) = self.home_of(id)
        {
            let (extents, copy) = (self.blocks.extents(id), self.blocks.space.replace(id));
            self.blocks[id].marked = true;
            self.blocks.chain(copy, &extents);
            self.owners.rename(id, copy);
            tracker.rename(BlockId(id), BlockId(copy));
            let view = self.views_of.remove(&id);
            self.views_of.extend(view.map(|view| (copy, view)));
            self.drop_buffer(timeline, tracker, BlockId(copy), home);
        }
        Ok(())
    }

    /// Notes work, such as a graph's launch, that touches the pool's free blocks.
    pub fn add_unfinished_work(&mut self, pool: PoolId, work: Stamp) {
        self.pools[pool].unfinished_work.advance(work);
    }

    /// Work that may touch the pool's free or pending blocks and that `stream` does not follow.
    pub fn unfinished_before(
        &self,
        timeline: &Timeline,
        pool: PoolId,
        stream: StreamId,
    ) -> Option<Stamp> {
        let pool = &self.pools[pool];
        let mut work = pool.unfinished_work.stamps().chain(pool.pending.latest_uses.stamps());
        work.find(|&work| !timeline.ordered(Some(stream), work))
    }

    /// The pool gets no more requests. Its blocks stay valid, and its pages go once they are idle.
    pub fn close_pool(&mut self, pool: PoolId) {
        (self.pools[pool].closed, self.pools[pool].guaranteed) = (true, 0);
        self.pools.drain_later(pool);
    }

    /// Takes the pool's memory out of use. Once it is closed, its pages go to the driver only.
    pub fn retire_pool(&mut self, pool: PoolId) {
        self.pools[pool].retired = true;
    }

    /// Whether [`Heap::retire_pool`] has been called.
    pub fn is_retired(&self, pool: PoolId) -> bool {
        self.pools[pool].retired
    }

    /// The pool's registrations with communicators. While it has any, its page stays.
    pub fn registrations(&mut self, pool: PoolId) -> &mut u32 {
        &mut self.pools[pool].registrations
    }

    /// The work that a closed pool with no blocks left still waits for; `None` for any other pool.
    pub fn last_work_in(&self, timeline: &Timeline, pool: PoolId) -> Option<Vec<Stamp>> {
        let pool = &self.pools[pool];
        (pool.closed && pool.live + pool.pending.bytes == 0)
            .then(|| timeline.unseen(pool.unfinished_work.stamps()))
    }

    /// Whether a pool is closed, with no blocks and no work that could touch its free space.
    pub fn is_drained(&self, timeline: &Timeline, pool: PoolId) -> bool {
        self.last_work_in(timeline, pool).is_some_and(|work| work.is_empty())
    }

    /// Whether some pool waits for nothing but the end of its registrations.
    pub fn awaits_deregistering(&self, timeline: &Timeline) -> bool {
        let is_due = |pool| self.pools[pool].registrations > 0 && self.is_drained(timeline, pool);
        self.pools.draining().any(is_due)
    }

    /// The work that the next `most` closed pools wait for.
    pub fn closed_pools_work(&mut self, timeline: &Timeline, most: usize) -> Vec<Stamp> {
        let pools: Vec<_> = self.pools.draining().take(most).collect();
        timeline.unseen(pools.into_iter().flat_map(|pool| self.unfinished_in(timeline, pool)))
    }

    /// Takes out the idle pages of the next `most` closed pools.
    pub fn drain_closed_pools(&mut self, timeline: &Timeline, most: usize) -> Vec<PageOp> {
        let mut ops = Vec::new();
        let count = most.min(self.pools.draining().len());
        for _ in 0..count {
            let Some(id) = self.next_draining(timeline) else { break };
            ops.extend(self.take_idle(timeline, id, 0));
            // Otherwise only a live block keeps it, and that block's drop brings it back.
            let pool = &self.pools[id];
            if pool.live == 0 || !(pool.spec.fixed || self.unfinished_in(timeline, id).is_empty()) {
                self.pools.drain_later(id);
            }
        }
        ops
    }

    /// The next closed pool, no longer fixed if nothing refers to its addresses any more.
    fn next_draining(&mut self, timeline: &Timeline) -> Option<PoolId> {
        let id = self.pools.next_draining()?;
        self.free_pending_in(timeline, id);
        if self.pools[id].registrations == 0 && self.is_drained(timeline, id) {
            let pool = &mut self.pools[id];
            pool.spec.fixed = false;
            pool.held_views.drain(..).for_each(|view| self.pages.views.remove_user(view, &[]));
        }
        Some(id)
    }

    /// Stops new work in the pool. Returns the work that must finish before its pages are unmapped,
    /// and those pages.
    pub fn begin_sleep(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        pool: PoolId,
    ) -> Result<(Vec<Stamp>, Vec<PageOp>), Refusal> {
        self.check_idle(pool, |block| tracker.is_being_accessed(block))?;
        self.pools[pool].phase = Phase::Drowsy;
        let (mut work, mut anywhere) = (self.unfinished_in(timeline, pool), false);
        work.extend(self.pools[pool].unfinished_work.stamps());
        for &id in &self.pools[pool].members {
            work.extend(tracker.last_uses(timeline, Slice::whole(BlockId(id))));
            let home = self.home_of(id).or(self.pools[pool].captured_on.get(&id).copied());
            work.extend(home.map(|home| timeline.now(home)));
            anywhere |= tracker.is_in_foreign_graph(BlockId(id));
        }
        // The application launches its own graphs unannounced, on whichever stream it likes.
        work.extend(timeline.all_work().take_while(|_| anywhere));
        Ok((timeline.unseen(work), self.pages.ops_for(pool)))
    }

    /// Ends a sleep that failed, with every page still mapped.
    pub fn cancel_sleep(&mut self, pool: PoolId) {
        self.pools[pool].phase = Phase::Awake;
        self.pages.revive_views(pool);
    }

    /// The pool's pages have been unmapped. Returns the ops that release their memory.
    pub fn finish_sleep(
        &mut self,
        timeline: &Timeline,
        id: PoolId,
        ops: Vec<PageOp>,
    ) -> Vec<PageOp> {
        // Blocks dropped since the sleep began have later stamps, but no later work.
        while let Some(queue) = self.pools[id].pending.queue_after(None)
            && let Some(entry) = self.pools[id].pending.pop(queue, u64::MAX)
        {
            self.end_pending(timeline, entry.id, self.pools[id].ready);
        }
        for list in self.pools[id].by_stream.values().flat_map(|list| list.both()) {
            self.blocks.move_to_ready(list, u64::MAX, 0);
        }
        let pool = &mut self.pools[id];
        pool.phase = Phase::Asleep;
        for &block in &pool.members {
            self.stats.requested_bytes -= self.owners.count_out(block, self.blocks[block].bytes);
        }
        self.stats.live_bytes -= pool.live;
        self.stats.reserved_bytes -= pool.reserved;
        self.stats.pages_released += ops.len() as u64;
        self.pages.commit_sleep(ops)
    }

    /// Sets room aside for a sleeping pool's pages, and returns them. `None` if it is not asleep.
    pub fn begin_wake(&mut self, id: PoolId) -> Result<Option<Vec<PageOp>>, Refusal> {
        let (room, pool) = (self.room(), &mut self.pools[id]);
        if pool.phase != Phase::Asleep {
            return Ok(None);
        }
        if !self.pages.are_unmapped(id) {
            return Err(Refusal::Busy(pool.spec.name.clone()));
        }
        if pool.reserved > room {
            return Err(Refusal::OverLimit(pool.spec.name.clone()));
        }
        pool.phase = Phase::Waking;
        Ok(Some(self.pages.begin_wake(id)))
    }

    /// Ends a wake that failed, and returns the unmaps that undo what was done of it.
    pub fn cancel_wake(&mut self, pool: PoolId, ops: Vec<PageOp>) -> Vec<PageOp> {
        self.pools[pool].phase = Phase::Asleep;
        self.pages.abandon(ops)
    }

    /// The pool's pages are mapped again.
    pub fn finish_wake(&mut self, id: PoolId, ops: &[PageOp]) {
        self.pages.commit_wake(ops);
        self.pages.revive_views(id);
        self.count_created(ops.len(), self.pools[id].reserved);
        let (pool, stats) = (&mut self.pools[id], &mut self.stats);
        pool.phase = Phase::Awake;
        for &block in &pool.members {
            stats.requested_bytes += self.owners.count_in(block, self.blocks[block].bytes);
        }
        stats.live_bytes += pool.live;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
    }
}
