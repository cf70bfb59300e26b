//! Graphs: work captured once and launched many times.
//!
//! A capture covers one stream, so inside it stream order alone decides reuse. Its allocations come
//! from a pinned pool, whose graphs never run at the same time. Buffers from outside are retained,
//! and each launch counts as a use of them.

mod capture;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub(crate) use capture::{Capture, Session, captured_elsewhere};
use ebbtide_core::{BlockId, PoolKind, PoolSpec};

use crate::access::Operand;
use crate::backend::{Call, RawGraph};
use crate::comm::{Member, Submission, Turn};
use crate::pool::OpenPool;
use crate::{PoolStats, Result, Runtime, Stream, lock};

/// The memory that captures allocate from. Clones are handles to it.
///
/// Graphs that share a pool share its memory, so it is about as large as the largest one needs,
/// and their launches are ordered one after another. A buffer that is allocated in a capture and
/// outlives it holds its result only until *another* graph of the pool is launched; allocate
/// outputs before the capture to keep them longer.
#[derive(Clone)]
pub struct GraphPool {
    inner: Arc<GraphPoolInner>,
}

struct GraphPoolInner {
    open: OpenPool,
    capturing: AtomicBool,
    /// Blocks that outlived their capture, and which any launch may overwrite. It is locked for
    /// the whole of a launch, which is what puts launches in one order.
    escaped: Mutex<BTreeSet<BlockId>>,
}

impl Runtime {
    /// Makes an empty pool for captures. Its pages return once it and its graphs are dropped.
    pub fn graph_pool(&self) -> GraphPool {
        let spec = PoolSpec { name: "graph".into(), kind: PoolKind::Graph, cap: u64::MAX };
        let open = OpenPool::new(self, spec);
        GraphPool {
            inner: Arc::new(GraphPoolInner {
                open,
                capturing: false.into(),
                escaped: Mutex::default(),
            }),
        }
    }
}

impl GraphPool {
    /// Its counters.
    pub fn stats(&self) -> PoolStats {
        let OpenPool { runtime, id } = &self.inner.open;
        let heap = &mut runtime.shared.state().heap;
        heap.settle();
        heap.pool_stats(*id)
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
    raw: RawGraph,
    operands: Vec<Operand>,
    /// The blocks allocated in its capture, whose contents come from it alone.
    made: BTreeSet<BlockId>,
    /// In the order of the communicators' numbers.
    calls: Vec<(Arc<Member>, Vec<Call>)>,
    capture: Arc<Capture>,
}

impl Graph {
    /// Queues the graph on any stream of its runtime, after earlier conflicting uses of its
    /// buffers. If it has collectives, every rank must launch its own.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let pool = &self.capture.pool.inner;
        let (shared, id) = (stream.shared(), pool.open.id);
        pool.open.runtime.check_owns(stream.runtime(), "stream")?;
        stream.refuse_in_capture("launching a graph")?;

        let mut escaped = lock(&pool.escaped);
        let mut operands = self.operands.clone();
        {
            let heap = &mut shared.state().heap;
            escaped.retain(|&block| heap.is_in(block, id));
            for &block in escaped.iter() {
                heap.retain(block);
                let replaces = self.made.contains(&block).then(|| heap.requested_bytes(block));
                operands.push(Operand { replaces, ..Operand::touching(block) });
            }
        }
        let outcome = self.submit(stream, &operands);
        let mut state = shared.state();
        escaped.iter().for_each(|&block| state.heap.unretain(block));
        outcome
    }

    fn submit(&self, stream: &Stream, operands: &[Operand]) -> Result<()> {
        let (shared, pool, on) =
            (stream.shared(), self.capture.pool.inner.open.id, stream.inner.id);
        loop {
            let Some(stamp) = shared.state().heap.debt_before(pool, on) else { break };
            stream.order_after(stamp)?;
        }
        let parts: Vec<_> =
            self.calls.iter().map(|(member, calls)| (&**member, &**calls)).collect();
        let launch = Submission { name: "graph launch", numbered: true, parts: &parts, operands };
        let queue = |_: &[Turn]| {
            let outcome = shared.backend.launch(self.raw, stream.raw());
            let heap = &mut shared.state().heap;
            heap.add_debt(pool, heap.timeline.now(on));
            outcome
        };
        launch.run(stream, stream, queue).map(drop)
    }
}

impl Drop for Graph {
    /// NCCL needs a graph to go before its communicator, which the fields still hold here.
    fn drop(&mut self) {
        self.capture.runtime().shared.backend.destroy_graph(self.raw);
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("buffers", &self.operands.len()).finish_non_exhaustive()
    }
}
