//! Dropped blocks that their own stream cannot reuse yet.
//!
//! Each waits in a queue for one stream that blocks it, in the order of its last use there. When a
//! clock advances, only the front of a queue needs a look, however long it is.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use crate::blocks::{ListId, NodeId};
use crate::clock::{Clock, Stamp, StreamId};
use crate::report::CollectiveId;

/// The blocks of one free list that one stream blocks.
pub(crate) type Queue = (ListId, StreamId);

/// A block's place. Blocks of one epoch keep the order of their drops, so that a job repeats exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    epoch: u64,
    /// Its place among all drops.
    pub number: u64,
    pub id: NodeId,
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
    /// None is empty.
    queues: BTreeMap<Queue, BTreeSet<Entry>>,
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
        self.queues.entry((list, stream)).or_default().insert(Entry { epoch, number, id });
    }

    pub fn remove(&mut self, queue: Queue, entry: Entry) {
        self.take(queue, |entries| entries.take(&entry));
    }

    /// Takes a block out of whichever queue its last uses have put it in.
    pub fn withdraw(&mut self, list: ListId, last_uses: &[Stamp], number: u64, id: NodeId) {
        for &Stamp { stream, epoch } in last_uses {
            self.remove((list, stream), Entry { epoch, number, id });
        }
    }

    /// Takes a queue's oldest block, if it is blocked by work up to `epoch`.
    pub fn pop(&mut self, queue: Queue, epoch: u64) -> Option<Entry> {
        self.take(queue, |entries| {
            (entries.first()?.epoch <= epoch).then(|| entries.pop_first())?
        })
    }

    fn take(
        &mut self,
        queue: Queue,
        choose: impl FnOnce(&mut BTreeSet<Entry>) -> Option<Entry>,
    ) -> Option<Entry> {
        let entries = self.queues.get_mut(&queue)?;
        let taken = choose(entries);
        if entries.is_empty() {
            self.queues.remove(&queue);
        }
        taken
    }

    /// The first queue after `queue` that holds a block, or the first of all.
    pub fn queue_after(&self, queue: Option<Queue>) -> Option<Queue> {
        self.queues
            .range((queue.map_or(Unbounded, Excluded), Unbounded))
            .next()
            .map(|(&queue, _)| queue)
    }

    pub fn queues(&self) -> impl Iterator<Item = Queue> {
        self.queues.keys().copied()
    }

    /// A queue's blocks that are blocked by work up to `epoch`, oldest first.
    pub fn up_to(&self, queue: Queue, epoch: u64) -> impl Iterator<Item = Entry> {
        let entries = self.queues.get(&queue).into_iter().flatten().copied();
        entries.take_while(move |entry| entry.epoch <= epoch)
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry> {
        self.queues.values().flatten().copied()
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
        assert_eq!(
            [6, 7].map(|epoch| pending.pop((list, a), epoch).map(|entry| entry.id)),
            [None, Some(2)]
        );
        assert!(pending.queues().eq([(list, b)]));
    }
}
