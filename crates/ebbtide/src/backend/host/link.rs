//! A communicator's end on the host, failing the way NCCL does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use super::Transport;
use super::collectives::{self, Exchange, Lane, Peers};
use super::threads::Threads;
use super::worker::Worker;
use crate::backend::monitor::Monitor;
use crate::backend::{Call, Joined, Link, Opaque, RawStream};
use crate::{Error, Result};

const LANES: u16 = Lane::ALL.len() as u16;

/// The greatest tag that every MPI allows.
const LAST_CHANNEL: u16 = 32_767;

/// Groups take numbered turns, which keeps them in order across streams.
#[derive(Default)]
struct Turns {
    issued: u64,
    finished: u64,
    fault: Option<String>,
    ended: bool,
}

struct Shared {
    peers: Peers,
    turns: Monitor<Turns>,
}

struct HostLink {
    shared: Arc<Shared>,
    /// The first channel that no link over this transport has had.
    unused_channel: Arc<AtomicU16>,
}

/// A link between all of the transport's ranks.
pub(crate) fn link_over(transport: Arc<dyn Transport>) -> Result<Arc<dyn Link>> {
    let (rank, world) = (transport.rank(), transport.world());
    if rank >= world {
        return Err(Error::InvalidArgument(format!(
            "the transport's rank {rank} is not in its world of {world}"
        )));
    }
    Ok(HostLink::over(transport, false))
}

pub(super) fn between_threads(threads: Threads) -> Joined {
    Joined { wires: Some(threads.wires()), link: HostLink::over(Arc::new(threads), true) }
}

fn failed(call: &'static str, message: impl Into<String>) -> Error {
    Error::Driver { call, code: -1, message: message.into() }
}

impl Shared {
    fn has_ended(&self) -> bool {
        self.turns.lock().ended
    }

    fn run(&self, turn: u64, calls: &[Call]) {
        let ended = self.turns.wait(|t| t.ended || t.finished == turn).ended;
        if ended && !self.peers.sends_after_abort {
            return;
        }
        // SAFETY: the runtime keeps the calls' memory mapped, and orders every conflicting use
        // before or after this point of the stream.
        let run = || unsafe { collectives::run(&self.peers, calls, &|| self.has_ended()) };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        match outcome.unwrap_or_else(|_| Err("the transport panicked".into())) {
            Ok(()) => self.turns.update(|turns| turns.finished += 1),
            Err(_) if self.has_ended() => {}
            Err(fault) => {
                self.turns.lock().fault = Some(fault);
                // Finishing would pass for success.
                drop(self.turns.wait(|turns| turns.ended));
            }
        }
    }
}

impl HostLink {
    fn over(transport: Arc<dyn Transport>, sends_after_abort: bool) -> Arc<dyn Link> {
        let (rank, members) = (transport.rank(), (0..transport.world()).collect());
        let peers = Peers { transport, members, rank, first_channel: 0, sends_after_abort };
        Self::between(peers, Arc::new(AtomicU16::new(LANES)))
    }

    fn between(peers: Peers, unused_channel: Arc<AtomicU16>) -> Arc<dyn Link> {
        let turns = Monitor::default();
        Arc::new(Self { shared: Arc::new(Shared { peers, turns }), unused_channel })
    }

    fn check_open(&self, call: &'static str) -> Result<()> {
        match self.shared.has_ended() {
            true => Err(failed(call, "the communicator has been closed")),
            false => Ok(()),
        }
    }

    /// The first channel that is unused on every rank.
    fn agree_on_channel(&self, timeout: Duration) -> Result<u16> {
        let (peers, start) = (&self.shared.peers, Instant::now());
        let exchange = Exchange {
            peers,
            lane: Lane::Split,
            total: size_of::<u16>(),
            interrupted: &|| start.elapsed() > timeout || self.shared.has_ended(),
        };
        let ours = self.unused_channel.load(Ordering::Relaxed);
        let agree = || {
            let (mut agreed, mut theirs) = (ours, [0; 2]);
            for peer in peers.others() {
                exchange.send(peer, &ours.to_le_bytes())?;
            }
            for peer in peers.others() {
                exchange.receive(peer, &mut theirs)?;
                agreed = agreed.max(u16::from_le_bytes(theirs));
            }
            peers.others().try_for_each(|peer| exchange.flush(peer))?;
            Ok(agreed)
        };
        let agreed = agree().map_err(|message: String| match start.elapsed() > timeout {
            true => Error::Timeout { what: "splitting the communicator", after: timeout },
            false => failed("split", message),
        })?;
        if agreed > LAST_CHANNEL - LANES {
            return Err(Error::Unsupported(format!(
                "a host communicator and its parts can be split {} times in all",
                LAST_CHANNEL / LANES - 1
            )));
        }
        if self.unused_channel.fetch_max(agreed + LANES, Ordering::Relaxed) > agreed {
            return Err(failed("split", "another split ran at the same time"));
        }
        Ok(agreed)
    }
}

impl Link for HostLink {
    fn submit(&self, stream: RawStream, calls: &[Call], _new: bool) -> Result<()> {
        self.check_open("a collective")?;
        let (shared, calls) = (Arc::clone(&self.shared), Arc::<[Call]>::from(calls));
        Worker::of(stream)?.submit(Box::new(move || {
            let (shared, calls) = (Arc::clone(&shared), Arc::clone(&calls));
            let turn = {
                let mut turns = shared.turns.lock();
                turns.issued += 1;
                turns.issued - 1
            };
            Box::new(move || {
                shared.run(turn, &calls);
                Ok(())
            })
        }));
        Ok(())
    }

    fn fault(&self) -> Option<String> {
        self.shared.turns.lock().fault.clone()
    }

    fn interrupt(&self) {
        let Shared { peers, turns } = &*self.shared;
        if !turns.update(|turns| std::mem::replace(&mut turns.ended, true)) {
            for lane in Lane::ALL {
                peers.transport.hang_up(peers.channel(lane));
            }
        }
    }

    fn close(&self, timeout: Duration) -> Result<()> {
        let is_idle = |turns: &Turns| turns.ended || turns.finished == turns.issued;
        let drained = is_idle(&self.shared.turns.wait_for(timeout, is_idle));
        self.abort();
        drained
            .then_some(())
            .ok_or(Error::Timeout { what: "closing the communicator", after: timeout })
    }

    fn split(&self, members: &[usize], timeout: Duration) -> Result<Option<Arc<dyn Link>>> {
        self.check_open("split")?;
        let first_channel = self.agree_on_channel(timeout)?;
        let parent = &self.shared.peers;
        let rank = members.iter().position(|&member| member == parent.rank);
        Ok(rank.map(|rank| {
            let peers = Peers {
                transport: Arc::clone(&parent.transport),
                members: members.iter().map(|&m| parent.members[m]).collect(),
                rank,
                first_channel,
                sends_after_abort: parent.sends_after_abort,
            };
            Self::between(peers, Arc::clone(&self.unused_channel))
        }))
    }

    /// Messages are copied from wherever they lie, so there is nothing to set up.
    fn register(&self, _address: u64, _bytes: u64, _window: bool) -> Result<Opaque> {
        self.check_open("registering memory")?;
        Ok(Box::new(()))
    }
}

impl Drop for HostLink {
    fn drop(&mut self) {
        self.abort();
    }
}
