//! What a finished capture leaves, and how its launches are tracked.
//!
//! A capture's allocations come from a fixed pool, whose graphs never run at the same time. Buffers
//! from outside are retained, and each launch counts as a use of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Acquire};

use ebbtide_core::{BlockId, PoolSpec, Slice};

use super::capture::Capture;
use super::comm::Turn;
use super::pools::OpenPool;
use super::submit::Submission;
use super::{Engine, Member, Operand, State, StreamState};
use crate::backend::{Call, RawGraph};
use crate::locks::{Rank, Ranked};
use crate::{Error, Result, lock};

pub(crate) struct CapturePool {
    pub open: OpenPool,
    pub(super) capturing: AtomicBool,
    /// Blocks that outlived their capture, and which any launch may overwrite. It is locked for
    /// the whole of a launch, which is what puts launches in one order.
    pub(super) escaped: Ranked<BTreeSet<BlockId>>,
}

impl CapturePool {
    pub fn new(engine: &Arc<Engine>) -> Arc<Self> {
        let spec =
            PoolSpec { name: "graph".into(), cap: u64::MAX, fixed: true, ..PoolSpec::default() };
        let open = OpenPool::new(engine, spec);
        Arc::new(Self {
            open,
            capturing: false.into(),
            escaped: Ranked::new(Rank::Launch, BTreeSet::new()),
        })
    }

    pub fn sleep(&self, offload: bool) -> Result<()> {
        self.open.sleep(offload, || match self.capturing.load(Acquire) {
            true => Err(Error::Capture("a pool cannot sleep during its capture".into())),
            false => Ok(lock(&self.escaped)),
        })
    }
}

pub(crate) struct Captured {
    pub(super) raw: RawGraph,
    pub operands: Vec<Operand>,
    /// The blocks allocated in its capture, whose contents come from it alone.
    pub(super) made: BTreeSet<BlockId>,
    /// In the order of the communicators' numbers.
    pub(super) calls: Vec<(Arc<Member>, Vec<Call>)>,
    pub(super) capture: Arc<Capture>,
}

impl Captured {
    pub fn engine(&self) -> &Engine {
        &self.capture.pool.open.engine
    }

    pub fn launch(&self, stream: &StreamState) -> Result<()> {
        let pool = &self.capture.pool;
        let (engine, id) = (self.engine(), pool.open.id);
        stream.refuse_in_capture("launching a graph")?;

        let mut escaped = lock(&pool.escaped);
        let mut operands = self.operands.clone();
        {
            let State { heap, tracker, .. } = &mut *engine.state();
            heap.check_awake(id)?;
            escaped.retain(|&block| heap.is_in(block, id) && heap.track(tracker, block).is_ok());
            for &block in escaped.iter() {
                tracker.retain(block, false);
                let replaces = self.made.contains(&block);
                operands.push(Operand { replaces, ..Operand::touching(Slice::whole(block)) });
            }
        }
        let outcome = self.submit(stream, &operands);
        let State { heap, timeline, tracker, .. } = &mut *engine.state();
        escaped.iter().for_each(|&block| heap.unretain(timeline, tracker, block, false));
        outcome
    }

    fn submit(&self, stream: &StreamState, operands: &[Operand]) -> Result<()> {
        let (engine, pool, on) = (self.engine(), self.capture.pool.open.id, stream.id);
        while let Some(stamp) =
            engine.with_heap(|heap, timeline| heap.unfinished_before(timeline, pool, on))
        {
            stream.order_after(stamp)?;
        }
        let parts: Vec<_> =
            self.calls.iter().map(|(member, calls)| (&**member, &**calls)).collect();
        let launch = Submission { name: "graph launch", numbered: true, parts: &parts, operands };
        let queue = |_: &[Turn]| {
            let outcome = engine.backend.launch(self.raw, stream.raw);
            engine.with_heap(|heap, timeline| heap.add_unfinished_work(pool, timeline.now(on)));
            outcome
        };
        launch.run(stream, stream, queue).map(drop)
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        self.engine().discard_graph(self.raw);
    }
}
