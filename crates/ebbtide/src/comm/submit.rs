//! Queuing calls: the one path that every collective takes.

use std::panic::Location;
use std::sync::Arc;

use ebbtide_core::{CollectiveId, Stamp};

use super::{Communicator, Group, InFlight};
use crate::backend::{AccessKind, Call, Operation};
use crate::runtime::State;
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
        let (comm, member) = (self.comm, &self.comm.member);
        comm.runtime().check_owns(caller.runtime(), "stream")?;
        let capture = caller.current_capture()?;
        let captured = capture.is_some();
        let stream = if comm.inline || captured { caller } else { &member.stream };
        if !Arc::ptr_eq(&stream.inner, &caller.inner) {
            let so_far = caller.shared().state().heap.timeline.now(caller.inner.id);
            stream.depend_on(so_far)?;
        }
        let mut group = Group { comm, stream, calls: Vec::new(), accesses: Vec::new() };
        collect(&mut group)?;
        if !std::ptr::eq(group.comm, comm) || !std::ptr::eq(group.stream, stream) {
            return Err(Error::InvalidArgument("the group was swapped for another".into()));
        }
        if let Some(capture) = capture {
            capture.note_member(member);
            if has_point_to_point(&group.calls) {
                capture.note_point_to_point();
            }
        }
        if self.own_name.is_none() && !captured && comm.runtime().settings().check_collectives {
            comm.check_agreement(&group.calls)?;
        }
        let (sequence, stamp) = self.submit(group, captured, Location::caller())?;

        Ok(InFlight::new(member.health.clone(), sequence, stamp))
    }

    fn submit(
        self,
        group: Group<'_>,
        captured: bool,
        site: &'static Location<'static>,
    ) -> Result<(u64, Option<Stamp>)> {
        let Group { stream, calls, accesses, .. } = group;
        let (member, shared) = (&self.comm.member, stream.shared());
        let (name, health) = (self.own_name.unwrap_or(name_of(&calls)), &member.health);
        let mut used = lock(&member.turn);
        let kinds = calls.iter().fold(0, |kinds, call| kinds | kind_bit(call.operation));
        // NCCL connects, and takes memory from the driver, when an operation is first used.
        if kinds & !*used != 0 && !captured {
            shared.ensure_headroom()?;
            *used |= kinds;
        }
        let id = health.begin_call(name, self.own_name.is_none())?;
        let _span = tracing::debug_span!("collective", name, sequence = id.sequence).entered();

        let origin = shared.origin(site);
        let mut state = shared.state();
        for (block, kind) in accesses.iter().filter_map(|access| access.tracked()) {
            let State { heap, failures, .. } = &mut *state;
            heap.note_collective(block, id);
            if kind == AccessKind::Write {
                failures.note_result(heap, block, id);
            }
        }
        let point_to_point = !captured && has_point_to_point(&calls);
        if point_to_point {
            state.heap.timeline.note_point_to_point(stream.inner.id);
        }
        for call in &calls {
            let id = CollectiveId::new(
                id.communicator,
                self.own_name.unwrap_or(call.operation.name()),
                id.sequence,
            );
            state.heap.count_collective(
                id,
                larger_operand(call, health.world),
                stream.inner.id,
                origin.clone(),
            );
        }
        drop(state);

        let submitted = health.link.submit(stream.raw(), &calls);
        if point_to_point {
            // Again, in case another thread has put a fence before the call.
            shared.state().heap.timeline.note_point_to_point(stream.inner.id);
        }
        // The buffers' last use must come before the fence, or a stream that waits for the fence
        // would not be known to follow them.
        drop(accesses);
        let fence = || (!captured).then(|| shared.fence_now(stream.inner.id)).transpose();
        match submitted.and_then(|()| fence()) {
            Ok(stamp) => health.end_call(stamp).map(|()| (id.sequence, stamp)),
            // Refused before anything was queued; the link is as it was.
            Err(error @ (Error::InvalidArgument(_) | Error::Unsupported(_))) => {
                health.end_call(None).and(Err(error))
            }
            Err(error) => {
                let failure = health.fail(FailureCause::Transport(error.to_string()));
                let _ = health.end_call(fence().ok().flatten());
                Err(failure)
            }
        }
    }
}

fn has_point_to_point(calls: &[Call]) -> bool {
    calls.iter().any(|call| call.operation.is_point_to_point())
}

fn name_of(calls: &[Call]) -> &'static str {
    match calls {
        [only] => only.operation.name(),
        _ => "group",
    }
}

fn kind_bit(operation: Operation) -> u8 {
    1 << match operation {
        Operation::AllReduce(_) => 0,
        Operation::ReduceScatter(_) => 1,
        Operation::AllGather => 2,
        Operation::Broadcast { .. } => 3,
        Operation::Send { .. } => 4,
        Operation::Receive { .. } => 5,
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
