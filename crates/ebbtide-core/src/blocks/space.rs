//! Mapped addresses as runs of adjacent nodes, linked by index.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};

use super::ListId;

pub(crate) type NodeId = u32;

/// Stands beyond the end of every bin and chain, so that links need no `Option`.
pub(crate) const NIL: NodeId = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// [`NIL`], a spare node, or the handle of a block whose pool was reset.
    Unused,
    /// An end of a run.
    Edge,
    Live,
    /// Dropped, but its own stream is not yet ordered after all its uses.
    Pending,
    /// In a bin of its list.
    Free,
    /// A part of a stitched block, or set aside for one.
    Extent,
}

/// A part of a free block that no unfinished work touches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReadyPart {
    pub start: u64,
    pub bytes: u64,
}

impl ReadyPart {
    /// The larger of two parts, or both if they meet. `self` is the lower one.
    #[inline]
    pub fn join(self, upper: Self) -> Self {
        if self.start + self.bytes == upper.start {
            Self { start: self.start, bytes: self.bytes + upper.bytes }
        } else if self.bytes >= upper.bytes {
            self
        } else {
            upper
        }
    }

    #[inline]
    pub fn within(self, range: Range<u64>) -> Self {
        let start = self.start.max(range.start);
        Self { start, bytes: (self.start + self.bytes).min(range.end).saturating_sub(start) }
    }
}

/// One cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub(crate) struct Node {
    pub address: u64,
    pub bytes: u64,
    /// The latest work on its list's stream that may touch the memory unannounced: what came
    /// before the allocation of a live block, and before the drop of a free one.
    pub epoch: u64,
    pub ready: ReadyPart,
    /// Its neighbours by address. A stitched block has none.
    pub left: NodeId,
    pub right: NodeId,
    /// Free: its neighbours in its bin. A stitched block and its extents are chained by `next`,
    /// and an extent's `previous` is that block.
    pub previous: NodeId,
    pub next: NodeId,
    pub list: ListId,
    pub bin: u16,
    pub state: State,
    /// Free: its list's queue has it. Live: its drop cannot take the fast path.
    pub marked: bool,
}

impl Node {
    pub const UNUSED: Self = Self {
        address: 0,
        bytes: 0,
        epoch: 0,
        ready: ReadyPart { start: 0, bytes: 0 },
        left: NIL,
        right: NIL,
        previous: NIL,
        next: NIL,
        list: ListId(0),
        bin: 0,
        state: State::Unused,
        marked: false,
    };

    #[inline]
    pub fn end(&self) -> u64 {
        self.address + self.bytes
    }

    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.address..self.end()
    }

    pub fn whole(&self) -> ReadyPart {
        ReadyPart { start: self.address, bytes: self.bytes }
    }

    pub fn is_stitched(&self) -> bool {
        self.left == NIL
    }

    /// Whether it only stands for a growable or pinned buffer, and holds none of the heap's bytes.
    pub fn is_handle(&self) -> bool {
        self.left == NIL && self.next == NIL
    }
}

pub(crate) struct Space {
    nodes: Vec<Node>,
    /// Head of the unused nodes, chained through `right`.
    spare: NodeId,
    /// Runs that touch are joined, so an address has at most one edge.
    edges: BTreeMap<u64, NodeId>,
}

impl Default for Space {
    fn default() -> Self {
        Self { nodes: vec![Node::UNUSED], spare: NIL, edges: BTreeMap::new() }
    }
}

impl Space {
    /// The nodes of all runs, in address order.
    pub fn iter(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.edges.values().flat_map(|&edge| {
            std::iter::successors(Some(self[edge].right), |&id| Some(self[id].right))
                .take_while(|&id| id != NIL && self[id].state != State::Edge)
        })
    }

    /// The last node of the run that ends at this address.
    pub fn ending_at(&self, address: u64) -> Option<NodeId> {
        self.edges.get(&address).map(|&edge| self[edge].left).filter(|&id| id != NIL)
    }

    /// Adds a node for addresses that have just been mapped.
    pub fn attach(&mut self, range: Range<u64>) -> NodeId {
        let bytes = range.end - range.start;
        let id = self.insert(Node { address: range.start, bytes, ..Node::UNUSED });
        let left = self.remove_edge(range.start).map(|edge| edge.left);
        let left = left.unwrap_or_else(|| self.add_edge(range.start));
        let right = self.remove_edge(range.end).map(|edge| edge.right);
        let right = right.unwrap_or_else(|| self.add_edge(range.end));
        self.link(left, id);
        self.link(id, right);
        id
    }

    /// Removes a node whose addresses are to be unmapped.
    pub fn detach(&mut self, id: NodeId) {
        let node = self[id];
        self.recycle(id);
        if self.remove_edge(node.address).is_none() {
            let edge = self.add_edge(node.address);
            self.link(node.left, edge);
        }
        if self.remove_edge(node.end()).is_none() {
            let edge = self.add_edge(node.end());
            self.link(edge, node.right);
        }
    }

    /// Cuts the first `bytes` off a node and returns them as a new one. The rest keeps its id,
    /// so it can stay in its bin.
    #[inline]
    pub fn split_front(&mut self, id: NodeId, bytes: u64) -> NodeId {
        let front = self.take_spare();
        self[front] = Node { bytes, right: id, ..self[id] };
        let rest = &mut self[id];
        let left = std::mem::replace(&mut rest.left, front);
        rest.address += bytes;
        rest.bytes -= bytes;
        rest.ready = rest.ready.within(rest.range());
        self[left].right = front;
        front
    }

    /// Adds the left neighbour's addresses to `id`.
    #[inline]
    pub fn absorb_left(&mut self, id: NodeId) {
        let neighbour = self[id].left;
        let Node { address, bytes, left, .. } = self[neighbour];
        let node = &mut self[id];
        (node.address, node.left) = (address, left);
        node.bytes += bytes;
        self[left].right = id;
        self.recycle(neighbour);
    }

    /// Adds the right neighbour's addresses to `id`.
    #[inline]
    pub fn absorb_right(&mut self, id: NodeId) {
        let neighbour = self[id].right;
        let Node { bytes, right, .. } = self[neighbour];
        let node = &mut self[id];
        node.right = right;
        node.bytes += bytes;
        self[right].left = id;
        self.recycle(neighbour);
    }

    /// Puts a copy in a block's place and returns it, leaving `id` unused but not spare.
    pub fn replace(&mut self, id: NodeId) -> NodeId {
        let node = std::mem::replace(&mut self[id], Node::UNUSED);
        let copy = self.insert(node);
        if !node.is_stitched() {
            self.link(node.left, copy);
            self.link(copy, node.right);
        }
        copy
    }

    #[inline]
    pub fn recycle(&mut self, id: NodeId) {
        let spare = std::mem::replace(&mut self.spare, id);
        let node = &mut self[id];
        (node.state, node.right) = (State::Unused, spare);
    }

    pub fn insert(&mut self, node: Node) -> NodeId {
        let id = self.take_spare();
        self[id] = node;
        id
    }

    #[inline]
    fn take_spare(&mut self) -> NodeId {
        if self.spare == NIL {
            self.add_spare();
        }
        let id = self.spare;
        self.spare = self[id].right;
        id
    }

    #[cold]
    fn add_spare(&mut self) {
        self.spare = self.nodes.len() as NodeId;
        self.nodes.push(Node::UNUSED);
    }

    fn link(&mut self, left: NodeId, right: NodeId) {
        (self[left].right, self[right].left) = (right, left);
    }

    fn add_edge(&mut self, address: u64) -> NodeId {
        let edge = self.insert(Node { address, state: State::Edge, ..Node::UNUSED });
        self.edges.insert(address, edge);
        edge
    }

    fn remove_edge(&mut self, address: u64) -> Option<Node> {
        let id = self.edges.remove(&address)?;
        let edge = self[id];
        self.recycle(id);
        Some(edge)
    }
}

impl Index<NodeId> for Space {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl IndexMut<NodeId> for Space {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
