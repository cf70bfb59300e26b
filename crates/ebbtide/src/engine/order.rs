//! Fences and waits: the device calls that the timeline's knowledge rests on.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ebbtide_core::{Heap, Stamp, StreamId, Ticket};

use super::streams::DeviceStream;
use super::{Engine, State, StateGuard, StreamState};
use crate::backend::RawEvent;
use crate::{Error, Result};

/// Events are made until there are this many; after that, finished ones are looked for first.
const EVENTS_BEFORE_POLLING: usize = 16;

type Locked<'a> = StateGuard<'a, State>;

/// A stream is being captured, and so can take no fence or wait of ours. For a caller that can do
/// without, this is no error.
pub(super) struct Capturing;

impl From<Capturing> for Error {
    fn from(_: Capturing) -> Self {
        Self::Capture("a stream that is being captured cannot be fenced or waited for".into())
    }
}

impl Engine {
    /// A claim on a fence that covers the work, recorded now if need be. `None` if the host has
    /// seen the work finish.
    pub(super) fn fence(&self, stamp: Stamp) -> Result<Option<Ticket>> {
        Ok(self.try_fence(self.state(), None, stamp)?.1?)
    }

    /// As [`Engine::fence`], but also `None` if `waiter` is ordered after the work already. The lock
    /// is let go only around calls to the device.
    #[inline(always)]
    fn try_fence<'a>(
        &'a self,
        mut state: Locked<'a>,
        waiter: Option<StreamId>,
        stamp: Stamp,
    ) -> Result<(Locked<'a>, Result<Option<Ticket>, Capturing>)> {
        let (ticket, stream) = loop {
            let State { timeline, streams, .. } = &mut *state;
            if timeline.ordered(waiter, stamp) {
                return Ok((state, Ok(None)));
            }
            if let Some(ticket) = timeline.claim(stamp) {
                return Ok((state, Ok(Some(ticket))));
            }
            if timeline.is_capturing(stamp.stream) {
                return Ok((state, Err(Capturing)));
            }
            let Some(stream) = &streams[stamp.stream.index()].device else {
                return Err(Error::Unavailable("the stream has ended".into()));
            };
            if let Some(ticket) = timeline.begin_fence(stamp.stream) {
                break (ticket, stream.clone());
            }
            drop(state);
            self.find_event(stamp.stream)?;
            state = self.state();
        };
        drop(state);
        let outcome = self.record(RawEvent(ticket.event), &stream);
        drop(stream);
        let mut state = self.state();
        state.timeline.end_fence(&ticket, matches!(outcome, Ok(true)));
        if let Ok(true) = outcome {
            return Ok((state, Ok(Some(ticket))));
        }
        state.timeline.hand_back(ticket);
        outcome.map(|_| (state, Err(Capturing)))
    }

    /// Records an event, and says whether it will fire: in the application's capture it would not.
    /// Such a capture can begin at any moment, hence the second look.
    fn record(&self, event: RawEvent, stream: &DeviceStream) -> Result<bool> {
        if self.pauses.any() {
            return Ok(false);
        }
        if stream.fences_device() {
            return self.record_everywhere(event);
        }
        let is_captured = || {
            Ok::<_, Error>(stream.is_watched() && self.backend.capture_id(stream.raw)?.is_some())
        };
        if is_captured()? {
            return Ok(false);
        }
        if let Some(&earlier) = stream.fences_behind.get() {
            self.backend.wait(stream.raw, earlier)?;
        }
        self.backend.record(event, stream.raw)?;
        Ok(!is_captured()?)
    }

    fn record_everywhere(&self, event: RawEvent) -> Result<bool> {
        let state = self.state();
        let timeline = &state.timeline;
        if timeline.streams().any(|stream| timeline.is_capturing(stream)) {
            return Ok(false);
        }
        let streams: Vec<_> = state.streams.iter().filter_map(|slot| slot.device.clone()).collect();
        drop(state);
        for stream in streams.iter().filter(|stream| stream.is_watched()) {
            if self.backend.capture_id(stream.raw)?.is_some() {
                return Ok(false);
            }
        }
        let recorded = self.pauses.unless_any(|| self.backend.record_everywhere(event));
        Ok(recorded.transpose()?.is_some())
    }

    /// Adds to the pool an event whose fence has finished, or else new ones.
    fn find_event(&self, wanted_on: StreamId) -> Result<()> {
        let made = self.state().timeline.events().len();
        let spare = || self.state().timeline.spare_events();
        // Other streams are asked last: what is learnt of them at odd moments would move blocks.
        if made >= EVENTS_BEFORE_POLLING {
            self.poll_stream(wanted_on)?;
            if spare() >= made / 4 {
                return Ok(());
            }
        }
        let streams: Vec<_> = self.state().timeline.streams().collect();
        if made >= EVENTS_BEFORE_POLLING {
            streams.iter().try_for_each(|&stream| self.poll_stream(stream))?;
            // Enough to pay for having asked every stream.
            if spare() > streams.len() / 8 {
                return Ok(());
            }
        }
        // Several at a time, so that a host that runs far ahead does not poll at every fence.
        for _ in 0..(made / 4).clamp(1, 64.max(streams.len() / 8)) {
            let event = self.backend.create_event()?;
            self.state().timeline.add_event(event.0);
        }
        Ok(())
    }

    /// Puts a fence after everything that the stream has been given, and returns that work.
    pub fn fence_now(&self, stream: StreamId) -> Result<Stamp> {
        let stamp = self.state().timeline.now(stream);
        self.ensure_fence(stamp)??;
        Ok(stamp)
    }

    pub(super) fn ensure_fence(&self, stamp: Stamp) -> Result<Result<(), Capturing>> {
        let (mut state, ticket) = self.try_fence(self.state(), None, stamp)?;
        Ok(ticket.map(|ticket| ticket.into_iter().for_each(|it| state.timeline.hand_back(it))))
    }

    /// Whether the work finishes within `timeout`.
    pub fn finishes(&self, stamp: Stamp, timeout: Duration) -> Result<bool> {
        self.fence(stamp)?.map_or(Ok(true), |ticket| self.observe(ticket, timeout))
    }

    fn observe(&self, ticket: Ticket, timeout: Duration) -> Result<bool> {
        let outcome = match self.pauses.any() {
            true => Ok(false),
            false => self.backend.finished(RawEvent(ticket.event), timeout),
        };
        if let Ok(true) = outcome {
            // Before the host's clock moves, so that a call it has seen is good or known to be bad.
            self.communicators.heed_peers();
        }
        let timeline = &mut self.state().timeline;
        match outcome {
            Ok(true) => timeline.observed(ticket),
            _ => timeline.hand_back(ticket),
        }
        outcome
    }

    /// Blocks until the work has finished, or the deadline has passed.
    pub fn wait_on_host(&self, stamp: Stamp, what: &'static str) -> Result<()> {
        let deadline = self.settings.deadline;
        if self.finishes_in_turn(stamp, deadline)? {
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
        self.let_go_of_finished_streams();
        let work: Vec<_> = self.state().timeline.all_work().collect();
        work.iter().try_for_each(|&stamp| self.wait_on_host(stamp, "a stream's work"))?;
        self.with_heap(Heap::level);
        self.release_unwanted(usize::MAX)?;
        work.iter().try_for_each(|&stamp| self.check_failures(stamp))
    }

    pub(super) fn has_failures(&self) -> bool {
        self.any_failure.load(Ordering::Acquire)
    }

    /// Fails if the work's results may come from a collective that did not succeed.
    pub fn check_failures(&self, work: Stamp) -> Result<()> {
        if self.has_failures() { self.state().failures.check_wait(work) } else { Ok(()) }
    }

    /// Learns which of the stream's fences have finished.
    pub(super) fn poll_stream(&self, stream: StreamId) -> Result<()> {
        let Some(newest) = self.state().timeline.claim_newest(stream) else { return Ok(()) };
        let last = newest.stamp;
        if self.observe(newest, Duration::ZERO)? {
            return Ok(());
        }
        loop {
            let mut state = self.state();
            let Some(oldest) = state.timeline.claim_oldest(stream) else { break };
            if oldest.stamp.epoch >= last.epoch {
                state.timeline.hand_back(oldest);
                break;
            }
            drop(state);
            if !self.observe(oldest, Duration::ZERO)? {
                break;
            }
        }
        Ok(())
    }

    /// Learns how much of this work has finished, giving it `timeout` in all. A stream that is
    /// being captured can take no new fence, but its earlier ones still count.
    pub(super) fn poll(&self, work: &[Stamp], timeout: Duration) -> Result<()> {
        let mut fenced = Vec::with_capacity(work.len());
        for &stamp in work {
            fenced.extend(self.ensure_fence(stamp)?.ok().map(|()| stamp));
        }
        if !timeout.is_zero() {
            let began = Instant::now();
            for stamp in fenced {
                let left = timeout.saturating_sub(began.elapsed());
                self.finishes(stamp, left.max(Duration::from_micros(1)))?;
            }
        }
        work.iter().try_for_each(|stamp| self.poll_stream(stamp.stream))
    }

    /// Gives streams that have ended their last fence, after which the device can forget them.
    pub(super) fn close_ended_streams(&self) {
        let unfenced = std::mem::take(&mut self.state().unfenced);
        for stamp in unfenced {
            let is_fenced = matches!(self.ensure_fence(stamp), Ok(Ok(())));
            let mut state = self.state();
            state.unfenced.extend((!is_fenced).then_some(stamp));
            // The index may have a new stream by now.
            let is_over = is_fenced && state.timeline.now(stamp.stream) == stamp;
            let device = state.streams[stamp.stream.index()].device.take_if(|_| is_over);
            drop(state);
            drop(device);
        }
    }
}

impl StreamState {
    /// Makes the stream's later work follow `stamp`, with a wait on the device if it does not yet.
    pub(super) fn order_after(&self, stamp: Stamp) -> Result<()> {
        Ok(self.try_order_after(self.engine.state(), stamp)?.1?)
    }

    /// It takes the caller's lock and gives it back, since taking one costs more than the rest.
    pub(super) fn try_order_after<'a>(
        &'a self,
        state: Locked<'a>,
        stamp: Stamp,
    ) -> Result<(Locked<'a>, Result<(), Capturing>)> {
        let engine = &self.engine;
        let (mut state, ticket) = match engine.try_fence(state, Some(self.id), stamp)? {
            (state, Ok(Some(ticket))) => (state, ticket),
            (state, other) => return Ok((state, other.map(drop))),
        };
        if !state.timeline.begin_wait(self.id) {
            state.timeline.hand_back(ticket);
            return Ok((state, Err(Capturing)));
        }
        // Otherwise a later fence for the work so far would lie behind that send or receive.
        let so_far =
            state.timeline.leads_to_transfer(self.id, &ticket).then(|| state.timeline.now(self.id));
        drop(state);
        let fenced = so_far.map_or(Ok(()), |work| engine.ensure_fence(work).map(drop));
        let outcome = fenced.and_then(|()| engine.backend.wait(self.raw, RawEvent(ticket.event)));
        let mut state = engine.state();
        // Only the lock's holder changes it.
        self.waits.store(self.waits.load(Ordering::Relaxed) + 1, Ordering::Release);
        state.timeline.end_wait(self.id, ticket, outcome.is_ok());
        outcome.map(|()| (state, Ok(())))
    }

    /// Orders this stream after work whose results it may use.
    pub fn depend_on(&self, work: Stamp) -> Result<()> {
        self.order_after(work)?;
        if self.engine.has_failures() {
            let State { timeline, failures, .. } = &mut *self.engine.state();
            failures.pass_on(timeline, work, self.id);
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
