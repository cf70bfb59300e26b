//! Graphs: work captured once and launched many times.

use std::fmt;
use std::sync::Arc;

use crate::engine::{CapturePool, Captured};
use crate::{Error, PoolStats, Result, Runtime, Sleep, Stream};

/// The memory that captures allocate from. Clones are handles to it.
///
/// Graphs that share a pool share its memory, so it is about as large as the largest one needs,
/// and their launches are ordered one after another. A buffer that is allocated in a capture and
/// outlives it holds its result only until *another* graph of the pool is launched; allocate
/// outputs before the capture to keep them longer.
#[derive(Clone)]
pub struct GraphPool {
    inner: Arc<CapturePool>,
}

impl Runtime {
    /// Makes an empty pool for captures. Its pages return once it and its graphs are dropped.
    pub fn graph_pool(&self) -> GraphPool {
        GraphPool { inner: CapturePool::new(&self.engine) }
    }
}

impl GraphPool {
    /// Its counters.
    pub fn stats(&self) -> PoolStats {
        self.inner.open.stats()
    }

    /// As [`Pool::sleep`](crate::Pool::sleep). Its graphs stay valid, and launching one is an error
    /// until [`GraphPool::wake`]. Only buffers that outlived their capture have contents to keep.
    pub fn sleep(&self, contents: Sleep) -> Result<()> {
        self.inner.sleep(contents == Sleep::Offload)
    }

    /// As [`Pool::wake`](crate::Pool::wake).
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        self.inner.open.wake()
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").finish_non_exhaustive()
    }
}

/// Captured work. It keeps its pool, the buffers that it uses and its communicators alive.
///
/// ```
/// let runtime = ebbtide::Runtime::builder().open()?;
/// let stream = runtime.stream()?;
/// let (mut input, mut output) = (stream.alloc::<u32>(2)?, stream.alloc::<u32>(2)?);
/// let (graph, ()) = stream.capture(&runtime.graph_pool(), || {
///     let mut scratch = stream.alloc(2)?;
///     stream.copy(&input, &mut scratch)?;
///     stream.copy(&scratch, &mut output)
/// })?;
///
/// stream.write(&[4, 2], &mut input)?;
/// graph.launch(&stream)?;
/// assert_eq!(stream.read(&output)?, [4, 2]);
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub struct Graph {
    inner: Captured,
}

impl Stream {
    /// Records, and does not run, the work that `record` queues on this stream.
    ///
    /// Its allocations come from `pool`. Another stream joins the capture by waiting for this one,
    /// and stays in it to the end; work on any other is not captured. Conflicting uses are ordered,
    /// and collectives overlap their callers' work, just as outside a graph.
    ///
    /// Copies to and from the host are errors, as is any use of the capture's streams by another
    /// thread. If `record` fails, they are as they were.
    ///
    /// On a GPU, ending a capture that has collectives or several streams can wait for all the work
    /// there. So leave no receive unfinished whose sender is waiting for this process.
    pub fn capture<R, E: From<Error>>(
        &self,
        pool: &GraphPool,
        record: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let _span = tracing::debug_span!("capture").entered();
        self.engine().check_owns(&pool.inner.open.engine, "graph pool")?;
        let (inner, result) = self.inner.capture(&pool.inner, record)?;
        Ok((Graph { inner }, result))
    }
}

impl Graph {
    /// Queues the graph on any stream of its runtime, after earlier conflicting uses of its
    /// buffers. If it has collectives, every rank must launch its own.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.inner.engine().check_owns(stream.engine(), "stream")?;
        self.inner.launch(&stream.inner)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("buffers", &self.inner.operands.len()).finish_non_exhaustive()
    }
}
