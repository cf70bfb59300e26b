//! Completion is not success: which results come from a communicator's failed work.
//!
//! After an abort the streams drain and their events fire, over garbage. So a failure is kept in
//! two places:
//!
//! - On the bytes that a failed call wrote, until they are written again.
//! - On the streams that followed such a call, and on those that use their results. They can be
//!   neither awaited nor used for collectives until the application has *moved on*.
//!
//! Dropping the communicator moves on, and so does joining another. But that join may be some other
//! part of the program's. So what those streams wrote meanwhile stays unreadable, and unless the
//! newcomer looks like a replacement, the next wait for one of them still reports the failure.

use std::collections::HashMap;
use std::ops::Range;

use ebbtide_core::{
    CollectiveId, Contents, Heap, Refusal, Slice, Stamp, StreamId, Timeline, Tracker,
};

use super::Operand;
use crate::{Error, Result};

/// In a block's producers: not a call's result, but written by work that followed a failed one.
const FOLLOWER: u64 = 0;

/// The work that follows a failure: runs of epochs, by stream index. Epochs keep counting when an
/// index is reused, so a stamp outlives its stream here too.
#[derive(Clone, Default)]
pub(super) struct Reach(HashMap<StreamId, Vec<Range<u64>>>);

impl Reach {
    /// The host must not have seen any of `failed` finish.
    pub fn of(timeline: &Timeline, failed: &[Stamp]) -> Self {
        // What follows a stream's later work follows its first too.
        let (mut reach, mut failed) = (Self::default(), failed.to_vec());
        failed.sort_unstable_by_key(|work| (work.stream, work.epoch));
        failed.dedup_by_key(|work| work.stream);
        for stream in timeline.streams() {
            let followers = failed.iter().filter_map(|&work| timeline.first_after(stream, work));
            followers.min_by_key(|work| work.epoch).into_iter().for_each(|work| reach.begin(work));
        }
        reach
    }

    pub fn covers(&self, work: Stamp) -> bool {
        self.0.get(&work.stream).is_some_and(|runs| {
            let run = runs.get(runs.partition_point(|run| run.end <= work.epoch));
            run.is_some_and(|run| run.start <= work.epoch)
        })
    }

    fn begin(&mut self, first: Stamp) {
        self.0.entry(first.stream).or_default().push(first.epoch..u64::MAX);
    }

    fn end_before(&mut self, work: Stamp) {
        if let Some(run) = self.0.get_mut(&work.stream).and_then(|runs| runs.last_mut()) {
            run.end = run.end.min(work.epoch);
        }
    }
}

/// A failure as the streams carry it, for as long as its communicator is held.
pub(super) struct Spread {
    pub communicator: u64,
    /// Its rank and world, which a replacement usually shares.
    pub place: (usize, usize),
    /// Communicators with a greater number were joined after the failure.
    pub newest_communicator: u64,
    pub reach: Reach,
    pub standing: Standing,
    /// The application has moved on without hearing of it from a stream.
    pub owed: bool,
}

/// How much the application knows of a failure.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// Nothing, and it has dropped the communicator, so the first report is the last.
    Orphaned,
    Unknown,
    /// Some call has returned the error.
    Known,
    /// A call on a stream that it reaches has returned the error.
    Reported,
    MovedOn,
}

impl Spread {
    fn stops(&self, work: Stamp) -> bool {
        self.standing != Standing::MovedOn && self.reach.covers(work)
    }

    fn owes(&self, stream: StreamId) -> bool {
        self.owed && self.reach.0.contains_key(&stream)
    }

    fn move_on(&mut self, timeline: &mut Timeline, is_replaced: bool) {
        self.owed = !is_replaced && self.standing != Standing::Reported;
        for stream in timeline.streams().collect::<Vec<_>>() {
            let last = timeline.now(stream);
            if self.reach.covers(last) && timeline.start_epoch(stream) != last {
                self.reach.end_before(timeline.now(stream));
            }
        }
        self.standing = Standing::MovedOn;
    }
}

#[derive(Default)]
pub(super) struct Failures {
    /// By communicator: the first call that did not succeed, and why.
    first: HashMap<u64, (u64, Error)>,
    /// Oldest first.
    spreads: Vec<Spread>,
    /// The communicators whose calls may yet fail.
    pub at_risk: Vec<u64>,
}

impl Failures {
    pub fn add(&mut self, first_sequence: u64, error: Error, spread: Spread) {
        self.first.insert(spread.communicator, (first_sequence, error));
        self.spreads.push(spread);
    }

    /// The application is being given a failure's error. One is enough to know of them all.
    pub fn note_known(&mut self) {
        let unknown = self.spreads.iter_mut().filter(|spread| spread.standing == Standing::Unknown);
        unknown.for_each(|spread| spread.standing = Standing::Known);
    }

    /// The application has aborted this communicator, so it knows of that failure and no other.
    pub fn note_aborted(&mut self, communicator: u64) {
        for spread in self.spreads.iter_mut().filter(|spread| spread.communicator == communicator) {
            spread.standing = spread.standing.max(Standing::Known);
        }
    }

    pub fn note_dropped(&mut self, communicator: u64) {
        self.spreads.retain_mut(|spread| {
            if spread.communicator == communicator && spread.standing == Standing::Unknown {
                spread.standing = Standing::Orphaned;
            }
            spread.communicator != communicator || spread.standing == Standing::Orphaned
        });
    }

    /// A communicator has been joined at this rank and world.
    pub fn note_joined(&mut self, timeline: &mut Timeline, place: (usize, usize)) {
        for spread in &mut self.spreads {
            match spread.standing {
                Standing::Orphaned => {}
                Standing::MovedOn => spread.owed &= spread.place != place,
                _ => spread.move_on(timeline, spread.place == place),
            }
        }
    }

    /// `first` is the first work of a stream that may have an old one's index.
    pub fn spare_new_stream(&mut self, first: Stamp) {
        self.spreads.iter_mut().for_each(|spread| spread.reach.end_before(first));
    }

    /// `stream` is about to use what `work` leaves.
    pub fn pass_on(&mut self, timeline: &mut Timeline, work: Stamp, stream: StreamId) {
        for spread in &mut self.spreads {
            if spread.stops(work) && !spread.reach.covers(timeline.now(stream)) {
                spread.reach.begin(timeline.start_epoch(stream));
            }
        }
    }

    /// As [`Failures::check_work`], for a wait that has no buffer to go by.
    pub fn check_wait(&mut self, work: Stamp) -> Result<()> {
        self.check_work(work)?;
        let Some(spread) = self.spreads.iter_mut().find(|spread| spread.owes(work.stream)) else {
            return Ok(());
        };
        spread.owed = false;
        let communicator = spread.communicator;
        Err(self.report(communicator))
    }

    /// Fails if the work follows a failure that the application has not moved on from.
    pub fn check_work(&mut self, work: Stamp) -> Result<()> {
        let Some(spread) = self.spreads.iter().find(|spread| spread.stops(work)) else {
            return Ok(());
        };
        let error = self.report(spread.communicator);
        self.spreads.retain(|spread| !spread.stops(work) || spread.standing != Standing::Orphaned);
        let stopping = self.spreads.iter_mut().filter(|spread| spread.stops(work));
        stopping.for_each(|spread| spread.standing = Standing::Reported);
        Err(error)
    }

    /// Fails if a call on `communicator` could send on the result of failed work. Calling one that
    /// was joined after the failure shows that it is the replacement.
    pub fn check_call(
        &mut self,
        tracker: &Tracker,
        communicator: u64,
        now: Stamp,
        operands: &[Operand],
    ) -> Result<()> {
        if self.spreads.is_empty() {
            return Ok(());
        }
        for spread in self.spreads.iter_mut().filter(|spread| spread.owes(now.stream)) {
            spread.owed = communicator <= spread.newest_communicator;
        }
        let writes = operands.iter().flat_map(|operand| tracker.writes(operand.slice));
        writes.chain([now]).try_for_each(|work| self.check_work(work))
    }

    /// Fails a read of what failed work wrote, and passes failures on to the stream.
    pub fn check_accesses(
        &mut self,
        heap: &Heap,
        timeline: &mut Timeline,
        tracker: &mut Tracker,
        operands: &[Operand],
        stream: StreamId,
    ) -> Result<()> {
        if self.first.is_empty() {
            return Ok(());
        }
        for operand in operands {
            // Now, since a write would hide the stamps that show it.
            self.mark_followers(tracker, operand.slice);
            if operand.reads {
                self.check_contents(heap, tracker, operand.slice)?;
            }
        }
        if !self.spreads.is_empty() {
            let writes = operands.iter().flat_map(|operand| tracker.writes(operand.slice));
            writes.for_each(|work| self.pass_on(timeline, work, stream));
        }
        Ok(())
    }

    pub fn mark_followers(&self, tracker: &mut Tracker, slice: Slice) {
        for spread in self.spreads.iter().filter(|spread| spread.standing == Standing::MovedOn) {
            let mark = CollectiveId::new(spread.communicator, "", FOLLOWER);
            tracker.update(slice, |contents| {
                let follows = contents.writes().any(|work| spread.reach.covers(work));
                if follows && !contents.from_host && !contents.producers.contains(&mark) {
                    contents.producers.push(mark);
                }
            });
        }
    }

    /// Whether the work follows a failure whose communicator is still held.
    pub fn reach(&self, work: Stamp) -> bool {
        self.spreads.iter().any(|spread| spread.reach.covers(work))
    }

    /// Names a call that has written to a slice.
    pub fn note_result(&self, tracker: &mut Tracker, slice: Slice, of: CollectiveId) {
        tracker.update(slice, |Contents { producers, .. }| {
            // A later call stands for the earlier ones of its communicator: it fails if they do.
            producers.retain(|&known| {
                let at_risk = self.at_risk.contains(&known.communicator);
                known.communicator != of.communicator && (at_risk || self.has_failed(known))
            });
            producers.push(of);
        });
    }

    /// Fails if the slice holds the result of a collective that did not succeed.
    pub fn check_contents(&mut self, heap: &Heap, tracker: &Tracker, slice: Slice) -> Result<()> {
        let spoilt = |(addresses, contents)| Some((addresses, self.spoiler(contents)?));
        let Some((addresses, call)) = tracker.contents(slice).find_map(spoilt) else {
            return Ok(());
        };
        let mut error = self.report(call.communicator);
        if let Error::Collective(report) = &mut error {
            report.spoilt = Some(heap.describe(Slice::new(slice.block, addresses)));
        }
        Err(error)
    }

    pub fn spoil_only_part(&self, tracker: &Tracker, slice: Slice) -> bool {
        let has =
            |spoilt| tracker.contents(slice).any(|part| self.spoiler(part.1).is_some() == spoilt);
        !self.first.is_empty() && has(true) && has(false)
    }

    fn spoiler(&self, contents: &Contents) -> Option<CollectiveId> {
        contents.producers.iter().copied().find(|&call| self.has_failed(call))
    }

    /// Until the application has moved on, the failure says more than the pool that it retired.
    pub fn explain(&mut self, refusal: Refusal) -> Error {
        let current = self
            .spreads
            .iter()
            .find(|spread| !matches!(spread.standing, Standing::MovedOn | Standing::Orphaned));
        match (current, refusal) {
            (Some(spread), Refusal::Retired(_)) => self.report(spread.communicator),
            (_, refusal) => refusal.into(),
        }
    }

    pub fn has_failed(&self, call: CollectiveId) -> bool {
        match call.sequence {
            FOLLOWER => self.spreads.iter().any(|spread| spread.communicator == call.communicator),
            sequence => self.first.get(&call.communicator).is_some_and(|first| first.0 <= sequence),
        }
    }

    fn report(&mut self, communicator: u64) -> Error {
        self.note_known();
        self.first[&communicator].1.clone()
    }
}
