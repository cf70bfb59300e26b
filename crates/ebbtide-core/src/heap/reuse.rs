//! The slow path: what to do when neither the stream's own lane nor the ready one has a fit.

use super::{BlockId, Growth, Heap, PoolKind, Refusal, Request};
use crate::clock::{Stamp, StreamId};
use crate::space::{Clean, NodeId, State};
use crate::uses::{AccessKind, Span};

/// The next step towards serving a request. After any but the first, ask again.
#[derive(Debug)]
pub enum Advice {
    /// Here is the block and its address.
    Done(BlockId, u64),
    /// Find out, without blocking, how much of this work has finished.
    Poll(Vec<Stamp>),
    /// Make the stream wait for this work on the device.
    Wait(Stamp),
    /// Map these pages.
    Grow(Growth),
    /// Another thread's order holds pages that may be enough.
    Later,
    /// There are pages enough, but no addresses until old ones are unmapped.
    OutOfAddresses,
    /// The heap cannot help.
    Exhausted,
}

/// What has been tried for one request.
#[derive(Clone, Debug)]
pub struct Attempt {
    polled: bool,
    /// Growth was not enough, so the pending budget no longer applies.
    pressed: bool,
    /// Other pools' idle pages may be taken.
    pub(super) borrowing: bool,
    /// The most that the device is believed to have left.
    pub device_room: u64,
    /// The stream could not be made to wait, so waits are not advised again.
    pub cannot_wait: bool,
}

impl Default for Attempt {
    fn default() -> Self {
        Self {
            polled: false,
            pressed: false,
            borrowing: false,
            device_room: u64::MAX,
            cannot_wait: false,
        }
    }
}

/// Adjacent free or pending blocks of one pool.
#[derive(Clone, Copy)]
struct Run {
    first: NodeId,
    address: u64,
    bytes: u64,
}

impl Heap {
    /// Serves a request from any pool, or says what must happen first.
    pub fn advise(&mut self, request: &Request, attempt: &mut Attempt) -> Result<Advice, Refusal> {
        let lane = &self.lanes[request.lane.0 as usize];
        let (pool, stream) = (lane.pool, lane.stream);
        self.pools[pool].check_usable()?;
        if self.pools[pool].kind == PoolKind::Registered {
            return Ok(self.allocate_registered(request));
        }
        if let Some((block, address)) = self.allocate(request) {
            return Ok(Advice::Done(block, address));
        }
        self.settle();
        self.promote(pool, stream);
        if let Some(hole) = self.find_usable(request) {
            let (block, address) = self.take(hole, request);
            return Ok(Advice::Done(block, address));
        }
        loop {
            let pools = self.sources(pool, attempt.borrowing);
            pools.iter().skip(1).for_each(|&other| self.promote(other, stream));
            let (withheld, stamps) = self.withheld(&pools, stream);
            if withheld > 0 && !std::mem::replace(&mut attempt.polled, true) {
                return Ok(Advice::Poll(stamps));
            }
            let wait = |heap: &Self| {
                let stream = stream.filter(|_| withheld > 0 && !attempt.cannot_wait)?;
                heap.worth_waiting_for(&pools, stream, request.bytes)
            };
            if withheld > self.policy.pending_budget
                && !attempt.pressed
                && let Some(stamp) = wait(self)
            {
                return Ok(Advice::Wait(stamp));
            }
            pools.iter().for_each(|&pool| self.fuse_usable(pool, stream));
            match self.plan_growth(request, attempt) {
                Advice::Exhausted => {}
                advice => return Ok(advice),
            }
            if self.could_ever_fit(pool, request.bytes, attempt)
                && let Some(stamp) = wait(self)
            {
                attempt.pressed = true;
                return Ok(Advice::Wait(stamp));
            }
            if attempt.borrowing {
                return Ok(if self.open_orders > 0 { Advice::Later } else { Advice::Exhausted });
            }
            (attempt.borrowing, attempt.pressed, attempt.polled) = (true, true, false);
        }
    }

    /// Counts a wait that was queued on [`Advice::Wait`].
    pub fn count_inserted_wait(&mut self) {
        self.stats.inserted_waits += 1;
    }

    /// Placement here depends only on the order of this pool's own allocations and drops.
    fn allocate_registered(&mut self, request: &Request) -> Advice {
        let lane = &self.lanes[request.lane.0 as usize];
        let (pool, ready) = (lane.pool, &self.lanes[lane.ready as usize].bins);
        let Some(hole) = ready.at_least(&self.space, request.bytes).next() else {
            return Advice::Exhausted;
        };
        let (block, address) = self.take(hole, request);
        self.start_tracking(block.0, None);
        let end = address + request.bytes;
        for (range, stamp) in std::mem::take(&mut self.pools[pool].bequests) {
            if self.timeline.seen(stamp) {
                continue;
            }
            if range.start < end && address < range.end {
                self.records[block.0 as usize].uses.note(stamp, AccessKind::Write, Span::Queued);
            }
            let outside = [range.start..range.end.min(address), range.start.max(end)..range.end];
            let left = outside.into_iter().filter(|part| !part.is_empty());
            self.pools[pool].bequests.extend(left.map(|part| (part, stamp)));
        }
        Advice::Done(block, address)
    }

    /// Moves to the ready lane what the host has seen finish, in all lanes but `stream`'s.
    pub(super) fn promote(&mut self, pool: usize, stream: Option<StreamId>) {
        for id in self.foreign_blocks(pool, stream).collect::<Vec<_>>() {
            let clean = self.space[id].clean;
            if self.last_use(id).is_none_or(|stamp| self.timeline.seen(stamp)) {
                self.unlist(id);
                self.file_ready(id);
            } else if clean.bytes > 0 {
                let part = self.carve(id, clean.start..clean.start + clean.bytes);
                self.file_ready(part);
            }
        }
    }

    /// The free blocks in other streams' lanes.
    fn foreign_blocks(
        &self,
        pool: usize,
        stream: Option<StreamId>,
    ) -> impl Iterator<Item = NodeId> + '_ {
        let lanes = self.pools[pool].lanes().map(|lane| &self.lanes[lane as usize]);
        lanes
            .filter(move |lane| lane.stream.is_some() && lane.stream != stream)
            .flat_map(|lane| lane.bins.at_least(&self.space, 0))
    }

    fn pending_in(&self, pool: usize) -> impl Iterator<Item = NodeId> + '_ {
        self.pending.iter().copied().filter(move |&id| self.pool_of(id) == pool)
    }

    /// The uses of a free or pending block that `stream` is not ordered after.
    pub(super) fn obstacles(
        &self,
        id: NodeId,
        stream: Option<StreamId>,
    ) -> impl Iterator<Item = Stamp> + '_ {
        let pending = self.space[id].state == State::Pending;
        let uses = pending.then(|| self.records[id as usize].uses.stamps());
        let stamps = uses.into_iter().flatten().chain(self.last_use(id).filter(|_| !pending));
        stamps.filter(move |&stamp| !self.timeline.ordered(stream, stamp))
    }

    /// The bytes that `stream` cannot take yet, and the latest work on each stream in the way.
    pub(super) fn withheld(&self, pools: &[usize], stream: Option<StreamId>) -> (u64, Vec<Stamp>) {
        let (mut bytes, mut latest) = (0, Vec::<Stamp>::new());
        for &pool in pools {
            for id in self.foreign_blocks(pool, stream).chain(self.pending_in(pool)) {
                let mut held = false;
                for stamp in self.obstacles(id, stream) {
                    held = true;
                    match latest.iter_mut().find(|known| known.stream == stamp.stream) {
                        Some(known) => known.epoch = known.epoch.max(stamp.epoch),
                        None => latest.push(stamp),
                    }
                }
                bytes += u64::from(held) * self.space[id].bytes;
            }
        }
        (bytes, latest)
    }

    /// The longest runs of blocks that pass `accept`. It may leave out a run that is one block of
    /// the stream's own lane or of the ready one, so that a heap full of such holes costs nothing.
    fn runs(
        &self,
        pool: usize,
        stream: Option<StreamId>,
        accept: impl Fn(NodeId) -> bool,
    ) -> Vec<Run> {
        let lanes = || self.pools[pool].lanes();
        let skipped = lanes()
            .filter(|&lane| [None, stream].contains(&self.lanes[lane as usize].stream))
            .max_by_key(|&lane| self.lanes[lane as usize].bins.blocks);
        let member = |id: NodeId| {
            matches!(self.space[id].state, State::Free | State::Pending)
                && self.pool_of(id) == pool
                && accept(id)
        };
        let is_skipped = |id: NodeId| {
            self.space[id].state == State::Free && Some(self.space[id].lane) == skipped
        };
        lanes()
            .filter(|&lane| Some(lane) != skipped)
            .flat_map(|lane| self.lanes[lane as usize].bins.at_least(&self.space, 0))
            .chain(self.pending_in(pool))
            .filter(|&id| accept(id))
            .filter_map(|mut first| {
                while member(self.space[first].left) {
                    first = self.space[first].left;
                    if !is_skipped(first) {
                        // That block reports this run.
                        return None;
                    }
                }
                let blocks = self.space.from(first).take_while(|&id| member(id));
                let bytes = blocks.map(|id| self.space[id].bytes).sum();
                Some(Run { first, address: self.space[first].address, bytes })
            })
            .collect()
    }

    fn usable_runs(&self, pool: usize, stream: Option<StreamId>) -> Vec<Run> {
        self.runs(pool, stream, |id| self.obstacles(id, stream).next().is_none())
    }

    /// A free block that the request can take, made from several if need be.
    fn find_usable(&mut self, request: &Request) -> Option<NodeId> {
        let lane = &self.lanes[request.lane.0 as usize];
        let (pool, stream) = (lane.pool, lane.stream);
        let whole = [lane, &self.lanes[lane.ready as usize]]
            .into_iter()
            .filter_map(|lane| lane.bins.at_least(&self.space, request.bytes).next())
            .min_by_key(|&id| self.space[id].bytes);
        whole.or_else(|| {
            let runs = self.usable_runs(pool, stream).into_iter();
            let run = runs.filter(|run| run.bytes >= request.bytes).min_by_key(|run| run.bytes)?;
            Some(self.fuse(run.first, request.bytes, request.lane.0))
        })
    }

    /// Turns each usable run that may hold a page into one block of the stream's lane.
    fn fuse_usable(&mut self, pool: usize, stream: Option<StreamId>) {
        let lane = self.lane(super::PoolId(pool), stream).0;
        for run in self.usable_runs(pool, stream) {
            let first = &self.space[run.first];
            let at_hand = first.state == State::Free
                && first.bytes == run.bytes
                && [None, stream].contains(&self.home_of(run.first));
            if run.bytes >= self.policy.granularity && !at_hand {
                self.fuse(run.first, run.bytes, lane);
            }
        }
    }

    /// Merges usable blocks from `first` on until they hold `bytes`, and files them in `lane`.
    fn fuse(&mut self, first: NodeId, bytes: u64, lane: u32) -> NodeId {
        let mut clean = self.claim_usable(first);
        while self.space[first].bytes < bytes {
            clean = clean.join(self.claim_usable(self.space[first].right));
            self.space.absorb_right(first);
        }
        self.space[first].state = State::Claimed;
        self.pending.retain(|&id| self.space[id].state == State::Pending);
        match self.lanes[lane as usize].stream {
            Some(stream) => self.file(first, lane, self.timeline.now(stream).epoch, clean),
            None => self.file_ready(first),
        }
    }

    fn claim_usable(&mut self, id: NodeId) -> Clean {
        if self.space[id].state == State::Pending {
            self.end_pending(id);
            return Clean::default();
        }
        self.unlist(id);
        self.space[id].clean
    }

    /// The work to wait for that brings the request closest, oldest first. A block that could
    /// neither be part of a fit nor free a page is not worth tying two streams together.
    fn worth_waiting_for(&self, pools: &[usize], stream: StreamId, bytes: u64) -> Option<Stamp> {
        let obstacles = |id| self.obstacles(id, Some(stream));
        let reachable =
            |id| obstacles(id).all(|stamp| self.timeline.may_insert_wait(stream, stamp));
        let candidates = pools.iter().flat_map(|&pool| {
            self.runs(pool, Some(stream), reachable).into_iter().flat_map(move |run| {
                let end = run.address + run.bytes;
                let fits = pool == pools[0] && run.bytes >= bytes;
                let helps = fits || self.pages_within(run.address..end).next().is_some();
                let blocks = self.space.from(run.first);
                blocks.take_while(move |&id| helps && self.space[id].address < end).map(move |id| {
                    let node = &self.space[id];
                    ((!fits, node.bytes < bytes, node.state != State::Pending, node.epoch), id)
                })
            })
        });
        let held = candidates.filter_map(|(rank, id)| Some((rank, obstacles(id).next()?)));
        held.min_by_key(|&(rank, _)| rank).map(|(_, stamp)| stamp)
    }
}
