//! Tracking the uses of live blocks, and filing a block that several streams have used.

use super::pools::Phase;
use super::{BlockId, Heap, PoolKind, Record};
use crate::clock::{Stamp, StreamId};
use crate::history::{Action, CollectiveId};
use crate::space::{Clean, NodeId, State};
use crate::uses::{AccessKind, Span};

/// Why a block or a pool cannot be used now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The block's pool was reset.
    Revoked,
    /// The named pool is asleep, or is falling asleep or waking.
    Asleep(String),
    /// Another thread is using the named pool, or a graph refers to it.
    Busy(String),
    /// The named pool does not fit under the limit.
    OverLimit(String),
    /// A peer may still write into the named pool.
    Retired(String),
}

impl Heap {
    /// Fails unless the block has memory behind it.
    pub fn check_usable(&self, block: BlockId) -> Result<(), Refusal> {
        if self.space[block.0].state != State::Live {
            return Err(Refusal::Revoked);
        }
        self.pools[self.pool_of(block.0)].check_usable()
    }

    /// An earlier use that `stream` must be ordered after before this access, if any is left.
    pub fn conflict(
        &mut self,
        block: BlockId,
        stream: StreamId,
        kind: AccessKind,
    ) -> Result<Option<Stamp>, Refusal> {
        self.check_usable(block)?;
        self.start_tracking(block.0, Some(stream));
        let own = self.records[block.0 as usize].uses.conflict(&self.timeline, stream, kind);
        // Launches from before the block existed may still be using its memory as scratch.
        let pool = &self.pools[self.pool_of(block.0)];
        if own.is_none() && pool.kind == PoolKind::Graph {
            return Ok(pool.debt.stamps().find(|&at| !self.timeline.ordered(Some(stream), at)));
        }
        Ok(own)
    }

    /// Whether an access in progress excludes this one. Borrows rule that out, except that a
    /// launch takes none on its graph's blocks.
    pub fn is_contended(&self, block: BlockId, kind: AccessKind) -> bool {
        let record = &self.records[block.0 as usize];
        !self.space[block.0].simple && record.graphs > 0 && record.uses.clashes_with(kind)
    }

    /// The last write to the block on each stream.
    pub fn writes(&self, block: BlockId) -> impl Iterator<Item = Stamp> + '_ {
        self.records[block.0 as usize].uses.writes()
    }

    /// Starts an access that has no conflict left. Its pool can neither sleep nor be reset until
    /// [`Heap::end_access`].
    pub fn begin_access(&mut self, block: BlockId, stream: StreamId, kind: AccessKind) {
        let pool = self.pool_of(block.0);
        self.pools[pool].accesses += 1;
        *self.timeline.open_accesses(stream) += 1;
        let record = &mut self.records[block.0 as usize];
        *record.uses.in_progress(kind) += 1;
        if kind == AccessKind::Write {
            record.uses.supersede(stream);
        }
        record.uses.note(self.timeline.now(stream), kind, Span::Queued);
    }

    /// Ends an access. It is stamped again, since another thread may have put a fence on the
    /// stream between its start and its work.
    pub fn end_access(&mut self, block: BlockId, stream: StreamId, kind: AccessKind, span: Span) {
        let pool = self.pool_of(block.0);
        self.pools[pool].accesses -= 1;
        *self.timeline.open_accesses(stream) -= 1;
        let uses = &mut self.records[block.0 as usize].uses;
        *uses.in_progress(kind) -= 1;
        uses.note(self.timeline.now(stream), kind, span);
    }

    /// Counts the block as in use on `stream` until it is dropped, and orders nothing.
    pub fn keep_until_drop(&mut self, block: BlockId, stream: StreamId) -> Result<(), Refusal> {
        self.check_usable(block)?;
        self.start_tracking(block.0, Some(stream));
        self.records[block.0 as usize].uses.keep_until_drop(stream);
        Ok(())
    }

    /// Names the collective that an access in progress is for.
    pub fn note_collective(&mut self, block: BlockId, collective: CollectiveId) {
        self.start_tracking(block.0, None).collective = Some(collective);
    }

    /// The calls whose results are among the block's contents.
    pub fn producers(&self, block: BlockId) -> &[CollectiveId] {
        let node = &self.space[block.0];
        match node.state == State::Live && !node.simple {
            true => &self.records[block.0 as usize].producers,
            false => &[],
        }
    }

    /// The same list of a live block, to change.
    pub fn producers_mut(&mut self, block: BlockId) -> &mut Vec<CollectiveId> {
        &mut self.start_tracking(block.0, None).producers
    }

    /// The size that was asked for.
    pub fn requested_bytes(&self, block: BlockId) -> u64 {
        self.records[block.0 as usize].requested
    }

    /// Forgets where the contents came from, if a write of `bytes` has replaced them all.
    pub fn overwrite(&mut self, block: BlockId, bytes: u64, from_host: bool) {
        let record = &mut self.records[block.0 as usize];
        if bytes == record.requested {
            record.producers.clear();
            record.uses.from_host = from_host;
        }
    }

    /// Whether the contents owe nothing to work on the device.
    pub fn is_from_host(&self, block: BlockId) -> bool {
        self.records[block.0 as usize].uses.from_host
    }

    /// Whether the block lies in this pool.
    pub fn is_in(&self, block: BlockId, pool: super::PoolId) -> bool {
        self.space[block.0].state == State::Live && self.pool_of(block.0) == pool.0
    }

    /// Keeps a usable block live for a graph, even if its buffer is dropped.
    pub fn retain(&mut self, block: BlockId) {
        self.start_tracking(block.0, None).graphs += 1;
    }

    /// Ends one [`Heap::retain`]. The graph's launches that were not tracked must have finished.
    pub fn unretain(&mut self, block: BlockId) {
        let record = &mut self.records[block.0 as usize];
        record.graphs -= 1;
        if record.dropped {
            self.free_tracked(block.0);
        }
    }

    /// Gives a block its use record. It stays simple only if `user` is its own stream.
    pub(super) fn start_tracking(&mut self, id: NodeId, user: Option<StreamId>) -> &mut Record {
        let home = self.home_of(id);
        let (node, record) = (&mut self.space[id], &mut self.records[id as usize]);
        if let Some(stream) = home.filter(|_| record.uses.is_empty()) {
            // The memory's earlier users are ordered before this point, and nowhere else.
            record.uses.note(Stamp { stream, epoch: node.epoch }, AccessKind::Write, Span::Queued);
        }
        if node.simple && (user.is_none() || user != home) {
            node.simple = false;
            (record.collective, record.graphs, record.dropped) = (None, 0, false);
            record.producers.clear();
        }
        record
    }

    /// Ends the block's open uses, and counts its own stream as using it up to now.
    pub(super) fn close_uses(&mut self, id: NodeId) {
        let home = self.home_of(id);
        self.start_tracking(id, None);
        let uses = &mut self.records[id as usize].uses;
        uses.close(&self.timeline);
        if let Some(home) = home {
            uses.note(self.timeline.now(home), AccessKind::Read, Span::Queued);
        }
    }

    pub(super) fn free_tracked(&mut self, id: NodeId) {
        if self.space[id].state == State::Detached {
            return self.space.recycle(id);
        }
        let record = self.start_tracking(id, None);
        // While the buffer lived, its streams could not go away; a graph does not keep them.
        if !std::mem::replace(&mut record.dropped, true) {
            self.close_uses(id);
        }
        if self.records[id as usize].graphs > 0 {
            return;
        }
        let (pool, bytes) = (self.pool_of(id), self.space[id].bytes);
        if matches!(self.pools[pool].phase, Phase::Asleep | Phase::Waking) {
            self.pools[pool].live -= bytes;
            self.stats.frees += 1;
            self.log_immediate_free(id);
            self.file_ready(id);
            return;
        }
        self.count_freed(id);
        if self.pools[pool].kind == PoolKind::Registered {
            // Placement must not depend on timing, so the next owner inherits the uses.
            let pool = &mut self.pools[pool];
            for stamp in self.records[id as usize].uses.stamps() {
                pool.debt.advance(stamp);
                pool.bequests.push((self.space[id].range(), stamp));
            }
            self.log_immediate_free(id);
            self.file_ready(id);
        } else if self.is_settled(id) {
            self.log_immediate_free(id);
            self.file_settled(id);
        } else {
            let holder = self.holders(id).next();
            self.log_block(Action::FreeRequested(holder), id);
            let node = &mut self.space[id];
            (node.state, node.epoch) = (State::Pending, self.stats.frees);
            self.pools[pool].pending += bytes;
            self.stats.pending_bytes += bytes;
            self.pending.push(id);
        }
    }

    /// Files the pending blocks that their own stream could now reuse.
    pub fn settle(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain(|&id| {
            let settled = self.is_settled(id);
            if settled {
                self.end_pending(id);
                self.file_settled(id);
            }
            !settled
        });
        self.pending = pending;
    }

    /// Counts a block as no longer pending. The caller takes it off the list.
    pub(super) fn end_pending(&mut self, id: NodeId) {
        let (pool, bytes) = (self.pool_of(id), self.space[id].bytes);
        self.pools[pool].pending -= bytes;
        self.stats.pending_bytes -= bytes;
        self.log_block(Action::FreeCompleted, id);
    }

    fn is_settled(&self, id: NodeId) -> bool {
        let home = self.home_of(id);
        self.records[id as usize].uses.stamps().all(|stamp| self.timeline.ordered(home, stamp))
    }

    fn file_settled(&mut self, id: NodeId) {
        let seen = self.records[id as usize].uses.stamps().all(|stamp| self.timeline.seen(stamp));
        match self.home_of(id) {
            // Only the present epoch is sure to come after the waits that ordered the stream.
            Some(home) if !seen => {
                self.file(id, self.space[id].lane, self.timeline.now(home).epoch, Clean::default())
            }
            _ => self.file_ready(id),
        };
    }
}
