//! From a communicator's methods to a submission, or into a capture.

use std::panic::Location;

use ebbtide_core::CollectiveId;

use super::health::Turn;
use super::{Communicator, Group, InFlight, Submission};
use crate::backend::{Call, Operation};
use crate::graph::Capture;
use crate::{Error, FailureCause, Result, Stream, lock};

/// A way of making calls: the application's, or ours under a name of their own.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    comm: &'a Communicator,
    own_name: Option<&'static str>,
}

impl Communicator {
    pub(super) fn calls(&self) -> Caller<'_> {
        Caller { comm: self, own_name: None }
    }

    pub(super) fn own_calls(&self, name: &'static str) -> Caller<'_> {
        Caller { comm: self, own_name: Some(name) }
    }
}

impl<'a> Caller<'a> {
    #[track_caller]
    pub fn run(
        self,
        caller: &'a Stream,
        collect: impl FnOnce(&mut Group<'a>) -> Result<()>,
    ) -> Result<InFlight<()>> {
        let (comm, member, site) = (self.comm, &*self.comm.member, Location::caller());
        comm.runtime().check_owns(caller.runtime(), "stream")?;
        let mut group = Group { comm, calls: Vec::new(), operands: Vec::new() };
        collect(&mut group)?;
        if !std::ptr::eq(group.comm, comm) {
            return Err(Error::InvalidArgument("the group was swapped for another".into()));
        }
        let Group { calls, operands, .. } = &group;
        let name = self.own_name.unwrap_or(name_of(calls));
        if let Some(capture) = caller.current_capture()? {
            return self.capture(&capture, caller, &group, site);
        }
        if self.own_name.is_none() && comm.runtime().settings().check_collectives {
            comm.check_agreement(calls)?;
        }

        let stream = if comm.inline { caller } else { &member.stream };
        let (numbered, parts) = (self.own_name.is_none(), &[(member, &calls[..])]);
        let (mut issued, is_raw) = (false, operands.is_empty());
        let queue = |turns: &[Turn]| {
            issued = true;
            self.issue(stream, calls, &turns[0], site)
        };
        match (Submission { name, numbered, parts, operands }).run(caller, stream, queue) {
            Ok(queued) => {
                let (sequence, work) = queued.unzip();
                Ok(InFlight::new(member.health.clone(), sequence.unwrap_or(0), work, is_raw))
            }
            Err(error) => {
                if issued && is_raw {
                    // The caller gets nothing to wait for, and will free the memory in stream order.
                    let so_far = stream.shared().state().heap.timeline.now(stream.inner.id);
                    let _ = caller.depend_on(so_far);
                }
                Err(error)
            }
        }
    }

    /// Nothing runs now. Each launch of the graph is a submission.
    fn capture(
        self,
        capture: &Capture,
        stream: &Stream,
        Group { calls, operands, .. }: &Group,
        site: &'static Location<'static>,
    ) -> Result<InFlight<()>> {
        let health = &self.comm.member.health;
        health.check(u64::MAX)?;
        health.check_capturable(calls)?;
        operands.iter().try_for_each(|&operand| capture.note_use(operand))?;
        capture.note_calls(&self.comm.member, calls);
        lock(&health.watch).launched_unseen |= capture.is_foreign();

        let name = self.own_name.unwrap_or(name_of(calls));
        let mut turn = health.begin_call(name, self.own_name.is_none(), calls, None)?;
        let issued = self.issue(stream, calls, &turn, site).inspect_err(|error| {
            if !matches!(error, Error::InvalidArgument(_) | Error::Unsupported(_)) {
                health.fail(FailureCause::Transport(error.to_string()));
            }
        });
        turn.end(None).and(issued)?;
        Ok(InFlight::new(health.clone(), turn.id.sequence, None, false))
    }

    fn issue(
        self,
        stream: &Stream,
        calls: &[Call],
        turn: &Turn,
        site: &'static Location<'static>,
    ) -> Result<()> {
        let CollectiveId { communicator, operation: name, sequence, .. } = turn.id;
        let _span = tracing::debug_span!("collective", name, sequence).entered();
        let (health, origin) = (&self.comm.member.health, stream.shared().origin(site));
        let mut state = stream.shared().state();
        for call in calls {
            let name = self.own_name.unwrap_or(call.operation.name());
            let (id, operand) = (
                CollectiveId::new(communicator, name, sequence),
                larger_operand(call, health.world),
            );
            state.heap.count_collective(id, operand, stream.inner.id, origin.clone());
        }
        drop(state);
        health.link.submit(stream.raw(), calls, turn.is_new)
    }
}

fn name_of(calls: &[Call]) -> &'static str {
    match calls {
        [only] => only.operation.name(),
        _ => "group",
    }
}

/// Its address and bytes.
fn larger_operand(call: &Call, world: usize) -> (u64, u64) {
    let part = (call.count as u64).saturating_mul(call.dtype.size() as u64);
    match call.operation {
        Operation::ReduceScatter(_) => (call.input, part.saturating_mul(world as u64)),
        Operation::AllGather => (call.output, part.saturating_mul(world as u64)),
        Operation::Send { .. } => (call.input, part),
        _ => (call.output, part),
    }
}
