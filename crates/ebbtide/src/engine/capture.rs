//! A capture under way, begun by us or by the application.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
#[cfg(not(test))]
use std::thread;

use ebbtide_core::{AccessKind, BlockId, Request, Slice, Span, StreamId, Stretches};

use super::allocate::await_others;
#[cfg(test)]
use super::model_check::threads as thread;
use super::{CapturePool, Captured, Member, Operand, State, StreamState};
use crate::backend::{Call, RawGraph};
use crate::locks::{Rank, Ranked};
use crate::{Error, Result, background, lock};

/// What a stream knows of its capture.
pub(super) struct Session {
    /// The driver's id, if the application began it.
    foreign: Option<u64>,
    /// The only thread that may use the stream, if we began it.
    thread: thread::ThreadId,
    capture: Weak<Capture>,
}

/// Everything that a graph needs, gathered while it is captured and kept while it exists.
pub(crate) struct Capture {
    pub(super) pool: Arc<CapturePool>,
    /// The stream, if the application began the capture and so launches the graph unseen.
    foreign: Option<StreamId>,
    held: Ranked<Held>,
}

/// As an [`Operand`], wherever it lies.
#[derive(Clone, Copy, PartialEq)]
struct Effect {
    kind: AccessKind,
    reads: bool,
    replaces: bool,
}

#[derive(Default)]
struct Held {
    /// Allocated in this capture. An id may since have gone to a block of another pool.
    made: BTreeSet<BlockId>,
    /// What the graph as a whole does with each block from outside.
    retained: BTreeMap<BlockId, Stretches<Option<Effect>>>,
    /// By the communicator's number.
    calls: BTreeMap<u64, (Arc<Member>, Vec<Call>)>,
}

impl Capture {
    pub(super) fn allocate(&self, request: Request, stream: StreamId) -> Result<(BlockId, u64)> {
        let engine = &self.pool.open.engine;
        let list = engine.state().heap.list(self.pool.open.id, None);
        let served = engine.allocate_slowly(&Request { list, ..request }, None)?;
        engine.with_heap(|heap, timeline| heap.note_captured(timeline, served.0, stream));
        lock(&self.held).made.insert(served.0);
        // From now on, not from the capture's end: another graph of the pool can be launched.
        lock(&self.pool.escaped).insert(served.0);
        Ok(served)
    }

    pub(super) fn note_use(&self, operand: Operand) -> Result<()> {
        let Operand { slice: slice @ Slice { block, .. }, kind, reads, replaces } = operand;
        let engine = &self.pool.open.engine;
        {
            let mut held = lock(&self.held);
            let State { heap, tracker, .. } = &mut *engine.state();
            heap.track(tracker, block)?;
            if held.made.contains(&block) && heap.is_in(block, self.pool.open.id) {
                return Ok(());
            }
            let known = held.retained.entry(block).or_insert_with(|| {
                tracker.retain(block, self.is_foreign());
                Stretches::default()
            });
            for effect in known.within(slice.range()) {
                let effect = effect.get_or_insert(Effect { kind, reads, replaces });
                effect.kind = kind.max(effect.kind);
                effect.reads |= reads && !effect.replaces;
                effect.replaces |= replaces;
            }
            known.join(slice.range());
        }
        // No launch will be ordered for us, so other streams' uses must end before there is one.
        while let Some(stream) = self.foreign {
            let conflict = {
                let State { heap, timeline, tracker, .. } = &mut *engine.state();
                heap.conflict(timeline, tracker, slice, (stream, kind))?
            };
            let Some(stamp) = conflict else { break };
            // If that stream is being captured too, the application orders the two.
            let Ok(()) = engine.ensure_fence(stamp)? else { break };
            engine.wait_on_host(stamp, "another stream's use of a captured buffer")?;
        }
        Ok(())
    }

    pub(super) fn begin_accesses(&self, _stream: &StreamState, operands: &[Operand]) -> Result<()> {
        operands.iter().try_for_each(|&operand| self.note_use(operand))
    }

    pub(super) fn end_accesses(&self, _stream: &StreamState, _operands: &[Operand], _span: Span) {}

    pub(super) fn keep_until_drop(&self, _stream: &StreamState, slice: Slice) -> Result<()> {
        self.note_use(Operand::touching(slice))
    }

    pub(super) fn is_foreign(&self) -> bool {
        self.foreign.is_some()
    }

    pub(super) fn note_calls(&self, member: &Arc<Member>, calls: &[Call]) {
        let mut held = lock(&self.held);
        held.calls.entry(member.number()).or_insert((member.clone(), Vec::new())).1.extend(calls);
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let retained = std::mem::take(&mut self.held.get_mut().retained);
        let State { heap, timeline, tracker, .. } = &mut *self.pool.open.engine.state();
        retained
            .into_keys()
            .for_each(|block| heap.unretain(timeline, tracker, block, self.is_foreign()));
    }
}

fn operands_of(
    (&block, effects): (&BlockId, &Stretches<Option<Effect>>),
) -> impl Iterator<Item = Operand> {
    effects.over(Slice::whole(block).range()).filter_map(move |(addresses, effect)| {
        let Effect { kind, reads, replaces } = (*effect)?;
        Some(Operand { slice: Slice::new(block, addresses), kind, reads, replaces })
    })
}

pub(super) fn captured_elsewhere() -> Error {
    Error::Capture("another thread is capturing this stream".into())
}

/// Keeps a capture for as long as the application's graph exists. The driver drops it in a
/// callback that may make no device call.
struct Token(Option<Arc<Capture>>);

impl Drop for Token {
    fn drop(&mut self) {
        background::tear_down(self.0.take(), drop);
    }
}

/// Our own capture of a stream, which ends on every path, panics included.
struct Capturing<'a> {
    stream: &'a StreamState,
    pool: &'a CapturePool,
    begun: bool,
}

impl Capturing<'_> {
    fn end(&mut self) -> Result<RawGraph> {
        self.begun = false;
        let backend = &self.stream.engine.backend;
        self.stream.engine.charge("graphs", || backend.end_capture(self.stream.raw))
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        let (stream, engine) = (self.stream, &self.stream.engine);
        if self.begun
            && let Ok(unwanted) = self.end()
        {
            engine.backend.destroy_graph(unwanted);
        }
        engine.state().timeline.set_capturing(stream.id, false);
        let mut session = lock(&stream.capture);
        stream.may_capture.store(stream.device.is_watched(), Relaxed);
        *session = None;
        self.pool.capturing.store(false, Release);
    }
}

impl StreamState {
    pub fn capture<R, E: From<Error>>(
        &self,
        pool: &Arc<CapturePool>,
        record: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Captured, R), E> {
        let capture = Arc::new(Capture {
            pool: pool.clone(),
            foreign: None,
            held: Ranked::new(Rank::Capture, Held::default()),
        });
        let mut capturing = self.begin_capture(&capture)?;
        let result = record()?;
        let Held { made, retained, calls } = &*lock(&capture.held);
        let graph = Captured {
            raw: capturing.end()?,
            operands: retained.iter().flat_map(operands_of).collect(),
            made: made.clone(),
            calls: calls.values().cloned().collect(),
            capture: capture.clone(),
        };
        Ok((graph, result))
    }

    fn begin_capture<'a>(&'a self, capture: &'a Arc<Capture>) -> Result<Capturing<'a>> {
        let (engine, pool) = (&self.engine, &capture.pool);
        self.refuse_in_capture("another capture")?;
        // Earlier work must have a fence, for others to reuse its blocks during the capture.
        let fenced = engine.fence_now(self.id)?;
        let mut session = lock(&self.capture);
        let taken = session.as_ref().is_some_and(|session| session.foreign.is_none());
        if taken || pool.capturing.swap(true, Acquire) {
            return Err(Error::Capture("the stream or the pool is in another capture".into()));
        }
        *session = Some(Session {
            foreign: None,
            thread: thread::current().id(),
            capture: Arc::downgrade(capture),
        });
        drop(session);
        let mut capturing = Capturing { stream: self, pool, begun: false };
        self.may_capture.store(true, Relaxed);
        {
            let timeline = &mut engine.state().timeline;
            // Its work would be captured with nothing to keep its buffer alive.
            if timeline.has_open_access(self.id) {
                return Err(Error::Capture(
                    "an access on this stream began before the capture and is still held".into(),
                ));
            }
            timeline.set_capturing(self.id, true);
        }
        // Another thread's fence or wait must reach the stream first, or it would be captured.
        let mut since = None;
        while engine.state().timeline.has_open_call(self.id) {
            if !await_others(&mut since) {
                return Err(Error::Capture("another thread is still using the stream".into()));
            }
        }
        engine.state().timeline.pause(fenced);
        engine.backend.begin_capture(self.raw)?;
        capturing.begun = true;
        Ok(capturing)
    }

    /// The capture that work on this stream now goes into.
    #[inline]
    pub fn current_capture(&self) -> Result<Option<Arc<Capture>>> {
        if !self.may_capture.load(Relaxed) {
            return Ok(None);
        }
        self.engine.backend.capture_id(self.raw)?.map_or(Ok(None), |id| self.join_capture(id))
    }

    #[cold]
    fn join_capture(&self, id: u64) -> Result<Option<Arc<Capture>>> {
        let mut session = lock(&self.capture);
        if let Some(session) = session.as_ref().filter(|known| known.foreign.unwrap_or(id) == id) {
            if session.foreign.is_none() && session.thread != thread::current().id() {
                return Err(captured_elsewhere());
            }
            return Ok(session.capture.upgrade());
        }
        // It may have been a capture of ours, which has ended since.
        if self.engine.backend.capture_id(self.raw)? != Some(id) {
            drop(session);
            return self.current_capture();
        }
        let pool = CapturePool::new(&self.engine);
        let capture = Arc::new(Capture {
            pool,
            foreign: Some(self.id),
            held: Ranked::new(Rank::Capture, Held::default()),
        });
        self.engine.backend.tie_to_capture(self.raw, Box::new(Token(Some(capture.clone()))))?;
        *session = Some(Session {
            foreign: Some(id),
            thread: thread::current().id(),
            capture: Arc::downgrade(&capture),
        });
        Ok(Some(capture))
    }

    pub fn refuse_in_capture(&self, what: &str) -> Result<()> {
        match self.current_capture()? {
            Some(_) => Err(Error::Capture(format!("{what} cannot be captured"))),
            None => Ok(()),
        }
    }
}
