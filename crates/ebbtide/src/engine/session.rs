//! A stream's time in a capture, begun by us or by the application, or joined from another stream.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
#[cfg(not(test))]
use std::thread;

use ebbtide_core::Stamp;

use super::allocate::await_others;
use super::capture::Capture;
#[cfg(test)]
use super::model_check::threads as thread;
use super::{CapturePool, Captured, StreamState};
use crate::backend::RawGraph;
use crate::{Error, Result, background, lock};

/// What a stream knows of its capture.
pub(super) struct Session {
    /// The driver's id, if the application began it.
    foreign: Option<u64>,
    /// The only thread that may use the stream, if we began it.
    thread: thread::ThreadId,
    capture: Weak<Capture>,
}

impl Session {
    fn of(capture: &Arc<Capture>) -> Self {
        let (foreign, thread) = (capture.foreign.map(|(id, _)| id), thread::current().id());
        Self { foreign, thread, capture: Arc::downgrade(capture) }
    }
}

pub(super) fn captured_elsewhere() -> Error {
    Error::Capture("another thread is capturing this stream".into())
}

fn in_another_capture() -> Error {
    Error::Capture("the stream or the pool is in another capture".into())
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
    stream: &'a Arc<StreamState>,
    capture: &'a Capture,
    begun: bool,
}

impl Capturing<'_> {
    fn end(&mut self) -> Result<RawGraph> {
        self.begun = false;
        let (engine, joined) = (&self.stream.engine, self.capture.join_lanes(self.stream));
        let graph = engine.charge("graphs", || engine.backend.end_capture(self.stream.raw));
        if let (Err(_), Ok(unwanted)) = (&joined, &graph) {
            engine.discard_graph(*unwanted);
        }
        joined.and(graph)
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        if self.begun
            && let Ok(unwanted) = self.end()
        {
            self.stream.engine.discard_graph(unwanted);
        }
        self.capture.close_lanes().iter().for_each(|stream| stream.leave());
        self.capture.pool.capturing.store(false, Release);
    }
}

impl StreamState {
    pub fn capture<R, E: From<Error>>(
        self: &Arc<Self>,
        pool: &Arc<CapturePool>,
        record: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Captured, R), E> {
        self.refuse_in_capture("another capture")?;
        if pool.capturing.swap(true, Acquire) {
            return Err(in_another_capture().into());
        }
        let capture = Capture::new(pool.clone(), None);
        let mut capturing = Capturing { stream: self, capture: &capture, begun: false };
        self.enter(&capture)?;
        self.engine.backend.begin_capture(self.raw)?;
        capturing.begun = true;
        let result = record()?;
        Ok((capture.finish(capturing.end()?), result))
    }

    /// Readies the stream for the device's call that takes it into the capture.
    pub(super) fn enter(self: &Arc<Self>, capture: &Arc<Capture>) -> Result<()> {
        // Earlier work must have a fence, for others to reuse its blocks during the capture.
        let fenced = self.engine.fence_now(self.id)?;
        let mut session = lock(&self.capture);
        if session.as_ref().is_some_and(|session| session.foreign.is_none()) {
            return Err(in_another_capture());
        }
        *session = Some(Session::of(capture));
        drop(session);
        if capture.is_foreign() {
            self.watch_for_captures();
            return Ok(());
        }
        self.stop_running(fenced).inspect_err(|_| self.leave())?;
        lock(&capture.lanes).entered.push(self.clone());
        Ok(())
    }

    /// Undoes [`StreamState::enter`] for a capture of ours.
    pub(super) fn leave(&self) {
        self.engine.state().timeline.set_capturing(self.id, false);
        let mut session = lock(&self.capture);
        self.may_capture.store(self.device.is_watched() || self.is_for_untracked_use(), Relaxed);
        *session = None;
    }

    fn stop_running(&self, fenced: Stamp) -> Result<()> {
        let engine = &self.engine;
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
        Ok(())
    }

    /// The capture that work on this stream now goes into.
    #[inline]
    pub fn current_capture(&self) -> Result<Option<Arc<Capture>>> {
        if !self.may_capture.load(Relaxed) {
            return Ok(None);
        }
        self.engine.backend.capture_id(self.raw)?.map_or(Ok(None), |id| self.find_capture(id))
    }

    #[cold]
    fn find_capture(&self, id: u64) -> Result<Option<Arc<Capture>>> {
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
        let capture = Capture::new(CapturePool::new(&self.engine), Some((id, self.id)));
        self.engine.backend.tie_to_capture(self.raw, Box::new(Token(Some(capture.clone()))))?;
        *session = Some(Session::of(&capture));
        Ok(Some(capture))
    }

    pub fn refuse_in_capture(&self, what: &str) -> Result<()> {
        match self.current_capture()? {
            Some(_) => Err(Error::Capture(format!("{what} cannot be captured"))),
            None => Ok(()),
        }
    }
}
