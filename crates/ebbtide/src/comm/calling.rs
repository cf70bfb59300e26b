//! From a communicator's methods to a submission, or into a capture.

use std::panic::Location;

use super::{Communicator, Group, InFlight};
use crate::engine::{Calls, Point};
use crate::{Error, Result, Stream};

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
        let (comm, member, site) = (self.comm, &self.comm.member, Location::caller());
        comm.runtime().engine.check_owns(caller.engine(), "stream")?;
        let mut group = Group { comm, calls: Vec::new(), operands: Vec::new() };
        collect(&mut group)?;
        if !std::ptr::eq(group.comm, comm) {
            return Err(Error::InvalidArgument("the group was swapped for another".into()));
        }
        let (own_name, operands) = (self.own_name, &group.operands[..]);
        let calls = Calls { member, own_name, calls: &group.calls, operands, site };
        if let Some(capture) = caller.inner.current_capture()? {
            let (sequence, end) = calls.capture(&capture, &caller.inner, comm.inline)?;
            return Ok(InFlight::new(member.watchdog.clone(), sequence, Some(end), false));
        }
        if own_name.is_none() && comm.runtime().settings().check_collectives {
            comm.check_agreement(&group.calls)?;
        }
        let stream = if comm.inline { &caller.inner } else { &member.stream };
        let (sequence, work) = calls.submit(&caller.inner, stream)?.unzip();
        Ok(InFlight::new(
            member.watchdog.clone(),
            sequence.unwrap_or(0),
            work.map(Point::Running),
            operands.is_empty(),
        ))
    }
}
