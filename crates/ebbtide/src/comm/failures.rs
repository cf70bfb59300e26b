//! Completion is not success: which results a failed communicator has spoilt.
//!
//! After an abort the streams drain and their events fire, over garbage. So the host may read
//! neither a buffer that a failed collective wrote, nor anything on a stream that followed one.

use ebbtide_core::{AccessKind, BlockId, CollectiveId, Heap, Stamp, StreamId, Timeline};

use crate::{Error, Result};

struct Failure {
    communicator: u64,
    first_sequence: u64,
    error: Error,
    /// The failed work, and the serial of its stream, until the application has moved on.
    spoilt: Vec<(Stamp, u64)>,
    /// Nobody holds the communicator, so the first report is the last.
    orphaned: bool,
}

impl Failure {
    fn reaches(&self, timeline: &Timeline, stream: StreamId) -> bool {
        self.spoilt.iter().any(|&(work, serial)| {
            timeline.serial(work.stream) == serial && timeline.follows(stream, work)
        })
    }
}

#[derive(Default)]
pub(crate) struct Failures {
    list: Vec<Failure>,
    pub(super) watchdogs: usize,
}

impl Failures {
    pub fn any_watched(&self) -> bool {
        self.watchdogs > 0
    }

    pub(super) fn add(&mut self, first: CollectiveId, error: Error, orphaned: bool) {
        let (communicator, first_sequence) = (first.communicator, first.sequence);
        self.list.push(Failure {
            communicator,
            first_sequence,
            error,
            spoilt: Vec::new(),
            orphaned,
        });
    }

    pub(super) fn spoil(&mut self, timeline: &Timeline, communicator: u64, work: Stamp) {
        for failure in self.list.iter_mut().filter(|failure| failure.communicator == communicator) {
            // Work comes oldest first, and the oldest on a stream stands for the rest.
            if failure.spoilt.iter().all(|(known, _)| known.stream != work.stream) {
                failure.spoilt.push((work, timeline.serial(work.stream)));
            }
        }
    }

    /// The application has dropped this failed communicator or, with `None`, joined a new one.
    pub(super) fn acknowledge(&mut self, communicator: Option<u64>) {
        for failure in &mut self.list {
            if communicator.is_none_or(|number| number == failure.communicator) {
                failure.spoilt.clear();
            }
        }
    }

    /// `stream` is about to depend on `work`. Clocks pass a failure on only through a wait, and
    /// there is none for work that the host has seen finish.
    pub fn pass_on(&mut self, timeline: &Timeline, work: Stamp, stream: StreamId) {
        for failure in &mut self.list {
            if failure.reaches(timeline, work.stream) && !failure.reaches(timeline, stream) {
                failure.spoilt.push((timeline.now(stream), timeline.serial(stream)));
            }
        }
    }

    /// Marks each stream that a failure has reached, before the index of the stream that failed
    /// goes to a new one.
    pub fn mark_followers(&mut self, timeline: &Timeline) {
        for failure in &mut self.list {
            for stream in timeline.streams() {
                let marked =
                    failure.spoilt.iter().any(|&(_, serial)| serial == timeline.serial(stream));
                if !marked && failure.reaches(timeline, stream) {
                    failure.spoilt.push((timeline.now(stream), timeline.serial(stream)));
                }
            }
        }
    }

    /// Fails a read of a failed collective's result, and passes failures on to the stream.
    pub fn check_access(
        &mut self,
        heap: &Heap,
        (block, kind): (BlockId, AccessKind),
        stream: StreamId,
    ) -> Result<()> {
        if self.list.is_empty() {
            return Ok(());
        }
        if kind == AccessKind::Read {
            self.check_contents(heap, block)?;
        }
        heap.writes(block).for_each(|work| self.pass_on(&heap.timeline, work, stream));
        Ok(())
    }

    /// Names the collective that writes a block, unless part of it still holds a failed one's result.
    pub fn note_result(&self, heap: &mut Heap, block: BlockId, of: CollectiveId) {
        if self.check_contents(heap, block).is_ok() {
            heap.set_producer(block, of);
        }
    }

    pub fn check_stream(&mut self, timeline: &Timeline, stream: StreamId) -> Result<()> {
        let Some(failure) = self.list.iter_mut().find(|failure| failure.reaches(timeline, stream))
        else {
            return Ok(());
        };
        if failure.orphaned {
            failure.spoilt.clear();
        }
        Err(failure.error.clone())
    }

    /// Fails if the block holds the result of a collective that did not succeed.
    pub fn check_contents(&self, heap: &Heap, block: BlockId) -> Result<()> {
        let Some(of) = heap.producer(block) else { return Ok(()) };
        let failure = self.list.iter().find(|failure| {
            failure.communicator == of.communicator && failure.first_sequence <= of.sequence
        });
        failure.map_or(Ok(()), |failure| Err(failure.error.clone()))
    }
}
