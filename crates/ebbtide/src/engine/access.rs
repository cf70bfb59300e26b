//! Beginning and ending the uses of a block, and ordering a stream after those that conflict.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_core::{AccessKind, BlockId, CollectiveId, Contents, Slice, Span, Stamp, StreamId};

use super::capture::Capture;
use super::session::captured_elsewhere;
use super::{Engine, State, StateGuard, Storage, StreamState};
use crate::{Error, Result};

/// How long a launch and another thread's access to the same buffer wait for each other.
const CONTENTION_TIMEOUT: Duration = Duration::from_secs(1);

/// What a piece of work does with some of a block.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub slice: Slice,
    pub kind: AccessKind,
    /// The work needs what was there before.
    pub reads: bool,
    /// It writes all of the slice, with no regard to what was there.
    pub replaces: bool,
}

impl Operand {
    /// Work that reads the slice, or replaces it.
    pub fn new(slice: Slice, kind: AccessKind) -> Self {
        Self { slice, kind, reads: kind == AccessKind::Read, replaces: kind == AccessKind::Write }
    }

    /// Work that may leave any part of the slice as it was, and that a failed result does not stop.
    pub(super) fn touching(slice: Slice) -> Self {
        Self { slice, kind: AccessKind::Write, reads: false, replaces: false }
    }
}

/// What is known of an access's work when it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queued {
    /// It may have been refused.
    Perhaps,
    /// The application says so, though it never took the address from its guard.
    Unlikely,
    FromDevice,
    FromHost,
}

impl State {
    /// Forgets where the contents came from, if queued work has replaced them.
    fn note_overwrite(&mut self, Operand { slice, replaces, .. }: Operand, queued: Queued) {
        let counts = match queued {
            Queued::Perhaps => false,
            // A guard over good and bad bytes alike was not taken to mend the bad ones.
            Queued::Unlikely => !self.failures.spoil_only_part(&self.tracker, slice),
            Queued::FromDevice | Queued::FromHost => true,
        };
        if replaces && counts {
            self.tracker.overwrite(slice, queued == Queued::FromHost);
        }
    }

    /// Marks what `calls` write as their result. Only work that is surely `queued` replaces what
    /// was there.
    pub(super) fn note_calls(
        &mut self,
        operand: Operand,
        calls: impl Iterator<Item = CollectiveId>,
        queued: bool,
    ) {
        self.note_overwrite(operand, if queued { Queued::FromDevice } else { Queued::Perhaps });
        for call in calls {
            self.tracker.note_collective(operand.slice.block, call);
            if operand.kind == AccessKind::Write {
                self.failures.note_result(&mut self.tracker, operand.slice, call);
            }
        }
    }

    pub(super) fn end_access(&mut self, operand: Operand, stream: StreamId, span: Span) {
        let Self { timeline, tracker, failures, .. } = self;
        *timeline.open_accesses(stream) -= 1;
        tracker.end_access(operand.slice, timeline.now(stream), operand.kind, span);
        let is_over = |work| timeline.seen(work) && !failures.reach(work);
        tracker.tidy(operand.slice, is_over, |call| !failures.has_failed(call));
    }
}

/// Accesses that have begun, and where they must end.
pub(crate) enum Begun {
    Running,
    /// Each launch is tracked instead.
    Captured(Arc<Capture>),
}

impl StreamState {
    pub fn begin_access(&self, operands: &[Operand]) -> Result<Begun> {
        match self.current_capture()? {
            Some(capture) => {
                capture.begin_accesses(self, operands).map(|()| Begun::Captured(capture))
            }
            None => self.begin_accesses(operands).map(|_| Begun::Running),
        }
    }

    pub fn end_access(&self, begun: &Begun, operands: &[Operand], span: Span, queued: Queued) {
        if let Begun::Captured(capture) = begun {
            return capture.end_accesses(self, operands, span);
        }
        let mut state = self.engine.state();
        for &operand in operands {
            state.note_overwrite(operand, queued);
            state.end_access(operand, self.id, span);
        }
    }

    /// Orders this stream after the blocks' conflicting uses, and begins all the accesses or none.
    pub(super) fn begin_accesses(&self, operands: &[Operand]) -> Result<StateGuard<'_, State>> {
        let (stream, mut contended_since) = (self.id, None);
        let mut state = self.engine.state();
        loop {
            let State { heap, timeline, tracker, failures, .. } = &mut *state;
            if timeline.is_capturing(stream) {
                return Err(captured_elsewhere());
            }
            let mut conflict: Option<Stamp> = None;
            for &Operand { slice, kind, .. } in operands {
                let found = heap.conflict(timeline, tracker, slice, (stream, kind));
                let found = found.map_err(|refusal| failures.explain(refusal))?;
                conflict = conflict.into_iter().chain(found).reduce(Stamp::or_later);
            }
            if let Some(stamp) = conflict {
                let ordered;
                (state, ordered) = self.try_order_after(state, stamp)?;
                ordered?;
            } else if operands.iter().any(|o| tracker.is_contended(o.slice, o.kind)) {
                drop(state);
                if contended_since.get_or_insert_with(Instant::now).elapsed() > CONTENTION_TIMEOUT {
                    let message = "a graph's launch and another access want one buffer at once";
                    return Err(Error::Unavailable(message.into()));
                }
                std::thread::sleep(Duration::from_micros(20));
                state = self.engine.state();
            } else {
                failures.check_accesses(heap, timeline, tracker, operands, stream)?;
                operands
                    .iter()
                    .for_each(|o| tracker.begin_access(o.slice, timeline.now(stream), o.kind));
                *timeline.open_accesses(stream) += operands.len();
                return Ok(state);
            }
        }
    }
}

impl Storage {
    pub fn keep_until_drop(&self, slice: Slice, user: &Arc<StreamState>) -> Result<()> {
        // An application that announces its captures keeps their memory itself.
        let capture = if user.engine.pauses.any() { None } else { user.current_capture()? };
        match capture {
            Some(capture) => capture.keep_until_drop(user, slice),
            // The buffer's own stream counts as using it anyway, under either identity.
            None if user.raw == self.stream().raw && self.stream().is_for_untracked_use() => Ok(()),
            None => {
                self.keep_alive(user);
                let State { heap, tracker, .. } = &mut *user.engine.state();
                heap.track(tracker, self.block)?;
                tracker.keep_until_drop(slice, user.id);
                Ok(())
            }
        }
    }
}

impl Engine {
    /// Fails if the contents may be the result of a collective that did not succeed.
    pub fn check_contents(&self, slice: Slice) -> Result<()> {
        self.communicators.heed_peers();
        if !self.has_failures() {
            return Ok(());
        }
        let State { heap, tracker, failures, .. } = &mut *self.state();
        failures.check_contents(heap, tracker, slice)?;
        heap.check_usable(slice.block).map_err(|refusal| failures.explain(refusal))
    }

    /// Each copy's target now holds the results of the calls that its source does, and no others.
    pub fn note_copies(&self, copies: &[(Slice, Slice)]) {
        let State { tracker, failures, .. } = &mut *self.state();
        for &(from, to) in copies {
            tracker.overwrite(to, false);
            let has_results = |(_, contents): &(_, &Contents)| !contents.producers.is_empty();
            let results = tracker.contents(from).filter(has_results);
            let results: Vec<_> =
                results.map(|(at, contents)| (at, contents.producers.clone())).collect();
            for (at, calls) in results {
                let [start, end] =
                    [at.start, at.end].map(|address| address - from.start + to.start);
                let to = Slice::new(to.block, start..end);
                calls.into_iter().for_each(|call| failures.note_result(tracker, to, call));
            }
        }
    }

    /// The first address of the allocation that a block is.
    pub fn base_address(&self, block: BlockId) -> u64 {
        self.state().heap.address(block)
    }

    pub fn set_label(&self, block: BlockId, label: String) {
        self.state().heap.set_label(block, label);
    }
}
