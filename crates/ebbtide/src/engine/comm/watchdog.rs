//! A communicator's deadlines and its end, on a thread of its own.
//!
//! NCCL has no time-outs, and on most transports no word of a peer's death. So this thread listens
//! to the peers and watches the oldest unfinished call, and it alone aborts or closes the link.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::health::{Closing, Watch, Watchdog};
use crate::background::{self, Teardown};
use crate::locks::Guard;
use crate::notices::News;
use crate::{FailureCause, Result, lock};

/// A fraction of the peers' lease.
const TICK: Duration = Duration::from_millis(10);
/// Younger calls are left alone: the allocator usually sees them finish by itself.
const POLL_AFTER: Duration = Duration::from_millis(50);
/// How long one look at the device may take while a task awaits a call.
const AWAITED_TICK: Duration = Duration::from_micros(200);
/// The pause between looks once every task has awaited for `IDLE_AFTER`, as a call with no deadline
/// may for hours.
const IDLE_TICK: Duration = Duration::from_millis(1);
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// How long calls get to finish after a peer has died or quit, as it may have done its part.
const AFTER_LOSS: Duration = Duration::from_millis(100);
/// The longest that a rank which leaves waits for its peers to hear of it.
const GOODBYE: Duration = Duration::from_millis(500);

impl Watch {
    fn is_idling(&self) -> bool {
        let is_ending = self.failure.is_some() || self.closing.is_some();
        !is_ending && self.awaited_since.is_some_and(|since| since.elapsed() > IDLE_AFTER)
    }
}

impl Watchdog {
    pub(super) fn start(self: &Arc<Self>) -> Result<()> {
        let (communicators, watched) = (&self.engine.communicators, self.clone());
        communicators.add(self);
        let started = background::spawn("watchdog", move || {
            let closing = watched.run();
            // This may be the runtime's last handle, whose teardown the exit must wait for too.
            drop(watched);
            drop(closing);
        });
        started.inspect_err(|_| {
            communicators.remove(self);
            self.link.abort();
        })
    }

    fn run(self: &Arc<Self>) -> Option<Closing> {
        let mut teardown = None;
        let outcome = loop {
            let watch = self.pause();
            if let Some(failure) = watch.failure.clone() {
                drop(watch);
                teardown = Some(Teardown::begin());
                self.abort_link();
                break Err(failure.error);
            }
            if watch.closing.is_some() && watch.oldest().is_none() {
                self.decided.store(true, Ordering::Release);
                drop(watch);
                self.say_goodbye();
                break self.link.close(self.engine.settings.shutdown_deadline);
            }
            let closing = watch.closing.as_ref().map(|closing| closing.since);
            let urgent = closing.is_some() || !watch.wakers.is_empty();
            let look = if watch.is_idling() { Duration::from_micros(1) } else { AWAITED_TICK };
            drop(watch);
            match urgent {
                true => self.poll_oldest(Duration::ZERO, look),
                false => self.poll_oldest(POLL_AFTER, Duration::ZERO),
            }
            self.wake(false);
            if let Some(cause) = self.listen().or_else(|| self.diagnose(closing)) {
                self.fail(cause);
            }
            self.deregister_dropped_pools();
        };
        self.engine.communicators.remove(self);
        let registered = std::mem::take(&mut lock(&self.watch).registered);
        drop(registered);
        let mut watch = lock(&self.watch);
        watch.closed = Some(outcome);
        let closing = watch.closing.take();
        drop((watch, teardown));
        self.changed.notify_all();
        self.wake(true);
        closing
    }

    /// Gives the peers time to hear it, or to stop a call that they have made in vain.
    fn say_goodbye(&self) {
        self.say_last_word(0);
        let began = Instant::now();
        while self.peers.as_ref().is_some_and(|peers| !peers.have_been_told())
            && began.elapsed() < GOODBYE
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn abort_link(&self) {
        self.wake(true);
        self.engine.communicators.stop_failed();
        // Ending a registration frees memory that our own queued kernels read.
        if !lock(&self.watch).registered.is_empty() {
            self.poll_oldest(Duration::ZERO, self.engine.settings.deadline);
        }
        self.link.abort();
    }

    fn pause(&self) -> Guard<'_, Watch> {
        let watch = lock(&self.watch);
        let busy = watch.failure.is_some() || watch.closing.is_some() || !watch.wakers.is_empty();
        let pause = match busy {
            true if watch.is_idling() => IDLE_TICK,
            true => AWAITED_TICK / 4,
            false => TICK,
        };
        watch.wait(&self.changed, pause)
    }

    /// What the peers have said or done that fails the communicator, if anything.
    fn listen(&self) -> Option<FailureCause> {
        let News { failure, loss, departures } = self.peers.as_ref()?.look();
        if failure.is_some() {
            return failure;
        }
        let mut watch = lock(&self.watch);
        watch.departures = departures;
        let idle = watch.oldest().is_none();
        if let Some((cause, _)) = loss.filter(|(_, since)| idle || since.elapsed() > AFTER_LOSS) {
            return Some(cause);
        }
        watch.outlasts_a_peer(&[])
    }

    /// Why the oldest call will never finish, if that is so.
    fn diagnose(&self, closing: Option<Instant>) -> Option<FailureCause> {
        let settings = &self.engine.settings;
        self.allow_for_longer_calls();
        let oldest @ (_, since, deadline) = lock(&self.watch).oldest()?;
        let cause = if let Some(fault) = self.link.fault() {
            FailureCause::Transport(fault)
        } else if since.elapsed() > deadline {
            FailureCause::Deadline(deadline)
        } else if closing.is_some_and(|since| since.elapsed() > settings.shutdown_deadline) {
            FailureCause::Deadline(settings.shutdown_deadline)
        } else {
            return None;
        };
        // One last look: a peer that has left may have done its part first.
        self.poll_oldest(Duration::ZERO, TICK);
        (lock(&self.watch).oldest()? == oldest).then_some(cause)
    }

    fn wake(&self, all: bool) {
        let mut watch = lock(&self.watch);
        if watch.wakers.is_empty() {
            return;
        }
        let state = self.engine.state();
        let due = watch.wakers.extract_if(.., |(work, _)| all || state.timeline.seen(*work));
        let due: Vec<_> = due.collect();
        drop((state, watch));
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
