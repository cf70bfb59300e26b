//! Completion is not success: which results a failed communicator has spoilt.
//!
//! After an abort the streams drain and their events fire, over garbage. So the host may read
//! neither a buffer that a failed collective wrote, nor anything on a stream that followed one.

use ebbtide_core::{CollectiveId, Stamp, StreamId, Timeline};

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

    pub fn check_stream(&mut self, timeline: &Timeline, stream: StreamId) -> Result<()> {
        let follows = |&(work, serial): &(Stamp, u64)| {
            timeline.serial(work.stream) == serial && timeline.follows(stream, work)
        };
        let Some(failure) = self.list.iter_mut().find(|failure| failure.spoilt.iter().any(follows))
        else {
            return Ok(());
        };
        if failure.orphaned {
            failure.spoilt.clear();
        }
        Err(failure.error.clone())
    }

    pub fn check_result(&self, of: CollectiveId) -> Result<()> {
        let failure = self.list.iter().find(|failure| {
            failure.communicator == of.communicator && failure.first_sequence <= of.sequence
        });
        failure.map_or(Ok(()), |failure| Err(failure.error.clone()))
    }
}
