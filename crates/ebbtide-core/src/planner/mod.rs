//! The slow path: choosing the next step for a request that no block at hand fits.
//!
//! [`STAGES`] lists what is tried, cheapest first. A stage that needs the device returns a [`Step`],
//! and the caller asks again once it has carried that out. Each stage looks at a bounded number of
//! blocks, so that its cost does not follow what else the heap holds, until memory runs short.

mod growth;
mod stitching;
#[cfg(test)]
mod tests;
mod waits;

use crate::blocks::{FreeList, ListId, NodeId};
use crate::clock::{Stamp, StreamId};
use crate::heap::{Heap, Mapping, Request};
use crate::pools::{PoolId, Refusal};
use crate::timeline::Timeline;
use crate::tracker::BlockId;

/// The blocks of one list or queue that a stage passes over before it gives up.
const WINDOW: usize = 16;
/// The closed pools that a request may draw on.
const CLOSED_POOLS_SEARCHED: usize = 4;
/// The idle views that a request searches, and so that are kept.
pub(crate) const VIEWS_SEARCHED: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// A block of the stream's own list or the ready one.
    Fit,
    /// The same, once the lists have caught up with the clocks.
    Collect,
    /// Other streams' blocks whose work this one already follows.
    Adopt,
    /// For a small request, whole free pages from among the large blocks, or a place among them.
    Exchange,
    /// A hole among the blocks of the other size; for a small request, only in place of growth.
    Share,

    /// Ask the device, once, what has finished.
    Poll,
    /// A wait on the device, if more than the pending budget is blocked.
    WaitOverBudget,
    /// Holes that lie side by side in a view that is still mapped.
    View,
    /// Whole free pages of closed pools, or when nothing else is left, of any pool.
    Borrow,
    /// A new view of holes, or new pages.
    Map,
    /// When memory is short, a wait for whatever is blocked.
    WaitForRoom,
    /// All of the above again, with the next [`Need`].
    Insist,
    /// Pages that another thread is mapping or unmapping.
    AwaitOthers,
    /// A short wait on the host, once, and then the application's callback.
    Reclaim,
}

const STAGES: [Stage; 14] = {
    use Stage::*;
    [
        Fit,
        Collect,
        Adopt,
        Exchange,
        Share,
        Poll,
        WaitOverBudget,
        View,
        Borrow,
        Map,
        WaitForRoom,
        Insist,
        AwaitOthers,
        Reclaim,
    ]
};

/// A symmetric pool's placement must not depend on timing, and it never grows.
const SYMMETRIC_STAGES: [Stage; 2] = [Stage::Fit, Stage::Reclaim];

/// The next step towards serving a request. After any but the first, ask again.
#[derive(Debug)]
pub enum Step {
    /// Here is the block and its address.
    Done(BlockId, u64),
    /// Find out, without blocking, how much of this work has finished.
    Poll(Vec<Stamp>),
    /// Make the stream wait for this work on the device.
    Wait(Stamp),
    /// Map these pages.
    Map(Mapping),
    /// Unmap every idle view, however long their work takes: there are no addresses left.
    FreeAddresses,
    /// Let another thread finish with the driver.
    Later,
    /// Give the device a moment, and let go of all that has finished.
    Sweep,
    /// Ask the application for memory, or fail.
    Evict,
}

/// How far a request reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    #[default]
    Usual,
    /// There is no room to grow, so the budget and the bounds on searches no longer apply.
    Short,
    /// Other pools' idle pages may be taken too.
    Last,
}

/// What has been tried for one request.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    need: Need,
    /// A small request counts as large from here on, or the pool could grow for each size in turn.
    joined_large: bool,
    /// Small and large blocks may use each other's holes.
    mixes_sizes: bool,
    polled: bool,
    borrowed: bool,
    freed_addresses: bool,
    swept: bool,
    /// The most that the device is known to have left.
    pub device_room: Option<u64>,
    /// The stream cannot be made to wait.
    pub cannot_wait: bool,
    /// Other threads have had long enough.
    pub cannot_await_others: bool,
}

struct Planner<'a> {
    heap: &'a mut Heap,
    timeline: &'a Timeline,
    request: &'a Request,
    attempt: &'a mut Attempt,
    list: ListId,
    pool: PoolId,
    stream: Option<StreamId>,
    /// A stage has changed what the earlier ones would find.
    starts_again: bool,
}

impl Heap {
    /// Serves a request from any pool, or says what must happen first.
    pub fn next_step(
        &mut self,
        timeline: &Timeline,
        request: &Request,
        attempt: &mut Attempt,
    ) -> Result<Step, Refusal> {
        let mut planner = Planner::new(self, timeline, request, attempt);
        let pool = &planner.heap.pools[planner.pool];
        pool.check_usable()?;
        let is_small = request.bytes < pool.small_below && !planner.attempt.joined_large;
        planner.list = request.list.sized(is_small);
        let stages = if pool.spec.symmetric { &SYMMETRIC_STAGES[..] } else { &STAGES };
        let mut next = 0;
        loop {
            if let Some(step) = planner.run(stages[next]) {
                return Ok(step);
            }
            next = if std::mem::take(&mut planner.starts_again) { 0 } else { next + 1 };
        }
    }

    /// Counts a wait that was queued on [`Step::Wait`].
    pub fn count_inserted_wait(&mut self) {
        self.stats.inserted_waits += 1;
    }
}

impl<'a> Planner<'a> {
    fn new(
        heap: &'a mut Heap,
        timeline: &'a Timeline,
        request: &'a Request,
        attempt: &'a mut Attempt,
    ) -> Self {
        let (list, &FreeList { pool, stream, .. }) = (request.list, heap.blocks.list(request.list));
        Self { heap, timeline, request, attempt, list, pool, stream, starts_again: false }
    }

    fn run(&mut self, stage: Stage) -> Option<Step> {
        let is_short = self.attempt.need >= Need::Short;
        match stage {
            Stage::Fit => self.fit(self.list),
            Stage::Collect => {
                for pool in self.sources() {
                    self.heap.collect(self.timeline, pool, self.stream, self.request.bytes);
                }
                self.fit(self.list)
            }
            Stage::Adopt => self.adopt(),
            Stage::Exchange if self.join_large() => self.again(),
            Stage::Exchange => self.take_from_large().then(|| self.fit(self.list))?,
            Stage::Share => (self.attempt.mixes_sizes || !self.list.is_small())
                .then(|| self.fit(self.list.sized(!self.list.is_small())))?,

            Stage::Poll => self.poll(),
            Stage::WaitOverBudget => (!is_short && self.is_over_budget()).then(|| self.wait())?,
            Stage::View => self.reuse_view(),
            Stage::Borrow => self.take_from_other_pools().then(|| self.again())?,
            Stage::Map => self.map(),
            Stage::WaitForRoom => (is_short && self.could_ever_fit()).then(|| self.wait())?,
            Stage::Insist => self.insist(),
            Stage::AwaitOthers => (self.heap.pages.are_changing()
                && !self.attempt.cannot_await_others)
                .then_some(Step::Later),
            Stage::Reclaim => {
                let Attempt { swept, cannot_await_others, .. } = std::mem::take(self.attempt);
                *self.attempt = Attempt { swept: true, cannot_await_others, ..Attempt::default() };
                Some(if swept { Step::Evict } else { Step::Sweep })
            }
        }
    }

    fn again(&mut self) -> Option<Step> {
        self.starts_again = true;
        None
    }

    fn insist(&mut self) -> Option<Step> {
        self.attempt.need = match self.attempt.need {
            Need::Usual => Need::Short,
            Need::Short => Need::Last,
            Need::Last => return None,
        };
        (self.attempt.mixes_sizes, self.attempt.borrowed) = (true, false);
        self.attempt.polled &= self.attempt.need != Need::Last;
        self.again()
    }

    /// The pool, and then the others whose idle pages it may take.
    fn sources(&self) -> impl Iterator<Item = PoolId> + use<> {
        std::iter::once(self.pool).chain(self.lenders())
    }

    fn lenders(&self) -> Vec<PoolId> {
        let pools = &self.heap.pools;
        let mut others: Vec<_> = match self.attempt.need {
            Need::Last => pools.ids().collect(),
            _ => pools.draining().rev().take(CLOSED_POOLS_SEARCHED).collect(),
        };
        others.retain(|&other| {
            other != self.pool && pools[other].lends() && pools[other].spare() > 0
        });
        others
    }

    fn window(&self) -> usize {
        if self.attempt.need == Need::Usual || !self.could_ever_fit() { WINDOW } else { usize::MAX }
    }

    /// Whether the request would fit if nothing but live blocks stood in its way.
    fn could_ever_fit(&self) -> bool {
        let (pools, bytes) = (&self.heap.pools, self.request.bytes);
        let idle: u64 = self.sources().map(|id| pools[id].reserved - pools[id].live).sum();
        let pool = &pools[self.pool];
        bytes <= idle.saturating_add(self.room())
            && bytes <= pool.spec.cap.saturating_sub(pool.live)
    }

    /// The new bytes that the limit, the device and the pool's cap allow.
    fn room(&self) -> u64 {
        let room = self.heap.room().min(self.heap.pools[self.pool].room());
        room.min(self.attempt.device_room.unwrap_or(u64::MAX))
    }

    fn is_usable(&self, id: NodeId) -> bool {
        self.heap.blocking_uses(self.timeline, id, self.stream).next().is_none()
    }

    fn fit(&mut self, list: ListId) -> Option<Step> {
        let (blocks, bytes) = (&self.heap.blocks, self.request.bytes);
        // A symmetric pool has no later stage to look further in.
        let window =
            if self.heap.pools[self.pool].spec.symmetric { usize::MAX } else { self.window() };
        let closely = |list| blocks.closest(list, bytes, window).next();
        let hole = blocks
            .fit(list, bytes)
            .or_else(|| closely(list))
            .or_else(|| closely(blocks.list(list).ready))?;
        let id = self.heap.blocks.take_front(hole, bytes);
        let (block, address) = self.heap.hand_out(self.timeline, id, list, self.request);
        Some(Step::Done(block, address))
    }

    /// Takes over pending blocks until one fits, and then free ones.
    fn adopt(&mut self) -> Option<Step> {
        let (stream, window) = (self.stream?, self.window());
        for pool in self.sources() {
            let own = self.heap.list(pool, self.stream);
            let pending = &self.heap.pools[pool].pending;
            let queues: Vec<_> =
                pending.queues().filter(|queue| queue.0.sized(false) != own).collect();
            for queue in queues {
                let passed = self.timeline.passed(self.stream, queue.1);
                while let Some(entry) = {
                    let entries = self.heap.pools[pool].pending.up_to(queue, passed);
                    entries.take(window).find(|entry| self.is_usable(entry.id))
                } {
                    self.heap.pools[pool].pending.remove(queue, entry);
                    self.heap.end_pending(self.timeline, entry.id, own);
                    if let Some(done) = self.fit(self.list) {
                        return Some(done);
                    }
                }
            }
        }
        if self.attempt.need > Need::Usual {
            self.adopt_free(stream, self.list.sized(!self.list.is_small()));
        }
        self.adopt_free(stream, self.list);
        self.fit(self.list)
    }

    /// Of other streams' free blocks, a small one that does not fit by itself is worth more where it is.
    fn adopt_free(&mut self, stream: StreamId, own: ListId) {
        let (bytes, window) = (self.request.bytes, self.window());
        let others =
            self.heap.pools[self.pool].by_stream.iter().filter(|(other, _)| **other != stream);
        let others: Vec<_> = others.map(|(_, list)| list.sized(own.is_small())).collect();
        let least = if window == WINDOW { self.heap.policy.granularity } else { 0 };
        let parts: Vec<_> = {
            let blocks = &self.heap.blocks;
            let fitting = others.iter().flat_map(|&list| blocks.closest(list, bytes, window));
            let best = fitting.filter(|&id| self.is_usable(id)).min_by_key(|&id| blocks[id].bytes);
            let large = others.iter().filter(|_| best.is_none());
            let large = large.flat_map(|&list| self.usable(blocks.down_to(list, least)));
            best.into_iter().chain(large).map(|id| (id, blocks[id].range())).collect()
        };
        self.heap.transfer(self.timeline, &parts, own);
    }

    /// The usable ones among some blocks, until too many have been passed over.
    fn usable(&self, blocks: impl Iterator<Item = NodeId>) -> impl Iterator<Item = NodeId> {
        let mut misses_left = self.window();
        let judged = blocks.map(|id| (id, self.is_usable(id)));
        let judged = judged.take_while(move |&(_, usable)| {
            misses_left -= usize::from(!usable);
            misses_left > 0
        });
        judged.filter_map(|(id, usable)| usable.then_some(id))
    }
}
