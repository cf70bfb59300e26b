//! Dropped blocks that their own stream cannot reuse yet.
//!
//! Each waits in a queue for one stream that blocks it, in the order of its last use there. When a
//! clock advances, only the front of a queue needs a look, however long it is.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use crate::blocks::{ListId, NodeId};
use crate::clock::{Clock, Stamp, StreamId};
use crate::report::CollectiveId;

/// The blocks of one free list that one stream blocks.
pub(crate) type Queue = (ListId, StreamId);

/// A block's place. Blocks of one epoch keep the order of their drops, so that a job repeats exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    queue: Queue,
    epoch: u64,
    /// Its place among all drops.
    pub number: u64,
    pub id: NodeId,
}

impl Entry {
    fn last(queue: Queue, epoch: u64) -> Self {
        Self { queue, epoch, number: u64::MAX, id: NodeId::MAX }
    }
}

/// What the tracker knew of a block when it was dropped.
#[derive(Clone, Default)]
pub(crate) struct Dropped {
    pub last_uses: Vec<Stamp>,
    pub collective: Option<CollectiveId>,
}

/// The queues of one pool.
#[derive(Default)]
pub(crate) struct Pending {
    entries: BTreeSet<Entry>,
    pub bytes: u64,
    /// Covers every block's last uses.
    pub latest_uses: Clock,
}

impl Pending {
    pub fn count_in(&mut self, bytes: u64, last_uses: &[Stamp]) {
        self.bytes += bytes;
        self.latest_uses.extend(last_uses.iter().copied());
    }

    pub fn count_out(&mut self, bytes: u64) {
        self.bytes -= bytes;
        if self.bytes == 0 {
            self.latest_uses.retain(|_| false);
        }
    }

    pub fn push(&mut self, list: ListId, blocking_use: Stamp, number: u64, id: NodeId) {
        let Stamp { stream, epoch } = blocking_use;
        self.entries.insert(Entry { queue: (list, stream), epoch, number, id });
    }

    pub fn remove(&mut self, entry: Entry) {
        self.entries.remove(&entry);
    }

    /// The first queue after `queue` that holds a block, or the first of all.
    pub fn queue_after(&self, queue: Option<Queue>) -> Option<Queue> {
        let start = queue.map_or(Unbounded, |queue| Excluded(Entry::last(queue, u64::MAX)));
        self.entries.range((start, Unbounded)).next().map(|entry| entry.queue)
    }

    pub fn queues(&self) -> impl Iterator<Item = Queue> {
        std::iter::successors(self.queue_after(None), |&queue| self.queue_after(Some(queue)))
    }

    /// A queue's blocks that are blocked by work up to `epoch`, oldest first.
    pub fn up_to(&self, queue: Queue, epoch: u64) -> impl Iterator<Item = Entry> {
        self.entries
            .range(Entry { queue, epoch: 0, number: 0, id: 0 }..=Entry::last(queue, epoch))
            .copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry> {
        self.entries.iter().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_has_one_list_s_blocks_for_one_stream_in_the_order_of_epochs() {
        let (mut pending, list, [a, b]) = (Pending::default(), ListId(2), [0, 1].map(StreamId));
        for (stream, epoch, id) in [(b, 9, 1), (a, 7, 2), (b, 4, 3), (b, 6, 4)] {
            pending.push(list, Stamp { stream, epoch }, 0, id);
        }
        assert!(pending.queues().eq([(list, a), (list, b)]));
        assert!(pending.up_to((list, b), 6).map(|entry| entry.id).eq([3, 4]));
        pending.remove(pending.iter().min().unwrap());
        assert!(pending.queues().eq([(list, b)]));
    }
}
