//! Returning pages and addresses to the driver.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ebbtide_core::Heap;

use super::Engine;
use super::allocate::await_others;
use crate::{Result, Trimmed};

/// How long a trim waits for work. Even on an idle stream, a new fence takes a moment to fire.
pub(super) const GRACE: Duration = Duration::from_millis(10);

/// How long one trim or request waits for dropped pools' registrations, whose end can need a peer.
const DEREGISTERING: Duration = Duration::from_secs(1);

/// The closed pools that are looked at after each growth.
const POOLS_PER_TIDY: usize = 4;

/// Idle pages come in whole pieces, so a trim for headroom asks for this much more.
const HEADROOM_MARGIN: u64 = 64 << 20;

impl Engine {
    pub fn trim(&self) -> Result<Trimmed> {
        self.state().heap.want(0);
        let released = self.release_idle(u64::MAX, &mut Duration::default())?;
        self.unmap_idle_views(true, Duration::ZERO)?;
        self.release_idle_slabs(GRACE)?;
        self.await_page_changes();

        let (mut kept, idle) = self.with_heap(Heap::explain_kept);
        kept.released_bytes = released;
        kept.fragmented_bytes += idle;
        Ok(kept)
    }

    /// Another thread may have taken out pages that this one counts on having been returned.
    pub(super) fn await_page_changes(&self) {
        let mut since = None;
        while self.state().heap.pages_are_changing() && await_others(&mut since) {}
    }

    /// The reserved bytes that a new block cannot count on.
    pub fn taken_bytes(&self) -> u64 {
        self.state().heap.taken_bytes()
    }

    /// Releases up to `bytes` of idle pages, and returns how many bytes went in all.
    pub(super) fn release_idle(&self, bytes: u64, waited: &mut Duration) -> Result<u64> {
        let _span = tracing::debug_span!("trim").entered();
        let swept = self.sweep(GRACE, waited)?;
        Ok(swept
            + self.unmap(self.with_heap(|heap, timeline| heap.take_idle_up_to(timeline, bytes)))?)
    }

    /// Makes sure that the cache does not starve a library that allocates from the driver.
    pub fn ensure_headroom(&self) -> Result<()> {
        match self.settings.headroom.saturating_sub(self.backend.free_bytes()?) {
            0 => Ok(()),
            short => self
                .release_idle(short.saturating_add(HEADROOM_MARGIN), &mut Duration::default())
                .map(drop),
        }
    }

    /// Finds out what has finished, then lets go of what nobody can use any more: ended streams,
    /// closed pools, and what the driver refused earlier. Returns the bytes released.
    ///
    /// `waited` is the caller's time so far on registrations that have to end, so that one which
    /// sweeps again and again does not wait each time.
    pub(super) fn sweep(&self, timeout: Duration, waited: &mut Duration) -> Result<u64> {
        if self.pauses.any() {
            return Ok(0);
        }
        self.let_go_of_finished_streams();
        self.close_ended_streams();
        let ended: Vec<_> = self.state().timeline.ended().collect();
        self.poll(&ended, Duration::ZERO)?;
        let work = self.with_heap(Heap::unfinished);
        self.poll(&work, timeout)?;
        // Pending blocks that have just been freed took their own stream's present epoch.
        let mut later = self.with_heap(Heap::unfinished);
        later.retain(|stamp| !work.contains(stamp));
        self.poll(&later, timeout)?;
        self.retry_refused()?;
        let began = Instant::now();
        while self.with_heap(|heap, timeline| heap.awaits_deregistering(timeline))
            && *waited + began.elapsed() < DEREGISTERING
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        *waited += began.elapsed();
        self.release_unwanted(usize::MAX)
    }

    pub(super) fn retry_refused(&self) -> Result<u64> {
        let ops = self.state().heap.take_refused();
        self.unmap(ops)
    }

    /// The upkeep that follows a growth or a release. It can wait, so a failure here does not fail the request.
    pub(super) fn tidy(&self) {
        if self.pauses.any() {
            return;
        }
        let work = self.with_heap(|heap, timeline| {
            [heap.closed_pools_work(timeline, POOLS_PER_TIDY), heap.released_pages_work(timeline)]
                .concat()
        });
        let outcome = self.poll(&work, Duration::ZERO).and_then(|()| {
            self.release_unwanted(POOLS_PER_TIDY)?;
            self.unmap_idle_views(false, Duration::ZERO)
        });
        if let Err(error) = outcome {
            tracing::warn!(%error, "could not give unused pages back");
        }
    }

    /// Unmaps `all` idle views, or those too old to be reused, if their work ends in `timeout`.
    pub(super) fn unmap_idle_views(&self, all: bool, timeout: Duration) -> Result<()> {
        let take = || self.with_heap(|heap, timeline| heap.take_idle_views(timeline, all));
        let (ops, work) = take();
        self.unmap(ops)?;
        if !work.is_empty() {
            self.poll(&work, timeout)?;
            self.unmap(take().0)?;
        }
        Ok(())
    }

    /// Gives back the idle pages of the next `most` closed pools, and growable buffers' released ones.
    pub(super) fn release_unwanted(&self, most: usize) -> Result<u64> {
        self.unmap(self.with_heap(|heap, timeline| {
            let mut ops = heap.drain_closed_pools(timeline, most);
            ops.append(&mut heap.take_released_pages(timeline));
            ops
        }))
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
        if self.pauses.any() {
            return Ok(0);
        }
        self.sweep(GRACE, &mut Duration::default())?;
        self.unmap(self.with_heap(Heap::take_unneeded))
    }
}
