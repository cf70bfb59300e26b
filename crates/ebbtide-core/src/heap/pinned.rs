//! Pinned host memory: slabs from the driver, cut to the size of each request.
//!
//! A buffer is a handle, which the tracker follows like any block. The host uses such memory too,
//! so a dropped one is reused only once the *host* has seen its copies finish.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{Heap, Request};
use crate::blocks::{Blocks, ListId, NodeId, ReadyPart, State};
use crate::clock::Stamp;
use crate::pending::Pending;
use crate::pools::PoolId;
use crate::timeline::Timeline;
use crate::tracker::{BlockId, Tracker};

/// Slabs are multiples of the first, and small requests get none larger than the last.
const SLAB_BYTES: RangeInclusive<u64> = 2 << 20..=64 << 20;
/// Small requests get new slabs of at most this fraction of what is held.
const FEWEST_SLABS: u64 = 8;

pub(super) struct Slabs {
    /// Each one's size, by its address.
    sizes: BTreeMap<u64, u64>,
    /// Each byte lies at its address plus its slab's. That keeps slabs apart, since one copy cannot
    /// span two of them. A handle's `previous` is its piece.
    pieces: Blocks,
    free: ListId,
    pending: Pending,
    /// Slabs that threads are getting from the driver.
    incoming: u64,
}

impl Default for Slabs {
    fn default() -> Self {
        let mut pieces = Blocks::default();
        // A list of small blocks goes by the best fit.
        let free = pieces.add_lists(PoolId::DEFAULT, None).sized(true);
        Self { sizes: BTreeMap::new(), pieces, free, pending: Pending::default(), incoming: 0 }
    }
}

impl Slabs {
    /// Returns a piece and its address.
    fn take(&mut self, bytes: u64) -> Option<(NodeId, u64)> {
        let Self { pieces, free, .. } = self;
        let hole = pieces.fit(*free, bytes).or_else(|| pieces.at_least(*free, bytes).next())?;
        let piece = pieces.take_front(hole, bytes);
        pieces[piece].state = State::Live;
        let place = pieces[piece].address;
        Some((piece, place - self.slab_at(place / 2)))
    }

    fn give_back(&mut self, piece: NodeId) {
        self.pieces.insert_free(piece, self.free, 0, ReadyPart::default());
    }

    fn slab_at(&self, address: u64) -> u64 {
        self.sizes.range(..=address).next_back().map_or(0, |(&start, _)| start)
    }
}

impl Heap {
    /// Hands out a pinned block and its address, if the slabs have room.
    pub fn allocate_pinned(
        &mut self,
        timeline: &Timeline,
        request: &Request,
    ) -> Option<(BlockId, u64)> {
        self.free_pending_pinned(timeline);
        let (piece, address) = self.pinned.take(request.bytes)?;
        self.stats.host_live_bytes += request.bytes;
        let handle = self.add_handle(address, request);
        self.blocks[handle.0].previous = piece;
        Some((handle, address))
    }

    /// Takes back a pinned block.
    pub fn free_pinned(&mut self, timeline: &Timeline, tracker: &mut Tracker, block: BlockId) {
        self.stats.host_live_bytes -= self.blocks[block.0].bytes;
        if !tracker.is_tracked(block) {
            return self.remove_pinned(block.0);
        }
        self.stop_tracking(timeline, tracker, block);
        let node = &mut self.blocks[block.0];
        node.state = State::Pending;
        self.pinned.pending.count_in(node.bytes, &self.dropped[block.0 as usize].last_uses);
        self.free_or_queue_pinned(timeline, block.0);
    }

    /// The copies that dropped pinned blocks wait for.
    pub fn pinned_work(&self, timeline: &Timeline) -> Vec<Stamp> {
        timeline.unseen(self.pinned.pending.latest_uses.stamps())
    }

    /// Sets aside room under `limit` for a slab that holds `bytes`, and returns its size.
    pub fn begin_slab(&mut self, bytes: u64, limit: u64) -> Option<u64> {
        let (unit, held) = (*SLAB_BYTES.start(), self.stats.host_reserved_bytes);
        let room = limit.saturating_sub(held + self.pinned.incoming);
        let usual = (held / FEWEST_SLABS).min(*SLAB_BYTES.end());
        let size = (bytes <= room).then(|| bytes.max(usual).next_multiple_of(unit).min(room))?;
        self.pinned.incoming += size;
        Some(size)
    }

    /// Whether some thread is getting a slab from the driver.
    pub fn slabs_are_coming(&self) -> bool {
        self.pinned.incoming > 0
    }

    /// Takes in the slab at `address`, or with `None` gives its room up.
    pub fn end_slab(&mut self, address: Option<u64>, bytes: u64) {
        self.pinned.incoming -= bytes;
        if let Some(address) = address {
            self.pinned.sizes.insert(address, bytes);
            let whole = self.pinned.pieces.space.attach(2 * address..2 * address + bytes);
            self.pinned.give_back(whole);
            self.stats.host_reserved_bytes += bytes;
        }
    }

    /// Takes out the slabs that are wholly free, and returns their addresses.
    pub fn take_idle_slabs(&mut self, timeline: &Timeline) -> Vec<u64> {
        self.free_pending_pinned(timeline);
        let (Slabs { sizes, pieces, .. }, mut idle) = (&mut self.pinned, Vec::new());
        sizes.retain(|&address, &mut bytes| {
            let last = pieces.space.ending_at(2 * address + bytes);
            let is_all =
                |&id: &NodeId| pieces[id].state == State::Free && pieces[id].bytes == bytes;
            let Some(whole) = last.filter(is_all) else { return true };
            pieces.remove_free(whole);
            pieces.space.detach(whole);
            self.stats.host_reserved_bytes -= bytes;
            idle.push(address);
            false
        });
        idle
    }

    fn free_pending_pinned(&mut self, timeline: &Timeline) {
        let mut last = None;
        while let Some(queue) = self.pinned.pending.queue_after(last) {
            last = Some(queue);
            while let Some(entry) = self.pinned.pending.pop(queue, timeline.passed(None, queue.1)) {
                self.free_or_queue_pinned(timeline, entry.id);
            }
        }
    }

    fn free_or_queue_pinned(&mut self, timeline: &Timeline, id: NodeId) {
        let (node, copy) = (self.blocks[id], self.blocking_uses(timeline, id, None).next());
        if let Some(copy) = copy {
            return self.pinned.pending.push(node.list, copy, 0, id);
        }
        self.pinned.pending.count_out(node.bytes);
        self.remove_pinned(id);
    }

    fn remove_pinned(&mut self, id: NodeId) {
        self.pinned.give_back(self.blocks[id].previous);
        self.remove_handle(id);
    }
}
