//! The engine's side of a communicator: its calls, their deadlines and their failures.

mod calls;
mod health;
mod registration;
mod roster;
mod seen;
mod watchdog;

use std::sync::{Arc, Condvar};
use std::time::Duration;

pub(crate) use calls::Calls;
use ebbtide_core::Stamp;
pub(super) use health::Turn;
pub(crate) use health::Watchdog;
pub(super) use roster::{Communicators, in_a_lull};

use super::{Engine, State, StreamState};
use crate::Result;
use crate::backend::Link;
use crate::locks::{Rank, Ranked, Unlocked};
use crate::notices::Peers;

/// What communicator handles and graphs share. When the last goes, the link closes.
pub(crate) struct Member {
    pub watchdog: Arc<Watchdog>,
    pub stream: Arc<StreamState>,
}

impl Member {
    /// Puts a link that has just been joined under a watchdog.
    pub fn start(
        stream: Arc<StreamState>,
        link: Arc<dyn Link>,
        peers: Option<Peers>,
        rank: usize,
        world: usize,
    ) -> Result<Arc<Self>> {
        let engine = &stream.engine;
        let watchdog = Arc::new(Watchdog {
            engine: engine.clone(),
            link: Unlocked::new(link),
            peers,
            number: engine.communicators.next_number(),
            rank,
            world,
            decided: false.into(),
            turn: Ranked::new(Rank::Turn, ()),
            watch: Ranked::new(Rank::Watch, Default::default()),
            changed: Condvar::new(),
        });
        {
            let State { timeline, failures, .. } = &mut *engine.state();
            failures.note_joined(timeline, (rank, world));
        }
        watchdog.start()?;
        Ok(Arc::new(Self { watchdog, stream }))
    }

    pub(super) fn number(&self) -> u64 {
        self.watchdog.number
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.watchdog.begin_closing(true);
    }
}

impl Engine {
    /// As [`Engine::finishes`], but time behind a call with a longer deadline does not count. That
    /// call's watchdog bounds it, unless the application asked for no bound.
    pub(super) fn finishes_in_turn(&self, work: Stamp, timeout: Duration) -> Result<bool> {
        let longer_call = || self.communicators.longer_call_before(work, timeout);
        loop {
            if let Some(call) = longer_call() {
                self.finishes(call, timeout)?;
            } else if self.finishes(work, timeout)? {
                return Ok(true);
            } else if longer_call().is_none() {
                return Ok(false);
            }
        }
    }
}
