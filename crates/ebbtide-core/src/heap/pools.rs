//! Pools: their limits, and their reset, sleep and end.

use std::ops::Range;

use super::{BlockId, Heap, Lane, LaneState, PageHandle, Refusal};
use crate::bins::Bins;
use crate::clock::{Clock, Stamp, StreamId};
use crate::space::{NodeId, State};
use crate::stats::PoolStats;

/// A dense index of a pool, reused once a closed pool is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(pub(super) usize);

impl PoolId {
    /// The pool that every heap starts with.
    pub const DEFAULT: Self = Self(0);
}

/// What may happen to a pool's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// Free pages move and are released.
    Movable,
    /// Graphs refer to its addresses, so its pages stay until it is closed and drained.
    Graph,
    /// One page that stays, with placement that does not depend on timing.
    Registered,
}

/// What a new pool is to be.
#[derive(Clone, Debug)]
pub struct PoolSpec {
    /// Its name in errors and snapshots.
    pub name: String,
    /// What may happen to its pages.
    pub kind: PoolKind,
    /// The most that it may reserve.
    pub cap: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Awake,
    /// It has its pages, but takes no new work.
    Drowsy,
    Asleep,
    Waking,
}

pub(super) struct Pool {
    pub live: u64,
    /// The most live bytes in this period of idle release. The fast path keeps only this peak.
    pub recent_peak: u64,
    /// The part of `recent_peak` that came before the peaks were reset.
    peak_before_reset: u64,
    earlier_peak: u64,
    pub pending: u64,
    pub reserved: u64,
    pub peak_reserved: u64,
    /// Bytes that open orders will add, and take away.
    pub incoming: u64,
    outgoing: u64,
    orders: usize,
    pub accesses: usize,
    pub name: String,
    pub kind: PoolKind,
    pub cap: u64,
    /// Bytes that it keeps whatever happens.
    pub guaranteed: u64,
    /// Bytes that idle release leaves it.
    wanted: u64,
    pub phase: Phase,
    pub closed: bool,
    /// Neither its blocks nor its pages are ever used again.
    pub retired: bool,
    /// Work that may still touch its free blocks.
    pub debt: Clock,
    /// In a registered pool, the same work with the addresses that it touches.
    pub bequests: Vec<(Range<u64>, Stamp)>,
    pub ready: u32,
    by_stream: Vec<Option<u32>>,
}

impl Pool {
    pub fn lanes(&self) -> impl Iterator<Item = u32> + '_ {
        std::iter::once(self.ready).chain(self.by_stream.iter().flatten().copied())
    }

    pub fn check_awake(&self) -> Result<(), Refusal> {
        match self.phase {
            Phase::Awake => Ok(()),
            _ => Err(Refusal::Asleep(self.name.clone())),
        }
    }

    pub fn check_usable(&self) -> Result<(), Refusal> {
        match self.retired {
            true => Err(Refusal::Retired(self.name.clone())),
            false => self.check_awake(),
        }
    }

    pub fn holds_memory(&self) -> bool {
        matches!(self.phase, Phase::Awake | Phase::Drowsy)
    }

    pub fn gives_pages(&self) -> bool {
        self.kind == PoolKind::Movable && self.phase == Phase::Awake
    }

    /// The bytes that its cap still allows.
    pub fn room(&self) -> u64 {
        self.cap.saturating_sub(self.reserved + self.incoming)
    }

    /// The bytes that it can lose without breaking its guarantee.
    pub fn spare(&self) -> u64 {
        (self.reserved - self.outgoing).saturating_sub(self.guaranteed)
    }

    pub fn begin_order(&mut self, outgoing: u64) {
        self.orders += 1;
        self.outgoing += outgoing;
    }

    pub fn end_order(&mut self, outgoing: u64) {
        self.orders -= 1;
        self.outgoing -= outgoing;
    }

    /// Starts a new period of idle release, and returns the bytes to keep for the last one.
    pub fn end_period(&mut self) -> u64 {
        let needed = self.recent_peak.max(std::mem::take(&mut self.peak_before_reset));
        self.earlier_peak = self.earlier_peak.max(self.recent_peak);
        self.recent_peak = self.live;
        needed.max(self.wanted)
    }

    pub fn reset_peaks(&mut self) {
        self.peak_before_reset = self.peak_before_reset.max(self.recent_peak);
        (self.recent_peak, self.earlier_peak) = (self.live, 0);
        self.peak_reserved = self.reserved;
    }

    fn check_idle(&self) -> Result<(), Refusal> {
        self.check_awake()?;
        match self.accesses + self.orders {
            0 => Ok(()),
            _ => Err(Refusal::Busy(self.name.clone())),
        }
    }
}

impl Heap {
    /// Adds an empty pool.
    pub fn add_pool(&mut self, spec: PoolSpec) -> PoolId {
        let vacant = self.pools.iter().position(|pool| {
            pool.closed && pool.gives_pages() && pool.reserved == 0 && pool.orders == 0
        });
        let index = vacant.unwrap_or(self.pools.len());
        let (ready, by_stream) = match self.pools.get_mut(index) {
            Some(old) => (old.ready, std::mem::take(&mut old.by_stream)),
            None => (self.add_lane(index, None, self.lanes.len() as u32), Vec::new()),
        };
        let pool = Pool {
            live: 0,
            recent_peak: 0,
            peak_before_reset: 0,
            earlier_peak: 0,
            pending: 0,
            reserved: 0,
            peak_reserved: 0,
            incoming: 0,
            outgoing: 0,
            orders: 0,
            accesses: 0,
            name: spec.name,
            kind: spec.kind,
            cap: spec.cap,
            guaranteed: 0,
            wanted: 0,
            phase: Phase::Awake,
            closed: false,
            retired: false,
            debt: Clock::default(),
            bequests: Vec::new(),
            ready,
            by_stream,
        };
        match self.pools.get_mut(index) {
            Some(old) => *old = pool,
            None => self.pools.push(pool),
        }
        PoolId(index)
    }

    /// The pool as `stream` sees it. With no stream, as a capture does: blocks that no stream uses.
    pub fn lane(&mut self, pool: PoolId, stream: Option<StreamId>) -> Lane {
        let state = &mut self.pools[pool.0];
        let (ready, Some(stream)) = (state.ready, stream) else {
            return Lane(state.ready);
        };
        if state.by_stream.len() <= stream.index() {
            state.by_stream.resize(stream.index() + 1, None);
        }
        let known = state.by_stream[stream.index()];
        let lane = known.unwrap_or_else(|| self.add_lane(pool.0, Some(stream), ready));
        self.pools[pool.0].by_stream[stream.index()] = Some(lane);
        Lane(lane)
    }

    fn add_lane(&mut self, pool: usize, stream: Option<StreamId>, ready: u32) -> u32 {
        self.lanes.push(LaneState { bins: Bins::default(), pool, stream, ready });
        self.lanes.len() as u32 - 1
    }

    /// The name and cap of a lane's pool.
    pub fn describe(&self, lane: Lane) -> (&str, u64) {
        let pool = &self.pools[self.lanes[lane.0 as usize].pool];
        (&pool.name, pool.cap)
    }

    /// Promises the pool `bytes` that neither a trim nor another pool takes.
    pub fn guarantee(&mut self, pool: PoolId, bytes: u64) {
        self.pools[pool.0].guaranteed = bytes;
    }

    /// Keeps `bytes` of the default pool from idle release.
    pub fn want(&mut self, bytes: u64) {
        self.pools[PoolId::DEFAULT.0].wanted = bytes;
    }

    /// One pool's counters.
    pub fn pool_stats(&self, pool: PoolId) -> PoolStats {
        let pool = &self.pools[pool.0];
        let awake = u64::from(pool.holds_memory());
        PoolStats {
            live_bytes: pool.live,
            pending_bytes: pool.pending,
            free_bytes: awake * (pool.reserved - pool.live - pool.pending),
            reserved_bytes: awake * pool.reserved,
            peak_live_bytes: pool.earlier_peak.max(pool.recent_peak),
            peak_reserved_bytes: pool.peak_reserved,
            asleep: awake == 0,
        }
    }

    /// The address, size and handle of each of the pool's pages.
    pub fn pages_of(&self, pool: PoolId) -> Vec<(u64, u64, PageHandle)> {
        let pages = self.pages.iter().filter(|(_, page)| page.pool == pool.0);
        pages.map(|(&address, page)| (address, page.bytes, page.handle)).collect()
    }

    fn nodes_of(&self, pool: usize, state: State) -> Vec<NodeId> {
        let nodes = self.space.iter();
        nodes.filter(|&id| self.space[id].state == state && self.pool_of(id) == pool).collect()
    }

    /// Frees every block of the pool. Their handles stay valid, but are refused.
    pub fn reset_pool(&mut self, pool: PoolId) -> Result<(), Refusal> {
        self.pools[pool.0].check_idle()?;
        let live = self.nodes_of(pool.0, State::Live);
        if live.iter().any(|&id| !self.space[id].simple && self.records[id as usize].graphs > 0) {
            return Err(Refusal::Busy(self.pools[pool.0].name.clone()));
        }
        for id in live {
            let copy = self.space.detach(id);
            self.record_of(copy);
            self.records.swap(id as usize, copy as usize);

            self.free(BlockId(copy));
        }
        Ok(())
    }

    /// Notes work, such as a graph's launch, that touches the pool's free blocks.
    pub fn add_debt(&mut self, pool: PoolId, stamp: Stamp) {
        self.pools[pool.0].debt.advance(stamp);
    }

    /// Work that may touch the pool's free or pending blocks and that `stream` does not follow.
    pub fn debt_before(&self, pool: PoolId, stream: StreamId) -> Option<Stamp> {
        let pending = self.pending.iter().filter(|&&id| self.pool_of(id) == pool.0);
        let debts = self.pools[pool.0].debt.stamps();
        debts
            .filter(|&stamp| !self.timeline.ordered(Some(stream), stamp))
            .chain(pending.flat_map(|&id| self.obstacles(id, Some(stream))))
            .next()
    }

    /// The pool gets no more requests. Its blocks stay valid, and its pages go once they are idle.
    pub fn close_pool(&mut self, pool: PoolId) {
        let pool = &mut self.pools[pool.0];
        (pool.closed, pool.guaranteed) = (true, 0);
    }

    /// Takes the pool's memory out of use. Once it is closed, its pages go to the driver only.
    pub fn retire_pool(&mut self, pool: PoolId) {
        self.pools[pool.0].retired = true;
    }

    /// Whether [`Heap::retire_pool`] has been called.
    pub fn is_retired(&self, pool: PoolId) -> bool {
        self.pools[pool.0].retired
    }

    /// The work that a closed pool with no blocks left still waits for; `None` for any other pool.
    pub fn last_work_in(&self, pool: PoolId) -> Option<Vec<Stamp>> {
        let pool = &self.pools[pool.0];
        (pool.closed && pool.live + pool.pending == 0)
            .then(|| self.latest_unseen(pool.debt.stamps()))
    }

    /// Closed pools that still have pages, or are still pinned.
    pub fn closed_pools(&self) -> Vec<PoolId> {
        let pools = self.pools.iter().enumerate();
        let open_ended = |pool: &Pool| pool.reserved > 0 || pool.kind != PoolKind::Movable;
        pools.filter(|(_, pool)| pool.closed && open_ended(pool)).map(|(i, _)| PoolId(i)).collect()
    }

    /// Whether a pool is closed, with no blocks and no work that could touch its free space.
    pub fn is_closed_and_drained(&self, pool: PoolId) -> bool {
        self.last_work_in(pool).is_some_and(|work| work.is_empty())
    }

    /// Lets a closed and drained pool's pages go. A sleeping one has only addresses to give back.
    pub fn unpin(&mut self, pool: PoolId) {
        if self.pools[pool.0].phase == Phase::Asleep {
            for id in self.nodes_of(pool.0, State::Free) {
                self.unlist(id);
                self.open_gap(id);
            }
            self.pages.retain(|_, page| page.pool != pool.0);
            (self.pools[pool.0].reserved, self.pools[pool.0].phase) = (0, Phase::Awake);
        }
        self.pools[pool.0].kind = PoolKind::Movable;
    }

    /// Stops new work in the pool, and returns the work that must finish before its pages go.
    pub fn begin_sleep(&mut self, pool: PoolId) -> Result<Vec<Stamp>, Refusal> {
        self.pools[pool.0].check_idle()?;
        self.pools[pool.0].phase = Phase::Drowsy;
        let mut work = self.withheld(&[pool.0], None).1;
        for id in self.nodes_of(pool.0, State::Live) {
            // Also takes the block off the fast path, which knows nothing of sleep.
            self.start_tracking(id, None);
            let record = &self.records[id as usize];
            let mut uses = record.uses.clone();
            uses.close(&self.timeline);
            let home = self.home_of(id).filter(|_| !record.dropped);
            let stamps = uses.stamps().chain(home.map(|home| self.timeline.now(home)));
            work.extend(stamps);
        }
        Ok(self.latest_unseen(work))
    }

    /// Ends a sleep that failed before any page was released.
    pub fn cancel_sleep(&mut self, pool: PoolId) {
        self.pools[pool.0].phase = Phase::Awake;
    }

    /// The pool's pages have been unmapped and released.
    pub fn finish_sleep(&mut self, pool: PoolId) {
        for id in self.nodes_of(pool.0, State::Pending) {
            self.end_pending(id);
            self.file_ready(id);
        }
        self.pending.retain(|&id| self.space[id].state == State::Pending);
        self.pools[pool.0].phase = Phase::Asleep;
        self.stats.pages_released += self.pages_of(pool).len() as u64;
        self.stats.requested_bytes -= self.requested_in(pool);
        self.stats.live_bytes -= self.pools[pool.0].live;
        self.stats.reserved_bytes -= self.pools[pool.0].reserved;
    }

    /// Sets room aside for a sleeping pool's pages. Returns false if it is not asleep.
    pub fn begin_wake(&mut self, pool: PoolId) -> Result<bool, Refusal> {
        let room = self.room(u64::MAX);
        let pool = &mut self.pools[pool.0];
        if pool.phase != Phase::Asleep {
            return Ok(false);
        }
        if pool.reserved > room {
            return Err(Refusal::OverLimit(pool.name.clone()));
        }
        pool.phase = Phase::Waking;
        self.incoming_bytes += pool.reserved;
        Ok(true)
    }

    /// Ends a wake with the new handles, in address order, or with `None` if it failed.
    pub fn finish_wake(&mut self, pool: PoolId, handles: Option<&[PageHandle]>) {
        self.incoming_bytes -= self.pools[pool.0].reserved;
        let Some(handles) = handles else {
            self.pools[pool.0].phase = Phase::Asleep;
            return;
        };
        let pages = self.pages.values_mut().filter(|page| page.pool == pool.0);
        pages.zip(handles).for_each(|(page, &handle)| page.handle = handle);
        self.pools[pool.0].phase = Phase::Awake;
        self.stats.requested_bytes += self.requested_in(pool);
        let stats = &mut self.stats;
        stats.pages_created += handles.len() as u64;
        stats.live_bytes += self.pools[pool.0].live;
        stats.reserved_bytes += self.pools[pool.0].reserved;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
        stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
    }

    fn requested_in(&self, pool: PoolId) -> u64 {
        let live = self.nodes_of(pool.0, State::Live);
        live.iter().map(|&id| self.records[id as usize].requested).sum()
    }
}
