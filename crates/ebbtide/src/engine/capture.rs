//! What a capture gathers: the blocks, calls and streams that its graph needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ebbtide_core::{AccessKind, BlockId, Request, Slice, StreamId, Stretches};

use super::lanes::Lanes;
use super::{CapturePool, Captured, Engine, Member, Operand, State, StreamState};
use crate::backend::{Call, RawGraph};
use crate::locks::{Rank, Ranked};
use crate::{Result, lock};

/// Everything that a graph needs, gathered while it is captured and kept while it exists.
pub(crate) struct Capture {
    pub(super) pool: Arc<CapturePool>,
    /// The driver's id and the stream, if the application began the capture and so launches the
    /// graph unseen.
    pub(super) foreign: Option<(u64, StreamId)>,
    held: Ranked<Held>,
    pub(super) lanes: Ranked<Lanes>,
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
    pub(super) fn new(pool: Arc<CapturePool>, foreign: Option<(u64, StreamId)>) -> Arc<Self> {
        let held = Ranked::new(Rank::Capture, Held::default());
        Arc::new(Self { pool, foreign, held, lanes: Ranked::new(Rank::Capture, Lanes::default()) })
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.pool.open.engine
    }

    pub(super) fn allocate(
        &self,
        request: Request,
        stream: &StreamState,
    ) -> Result<(BlockId, u64)> {
        let engine = self.engine();
        let list = engine.state().heap.list(self.pool.open.id, None);
        let served @ (block, _) = engine.allocate_slowly(&Request { list, ..request }, None)?;
        engine.with_heap(|heap, timeline| heap.note_captured(timeline, block, stream.id));
        lock(&self.held).made.insert(block);
        // From now on, not from the capture's end: another graph of the pool can be launched.
        lock(&self.pool.escaped).insert(block);
        self.hand_over(block, stream).map(|()| served).inspect_err(|_| {
            let State { heap, timeline, tracker, .. } = &mut *engine.state();
            heap.free(timeline, tracker, block, stream.id);
        })
    }

    /// Keeps the blocks that it has made, or just one of them, from being reused in this graph.
    pub(super) fn keep_made(&self, only: Option<BlockId>) -> Result<()> {
        let Held { made, retained, .. } = &mut *lock(&self.held);
        let State { heap, tracker, .. } = &mut *self.engine().state();
        let blocks = only.map_or_else(|| made.iter().copied().collect(), |block| vec![block]);
        for block in blocks {
            if heap.is_in(block, self.pool.open.id) && !retained.contains_key(&block) {
                heap.track(tracker, block)?;
                tracker.retain(block, self.is_foreign());
                retained.insert(block, Stretches::default());
            }
        }
        Ok(())
    }

    pub(super) fn finish(self: &Arc<Self>, raw: RawGraph) -> Captured {
        let Held { made, retained, calls } = &*lock(&self.held);
        Captured {
            raw,
            operands: retained.iter().flat_map(operands_of).collect(),
            made: made.clone(),
            calls: calls.values().cloned().collect(),
            capture: self.clone(),
        }
    }

    pub(super) fn note_use(&self, operand: Operand) -> Result<()> {
        let Operand { slice: slice @ Slice { block, .. }, kind, reads, replaces } = operand;
        let engine = self.engine();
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
            known.update(slice.range(), |effect| {
                let effect = effect.get_or_insert(Effect { kind, reads, replaces });
                effect.kind = kind.max(effect.kind);
                effect.reads |= reads && !effect.replaces;
                effect.replaces |= replaces;
            });
            known.join(slice.range());
        }
        // No launch will be ordered for us, so other streams' uses must end before there is one.
        while let Some((_, stream)) = self.foreign {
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
        self.close_lanes();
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
