//! Where a request's pages come from when its own holes are not enough, and where new ones go.

use std::ops::Range;

use super::stitching::{Holes, length};
use super::{Attempt, Planner, Step, WINDOW};
use crate::blocks::{ListId, NodeId, State};
use crate::heap::{Heap, Part, Request};
use crate::policy::Policy;
use crate::pools::PoolId;
use crate::timeline::Timeline;

/// A named pool starts with this many times its size in vacant addresses above it.
const ADDRESSES_AHEAD: u64 = 16;

/// Vacant addresses for new pages, and the size of the hole that those would extend.
struct Site {
    gap: Range<u64>,
    hole: u64,
}

impl Heap {
    /// Brings the request's pool up to its bytes, at the cost of closed pools first. `None` means
    /// that it has them.
    pub fn next_step_to_reserve(&mut self, timeline: &Timeline, request: &Request) -> Option<Step> {
        let (list, pool) = (request.list, self.blocks.list(request.list).pool);
        if self.pools[pool].open_maps > 0 && self.pools[pool].reserved < request.bytes {
            return Some(Step::Later);
        }
        let attempt = &mut Attempt::default();
        let mut planner = Planner::new(self, timeline, request, attempt);
        let missing = |heap: &Heap| request.bytes.saturating_sub(heap.pools[pool].reserved);
        let symmetric = planner.heap.pools[pool].spec.symmetric;
        for lender in planner.lenders().into_iter().filter(|_| !symmetric) {
            planner.heap.collect(timeline, lender, None, u64::MAX);
            let streams: Vec<_> =
                planner.heap.pools[lender].by_stream.keys().copied().map(Some).collect();
            for stream in [None].into_iter().chain(streams) {
                (planner.stream, planner.list) = (stream, planner.heap.list(pool, stream));
                planner.take_pages(lender, missing(planner.heap));
            }
        }
        (planner.stream, planner.list) = (None, list);
        let missing = Some(missing(planner.heap)).filter(|&bytes| bytes > 0)?;
        let policy = planner.heap.policy;
        let page = if symmetric {
            u64::MAX
        } else {
            policy.page_for(request.bytes, u64::MAX, &planner.heap.stats)
        };
        let exact = missing.next_multiple_of(policy.granularity);
        let step = planner.site(&Holes(Vec::new()), exact, false).and_then(|site| {
            let sizes = policy.cut_into_pages(missing, page, planner.room().min(exact))?;
            Some(Step::Map(planner.heap.begin_growth(list, site.gap.start, &sizes)))
        });
        Some(step.unwrap_or(Step::Sweep))
    }
}

impl Planner<'_> {
    /// Makes a small request a large one, if the small holes that it does not fit are too much waste.
    pub(super) fn join_large(&mut self) -> bool {
        let (blocks, reserved) = (&self.heap.blocks, self.heap.pools[self.pool].reserved);
        let own = blocks.list(self.list);
        let idle = own.bins.bytes + self.stream.map_or(0, |_| blocks.list(own.ready).bins.bytes);
        let joins = self.list.is_small() && Policy::joins_large(self.request.bytes, idle, reserved);
        if joins {
            (self.attempt.joined_large, self.list) = (true, self.list.sized(false));
        }
        joins
    }

    /// Gives a small request the pages that it needs from among the large blocks.
    pub(super) fn take_from_large(&mut self) -> bool {
        let part = self.list.is_small().then(|| self.pages_for_request(self.pool, false)).flatten();
        part.map(|part| self.heap.transfer(self.timeline, &[part], self.list)).is_some()
    }

    /// Before growing, a large request takes back the pages that small blocks have emptied, so that
    /// the two peaks do not add up. If only holes make the pool grow, the sizes mix. Returns whether
    /// there is more to try.
    fn look_to_other_size(&mut self) -> bool {
        let parts: Vec<_> =
            self.free_pages(self.pool, true).filter(|_| !self.list.is_small()).collect();
        self.heap.transfer(self.timeline, &parts, self.list);
        !parts.is_empty()
            || (!self.is_rising() && !std::mem::replace(&mut self.attempt.mixes_sizes, true))
    }

    /// Pages change pool where they are. Returns whether any did.
    pub(super) fn take_from_other_pools(&mut self) -> bool {
        let lenders = self.lenders();
        if lenders.is_empty() || !self.could_ever_fit() {
            return false;
        }
        let fitting = lenders.iter().find_map(|&lender| {
            let mut runs =
                [true, false].into_iter().filter_map(|small| self.pages_for_request(lender, small));
            runs.find(|part| length(&part.1) <= self.allowance(lender))
        });
        if let Some(part) = fitting {
            self.heap.transfer(self.timeline, &[part], self.list);
            return true;
        }
        let wanted =
            self.request.bytes.saturating_sub(self.holes().usable(&self.heap.pages).bytes());
        // A small block is not stitched while there is room, so it has no use for scattered pages.
        if (self.list.is_small() && self.window() == WINDOW) || self.attempt.borrowed {
            return false;
        }
        let take = |taken, lender| taken + self.take_pages(lender, wanted.saturating_sub(taken));
        self.attempt.borrowed = lenders.into_iter().fold(0, take) > 0;
        self.attempt.borrowed
    }

    fn allowance(&self, lender: PoolId) -> u64 {
        self.heap.pools[lender].spare().min(self.heap.pools[self.pool].room())
    }

    /// Takes a lender's free pages until they hold `bytes`, and returns how much they do.
    fn take_pages(&mut self, lender: PoolId, bytes: u64) -> u64 {
        let (allowance, mut taken, mut parts) = (self.allowance(lender), 0, Vec::new());
        let runs = self.free_pages(lender, false).chain(self.free_pages(lender, true));
        for page in
            runs.flat_map(|(id, run)| self.heap.pages.within(run).map(move |home| (id, home)))
        {
            if taken >= bytes {
                break;
            }
            if taken + length(&page.1) <= allowance {
                taken += length(&page.1);
                parts.push(page);
            }
        }
        self.heap.transfer(self.timeline, &parts, self.list);
        taken
    }

    /// The runs of whole pages in a pool's usable small or large holes.
    fn free_pages(&self, pool: PoolId, small: bool) -> impl Iterator<Item = Part> {
        let holes = self.heap.pools[pool].lists().flat_map(move |list| {
            self.usable(self.heap.blocks.down_to(list.sized(small), self.heap.policy.granularity))
        });
        holes.filter_map(|id| Some((id, self.whole_pages(id)?)))
    }

    fn whole_pages(&self, id: NodeId) -> Option<Range<u64>> {
        self.heap.pages.whole_part(self.heap.blocks[id].range()).filter(|run| !run.is_empty())
    }

    /// The fewest adjacent pages, in one of a pool's usable holes, that hold the request.
    fn pages_for_request(&self, pool: PoolId, small: bool) -> Option<Part> {
        let (heap, bytes) = (&*self.heap, self.request.bytes);
        let largest =
            |list: ListId| heap.blocks.down_to(list.sized(small), bytes).take(self.window());
        let holes = heap.pools[pool].lists().flat_map(largest).filter(|&id| self.is_usable(id));
        let runs = holes
            .filter_map(|id| Some((id, self.whole_pages(id).filter(|run| length(run) >= bytes)?)));
        // The highest, since large blocks fill the heap from the bottom.
        let (id, run) = runs.max_by_key(|(_, run)| run.start)?;
        Some((id, heap.pages.at(run.end - bytes)?.0.start..run.end))
    }

    /// Whether the request takes the pool beyond both its record and its reservation.
    fn is_rising(&self) -> bool {
        let pool = &self.heap.pools[self.pool];
        pool.live + self.request.bytes > pool.peaks.record().max(pool.wanted).max(pool.guaranteed)
    }

    /// A view if it saves enough memory, with new pages for what the holes lack; else new pages.
    pub(super) fn map(&mut self) -> Option<Step> {
        let (holes, bytes) = (self.holes(), self.request.bytes);
        let (usable, site) = (holes.usable(&self.heap.pages), self.site(&holes, bytes, true));
        let extended = site.as_ref().map_or(0, |site| site.hole);
        let price = Policy::price_of_view(bytes, self.heap.pools[self.pool].reserved);
        let is_worthless =
            usable.bytes().min(bytes) <= extended + u64::from(self.is_rising()) * price;
        if (is_worthless || usable.bytes() < bytes) && self.look_to_other_size() {
            return self.again();
        }
        // A fence over the whole device may never fire, and views use up addresses until it does.
        let spares_addresses =
            self.stream.is_some_and(|stream| self.timeline.fences_device(stream))
                && self.heap.pages.alias_bytes > self.heap.pages.address_bytes / 4;
        if (is_worthless || spares_addresses)
            && let Some(step) = site.and_then(|site| self.grow(site, bytes - extended))
        {
            return Some(step);
        }
        let step = match bytes.saturating_sub(usable.bytes()) {
            0 => {
                let parts = usable.parts(&self.heap.pages, bytes);
                self.heap.begin_view(self.list, &parts).map(Step::Map)
            }
            missing if missing.next_multiple_of(self.heap.policy.granularity) > self.room() => {
                return None;
            }
            missing => self.site(&holes, missing, false).and_then(|site| self.grow(site, missing)),
        };
        step.or_else(|| {
            if !std::mem::replace(&mut self.attempt.freed_addresses, true) {
                return Some(Step::FreeAddresses);
            }
            self.site(&holes, bytes, true).and_then(|site| self.grow(site, bytes - extended))
        })
    }

    fn grow(&mut self, site: Site, missing: u64) -> Option<Step> {
        let Heap { policy, pools, stats, .. } = &*self.heap;
        let most = match self.list.is_small() {
            true => Policy::largest_small_page(pools[self.pool].small_bytes),
            false if self.is_rising() => u64::MAX,
            // Only holes make it grow, so it is unlikely to need the rest of a page.
            false => missing.next_multiple_of(policy.granularity),
        };
        let page = policy.page_for(pools[self.pool].reserved + missing, most, stats);
        let sizes = policy.cut_into_pages(missing, page, self.room().min(length(&site.gap)))?;
        Some(Step::Map(self.heap.begin_growth(self.list, site.gap.start, &sizes)))
    }

    /// Where pages for `bytes` go: after the largest hole that has vacant addresses above it, or
    /// where the pool last grew, or else in a run of their own. The hole is a part of
    /// `bytes` only `with_hole`.
    fn site(&self, holes: &Holes, bytes: u64, with_hole: bool) -> Option<Site> {
        let Heap { blocks, pages, pools, policy, .. } = &*self.heap;
        let (pool, own) = (&pools[self.pool], [self.list, blocks.list(self.list).ready]);
        let top = pool.tops[usize::from(self.list.is_small())];
        let ends_run = |&&(id, _): &&Part| blocks[blocks[id].right].state == State::Edge;
        // Above its top lie the small blocks' addresses.
        let ends = holes.0.iter().filter(ends_run).filter(|(_, hole)| hole.end < top);
        let sites = ends.map(|(_, hole)| hole.end).chain([top]).filter_map(|address| {
            let gap = pages.gaps.containing(address)?;
            let below =
                blocks.space.ending_at(gap.start).filter(|&id| self.heap.pool_of(id) == self.pool);
            let hole = below
                .map(|id| &blocks[id])
                .filter(|node| node.state == State::Free && own.contains(&node.list));
            // A bounded search may have passed over a hole that needs no extending.
            let hole = hole.map(|node| node.bytes).filter(|&hole| !with_hole || hole < bytes);
            let hole = hole.unwrap_or(0);
            let fits = u64::from(with_hole) * hole + length(&gap) >= bytes;
            ((below.is_some() || gap.start == top) && fits).then_some(Site { gap, hole })
        });
        sites.max_by_key(|site| site.hole).or_else(|| {
            let gap = pages.gaps.largest().filter(|gap| length(gap) >= bytes)?;
            // The default pool's large blocks rise from the bottom, and nothing must be in their way.
            let ahead = match (self.pool, self.list.is_small()) {
                (PoolId::DEFAULT, false) => length(&gap),
                (PoolId::DEFAULT, true) => length(&gap) / 4,
                _ => (pool.reserved + bytes)
                    .max(policy.granularity)
                    .saturating_mul(ADDRESSES_AHEAD)
                    .min(length(&gap) / 2),
            };
            let start = gap.end - ahead.max(bytes).next_multiple_of(policy.granularity);
            Some(Site { gap: start..gap.end, hole: 0 })
        })
    }
}
