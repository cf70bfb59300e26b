//! Which work to ask about or wait for, when blocks that would help are still in use.

use super::{Planner, Step, WINDOW};
use crate::blocks::{NodeId, State};
use crate::clock::Stamp;
use crate::pending::{Entry, Queue};
use crate::pools::PoolId;

/// One wait frees this share of the budget, so that small blocks do not take a wait each.
const WAITS_PER_BUDGET: u64 = 4;
/// But it frees no more blocks than this, which bounds the search.
const MOST_BLOCKS_PER_WAIT: usize = 1024;

/// Lower is better: it cannot fit the request, it is not pending, and when it was dropped.
type Rank = (bool, bool, u64);

impl Planner<'_> {
    pub(super) fn poll(&mut self) -> Option<Step> {
        if std::mem::replace(&mut self.attempt.polled, true) {
            return None;
        }
        let work = self.sources().flat_map(|pool| self.heap.blocked_bytes(pool, self.stream).1);
        let work =
            self.timeline.unseen(work.filter(|&work| !self.timeline.ordered(self.stream, work)));
        (!work.is_empty()).then_some(Step::Poll(work))
    }

    pub(super) fn is_over_budget(&self) -> bool {
        let blocked = self.sources().map(|pool| self.heap.blocked_bytes(pool, self.stream).0);
        blocked.sum::<u64>() > self.heap.policy.pending_budget
    }

    /// A wait for the work that brings the request closest, oldest first.
    pub(super) fn wait(&self) -> Option<Step> {
        let stream = self.stream.filter(|_| !self.attempt.cannot_wait)?;
        let (heap, bytes, window) = (&*self.heap, self.request.bytes, self.window());
        let candidates = self.sources().flat_map(|pool| {
            let pending = heap.pools[pool]
                .pending
                .queues()
                .filter_map(move |queue| self.oldest_in(pool, queue));
            let others = heap.pools[pool].by_stream.iter().filter(|(other, _)| **other != stream);
            let free = others.flat_map(|(_, list)| list.both()).filter_map(move |list| {
                let fitting = heap.blocks.closest(list, bytes, window);
                let mut blocks = fitting.chain(heap.blocks.down_to(list, 0).take(window));
                let id = blocks.find(|&id| self.is_reachable(id) && self.helps(id))?;
                let fits = self.is_among_own(id) && heap.blocks[id].bytes >= bytes;
                Some(((!fits, true, heap.blocks[id].epoch), id))
            });
            pending.chain(free)
        });
        let (_, id) = candidates.min()?;
        self.blocking_uses(id).next().map(Step::Wait)
    }

    /// The last of a queue's oldest blocks that together are enough for the request.
    fn oldest_in(&self, pool: PoolId, queue: Queue) -> Option<(Rank, NodeId)> {
        let queued = || self.heap.pools[pool].pending.up_to(queue, u64::MAX);
        let is_worth_it = |entry: &Entry| self.is_reachable(entry.id) && self.helps(entry.id);
        let Entry { id: first, number, .. } = queued().take(self.window()).find(is_worth_it)?;
        let batch = self.heap.policy.pending_budget.min(self.heap.pools[pool].pending.bytes)
            / WAITS_PER_BUDGET;
        let (mut last, mut bytes) = (first, 0);
        for id in
            queued().map(|entry| entry.id).skip_while(|&id| id != first).take(MOST_BLOCKS_PER_WAIT)
        {
            (last, bytes) = (id, bytes + self.heap.blocks[id].bytes);
            if bytes >= batch.max(self.request.bytes) {
                break;
            }
        }
        let fits = self.is_among_own(first) && bytes >= self.request.bytes;
        let rank = (!fits, false, number);
        Some((rank, if self.is_reachable(last) { last } else { first }))
    }

    fn blocking_uses(&self, id: NodeId) -> impl Iterator<Item = Stamp> {
        self.heap.blocking_uses(self.timeline, id, self.stream)
    }

    /// Whether the block is blocked, and only by work that the stream may be made to wait for.
    fn is_reachable(&self, id: NodeId) -> bool {
        let may_wait = |work| self.stream.is_some_and(|on| self.timeline.may_insert_wait(on, work));
        !self.is_usable(id) && self.blocking_uses(id).all(may_wait)
    }

    fn is_among_own(&self, id: NodeId) -> bool {
        self.heap.pool_of(id) == self.pool
            && self.heap.blocks[id].list.is_small() == self.list.is_small()
    }

    /// A block that could neither be part of a fit nor free a page is not worth tying two streams
    /// together.
    fn helps(&self, id: NodeId) -> bool {
        let blocks = &self.heap.blocks;
        if blocks[id].is_stitched() {
            return true;
        }
        let is_idle = |&other: &NodeId| {
            matches!(blocks[other].state, State::Free | State::Pending)
                && blocks.list_of(other).ready == blocks.list_of(id).ready
        };
        let [(below, lowest), (above, highest)] = [false, true].map(|upwards| {
            let next =
                |&id: &NodeId| Some(if upwards { blocks[id].right } else { blocks[id].left });
            let run = std::iter::successors(Some(id), next).take_while(is_idle).take(WINDOW);
            run.enumerate().last().unwrap_or((0, id))
        });
        let run = blocks[lowest].address..blocks[highest].end();
        let may_fit =
            self.heap.pool_of(id) == self.pool && (self.is_among_own(id) || self.window() > WINDOW);
        (may_fit && run.end - run.start >= self.request.bytes)
            || below.max(above) + 1 == WINDOW
            || self.heap.pages.within(run).next().is_some()
    }
}
