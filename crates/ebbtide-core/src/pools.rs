//! Pools: their caps, reservations, phases and counters.
//!
//! A pool owns pages, and `reserved = live + pending + free` holds for each. A closed pool is
//! *draining* for as long as it may have pages to give back, and then its index is reused, so pools
//! that come and go leave nothing to walk.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut, Range};

use crate::blocks::{ListId, NodeId};
use crate::clock::{Clock, Stamp, StreamId};
use crate::pages::ViewId;
use crate::pending::Pending;
use crate::report::PoolStats;

/// A dense index of a pool, reused once a closed pool is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PoolId(pub(crate) u32);

impl PoolId {
    /// The pool that every heap starts with.
    pub const DEFAULT: Self = Self(0);
}

/// What a pool is to be.
#[derive(Clone, Debug, Default)]
pub struct PoolSpec {
    /// Its name in errors and snapshots.
    pub name: String,
    /// The most that it may reserve.
    pub cap: u64,
    /// Graphs or peers refer to its addresses, so its pages stay until it is closed and drained.
    pub fixed: bool,
    /// It is one page that other ranks can map, and a block's offset in it is the same on all of
    /// them, since it depends only on the order of the pool's own allocations and drops.
    pub symmetric: bool,
    /// It is the pages of one growable buffer, which lie among that buffer's addresses.
    pub growable: bool,
}

/// Why a block or a pool cannot be used now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The block's pool was reset.
    Revoked,
    /// The named pool is asleep, or is falling asleep or waking.
    Asleep(String),
    /// Another thread is using the named pool, or a graph refers to it.
    Busy(String),
    /// The named pool does not fit under the limit.
    OverLimit(String),
    /// A peer may still write into the named pool.
    Retired(String),
    /// These bytes of a growable buffer have no memory.
    Uncommitted(Range<u64>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Awake,
    /// It has its pages, but takes no new work.
    Drowsy,
    Asleep,
    Waking,
}

/// The most live bytes over three spans. The fast path keeps only `recent`.
#[derive(Default)]
pub(crate) struct Peaks {
    /// Since any of the spans began.
    pub recent: u64,
    since_reset: u64,
    in_period: u64,
    since_release: u64,
}

impl Peaks {
    fn fold(&mut self, live: u64) {
        let recent = std::mem::replace(&mut self.recent, live);
        for peak in [&mut self.since_reset, &mut self.in_period, &mut self.since_release] {
            *peak = recent.max(*peak);
        }
    }

    /// The most that was live since the pool last gave pages back.
    pub fn record(&self) -> u64 {
        self.since_release.max(self.recent)
    }

    pub fn forget_record(&mut self, live: u64) {
        self.fold(live);
        self.since_release = 0;
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    pub live: u64,
    pub peaks: Peaks,
    /// Requests below this size are small.
    pub small_below: u64,
    pub spec: PoolSpec,
    pub phase: Phase,
    pub closed: bool,
    /// Neither its blocks nor its pages are ever used again.
    pub retired: bool,
    draining: bool,
    /// Registrations with communicators, which must end before its page goes.
    pub registrations: u32,

    pub reserved: u64,
    pub peak_reserved: u64,
    /// The part of `reserved` that small blocks have.
    pub small_bytes: u64,
    /// Maps under way, and the bytes that they will add.
    pub open_maps: usize,
    pub incoming: u64,
    /// Bytes that it keeps whatever happens.
    pub guaranteed: u64,
    /// Bytes that idle release leaves it.
    pub wanted: u64,
    /// Where its last growth ended, for large blocks and for small ones.
    pub tops: [u64; 2],

    pub ready: ListId,
    pub by_stream: BTreeMap<StreamId, ListId>,
    /// The live blocks of any pool but the default one, which is never reset and never sleeps.
    pub members: Vec<NodeId>,
    /// The stream that each was made on, if by a capture, whose list names none.
    pub captured_on: BTreeMap<NodeId, StreamId>,
    pub pending: Pending,
    /// Work that may touch the free blocks of a fixed pool.
    pub unfinished_work: Clock,
    /// The same work by address, in a symmetric pool.
    pub inherited_uses: InheritedUses,
    /// The views of a fixed pool's dropped blocks, which graphs still refer to.
    pub held_views: Vec<ViewId>,
}

impl Pool {
    /// The large lists: the ready one and each stream's.
    pub fn lists(&self) -> impl Iterator<Item = ListId> + '_ {
        std::iter::once(self.ready).chain(self.by_stream.values().copied())
    }

    #[inline]
    pub fn check_awake(&self) -> Result<(), Refusal> {
        match self.phase {
            Phase::Awake => Ok(()),
            _ => Err(Refusal::Asleep(self.spec.name.clone())),
        }
    }

    #[inline]
    pub fn check_usable(&self) -> Result<(), Refusal> {
        match self.retired {
            true => Err(Refusal::Retired(self.spec.name.clone())),
            false => self.check_awake(),
        }
    }

    pub fn holds_memory(&self) -> bool {
        matches!(self.phase, Phase::Awake | Phase::Drowsy)
    }

    /// Whether other pools may have its idle pages.
    pub fn lends(&self) -> bool {
        !(self.spec.fixed || self.spec.growable) && self.phase == Phase::Awake && !self.retired
    }

    /// The bytes that its cap still allows.
    pub fn room(&self) -> u64 {
        self.spec.cap.saturating_sub(self.reserved + self.incoming)
    }

    /// The bytes that it can lose without breaking its guarantee.
    pub fn spare(&self) -> u64 {
        self.reserved.saturating_sub(self.guaranteed)
    }

    pub fn gain(&mut self, bytes: u64, small: bool) {
        self.reserved += bytes;
        self.small_bytes += u64::from(small) * bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    pub fn lose(&mut self, bytes: u64, small: bool) {
        self.reserved -= bytes;
        self.small_bytes -= u64::from(small) * bytes;
    }

    /// Starts a new period of idle release, and returns the bytes to keep for the last one.
    pub fn end_period(&mut self) -> u64 {
        self.peaks.fold(self.live);
        std::mem::take(&mut self.peaks.in_period).max(self.wanted)
    }

    pub fn reset_peaks(&mut self) {
        self.peaks.fold(self.live);
        (self.peaks.since_reset, self.peak_reserved) = (0, self.reserved);
    }

    pub fn stats(&self) -> PoolStats {
        let awake = u64::from(self.holds_memory());
        PoolStats {
            live_bytes: self.live,
            pending_bytes: self.pending.bytes,
            free_bytes: awake * (self.reserved - self.live - self.pending.bytes),
            reserved_bytes: awake * self.reserved,
            peak_live_bytes: self.peaks.since_reset.max(self.peaks.recent),
            peak_reserved_bytes: self.peak_reserved,
            asleep: awake == 0,
        }
    }
}

/// The last uses of free ranges, which their next owners take over. The ranges never overlap.
#[derive(Default)]
pub(crate) struct InheritedUses(BTreeMap<u64, (u64, Vec<Stamp>)>);

impl InheritedUses {
    pub fn leave(&mut self, range: Range<u64>, last_uses: Vec<Stamp>) {
        self.0.insert(range.start, (range.end, last_uses));
    }

    pub fn take(&mut self, range: Range<u64>) -> Vec<Stamp> {
        let mut inherited = Vec::new();
        while let Some((&start, &(end, _))) = self.0.range(..range.end).next_back()
            && end > range.start
            && let Some((_, uses)) = self.0.remove(&start)
        {
            for rest in [start..range.start, range.end..end] {
                self.0.extend((!rest.is_empty()).then(|| (rest.start, (rest.end, uses.clone()))));
            }
            inherited.extend(uses);
        }
        inherited
    }
}

#[derive(Default)]
pub(crate) struct Pools {
    all: Vec<Pool>,
    vacant: Vec<PoolId>,
    draining: VecDeque<PoolId>,
}

impl Pools {
    /// A pool that takes an old one's index takes over its empty lists; others get `new_list`.
    pub fn add(&mut self, spec: PoolSpec, new_list: impl FnOnce(PoolId) -> ListId) -> PoolId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            let id = PoolId(self.all.len() as u32);
            self.all.push(Pool { ready: new_list(id), ..Pool::default() });
            id
        });
        let Pool { ready, by_stream, .. } = std::mem::take(&mut self[id]);
        self[id] = Pool { spec, ready, by_stream, ..Pool::default() };
        id
    }

    pub fn ids(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.all.len() as u32).map(PoolId)
    }

    pub fn draining(&self) -> impl DoubleEndedIterator<Item = PoolId> + ExactSizeIterator + '_ {
        self.draining.iter().copied()
    }

    /// Puts a closed pool at the back of the draining ones, or frees its index if it is empty.
    pub fn drain_later(&mut self, id: PoolId) {
        let pool = &mut self.all[id.0 as usize];
        if !pool.closed || std::mem::replace(&mut pool.draining, true) {
            return;
        }
        match pool.reserved == 0 && pool.open_maps == 0 && pool.registrations == 0 {
            true => self.vacant.push(id),
            false => self.draining.push_back(id),
        }
    }

    pub fn next_draining(&mut self) -> Option<PoolId> {
        self.draining.pop_front().inspect(|&id| self[id].draining = false)
    }
}

impl Index<PoolId> for Pools {
    type Output = Pool;

    #[inline]
    fn index(&self, id: PoolId) -> &Pool {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<PoolId> for Pools {
    #[inline]
    fn index_mut(&mut self, id: PoolId) -> &mut Pool {
        &mut self.all[id.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_inherits_the_uses_that_overlap_it_and_leaves_the_rest() {
        let (mut uses, work) =
            (InheritedUses::default(), |epoch| Stamp { stream: StreamId(0), epoch });
        uses.leave(0..10, vec![work(1)]);
        uses.leave(10..30, vec![work(2)]);
        assert_eq!(uses.take(5..20), [work(2), work(1)]);
        assert_eq!(uses.take(5..20), []);
        assert_eq!((uses.take(0..5), uses.take(29..40)), (vec![work(1)], vec![work(2)]));
    }

    #[test]
    fn a_closed_pool_s_index_is_reused_only_once_it_is_empty() {
        let mut pools = Pools::default();
        let add = |pools: &mut Pools| pools.add(PoolSpec::default(), |id| ListId(2 * id.0));
        let first = add(&mut pools);
        (pools[first].closed, pools[first].reserved) = (true, 1);
        pools.drain_later(first);
        assert_eq!((add(&mut pools), pools.next_draining()), (PoolId(1), Some(first)));
        pools[first].reserved = 0;
        pools.drain_later(first);
        pools.drain_later(first);
        assert_eq!([add(&mut pools), add(&mut pools)], [first, PoolId(2)]);
    }
}
