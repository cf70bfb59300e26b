//! How the ranks of a communicator tell each other that it has failed.
//!
//! An aborted NCCL kernel stops copying but goes on signalling its peers, so their calls finish,
//! over garbage, and NCCL reports nothing. Two rules keep that from passing as success:
//!
//! - A rank aborts only [`QUIET`] after its notice has reached every peer's machine.
//! - A rank believes that a call has finished well only within [`LEASE`] of a look at the wires
//!   that found no notice.
//!
//! The watchdog keeps the lease fresh, so the usual check is one reading of the clock. Neither
//! rule needs a frozen peer to act: its lease lapses, and it looks before it believes anything.
//!
//! A rank may have calls on another communicator queued behind the failed ones. It then passes the
//! notice on, and says so. The garbage would outrun that, so everyone holds off for as long as word
//! comes back of the notice having gone further.

mod memory;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use memory::Inboxes;

use crate::{FailureCause, lock};

pub(crate) const LEASE: Duration = Duration::from_millis(50);
/// Longer than a lease, with time to spare for a notice that a peer passes on.
const QUIET: Duration = Duration::from_millis(100);
/// The same, while a peer has not answered or the notice is being passed on.
const LONG_QUIET: Duration = Duration::from_millis(400);
/// A machine that has been out of reach for this long is given up.
const SILENCE: Duration = Duration::from_secs(20);
/// The two ends of a broken wire give up at most this far apart.
const SILENCE_SKEW: Duration = Duration::from_secs(4);

/// The calls that one rank has made and that another takes part in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub collectives: u64,
    /// Sends and receives between the two.
    pub transfers: u64,
}

/// A rank's last word on a communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// It is about to abort, with calls unfinished, so its kernels may leave garbage.
    Failed {
        cause: FailureCause,
        /// The most communicators that it knows the failure to have crossed, one after another.
        depth: u64,
    },
    /// It aborts with no call unfinished.
    Quit(FailureCause),
    /// It has finished these calls, and makes no more.
    Left(Tally),
}

impl Notice {
    fn depth(&self) -> u64 {
        if let Self::Failed { depth, .. } = self { *depth } else { 0 }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Heard {
    /// About the communicator with this key.
    Notice(u64, Notice),
    /// The peer's end has closed.
    Closed,
    /// The peer's machine has been out of reach for [`SILENCE`].
    Lost,
}

/// One rank's connections to the others of a join. No method blocks.
pub(crate) trait Wires: Send {
    /// Ranks that are not ebbtide's have no wire.
    fn reaches(&self, rank: usize) -> bool;
    fn send(&mut self, to: usize, key: u64, notice: &Notice);
    /// Whether the peer's next look will find everything that it was sent.
    fn has_delivered(&self, to: usize) -> bool;
    /// What has come since the last call, and from whom.
    fn receive(&mut self) -> Vec<(usize, Heard)>;

    /// How long a look holds good.
    fn lease(&self) -> Duration {
        LEASE
    }
}

/// What a look found.
#[derive(Debug, Default)]
pub(crate) struct News {
    /// Calls that finish after the lease may be garbage.
    pub failure: Option<FailureCause>,
    /// Why a rank has died or quit, and when that was heard. Calls that still finish are good.
    pub loss: Option<(FailureCause, Instant)>,
    pub departures: Vec<(usize, Tally)>,
}

/// The wires of a join, which the communicators split from it share.
struct Switchboard {
    wires: Box<dyn Wires>,
    /// The wires that have ended, when, and whether they were lost.
    ended: BTreeMap<usize, (Instant, bool)>,
    /// By the key of an open communicator, then by wire.
    notices: HashMap<u64, BTreeMap<usize, Notice>>,
}

impl Switchboard {
    fn receive(&mut self) {
        for (from, heard) in self.wires.receive() {
            match heard {
                Heard::Notice(key, notice) => {
                    if let Some(notices) = self.notices.get_mut(&key) {
                        notices.insert(from, notice);
                    }
                }
                end => _ = self.ended.insert(from, (Instant::now(), end == Heard::Lost)),
            }
        }
    }
}

/// The other ranks of one communicator.
pub(crate) struct Peers {
    board: Arc<Mutex<Switchboard>>,
    key: u64,
    /// The wire to each rank, ours included.
    wires: Vec<usize>,
    rank: usize,
    splits: AtomicU64,
    opened: Instant,
    /// When the lease ends, in nanoseconds from `opened`.
    lease_end: AtomicU64,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// Kept, so that no later look renews the lease.
    failure: Option<FailureCause>,
    loss: Option<(FailureCause, Instant)>,
    /// When this rank first spoke, and the depth that it gave last.
    spoke: Option<(Instant, u64)>,
    /// That depth and the peers that had not answered, and since when both have been the same.
    quiet: Option<((u64, usize), Instant)>,
}

impl Peers {
    pub fn new(wires: Box<dyn Wires>, rank: usize, world: usize) -> Self {
        let board = Switchboard { wires, ended: BTreeMap::new(), notices: HashMap::new() };
        Self::open(Arc::new(Mutex::new(board)), 0, (0..world).collect(), rank)
    }

    fn open(board: Arc<Mutex<Switchboard>>, key: u64, wires: Vec<usize>, rank: usize) -> Self {
        lock(&board).notices.insert(key, BTreeMap::new());
        let (splits, lease_end, progress) = (0.into(), 0.into(), Mutex::default());
        Self { board, key, wires, rank, splits, opened: Instant::now(), lease_end, progress }
    }

    /// The peers of the next split, if `members` has this rank. Every rank calls it for every
    /// split, and before the split itself: a notice for an unknown key is dropped.
    pub fn split(&self, members: &[usize]) -> Option<Self> {
        let number = self.splits.fetch_add(1, Ordering::Relaxed) + 1;
        let key = (self.key.rotate_left(32) ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let rank = members.iter().position(|&member| member == self.rank)?;
        let wires = members.iter().map(|&member| self.wires[member]).collect();
        Some(Self::open(self.board.clone(), key, wires, rank))
    }

    /// Whether a call that has just been seen to finish is good, with no need to look.
    #[inline]
    pub fn has_lease(&self) -> bool {
        (self.opened.elapsed().as_nanos() as u64) < self.lease_end.load(Ordering::Acquire)
    }

    /// Reads the wires, and renews the lease if no peer has failed.
    pub fn look(&self) -> News {
        let (began, board) = (self.opened.elapsed(), &mut *lock(&self.board));
        board.receive();
        let (progress, mut departures) = (&mut *lock(&self.progress), Vec::new());
        let notices = &board.notices[&self.key];
        let rank_of = |wire: usize| self.wires.iter().position(|&known| known == wire);
        for (rank, notice) in notices.iter().filter_map(|(&wire, n)| Some((rank_of(wire)?, n))) {
            match notice {
                Notice::Failed { cause, .. } => {
                    progress.failure.get_or_insert_with(|| passed_on(rank, cause));
                }
                Notice::Quit(cause) => {
                    progress.loss.get_or_insert_with(|| (passed_on(rank, cause), Instant::now()));
                }
                Notice::Left(tally) => departures.push((rank, *tally)),
            }
        }
        let wordless = board.ended.iter().filter(|(wire, _)| !notices.contains_key(wire));
        for (rank, &(since, lost)) in wordless.filter_map(|(&wire, e)| Some((rank_of(wire)?, e))) {
            if lost {
                let message = format!("rank {rank} has been out of reach for {SILENCE:?}");
                progress.failure.get_or_insert(FailureCause::Transport(message));
            } else if !self.has_lease() {
                // There was time for it to abort, and a reset connection can lose its notice.
                progress.failure.get_or_insert(died(rank));
            } else {
                progress.loss.get_or_insert_with(|| (died(rank), since));
            }
        }
        if progress.failure.is_none() {
            let end = (began + board.wires.lease()).as_nanos() as u64;
            self.lease_end.fetch_max(end, Ordering::Release);
        }
        News { failure: progress.failure.clone(), loss: progress.loss.clone(), departures }
    }

    /// The greatest depth that a peer has given.
    pub fn depth(&self) -> u64 {
        lock(&self.board).notices[&self.key].values().map(Notice::depth).max().unwrap_or(0)
    }

    /// Sends each rank this one's last word. Only a greater depth is worth saying it again.
    pub fn tell(&self, notice_for: impl Fn(usize) -> Notice) {
        let (board, mut progress) = (&mut *lock(&self.board), lock(&self.progress));
        let depth = notice_for(self.rank).depth();
        progress.spoke = match progress.spoke {
            Some((_, told)) if told >= depth => return,
            spoke => Some((spoke.map_or_else(Instant::now, |(first, _)| first), depth)),
        };
        for (rank, &wire) in self.wires.iter().enumerate() {
            if rank != self.rank && board.wires.reaches(wire) {
                board.wires.send(wire, self.key, &notice_for(rank));
            }
        }
    }

    /// After [`Peers::tell`]: whether no peer can take what an abort leaves for a result.
    pub fn have_been_told(&self) -> bool {
        let board = &mut *lock(&self.board);
        board.receive();
        let (notices, mut progress) = (&board.notices[&self.key], lock(&self.progress));
        let (mut listening, mut unanswered) = (false, 0);
        for &wire in self.wires.iter().filter(|&&wire| wire != self.wires[self.rank]) {
            match (notices.get(&wire), board.ended.get(&wire)) {
                (Some(notice), _) => listening |= matches!(notice, Notice::Failed { .. }),
                // It cannot hear us, but will have given us up by then.
                (None, Some((since, true))) if since.elapsed() < SILENCE_SKEW => return false,
                (None, Some(_)) => {}
                (None, None) if !board.wires.reaches(wire) => {}
                (None, None) => {
                    let overdue =
                        progress.spoke.is_some_and(|(at, _)| at.elapsed() > SILENCE + SILENCE_SKEW);
                    if !board.wires.has_delivered(wire) && !overdue {
                        return false;
                    }
                    (listening, unanswered) = (true, unanswered + 1);
                }
            }
        }
        // A peer answers once it has passed the notice on, so each answer restarts the quiet time.
        let state = (progress.spoke.map_or(0, |(_, depth)| depth), unanswered);
        progress.quiet.take_if(|&mut (before, _)| before != state);
        let waited = progress.quiet.get_or_insert((state, Instant::now())).1.elapsed();
        !listening || waited >= if state == (0, 0) { QUIET } else { LONG_QUIET }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // On wires that stay open for other communicators, silence would not be taken for a death.
        self.tell(|_| Notice::Quit(FailureCause::Transport("it could not join".into())));
        lock(&self.board).notices.remove(&self.key);
    }
}

fn died(rank: usize) -> FailureCause {
    FailureCause::Transport(format!("rank {rank} has died"))
}

/// Ranks that disagree all say the same. Any other cause is the sender's own.
fn passed_on(from: usize, cause: &FailureCause) -> FailureCause {
    match cause {
        FailureCause::Mismatch(_) => cause.clone(),
        _ => FailureCause::Transport(format!("rank {from} reports: {cause}")),
    }
}
