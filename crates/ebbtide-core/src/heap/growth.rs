//! Making a range that fits, out of free pages first and new ones second.
//!
//! A plan sets its pages and addresses aside, the caller maps them with no lock held, and the
//! plan is then committed or abandoned. A moved page stays mapped at its old address, which is
//! retired until the host has seen its last use there finish.

use super::{Advice, Attempt, BlockId, Heap, Page, PageHandle, PoolId, PoolKind, Request};
use crate::history::Action;
use crate::space::{Clean, NIL, NodeId, State};

/// One page to map.
#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// Where.
    pub address: u64,
    /// The page's size.
    pub bytes: u64,
    /// The page. `None` asks the caller to create it and put it here.
    pub handle: Option<PageHandle>,
    /// The claimed node at a moved page's old address.
    source: NodeId,
}

impl Mapping {
    /// Whether the page is new, not moved.
    pub fn is_new(&self) -> bool {
        self.source == NIL
    }
}

/// An order to map adjacent pages. It must be committed or abandoned.
#[derive(Debug)]
#[must_use]
pub struct Growth {
    /// In address order; never empty.
    pub pages: Vec<Mapping>,
    /// Whether NCCL must be able to register the pages.
    pub exportable: bool,
    lane: u32,
    target: NodeId,
    /// The claimed free block that the pages will extend.
    anchor: NodeId,
}

impl Growth {
    /// The bytes of all its pages.
    pub fn bytes(&self) -> u64 {
        self.pages.iter().map(|page| page.bytes).sum()
    }

    /// The bytes that the driver must provide.
    pub fn new_bytes(&self) -> u64 {
        self.pages.iter().filter(|page| page.is_new()).map(|page| page.bytes).sum()
    }
}

/// A free page that could move: the block it lies in, its address and its size.
type Source = (NodeId, u64, u64);

impl Heap {
    /// The pool, and then, if `borrowing`, the others whose idle pages it may take.
    pub(super) fn sources(&self, pool: usize, borrowing: bool) -> Vec<usize> {
        let lends = |other: usize| self.pools[other].gives_pages() && !self.pools[other].retired;
        let others =
            (0..self.pools.len()).filter(|&other| borrowing && other != pool && lends(other));
        std::iter::once(pool).chain(others).collect()
    }

    /// The new bytes that the limit and the device allow.
    pub(super) fn room(&self, device_room: u64) -> u64 {
        let taken = self.stats.reserved_bytes + self.incoming_bytes;
        self.policy.limit.saturating_sub(taken).min(device_room)
    }

    /// Whether the request would fit if nothing but live blocks stood in its way.
    pub(super) fn could_ever_fit(&self, pool: usize, bytes: u64, attempt: &Attempt) -> bool {
        let sources = self.sources(pool, attempt.borrowing);
        let idle: u64 = sources.iter().map(|&p| self.pools[p].reserved - self.pools[p].live).sum();
        let pool = &self.pools[pool];
        bytes <= idle.saturating_add(self.room(attempt.device_room))
            && bytes <= pool.cap.saturating_sub(pool.live)
    }

    pub(super) fn plan_growth(&mut self, request: &Request, attempt: &Attempt) -> Advice {
        let lane = request.lane.0;
        let pool = self.lanes[lane as usize].pool;
        // A fence over the whole device may never fire, and each move uses up addresses until then.
        let stream = self.lanes[lane as usize].stream;
        let spares_addresses = stream.is_some_and(|stream| self.timeline.fences_device(stream))
            && self.retired_bytes > self.address_bytes / 4
            && request.bytes <= self.room(attempt.device_room).min(self.pools[pool].room());
        // An anchor that leaves too little room after all is no reason to fail.
        for anchor in [self.best_anchor(request), NIL] {
            let missing = request.bytes - self.space[anchor].bytes;
            let movable = if spares_addresses { 0 } else { missing };
            let (sources, moved, borrowed) = self.pick_pages(lane, anchor, movable, attempt);
            let cap_room = self.pools[pool].room() - borrowed;
            let room = self.room(attempt.device_room).min(cap_room);
            let page = self.policy.page_for(self.pools[pool].reserved + missing, &self.stats);
            let Some(sizes) = self.new_page_sizes(missing.saturating_sub(moved), page, room) else {
                return Advice::Exhausted;
            };
            let bytes = moved + sizes.iter().sum::<u64>();
            let Some(target) = self.claim_addresses(pool, anchor, bytes) else {
                continue;
            };
            if anchor != NIL {
                self.unlist(anchor);
                self.space[anchor].state = State::Claimed;
            }
            self.pools[pool].incoming += borrowed;
            return Advice::Grow(self.order(lane, target, anchor, &sources, &sizes));
        }
        Advice::OutOfAddresses
    }

    /// Plans new pages until the pool holds `bytes`. `Ok(None)` means that it already does.
    pub fn plan_reserve(&mut self, pool: PoolId, bytes: u64) -> Result<Option<Growth>, Advice> {
        let state = &self.pools[pool.0];
        let missing = bytes.saturating_sub(state.reserved);
        if missing == 0 {
            return Ok(None);
        }
        let page = match state.kind {
            PoolKind::Registered => u64::MAX,
            _ => self.policy.page_for(bytes, &self.stats),
        };
        let (ready, room) = (state.ready, self.room(u64::MAX).min(state.room()));
        let exact = missing.checked_next_multiple_of(self.policy.granularity);
        let sizes = exact.and_then(|exact| self.new_page_sizes(missing, page, room.min(exact)));
        let sizes = sizes.ok_or(Advice::Exhausted)?;
        let target = self.claim_addresses(pool.0, NIL, sizes.iter().sum());
        Ok(Some(self.order(ready, target.ok_or(Advice::OutOfAddresses)?, NIL, &[], &sizes)))
    }

    /// Whether the pool could hold `bytes` if other pools kept only what is live.
    pub fn could_reserve(&self, pool: PoolId, bytes: u64) -> bool {
        let pool = &self.pools[pool.0];
        let others = self.stats.live_bytes.saturating_sub(pool.live);
        bytes <= pool.cap.min(self.policy.limit.saturating_sub(others))
    }

    /// The largest block at hand with enough unmapped addresses after it.
    fn best_anchor(&self, request: &Request) -> NodeId {
        let lanes = [request.lane.0, self.lanes[request.lane.0 as usize].ready];
        let anchors = self.gaps.iter().filter_map(|&gap| {
            let (id, room) = (self.space[gap].left, self.space[gap].bytes);
            let node = &self.space[id];
            let at_hand = node.state == State::Free && lanes.contains(&node.lane);
            (at_hand && node.bytes + room >= request.bytes).then_some(id)
        });
        anchors.max_by_key(|&id| self.space[id].bytes).unwrap_or(NIL)
    }

    /// Free pages for up to `missing` bytes; their bytes; and how many of those are other pools'.
    fn pick_pages(
        &self,
        lane: u32,
        anchor: NodeId,
        missing: u64,
        attempt: &Attempt,
    ) -> (Vec<Source>, u64, u64) {
        let (own, stream) = (self.lanes[lane as usize].pool, self.lanes[lane as usize].stream);
        let (mut picked, mut moved, mut borrowed) = (Vec::new(), 0, 0);
        for pool in self.sources(own, attempt.borrowing) {
            let state = &self.pools[pool];
            if !state.gives_pages() {
                continue;
            }
            let mut allowance = match pool == own {
                true => u64::MAX,
                false => state.spare().min(self.pools[own].room() - borrowed),
            };
            let lanes = state.lanes().map(|lane| &self.lanes[lane as usize]);
            let mut blocks: Vec<NodeId> = lanes
                .filter(|lane| [None, stream].contains(&lane.stream))
                .flat_map(|lane| lane.bins.at_least(&self.space, self.policy.granularity))
                .filter(|&id| id != anchor)
                .collect();
            // Small holes first: the large ones may yet fit a request as they are.
            blocks.sort_unstable_by_key(|&id| self.space[id].bytes);
            for block in blocks {
                for (address, page) in self.pages_within(self.space[block].range()) {
                    if moved >= missing {
                        return (picked, moved, borrowed);
                    }
                    if let Some(left) = allowance.checked_sub(page.bytes) {
                        allowance = left;
                        picked.push((block, address, page.bytes));
                        moved += page.bytes;
                        borrowed += if pool == own { 0 } else { page.bytes };
                    }
                }
            }
        }
        (picked, moved, borrowed)
    }

    /// Pages of at most `page` bytes that hold `missing` within `room`.
    fn new_page_sizes(&self, missing: u64, page: u64, room: u64) -> Option<Vec<u64>> {
        let room = room - room % self.policy.granularity;
        if missing > room {
            return None;
        }
        let mut left = missing.checked_next_multiple_of(page).map_or(room, |bytes| bytes.min(room));
        let sizes = std::iter::from_fn(|| {
            let bytes = left.min(page);
            left -= bytes;
            (bytes > 0).then_some(bytes)
        });
        Some(sizes.collect())
    }

    /// Sets addresses aside: right after the anchor, or else in the lowest gap that has room.
    fn claim_addresses(&mut self, pool: usize, anchor: NodeId, bytes: u64) -> Option<NodeId> {
        let fits = |&gap: &NodeId| self.space[gap].bytes >= bytes;
        let gap = match anchor {
            NIL => self.gaps.iter().copied().filter(fits).min_by_key(|&g| self.space[g].address),
            _ => Some(self.space[anchor].right).filter(fits),
        }?;
        // Pools that grow in turn would otherwise cut each other's ranges into pieces.
        let left = self.space[gap].left;
        if self.space[left].state.is_backed() && self.pool_of(left) != pool {
            let half = (self.space[gap].bytes - bytes) / 2;
            let half = half - half % self.policy.granularity;
            if half >= bytes {
                self.gaps.push(self.space.split_front(gap, half));
            }
        }
        let target = if self.space[gap].bytes == bytes {
            self.gaps.retain(|&other| other != gap);
            gap
        } else {
            self.space.split_front(gap, bytes)
        };
        self.space[target].state = State::Changing;
        Some(target)
    }

    fn order(
        &mut self,
        lane: u32,
        target: NodeId,
        anchor: NodeId,
        sources: &[Source],
        sizes: &[u64],
    ) -> Growth {
        let mut pages = Vec::with_capacity(sources.len() + sizes.len());
        // A block's pages come in address order, and its upper part keeps its id.
        for &(block, old, bytes) in sources {
            let handle = self.pages.get(&old).map(|page| page.handle);
            let source = self.carve(block, old..old + bytes);
            let lender = self.pool_of(source);
            self.pools[lender].begin_order(bytes);
            pages.push(Mapping { address: 0, bytes, handle, source });
        }
        pages.extend(sizes.iter().map(|&bytes| Mapping {
            address: 0,
            bytes,
            handle: None,
            source: NIL,
        }));
        let mut address = self.space[target].address;
        for page in &mut pages {
            page.address = address;
            address += page.bytes;
        }
        let new_bytes: u64 = sizes.iter().sum();
        let pool = &mut self.pools[self.lanes[lane as usize].pool];
        pool.incoming += new_bytes;
        pool.begin_order(0);
        self.incoming_bytes += new_bytes;
        self.open_orders += 1;
        self.space[target].lane = lane;
        Growth { pages, exportable: pool.kind == PoolKind::Registered, lane, target, anchor }
    }

    /// Takes in a growth whose pages are all mapped, and serves its request.
    pub fn commit_and_allocate(&mut self, growth: Growth, request: &Request) -> (BlockId, u64) {
        let hole = self.commit_pages(growth);
        self.take(hole, request)
    }

    /// Takes in a reservation whose pages are all mapped.
    pub fn commit(&mut self, growth: Growth) {
        self.commit_pages(growth);
    }

    fn commit_pages(&mut self, growth: Growth) -> NodeId {
        let pool = self.end_order(&growth);
        let stream = self.lanes[growth.lane as usize].stream;
        let (mut epoch, mut clean) = (0, Clean::default());
        for mapping in &growth.pages {
            let Mapping { address, bytes, source, .. } = *mapping;
            let action = if mapping.is_new() {
                self.stats.pages_created += 1;
                self.stats.reserved_bytes += bytes;
                Action::PageCreated
            } else {
                let (old, lender) = (self.space[source].address, self.pool_of(source));
                self.pages.remove(&old);
                self.pools[lender].reserved -= bytes;
                self.retire(source);
                self.stats.pages_moved += 1;
                Action::PageMoved(old)
            };
            // The page's work at its old address is still its work at the new one.
            match self.last_use(source).filter(|_| source != NIL) {
                Some(stamp) => epoch = epoch.max(stamp.epoch),
                None => clean = clean.join(Clean { start: address, bytes }),
            }
            self.pages.extend(mapping.handle.map(|handle| (address, Page { bytes, handle, pool })));
            self.pools[pool].reserved += bytes;
            self.log(action, address, bytes, stream, None);
        }
        let state = &mut self.pools[pool];
        state.peak_reserved = state.peak_reserved.max(state.reserved);
        self.stats.peak_reserved_bytes =
            self.stats.peak_reserved_bytes.max(self.stats.reserved_bytes);

        if growth.anchor != NIL {
            let anchor = &self.space[growth.anchor];
            (epoch, clean) = (epoch.max(anchor.epoch), anchor.clean.join(clean));
            self.space.absorb_left(growth.target);
        }
        self.file(growth.target, growth.lane, epoch, clean)
    }

    /// Undoes a growth of which the first `mapped` pages were mapped. Their addresses are retired;
    /// the caller releases the pages that it created.
    pub fn abandon(&mut self, growth: Growth, mapped: usize) {
        self.end_order(&growth);
        let mut rest = growth.target;
        for mapping in &growth.pages[..mapped] {
            let alias = match self.space[rest].bytes == mapping.bytes {
                true => std::mem::replace(&mut rest, NIL),
                false => self.space.split_front(rest, mapping.bytes),
            };
            self.space[alias].clean = Clean { start: mapping.address, bytes: mapping.bytes };
            self.retire(alias);
        }
        if rest != NIL {
            self.open_gap(rest);
        }
        let claimed = growth.pages.iter().map(|page| page.source).chain([growth.anchor]);
        for id in claimed.filter(|&id| id != NIL) {
            self.file_again(id);
        }
    }

    fn end_order(&mut self, growth: &Growth) -> usize {
        let pool = self.lanes[growth.lane as usize].pool;
        for page in growth.pages.iter().filter(|page| !page.is_new()) {
            let lender = self.pool_of(page.source);
            self.pools[lender].end_order(page.bytes);
            self.pools[pool].incoming -= if lender == pool { 0 } else { page.bytes };
        }
        self.pools[pool].incoming -= growth.new_bytes();
        self.pools[pool].end_order(0);
        self.incoming_bytes -= growth.new_bytes();
        self.open_orders -= 1;
        pool
    }
}
