//! A runtime's open communicators, and what must happen to them together.
//!
//! One communicator's garbage can be another's input, with the call already queued. So a failure
//! takes such communicators with it, and no link is aborted until all their peers know.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use super::health::Health;
use crate::notices::Peers;
use crate::{Error, FailureCause, lock};

/// Those of every runtime, each with the process that made it: a forked child inherits the list.
static EVERY_OPEN: Mutex<Vec<(u32, Weak<Health>)>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(crate) struct Communicators {
    /// Those that have failed are in the order of their failures. It is locked while one spreads.
    open: Mutex<Vec<Arc<Health>>>,
    made: AtomicU64,
}

impl Communicators {
    pub(super) fn next_number(&self) -> u64 {
        self.made.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(super) fn add(&self, health: &Arc<Health>) {
        health.runtime.shared.state().failures.at_risk.push(health.number);
        lock(&self.open).push(health.clone());
        if health.peers.is_some() {
            say_goodbye_at_exit(health);
        }
    }

    pub(super) fn remove(&self, health: &Arc<Health>) {
        lock(&self.open).retain(|other| !Arc::ptr_eq(other, health));
        lock(&EVERY_OPEN).retain(|(_, other)| other.as_ptr() != Arc::as_ptr(health));
        health.runtime.shared.state().failures.at_risk.retain(|&number| number != health.number);
    }

    pub fn any_open(&self) -> bool {
        !lock(&self.open).is_empty()
    }

    /// Records any failure that could have made work finish over garbage by now.
    #[inline]
    pub fn heed_peers(&self) {
        let must_look = |health: &&Arc<Health>| {
            let lapsed = health.peers.as_ref().is_some_and(|peers| !peers.has_lease());
            lapsed && !health.decided.load(Ordering::Acquire)
        };
        let lapsed: Vec<_> = lock(&self.open).iter().filter(must_look).cloned().collect();
        for health in lapsed {
            if let Some(cause) = health.peers.as_ref().and_then(|peers| peers.look().failure) {
                self.fail(&health, cause);
            }
        }
    }

    /// Fails `first` and all that it spoils, and returns its failure.
    pub(super) fn fail(&self, first: &Health, cause: FailureCause) -> Error {
        let mut open = lock(&self.open);
        let newest = self.made.load(Ordering::Relaxed);
        let (error, reach) = first.record_failure(cause, newest);
        let mut failed = Vec::from_iter(reach.map(|reach| (first.number, reach)));
        let is_news = !failed.is_empty();
        while let Some((number, reach)) = failed.pop() {
            open.sort_by_key(|health| health.number == number);
            for health in open.iter().filter(|health| health.is_spoilt_by(&reach)) {
                let cause = format!("it depends on another communicator, where {error}");
                let (_, reach) = health.record_failure(FailureCause::Transport(cause), newest);
                failed.extend(reach.map(|reach| (health.number, reach)));
            }
        }
        drop(open);
        if is_news {
            tracing::error!("{error}");
        }
        error
    }

    /// Stops the calls of every communicator that has failed, once no peer can take what that
    /// leaves for a result. Those that failed last come first, since they wait for the others.
    pub(super) fn stop_failed(&self) {
        let with_failure = |health: &Arc<Health>| {
            lock(&health.watch).failure.as_ref().map(|failure| (health.clone(), failure.busy))
        };
        let failed: Vec<_> = lock(&self.open).iter().rev().filter_map(with_failure).collect();
        let peers = || failed.iter().filter_map(|(health, _)| health.peers.as_ref());
        let heard = || peers().map(Peers::depth).max().unwrap_or(0);
        let busy = failed.iter().filter(|&&(_, busy)| busy).count();
        let ours = heard() + u64::from(busy > 1);
        loop {
            let depth = heard().max(ours);
            failed.iter().for_each(|(health, _)| health.say_last_word(depth));
            // Each is asked in every round, so that their waits run at the same time.
            let untold = peers().filter(|peers| !peers.have_been_told()).count();
            if busy == 0 || (untold == 0 && heard() <= depth) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        failed.iter().for_each(|(health, _)| health.link.interrupt());
    }
}

/// A program may exit with a communicator open and its work done. That is no death.
fn say_goodbye_at_exit(health: &Arc<Health>) {
    extern "C" fn at_exit() {
        // In a forked child, a thread that does not exist there may hold the lock.
        let Ok(open) = EVERY_OPEN.try_lock().map(|open| open.clone()) else { return };
        let ours = open.iter().filter(|(process, _)| *process == std::process::id());
        for health in ours.filter_map(|(_, health)| health.upgrade()) {
            health.poll_oldest(Duration::ZERO, Duration::ZERO);
            health.say_last_word(0);
            // The last handle would tear the runtime down, which is too late now.
            std::mem::forget(health);
        }
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    lock(&EVERY_OPEN).push((std::process::id(), Arc::downgrade(health)));
}
