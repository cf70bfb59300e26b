//! What the heap says of itself: counters, history, snapshots and a full check.
//!
//! A stitched block is reported at the address that its user has. Its extents leave their homes
//! when it is made, and return when it is freed, so every byte is shown once.

mod check;
mod history;
mod owners;
mod snapshot;
mod stats;

use history::Happening;
pub(crate) use history::History;
pub use history::{Action, CollectiveId, Event, Holder, Origin};
pub(crate) use owners::Owners;
pub use snapshot::{Block, BlockState, Segment, Snapshot, StreamInfo};
pub use stats::{METRICS, Metric, PoolStats, Stats, Trimmed, Usage, metric};

use crate::blocks::{NIL, NodeId, State};
use crate::clock::StreamId;
use crate::heap::{Heap, Request};
use crate::timeline::Timeline;
use crate::tracker::{BlockId, Slice};

impl Heap {
    /// The counters.
    pub fn stats(&self, timeline: &Timeline) -> Stats {
        let Stats { reserved_bytes, live_bytes, pending_bytes, .. } = self.stats;
        Stats {
            free_bytes: reserved_bytes - live_bytes - pending_bytes,
            mapped_address_bytes: reserved_bytes + self.pages.alias_bytes,
            events: timeline.events().len() as u64,
            fences: timeline.fences_made(),
            ..self.stats
        }
    }

    /// Lowers each peak to its present value.
    pub fn reset_peaks(&mut self) {
        self.stats.peak_live_bytes = self.stats.live_bytes;
        self.stats.peak_requested_bytes = self.stats.requested_bytes;
        self.stats.peak_reserved_bytes = self.stats.reserved_bytes;
        self.pools.ids().for_each(|pool| self.pools[pool].reset_peaks());
    }

    /// Starts a new history of at most this many events, or stops recording.
    pub fn record_history(&mut self, capacity: Option<usize>) {
        self.history = capacity.map(History::new);
    }

    /// Counts a collective, and enters it in the history.
    pub fn count_collective(
        &mut self,
        timeline: &Timeline,
        (collective, stream): (CollectiveId, StreamId),
        operand: (u64, u64),
        origin: Origin,
    ) {
        self.stats.collectives += 1;
        self.log(timeline, Action::Collective(collective), operand, Some(stream), Some(origin));
    }

    /// Counts a callback that made room.
    pub fn count_eviction(&mut self) {
        self.stats.evictions += 1;
    }

    /// Counts a communicator that has failed.
    pub fn count_failure(&mut self) {
        self.stats.failures += 1;
    }

    /// Counts a failed request, and enters it in the history.
    pub fn count_out_of_memory(
        &mut self,
        timeline: &Timeline,
        request: &Request,
        device_free: u64,
    ) {
        self.stats.out_of_memory += 1;
        let (stream, origin) = (self.blocks.list(request.list).stream, request.origin.clone());
        self.log(
            timeline,
            Action::OutOfMemory(device_free),
            (0, request.requested),
            stream,
            Some(origin),
        );
    }

    /// Names a live block in snapshots and errors.
    pub fn set_label(&mut self, block: BlockId, label: String) {
        if self.blocks[block.0].state == State::Live {
            self.blocks[block.0].marked = true;
            self.owners.labels.insert(block.0, label);
        }
    }

    /// Says which bytes of which buffer these are, for a person.
    pub fn describe(&self, Slice { block, start, end }: Slice) -> String {
        let (Origin { tag, site, .. }, base) =
            (self.owners.origin(block.0), self.requested(block).start);
        let names = [tag, self.owners.labels.get(&block.0).map_or("", |label| label)];
        let names = names.iter().filter(|name| !name.is_empty()).map(|name| format!(" ({name})"));
        let (start, end, names) = (start - base, end - base, names.collect::<String>());
        format!("bytes {start}..{end} of the buffer from {site}{names}")
    }

    /// The name and counters of each pool that is open or holds memory.
    pub fn all_pool_stats(&self) -> impl Iterator<Item = (&str, PoolStats)> {
        let pools = self.pools.ids().map(|id| &self.pools[id]);
        let pools = pools.filter(|pool| !pool.closed || pool.reserved > 0);
        pools.map(|pool| (&*pool.spec.name, pool.stats()))
    }

    /// Live device memory by tag and call site, largest first.
    pub fn usage(&self) -> Vec<Usage> {
        self.owners.usage()
    }

    /// Every live, pending and free block, with a stitched one in place of its extents. Extents
    /// that are only set aside count as free.
    pub(crate) fn all_blocks(&self) -> impl Iterator<Item = NodeId> {
        self.blocks.space.iter().filter_map(|id| match self.blocks[id] {
            extent if extent.state == State::Extent && extent.previous != NIL => {
                (self.blocks[extent.previous].next == id).then_some(extent.previous)
            }
            _ => Some(id),
        })
    }

    /// Every block, and the history.
    pub fn snapshot(&self, timeline: &Timeline, device: usize) -> Snapshot {
        let mut ids: Vec<_> = self.all_blocks().collect();
        ids.sort_by_key(|&id| self.blocks[id].address);
        let adjoin = |&below: &NodeId, &above: &NodeId| {
            self.blocks[below].end() == self.blocks[above].address
                && self.pool_of(below) == self.pool_of(above)
        };
        let segments = ids.chunk_by(adjoin).map(|ids| {
            let pool = self.pool_of(ids[0]);
            Segment {
                address: self.blocks[ids[0]].address,
                bytes: ids.iter().map(|&id| self.blocks[id].bytes).sum(),
                pool: self.pools[pool].spec.name.clone(),
                pool_id: pool.0.into(),
                asleep: !self.pools[pool].holds_memory(),
                blocks: ids.iter().map(|&id| self.describe_block(timeline, id)).collect(),
            }
        });
        let streams = timeline.streams().map(|stream| StreamInfo {
            id: timeline.serial(stream),
            name: timeline.name(stream).to_owned(),
        });
        let (events, overwritten_events) =
            self.history.as_ref().map(History::events).unwrap_or_default();
        Snapshot {
            device,
            stats: self.stats(timeline),
            page_bytes: self.policy.page_for(1, 1, &self.stats),
            pending_budget: Some(self.policy.pending_budget).filter(|&bytes| bytes != u64::MAX),
            streams: streams.collect(),
            segments: segments.collect(),
            events,
            overwritten_events,
        }
    }

    fn describe_block(&self, timeline: &Timeline, id: NodeId) -> Block {
        let node = &self.blocks[id];
        let (state, holders) = match node.state {
            State::Live => (BlockState::Live, Vec::new()),
            State::Pending => (BlockState::Pending, self.holders(timeline, id).collect()),
            _ => (BlockState::Free, Vec::new()),
        };
        let is_owned = state != BlockState::Free;
        Block {
            address: node.address,
            bytes: node.bytes,
            requested_bytes: if is_owned { self.owners[id].requested } else { 0 },
            state,
            stream: serial(timeline, self.home_of(id)),
            origin: is_owned.then(|| self.owners.origin(id)),
            label: self.owners.labels.get(&id).cloned().unwrap_or_default(),
            holders,
        }
    }

    /// What keeps a dropped block from its own stream.
    pub(crate) fn holders<'a>(
        &'a self,
        timeline: &'a Timeline,
        id: NodeId,
    ) -> impl Iterator<Item = Holder> {
        let collective = self.dropped[id as usize].collective;
        let work = self.blocking_uses(timeline, id, self.home_of(id));
        work.map(move |work| Holder { stream: timeline.serial(work.stream), collective })
    }

    pub(crate) fn log(
        &mut self,
        timeline: &Timeline,
        action: Action,
        place: (u64, u64),
        stream: Option<StreamId>,
        origin: Option<Origin>,
    ) {
        if let Some(history) = &mut self.history {
            let happening = Happening::Other(Box::new((action, origin)));
            history.push(happening, place, serial(timeline, stream), None);
        }
    }

    pub(crate) fn log_block(&mut self, timeline: &Timeline, action: Action, id: NodeId) {
        if self.history.is_some() {
            let place = (self.blocks[id].address, self.owners[id].requested);
            self.log(timeline, action, place, self.home_of(id), Some(self.owners.origin(id)));
        }
    }

    /// Logs the move of each extent `into` a stitched block, or back home.
    pub(crate) fn log_stitching(&mut self, timeline: &Timeline, id: NodeId, into: bool) {
        if self.history.is_none() {
            return;
        }
        let mut in_view = self.blocks[id].address;
        for extent in self.blocks.extents(id) {
            let (home, bytes) = (self.blocks[extent].address, self.blocks[extent].bytes);
            let (from, to) = if into { (home, in_view) } else { (in_view, home) };
            self.log(timeline, Action::PageMoved(from), (to, bytes), self.home_of(id), None);
            in_view += bytes;
        }
    }

    pub(crate) fn log_alloc(&mut self, timeline: &Timeline, id: NodeId) {
        if !self.log_briefly(timeline, Happening::Alloc, id) {
            self.log_block(timeline, Action::Alloc, id);
        }
    }

    #[inline(never)]
    pub(crate) fn log_immediate_free(&mut self, timeline: &Timeline, id: NodeId) {
        if self.history.is_some() && !self.log_briefly(timeline, Happening::Free, id) {
            self.log_block(timeline, Action::FreeRequested(None), id);
            self.log_block(timeline, Action::FreeCompleted, id);
        }
    }

    /// Returns false if it logged nothing: a backtrace does not fit a brief entry.
    #[inline]
    fn log_briefly(&mut self, timeline: &Timeline, happening: Happening, id: NodeId) -> bool {
        let (origin, stream) = (self.owners.origin(id), serial(timeline, self.home_of(id)));
        let history = self.history.as_mut().filter(|_| origin.backtrace.is_none());
        let place = (self.blocks[id].address, self.owners[id].requested);
        history.map(|history| history.push(happening, place, stream, Some(&origin))).is_some()
    }
}

fn serial(timeline: &Timeline, stream: Option<StreamId>) -> u64 {
    stream.map_or(0, |stream| timeline.serial(stream))
}
