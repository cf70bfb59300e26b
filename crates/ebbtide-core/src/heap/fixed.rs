//! A fixed pool that serves one stream of a program whose graphs are launched unseen.

use std::ops::Range;

use super::{Heap, Part, Request};
use crate::blocks::ListId;
use crate::clock::StreamId;
use crate::pages::ViewId;
use crate::pools::PoolId;
use crate::timeline::Timeline;
use crate::tracker::{BlockId, Tracker};

impl Heap {
    /// The address and the requested size of each live block of a pool other than the default one.
    pub fn live_in(&self, pool: PoolId) -> Vec<(u64, u64)> {
        let members = self.pools[pool].members.iter();
        members.map(|&id| (self.blocks[id].address, self.owners[id].requested)).collect()
    }

    /// Whether some of the pool's blocks are pending, or could be once they are dropped.
    pub fn may_hold_back(&self, tracker: &Tracker, pool: PoolId) -> bool {
        let pool = &self.pools[pool];
        pool.pending.bytes > 0 || pool.members.iter().any(|&id| tracker.is_tracked(BlockId(id)))
    }

    /// Serves a request at an address where its pool once had a block, if those bytes are free.
    pub fn allocate_at(
        &mut self,
        timeline: &Timeline,
        request: &Request,
        address: u64,
    ) -> Option<BlockId> {
        let (list, addresses) = (request.list, address..address.checked_add(request.bytes)?);
        self.collect(timeline, self.blocks.list(list).pool, self.blocks.list(list).stream, 0);
        if self.pages.at(address).is_some() {
            let (hole, part) = self.hole_around(list, addresses)?;
            let id = self.blocks.carve(hole, part);
            return Some(self.hand_out(timeline, id, list, request).0);
        }
        let (view, homes) = self.homes_behind(addresses)?;
        let parts: Option<Vec<_>> =
            homes.into_iter().map(|home| self.hole_around(list, home)).collect();
        let extents = self.carve_all(&parts?);
        Some(self.stitch(timeline, (view, address), &extents, request).0)
    }

    fn hole_around(&self, list: ListId, part: Range<u64>) -> Option<Part> {
        let lists = [list, self.blocks.list(list).ready].into_iter();
        let mut holes = lists.flat_map(|list| self.blocks.at_least(list, part.end - part.start));
        let hole = holes
            .find(|&id| self.blocks[id].address <= part.start && part.end <= self.blocks[id].end());
        Some((hole?, part.clone()))
    }

    /// The view that shows all these addresses, and where its parts are at home.
    fn homes_behind(&self, addresses: Range<u64>) -> Option<(ViewId, Vec<Range<u64>>)> {
        self.pages.views.recent(usize::MAX).into_iter().flatten().find_map(|(id, view)| {
            let homes = view.pieces.iter().filter_map(|piece| {
                let start = addresses.start.max(piece.address);
                let end = addresses.end.min(piece.address + piece.bytes);
                let at_home = |address| piece.home + (address - piece.address);
                (start < end).then(|| at_home(start)..at_home(end))
            });
            let homes: Vec<_> = homes.collect();
            let shown: u64 = homes.iter().map(|home| home.end - home.start).sum();
            (shown == addresses.end - addresses.start).then_some((id, homes))
        })
    }

    /// Each drop of a stitched block holds its view once more. This keeps a pool that is used for
    /// a long time from listing the same ones without end, in amortised constant time.
    pub fn hold_each_view_once(&mut self, pool: PoolId) {
        let held = &mut self.pools[pool].held_views;
        if held.len() < held.capacity() {
            return;
        }
        held.sort_unstable();
        held.dedup_by(|again, first| {
            (again == first).then(|| self.pages.views.remove_user(*again, &[])).is_some()
        });
        held.reserve(held.len());
    }

    /// Lets the pool's pages and views go. Graphs may still be running in any of them, so every
    /// byte counts as used by `stream` until now.
    pub fn unfix(&mut self, timeline: &Timeline, id: PoolId, stream: StreamId) {
        let (now, list) = (timeline.now(stream), self.list(id, Some(stream)));
        let holes = self.pools[id].lists().flat_map(|list| self.blocks.at_least(list, 0));
        let holes: Vec<_> = holes.map(|hole| (hole, self.blocks[hole].range())).collect();
        for hole in self.carve_all(&holes) {
            self.blocks.insert(hole, list, Some(now.epoch));
        }
        let pool = &mut self.pools[id];
        pool.pending.iter().for_each(|entry| self.dropped[entry.id as usize].last_uses.push(now));
        pool.held_views.drain(..).for_each(|view| self.pages.views.remove_user(view, &[now]));
        pool.spec.fixed = false;
    }
}
