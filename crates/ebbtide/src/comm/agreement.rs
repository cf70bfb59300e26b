//! Small exchanges between the ranks' hosts, and the opt-in check that they make the same calls.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Communicator;
use crate::backend::{Call, Operation};
use crate::{BackendKind, Element, Error, FailureCause, Result};

const DESCRIPTION_BYTES: usize = 128;

impl Communicator {
    /// Every rank's `ours`, in rank order.
    pub(super) fn exchange<T: Element>(&self, name: &'static str, ours: &[T]) -> Result<Vec<T>> {
        if self.runtime().device().backend == BackendKind::Sim {
            return Err(Error::Unsupported(format!(
                "simulated ranks exchange no data, so no {name}"
            )));
        }
        let (_tag, stream) = (crate::tag(name), self.stream());
        let (ours, mut all) = (stream.upload(ours)?, stream.alloc(ours.len() * self.world())?);
        self.own_calls(name)
            .run(stream, |calls| calls.all_gather(&ours, &mut all))?
            .synchronize()?;
        stream.read(&all)
    }

    /// Fails the communicator, on every rank, unless all are about to make the same collectives.
    pub(super) fn check_agreement(&self, calls: &[Call]) -> Result<()> {
        let shared: Vec<&Call> =
            calls.iter().filter(|call| !call.operation.is_point_to_point()).collect();
        let Some(first) = shared.first() else { return Ok(()) };
        if self.runtime().device().backend == BackendKind::Sim {
            return Ok(());
        }
        let mut ours = describe_all(&shared).into_bytes();
        ours.resize(DESCRIPTION_BYTES, b' ');
        let all = self.exchange(first.operation.name(), &ours)?;
        let all: Vec<_> = all.chunks(DESCRIPTION_BYTES).map(String::from_utf8_lossy).collect();
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let message =
            format!("rank 0 called {}, but rank {rank} called {}", all[0].trim(), all[rank].trim());
        let watchdog = &self.member.watchdog;
        watchdog.blocking_call(first.operation.name(), || {
            Err(watchdog.fail(FailureCause::Mismatch(message)))
        })
    }
}

fn describe_all(calls: &[&Call]) -> String {
    let each: Vec<String> = calls.iter().map(|call| describe(call)).collect();
    if let [only] = &each[..] {
        return only.clone();
    }
    let mut hasher = DefaultHasher::new();
    each.hash(&mut hasher);
    format!("a group of {} (digest {:08x}) from {}", each.len(), hasher.finish() as u32, each[0])
}

fn describe(call: &Call) -> String {
    let detail = match call.operation {
        Operation::AllReduce(reduce) | Operation::ReduceScatter(reduce) => format!(" ({reduce:?})"),
        Operation::Broadcast { root } => format!(" from rank {root}"),
        _ => String::new(),
    };
    format!("{} of {} {}{detail}", call.operation.name(), call.count, call.dtype.name())
}
