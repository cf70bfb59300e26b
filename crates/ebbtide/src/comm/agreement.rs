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
        let is_shared = |made: &&[Call]| !made[0].operation.is_point_to_point();
        let shared: Vec<&[Call]> = Call::as_made(calls).filter(is_shared).collect();
        let Some(name) = shared.first().map(|made| made[0].operation.name()) else { return Ok(()) };
        if self.runtime().device().backend == BackendKind::Sim {
            return Ok(());
        }
        let mut difference = self.different_call(name, &shared)?;
        for parts in shared.iter().filter(|made| made.len() > 1) {
            if difference.is_none() {
                difference = self.different_count(name, parts)?;
            }
        }
        let (Some(message), watchdog) = (difference, &self.member.watchdog) else { return Ok(()) };
        watchdog.blocking_call(name, || Err(watchdog.fail(FailureCause::Mismatch(message))))
    }

    fn different_call(&self, name: &'static str, shared: &[&[Call]]) -> Result<Option<String>> {
        let mut ours = describe_all(shared).into_bytes();
        ours.resize(DESCRIPTION_BYTES, b' ');
        let all = self.exchange(name, &ours)?;
        let all: Vec<_> = all.chunks(DESCRIPTION_BYTES).map(String::from_utf8_lossy).collect();
        Ok(all.iter().position(|theirs| *theirs != all[0]).map(|rank| {
            format!("rank 0 called {}, but rank {rank} called {}", all[0].trim(), all[rank].trim())
        }))
    }

    /// The first part of an all-to-all whose two ends differ.
    fn different_count(&self, name: &'static str, parts: &[Call]) -> Result<Option<String>> {
        let ours: Vec<u64> = parts.iter().map(|part| part.count as u64).collect();
        let all = self.exchange(name, &ours)?;
        let counts: Vec<_> = all.chunks(ours.len()).collect();
        let mut pairs =
            (0..self.world()).flat_map(|from| (0..self.world()).map(move |to| (from, to)));
        Ok(pairs.find_map(|(from, to)| {
            let (sent, expected) = (counts[from][2 * to], counts[to][2 * from + 1]);
            (sent != expected).then(|| {
                format!("rank {from} sends {sent} elements to rank {to}, which expects {expected}")
            })
        }))
    }
}

fn describe_all(calls: &[&[Call]]) -> String {
    let each: Vec<String> = calls.iter().map(|made| describe(&made[0])).collect();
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
        // Its counts differ from rank to rank.
        Operation::AllToAllSend { .. } => return format!("all-to-all of {}", call.dtype.name()),
        _ => String::new(),
    };
    format!("{} of {} {}{detail}", call.operation.name(), call.count, call.dtype.name())
}
