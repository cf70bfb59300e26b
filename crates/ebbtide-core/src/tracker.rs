//! Each live block's last uses, and so what a new access must wait for.
//!
//! It knows no addresses, so the same rules serve any kind of memory. A block has a record only
//! from its first announced use, which keeps the tracker off the path of an allocation.

use crate::clock::{Stamp, StreamId};
use crate::report::CollectiveId;
use crate::timeline::Timeline;

/// A block that has been handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(pub(crate) u32);

/// Whether work reads a block or may change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessKind {
    /// Reads may overlap one another.
    Read,
    /// A write follows every earlier use.
    Write,
}

/// How much of a stream's work a use may be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// What has been queued so far.
    Queued,
    /// Work is about to be queued and nobody will say when: everything up to the next
    /// conflicting use, by which time the borrow has ended.
    Open,
}

/// What one stream does with a block.
#[derive(Clone, Copy, Debug)]
struct Use {
    stream: StreamId,
    wrote: u64,
    touched: u64,
    open: Option<AccessKind>,
    /// In use until the block is dropped, whatever other streams do in between.
    until_drop: bool,
    /// Reads and writes that have begun and not ended.
    in_progress: [u32; 2],
}

impl Use {
    fn is_open_ended(&self) -> bool {
        self.open.is_some() || self.until_drop || self.in_progress != [0; 2]
    }

    /// The borrows that clash with `kind` have ended, so guards that are still counted were
    /// forgotten, and their work was queued at some unknown time.
    fn open_forgotten(&mut self, kind: AccessKind) {
        for other in [AccessKind::Read, AccessKind::Write] {
            let count = &mut self.in_progress[other as usize];
            if other.max(kind) == AccessKind::Write && std::mem::take(count) > 0 {
                self.open = self.open.max(Some(other));
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
struct Record {
    /// Empty until the block is tracked.
    uses: Vec<Use>,
    /// The last write replaced all of the block with bytes that the host gave.
    from_host: bool,
    collective: Option<CollectiveId>,
    /// For each communicator, its last call whose result is among the contents.
    producers: Vec<CollectiveId>,
    /// The graphs that refer to the block, and those of them whose launches nobody announces.
    graphs: u32,
    foreign_graphs: u32,
    dropped: bool,
}

impl Record {
    fn use_on(&mut self, stream: StreamId) -> &mut Use {
        let place = self.uses.iter().position(|used| used.stream == stream).unwrap_or_else(|| {
            let (open, until_drop, in_progress) = (None, false, [0; 2]);
            self.uses.push(Use { stream, wrote: 0, touched: 0, open, until_drop, in_progress });
            self.uses.len() - 1
        });
        &mut self.uses[place]
    }

    fn note(&mut self, work: Stamp, kind: AccessKind) -> &mut Use {
        let used = self.use_on(work.stream);
        used.touched = used.touched.max(work.epoch);
        if kind == AccessKind::Write {
            used.wrote = used.wrote.max(work.epoch);
        }
        used
    }
}

/// The records of all tracked blocks. Methods that change one need [`Heap::track`] to come first.
///
/// [`Heap::track`]: crate::Heap::track
#[derive(Default)]
pub struct Tracker {
    records: Vec<Record>,
}

impl Tracker {
    /// An earlier use that `stream` must be ordered after before this access, if any is left.
    pub(crate) fn conflict(
        &mut self,
        timeline: &Timeline,
        block: BlockId,
        stream: StreamId,
        kind: AccessKind,
    ) -> Option<Stamp> {
        let Record { uses, graphs, .. } = self.record(block);
        uses.iter_mut().filter(|used| used.stream != stream).find_map(|used| {
            let now = timeline.now(used.stream).epoch;
            if *graphs == 0 {
                used.open_forgotten(kind);
            }
            if used.open == Some(AccessKind::Write) {
                // An open read may hide behind the write, and its borrow may still be running.
                (used.wrote, used.open) = (now, Some(AccessKind::Read));
            }
            if kind == AccessKind::Write && used.open.take().is_some() {
                used.touched = now;
            }
            let epoch = if kind == AccessKind::Write { used.touched } else { used.wrote };
            let stamp = Stamp { stream: used.stream, epoch };
            (!timeline.ordered(Some(stream), stamp)).then_some(stamp)
        })
    }

    /// Whether an access in progress excludes this one. Borrows rule that out, except that a
    /// launch takes none on its graph's blocks.
    pub fn is_contended(&self, block: BlockId, kind: AccessKind) -> bool {
        let clashes = |&Use { in_progress: [reads, writes], .. }: &Use| {
            writes > 0 || (kind == AccessKind::Write && reads > 0)
        };
        self.get(block).is_some_and(|record| record.graphs > 0 && record.uses.iter().any(clashes))
    }

    /// Starts an access that has no conflict left, at the present of its stream.
    pub fn begin_access(&mut self, block: BlockId, now: Stamp, kind: AccessKind) {
        let record = self.record(block);
        if kind == AccessKind::Write {
            // It follows all earlier uses, so from now on it stands for them.
            record.uses.retain(|used| used.stream == now.stream || used.until_drop);
            record.uses.iter_mut().for_each(|used| used.wrote = 0);
            record.from_host = false;
        }
        record.note(now, kind).in_progress[kind as usize] += 1;
    }

    /// Ends an access. It is stamped again, since another thread may have put a fence on the
    /// stream between its start and its work.
    pub fn end_access(&mut self, block: BlockId, now: Stamp, kind: AccessKind, span: Span) {
        let used = self.record(block).note(now, kind);
        used.in_progress[kind as usize] = used.in_progress[kind as usize].saturating_sub(1);
        used.open = used.open.max((span == Span::Open).then_some(kind));
    }

    /// Counts the block as in use on `stream` until it is dropped, and orders nothing.
    pub fn keep_until_drop(&mut self, block: BlockId, stream: StreamId) {
        self.record(block).use_on(stream).until_drop = true;
    }

    /// Ends the block's open uses on a stream that gets no more work after `last`.
    pub fn close_uses_on(&mut self, block: BlockId, last: Stamp) {
        let Some(record) = self.records.get_mut(block.0 as usize) else { return };
        for used in record.uses.iter_mut().filter(|used| used.stream == last.stream) {
            if used.open == Some(AccessKind::Write) {
                used.wrote = last.epoch;
            }
            if used.open.take().is_some() | std::mem::take(&mut used.until_drop) {
                used.touched = last.epoch;
            }
        }
    }

    /// The last write to the block on each stream.
    pub fn writes(&self, block: BlockId) -> impl Iterator<Item = Stamp> + '_ {
        let writers = self.uses(block).iter().filter(|used| used.wrote > 0);
        writers.map(|used| Stamp { stream: used.stream, epoch: used.wrote })
    }

    /// Names the collective that an access in progress is for.
    pub fn note_collective(&mut self, block: BlockId, collective: CollectiveId) {
        self.record(block).collective = Some(collective);
    }

    /// The calls whose results are among the block's contents.
    pub fn producers(&self, block: BlockId) -> &[CollectiveId] {
        self.get(block).map_or(&[], |record| &record.producers)
    }

    /// The same list, to change.
    pub fn producers_mut(&mut self, block: BlockId) -> &mut Vec<CollectiveId> {
        &mut self.record(block).producers
    }

    /// Forgets where the contents came from, since a write has replaced them all.
    pub fn overwrite(&mut self, block: BlockId, from_host: bool) {
        let record = self.record(block);
        record.producers.clear();
        record.from_host = from_host;
    }

    /// Whether the contents owe nothing to work on the device.
    pub fn is_from_host(&self, block: BlockId) -> bool {
        self.get(block).is_some_and(|record| record.from_host)
    }

    /// Keeps a block live for a graph, even if its buffer is dropped.
    pub fn retain(&mut self, block: BlockId, foreign: bool) {
        let record = self.record(block);
        record.graphs += 1;
        record.foreign_graphs += u32::from(foreign);
    }

    /// Ends one [`Tracker::retain`], and says whether the block's buffer is gone.
    pub(crate) fn unretain(&mut self, block: BlockId, foreign: bool) -> bool {
        let record = self.record(block);
        record.graphs -= 1;
        record.foreign_graphs -= u32::from(foreign);
        record.dropped
    }

    pub(crate) fn is_retained(&self, block: BlockId) -> bool {
        self.get(block).is_some_and(|record| record.graphs > 0)
    }

    pub(crate) fn is_in_foreign_graph(&self, block: BlockId) -> bool {
        self.get(block).is_some_and(|record| record.foreign_graphs > 0)
    }

    pub(crate) fn is_being_accessed(&self, block: BlockId) -> bool {
        self.uses(block).iter().any(|used| used.in_progress != [0; 2])
    }

    pub(crate) fn is_tracked(&self, block: BlockId) -> bool {
        !self.uses(block).is_empty()
    }

    /// Gives the block a record, in which this work has written it.
    pub(crate) fn start(&mut self, block: BlockId, earlier: impl IntoIterator<Item = Stamp>) {
        if self.records.len() <= block.0 as usize {
            self.records.resize_with(block.0 as usize + 1, Record::default);
        }
        earlier.into_iter().for_each(|work| _ = self.record(block).note(work, AccessKind::Write));
    }

    /// The last use on each stream, if the block's buffer were dropped now.
    pub(crate) fn last_uses<'a>(
        &'a self,
        timeline: &'a Timeline,
        block: BlockId,
    ) -> impl Iterator<Item = Stamp> + 'a {
        self.uses(block).iter().map(|used| match used.is_open_ended() {
            true => timeline.now(used.stream),
            false => Stamp { stream: used.stream, epoch: used.touched },
        })
    }

    /// The block's buffer is gone. Its open uses end now, as does that of its own stream, which
    /// needed no announcing.
    pub(crate) fn drop_buffer(&mut self, timeline: &Timeline, block: BlockId, home: Option<Stamp>) {
        let record = self.record(block);
        record.dropped = true;
        for used in record.uses.iter_mut().filter(|used| used.is_open_ended()) {
            (used.touched, used.open, used.until_drop) =
                (timeline.now(used.stream).epoch, None, false);
        }
        home.into_iter().for_each(|now| _ = record.note(now, AccessKind::Read));
    }

    /// Blanks a record for the id's next block, and returns the last collective that used this one.
    pub(crate) fn forget(&mut self, block: BlockId) -> Option<CollectiveId> {
        let record = self.record(block);
        record.uses.clear();
        record.producers.clear();
        (record.from_host, record.dropped) = (false, false);
        record.collective.take()
    }

    /// Gives a block's record to the id that takes its place.
    pub(crate) fn rename(&mut self, block: BlockId, successor: BlockId) {
        self.start(block.max(successor), []);
        self.records.swap(block.0 as usize, successor.0 as usize);
    }

    fn get(&self, block: BlockId) -> Option<&Record> {
        self.records.get(block.0 as usize)
    }

    fn uses(&self, block: BlockId) -> &[Use] {
        self.get(block).map_or(&[], |record| &record.uses)
    }

    fn record(&mut self, block: BlockId) -> &mut Record {
        &mut self.records[block.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::AccessKind::{Read, Write};
    use super::*;
    use crate::timeline::tests::{wait_for, with_streams};

    const BLOCK: BlockId = BlockId(3);

    fn written_on(timeline: &Timeline, stream: StreamId) -> Tracker {
        let mut tracker = Tracker::default();
        tracker.start(BLOCK, [timeline.now(stream)]);
        tracker
    }

    #[test]
    fn reads_overlap_and_a_write_follows_them_all() {
        let (mut timeline, [a, b, c]) = with_streams();
        let mut tracker = written_on(&timeline, a);
        assert_eq!(tracker.conflict(&timeline, BLOCK, b, Read), Some(timeline.now(a)));
        wait_for(&mut timeline, b, a);
        wait_for(&mut timeline, c, a);
        let read = timeline.now(b);
        tracker.begin_access(BLOCK, read, Read);
        tracker.end_access(BLOCK, read, Read, Span::Queued);
        assert_eq!(tracker.conflict(&timeline, BLOCK, c, Read), None);
        assert_eq!(tracker.conflict(&timeline, BLOCK, c, Write), Some(read));
    }

    #[test]
    fn a_forgotten_guard_covers_what_its_stream_was_given_after_a_fence() {
        let (mut timeline, [a, b]) = with_streams();
        let mut tracker = written_on(&timeline, a);
        tracker.begin_access(BLOCK, timeline.now(a), Write);
        wait_for(&mut timeline, b, a);
        assert!(tracker.last_uses(&timeline, BLOCK).eq([timeline.now(a)]));
        assert_eq!(tracker.conflict(&timeline, BLOCK, b, Read), Some(timeline.now(a)));
        wait_for(&mut timeline, b, a);
        assert_eq!(tracker.conflict(&timeline, BLOCK, b, Read), None);
    }

    #[test]
    fn a_use_until_the_drop_outlives_a_write_but_not_its_stream() {
        let (mut timeline, [a, b]) = with_streams();
        let mut tracker = written_on(&timeline, a);
        tracker.keep_until_drop(BLOCK, b);
        tracker.begin_access(BLOCK, timeline.now(a), Write);
        wait_for(&mut timeline, a, b);
        let last = timeline.now(b);
        assert!(tracker.last_uses(&timeline, BLOCK).any(|work| work == last));
        tracker.close_uses_on(BLOCK, last);
        wait_for(&mut timeline, a, b);
        assert!(tracker.last_uses(&timeline, BLOCK).any(|work| work == last));
    }
}
