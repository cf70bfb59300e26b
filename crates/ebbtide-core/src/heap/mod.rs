//! The allocator's state, and its fast path.
//!
//! Free blocks are filed in *lanes*. Each pool has a ready lane, for blocks that any stream may
//! take, and one lane for each stream, for blocks whose last use may still be running there. A
//! stream takes from its own lane and the ready one without asking anything.
//!
//! A freed block merges with ready neighbours too, or one stream alone would fragment the heap.
//! The merged block remembers its largest ready part, and gives it up when another stream needs it.

mod access;
mod check;
mod growth;
mod pools;
mod release;
mod report;
mod reuse;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;

pub use access::Refusal;
pub use growth::{Growth, Mapping};
use pools::Pool;
pub use pools::{PoolId, PoolKind, PoolSpec};
pub use release::Release;
pub use reuse::{Advice, Attempt};

use crate::bins::Bins;
use crate::clock::{Stamp, StreamId};
use crate::history::{CollectiveId, History, Origin};
use crate::policy::Policy;
use crate::space::{Clean, NIL, NodeId, Space, State};
use crate::stats::Stats;
use crate::timeline::Timeline;
use crate::uses::Uses;

/// A block that has been handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(NodeId);

/// A pool as one stream sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane(u32);

/// The backend's own name for a piece of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageHandle(pub u64);

/// A request for a block.
#[derive(Clone, Debug)]
pub struct Request {
    /// The pool and the stream.
    pub lane: Lane,
    /// The size after rounding.
    pub bytes: u64,
    /// The size asked for.
    pub requested: u64,
    /// Who asks.
    pub origin: Origin,
}

struct LaneState {
    bins: Bins,
    pool: usize,
    /// `None` in a ready lane.
    stream: Option<StreamId>,
    /// The pool's ready lane.
    ready: u32,
}

#[derive(Clone, Copy)]
struct Page {
    bytes: u64,
    handle: PageHandle,
    pool: usize,
}

/// What is known of a live or pending block, under its node's id.
#[derive(Clone)]
struct Record {
    origin: Origin,
    requested: u64,
    /// Empty until the first tracked use.
    uses: Uses,
    /// The rest is valid only once the block is no longer simple.
    collective: Option<CollectiveId>,
    /// For each communicator, its last call whose result is among the contents.
    producers: Vec<CollectiveId>,
    /// Graphs that refer to the block.
    graphs: u32,
    dropped: bool,
}

/// One device's blocks, pages, pools and clocks.
pub struct Heap {
    /// The order between streams.
    pub timeline: Timeline,
    /// What the heap may do.
    pub policy: Policy,
    space: Space,
    records: Vec<Record>,
    lanes: Vec<LaneState>,
    pools: Vec<Pool>,
    /// By their current address.
    pages: BTreeMap<u64, Page>,
    gaps: Vec<NodeId>,
    /// In the order they were dropped.
    pending: Vec<NodeId>,
    retired: Vec<NodeId>,
    retired_bytes: u64,
    address_bytes: u64,
    /// Bytes that threads are now asking the driver for; they count against the limit.
    incoming_bytes: u64,
    /// Orders handed out whose outcome has not come back.
    open_orders: usize,
    stats: Stats,
    history: Option<History>,
}

impl Heap {
    /// An empty heap over a reserved range, with a default pool.
    pub fn new(addresses: Range<u64>, policy: Policy) -> Self {
        let (address_bytes, space) = (addresses.end - addresses.start, Space::new(addresses));
        let mut heap = Self {
            timeline: Timeline::default(),
            policy,
            gaps: space.iter().collect(),
            space,
            records: Vec::new(),
            lanes: Vec::new(),
            pools: Vec::new(),
            pages: BTreeMap::new(),
            pending: Vec::new(),
            retired: Vec::new(),
            retired_bytes: 0,
            address_bytes,
            incoming_bytes: 0,
            open_orders: 0,
            stats: Stats::default(),
            history: None,
        };
        heap.add_pool(PoolSpec { name: "default".into(), kind: PoolKind::Movable, cap: u64::MAX });
        heap
    }

    /// Hands out a block in constant time, if one is at hand. The lane's pool must be awake and
    /// not registered; [`Heap::advise`] serves every pool.
    #[inline]
    pub fn allocate(&mut self, request: &Request) -> Option<(BlockId, u64)> {
        let lane = &self.lanes[request.lane.0 as usize];
        let own = lane.bins.good_fit(&self.space, request.bytes);
        let ready = &self.lanes[lane.ready as usize].bins;
        let hole = if ready.blocks == 0 {
            own?
        } else {
            match (own, ready.good_fit(&self.space, request.bytes)) {
                (Some(own), Some(ready)) if self.space[ready].bytes < self.space[own].bytes => {
                    ready
                }
                (own, ready) => own.or(ready)?,
            }
        };
        Some(self.take(hole, request))
    }

    /// Takes a block back. Constant time unless other streams or graphs have used it.
    #[inline]
    pub fn free(&mut self, block: BlockId) {
        let node = &self.space[block.0];
        let lane = node.lane;
        match self.lanes[lane as usize].stream {
            Some(home) if node.simple => {
                self.count_freed(block.0);
                if self.history.is_some() {
                    self.log_immediate_free(block.0);
                }
                // The block's own stream may have used it without saying so, up to this moment.
                self.file(block.0, lane, self.timeline.now(home).epoch, Clean::default());
            }
            _ => self.free_tracked(block.0),
        }
    }

    /// Turns the front of a free block into a live one.
    #[inline]
    fn take(&mut self, hole: NodeId, request: &Request) -> (BlockId, u64) {
        let bins = &mut self.lanes[self.space[hole].lane as usize].bins;
        let id = if self.space[hole].bytes == request.bytes {
            bins.remove(&mut self.space, hole);
            hole
        } else {
            let front = self.space.split_front(hole, request.bytes);
            bins.resize(&mut self.space, hole);
            front
        };
        let lane = &self.lanes[request.lane.0 as usize];
        let node = &mut self.space[id];
        node.epoch = lane.stream.map_or(0, |home| self.timeline.now(home).epoch);
        (node.state, node.lane, node.simple) = (State::Live, request.lane.0, true);
        let address = node.address;

        let pool = &mut self.pools[lane.pool];
        pool.live += request.bytes;
        pool.recent_peak = pool.recent_peak.max(pool.live);
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.live_bytes += request.bytes;
        stats.requested_bytes += request.requested;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);

        let record = self.record_of(id);
        record.origin = request.origin.clone();
        record.requested = request.requested;
        record.uses.clear();
        if self.history.is_some() {
            self.log_alloc(id);
        }
        (BlockId(id), address)
    }

    #[inline]
    fn count_freed(&mut self, id: NodeId) {
        let node = &self.space[id];
        self.pools[self.lanes[node.lane as usize].pool].live -= node.bytes;
        self.stats.frees += 1;
        self.stats.live_bytes -= node.bytes;
        self.stats.requested_bytes -= self.records[id as usize].requested;
    }

    /// Lists an unlisted block as free in `lane`, merged with its neighbours of that lane and of
    /// the ready one. Returns the merged block.
    #[inline]
    fn file(&mut self, id: NodeId, lane: u32, mut epoch: u64, mut clean: Clean) -> NodeId {
        let ready = self.lanes[lane as usize].ready;
        while let Some((their_epoch, theirs)) = self.unlist_if_in(self.space[id].left, lane, ready)
        {
            (epoch, clean) = (epoch.max(their_epoch), theirs.join(clean));
            self.space.absorb_left(id);
        }
        while let Some((their_epoch, theirs)) = self.unlist_if_in(self.space[id].right, lane, ready)
        {
            (epoch, clean) = (epoch.max(their_epoch), clean.join(theirs));
            self.space.absorb_right(id);
        }
        let node = &mut self.space[id];
        (node.state, node.lane, node.epoch, node.clean) = (State::Free, lane, epoch, clean);
        self.lanes[lane as usize].bins.insert(&mut self.space, id);
        id
    }

    /// Unlists a free block of either lane, and returns its epoch and its clean part.
    #[inline]
    fn unlist_if_in(&mut self, id: NodeId, lane: u32, ready: u32) -> Option<(u64, Clean)> {
        let node = &self.space[id];
        if node.state != State::Free || (node.lane != lane && node.lane != ready) {
            return None;
        }
        let found = (node.epoch, node.clean);
        self.unlist(id);
        Some(found)
    }

    #[inline]
    fn unlist(&mut self, id: NodeId) {
        self.lanes[self.space[id].lane as usize].bins.remove(&mut self.space, id);
    }

    /// Files an unlisted block as usable by every stream.
    fn file_ready(&mut self, id: NodeId) -> NodeId {
        let node = &self.space[id];
        let whole = Clean { start: node.address, bytes: node.bytes };
        self.file(id, self.lanes[node.lane as usize].ready, 0, whole)
    }

    /// Files an unlisted block where it was before.
    fn file_again(&mut self, id: NodeId) -> NodeId {
        let node = &self.space[id];
        self.file(id, node.lane, node.epoch, node.clean.within(node.range()))
    }

    /// Claims part of a free block, whose other parts stay free. The upper one keeps the id.
    fn carve(&mut self, id: NodeId, part: Range<u64>) -> NodeId {
        self.unlist(id);
        let (lane, whole) = (self.space[id].lane as usize, self.space[id].range());
        let mut cut_before = |address: u64| {
            let bytes = address - self.space[id].address;
            let front = self.space.split_front(id, bytes);
            let node = &mut self.space[front];
            node.clean = node.clean.within(node.range());
            front
        };
        let below = if whole.start < part.start { cut_before(part.start) } else { NIL };
        let (carved, above) =
            if part.end < whole.end { (cut_before(part.end), id) } else { (id, NIL) };
        for side in [below, above].into_iter().filter(|&side| side != NIL) {
            self.lanes[lane].bins.insert(&mut self.space, side);
        }
        self.space[carved].state = State::Claimed;
        carved
    }

    /// The last use of a free or retired node, unless it is ready.
    fn last_use(&self, id: NodeId) -> Option<Stamp> {
        let node = &self.space[id];
        let stream = self.lanes[node.lane as usize].stream?;
        (node.clean.bytes < node.bytes).then_some(Stamp { stream, epoch: node.epoch })
    }

    fn home_of(&self, id: NodeId) -> Option<StreamId> {
        self.lanes[self.space[id].lane as usize].stream
    }

    fn pool_of(&self, id: NodeId) -> usize {
        self.lanes[self.space[id].lane as usize].pool
    }

    /// The pages that lie wholly inside a range.
    fn pages_within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Page)> + '_ {
        let end = range.end;
        let pages = self.pages.range(range).map(|(&address, &page)| (address, page));
        pages.take_while(move |(address, page)| address + page.bytes <= end)
    }

    #[inline]
    fn record_of(&mut self, id: NodeId) -> &mut Record {
        if id as usize >= self.records.len() {
            self.add_records(id);
        }
        &mut self.records[id as usize]
    }

    #[cold]
    fn add_records(&mut self, up_to: NodeId) {
        let blank = Record {
            origin: Origin::new(Location::caller(), "", None),
            requested: 0,
            uses: Uses::default(),
            collective: None,
            producers: Vec::new(),
            graphs: 0,
            dropped: false,
        };
        self.records.resize(up_to as usize + 1, blank);
    }
}
