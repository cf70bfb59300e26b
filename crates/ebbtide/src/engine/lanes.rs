//! A capture over several streams, its *lanes*: forks, joins, and the waits between conflicting uses.
//!
//! A stream becomes a lane by waiting for one. The rules are those of running work, on the capture's
//! own [`CaptureOrder`], and each fence is an event that the device turns into edges of the graph.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use ebbtide_core::{AccessKind, BlockId, CaptureOrder, Slice, Span, Stamp, StreamId, Ticket};

use super::capture::Capture;
use super::streams::DeviceStream;
use super::{Engine, Operand, StreamState};
use crate::backend::{RawEvent, RawStream};
use crate::{Error, Result, lock};

/// A point in a stream's work.
#[derive(Clone, Debug)]
pub(crate) enum Point {
    Running(Stamp),
    /// On a lane. Once the capture has ended, there is nothing to wait for.
    Captured(Weak<Capture>, Stamp),
}

#[derive(Default)]
pub(super) struct Lanes {
    order: CaptureOrder,
    /// By the streams' serials.
    lanes: BTreeMap<u64, StreamId>,
    /// By lane.
    devices: Vec<Weak<DeviceStream>>,
    /// The streams that must leave a capture of ours when it ends.
    pub entered: Vec<Arc<StreamState>>,
    /// Where collectives run beside their callers' work.
    aside: Option<Arc<StreamState>>,
    /// The last call there, and that of each communicator.
    last_aside: Option<Stamp>,
    last_calls: BTreeMap<u64, Stamp>,
    /// The application has forked, or taken a fence that it may fork from. Each use then gets a
    /// fence at once, or a wait for it would cover later work too.
    may_fork: bool,
    /// A send or receive has come since. Reusing a block could now put work behind its peer.
    keeps_blocks: bool,
    closed: bool,
}

impl Lanes {
    fn lane(&mut self, stream: &StreamState) -> StreamId {
        *self.lanes.entry(stream.serial).or_insert_with(|| {
            self.devices.push(Arc::downgrade(&stream.device));
            self.order.timeline.add_stream()
        })
    }

    fn now(&mut self, stream: &StreamState) -> Stamp {
        let lane = self.lane(stream);
        self.order.timeline.now(lane)
    }

    fn fence(&mut self, engine: &Engine, work: Stamp) -> Result<Ticket> {
        let timeline = &mut self.order.timeline;
        loop {
            if let Some(ticket) = timeline.claim(work) {
                return Ok(ticket);
            }
            let device = self.devices[work.stream.index()].upgrade();
            let device =
                device.ok_or_else(|| Error::Capture("one of its streams has ended".into()))?;
            let Some(ticket) = timeline.begin_fence(work.stream) else {
                timeline.add_event(engine.backend.create_event()?.0);
                continue;
            };
            let outcome = engine.backend.record(RawEvent(ticket.event), device.raw);
            timeline.end_fence(&ticket, outcome.is_ok());
            timeline.hand_back(ticket);
            outcome?;
        }
    }

    fn fence_now(&mut self, stream: &StreamState) -> Result<Stamp> {
        let work = self.now(stream);
        self.ensure_fence(&stream.engine, work).map(|()| work)
    }

    fn ensure_fence(&mut self, engine: &Engine, work: Stamp) -> Result<()> {
        self.fence(engine, work).map(|ticket| self.order.timeline.hand_back(ticket))
    }

    /// Queues the wait, for the caller to say who has learnt of it.
    fn queue_wait(&mut self, engine: &Engine, stream: RawStream, work: Stamp) -> Result<Ticket> {
        let ticket = self.fence(engine, work)?;
        engine.backend.wait(stream, RawEvent(ticket.event)).map(|()| ticket)
    }

    fn order_after(&mut self, stream: &StreamState, work: Stamp) -> Result<()> {
        let known = self.lanes.get(&stream.serial);
        if known.is_some_and(|&lane| self.order.timeline.ordered(Some(lane), work)) {
            return Ok(());
        }
        let (ticket, lane) =
            (self.queue_wait(&stream.engine, stream.raw, work)?, self.lane(stream));
        self.order.timeline.begin_wait(lane);
        self.order.timeline.end_wait(lane, ticket, true);
        Ok(())
    }

    fn begin_accesses(
        &mut self,
        stream: &StreamState,
        uses: &[(Range<u64>, AccessKind)],
    ) -> Result<()> {
        let lane = self.lane(stream);
        for (homes, kind) in uses {
            while let Some(work) = self.order.conflict(homes.clone(), lane, *kind) {
                self.order_after(stream, work)?;
            }
        }
        uses.iter().for_each(|(homes, kind)| self.order.begin_access(homes.clone(), lane, *kind));
        Ok(())
    }

    fn end_accesses(
        &mut self,
        stream: &StreamState,
        uses: Vec<(Range<u64>, AccessKind)>,
        span: Span,
    ) {
        let lane = self.lane(stream);
        uses.into_iter().for_each(|(homes, kind)| self.order.end_access(homes, lane, kind, span));
    }
}

impl Capture {
    fn homes(&self, operands: &[Operand]) -> Vec<(Range<u64>, AccessKind)> {
        let heap = &self.engine().state().heap;
        let of = |operand: &Operand| {
            let kind = operand.kind;
            heap.homes(operand.slice).into_iter().map(move |homes| (homes, kind))
        };
        operands.iter().flat_map(of).collect()
    }

    pub(super) fn begin_accesses(&self, stream: &StreamState, operands: &[Operand]) -> Result<()> {
        operands.iter().try_for_each(|&operand| self.note_use(operand))?;
        let uses = self.homes(operands);
        lock(&self.lanes).begin_accesses(stream, &uses)
    }

    pub(super) fn end_accesses(&self, stream: &StreamState, operands: &[Operand], span: Span) {
        let (uses, lanes) = (self.homes(operands), &mut *lock(&self.lanes));
        lanes.end_accesses(stream, uses, span);
        // Without this one, a later fence serves.
        let is_open = |lanes| matches!(self.id_on(lanes, stream.raw), Ok(Some(_)));
        if lanes.may_fork && span == Span::Queued && is_open(lanes) {
            let _ = lanes.fence_now(stream);
        }
    }

    pub(super) fn keep_until_drop(&self, stream: &StreamState, slice: Slice) -> Result<()> {
        self.note_use(Operand::touching(slice))?;
        let (uses, lanes) = (self.homes(&[Operand::touching(slice)]), &mut *lock(&self.lanes));
        let lane = lanes.lane(stream);
        uses.into_iter().for_each(|(homes, _)| lanes.order.add_owner(homes, lane));
        Ok(())
    }

    /// Orders the stream after the earlier uses of a new block's memory in this graph.
    pub(super) fn hand_over(&self, block: BlockId, stream: &StreamState) -> Result<()> {
        let uses = self.homes(&[Operand::touching(Slice::whole(block))]);
        let mut lanes = lock(&self.lanes);
        let lane = lanes.lane(stream);
        uses.iter().for_each(|(homes, _)| lanes.order.end_owner(homes.clone()));
        lanes.begin_accesses(stream, &uses)?;
        uses.iter().for_each(|(homes, _)| lanes.order.add_owner(homes.clone(), lane));
        lanes.end_accesses(stream, uses, Span::Queued);
        if lanes.may_fork {
            lanes.fence_now(stream)?;
        }
        let keeps_blocks = lanes.keeps_blocks;
        drop(lanes);
        if keeps_blocks { self.keep_made(Some(block)) } else { Ok(()) }
    }

    /// The stream for a communicator's next call, ordered after its last and after the caller's work.
    pub(super) fn begin_call(
        self: &Arc<Self>,
        caller: &Arc<StreamState>,
        communicator: u64,
        aside: bool,
        transfers: bool,
    ) -> Result<Arc<StreamState>> {
        let (known, keeps_now) = {
            let lanes = &mut *lock(&self.lanes);
            let keeps_now = transfers && lanes.may_fork && !lanes.keeps_blocks;
            (lanes.aside.clone(), keeps_now)
        };
        if keeps_now {
            self.stop_reusing_blocks()?;
        }
        let stream = match (aside, known) {
            (false, _) => caller.clone(),
            (true, Some(known)) => known,
            (true, None) => {
                let stream = self.engine().create_stream(true)?;
                let so_far = lock(&self.lanes).now(caller);
                self.fork(&stream, so_far)?;
                lock(&self.lanes).aside.insert(stream).clone()
            }
        };
        let lanes = &mut *lock(&self.lanes);
        // The calls aside keep their place among all others, as if there were one stream.
        let earlier = [
            Some(lanes.now(caller)),
            lanes.last_aside,
            lanes.last_calls.get(&communicator).copied(),
        ];
        earlier.into_iter().flatten().try_for_each(|work| lanes.order_after(&stream, work))?;
        Ok(stream)
    }

    pub(super) fn end_call(
        self: &Arc<Self>,
        stream: &StreamState,
        communicator: u64,
    ) -> Result<Point> {
        let lanes = &mut *lock(&self.lanes);
        let is_aside = lanes.aside.as_ref().is_some_and(|aside| aside.id == stream.id);
        let work =
            if is_aside || lanes.may_fork { lanes.fence_now(stream)? } else { lanes.now(stream) };
        lanes.last_aside = if is_aside { Some(work) } else { lanes.last_aside };
        lanes.last_calls.insert(communicator, work);
        Ok(Point::Captured(Arc::downgrade(self), work))
    }

    /// What has been dropped so far gets its fence now, on every lane, and nothing else is reused.
    fn stop_reusing_blocks(&self) -> Result<()> {
        self.keep_made(None)?;
        let lanes = &mut *lock(&self.lanes);
        lanes.keeps_blocks = true;
        lanes.order.end_owner(0..u64::MAX);
        let last_work: Vec<_> = lanes.order.timeline.all_work().collect();
        last_work.into_iter().try_for_each(|work| lanes.ensure_fence(self.engine(), work))
    }

    /// Takes a stream into the capture, after `work`.
    fn fork(self: &Arc<Self>, stream: &Arc<StreamState>, work: Stamp) -> Result<()> {
        // It fails on any thread but the capture's own.
        let first = lock(&self.lanes).entered.first().cloned();
        first.iter().try_for_each(|first| first.current_capture().map(drop))?;
        stream.enter(self)?;
        let ordered = lock(&self.lanes).order_after(stream, work);
        if ordered.is_err() && !self.is_foreign() {
            let entered = lock(&self.lanes).entered.pop();
            entered.inspect(|stream| stream.leave());
        }
        ordered
    }

    /// The device ends a capture only if its first stream follows all the others.
    pub(super) fn join_lanes(&self, first: &StreamState) -> Result<()> {
        let lanes = &mut *lock(&self.lanes);
        let last_work: Vec<_> = lanes.order.timeline.all_work().collect();
        // There is no later chance, so each wait gets a second one now.
        let mut join =
            |work| lanes.order_after(first, work).or_else(|_| lanes.order_after(first, work));
        last_work.into_iter().map(&mut join).fold(Ok(()), Result::and)
    }

    /// Gives its events back, and returns the streams that must leave it.
    pub(super) fn close_lanes(&self) -> Vec<Arc<StreamState>> {
        let closed = Lanes { closed: true, ..Lanes::default() };
        let Lanes { order, entered, .. } = std::mem::replace(&mut *lock(&self.lanes), closed);
        order
            .timeline
            .events()
            .for_each(|event| self.engine().backend.destroy_event(RawEvent(event)));
        entered
    }

    /// The driver's id for it, if it is still open on this stream. The application ends its own
    /// captures without telling us.
    fn id_on(&self, lanes: &Lanes, stream: RawStream) -> Result<Option<u64>> {
        let found = if lanes.closed { None } else { self.engine().backend.capture_id(stream)? };
        Ok(found.filter(|&found| self.foreign.is_none_or(|(id, _)| id == found)))
    }

    fn id_at(&self, work: Stamp) -> Result<Option<u64>> {
        let lanes = &*lock(&self.lanes);
        let device = lanes.devices.get(work.stream.index()).and_then(Weak::upgrade);
        device.map_or(Ok(None), |device| self.id_on(lanes, device.raw))
    }
}

impl StreamState {
    /// Marks the work queued so far.
    pub fn mark(&self) -> Result<Point> {
        let Some(capture) = self.current_capture()? else {
            return self.engine.fence_now(self.id).map(Point::Running);
        };
        let lanes = &mut *lock(&capture.lanes);
        lanes.may_fork = true;
        lanes.fence_now(self).map(|work| Point::Captured(Arc::downgrade(&capture), work))
    }

    /// Makes the stream's later work follow a point.
    pub fn wait_at(self: &Arc<Self>, point: &Point) -> Result<()> {
        let own = self.current_capture()?;
        let (capture, work) = match *point {
            Point::Running(work) if own.is_none() => return self.depend_on(work),
            Point::Running(work) if work.stream == self.id => return Ok(()),
            // A graph cannot wait for work outside it, so that work must be over before it exists.
            Point::Running(work) => {
                self.engine.wait_on_host(work, "a stream's work")?;
                return self.engine.check_failures(work);
            }
            Point::Captured(ref capture, work) => (capture.upgrade(), work),
        };
        let Some(capture) = capture else { return Ok(()) };
        let Some(id) = capture.id_at(work)? else { return Ok(()) };
        match own {
            None => capture.fork(self, work).map(|()| lock(&capture.lanes).may_fork = true),
            Some(own) if Arc::ptr_eq(&own, &capture) => {
                lock(&capture.lanes).order_after(self, work)
            }
            // It came into the capture without us, so the application orders the two itself.
            Some(_) if self.engine.backend.capture_id(self.raw)? == Some(id) => {
                lock(&capture.lanes).queue_wait(&self.engine, self.raw, work).map(drop)
            }
            Some(_) => Err(Error::Capture("the fence belongs to another capture".into())),
        }
    }
}
