//! Ranks as threads of this process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use ebbtide::Communicator;

use crate::Error;
use crate::exchange::{Exchange, late};
use crate::rank::{Rank, Setup};

#[derive(Default)]
struct Table {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    round: u64,
    arrived: Vec<(usize, Vec<u8>)>,
    /// The last full round. The next cannot replace it until every rank has read it.
    complete: Vec<Vec<u8>>,
    first_failed: Option<usize>,
    communicators: Vec<Communicator>,
}

impl Table {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Releases every rank that waits for `rank`, here or in a collective.
    fn fail(&self, rank: usize) {
        let mut state = self.lock();
        state.first_failed.get_or_insert(rank);
        let communicators = std::mem::take(&mut state.communicators);
        drop(state);
        self.changed.notify_all();
        communicators.iter().for_each(|communicator| communicator.abort());
    }
}

struct Seat {
    table: Arc<Table>,
    rank: usize,
    world: usize,
}

impl Exchange for Seat {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn all_gather(&self, message: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, Error> {
        let mut state = self.table.lock();
        let round = state.round;
        state.arrived.push((self.rank, message.to_vec()));
        if state.arrived.len() == self.world {
            state.arrived.sort_by_key(|(rank, _)| *rank);
            state.complete = state.arrived.drain(..).map(|(_, message)| message).collect();
            state.round += 1;
            self.table.changed.notify_all();
        }
        let waiting = |state: &mut State| state.round == round && state.first_failed.is_none();
        let waited = self.table.changed.wait_timeout_while(state, patience, waiting);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match state.first_failed {
            _ if state.round != round => Ok(state.complete.clone()),
            Some(rank) => Err(Error::Exchange(format!("rank {rank} has failed"))),
            None => Err(late(patience)),
        }
    }
}

/// Returns rank 0's result, or else the first failure: the later ones follow from it.
pub(crate) fn run<T: Send, E: From<Error> + Send>(
    setup: &Setup,
    world: usize,
    work: impl Fn(&Rank) -> Result<T, E> + Sync,
) -> Result<T, E> {
    let table = Arc::new(Table::default());
    let live = |index: usize| -> Result<T, E> {
        let rank = setup.enter(Arc::new(Seat { table: Arc::clone(&table), rank: index, world }))?;
        table.lock().communicators.push(rank.communicator().clone());
        // No rank may fail before all are listed, or it would leave one out of the abort.
        rank.gather(&())?;
        let result = work(&rank).inspect_err(|_| table.fail(index))?;
        rank.leave()?;
        Ok(result)
    };
    let guarded = |index: usize| {
        let outcome = catch_unwind(AssertUnwindSafe(|| live(index)));
        if !matches!(outcome, Ok(Ok(_))) {
            table.fail(index);
        }
        outcome
    };
    let mut outcomes = thread::scope(|scope| {
        let mut others = Vec::new();
        for index in 1..world {
            let builder = thread::Builder::new().name(format!("rank-{index}"));
            let started = builder.spawn_scoped(scope, move || guarded(index));
            others.push(started.map_err(Error::Start).inspect_err(|_| table.fail(index))?);
        }
        let mut outcomes = vec![guarded(0)];
        outcomes.extend(others.into_iter().map(|other| other.join().unwrap_or_else(Err)));
        Ok::<_, Error>(outcomes)
    })?;
    let chosen = table.lock().first_failed.unwrap_or(0);
    outcomes.swap_remove(chosen).unwrap_or_else(|panic| resume_unwind(panic))
}
