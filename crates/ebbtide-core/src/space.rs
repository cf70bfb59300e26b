//! The address range as a list of adjacent nodes, linked by index.

use std::ops::{Index, IndexMut, Range};

pub(crate) type NodeId = u32;

/// Stands beyond both ends of the range and of every bin, so that links need no `Option`.
pub(crate) const NIL: NodeId = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Outside the list: [`NIL`], a spare node, or the handle of a block whose pool was reset.
    Detached,
    Live,
    /// Dropped, but its own stream is not yet ordered after all its uses.
    Pending,
    /// In a bin of its lane.
    Free,
    /// Free, but set aside for a thread that is calling the driver.
    Claimed,
    /// Addresses with nothing behind them.
    Gap,
    /// Addresses that a thread is mapping or unmapping.
    Changing,
    /// The old address of a moved page, still mapped.
    Retired,
}

impl State {
    /// Whether the node counts towards reserved memory.
    pub fn is_backed(self) -> bool {
        matches!(self, Self::Live | Self::Pending | Self::Free | Self::Claimed)
    }
}

/// A part of a free block that no unfinished work touches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Clean {
    pub start: u64,
    pub bytes: u64,
}

impl Clean {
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
    /// Free or retired: the last use on the lane's stream. Live: the epoch of the allocation.
    /// Pending: its place in the order of drops.
    pub epoch: u64,
    pub clean: Clean,
    pub left: NodeId,
    pub right: NodeId,
    pub previous_in_bin: NodeId,
    pub next_in_bin: NodeId,
    pub lane: u32,
    pub bin: u16,
    pub state: State,
    /// A live block that only its own stream has used and no graph retains.
    pub simple: bool,
}

impl Node {
    const DETACHED: Self = Self {
        address: 0,
        bytes: 0,
        epoch: 0,
        clean: Clean { start: 0, bytes: 0 },
        left: NIL,
        right: NIL,
        previous_in_bin: NIL,
        next_in_bin: NIL,
        lane: 0,
        bin: 0,
        state: State::Detached,
        simple: false,
    };

    #[inline]
    pub fn end(&self) -> u64 {
        self.address + self.bytes
    }

    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.address..self.end()
    }
}

pub(crate) struct Space {
    nodes: Vec<Node>,
    /// Head of the unused nodes, chained through `right`.
    spare: NodeId,
}

impl Space {
    /// A range that is one gap.
    pub fn new(range: Range<u64>) -> Self {
        let edge = Node { left: 1, right: 1, ..Node::DETACHED };
        let bytes = range.end - range.start;
        let gap = Node { address: range.start, bytes, state: State::Gap, ..Node::DETACHED };
        Self { nodes: vec![edge, gap], spare: NIL }
    }

    /// The nodes from `first` upwards.
    pub fn from(&self, first: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        std::iter::successors(Some(first), |&id| Some(self[id].right)).take_while(|&id| id != NIL)
    }

    pub fn iter(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.from(self[NIL].right)
    }

    /// Cuts the first `bytes` off a node and returns them as a new one. The rest keeps its id,
    /// so it can stay in its bin.
    #[inline]
    pub fn split_front(&mut self, id: NodeId, bytes: u64) -> NodeId {
        let front = self.insert(Node { bytes, right: id, ..self[id] });
        let rest = &mut self[id];
        let left = std::mem::replace(&mut rest.left, front);
        rest.address += bytes;
        rest.bytes -= bytes;
        rest.clean = rest.clean.within(rest.range());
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

    /// Puts a copy in the node's place and returns it, leaving `id` detached.
    pub fn detach(&mut self, id: NodeId) -> NodeId {
        let node = std::mem::replace(&mut self[id], Node::DETACHED);
        let copy = self.insert(node);
        self[node.left].right = copy;
        self[node.right].left = copy;
        copy
    }

    #[inline]
    pub fn recycle(&mut self, id: NodeId) {
        let spare = std::mem::replace(&mut self.spare, id);
        let node = &mut self[id];
        (node.state, node.right) = (State::Detached, spare);
    }

    #[inline]
    fn insert(&mut self, node: Node) -> NodeId {
        if self.spare == NIL {
            self.add_spare();
        }
        let id = self.spare;
        self.spare = self[id].right;
        self[id] = node;
        id
    }

    #[cold]
    fn add_spare(&mut self) {
        self.spare = self.nodes.len() as NodeId;
        self.nodes.push(Node::DETACHED);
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
