//! Returning pages and addresses to the driver.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Engine;
use crate::{Result, Trimmed};

/// How long a trim waits for work. Even on an idle stream, a new fence takes a moment to fire.
pub(super) const GRACE: Duration = Duration::from_millis(10);

/// How long a sweep waits for a dropped pool's registrations to end, which can need a peer.
const DEREGISTERING: Duration = Duration::from_secs(1);

/// Idle pages come in whole pieces, so a trim for headroom asks for this much more.
const HEADROOM_MARGIN: u64 = 64 << 20;

impl Engine {
    pub fn trim(&self) -> Result<Trimmed> {
        self.state().heap.want(0);
        Ok(self.explain_kept(self.release_idle(u64::MAX)?))
    }

    pub fn explain_kept(&self, released: u64) -> Trimmed {
        self.state().heap.explain_kept(released)
    }

    /// Releases up to `bytes` of idle pages, and returns how many bytes went in all.
    pub(super) fn release_idle(&self, bytes: u64) -> Result<u64> {
        let _span = tracing::debug_span!("trim").entered();
        let swept = self.sweep(GRACE)?;
        let orders = self.state().heap.take_idle_up_to(bytes);
        Ok(swept + self.release(orders)?)
    }

    /// Makes sure that the cache does not starve a library that allocates from the driver.
    pub fn ensure_headroom(&self) -> Result<()> {
        match self.settings.headroom.saturating_sub(self.backend.free_bytes()?) {
            0 => Ok(()),
            short => self.release_idle(short.saturating_add(HEADROOM_MARGIN)).map(drop),
        }
    }

    /// Finds out what has finished, then lets go of what nobody can use any more: old addresses,
    /// ended streams and closed pools. Returns the bytes released.
    pub(super) fn sweep(&self, timeout: Duration) -> Result<u64> {
        self.close_ended_streams();
        let (mut work, ended): (Vec<_>, Vec<_>) = {
            let heap = &mut self.state().heap;
            heap.settle();
            (heap.unfinished(), heap.timeline.ended().collect())
        };
        self.poll(&ended, Duration::ZERO)?;
        self.poll(&work, timeout)?;
        // Blocks that have just settled took their own stream's present epoch.
        work = {
            let heap = &mut self.state().heap;
            heap.settle();
            heap.unfinished().into_iter().filter(|stamp| !work.contains(stamp)).collect()
        };
        self.poll(&work, timeout)?;
        self.unmap_retired()?;
        let orphans = std::mem::take(&mut self.state().orphans);
        orphans.into_iter().map(|page| self.release_page(page)).fold(Ok(()), Result::and)?;
        self.await_deregistering();
        self.release_closed_pools()
    }

    fn await_deregistering(&self) {
        let is_due = || {
            let state = self.state();
            state.registered.iter().any(|&pool| state.heap.is_closed_and_drained(pool))
        };
        let began = Instant::now();
        while is_due() && began.elapsed() < DEREGISTERING {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The upkeep that follows a growth. It can wait, so a failure here does not fail the request.
    pub(super) fn tidy(&self) {
        let due = self.state().heap.addresses_due();
        let addresses = due.map_or(Ok(()), |(bytes, work)| {
            self.poll(&work, Duration::ZERO)?;
            let orders = self.state().heap.take_retired(bytes);
            self.release(orders).map(drop)
        });
        if let Err(error) = addresses.and_then(|()| self.release_closed_pools()) {
            tracing::warn!(%error, "could not give unused pages back");
        }
    }

    pub(super) fn unmap_retired(&self) -> Result<()> {
        let orders = self.state().heap.take_retired(u64::MAX);
        self.release(orders).map(drop)
    }

    pub(super) fn release_closed_pools(&self) -> Result<u64> {
        let mut released = 0;
        let closed = self.state().heap.closed_pools();
        for pool in closed {
            let mut state = self.state();
            if state.heap.is_closed_and_drained(pool) && !state.registered.contains(&pool) {
                state.heap.unpin(pool);
            }
            let orders = state.heap.take_idle_of(pool);
            drop(state);
            released += self.release(orders)?;
        }
        Ok(released)
    }

    pub(super) fn start_idle_release(
        this: &Arc<Self>,
        period: Duration,
        stopped: Receiver<()>,
    ) -> Result<()> {
        let weak: Weak<Self> = Arc::downgrade(this);
        crate::background::spawn("idle-release", move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
                && let Some(engine) = weak.upgrade()
            {
                if let Err(error) = engine.release_unneeded() {
                    tracing::warn!(%error, "could not release idle pages");
                }
            }
        })
    }

    fn release_unneeded(&self) -> Result<u64> {
        self.sweep(GRACE)?;
        let orders = self.state().heap.take_unneeded();
        self.release(orders)
    }
}
