//! A runtime's open communicators, and what must happen to them together.
//!
//! One communicator's garbage can be another's input, with the call already queued. So a failure
//! takes such communicators with it, and no link is aborted until all their peers know.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use ebbtide_core::Stamp;

use super::health::Watchdog;
use crate::locks::{Rank, Ranked};
use crate::notices::Peers;
use crate::{Error, FailureCause, lock};

/// Those of every runtime, each with the process that made it: a forked child inherits the list.
static EVERY_OPEN: Ranked<Vec<(u32, Weak<Watchdog>)>> = Ranked::new(Rank::Leaf, Vec::new());

pub(in crate::engine) struct Communicators {
    /// Those that have failed are in the order of their failures. It is locked while one spreads.
    open: Ranked<Vec<Arc<Watchdog>>>,
    made: AtomicU64,
    /// A call has had a deadline of its own.
    pub(super) deadlines_differ: AtomicBool,
}

impl Default for Communicators {
    fn default() -> Self {
        Self {
            open: Ranked::new(Rank::Roster, Vec::new()),
            made: 0.into(),
            deadlines_differ: false.into(),
        }
    }
}

impl Communicators {
    pub(super) fn next_number(&self) -> u64 {
        self.made.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(super) fn add(&self, watchdog: &Arc<Watchdog>) {
        watchdog.engine.state().failures.at_risk.push(watchdog.number);
        lock(&self.open).push(watchdog.clone());
        lock(&EVERY_OPEN).push((std::process::id(), Arc::downgrade(watchdog)));
        if watchdog.peers.is_some() {
            say_goodbye_at_exit();
        }
    }

    pub(super) fn remove(&self, watchdog: &Arc<Watchdog>) {
        lock(&self.open).retain(|other| !Arc::ptr_eq(other, watchdog));
        lock(&EVERY_OPEN).retain(|(_, other)| other.as_ptr() != Arc::as_ptr(watchdog));
        watchdog.engine.state().failures.at_risk.retain(|&number| number != watchdog.number);
    }

    pub fn any_open(&self) -> bool {
        !lock(&self.open).is_empty()
    }

    /// The fence of an unfinished call that `work` follows, whose deadline is over `deadline`.
    pub(super) fn longer_call_before(&self, work: Stamp, deadline: Duration) -> Option<Stamp> {
        if !self.deadlines_differ.load(Ordering::Acquire) {
            return None;
        }
        lock(&self.open).iter().find_map(|watchdog| watchdog.longer_call_before(work, deadline))
    }

    /// Records any failure that could have made work finish over garbage by now.
    #[inline]
    pub fn heed_peers(&self) {
        let must_look = |watchdog: &&Arc<Watchdog>| {
            let lapsed = watchdog.peers.as_ref().is_some_and(|peers| !peers.has_lease());
            lapsed && !watchdog.decided.load(Ordering::Acquire)
        };
        let lapsed: Vec<_> = lock(&self.open).iter().filter(must_look).cloned().collect();
        for watchdog in lapsed {
            if let Some(cause) = watchdog.peers.as_ref().and_then(|peers| peers.look().failure) {
                self.fail(&watchdog, cause);
            }
        }
    }

    /// Fails `first` and all that depend on its work, and returns its failure.
    pub(super) fn fail(&self, first: &Watchdog, cause: FailureCause) -> Error {
        let mut open = lock(&self.open);
        let newest = self.made.load(Ordering::Relaxed);
        let (error, reach) = first.record_failure(cause, newest);
        let mut failed = Vec::from_iter(reach.map(|reach| (first.number, reach)));
        let is_news = !failed.is_empty();
        while let Some((number, reach)) = failed.pop() {
            open.sort_by_key(|watchdog| watchdog.number == number);
            for watchdog in open.iter().filter(|watchdog| watchdog.follows_failed_work(&reach)) {
                let cause = format!("it depends on another communicator, where {error}");
                let (_, reach) = watchdog.record_failure(FailureCause::Transport(cause), newest);
                failed.extend(reach.map(|reach| (watchdog.number, reach)));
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
        let with_failure = |watchdog: &Arc<Watchdog>| {
            lock(&watchdog.watch).failure.as_ref().map(|failure| (watchdog.clone(), failure.busy))
        };
        let failed: Vec<_> = lock(&self.open).iter().rev().filter_map(with_failure).collect();
        let peers = || failed.iter().filter_map(|(watchdog, _)| watchdog.peers.as_ref());
        let heard = || peers().map(Peers::depth).max().unwrap_or(0);
        let busy = failed.iter().filter(|&&(_, busy)| busy).count();
        let ours = heard() + u64::from(busy > 1);
        loop {
            let depth = heard().max(ours);
            failed.iter().for_each(|(watchdog, _)| watchdog.say_last_word(depth));
            // Each is asked in every round, so that their waits run at the same time.
            let untold = peers().filter(|peers| !peers.have_been_told()).count();
            if busy == 0 || (untold == 0 && heard() <= depth) {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        failed.iter().for_each(|(watchdog, _)| watchdog.link.interrupt());
    }
}

fn of_this_process(open: &[(u32, Weak<Watchdog>)]) -> impl Iterator<Item = Arc<Watchdog>> {
    let ours = open.iter().filter(|(process, _)| *process == std::process::id());
    ours.filter_map(|(_, watchdog)| watchdog.upgrade())
}

/// Runs `work` if no unfinished call in this context may be waiting for this process, and says
/// whether it did. No open communicator can begin a call meanwhile.
///
/// Any send or receive may be. So may any call beside another runtime, which could be its peer.
pub(in crate::engine) fn in_a_lull(context: usize, work: impl FnOnce()) -> bool {
    let every = lock(&EVERY_OPEN).clone();
    let is_there = |watchdog: &Arc<Watchdog>| watchdog.engine.backend.context_id() == context;
    let open: Vec<_> = of_this_process(&every).filter(is_there).collect();
    let is_shared = open.iter().any(|watchdog| !Arc::ptr_eq(&watchdog.engine, &open[0].engine));
    let may_be_waiting = |watchdog: &&Arc<Watchdog>| {
        let watch = lock(&watchdog.watch);
        if is_shared { watch.oldest().is_some() } else { watch.has_unfinished_transfer() }
    };
    for watchdog in open.iter().filter(may_be_waiting) {
        watchdog.poll_oldest(Duration::ZERO, Duration::ZERO);
    }
    let turns: Option<Vec<_>> = open.iter().map(|watchdog| watchdog.turn.try_lock()).collect();
    let is_lull = turns.is_some() && !open.iter().any(|watchdog| may_be_waiting(&watchdog));
    is_lull.then(work).is_some()
}

/// A program may exit with a communicator open and its work done. That is no death.
fn say_goodbye_at_exit() {
    extern "C" fn at_exit() {
        // In a forked child, a thread that does not exist there may hold the lock.
        let Some(open) = EVERY_OPEN.try_lock().map(|open| open.clone()) else { return };
        for watchdog in of_this_process(&open) {
            if watchdog.peers.is_some() {
                watchdog.poll_oldest(Duration::ZERO, Duration::ZERO);
                watchdog.say_last_word(0);
            }
            // The last handle would tear the runtime down, which is too late now.
            std::mem::forget(watchdog);
        }
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}
