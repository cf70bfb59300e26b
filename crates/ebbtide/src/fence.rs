//! Points in a stream's work, and waiting for them on the host or in a task.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use ebbtide_core::Stamp;

use crate::engine::{Awaited, Point};
use crate::{Error, Result, Runtime};

/// A point in a stream's work, which other streams and the host can wait for, and a task can
/// `.await`.
#[derive(Clone, Debug)]
pub struct Fence {
    pub(crate) runtime: Runtime,
    pub(crate) point: Option<Point>,
}

impl Fence {
    /// Whether the work has finished. Does not block.
    pub fn is_finished(&self) -> Result<bool> {
        let (engine, stamp) = (&self.runtime.engine, self.stamp()?);
        let finished = engine.finishes(stamp, Duration::ZERO)?;
        engine.check_failures(stamp).map(|()| finished)
    }

    /// Blocks until the work has finished, at most for the `deadline` setting.
    pub fn synchronize(&self) -> Result<()> {
        let (engine, stamp) = (&self.runtime.engine, self.stamp()?);
        engine.wait_on_host(stamp, "a stream's work")?;
        engine.check_failures(stamp)
    }

    pub(crate) fn stamp(&self) -> Result<Stamp> {
        match self.point {
            Some(Point::Running(work)) => Ok(work),
            _ => Err(Error::Capture("the host cannot wait for captured work".into())),
        }
    }
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = Reached;

    fn into_future(self) -> Reached {
        Reached { fence: self, awaited: None }
    }
}

/// The future of a [`Fence`], which ends as [`Fence::synchronize`] would. It works under any
/// executor, and can be cancelled at any time.
#[must_use = "futures do nothing unless awaited"]
pub struct Reached {
    fence: Fence,
    awaited: Option<Awaited>,
}

impl Future for Reached {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { fence, awaited } = self.get_mut();
        if fence.is_finished()? {
            return Poll::Ready(Ok(()));
        }
        let (engine, work) = (&fence.runtime.engine, fence.stamp()?);
        let awaited = awaited.get_or_insert_with(|| Awaited::new(engine, work));
        let after = engine.settings.deadline;
        if awaited.since.elapsed() > after {
            return Poll::Ready(Err(Error::Timeout { what: "a stream's work", after }));
        }
        awaited.wake_later(context.waker())?;
        Poll::Pending
    }
}

impl fmt::Debug for Reached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reached").field(&self.fence).finish()
    }
}
