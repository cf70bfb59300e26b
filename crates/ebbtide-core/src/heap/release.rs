//! Giving pages and addresses back. Only what the *host* has seen finish is ever unmapped.

use std::cmp::Reverse;

use super::{Heap, PageHandle, PoolId, PoolKind};
use crate::clock::{Clock, Stamp};
use crate::history::Action;
use crate::space::{NodeId, State};
use crate::stats::Trimmed;

/// An order to unmap one page, whose outcome goes to [`Heap::finish_release`].
#[derive(Debug)]
#[must_use]
pub struct Release {
    /// Where it is mapped.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// The page to release afterwards; `None` for the old address of a page that lives on.
    pub handle: Option<PageHandle>,
    node: NodeId,
}

impl Heap {
    /// The latest work on each stream that keeps free pages or old addresses from being unmapped.
    pub fn unfinished(&self) -> Vec<Stamp> {
        let pools: Vec<usize> = (0..self.pools.len()).collect();
        let debts =
            self.pools.iter().filter(|pool| pool.closed).flat_map(|pool| pool.debt.stamps());
        let retired = self.retired.iter().filter_map(|&id| self.last_use(id));
        self.latest_unseen(self.withheld(&pools, None).1.into_iter().chain(debts).chain(retired))
    }

    /// The bytes of old addresses that should be unmapped now, and their last uses.
    ///
    /// An old address holds no memory, and unmapping it costs most of a move. So as many are let be
    /// as there are addresses in use, which a job that settles down never exceeds.
    pub fn addresses_due(&self) -> Option<(u64, Vec<Stamp>)> {
        let excess = self.retired_bytes.saturating_sub(self.stats.reserved_bytes);
        let last_uses = self.retired.iter().filter_map(|&id| self.last_use(id));
        (excess > 0).then(|| (excess, self.latest_unseen(last_uses)))
    }

    /// For each stream, the last of these that the host has not seen finish.
    pub(super) fn latest_unseen(&self, work: impl IntoIterator<Item = Stamp>) -> Vec<Stamp> {
        let mut latest = Clock::default();
        work.into_iter().for_each(|stamp| latest.advance(stamp));
        latest.stamps().filter(|&stamp| !self.timeline.seen(stamp)).collect()
    }

    /// Orders to unmap, oldest first, about `bytes` of old addresses whose work has been seen.
    pub fn take_retired(&mut self, mut bytes: u64) -> Vec<Release> {
        let mut retired = std::mem::take(&mut self.retired);
        let done = retired.extract_if(.., |&mut id| {
            let due = bytes > 0 && self.last_use(id).is_none_or(|stamp| self.timeline.seen(stamp));
            bytes = bytes.saturating_sub(u64::from(due) * self.space[id].bytes);
            due
        });
        let done: Vec<NodeId> = done.collect();
        self.retired = retired;
        self.open_orders += done.len();
        let orders = done.into_iter().map(|id| {
            let node = &mut self.space[id];
            node.state = State::Changing;
            self.retired_bytes -= node.bytes;
            Release { address: node.address, bytes: node.bytes, handle: None, node: id }
        });
        orders.collect()
    }

    /// Orders to release up to `bytes` of the idle pages that no reservation needs.
    pub fn take_idle_up_to(&mut self, mut bytes: u64) -> Vec<Release> {
        let orders = (0..self.pools.len()).flat_map(|pool| {
            let orders = self.take_idle_in(pool, self.pools[pool].reserved.saturating_sub(bytes));
            bytes = bytes.saturating_sub(orders.iter().map(|order| order.bytes).sum());
            orders
        });
        orders.collect()
    }

    /// Ends a period of idle release. Returns orders for the pages that each pool has not needed
    /// in this period, nor the application reserved.
    pub fn take_unneeded(&mut self) -> Vec<Release> {
        let pools = 0..self.pools.len();
        let orders = pools.flat_map(|pool| {
            let keep = self.pools[pool].end_period();
            self.take_idle_in(pool, keep)
        });
        orders.collect()
    }

    /// Orders to release one pool's idle pages, highest first, while it keeps `keep` bytes.
    pub(super) fn take_idle_in(&mut self, pool: usize, keep: u64) -> Vec<Release> {
        if !self.pools[pool].gives_pages() {
            return Vec::new();
        }
        self.settle();
        self.promote(pool, None);
        let state = &self.pools[pool];
        let mut allowance = state.spare().min(state.reserved.saturating_sub(keep));
        let mut pages: Vec<_> = self.idle_pages(pool).collect();
        pages.sort_unstable_by_key(|&(_, address, _)| Reverse(address));
        pages.retain(|&(_, _, bytes)| {
            allowance.checked_sub(bytes).map(|left| allowance = left).is_some()
        });
        self.open_orders += pages.len();
        // Upwards, since a block's upper part keeps its id.
        let orders = pages.into_iter().rev().map(|(block, address, bytes)| {
            self.pools[pool].begin_order(bytes);
            let handle = self.pages.get(&address).map(|page| page.handle);
            Release { address, bytes, handle, node: self.carve(block, address..address + bytes) }
        });
        orders.collect()
    }

    /// The block, address and size of each page that lies wholly in a ready block.
    fn idle_pages(&self, pool: usize) -> impl Iterator<Item = (NodeId, u64, u64)> + '_ {
        let ready = &self.lanes[self.pools[pool].ready as usize].bins;
        ready.at_least(&self.space, self.policy.granularity).flat_map(move |block| {
            let pages = self.pages_within(self.space[block].range());
            pages.map(move |(address, page)| (block, address, page.bytes))
        })
    }

    /// Takes the outcome of an order. One that failed leaves its page as it was.
    pub fn finish_release(&mut self, release: Release, unmapped: bool) {
        let Release { address, bytes, handle, node } = release;
        self.open_orders -= 1;
        if handle.is_none() {
            return if unmapped { self.open_gap(node) } else { self.retire(node) };
        }
        let pool = self.pool_of(node);
        self.pools[pool].end_order(bytes);
        if !unmapped {
            self.file_ready(node);
            return;
        }
        self.pages.remove(&address);
        self.pools[pool].reserved -= bytes;
        self.stats.reserved_bytes -= bytes;
        self.stats.pages_released += 1;
        self.log(Action::PageReleased, address, bytes, None, None);
        self.open_gap(node);
    }

    /// Says why each reserved byte is still held.
    pub fn explain_kept(&self, released_bytes: u64) -> Trimmed {
        let mut kept = Trimmed { released_bytes, ..Trimmed::default() };
        for (index, pool) in self.pools.iter().enumerate().filter(|(_, pool)| pool.holds_memory()) {
            kept.live_bytes += pool.live;
            let mut idle = pool.reserved - pool.live;
            if pool.kind != PoolKind::Movable {
                kept.pinned_bytes += idle;
                continue;
            }
            let unfinished = self.withheld(&[index], None).0;
            kept.unfinished_bytes += unfinished;
            idle -= unfinished;
            let whole: u64 = self.idle_pages(index).map(|(_, _, bytes)| bytes).sum();
            let promised = if pool.guaranteed > 0 { whole } else { 0 };
            kept.reservation_bytes += promised;
            kept.fragmented_bytes += idle - promised;
        }
        kept
    }

    /// Every mapping and page, for a runtime that is closing and has drained its streams.
    pub fn all_mappings(&self) -> Vec<(u64, u64, Option<PageHandle>)> {
        let retired = self.retired.iter().map(|&id| &self.space[id]);
        let pages = self.pages.iter().filter(|(_, page)| self.pools[page.pool].holds_memory());
        retired
            .map(|node| (node.address, node.bytes, None))
            .chain(pages.map(|(&address, page)| (address, page.bytes, Some(page.handle))))
            .collect()
    }

    /// Orders to release the idle pages of one pool.
    pub fn take_idle_of(&mut self, pool: PoolId) -> Vec<Release> {
        self.take_idle_in(pool.0, 0)
    }

    pub(super) fn retire(&mut self, id: NodeId) {
        self.space[id].state = State::Retired;
        self.retired_bytes += self.space[id].bytes;
        self.retired.push(id);
    }

    /// Returns unmapped addresses to the gaps.
    pub(super) fn open_gap(&mut self, id: NodeId) {
        let (left, right) = (self.space[id].left, self.space[id].right);
        match [left, right].map(|side| self.space[side].state == State::Gap) {
            [true, also_right] => {
                self.space.absorb_right(left);
                if also_right {
                    self.gaps.retain(|&gap| gap != right);
                    self.space.absorb_right(left);
                }
            }
            [false, true] => self.space.absorb_left(right),
            [false, false] => {
                self.space[id].state = State::Gap;
                self.gaps.push(id);
            }
        }
    }
}
