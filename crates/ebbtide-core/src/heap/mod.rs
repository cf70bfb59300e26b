//! One kind of memory: its blocks, pages and pools, and the changes that span them.
//!
//! This file is the fast path of an allocation and a free. The [planner](crate::planner) chooses
//! what to do on a miss, and the other files here apply its choices. The heap is lent the timeline
//! and the tracker, and keeps neither.

mod dropping;
mod fixed;
mod growable;
mod paging;
mod pinned;
mod pooling;
mod release;
mod shortage;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use paging::Mapping;
pub(crate) use paging::Part;
pub use shortage::PressureCause;

use crate::blocks::{Blocks, ListId, Node, NodeId, ReadyPart, State};
use crate::clock::StreamId;
use crate::pages::{Pages, ViewId};
use crate::pending::Dropped;
use crate::policy::Policy;
use crate::pools::{PoolId, PoolSpec, Pools};
use crate::report::{History, Origin, Owners, Stats};
use crate::timeline::Timeline;
use crate::tracker::{BlockId, Tracker};

/// A request for a block.
#[derive(Clone, Debug)]
pub struct Request {
    /// The pool and the stream.
    pub list: ListId,
    /// The size after rounding.
    pub bytes: u64,
    /// The size asked for.
    pub requested: u64,
    /// Who asks.
    pub origin: Origin,
}

/// One device's blocks, pages and pools.
pub struct Heap {
    /// What the heap may do.
    pub policy: Policy,
    /// What was reserved when the limit last changed, which may be more than it allows.
    pub(crate) held_when_limited: u64,
    pub(crate) blocks: Blocks,
    pub(crate) pages: Pages,
    pub(crate) pools: Pools,
    pub(crate) owners: Owners,
    /// By node id; valid while the block is pending.
    pub(crate) dropped: Vec<Dropped>,
    /// The view that each live stitched block lies in.
    views_of: BTreeMap<NodeId, ViewId>,
    /// By their buffers' handles.
    regions: BTreeMap<NodeId, growable::Region>,
    /// The pools of those that may have pages to give back.
    releasing: BTreeSet<PoolId>,
    pinned: pinned::Slabs,
    pub(crate) stats: Stats,
    pub(crate) history: Option<History>,
}

impl Heap {
    /// An empty heap over a reserved range, with a default pool.
    pub fn new(addresses: Range<u64>, policy: Policy) -> Self {
        let mut heap = Self {
            policy,
            held_when_limited: 0,
            blocks: Blocks::default(),
            pages: Pages::new(addresses),
            pools: Pools::default(),
            owners: Owners::default(),
            dropped: Vec::new(),
            views_of: BTreeMap::new(),
            regions: BTreeMap::new(),
            releasing: BTreeSet::new(),
            pinned: pinned::Slabs::default(),
            stats: Stats::default(),
            history: None,
        };
        let spec = PoolSpec { name: "default".into(), cap: u64::MAX, ..PoolSpec::default() };
        heap.add_pool(&Timeline::default(), spec);
        heap
    }

    /// Hands out a block and its address in constant time, if one is at hand. The pool must be
    /// [at hand](Heap::is_at_hand) too, as the default one always is.
    #[inline(never)]
    pub fn allocate(&mut self, timeline: &Timeline, request: &Request) -> Option<(BlockId, u64)> {
        let small_below = self.pools[self.blocks.list(request.list).pool].small_below;
        let (list, hole) = self.blocks.place(request.list, request.bytes, small_below)?;
        let id = self.blocks.take_front(hole, request.bytes);
        Some(self.hand_out(timeline, id, list, request))
    }

    /// Takes back a block that `stream` allocated. One that nothing has tracked goes straight to
    /// that stream's free list.
    #[inline(never)]
    pub fn free(
        &mut self,
        timeline: &Timeline,
        tracker: &mut Tracker,
        block: BlockId,
        stream: StreamId,
    ) {
        let node = &self.blocks[block.0];
        if node.marked {
            return self.drop_buffer(timeline, tracker, block, stream);
        }
        let list = node.list;
        self.count_out(block.0, PoolId::DEFAULT);
        if self.history.is_some() {
            self.log_immediate_free(timeline, block.0);
        }
        // The stream may have used it without saying so, up to this moment.
        self.blocks.insert_free(block.0, list, timeline.now(stream).epoch, ReadyPart::default());
    }

    /// Makes an unlisted block live. It goes to `list` when it is dropped.
    #[inline(always)]
    pub(crate) fn hand_out(
        &mut self,
        timeline: &Timeline,
        id: NodeId,
        list: ListId,
        request: &Request,
    ) -> (BlockId, u64) {
        let (pool_id, stream) = (self.blocks.list(list).pool, self.blocks.list(list).stream);
        let node = &mut self.blocks[id];
        node.epoch = stream.map_or(0, |stream| timeline.now(stream).epoch);
        (node.state, node.list, node.marked) = (State::Live, list, false);
        let address = node.address;

        let pool = &mut self.pools[pool_id];
        pool.live += request.bytes;
        pool.peaks.recent = pool.peaks.recent.max(pool.live);
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.live_bytes += request.bytes;
        stats.requested_bytes += request.requested;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
        self.owners.add(id, request);

        if pool_id != PoolId::DEFAULT || self.history.is_some() {
            self.note_alloc(timeline, id, request);
        }
        (BlockId(id), address)
    }

    #[inline(never)]
    fn note_alloc(&mut self, timeline: &Timeline, id: NodeId, request: &Request) {
        let pool = self.pool_of(id);
        if pool != PoolId::DEFAULT {
            self.owners[id].member = self.pools[pool].members.len() as u32;
            self.pools[pool].members.push(id);
            self.blocks[id].marked = true;
        }
        if let Some(backtrace) = &request.origin.backtrace {
            self.owners.backtraces.insert(id, backtrace.clone());
            self.blocks[id].marked = true;
        }
        if self.history.is_some() {
            self.log_alloc(timeline, id);
        }
    }

    /// Makes a block that the tracker can follow, for memory that is counted elsewhere.
    fn add_handle(&mut self, address: u64, request: &Request) -> BlockId {
        let (bytes, list, state) = (request.bytes, request.list, State::Live);
        let node = Node { address, bytes, list, state, marked: true, ..Node::UNUSED };
        let id = self.blocks.space.insert(node);
        self.owners.add(id, request);
        self.owners.count_out(id, bytes);
        BlockId(id)
    }

    fn remove_handle(&mut self, id: NodeId) {
        self.owners.forget_details(id);
        self.blocks.space.recycle(id);
    }

    /// Counts a block of an awake pool as no longer live.
    #[inline(always)]
    fn count_out(&mut self, id: NodeId, pool: PoolId) {
        let bytes = self.blocks[id].bytes;
        self.pools[pool].live -= bytes;
        self.stats.frees += 1;
        self.stats.live_bytes -= bytes;
        self.stats.requested_bytes -= self.owners.count_out(id, bytes);
    }

    pub(crate) fn home_of(&self, id: NodeId) -> Option<StreamId> {
        self.blocks.list_of(id).stream
    }

    pub(crate) fn pool_of(&self, id: NodeId) -> PoolId {
        self.blocks.list_of(id).pool
    }

    /// The new bytes that the limit allows.
    pub(crate) fn room(&self) -> u64 {
        self.policy.limit.saturating_sub(self.stats.reserved_bytes + self.pages.in_transit())
    }
}
