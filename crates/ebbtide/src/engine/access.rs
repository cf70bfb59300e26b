//! Beginning and ending the uses of a block, and ordering a stream after those that conflict.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_core::{AccessKind, BlockId, CollectiveId, Span, StreamId};

use super::capture::captured_elsewhere;
use super::{State, StateGuard, Storage, StreamState};
use crate::{Error, Result};

/// How long a launch and another thread's access to the same buffer wait for each other.
const CONTENTION_TIMEOUT: Duration = Duration::from_secs(1);

/// What a piece of work does with a block.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub block: BlockId,
    pub kind: AccessKind,
    /// The work needs what the block held before.
    pub reads: bool,
    /// The bytes that it writes with no regard to what they held.
    pub replaces: Option<u64>,
}

impl Operand {
    /// Work that may leave any part of the block as it was, and that a failed result does not stop.
    pub(super) fn touching(block: BlockId) -> Self {
        Self { block, kind: AccessKind::Write, reads: false, replaces: None }
    }
}

impl State {
    /// Forgets where a block's contents came from, if queued work has replaced them all.
    pub(super) fn note_overwrite(&mut self, operand: Operand, from_host: bool) {
        if operand.replaces == Some(self.heap.requested_bytes(operand.block)) {
            self.tracker.overwrite(operand.block, from_host);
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
        if queued {
            self.note_overwrite(operand, false);
        }
        for call in calls {
            self.tracker.note_collective(operand.block, call);
            if operand.kind == AccessKind::Write {
                self.failures.note_result(&mut self.tracker, operand.block, call);
            }
        }
    }

    pub(super) fn end_access(&mut self, operand: Operand, stream: StreamId, span: Span) {
        *self.timeline.open_accesses(stream) -= 1;
        self.tracker.end_access(operand.block, self.timeline.now(stream), operand.kind, span);
    }
}

impl StreamState {
    /// Returns `None` in a capture, where each launch is tracked instead and nothing is to end.
    pub fn begin_access(&self, operand: Operand) -> Result<Option<Span>> {
        match self.current_capture()? {
            Some(capture) => capture.note_use(operand).map(|()| None),
            None => self.begin_accesses(&[operand]).map(|_| Some(Span::Queued)),
        }
    }

    /// `queued_from_host` is `None` unless the work is surely queued.
    pub fn end_access(&self, operand: Operand, span: Span, queued_from_host: Option<bool>) {
        let mut state = self.engine.state();
        if let Some(from_host) = queued_from_host {
            state.note_overwrite(operand, from_host);
        }
        state.end_access(operand, self.id, span);
    }

    /// Orders this stream after the blocks' conflicting uses, and begins all the accesses or none.
    pub(super) fn begin_accesses(&self, operands: &[Operand]) -> Result<StateGuard<'_, State>> {
        let (stream, mut contended_since) = (self.id, None);
        loop {
            let mut state = self.engine.state();
            let State { heap, timeline, tracker, failures, .. } = &mut *state;
            if timeline.is_capturing(stream) {
                return Err(captured_elsewhere());
            }
            let mut conflicts = operands
                .iter()
                .map(|o| heap.conflict(timeline, tracker, o.block, (stream, o.kind)));
            let conflict = conflicts.find_map(Result::transpose).transpose();
            if let Some(stamp) = conflict.map_err(|refusal| failures.explain(refusal))? {
                drop(state);
                self.order_after(stamp)?;
            } else if operands.iter().any(|o| tracker.is_contended(o.block, o.kind)) {
                drop(state);
                if contended_since.get_or_insert_with(Instant::now).elapsed() > CONTENTION_TIMEOUT {
                    let message = "a graph's launch and another access want one buffer at once";
                    return Err(Error::Unavailable(message.into()));
                }
                std::thread::sleep(Duration::from_micros(20));
            } else {
                failures.check_accesses(timeline, tracker, operands, stream)?;
                operands
                    .iter()
                    .for_each(|o| tracker.begin_access(o.block, timeline.now(stream), o.kind));
                *timeline.open_accesses(stream) += operands.len();
                return Ok(state);
            }
        }
    }
}

impl Storage {
    pub fn keep_until_drop(&self, user: &Arc<StreamState>) -> Result<()> {
        match user.current_capture()? {
            Some(capture) => capture.note_use(Operand::touching(self.block)),
            // The buffer's own stream counts as using it anyway, under either identity.
            None if user.raw == self.stream().raw && self.stream().is_for_untracked_use() => Ok(()),
            None => {
                self.keep_alive(user);
                let State { heap, tracker, .. } = &mut *user.engine.state();
                heap.track(tracker, self.block)?;
                tracker.keep_until_drop(self.block, user.id);
                Ok(())
            }
        }
    }

    /// Fails if the contents may be the result of a collective that did not succeed.
    pub fn check_contents(&self) -> Result<()> {
        let engine = &self.stream().engine;
        engine.communicators.heed_peers();
        if !engine.has_failures() {
            return Ok(());
        }
        let State { heap, tracker, failures, .. } = &mut *engine.state();
        failures.check_contents(tracker, self.block)?;
        heap.check_usable(self.block).map_err(|refusal| failures.explain(refusal))
    }
}
