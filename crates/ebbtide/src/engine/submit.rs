//! The one path by which collectives reach the device: alone, in groups, raw or in a graph.

use ebbtide_core::{Span, Stamp};

use super::comm::Turn;
use super::{Member, Operand, State, StreamState};
use crate::Result;
use crate::backend::Call;

/// Work that is queued in one step.
pub(super) struct Submission<'a> {
    pub name: &'static str,
    /// Whether it counts as one of the application's calls.
    pub numbered: bool,
    /// Its calls on each communicator, in the order of their numbers. A graph may have none.
    pub parts: &'a [(&'a Member, &'a [Call])],
    pub operands: &'a [Operand],
}

impl<'a> Submission<'a> {
    /// Has `queue` put the work on `stream`, after `caller`'s work so far and the operands' earlier
    /// uses. If it has calls, returns the first one's number and a fence behind it.
    pub fn run(
        &self,
        caller: &StreamState,
        stream: &StreamState,
        queue: impl FnOnce(&[Turn]) -> Result<()>,
    ) -> Result<Option<(u64, Stamp)>> {
        let (engine, id) = (&stream.engine, stream.id);
        // Before any wait is queued, so that a refusal passes no failure to the communicator's stream.
        self.check_sources(caller, self.operands)?;
        if caller.id != id {
            let so_far = engine.state().timeline.now(caller.id);
            stream.depend_on(so_far)?;
        }

        let calls = self.parts.iter().flat_map(|(_, calls)| *calls);
        let transfers = calls.into_iter().any(|call| call.operation.is_point_to_point());
        if transfers && caller.id == id {
            // Otherwise a later fence for the work so far would lie behind the peer.
            engine.fence_now(id)?;
        }

        let (mut accesses, work) = self.begin_accesses(stream, transfers)?;
        let begin = |&(member, calls): &(&'a Member, _)| {
            member.watchdog.begin_call(self.name, self.numbered, calls, Some(work))
        };
        // Only a graph has several, so the rest need not allocate.
        let turns: &mut [Turn] = match self.parts {
            [only] => &mut [begin(only)?],
            several => &mut several.iter().map(begin).collect::<Result<Vec<_>>>()?,
        };
        // A link runs its calls in turn, whatever their streams, and the clocks must know that.
        let previous = turns.iter().filter_map(|turn| turn.previous);
        previous.filter(|work| work.stream != id).try_for_each(|work| stream.order_after(work))?;
        // A failure from now on finds these calls, and this finds any that came since the last look.
        self.check_sources(stream, &[])?;

        let queued = queue(turns);
        // The operands' last use must come before the fence, or a stream that waits for the fence
        // would not be known to follow it.
        accesses.end(turns, queued.is_ok());
        let Some(sequence) = turns.first().map(|turn| turn.id.sequence) else {
            return queued.map(|()| None);
        };
        let fenced = queued.and_then(|()| engine.fence_now(id));
        let work = match &fenced {
            Ok(work) => Some(*work),
            Err(error) => {
                turns.iter().for_each(|turn| _ = turn.fail(error));
                engine.fence_now(id).ok()
            }
        };
        turns.iter_mut().map(|turn| turn.end(work)).fold(Ok(()), Result::and)?;
        fenced.map(|work| Some((sequence, work)))
    }

    /// A failed result is never sent on.
    fn check_sources(&self, stream: &StreamState, operands: &[Operand]) -> Result<()> {
        let Some((newest, _)) = self.parts.last().filter(|_| stream.engine.has_failures()) else {
            return Ok(());
        };
        self.parts.iter().try_for_each(|(member, _)| member.watchdog.check(u64::MAX))?;
        let State { timeline, tracker, failures, .. } = &mut *stream.engine.state();
        failures.check_call(tracker, newest.number(), timeline.now(stream.id), operands)
    }

    /// Also returns the first stamp that the work can have.
    fn begin_accesses<'s>(
        &'s self,
        stream: &'s StreamState,
        transfers: bool,
    ) -> Result<(Accesses<'s>, Stamp)> {
        let (timeline, id) = (&mut stream.begin_accesses(self.operands)?.timeline, stream.id);
        // No capture may begin until the work and its fence are queued, operands or none.
        *timeline.open_accesses(id) += 1;
        // What the stream was given before does not fail with these calls.
        let work = if self.parts.is_empty() { timeline.now(id) } else { timeline.start_epoch(id) };
        if transfers {
            timeline.note_transfer(id);
        }
        Ok((Accesses { stream, operands: self.operands, transfers, ended: false }, work))
    }
}

/// The operands' accesses, which end on every path.
struct Accesses<'a> {
    stream: &'a StreamState,
    operands: &'a [Operand],
    transfers: bool,
    ended: bool,
}

impl Accesses<'_> {
    fn end(&mut self, turns: &[Turn], queued: bool) {
        self.ended = true;
        let id = self.stream.id;
        let state = &mut *self.stream.engine.state();
        for &operand in self.operands {
            state.note_calls(operand, turns.iter().map(|turn| turn.id), queued);
            state.end_access(operand, id, Span::Queued);
        }
        if self.transfers {
            // Again, in case another thread has put a fence before the call.
            state.timeline.note_transfer(id);
        }
    }
}

impl Drop for Accesses<'_> {
    fn drop(&mut self) {
        if !self.ended {
            self.end(&[], false);
        }
        *self.stream.engine.state().timeline.open_accesses(self.stream.id) -= 1;
    }
}
