//! Splitting, merging and the free lists. It knows nothing of pages or clocks.
//!
//! A pool has a *ready* list, for blocks that any stream may take, and a list for each stream, for
//! blocks whose last use may still be running there. A stream takes from its own and the ready one
//! without asking anything. Each of these comes twice, since small and large blocks keep to pages
//! of their own: otherwise a few small survivors would hold all the pages between them.
//!
//! A freed block merges with ready neighbours too, or one stream alone would fragment the heap. It
//! remembers its largest ready part, and gives that up when another stream needs it.

mod bins;
mod space;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::{Index, IndexMut, Range};

use bins::Bins;
use space::Space;
pub(crate) use space::{NIL, Node, NodeId, ReadyPart, State};

use crate::clock::{Stamp, StreamId};
use crate::pools::PoolId;

/// Among this many large holes or fewer the lowest is taken, which leaves the top of the heap whole.
/// Among more, that is slow and no better than the best fit.
const FEW_HOLES: u32 = 64;
/// A small block may fill a sliver between large ones of up to this many times its size. Beside
/// larger ones it would strand too much if it outlived them.
const MOST_NEIGHBOUR_RATIO: u64 = 16;
const SLIVERS_TRIED: usize = 4;

/// A pool as one stream sees it: the list of its large free blocks. The next has the small ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListId(pub(crate) u32);

impl ListId {
    pub(crate) fn is_small(self) -> bool {
        self.0 & 1 == 1
    }

    /// The same pool's and stream's list of small or large blocks.
    #[inline]
    pub(crate) fn sized(self, small: bool) -> Self {
        Self(self.0 & !1 | u32::from(small))
    }

    pub(crate) fn both(self) -> [Self; 2] {
        [self.sized(false), self.sized(true)]
    }
}

pub(crate) struct FreeList {
    pub bins: Bins,
    pub pool: PoolId,
    /// `None` in a ready list.
    pub stream: Option<StreamId>,
    pub ready: ListId,
    /// The marked blocks by epoch and address, among entries that are out of date. Only another stream's miss
    /// fills it, so the fast path pays nothing.
    queue: BinaryHeap<Reverse<(u64, u64, NodeId)>>,
    newest: u64,
    /// Blocks that may have a ready neighbour.
    unmerged: BTreeSet<NodeId>,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub space: Space,
    lists: Vec<FreeList>,
}

impl Blocks {
    /// Adds a stream's lists, or with no stream and ready list a pool's first.
    pub fn add_lists(&mut self, pool: PoolId, of: Option<(StreamId, ListId)>) -> ListId {
        let id = ListId(self.lists.len() as u32);
        self.lists.extend(of.map_or(id, |(_, ready)| ready).both().map(|ready| FreeList {
            bins: Bins::default(),
            pool,
            stream: of.map(|(stream, _)| stream),
            ready,
            queue: BinaryHeap::new(),
            newest: 0,
            unmerged: BTreeSet::new(),
        }));
        id
    }

    pub fn list_ids(&self) -> impl Iterator<Item = ListId> + use<> {
        (0..self.lists.len() as u32).map(ListId)
    }

    #[inline]
    pub fn list(&self, list: ListId) -> &FreeList {
        &self.lists[list.0 as usize]
    }

    #[inline]
    pub fn list_of(&self, id: NodeId) -> &FreeList {
        self.list(self[id].list)
    }

    /// A block of the list or its ready one, in constant time. It may miss a close fit.
    #[inline(always)]
    pub fn fit(&self, id: ListId, bytes: u64) -> Option<NodeId> {
        let own = &self.list(id).bins;
        let ready = &self.list(self.list(id).ready).bins;
        let by_address = !id.is_small() && own.blocks + ready.blocks <= FEW_HOLES;
        let find = |bins: &Bins| match by_address {
            true => bins.lowest_fit(&self.space, bytes),
            false => bins.good_fit(&self.space, bytes),
        };
        let own = find(own);
        if ready.blocks == 0 {
            return own;
        }
        let rank = |&id: &NodeId| if by_address { self[id].address } else { self[id].bytes };
        own.into_iter().chain(find(ready)).min_by_key(rank)
    }

    /// A hole for a small request in the large `list`, which is under `small_below` and so of no
    /// use to a large one.
    fn sliver(&self, list: ListId, bytes: u64, small_below: u64) -> Option<NodeId> {
        let mut holes =
            self.closest(list, bytes, SLIVERS_TRIED).take_while(|&id| self[id].bytes < small_below);
        holes.find(|&id| {
            let (left, right) = (&self[self[id].left], &self[self[id].right]);
            right.state != State::Edge
                && left.bytes.max(right.bytes) <= bytes * MOST_NEIGHBOUR_RATIO
        })
    }

    /// The list and the hole that serve a request to a pool's large `list`, in constant time.
    #[inline(always)]
    pub fn place(&self, list: ListId, bytes: u64, small_below: u64) -> Option<(ListId, NodeId)> {
        let is_small = bytes < small_below;
        if is_small
            && bytes * MOST_NEIGHBOUR_RATIO >= small_below
            && let Some(hole) = self.sliver(list, bytes, small_below)
        {
            return Some((list, hole));
        }
        Some((list.sized(is_small), self.fit(list.sized(is_small), bytes)?))
    }

    pub fn at_least(&self, list: ListId, bytes: u64) -> impl Iterator<Item = NodeId> {
        self.list(list).bins.at_least(&self.space, bytes, usize::MAX)
    }

    /// Up to `most` blocks of at least `bytes`, at a cost that follows `most`. It may miss close fits.
    pub fn closest(&self, list: ListId, bytes: u64, most: usize) -> impl Iterator<Item = NodeId> {
        self.list(list).bins.at_least(&self.space, bytes, most).take(most)
    }

    pub fn down_to(&self, list: ListId, bytes: u64) -> impl Iterator<Item = NodeId> {
        self.list(list).bins.down_to(&self.space, bytes)
    }

    /// Takes the first `bytes` of a free block off its list.
    #[inline(always)]
    pub fn take_front(&mut self, hole: NodeId, bytes: u64) -> NodeId {
        if self[hole].bytes == bytes {
            self.remove_free(hole);
            return hole;
        }
        let front = self.space.split_front(hole, bytes);
        self.lists[self.space[hole].list.0 as usize].bins.shrink(&mut self.space, hole, bytes);
        front
    }

    /// Takes any part of a free block off its list. What lies above the part keeps the id.
    pub fn carve(&mut self, id: NodeId, part: Range<u64>) -> NodeId {
        self.remove_free(id);
        let whole = self[id].range();
        let mut cut_before = |address: u64| {
            let front = self.space.split_front(id, address - self.space[id].address);
            let node = &mut self.space[front];
            node.ready = node.ready.within(node.range());
            front
        };
        let below = (whole.start < part.start).then(|| cut_before(part.start));
        let (carved, above) =
            if part.end < whole.end { (cut_before(part.end), Some(id)) } else { (id, None) };
        (self[carved].state, self[carved].previous) = (State::Extent, NIL);
        for side in below.into_iter().chain(above) {
            self.lists[self.space[side].list.0 as usize].bins.insert(&mut self.space, side);
            self.note_unmerged(side);
        }
        carved
    }

    /// Lists a block as free, merged with its neighbours of that list and of the ready one.
    /// Returns the merged block.
    #[inline(always)]
    pub fn insert_free(
        &mut self,
        id: NodeId,
        list: ListId,
        mut epoch: u64,
        mut ready: ReadyPart,
    ) -> NodeId {
        let lists = [list, self.list(list).ready];
        while let Some((their_epoch, theirs)) = self.remove_if_in(self[id].left, lists) {
            (epoch, ready) = (epoch.max(their_epoch), theirs.join(ready));
            self.space.absorb_left(id);
        }
        while let Some((their_epoch, theirs)) = self.remove_if_in(self[id].right, lists) {
            (epoch, ready) = (epoch.max(their_epoch), ready.join(theirs));
            self.space.absorb_right(id);
        }
        let node = &mut self.space[id];
        (node.state, node.list, node.epoch, node.ready) = (State::Free, list, epoch, ready);
        self.lists[list.0 as usize].bins.insert(&mut self.space, id);
        id
    }

    /// Lists a block whose work has finished, or else was last on `list`'s stream at `epoch`.
    pub fn insert(&mut self, id: NodeId, list: ListId, epoch: Option<u64>) -> NodeId {
        let ready = if epoch.is_some() { ReadyPart::default() } else { self[id].whole() };
        let merged = self.insert_free(id, list, epoch.unwrap_or(0), ready);
        self.note_unmerged(merged);
        merged
    }

    /// Lists a block as usable by every stream.
    pub fn insert_ready(&mut self, id: NodeId) -> NodeId {
        self.insert(id, self.list_of(id).ready, None)
    }

    #[inline(always)]
    pub fn remove_free(&mut self, id: NodeId) {
        self.lists[self.space[id].list.0 as usize].bins.remove(&mut self.space, id);
    }

    #[inline(always)]
    fn remove_if_in(&mut self, id: NodeId, lists: [ListId; 2]) -> Option<(u64, ReadyPart)> {
        let Node { state, list, epoch, ready, .. } = self[id];
        (state == State::Free && (list == lists[0] || list == lists[1])).then(|| {
            self.remove_free(id);
            (epoch, ready)
        })
    }

    /// The last use of a free block, or of a part carved from one, unless all of it is ready.
    pub fn last_use(&self, id: NodeId) -> Option<Stamp> {
        let (node, stream) = (&self[id], self.list_of(id).stream?);
        (node.ready.bytes < node.bytes).then_some(Stamp { stream, epoch: node.epoch })
    }

    /// A bound on the last use of the list's blocks, as of [`Blocks::move_to_ready`].
    pub fn newest_use(&self, list: ListId) -> Option<Stamp> {
        let FreeList { stream, bins, newest, .. } = self.list(list);
        stream.filter(|_| bins.blocks > 0).map(|stream| Stamp { stream, epoch: *newest })
    }

    /// Moves to the ready list the blocks of a stream's list that were last used up to `seen`, and
    /// their ready parts of at least `useful` bytes. Its cost follows what has changed.
    pub fn move_to_ready(&mut self, list: ListId, seen: u64, useful: u64) {
        if self.list(list).bins.blocks == 0 {
            return;
        }
        let unmarked = |blocks: &Self| -> Vec<NodeId> {
            blocks.list(list).bins.unmarked(&blocks.space).collect()
        };
        for id in unmarked(self) {
            let Node { ready, bytes, epoch, .. } = self[id];
            if epoch <= seen || ready.bytes == bytes {
                self.remove_free(id);
                self.insert_ready(id);
            } else if ready.bytes >= useful {
                let part = self.carve(id, ready.start..ready.start + ready.bytes);
                self.insert_ready(part);
            }
        }
        for id in unmarked(self) {
            self[id].marked = true;
            let (Node { epoch, address, .. }, list) = (self[id], &mut self.lists[list.0 as usize]);
            list.queue.push(Reverse((epoch, address, id)));
            list.newest = list.newest.max(epoch);
        }
        while let Some(id) = self.pop_oldest(list, seen) {
            self.insert_ready(id);
        }
        let FreeList { queue, bins, .. } = &mut self.lists[list.0 as usize];
        if queue.len() > 2 * bins.blocks as usize {
            let entry = |id| Reverse((self.space[id].epoch, self.space[id].address, id));
            *queue = bins.at_least(&self.space, 0, usize::MAX).map(entry).collect();
        }
    }

    /// Takes the oldest queued block off its list, if it was last used up to `epoch`.
    pub fn pop_oldest(&mut self, list: ListId, epoch: u64) -> Option<NodeId> {
        loop {
            let queue = &mut self.lists[list.0 as usize].queue;
            queue.peek().filter(|oldest| oldest.0.0 <= epoch)?;
            let Reverse((.., id)) = queue.pop()?;
            let node = &self[id];
            if node.state == State::Free && node.list == list && node.epoch <= epoch {
                self.remove_free(id);
                return Some(id);
            }
        }
    }

    /// Merges a stream's blocks with the neighbours that have become ready since they were freed.
    pub fn merge_run(&mut self, list: ListId) {
        let mut ids = Vec::from_iter(std::mem::take(&mut self.lists[list.0 as usize].unmerged));
        ids.sort_unstable_by_key(|&id| self[id].address);
        for id in ids {
            if let Some((epoch, ready)) = self.remove_if_in(id, [list; 2]) {
                self.insert_free(id, list, epoch, ready);
            }
        }
    }

    fn note_unmerged(&mut self, id: NodeId) {
        let Node { left, right, .. } = self[id];
        for (own, ready) in [(id, left), (id, right), (left, id), (right, id)] {
            let both_free = self[own].state == State::Free && self[ready].state == State::Free;
            if both_free && self.list_of(own).ready == self[ready].list {
                self.lists[self.space[own].list.0 as usize].unmerged.insert(own);
            }
        }
    }

    /// Makes a block at a view's `address` out of carved extents.
    pub fn stitch(&mut self, address: u64, extents: &[NodeId]) -> NodeId {
        let bytes = extents.iter().map(|&id| self[id].bytes).sum();
        let block = self.space.insert(Node { address, bytes, ..Node::UNUSED });
        self.chain(block, extents);
        block
    }

    pub fn chain(&mut self, block: NodeId, extents: &[NodeId]) {
        let mut last = block;
        for &id in extents {
            (self[last].next, self[id].previous, self[id].next) = (id, block, NIL);
            last = id;
        }
    }

    /// The extents of a stitched block, in its order. Any other block has none.
    pub fn extents(&self, block: NodeId) -> Vec<NodeId> {
        let listed = |id: NodeId| (id != NIL).then_some(id);
        let first = listed(self[block].next).filter(|_| self[block].is_stitched());
        std::iter::successors(first, |&id| listed(self[id].next)).collect()
    }
}

impl Index<NodeId> for Blocks {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.space[id]
    }
}

impl IndexMut<NodeId> for Blocks {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.space[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u64 = 1024;

    /// 64 KiB, all ready, and a stream's list.
    fn open() -> (Blocks, ListId, ListId) {
        let mut blocks = Blocks::default();
        let ready = blocks.add_lists(PoolId::DEFAULT, None);
        let own = blocks.add_lists(PoolId::DEFAULT, Some((StreamId(0), ready)));
        let run = blocks.space.attach(0..64 * KIB);
        blocks.insert(run, ready, None);
        (blocks, ready, own)
    }

    fn take(blocks: &mut Blocks, list: ListId, kib: u64) -> NodeId {
        let id = blocks.take_front(blocks.fit(list, kib * KIB).unwrap(), kib * KIB);
        blocks[id].state = State::Live;
        id
    }

    fn holes(blocks: &Blocks, list: ListId) -> Vec<(u64, u64)> {
        let range = |id| (blocks[id].address / KIB, blocks[id].end() / KIB);
        let mut holes: Vec<_> = blocks.at_least(list, 0).map(range).collect();
        holes.sort_unstable();
        holes
    }

    #[test]
    fn a_freed_block_takes_in_its_ready_neighbour_and_gives_it_up_again() {
        let (mut blocks, ready, own) = open();
        let first = take(&mut blocks, own, 16);
        blocks.insert(first, own, Some(5));
        assert_eq!((holes(&blocks, own), holes(&blocks, ready)), (vec![(0, 64)], vec![]));
        blocks.move_to_ready(own, 4, KIB);
        assert_eq!((holes(&blocks, own), holes(&blocks, ready)), (vec![(0, 16)], vec![(16, 64)]));
        assert_eq!(blocks.fit(own, 64 * KIB), None);
        blocks.merge_run(own);
        assert_eq!(holes(&blocks, own), [(0, 64)]);
    }

    #[test]
    fn blocks_become_ready_in_the_order_of_their_epochs() {
        let (mut blocks, ready, own) = open();
        let ids: Vec<_> = (0..8).map(|_| take(&mut blocks, own, 8)).collect();
        for (index, epoch) in [(0, 3), (2, 1), (4, 2)] {
            blocks.insert(ids[index], own, Some(epoch));
        }
        blocks.move_to_ready(own, 0, KIB);
        assert_eq!((holes(&blocks, ready), blocks.newest_use(own).unwrap().epoch), (vec![], 3));
        // A later free makes the block beside it late too.
        blocks.insert(ids[5], own, Some(4));
        blocks.move_to_ready(own, 3, KIB);
        assert_eq!(holes(&blocks, ready), [(0, 8), (16, 24)]);
        assert_eq!(holes(&blocks, own), [(32, 48)]);
    }

    #[test]
    fn a_search_gives_up_on_a_bin_of_blocks_that_are_just_too_small() {
        let (mut blocks, ready, own) = open();
        let run = blocks.space.attach(64 * KIB..4096 * KIB);
        blocks.insert(run, ready, None);
        // The first two sizes share a bin, where the last to be freed comes first.
        let sizes = [129].into_iter().chain([128; 20]).chain([200]);
        let pairs = sizes.map(|kib| (take(&mut blocks, own, kib), take(&mut blocks, own, 1)));
        let ids: Vec<_> = pairs.map(|(hole, _wall)| hole).collect();
        ids.iter().for_each(|&id| _ = blocks.insert(id, own, Some(1)));
        assert!(blocks.closest(own, 129 * KIB, 16).eq([ids[21]]));
        assert!(blocks.closest(own, 129 * KIB, usize::MAX).eq([ids[0], ids[21]]));
    }

    #[test]
    fn runs_join_when_the_addresses_between_them_are_mapped() {
        let (mut blocks, ready, _) = open();
        let middle = blocks.carve(blocks.fit(ready, KIB).unwrap(), 16 * KIB..32 * KIB);
        blocks.space.detach(middle);
        assert_eq!(holes(&blocks, ready), [(0, 16), (32, 64)]);
        assert_eq!(blocks.space.ending_at(16 * KIB), blocks.fit(ready, KIB));
        let again = blocks.space.attach(16 * KIB..32 * KIB);
        blocks.insert(again, ready, None);
        assert_eq!(holes(&blocks, ready), [(0, 64)]);
        assert_eq!(blocks.space.iter().count(), 1);
    }
}
