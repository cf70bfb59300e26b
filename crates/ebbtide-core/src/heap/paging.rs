//! Getting pages to where a request needs them: new ones, a view of old ones, or another list's.

use std::ops::Range;

use super::{Heap, Request};
use crate::blocks::{ListId, NodeId};
use crate::pages::{PageOp, Piece, ViewId};
use crate::pools::PoolId;
use crate::report::Action;
use crate::timeline::Timeline;
use crate::tracker::BlockId;

/// Pages to map. It must go back to [`Heap::commit`] or [`Heap::abandon`].
#[derive(Debug)]
#[must_use]
pub struct Mapping {
    /// Never empty.
    pub ops: Vec<PageOp>,
    /// Whether NCCL must be able to register the pages.
    pub exportable: bool,
    list: ListId,
    /// For a view: its layout, and the extents set aside for the block.
    view: Option<(Vec<Piece>, Vec<NodeId>)>,
}

/// A part of a free block.
pub(crate) type Part = (NodeId, Range<u64>);

impl Heap {
    /// Sets aside addresses and room for new pages, which will be free in `list`.
    pub(crate) fn begin_growth(&mut self, list: ListId, address: u64, sizes: &[u64]) -> Mapping {
        let (pool, bytes) =
            (&mut self.pools[self.blocks.list(list).pool], sizes.iter().sum::<u64>());
        pool.open_maps += 1;
        pool.incoming += bytes;
        pool.tops[usize::from(list.is_small())] = address + bytes;
        let ops = self.pages.begin_growth(address, sizes);
        Mapping { ops, exportable: pool.spec.symmetric, list, view: None }
    }

    /// Sets aside the parts of a block, and addresses for a view that shows them in this order.
    pub(crate) fn begin_view(&mut self, list: ListId, parts: &[Part]) -> Option<Mapping> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (_, part) in parts {
            let run = self.pages.at(part.start)?.0.start..self.pages.at(part.end - 1)?.0.end;
            match runs.last_mut().filter(|last| last.end == run.start) {
                Some(last) => last.end = run.end,
                None => runs.push(run),
            }
        }
        let pieces = self.pages.place_view(&runs)?;
        self.pools[self.blocks.list(list).pool].open_maps += 1;
        let (ops, extents) = (self.pages.begin_view(&pieces), self.carve_all(parts));
        Some(Mapping { ops, exportable: false, list, view: Some((pieces, extents)) })
    }

    /// Takes in pages that are all mapped. A view serves the request that it was made for.
    pub fn commit(
        &mut self,
        timeline: &Timeline,
        mapping: Mapping,
        request: &Request,
    ) -> Option<(BlockId, u64)> {
        let (Mapping { ops, list, view, .. }, pool) = self.end_mapping(mapping);
        if let Some((pieces, extents)) = view {
            let address = pieces[0].address + (self.blocks[extents[0]].address - pieces[0].home);
            let view = self.pages.commit_view(pieces, &ops);
            self.stats.pages_moved += ops.len() as u64;
            return Some(self.stitch(timeline, (view, address), &extents, request));
        }
        self.pages.commit_growth(pool, &ops);
        let (start, bytes) = (ops[0].addresses[0], ops.iter().map(|op| op.bytes).sum());
        self.pools[pool].gain(bytes, list.is_small());
        self.count_created(ops.len(), bytes);
        let stream = self.blocks.list(list).stream;
        for op in &ops {
            self.log(timeline, Action::PageCreated, (op.addresses[0], op.bytes), stream, None);
        }
        let id = self.blocks.space.attach(start..start + bytes);
        self.blocks.insert(id, list, None);
        None
    }

    /// Gives up a mapping, and returns the unmaps that undo what was done of it.
    pub fn abandon(&mut self, mapping: Mapping) -> Vec<PageOp> {
        let (Mapping { ops, view, .. }, _) = self.end_mapping(mapping);
        for id in view.into_iter().flat_map(|(_, extents)| extents) {
            self.blocks.insert(
                id,
                self.blocks[id].list,
                self.blocks.last_use(id).map(|work| work.epoch),
            );
        }
        self.pages.abandon(ops)
    }

    fn end_mapping(&mut self, mapping: Mapping) -> (Mapping, PoolId) {
        let pool = self.blocks.list(mapping.list).pool;
        self.pools[pool].open_maps -= 1;
        self.pools[pool].incoming -= mapping.ops.iter().map(PageOp::owned_bytes).sum::<u64>();
        (mapping, pool)
    }

    pub(super) fn count_created(&mut self, pages: usize, bytes: u64) {
        let stats = &mut self.stats;
        stats.pages_created += pages as u64;
        stats.reserved_bytes += bytes;
        stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
    }

    /// Takes parts of free blocks off their lists, and returns them in the same order.
    pub(crate) fn carve_all(&mut self, parts: &[Part]) -> Vec<NodeId> {
        let mut upwards: Vec<usize> = (0..parts.len()).collect();
        // What lies above a part keeps its block's id.
        upwards.sort_unstable_by_key(|&index| parts[index].1.start);
        let mut carved = vec![0; parts.len()];
        for index in upwards {
            carved[index] = self.blocks.carve(parts[index].0, parts[index].1.clone());
        }
        carved
    }

    /// Serves a request with extents that lie side by side in a view, from this address on.
    pub(crate) fn stitch(
        &mut self,
        timeline: &Timeline,
        (view, address): (ViewId, u64),
        extents: &[NodeId],
        request: &Request,
    ) -> (BlockId, u64) {
        let id = self.blocks.stitch(address, extents);
        self.blocks[id].list = request.list;
        self.pages.views.add_user(view);
        self.views_of.insert(id, view);
        self.log_stitching(timeline, id, true);
        let served = self.hand_out(timeline, id, request.list, request);
        self.blocks[id].marked = true;
        served
    }

    /// Gives free blocks, or whole pages of them, to a list whose stream is ordered after their uses.
    pub(crate) fn transfer(&mut self, timeline: &Timeline, parts: &[Part], list: ListId) {
        let (pool, stream) = (self.blocks.list(list).pool, self.blocks.list(list).stream);
        for id in self.carve_all(parts) {
            let (node, lender) = (self.blocks[id], self.pool_of(id));
            self.pools[lender].lose(node.bytes, node.list.is_small());
            self.pools[pool].gain(node.bytes, list.is_small());
            if lender != pool {
                let homes: Vec<_> = self.pages.within(node.range()).collect();
                homes.into_iter().for_each(|home| self.pages.transfer(home.start, pool));
            }
            let last_use = self.blocks.last_use(id).filter(|&work| !timeline.seen(work));
            let epoch = last_use.zip(stream).map(|(work, stream)| match work.stream == stream {
                true => work.epoch,
                false => timeline.now(stream).epoch,
            });
            self.blocks.insert(id, list, epoch);
        }
    }
}
