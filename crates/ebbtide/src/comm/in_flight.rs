//! A call that has been queued.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::engine::{Point, Watchdog};
use crate::{Error, Fence, Result, Runtime, Stream};

/// A queued collective, holding the buffer that it writes.
///
/// Wait for it on a stream, on the host or with `.await`. Dropping it instead is always safe and
/// leaks nothing: the collective still runs, and the buffer is reused only after it.
pub struct InFlight<B> {
    data: B,
    watchdog: Arc<Watchdog>,
    sequence: u64,
    /// `None` if there was nothing to queue.
    work: Option<Point>,
    /// Its memory is not tracked, so only a wait makes it safe to free.
    is_raw: bool,
}

impl InFlight<()> {
    pub(super) fn new(
        watchdog: Arc<Watchdog>,
        sequence: u64,
        work: Option<Point>,
        is_raw: bool,
    ) -> Self {
        Self { data: (), watchdog, sequence, work, is_raw }
    }

    pub(super) fn holding<B>(self, data: B) -> InFlight<B> {
        let Self { watchdog, sequence, work, is_raw, .. } = self;
        InFlight { data, watchdog, sequence, work, is_raw }
    }
}

impl<B> InFlight<B> {
    /// Makes `stream` wait on the device, and returns the buffer at once.
    ///
    /// If the collective fails later, reading the buffer or synchronising the stream is an error.
    pub fn wait(self, stream: &Stream) -> Result<B> {
        let checked = self.watchdog.check(self.sequence);
        if checked.is_ok() || self.is_raw {
            stream.wait_in(Runtime::wrap(&self.watchdog.engine), self.work.as_ref())?;
        }
        checked.map(|()| self.data)
    }

    /// Whether the collective has succeeded. Does not block.
    pub fn is_finished(&self) -> Result<bool> {
        let finished = self.watchdog.engine.finishes(self.fence().stamp()?, Duration::ZERO);
        self.watchdog.check(self.sequence).and(finished)
    }

    /// Blocks until the collective has succeeded or failed.
    pub fn synchronize(self) -> Result<B> {
        let waited = self.watchdog.engine.wait_on_host(self.fence().stamp()?, "a collective");
        self.watchdog.check(self.sequence).and(waited).map(|()| self.data)
    }

    /// The point at which the collective ends, for further streams to wait for.
    pub fn fence(&self) -> Fence {
        Fence { runtime: Runtime::wrap(&self.watchdog.engine).clone(), point: self.work.clone() }
    }
}

impl<B> fmt::Debug for InFlight<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").field("sequence", &self.sequence).finish_non_exhaustive()
    }
}

impl<B> IntoFuture for InFlight<B> {
    type Output = Result<B>;
    type IntoFuture = Finished<B>;

    fn into_future(self) -> Finished<B> {
        Finished(Some(self))
    }
}

/// The future of an [`InFlight`]. It works under any executor, and can be cancelled at any time.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct Finished<B>(Option<InFlight<B>>);

impl<B> Unpin for Finished<B> {}

impl<B> Future for Finished<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let Some(call) = self.0.take() else {
            return Poll::Ready(Err(Error::Unavailable("the future has already ended".into())));
        };
        if call.is_finished()? {
            return Poll::Ready(Ok(call.data));
        }
        call.watchdog.wake_after(call.fence().stamp()?, context.waker());
        self.0 = Some(call);
        Poll::Pending
    }
}
