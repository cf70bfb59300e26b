//! The last uses of each live block's bytes, and so what a new access must wait for.
//!
//! It knows nothing of pages or pools, so the same rules serve any kind of memory. A block has a
//! record only from its first announced use, which keeps the tracker off the path of an allocation.
//! That record is one stretch until a part of the block is used, and stretches join again once the
//! host has seen their uses finish.

use std::ops::Range;

use crate::clock::{Stamp, StreamId};
use crate::report::CollectiveId;
use crate::stretches::Stretches;
use crate::timeline::Timeline;

const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Cuts that a record may gain, beyond twice those that it needed, before all of it is tidied.
const SPARE_CUTS: usize = 16;

/// A block that has been handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(pub(crate) u32);

/// Some of a block's addresses.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    /// The block.
    pub block: BlockId,
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
}

impl Slice {
    /// The part of the block that lies at these addresses.
    pub fn new(block: BlockId, Range { start, end }: Range<u64>) -> Self {
        Self { block, start, end }
    }

    /// All of a block.
    pub fn whole(block: BlockId) -> Self {
        Self::new(block, EVERYTHING)
    }

    /// Its addresses.
    pub fn range(self) -> Range<u64> {
        self.start..self.end
    }
}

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
#[derive(Clone, Copy, Debug, PartialEq)]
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

    fn last(&self, timeline: &Timeline) -> Stamp {
        match self.is_open_ended() {
            true => timeline.now(self.stream),
            false => Stamp { stream: self.stream, epoch: self.touched },
        }
    }

    /// Whatever was open-ended has been queued by `epoch`.
    fn close(&mut self, epoch: u64) {
        if self.open == Some(AccessKind::Write) {
            self.wrote = epoch;
        }
        if self.is_open_ended() {
            (self.touched, self.open, self.until_drop) = (epoch, None, false);
        }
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

/// What is known of some adjacent bytes of a block.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    uses: Vec<Use>,
    /// The last write gave them bytes from the host, so they owe nothing to work on the device.
    pub from_host: bool,
    /// For each communicator, its last call whose result is here.
    pub producers: Vec<CollectiveId>,
}

impl Contents {
    /// The last write on each stream.
    pub fn writes(&self) -> impl Iterator<Item = Stamp> + '_ {
        let writers = self.uses.iter().filter(|used| used.wrote > 0);
        writers.map(|used| Stamp { stream: used.stream, epoch: used.wrote })
    }

    #[inline]
    fn use_on(&mut self, stream: StreamId) -> &mut Use {
        let place = self.uses.iter().position(|used| used.stream == stream).unwrap_or_else(|| {
            let (open, until_drop, in_progress) = (None, false, [0; 2]);
            self.uses.push(Use { stream, wrote: 0, touched: 0, open, until_drop, in_progress });
            self.uses.len() - 1
        });
        &mut self.uses[place]
    }

    #[inline]
    fn note(&mut self, work: Stamp, kind: AccessKind) -> &mut Use {
        let used = self.use_on(work.stream);
        used.touched = used.touched.max(work.epoch);
        if kind == AccessKind::Write {
            used.wrote = used.wrote.max(work.epoch);
        }
        used
    }
}

#[derive(Clone, Debug, Default)]
struct Record {
    is_tracked: bool,
    addresses: Range<u64>,
    contents: Stretches<Contents>,
    /// The cuts that were left when all of it was last tidied.
    cuts_needed: usize,
    collective: Option<CollectiveId>,
    /// The graphs that refer to the block, and those of them whose launches nobody announces.
    graphs: u32,
    foreign_graphs: u32,
    dropped: bool,
}

impl Record {
    /// The block's ends reach to the ends of all addresses, so that using all of it cuts nothing.
    #[inline]
    fn stretch(&self, Slice { start, end, .. }: Slice) -> Range<u64> {
        let (from_first, to_last) = (start <= self.addresses.start, end >= self.addresses.end);
        match start.max(self.addresses.start) < end.min(self.addresses.end) || from_first && to_last
        {
            true => start * u64::from(!from_first)..if to_last { u64::MAX } else { end },
            false => 0..0,
        }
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
    /// An earlier use that `stream` must be ordered after before this access, if any is left. It is
    /// the last such use on its stream.
    #[inline]
    pub(crate) fn conflict(
        &mut self,
        timeline: &Timeline,
        slice: Slice,
        stream: StreamId,
        kind: AccessKind,
    ) -> Option<Stamp> {
        let (has_graphs, mut conflict) = (self.is_retained(slice.block), None::<Stamp>);
        self.update_uses(slice, |used| {
            if used.stream == stream {
                return;
            }
            let now = timeline.now(used.stream).epoch;
            if !has_graphs {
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
            if !timeline.ordered(Some(stream), stamp) {
                conflict = Some(conflict.map_or(stamp, |known| known.or_later(stamp)));
            }
        });
        conflict
    }

    /// Whether an access in progress excludes this one. Borrows rule that out, except that a
    /// launch takes none on its graph's blocks.
    #[inline]
    pub fn is_contended(&self, slice: Slice, kind: AccessKind) -> bool {
        let clashes = |&Use { in_progress: [reads, writes], .. }: &Use| {
            writes > 0 || (kind == AccessKind::Write && reads > 0)
        };
        self.is_retained(slice.block) && self.uses(slice).any(clashes)
    }

    /// Starts an access that has no conflict left, at the present of its stream.
    #[inline]
    pub fn begin_access(&mut self, slice: Slice, now: Stamp, kind: AccessKind) {
        self.update(slice, |contents| {
            if kind == AccessKind::Write {
                // It follows all earlier uses, so from now on it stands for them.
                contents.uses.retain(|used| used.stream == now.stream || used.until_drop);
                contents.uses.iter_mut().for_each(|used| used.wrote = 0);
                contents.from_host = false;
            }
            contents.note(now, kind).in_progress[kind as usize] += 1;
        });
    }

    /// Ends an access. It is stamped again, since another thread may have put a fence on the
    /// stream between its start and its work.
    #[inline]
    pub fn end_access(&mut self, slice: Slice, now: Stamp, kind: AccessKind, span: Span) {
        self.update(slice, |contents| {
            let used = contents.note(now, kind);
            used.in_progress[kind as usize] = used.in_progress[kind as usize].saturating_sub(1);
            used.open = used.open.max((span == Span::Open).then_some(kind));
        });
    }

    /// Joins the slice's stretches where they no longer differ, and now and then all the block's.
    /// It forgets the work that `is_over`, and once no write is left, the calls that `succeeded`.
    #[inline]
    pub fn tidy(
        &mut self,
        slice: Slice,
        is_over: impl Fn(Stamp) -> bool,
        succeeded: impl Fn(CollectiveId) -> bool,
    ) {
        let record = self.record(slice.block);
        if record.contents.cuts() == 0 {
            return;
        }
        let is_due = record.contents.cuts() > 2 * record.cuts_needed + SPARE_CUTS;
        let range = if is_due { EVERYTHING } else { record.stretch(slice) };
        record.contents.update(range.clone(), |contents| {
            contents.uses.retain_mut(|used| {
                let is_over = |epoch| is_over(Stamp { stream: used.stream, epoch });
                used.wrote *= u64::from(!is_over(used.wrote));
                used.is_open_ended() || !is_over(used.touched)
            });
            let may_write = |used: &Use| used.wrote > 0 || used.is_open_ended();
            if !contents.uses.iter().any(may_write) {
                contents.from_host = false;
                contents.producers.retain(|&call| !succeeded(call));
            }
        });
        record.contents.join(range);
        let cuts = record.contents.cuts();
        record.cuts_needed = if is_due { cuts } else { cuts.min(record.cuts_needed) };
    }

    /// Counts the slice as in use on `stream` until its block is dropped, and orders nothing.
    pub fn keep_until_drop(&mut self, slice: Slice, stream: StreamId) {
        self.update(slice, |contents| contents.use_on(stream).until_drop = true);
    }

    /// Ends the block's open uses on a stream that gets no more work after `last`.
    pub fn close_uses_on(&mut self, block: BlockId, last: Stamp) {
        if self.get(block).is_none() {
            return;
        }
        self.update_uses(Slice::whole(block), |used| {
            if used.stream == last.stream {
                used.close(last.epoch);
            }
        });
    }

    /// What is known of each stretch of the slice, with its addresses.
    pub fn contents(&self, slice: Slice) -> impl Iterator<Item = (Range<u64>, &Contents)> {
        self.get(slice.block).into_iter().flat_map(move |record| {
            let Range { start, end } = record.addresses;
            let stretches = record.contents.over(record.stretch(slice));
            stretches.map(move |(at, contents)| (at.start.max(start)..at.end.min(end), contents))
        })
    }

    /// Changes what is known of each stretch of the slice.
    #[inline]
    pub fn update(&mut self, slice: Slice, change: impl FnMut(&mut Contents)) {
        let record = self.record(slice.block);
        record.contents.update(record.stretch(slice), change);
    }

    /// The last writes to the slice.
    pub fn writes(&self, slice: Slice) -> impl Iterator<Item = Stamp> + '_ {
        self.contents(slice).flat_map(|(_, contents)| contents.writes())
    }

    /// Names the collective that an access in progress is for.
    pub fn note_collective(&mut self, block: BlockId, collective: CollectiveId) {
        self.record(block).collective = Some(collective);
    }

    /// Forgets where the contents came from, since a write has replaced them.
    #[inline]
    pub fn overwrite(&mut self, slice: Slice, from_host: bool) {
        self.update(slice, |contents| {
            contents.producers.clear();
            contents.from_host = from_host;
        });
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

    #[inline]
    pub(crate) fn is_retained(&self, block: BlockId) -> bool {
        self.get(block).is_some_and(|record| record.graphs > 0)
    }

    pub(crate) fn is_in_foreign_graph(&self, block: BlockId) -> bool {
        self.get(block).is_some_and(|record| record.foreign_graphs > 0)
    }

    pub(crate) fn is_being_accessed(&self, block: BlockId) -> bool {
        self.uses(Slice::whole(block)).any(|used| used.in_progress != [0; 2])
    }

    #[inline]
    pub(crate) fn is_tracked(&self, block: BlockId) -> bool {
        self.get(block).is_some_and(|record| record.is_tracked)
    }

    /// Gives the block that is all of `slice` a record, in which this work has written it.
    #[inline]
    pub(crate) fn start(&mut self, slice: Slice, earlier: impl IntoIterator<Item = Stamp>) {
        self.make_room(slice.block);
        let record = self.record(slice.block);
        (record.is_tracked, record.addresses) = (true, slice.range());
        let contents = record.contents.collapse();
        earlier.into_iter().for_each(|work| _ = contents.note(work, AccessKind::Write));
    }

    /// The last uses of the slice, if its buffer were dropped now. A stream may have several.
    pub fn last_uses<'a>(
        &'a self,
        timeline: &'a Timeline,
        slice: Slice,
    ) -> impl Iterator<Item = Stamp> + 'a {
        self.uses(slice).map(|used| used.last(timeline))
    }

    /// The same for a whole block, with no search.
    pub(crate) fn all_last_uses<'a>(
        &'a self,
        timeline: &'a Timeline,
        block: BlockId,
    ) -> impl Iterator<Item = Stamp> + 'a {
        let stretches = self.records[block.0 as usize].contents.values();
        stretches.flat_map(|contents| &contents.uses).map(|used| used.last(timeline))
    }

    /// The slice's buffer is gone. Its open uses end now, as does that of its own stream, which
    /// needed no announcing.
    pub(crate) fn end_uses(&mut self, timeline: &Timeline, slice: Slice, home: Option<Stamp>) {
        self.update(slice, |contents| {
            contents.uses.iter_mut().for_each(|used| used.close(timeline.now(used.stream).epoch));
            home.into_iter().for_each(|now| _ = contents.note(now, AccessKind::Read));
        });
    }

    /// No buffer owns any of the block, so it ends with its last graph.
    pub(crate) fn note_dropped(&mut self, block: BlockId) {
        self.record(block).dropped = true;
    }

    /// Blanks a record for the id's next block, and returns the last collective that used this one.
    #[inline]
    pub(crate) fn forget(&mut self, block: BlockId) -> Option<CollectiveId> {
        let record = self.record(block);
        let contents = record.contents.collapse();
        contents.uses.clear();
        contents.producers.clear();
        (contents.from_host, record.dropped, record.is_tracked) = (false, false, false);
        record.cuts_needed = 0;
        record.collective.take()
    }

    /// Gives a block's record to the id that takes its place.
    pub(crate) fn rename(&mut self, block: BlockId, successor: BlockId) {
        self.make_room(block.max(successor));
        self.records.swap(block.0 as usize, successor.0 as usize);
    }

    fn make_room(&mut self, block: BlockId) {
        if self.records.len() <= block.0 as usize {
            self.records.resize_with(block.0 as usize + 1, Record::default);
        }
    }

    #[inline]
    fn get(&self, block: BlockId) -> Option<&Record> {
        self.records.get(block.0 as usize)
    }

    fn uses(&self, slice: Slice) -> impl Iterator<Item = &Use> {
        self.contents(slice).flat_map(|(_, contents)| &contents.uses)
    }

    #[inline]
    fn update_uses(&mut self, slice: Slice, mut change: impl FnMut(&mut Use)) {
        self.update(slice, |contents| contents.uses.iter_mut().for_each(&mut change));
    }

    #[inline]
    fn record(&mut self, block: BlockId) -> &mut Record {
        &mut self.records[block.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::AccessKind::{Read, Write};
    use super::*;
    use crate::timeline::tests::{wait_for, with_streams};

    const BLOCK: Slice = Slice { block: BlockId(3), start: 1000, end: 2000 };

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
    fn parts_conflict_only_where_they_overlap_and_join_once_they_have_finished() {
        let (mut timeline, [a, b]) = with_streams();
        let mut tracker = Tracker::default();
        tracker.start(BLOCK, []);
        let part = |range| Slice::new(BLOCK.block, range);
        for start in (1000..1500).step_by(5) {
            let now = timeline.start_epoch(a);
            tracker.begin_access(part(start..start + 5), now, Write);
            tracker.end_access(part(start..start + 5), now, Write, Span::Queued);
        }
        assert_eq!(tracker.conflict(&timeline, part(1500..2000), b, Write), None);
        assert_eq!(tracker.conflict(&timeline, part(1200..1200), b, Write), None);
        assert_eq!(tracker.conflict(&timeline, part(900..1501), b, Read), Some(timeline.now(a)));
        assert!(tracker.contents(BLOCK).count() > 100);
        tracker.tidy(part(1000..1001), |_| true, |_| true);
        assert!(tracker.contents(BLOCK).map(|(addresses, _)| addresses).eq([BLOCK.range()]));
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
        tracker.close_uses_on(BLOCK.block, last);
        wait_for(&mut timeline, a, b);
        assert!(tracker.last_uses(&timeline, BLOCK).any(|work| work == last));
    }
}
