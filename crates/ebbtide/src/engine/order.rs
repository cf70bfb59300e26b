//! Fences and waits: the device calls that the timeline's knowledge rests on.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ebbtide_core::{Stamp, StreamId, Ticket};

use super::streams::DeviceStream;
use super::{Engine, State, StreamState};
use crate::backend::RawEvent;
use crate::{Error, Result};

/// Events are made until there are this many; after that, finished ones are looked for first.
const EVENTS_BEFORE_POLLING: usize = 16;

impl Engine {
    /// A claim on a fence that covers the work, recorded now if need be. `None` if the host has
    /// seen the work finish.
    pub(super) fn fence(&self, stamp: Stamp) -> Result<Option<Ticket>> {
        self.fence_for(None, stamp)
    }

    /// As [`Engine::fence`], but also `None` if `waiter` is ordered after the work already.
    fn fence_for(&self, waiter: Option<StreamId>, stamp: Stamp) -> Result<Option<Ticket>> {
        let (ticket, stream) = loop {
            let mut state = self.state();
            let timeline = &mut state.heap.timeline;
            if timeline.ordered(waiter, stamp) {
                return Ok(None);
            }
            if let Some(ticket) = timeline.claim(stamp) {
                return Ok(Some(ticket));
            }
            if timeline.is_capturing(stamp.stream) {
                return Err(capturing());
            }
            let Some(stream) = state.streams[stamp.stream.index()].device.clone() else {
                return Err(Error::Unavailable("the stream has ended".into()));
            };
            if let Some(ticket) = state.heap.timeline.begin_fence(stamp.stream) {
                break (ticket, stream);
            }
            drop(state);
            self.find_event()?;
        };
        let outcome = self.record(RawEvent(ticket.event), &stream);
        let mut state = self.state();
        // Our own capture may have begun meanwhile; it marks the stream before it does.
        match outcome.and_then(|()| match state.heap.timeline.is_capturing(stamp.stream) {
            true => Err(capturing()),
            false => Ok(()),
        }) {
            Ok(()) => {
                state.heap.timeline.recorded(&ticket);
                Ok(Some(ticket))
            }
            Err(error) => {
                state.heap.timeline.hand_back(ticket);
                Err(error)
            }
        }
    }

    /// Records an event, unless the application is capturing the stream, where it would never
    /// fire. A capture can begin at any moment, hence the second look.
    fn record(&self, event: RawEvent, stream: &DeviceStream) -> Result<()> {
        if stream.fences_device() {
            return self.record_everywhere(event);
        }
        let check = || match stream.is_watched() && self.backend.capture_id(stream.raw)?.is_some() {
            true => Err(capturing()),
            false => Ok(()),
        };
        check()?;
        self.backend.record(event, stream.raw)?;
        check()
    }

    fn record_everywhere(&self, event: RawEvent) -> Result<()> {
        let state = self.state();
        let timeline = &state.heap.timeline;
        if timeline.streams().any(|stream| timeline.is_capturing(stream)) {
            return Err(capturing());
        }
        let streams: Vec<_> = state.streams.iter().filter_map(|slot| slot.device.clone()).collect();
        drop(state);
        for stream in streams.iter().filter(|stream| stream.is_watched()) {
            if self.backend.capture_id(stream.raw)?.is_some() {
                return Err(capturing());
            }
        }
        self.backend.record_everywhere(event)
    }

    /// Adds to the pool an event whose fence has finished, or else new ones.
    fn find_event(&self) -> Result<()> {
        let (made, streams) = {
            let timeline = &self.state().heap.timeline;
            (timeline.events().len(), timeline.streams().collect::<Vec<_>>())
        };
        if made >= EVENTS_BEFORE_POLLING {
            let mut found = false;
            for stream in streams {
                found |= self.poll_stream(stream)?;
            }
            if found {
                return Ok(());
            }
        }
        // Several at a time, so that a host that runs far ahead does not poll at every fence.
        for _ in 0..(made / 4).clamp(1, 64) {
            let event = self.backend.create_event()?;
            self.state().heap.timeline.add_event(event.0);
        }
        Ok(())
    }

    /// Puts a fence after everything that the stream has been given, and returns that work.
    pub fn fence_now(&self, stream: StreamId) -> Result<Stamp> {
        let stamp = self.state().heap.timeline.now(stream);
        self.ensure_fence(stamp).map(|()| stamp)
    }

    pub(super) fn ensure_fence(&self, stamp: Stamp) -> Result<()> {
        if let Some(ticket) = self.fence(stamp)? {
            self.state().heap.timeline.hand_back(ticket);
        }
        Ok(())
    }

    /// Whether the work finishes within `timeout`.
    pub fn finishes(&self, stamp: Stamp, timeout: Duration) -> Result<bool> {
        self.fence(stamp)?.map_or(Ok(true), |ticket| self.observe(ticket, timeout))
    }

    fn observe(&self, ticket: Ticket, timeout: Duration) -> Result<bool> {
        let outcome = self.backend.finished(RawEvent(ticket.event), timeout);
        if let Ok(true) = outcome {
            // Before the host's clock moves, so that a call it has seen is good or known to be bad.
            self.communicators.heed_peers();
        }
        let timeline = &mut self.state().heap.timeline;
        match outcome {
            Ok(true) => timeline.observed(ticket),
            _ => timeline.hand_back(ticket),
        }
        outcome
    }

    /// Blocks until the work has finished, or the deadline has passed.
    pub fn wait_on_host(&self, stamp: Stamp, what: &'static str) -> Result<()> {
        let deadline = self.settings.deadline;
        if self.finishes(stamp, deadline)? {
            return Ok(());
        }
        // A stuck collective has the same deadline. Its watchdog can name it and free the stream.
        let watched = self.communicators.any_open();
        if watched && self.finishes(stamp, self.settings.shutdown_deadline.min(deadline))? {
            return Ok(());
        }
        self.check_failures(stamp)?;
        Err(Error::Timeout { what, after: deadline })
    }

    /// Waits until every stream has finished its work so far.
    pub fn synchronize(&self) -> Result<()> {
        let work: Vec<_> = {
            let timeline = &self.state().heap.timeline;
            timeline.streams().map(|stream| timeline.now(stream)).collect()
        };
        work.iter().try_for_each(|&stamp| self.wait_on_host(stamp, "a stream's work"))?;
        self.unmap_retired()?;
        work.iter().try_for_each(|&stamp| self.check_failures(stamp))
    }

    pub(super) fn has_failures(&self) -> bool {
        self.any_failure.load(Ordering::Acquire)
    }

    /// Fails if the work's results may come from a collective that did not succeed.
    pub fn check_failures(&self, work: Stamp) -> Result<()> {
        if self.has_failures() { self.state().failures.check_wait(work) } else { Ok(()) }
    }

    /// Learns which of the stream's fences have finished, and says whether any had.
    pub(super) fn poll_stream(&self, stream: StreamId) -> Result<bool> {
        let Some(newest) = self.state().heap.timeline.claim_newest(stream) else {
            return Ok(false);
        };
        let last = newest.stamp;
        if self.observe(newest, Duration::ZERO)? {
            return Ok(true);
        }
        let mut progress = false;
        loop {
            let mut state = self.state();
            let Some(oldest) = state.heap.timeline.claim_oldest(stream) else { break };
            if oldest.stamp.epoch >= last.epoch {
                state.heap.timeline.hand_back(oldest);
                break;
            }
            drop(state);
            if !self.observe(oldest, Duration::ZERO)? {
                break;
            }
            progress = true;
        }
        Ok(progress)
    }

    /// Learns how much of this work has finished, giving it `timeout` in all. A stream that is
    /// being captured can take no new fence, but its earlier ones still count.
    pub(super) fn poll(&self, work: &[Stamp], timeout: Duration) -> Result<()> {
        let mut fenced = Vec::with_capacity(work.len());
        for &stamp in work {
            match self.ensure_fence(stamp) {
                Ok(()) => fenced.push(stamp),
                Err(Error::Capture(_)) => {}
                Err(error) => return Err(error),
            }
        }
        if !timeout.is_zero() {
            let began = Instant::now();
            for stamp in fenced {
                let left = timeout.saturating_sub(began.elapsed());
                self.finishes(stamp, left.max(Duration::from_micros(1)))?;
            }
        }
        work.iter().try_for_each(|stamp| self.poll_stream(stamp.stream).map(drop))
    }

    /// Gives streams that have ended their last fence, after which the device can forget them.
    pub(super) fn close_ended_streams(&self) {
        let ended: Vec<Stamp> = self.state().heap.timeline.ended().collect();
        for stamp in ended {
            if self.ensure_fence(stamp).is_ok() {
                let mut state = self.state();
                // The index may have a new stream by now.
                let same = state.heap.timeline.now(stamp.stream) == stamp;
                let device = state.streams[stamp.stream.index()].device.take_if(|_| same);
                drop(state);
                drop(device);
            }
        }
    }
}

impl StreamState {
    /// Makes the stream's later work follow `stamp`, with a wait on the device if it does not yet.
    pub(super) fn order_after(&self, stamp: Stamp) -> Result<()> {
        let Some(ticket) = self.engine.fence_for(Some(self.id), stamp)? else { return Ok(()) };
        let outcome = self.engine.backend.wait(self.raw, RawEvent(ticket.event));
        let timeline = &mut self.engine.state().heap.timeline;
        match outcome {
            Ok(()) => timeline.waited(self.id, ticket),
            Err(_) => timeline.hand_back(ticket),
        }
        outcome
    }

    /// Orders this stream after work whose results it may use.
    pub fn depend_on(&self, work: Stamp) -> Result<()> {
        self.order_after(work)?;
        if self.engine.has_failures() {
            let State { heap, failures, .. } = &mut *self.engine.state();
            failures.pass_on(&mut heap.timeline, work, self.id);
        }
        Ok(())
    }

    /// Waits for the work so far before a copy to the host, where a stuck collective could not be
    /// named.
    pub fn drain_for_read(&self) -> Result<()> {
        let work = self.engine.fence_now(self.id)?;
        self.engine.wait_on_host(work, "a stream's work")?;
        self.engine.state().failures.check_work(work)
    }
}

fn capturing() -> Error {
    Error::Capture("a stream that is being captured cannot be fenced or waited for".into())
}
