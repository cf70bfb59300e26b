//! A tracked block's way from its first announced use, through pending, back to a free list.

use std::ops::Range;

use super::Heap;
use crate::blocks::{ListId, NodeId, State};
use crate::clock::{Stamp, StreamId};
use crate::pending::{Dropped, Entry};
use crate::pools::{PoolId, Refusal};
use crate::report::Action;
use crate::timeline::Timeline;
use crate::tracker::{AccessKind, BlockId, Slice, Tracker};

impl Heap {
    /// Fails unless the block has memory behind it.
    #[inline]
    pub fn check_usable(&self, block: BlockId) -> Result<(), Refusal> {
        if self.blocks[block.0].state != State::Live {
            return Err(Refusal::Revoked);
        }
        self.pools[self.pool_of(block.0)].check_usable()
    }

    /// Gives a usable block its record in the tracker, if it has none.
    #[inline]
    pub fn track(&mut self, tracker: &mut Tracker, block: BlockId) -> Result<(), Refusal> {
        self.check_usable(block).map(|()| self.start_tracking(tracker, block))
    }

    /// Tracks the block, and returns an earlier use that `stream` must still be ordered after.
    #[inline]
    pub fn conflict(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        slice @ Slice { block, .. }: Slice,
        (stream, kind): (StreamId, AccessKind),
    ) -> Result<Option<Stamp>, Refusal> {
        self.track(tracker, block)?;
        if self.blocks[block.0].is_handle() {
            self.check_committed(slice)?;
        }
        // Launches from before the block existed may still be using its memory as scratch.
        let pool = &self.pools[self.pool_of(block.0)];
        let mut launches = pool.unfinished_work.stamps().filter(|_| !pool.spec.symmetric);
        let own = tracker.conflict(timeline, slice, stream, kind);
        Ok(own.or_else(|| launches.find(|&work| !timeline.ordered(Some(stream), work))))
    }

    /// Where the block begins.
    pub fn address(&self, block: BlockId) -> u64 {
        self.blocks[block.0].address
    }

    /// The addresses that were asked for.
    pub fn requested(&self, block: BlockId) -> Slice {
        let address = self.blocks[block.0].address;
        Slice::new(block, address..address + self.owners[block.0].requested)
    }

    /// The home addresses of a slice's memory, which a stitched block does not have as its own.
    pub fn homes(&self, Slice { block, start, end }: Slice) -> Vec<Range<u64>> {
        let (mut extents, mut shown) = (self.blocks.extents(block.0), self.blocks[block.0].address);
        extents.extend(extents.is_empty().then_some(block.0));
        let homes = extents.into_iter().map(|id| {
            let (home, bytes) = (self.blocks[id].address, self.blocks[id].bytes);
            let [from, to] = [start, end].map(|address| address.saturating_sub(shown).min(bytes));
            shown += bytes;
            home + from..home + to
        });
        homes.filter(|home| !home.is_empty()).collect()
    }

    /// Notes when and where a capture made a block, whose list has no stream to say so.
    pub fn note_captured(&mut self, timeline: &Timeline, block: BlockId, stream: StreamId) {
        self.blocks[block.0].epoch = timeline.after_capture(stream);
        let pool = self.pool_of(block.0);
        self.pools[pool].captured_on.insert(block.0, stream);
    }

    /// Whether the block lies in this pool.
    pub fn is_in(&self, block: BlockId, pool: PoolId) -> bool {
        self.blocks[block.0].state == State::Live && self.pool_of(block.0) == pool
    }

    /// Ends one [`Tracker::retain`]. Launches that were not tracked must have finished.
    pub fn unretain(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        block: BlockId,
        foreign: bool,
    ) {
        if tracker.unretain(block, foreign) {
            self.end_unless_retained(timeline, tracker, block);
        }
    }

    pub(super) fn start_tracking(&mut self, tracker: &mut Tracker, block: BlockId) {
        if tracker.is_tracked(block) {
            return;
        }
        let (pool, home, all) =
            (self.pool_of(block.0), self.home_of(block.0), self.requested(block));
        let node = &mut self.blocks[block.0];
        node.marked = true;
        // The memory's earlier users are ordered before the allocation, and nowhere else.
        tracker.start(all, home.map(|stream| Stamp { stream, epoch: node.epoch }));
        if self.pools[pool].spec.symmetric {
            tracker.start(all, self.pools[pool].inherited_uses.take(node.range()));
        }
    }

    pub(super) fn drop_buffer(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        block: BlockId,
        stream: StreamId,
    ) {
        if self.blocks[block.0].state == State::Unused {
            return self.blocks.space.recycle(block.0);
        }
        self.drop_part(timeline, tracker, Slice::whole(block), stream);
        tracker.note_dropped(block);
        self.end_unless_retained(timeline, tracker, block);
    }

    /// Ends the uses of some of a block that `stream` allocated. Though the block lives on, a
    /// graph's launch may write there, and must follow the work that nobody announced.
    pub fn drop_part(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        slice @ Slice { block, .. }: Slice,
        stream: StreamId,
    ) {
        if self.blocks[block.0].state == State::Unused {
            return;
        }
        self.start_tracking(tracker, block);
        let home = self.home_of(block.0).or(self.blocks[block.0].is_handle().then_some(stream));
        let home = home.map(|home| timeline.now(home));
        if home.is_none() {
            // A capture made it. Since that ended, its stream may have used it by address.
            let outside_captures = timeline.before_capture(stream);
            if outside_captures.epoch >= self.blocks[block.0].epoch {
                self.add_unfinished_work(self.pool_of(block.0), outside_captures);
            }
        }
        tracker.end_uses(timeline, slice, home);
    }

    /// Moves what the tracker knows of a block that has ended to `dropped`.
    pub(super) fn stop_tracking(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        block: BlockId,
    ) {
        if self.dropped.len() <= block.0 as usize {
            self.dropped.resize_with(block.0 as usize + 1, Dropped::default);
        }
        let Dropped { last_uses, collective } = &mut self.dropped[block.0 as usize];
        last_uses.clear();
        for work in tracker.all_last_uses(timeline, block) {
            match last_uses.iter_mut().find(|known| known.stream == work.stream) {
                Some(known) => *known = known.or_later(work),
                None => last_uses.push(work),
            }
        }
        *collective = tracker.forget(block);
    }

    pub(super) fn end_unless_retained(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        block: BlockId,
    ) {
        if tracker.is_retained(block) {
            return;
        }
        if self.blocks[block.0].is_handle() {
            return self.end_region(timeline, tracker, block);
        }
        let (id, pool_id, bytes) = (block.0, self.pool_of(block.0), self.blocks[block.0].bytes);
        self.stop_tracking(timeline, tracker, block);
        let dropped = &mut self.dropped[id as usize];

        let pool = &mut self.pools[pool_id];
        if pool_id != PoolId::DEFAULT {
            let member = self.owners[id].member;
            pool.members.swap_remove(member as usize);
            pool.members.get(member as usize).inspect(|&&last| self.owners[last].member = member);
        }
        match self.blocks[id].is_stitched().then(|| self.views_of.remove(&id)).flatten() {
            Some(view) if pool.spec.fixed => pool.held_views.push(view),
            Some(view) => self.pages.views.remove_user(view, &dropped.last_uses),
            None => {}
        }
        if pool.spec.symmetric {
            // Placement must not depend on timing, so the next owner inherits the uses.
            pool.unfinished_work.extend(dropped.last_uses.iter().copied());
            let last_uses = std::mem::take(&mut dropped.last_uses);
            pool.inherited_uses.leave(self.blocks[id].range(), last_uses);
        }
        if pool.holds_memory() {
            self.count_out(id, pool_id);
        } else {
            dropped.last_uses.clear();
            pool.live -= bytes;
            self.stats.frees += 1;
        }
        self.pools.drain_later(pool_id);

        let pool = &self.pools[pool_id];
        let list = if pool.spec.symmetric { pool.ready } else { self.blocks[id].list };
        let Some(blocking_use) = self.blocking_uses(timeline, id, self.home_of(id)).next() else {
            self.log_immediate_free(timeline, id);
            return self.insert_dropped(timeline, id, list);
        };
        if self.history.is_some() {
            let holder = self.holders(timeline, id).next();
            self.log_block(timeline, Action::FreeRequested(holder), id);
        }
        self.blocks[id].state = State::Pending;
        self.stats.pending_bytes += bytes;
        let pending = &mut self.pools[pool_id].pending;
        pending.count_in(bytes, &self.dropped[id as usize].last_uses);
        pending.push(list, blocking_use, self.stats.frees, id);
    }

    /// The last uses of a free or dropped block that `stream` is not ordered after.
    pub(crate) fn blocking_uses<'a>(
        &'a self,
        timeline: &'a Timeline,
        id: NodeId,
        stream: Option<StreamId>,
    ) -> impl Iterator<Item = Stamp> + 'a {
        let (listed, tracked) = match self.blocks[id].state {
            State::Free => (self.blocks.last_use(id), &[][..]),
            _ => (None, &self.dropped[id as usize].last_uses[..]),
        };
        let uses = listed.into_iter().chain(tracked.iter().copied());
        uses.filter(move |&work| !timeline.ordered(stream, work))
    }

    /// Frees the pending blocks that their own stream could now reuse, in every pool.
    pub fn free_pending(&mut self, timeline: &Timeline) {
        if self.stats.pending_bytes > 0 {
            self.pools.ids().for_each(|pool| self.free_pending_in(timeline, pool));
        }
    }

    /// The same in one pool.
    pub fn free_pending_in(&mut self, timeline: &Timeline, pool: PoolId) {
        let mut last = None;
        while let Some(queue @ (list, blocker)) = self.pools[pool].pending.queue_after(last) {
            last = Some(queue);
            let home = self.blocks.list(list).stream;
            let passed = timeline.passed(home, blocker);
            while let Some(Entry { id, number, .. }) = self.pools[pool].pending.pop(queue, passed) {
                let another = self.blocking_uses(timeline, id, home).next();
                match another {
                    Some(work) => self.pools[pool].pending.push(list, work, number, id),
                    None => self.end_pending(timeline, id, list),
                }
            }
        }
    }

    /// Frees a block that has left its queue, into the list of a stream that follows all its uses.
    pub(crate) fn end_pending(&mut self, timeline: &Timeline, id: NodeId, list: ListId) {
        let pool = self.blocks.list(list).pool;
        self.pools[pool].pending.count_out(self.blocks[id].bytes);
        self.stats.pending_bytes -= self.blocks[id].bytes;
        self.log_block(timeline, Action::FreeCompleted, id);
        self.insert_dropped(timeline, id, list);
    }

    fn insert_dropped(&mut self, timeline: &Timeline, id: NodeId, list: ListId) {
        let is_seen = self.blocking_uses(timeline, id, None).next().is_none();
        // Only the present epoch is sure to come after the waits that ordered the stream. A block that
        // has finished stays with its stream too, so that placement does not follow the device's pace.
        let stream = self.blocks.list(list).stream.filter(|_| !is_seen);
        let epoch = stream.map(|stream| timeline.now(stream).epoch);
        self.owners.forget_details(id);
        if !self.blocks[id].is_stitched() {
            self.blocks.insert(id, list.sized(self.blocks[id].list.is_small()), epoch);
            return;
        }
        self.log_stitching(timeline, id, false);
        for extent in self.blocks.extents(id) {
            self.blocks.insert(extent, list.sized(self.blocks[extent].list.is_small()), epoch);
        }
        self.blocks.space.recycle(id);
    }

    /// Brings a pool's free lists up to date with the clocks, as `stream` sees them: other streams'
    /// finished blocks become ready, and its own merge with those.
    pub(crate) fn collect(
        &mut self,
        timeline: &Timeline,
        pool: PoolId,
        stream: Option<StreamId>,
        bytes: u64,
    ) {
        self.free_pending_in(timeline, pool);
        let (by_stream, useful) = (&self.pools[pool].by_stream, bytes.min(self.policy.granularity));
        for (&other, list) in by_stream.iter().filter(|&(&other, _)| Some(other) != stream) {
            let seen = timeline.passed(None, other);
            list.both().into_iter().for_each(|list| self.blocks.move_to_ready(list, seen, useful));
        }
        let own = stream.and_then(|stream| by_stream.get(&stream));
        own.into_iter().flat_map(|list| list.both()).for_each(|list| self.blocks.merge_run(list));
    }

    /// The bytes of a collected pool that `stream` may have to wait for, and work that covers them.
    pub(crate) fn blocked_bytes(
        &self,
        pool: PoolId,
        stream: Option<StreamId>,
    ) -> (u64, Vec<Stamp>) {
        let pool = &self.pools[pool];
        let others = pool.by_stream.iter().filter(|&(&other, _)| Some(other) != stream);
        let (mut bytes, mut work) = (pool.pending.bytes, Vec::new());
        for list in others.flat_map(|(_, list)| list.both()) {
            bytes += self.blocks.list(list).bins.bytes;
            work.extend(self.blocks.newest_use(list));
        }
        work.extend(pool.pending.latest_uses.stamps());
        (bytes, work)
    }
}
