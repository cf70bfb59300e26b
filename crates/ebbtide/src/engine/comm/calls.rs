//! Giving a group of calls to the link, as a submission or in a capture.

use std::panic::Location;
use std::sync::Arc;

use ebbtide_core::{CollectiveId, Span, Stamp};

use super::{Member, Turn};
use crate::backend::{Call, Operation};
use crate::engine::capture::Capture;
use crate::engine::submit::Submission;
use crate::engine::{Operand, Point, State, StreamState};
use crate::{Result, lock};

/// Calls on one communicator that are queued together, with their sizes checked.
pub(crate) struct Calls<'a> {
    pub member: &'a Arc<Member>,
    /// Set if they are ours and not the application's.
    pub own_name: Option<&'static str>,
    pub calls: &'a [Call],
    /// Empty if their memory is not tracked.
    pub operands: &'a [Operand],
    pub site: &'static Location<'static>,
}

impl Calls<'_> {
    /// Queues them on `stream`, after `caller`'s work so far. Returns their number and a fence.
    pub fn submit(
        &self,
        caller: &StreamState,
        stream: &StreamState,
    ) -> Result<Option<(u64, Stamp)>> {
        let (name, operands) = (self.name(), self.operands);
        let (numbered, parts) = (self.own_name.is_none(), &[(&**self.member, self.calls)]);
        let mut issued = false;
        let queue = |turns: &[Turn]| {
            issued = true;
            self.issue(stream, &turns[0])
        };
        let outcome = Submission { name, numbered, parts, operands }.run(caller, stream, queue);
        if outcome.is_err() && issued && operands.is_empty() {
            // The caller gets nothing to wait for, and will free the memory in stream order.
            let so_far = stream.engine.state().timeline.now(stream.id);
            let _ = caller.depend_on(so_far);
        }
        outcome
    }

    /// Returns their number and their end. Nothing runs now: each launch is a submission.
    pub fn capture(
        &self,
        capture: &Arc<Capture>,
        caller: &Arc<StreamState>,
        inline: bool,
    ) -> Result<(u64, Point)> {
        let (watchdog, communicator) = (&self.member.watchdog, self.member.number());
        watchdog.check(u64::MAX)?;
        watchdog.check_capturable(self.calls)?;
        let transfers = self.calls.iter().any(|call| call.operation.is_point_to_point());
        // Nobody would join a stream of ours to the application's capture, or order untracked
        // memory with it. And waits that we add must not lead to a peer.
        let aside = !(inline || capture.is_foreign() || self.operands.is_empty() || transfers);
        let stream = capture.begin_call(caller, communicator, aside, transfers)?;
        capture.begin_accesses(&stream, self.operands)?;
        capture.note_calls(self.member, self.calls);
        lock(&watchdog.watch).launched_unseen |= capture.is_foreign();

        let begun = watchdog.begin_call(self.name(), self.own_name.is_none(), self.calls, None);
        let sequence = begun.and_then(|mut turn| {
            let issued = self.issue(&stream, &turn).inspect_err(|error| _ = turn.fail(error));
            turn.end(None).and(issued).map(|()| turn.id.sequence)
        });
        capture.end_accesses(&stream, self.operands, Span::Queued);
        Ok((sequence?, capture.end_call(&stream, communicator)?))
    }

    fn issue(&self, stream: &StreamState, turn: &Turn) -> Result<()> {
        let CollectiveId { communicator, operation: name, sequence, .. } = turn.id;
        let _span = tracing::debug_span!("collective", name, sequence).entered();
        let (watchdog, origin) = (&self.member.watchdog, stream.engine.origin(self.site));
        let mut state = stream.engine.state();
        let State { heap, timeline, .. } = &mut *state;
        for made in Call::as_made(self.calls) {
            let name = self.own_name.unwrap_or(made[0].operation.name());
            let id = CollectiveId::new(communicator, name, sequence);
            let operand = larger_operand(made, watchdog.world);
            heap.count_collective(timeline, (id, stream.id), operand, origin.clone());
        }
        drop(state);
        watchdog.link.submit(stream.raw, self.calls, turn.is_new)
    }

    fn name(&self) -> &'static str {
        let mut made = Call::as_made(self.calls);
        self.own_name.unwrap_or(match (made.next(), made.next()) {
            (Some(only), None) => only[0].operation.name(),
            _ => "group",
        })
    }
}

/// Its address and bytes.
fn larger_operand(made: &[Call], world: usize) -> (u64, u64) {
    let bytes = |call: &Call| (call.count as u64).saturating_mul(call.dtype.size() as u64);
    let (call, part) = (&made[0], bytes(&made[0]));
    match call.operation {
        Operation::ReduceScatter(_) => (call.input, part.saturating_mul(world as u64)),
        Operation::AllGather => (call.output, part.saturating_mul(world as u64)),
        Operation::Send { .. } => (call.input, part),
        Operation::AllToAllSend { .. } => {
            let [sent, received] =
                [0, 1].map(|half| made[half..].iter().step_by(2).map(bytes).sum());
            if sent > received { (call.input, sent) } else { (made[1].output, received) }
        }
        _ => (call.output, part),
    }
}
