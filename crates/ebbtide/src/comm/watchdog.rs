//! A communicator's deadlines, failure and end, on a thread of its own.
//!
//! NCCL has no time-outs, so this thread watches the oldest unfinished call and aborts the link
//! when it is overdue or the transport has failed. The failure is always recorded *before* the
//! abort: whoever sees a call finish and then finds no failure knows that it succeeded.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use ebbtide_core::{CollectiveId, Stamp};

use crate::backend::Link;
use crate::background::{self, Teardown};
use crate::{CollectiveError, Error, FailureCause, Result, Runtime, lock};

const TICK: Duration = Duration::from_millis(10);
/// Younger calls are left alone: the allocator usually sees them finish by itself.
const POLL_AFTER: Duration = Duration::from_millis(50);
/// How long one look at the device may take while a task awaits a call.
const AWAITED_TICK: Duration = Duration::from_micros(200);

pub(super) struct Health {
    pub runtime: Runtime,
    pub link: Arc<dyn Link>,
    pub number: u64,
    pub rank: usize,
    pub world: usize,
    watch: Mutex<Watch>,
    changed: Condvar,
}

#[derive(Default)]
struct Watch {
    /// Calls on the device, oldest first, and since when each has had its turn.
    queued: VecDeque<(CollectiveId, Stamp, Instant)>,
    /// A call that a thread is still making; it can block on a peer.
    calling: Option<(CollectiveId, Instant)>,
    last_sequence: u64,
    /// The first call that did not succeed.
    failure: Option<(u64, Error)>,
    wakers: Vec<(Stamp, Waker)>,
    closing: Option<Closing>,
    closed: Option<Result<()>>,
}

struct Closing {
    since: Instant,
    abandoned: bool,
    _teardown: Teardown,
}

impl Health {
    pub fn start(
        runtime: &Runtime,
        link: Arc<dyn Link>,
        rank: usize,
        world: usize,
    ) -> Result<Arc<Self>> {
        let made = &runtime.shared.communicators_made;
        let number = made.fetch_add(1, Ordering::Relaxed) + 1;
        let (runtime, watch, changed) = (runtime.clone(), Mutex::default(), Condvar::new());
        let health = Arc::new(Self { runtime, link, number, rank, world, watch, changed });
        let watched = health.clone();
        let started = background::spawn("watchdog", move || {
            watched.runtime.shared.state().failures.watchdogs += 1;
            let closing = watched.run();
            watched.runtime.shared.state().failures.watchdogs -= 1;
            // This may be the runtime's last handle, whose teardown the exit must wait for too.
            drop(watched);
            drop(closing);
        });
        started.inspect_err(|_| health.link.abort()).map(|()| health)
    }

    /// Fails if this call, or with `u64::MAX` any call, is known not to have succeeded.
    pub fn check(&self, sequence: u64) -> Result<()> {
        if self.runtime.shared.has_failures() { lock(&self.watch).check(sequence) } else { Ok(()) }
    }

    /// Fails unless the link can take more work.
    pub fn check_open(&self) -> Result<()> {
        lock(&self.watch).check_open()
    }

    /// Starts the deadline of a call. One of our own shares the next call's number.
    pub fn begin_call(&self, operation: &'static str, numbered: bool) -> Result<CollectiveId> {
        let mut watch = lock(&self.watch);
        watch.check_open()?;
        let id = CollectiveId::new(self.number, operation, watch.last_sequence + 1);
        watch.last_sequence += u64::from(numbered);
        watch.calling = Some((id, Instant::now()));
        Ok(id)
    }

    /// Ends the call begun last, which left `work` on the device.
    pub fn end_call(&self, work: Option<Stamp>) -> Result<()> {
        let mut watch = lock(&self.watch);
        let call = watch.calling.take();
        match (call, work) {
            (Some(_), Some(work)) if watch.failure.is_some() => self.spoil([work]),
            (Some((id, since)), Some(work)) => watch.queued.push_back((id, work, since)),
            _ => {}
        }
        watch.check(u64::MAX)
    }

    /// Watches work that is on the device already and contains this link's calls.
    pub fn watch(&self, operation: &'static str, work: Stamp) -> Result<CollectiveId> {
        let mut watch = lock(&self.watch);
        watch.last_sequence += 1;
        let id = CollectiveId::new(self.number, operation, watch.last_sequence);
        watch.queued.push_back((id, work, Instant::now()));
        watch.check_open().inspect_err(|_| self.spoil([work])).map(|()| id)
    }

    pub fn wake_after(&self, work: Stamp, waker: &Waker) {
        let mut watch = lock(&self.watch);
        if watch.failure.is_some() || watch.closed.is_some() {
            drop(watch);
            return waker.wake_by_ref();
        }
        if !watch.wakers.iter().any(|(known, other)| *known == work && other.will_wake(waker)) {
            watch.wakers.push((work, waker.clone()));
        }
        self.changed.notify_all();
    }

    /// Fails the communicator, unless it has failed already, and returns the failure in force.
    /// The watchdog then aborts the link.
    pub fn fail(&self, cause: FailureCause) -> Error {
        // Calls that have finished by now have succeeded.
        self.poll_oldest(Duration::ZERO, Duration::ZERO);
        let mut watch = lock(&self.watch);
        if let Some((_, error)) = &watch.failure {
            return error.clone();
        }
        let next = CollectiveId::new(self.number, "the next call", watch.last_sequence + 1);
        // A launch on another thread can be queued ahead of an earlier call.
        let unfinished =
            watch.queued.iter().map(|call| call.0).chain(watch.calling.map(|call| call.0));
        let first = unfinished.min_by_key(|id| id.sequence).unwrap_or(next);
        let CollectiveId { operation, sequence, .. } = first;
        let (rank, world) = (self.rank, self.world);
        let error = Error::Collective(Box::new(CollectiveError {
            rank,
            world,
            operation,
            sequence,
            cause,
        }));
        tracing::error!("{error}");
        let abandoned = watch.closing.as_ref().is_some_and(|closing| closing.abandoned);
        self.runtime.shared.any_failure.store(true, Ordering::Release);
        self.runtime.shared.state().failures.add(first, error.clone(), abandoned);
        self.spoil(watch.queued.iter().map(|&(_, work, _)| work));
        watch.failure = Some((sequence, error.clone()));
        self.changed.notify_all();
        error
    }

    fn spoil(&self, work: impl IntoIterator<Item = Stamp>) {
        let state = &mut *self.runtime.shared.state();
        work.into_iter()
            .for_each(|work| state.failures.spoil(&state.heap.timeline, self.number, work));
    }

    /// Tells the watchdog to free the link once its calls have finished.
    pub fn begin_closing(&self, abandoned: bool) {
        let mut watch = lock(&self.watch);
        if abandoned && watch.failure.is_some() {
            self.runtime.shared.state().failures.acknowledge(Some(self.number));
        }
        if watch.closed.is_none() && watch.closing.is_none() {
            let (since, _teardown) = (Instant::now(), Teardown::begin());
            watch.closing = Some(Closing { since, abandoned, _teardown });
        }
        self.changed.notify_all();
    }

    pub fn wait_until_closed(&self) -> Result<()> {
        // Calls get the deadline to finish, and the link gets it again to close.
        let patience = 2 * self.runtime.settings().shutdown_deadline + Duration::from_secs(1);
        let waited =
            self.changed.wait_timeout_while(lock(&self.watch), patience, |w| w.closed.is_none());
        let closed = waited.unwrap_or_else(PoisonError::into_inner).0.closed.clone();
        closed.unwrap_or(Err(Error::Timeout { what: "a communicator's shutdown", after: patience }))
    }

    fn run(&self) -> Option<Closing> {
        let shutdown_deadline = self.runtime.settings().shutdown_deadline;
        let mut teardown = None;
        let outcome = loop {
            let watch = self.pause();
            if let Some((_, error)) = &watch.failure {
                let error = error.clone();
                drop(watch);
                teardown = Some(Teardown::begin());
                self.wake(true);
                self.link.abort();
                break Err(error);
            }
            if watch.closing.is_some() && watch.oldest().is_none() {
                drop(watch);
                break self.link.close(shutdown_deadline);
            }
            let closing = watch.closing.as_ref().map(|closing| closing.since);
            let urgent = closing.is_some() || !watch.wakers.is_empty();
            drop(watch);
            match urgent {
                true => self.poll_oldest(Duration::ZERO, AWAITED_TICK),
                false => self.poll_oldest(POLL_AFTER, Duration::ZERO),
            }
            self.wake(false);
            if let Some(cause) = self.diagnose(closing) {
                self.fail(cause);
            }
        };
        let mut watch = lock(&self.watch);
        watch.closed = Some(outcome);
        let closing = watch.closing.take();
        drop((watch, teardown));
        self.changed.notify_all();
        self.wake(true);
        closing
    }

    fn pause(&self) -> MutexGuard<'_, Watch> {
        let watch = lock(&self.watch);
        let busy = watch.failure.is_some() || watch.closing.is_some() || !watch.wakers.is_empty();
        let pause = if busy { AWAITED_TICK / 4 } else { TICK };
        self.changed.wait_timeout(watch, pause).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Why the oldest call will never finish, if that is so.
    fn diagnose(&self, closing: Option<Instant>) -> Option<FailureCause> {
        let settings = self.runtime.settings();
        let (oldest, since) = lock(&self.watch).oldest()?;
        let cause = if let Some(fault) = self.link.fault() {
            FailureCause::Transport(fault)
        } else if since.elapsed() > settings.deadline {
            FailureCause::Deadline(settings.deadline)
        } else if closing.is_some_and(|since| since.elapsed() > settings.shutdown_deadline) {
            FailureCause::Deadline(settings.shutdown_deadline)
        } else {
            return None;
        };
        // One last look: a peer that has left may have done its part first.
        self.poll_oldest(Duration::ZERO, TICK);
        (lock(&self.watch).oldest()? == (oldest, since)).then_some(cause)
    }

    /// Forgets the calls that have finished, asking the device if the oldest has reached `age`.
    fn poll_oldest(&self, age: Duration, patience: Duration) {
        let shared = &self.runtime.shared;
        while let Some((work, since)) = self.forget_seen() {
            if since.elapsed() < age || !matches!(shared.finishes(work, patience), Ok(true)) {
                break;
            }
            // A failure to ask shows up at the next round, or at the deadline.
            let _ = shared.poll_stream(work.stream);
        }
    }

    /// Returns the oldest call that is left.
    fn forget_seen(&self) -> Option<(Stamp, Instant)> {
        let mut watch = lock(&self.watch);
        let state = self.runtime.shared.state();
        let queued = &mut watch.queued;
        let seen = queued.iter().take_while(|(_, work, _)| state.heap.timeline.seen(*work)).count();
        drop(state);
        queued.drain(..seen);
        let (_, work, since) = queued.front_mut()?;
        if seen > 0 {
            *since = Instant::now();
        }
        Some((*work, *since))
    }

    fn wake(&self, all: bool) {
        let mut watch = lock(&self.watch);
        if watch.wakers.is_empty() {
            return;
        }
        let state = self.runtime.shared.state();
        let due = watch.wakers.extract_if(.., |(work, _)| all || state.heap.timeline.seen(*work));
        let due: Vec<_> = due.collect();
        drop((state, watch));
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

impl Watch {
    fn check_open(&self) -> Result<()> {
        self.check(u64::MAX)?;
        if self.closing.is_some() || self.closed.is_some() {
            return Err(Error::Unavailable("the communicator has been shut down".into()));
        }
        Ok(())
    }

    fn check(&self, sequence: u64) -> Result<()> {
        match &self.failure {
            Some((first, error)) if *first <= sequence => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn oldest(&self) -> Option<(CollectiveId, Instant)> {
        self.queued.front().map(|&(id, _, since)| (id, since)).or(self.calling)
    }
}
