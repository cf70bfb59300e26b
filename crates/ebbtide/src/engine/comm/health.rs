//! What is known of one communicator's calls: which are unfinished, and which have failed.
//!
//! A failure is always recorded *before* the link is aborted, here or on any peer. So whoever sees
//! a call finish and then finds no failure knows that it succeeded.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar};
use std::task::Waker;
use std::time::{Duration, Instant};

use ebbtide_core::{CollectiveId, Stamp};

use super::registration::Registered;
use super::seen::Seen;
use crate::backend::{Call, Link};
use crate::background::Teardown;
use crate::engine::failures::{Reach, Spread, Standing};
use crate::engine::{Engine, State};
use crate::locks::{Guard, Ranked, Unlocked};
use crate::notices::{Notice, Peers, Tally};
use crate::{CollectiveError, Error, FailureCause, Result, lock};

pub(crate) struct Watchdog {
    pub engine: Arc<Engine>,
    pub link: Unlocked<dyn Link>,
    /// `None` if there is no way to reach them but the link.
    pub peers: Option<Peers>,
    pub(super) number: u64,
    pub rank: usize,
    pub world: usize,
    /// It has failed or left, so nothing that a peer says can change a result.
    pub(super) decided: AtomicBool,
    /// Held during each call, since a link takes one at a time.
    pub(super) turn: Ranked<()>,
    pub(super) watch: Ranked<Watch>,
    pub(super) changed: Condvar,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Calls on the device, oldest first, each with the fence behind it.
    queued: VecDeque<(Begun, Stamp)>,
    /// A call that a thread is still making; it can block on a peer.
    calling: Option<Begun>,
    last_sequence: u64,
    collectives: u64,
    /// By peer.
    transfers: BTreeMap<usize, u64>,
    /// The peers that have left, and the calls that each had made.
    pub departures: Vec<(usize, Tally)>,
    seen: Seen,
    /// A graph of the application's has its calls, so any stream may be running them.
    pub launched_unseen: bool,
    pub registered: Vec<Registered>,
    pub failure: Option<Failure>,
    pub wakers: Vec<(Stamp, Waker)>,
    /// When the newest of them came.
    pub awaited_since: Option<Instant>,
    pub closing: Option<Closing>,
    pub closed: Option<Result<()>>,
}

#[derive(Clone, Copy)]
struct Begun {
    id: CollectiveId,
    /// The first stamp that its work can have, if it has any. Other threads' fences may follow.
    first: Option<Stamp>,
    /// Since when it has had its turn.
    since: Instant,
    deadline: Duration,
    /// It has a send or a receive.
    transfers: bool,
}

#[derive(Clone)]
pub(super) struct Failure {
    /// The first call that did not succeed.
    sequence: u64,
    cause: FailureCause,
    pub error: Error,
    /// Its kernels may be running, so an abort may leave garbage.
    pub busy: bool,
}

pub(super) struct Closing {
    pub since: Instant,
    abandoned: bool,
    _teardown: Teardown,
}

/// The right to make one call, whose deadline is running.
pub(in crate::engine) struct Turn<'a> {
    watchdog: &'a Watchdog,
    pub id: CollectiveId,
    /// The link has not had such calls before.
    pub is_new: bool,
    /// The call before it, unless that is known to have finished.
    pub previous: Option<Stamp>,
    ended: bool,
    _held: Guard<'a, ()>,
}

impl Turn<'_> {
    /// Ends the call, which left `work` on the device.
    pub fn end(&mut self, work: Option<Stamp>) -> Result<()> {
        self.ended = true;
        let mut watch = lock(&self.watchdog.watch);
        let call = watch.calling.take().zip(work);
        watch.queued.extend(call);
        self.watchdog.check_in(&watch, u64::MAX)
    }

    pub fn fail(&self, error: &Error) -> Error {
        self.watchdog.fail(FailureCause::Transport(error.to_string()))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if !self.ended {
            lock(&self.watchdog.watch).calling = None;
        }
    }
}

impl Watchdog {
    /// Fails if this call, or with `u64::MAX` any call, is known not to have succeeded.
    pub fn check(&self, sequence: u64) -> Result<()> {
        match self.engine.has_failures() {
            true => self.check_in(&lock(&self.watch), sequence),
            false => Ok(()),
        }
    }

    fn check_in(&self, watch: &Watch, sequence: u64) -> Result<()> {
        let Some(failure) = watch.failure.as_ref().filter(|first| first.sequence <= sequence)
        else {
            return Ok(());
        };
        self.engine.state().failures.note_known();
        Err(failure.error.clone())
    }

    fn check_open(&self, watch: &Watch) -> Result<()> {
        self.check_in(watch, u64::MAX)?;
        if watch.closing.is_some() || watch.closed.is_some() {
            return Err(Error::Unavailable("the communicator has been shut down".into()));
        }
        Ok(())
    }

    /// Begins a call that gives the link `calls`, from the stamp `first` on unless it is captured.
    /// One of our own is not `numbered`: it shares the next call's number.
    pub(in crate::engine) fn begin_call(
        &self,
        operation: &'static str,
        numbered: bool,
        calls: &[Call],
        first: Option<Stamp>,
    ) -> Result<Turn<'_>> {
        let (mut held, mut watch) = (lock(&self.turn), lock(&self.watch));
        let is_new = watch.seen.has_news(calls);
        if is_new && first.is_some() {
            // A trim may wait for a registration to end, which needs the turn.
            drop((watch, held));
            self.engine.ensure_headroom()?;
            (held, watch) = (lock(&self.turn), lock(&self.watch));
        }
        self.check_open(&watch)?;
        // A captured call runs, and counts, at each launch.
        let running = if first.is_some() { calls } else { &[] };
        if let Some(cause) = watch.outlasts_a_peer(running) {
            // In one process, NCCL's kernels would write into memory that the peer has freed.
            drop((watch, held));
            return Err(self.fail(cause));
        }
        let id = CollectiveId::new(self.number, operation, watch.last_sequence + 1);
        watch.last_sequence += u64::from(numbered);
        let usual = self.engine.settings.deadline;
        let deadline = calls.iter().map(|call| call.deadline).max().unwrap_or(usual);
        if deadline != usual {
            self.engine.communicators.deadlines_differ.store(true, Ordering::Release);
        }
        let transfers = running.iter().any(|call| call.operation.is_point_to_point());
        watch.calling = Some(Begun { id, first, since: Instant::now(), deadline, transfers });
        for call in running {
            match call.operation.peer() {
                Some(peer) => *watch.transfers.entry(peer).or_default() += 1,
                None => watch.collectives += 1,
            }
        }
        let previous = watch.queued.back().map(|call| call.1);
        Ok(Turn { watchdog: self, id, is_new, previous, ended: false, _held: held })
    }

    /// Makes a call that waits for peers on the host, under the watchdog's deadline.
    pub fn blocking_call<R>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let mut turn = self.begin_call(name, false, &[], None)?;
        let outcome = call();
        turn.end(None).and(outcome)
    }

    pub fn wake_after(&self, work: Stamp, waker: &Waker) {
        let mut watch = lock(&self.watch);
        if watch.failure.is_some() || watch.closed.is_some() {
            drop(watch);
            return waker.wake_by_ref();
        }
        if !watch.wakers.iter().any(|(known, other)| *known == work && other.will_wake(waker)) {
            watch.wakers.push((work, waker.clone()));
            watch.awaited_since = Some(Instant::now());
        }
        self.changed.notify_all();
    }

    /// Fails the communicator, unless it has failed already, and returns the failure in force.
    /// The watchdog then aborts the link.
    pub fn fail(&self, cause: FailureCause) -> Error {
        // Calls that have finished by now have succeeded.
        self.poll_oldest(Duration::ZERO, Duration::ZERO);
        self.engine.communicators.fail(self, cause)
    }

    /// As [`Watchdog::fail`], at the application's wish.
    pub fn abort(&self) {
        self.fail(FailureCause::Aborted);
        self.engine.state().failures.note_aborted(self.number);
    }

    /// Records the failure of this communicator alone. If it is the first, also returns the work
    /// that follows it.
    pub(super) fn record_failure(
        &self,
        cause: FailureCause,
        newest: u64,
    ) -> (Error, Option<Reach>) {
        let (engine, mut watch) = (&self.engine, lock(&self.watch));
        if let Some(failure) = &watch.failure {
            return (failure.error.clone(), None);
        }
        engine.any_failure.store(true, Ordering::Release);
        let mut state = engine.state();
        let work: Vec<_> = watch.unfinished(&state).into_iter().map(|(first, _)| first).collect();
        let next = CollectiveId::new(self.number, "the next call", watch.last_sequence + 1);
        let CollectiveId { operation, sequence, .. } = watch.oldest().map_or(next, |call| call.0);
        let (rank, world) = (self.rank, self.world);
        let report = CollectiveError {
            rank,
            world,
            operation,
            sequence,
            cause: cause.clone(),
            spoilt: None,
        };
        let error = Error::Collective(Box::new(report));

        let reach = Reach::of(&state.timeline, &work);
        let abandoned = watch.closing.as_ref().is_some_and(|closing| closing.abandoned);
        let spread = Spread {
            communicator: self.number,
            place: (rank, world),
            newest_communicator: newest,
            reach: reach.clone(),
            owed: false,
            standing: if abandoned { Standing::Orphaned } else { Standing::Unknown },
        };
        state.failures.add(sequence, error.clone(), spread);
        state.heap.count_failure();
        // A late peer's kernel holds pointers into them, and nothing says when it has ended.
        watch.registered.iter().for_each(|registered| state.heap.retire_pool(registered.pool));
        drop(state);

        let busy = !work.is_empty();
        watch.failure = Some(Failure { sequence, cause, error: error.clone(), busy });
        self.decided.store(true, Ordering::Release);
        self.changed.notify_all();
        (error, Some(reach))
    }

    /// Whether another communicator's failure reaches this one's calls or its memory.
    pub(super) fn follows_failed_work(&self, reach: &Reach) -> bool {
        let mut watch = lock(&self.watch);
        let state = self.engine.state();
        watch.unfinished(&state).into_iter().any(|(_, last)| reach.covers(last))
            || watch.registered.iter().any(|registered| state.heap.is_retired(registered.pool))
    }

    /// Tells the peers that this rank has failed or, if it has no unfinished call, that it is
    /// leaving.
    pub(super) fn say_last_word(&self, depth: u64) {
        self.forget_seen();
        let (watch, Some(peers)) = (lock(&self.watch), &self.peers) else { return };
        match &watch.failure {
            Some(Failure { cause, busy: true, .. }) => {
                peers.tell(|_| Notice::Failed { cause: cause.clone(), depth });
            }
            Some(Failure { cause, .. }) => peers.tell(|_| Notice::Quit(cause.clone())),
            None if watch.oldest().is_none() => peers.tell(|rank| Notice::Left(watch.tally(rank))),
            None => {}
        }
    }

    /// Tells the watchdog to free the link once its calls have finished.
    pub fn begin_closing(&self, abandoned: bool) {
        let mut watch = lock(&self.watch);
        if abandoned && watch.failure.is_some() {
            self.engine.state().failures.note_dropped(self.number);
        }
        if watch.closed.is_none() {
            let begin =
                || Closing { since: Instant::now(), abandoned, _teardown: Teardown::begin() };
            watch.closing.get_or_insert_with(begin).abandoned |= abandoned;
        }
        self.changed.notify_all();
    }

    pub fn wait_until_closed(&self) -> Result<()> {
        // Calls get the deadline to finish, and the link gets it again to close.
        let timeout = 2 * self.engine.settings.shutdown_deadline + Duration::from_secs(1);
        let watch = lock(&self.watch).wait_while(&self.changed, timeout, |w| w.closed.is_none());
        let late = Error::Timeout { what: "a communicator's shutdown", after: timeout };
        let closed = watch.closed.clone().unwrap_or(Err(late));
        closed.or_else(|error| self.check_in(&watch, u64::MAX).and(Err(error)))
    }

    /// Forgets the calls that have finished, asking the device if the oldest has reached `age`.
    pub(super) fn poll_oldest(&self, age: Duration, timeout: Duration) {
        let engine = &self.engine;
        while let Some((work, since)) = self.forget_seen() {
            if since.elapsed() < age || !matches!(engine.finishes(work, timeout), Ok(true)) {
                break;
            }
            // A failure to ask shows up at the next round, or at the deadline.
            let _ = engine.poll_stream(work.stream);
        }
    }

    /// The fence of an unfinished call that `work` follows, whose deadline is over `deadline`.
    pub(super) fn longer_call_before(&self, work: Stamp, deadline: Duration) -> Option<Stamp> {
        let mut watch = lock(&self.watch);
        if watch.failure.is_some() {
            return None;
        }
        let state = self.engine.state();
        watch.forget_seen(&state);
        let &(_, fence) = watch.queued.iter().find(|(call, _)| call.deadline > deadline)?;
        let first_after = state.timeline.first_after(work.stream, fence)?;
        (first_after.epoch <= work.epoch).then_some(fence)
    }

    /// Keeps the oldest call's time from running while it is queued behind another communicator's
    /// call that may take longer.
    pub(super) fn allow_for_longer_calls(&self) {
        let Some((call, fence)) = lock(&self.watch).queued.front().copied() else { return };
        if self.engine.communicators.longer_call_before(fence, call.deadline).is_some()
            && let Some((oldest, _)) = lock(&self.watch).queued.front_mut()
        {
            oldest.since = Instant::now();
        }
    }

    /// Returns the oldest call that is left.
    fn forget_seen(&self) -> Option<(Stamp, Instant)> {
        let mut watch = lock(&self.watch);
        watch.forget_seen(&self.engine.state());
        watch.queued.front().map(|&(call, fence)| (fence, call.since))
    }
}

impl Watch {
    /// With the time since which it has had its turn, and its deadline.
    pub fn oldest(&self) -> Option<(CollectiveId, Instant, Duration)> {
        let oldest = self.queued.front().map(|&(call, _)| call).or(self.calling);
        oldest.map(|call| (call.id, call.since, call.deadline))
    }

    pub fn has_unfinished_transfer(&self) -> bool {
        self.queued.iter().any(|(call, _)| call.transfers)
    }

    /// The failure, if the calls so far or the `next` ones are more than a peer made before it left.
    pub fn outlasts_a_peer(&self, next: &[Call]) -> Option<FailureCause> {
        let (rank, _) = self.departures.iter().find(|&&(rank, theirs)| {
            let with =
                |peer| next.iter().filter(|call| call.operation.peer() == peer).count() as u64;
            let ours = self.tally(rank);
            ours.collectives + with(None) > theirs.collectives
                || ours.transfers + with(Some(rank)) > theirs.transfers
        })?;
        Some(FailureCause::Transport(format!("rank {rank} has left the communicator")))
    }

    fn tally(&self, peer: usize) -> Tally {
        let transfers = self.transfers.get(&peer).copied().unwrap_or(0);
        Tally { collectives: self.collectives, transfers }
    }

    fn forget_seen(&mut self, state: &State) {
        let seen = self.queued.iter().take_while(|call| state.timeline.seen(call.1)).count();
        self.queued.drain(..seen);
        let next = self.queued.front_mut().map(|(next, _)| next).or(self.calling.as_mut());
        if let Some(next) = next.filter(|_| seen > 0) {
            next.since = Instant::now();
        }
    }

    /// The first and last stamps of all work that may have a call of this link's in it, and that
    /// the host has not seen finish.
    fn unfinished(&mut self, state: &State) -> Vec<(Stamp, Stamp)> {
        self.forget_seen(state);
        let timeline = &state.timeline;
        let queued = self.queued.iter().filter_map(|&(call, fence)| call.first.zip(Some(fence)));
        let anywhere = timeline.streams().filter(|_| self.launched_unseen);
        let open_ended = (self.calling.and_then(|call| call.first).into_iter())
            .chain(anywhere.map(|stream| timeline.first_unseen(stream)));
        queued.chain(open_ended.map(|first| (first, timeline.now(first.stream)))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::backend::Operation::{AllGather, Receive};

    /// NCCL finishes a small send before the receive is made.
    #[test]
    fn calls_that_a_peer_made_before_it_left_can_still_be_made() {
        let departures = vec![(1, Tally { collectives: 0, transfers: 1 })];
        let watch = Watch { departures, ..Watch::default() };
        let (dtype, deadline) = (DType::U8, Duration::MAX);
        let call = |operation| Call { operation, dtype, count: 1, input: 0, output: 0, deadline };
        let [theirs, another] = [1, 2].map(|from| call(Receive { from }));
        assert_eq!(watch.outlasts_a_peer(&[theirs, another, another]), None);
        assert!(watch.outlasts_a_peer(&[theirs, theirs]).is_some());
        assert!(watch.outlasts_a_peer(&[call(AllGather)]).is_some());
    }
}
