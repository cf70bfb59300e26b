//! A simulated communicator. The other ranks are imaginary, so any rank can join alone.

use std::sync::Arc;
use std::time::Duration;

use super::CallKind;
use super::machine::{Machine, Peers, Work, refusal, span};
use crate::backend::{AccessKind, Call, Joined, Link, Opaque, Operation, RawStream};
use crate::notices::{Heard, Notice, Wires};
use crate::{FailureCause, Result};

pub(super) struct SimLink {
    machine: Arc<Machine>,
    id: u64,
    rank: usize,
    world: usize,
}

struct Registration {
    machine: Arc<Machine>,
    address: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = self.machine.state.lock();
        state.memory.deregister(self.address);
        state.registrations -= 1;
    }
}

/// The imaginary ranks need no telling, and speak only to say that one has aborted.
struct SimWires {
    machine: Arc<Machine>,
    link: u64,
    peer: usize,
}

impl Wires for SimWires {
    fn reaches(&self, _rank: usize) -> bool {
        false
    }

    fn send(&mut self, _to: usize, _key: u64, _notice: &Notice) {}

    fn has_delivered(&self, _to: usize) -> bool {
        true
    }

    fn receive(&mut self) -> Vec<(usize, Heard)> {
        let aborted = self.machine.state.lock().links.get(&self.link) == Some(&Peers::Aborted);
        let notice = Notice::Failed { cause: FailureCause::Aborted, depth: 0 };
        aborted.then_some((self.peer, Heard::Notice(0, notice))).into_iter().collect()
    }

    /// That peer gives no time to read its notice, as if this rank had been frozen.
    fn lease(&self) -> Duration {
        Duration::ZERO
    }
}

impl SimLink {
    pub fn join(machine: &Arc<Machine>, rank: usize, world: usize) -> Joined {
        let id = super::unique_id();
        machine.state.lock().links.insert(id, Peers::Answering);
        let wires = SimWires { machine: Arc::clone(machine), link: id, peer: (rank + 1) % world };
        let link = Arc::new(Self { machine: Arc::clone(machine), id, rank, world });
        Joined { link, wires: Some(Box::new(wires)) }
    }

    fn begin(&self, kind: CallKind) -> Result<()> {
        self.machine.count(kind)?;
        match self.machine.state.lock().links.contains_key(&self.id) {
            true => Ok(()),
            false => Err(refusal(kind, "the communicator has been closed")),
        }
    }

    fn end(&self) {
        self.machine.state.update(|state| {
            state.links.remove(&self.id);
            state.timeline.clear_link(self.id);
        });
    }

    fn accesses(&self, call: &Call) -> [Work; 2] {
        let (parts_read, parts_written) = match call.operation {
            Operation::AllReduce(_) => (1, 1),
            Operation::ReduceScatter(_) => (self.world, 1),
            Operation::AllGather => (1, self.world),
            Operation::Broadcast { root } if root == self.rank => (1, 0),
            Operation::Send { .. } | Operation::AllToAllSend { .. } => (1, 0),
            Operation::Broadcast { .. }
            | Operation::Receive { .. }
            | Operation::AllToAllReceive { .. } => (0, 1),
        };
        let access = |address, parts: usize, kind| {
            let bytes = (call.count * call.dtype.size() * parts) as u64;
            Work::Access(call.operation.name(), span(address, bytes), kind)
        };
        [
            access(call.input, parts_read, AccessKind::Read),
            access(call.output, parts_written, AccessKind::Write),
        ]
    }
}

impl Link for SimLink {
    /// NCCL orders one communicator's calls across streams, but the checker gives no credit
    /// for that: the runtime must be safe without it.
    fn submit(&self, stream: RawStream, calls: &[Call], _new: bool) -> Result<()> {
        self.begin(CallKind::Submit)?;
        self.machine.checked(|state| {
            // An abort may have come in since.
            if state.links.contains_key(&self.id) {
                let transfers = calls.iter().any(|call| call.operation.is_point_to_point());
                state.queue(stream, Work::Collective { link: self.id, transfers })?;
            }
            let mut accesses = calls.iter().flat_map(|call| self.accesses(call));
            accesses.try_for_each(|access| state.queue(stream, access))
        })
    }

    fn fault(&self) -> Option<String> {
        let missed = self.machine.state.lock().links.get(&self.id) == Some(&Peers::Missed);
        missed.then(|| "a simulated peer has died".into())
    }

    fn interrupt(&self) {
        self.end();
    }

    fn abort(&self) {
        self.machine.state.lock().calls.count(CallKind::Abort);
        self.end();
    }

    fn close(&self, _timeout: Duration) -> Result<()> {
        self.end();
        self.machine.count(CallKind::Close)
    }

    fn split(&self, members: &[usize], _timeout: Duration) -> Result<Option<Arc<dyn Link>>> {
        self.begin(CallKind::Split)?;
        let rank = members.iter().position(|&member| member == self.rank);
        Ok(rank.map(|rank| Self::join(&self.machine, rank, members.len()).link))
    }

    fn register(&self, address: u64, bytes: u64, _window: bool) -> Result<Opaque> {
        self.begin(CallKind::Register)?;
        self.machine.checked(|state| {
            state.memory.register(span(address, bytes))?;
            state.registrations += 1;
            Ok(())
        })?;
        let machine = Arc::clone(&self.machine);
        Ok(Box::new(Registration { machine, address }))
    }
}

impl Drop for SimLink {
    fn drop(&mut self) {
        self.end();
    }
}
