//! Counters, history and snapshots.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Heap, Request};
use crate::clock::StreamId;
use crate::history::{Action, CollectiveId, Happening, History, Holder, Origin};
use crate::snapshot::{Block, BlockState, Segment, Snapshot, StreamInfo};
use crate::space::{NodeId, State};
use crate::stats::{Stats, Usage};

impl Heap {
    /// The counters.
    pub fn stats(&self) -> Stats {
        let Stats { reserved_bytes, live_bytes, pending_bytes, .. } = self.stats;
        Stats {
            free_bytes: reserved_bytes - live_bytes - pending_bytes,
            mapped_address_bytes: reserved_bytes + self.retired_bytes,
            events: self.timeline.events().len() as u64,
            fences: self.timeline.fences_made(),
            ..self.stats
        }
    }

    /// Lowers each peak to its present value.
    pub fn reset_peaks(&mut self) {
        self.stats.peak_live_bytes = self.stats.live_bytes;
        self.stats.peak_requested_bytes = self.stats.requested_bytes;
        self.stats.peak_reserved_bytes = self.stats.reserved_bytes;
        self.pools.iter_mut().for_each(|pool| pool.reset_peaks());
    }

    /// Starts a new history of at most this many events, or stops recording.
    pub fn record_history(&mut self, capacity: Option<usize>) {
        self.history = capacity.map(History::new);
    }

    /// Counts a collective, and enters it in the history.
    pub fn count_collective(
        &mut self,
        collective: CollectiveId,
        (address, bytes): (u64, u64),
        stream: StreamId,
        origin: Origin,
    ) {
        self.stats.collectives += 1;
        self.log(Action::Collective(collective), address, bytes, Some(stream), Some(origin));
    }

    /// Counts a failed request, and enters it in the history.
    pub fn count_out_of_memory(&mut self, request: &Request, device_free: u64) {
        self.stats.out_of_memory += 1;
        let (stream, origin) = (self.lanes[request.lane.0 as usize].stream, request.origin.clone());
        self.log(Action::OutOfMemory(device_free), 0, request.requested, stream, Some(origin));
    }

    /// Live device memory by tag and call site, largest first.
    pub fn usage(&self) -> Vec<Usage> {
        let mut by_origin = HashMap::new();
        for id in self.space.iter().filter(|&id| self.space[id].state == State::Live) {
            if self.pools[self.pool_of(id)].holds_memory() {
                let Origin { tag, site, .. } = self.records[id as usize].origin;
                let blank = Usage { tag, site, bytes: 0, buffers: 0 };
                let usage = by_origin.entry((tag, site)).or_insert(blank);
                usage.bytes += self.space[id].bytes;
                usage.buffers += 1;
            }
        }
        let mut usage: Vec<Usage> = by_origin.into_values().collect();
        usage.sort_unstable_by_key(|usage| (Reverse(usage.bytes), usage.tag, usage.site));
        usage
    }

    /// Every block, and the history.
    pub fn snapshot(&self, device: usize) -> Snapshot {
        let mut segments: Vec<Segment> = Vec::new();
        for id in self.space.iter().filter(|&id| self.space[id].state.is_backed()) {
            let (block, pool) = (self.describe_block(id), self.pool_of(id));
            match segments.last_mut() {
                Some(last)
                    if last.address + last.bytes == block.address
                        && last.pool_id == pool as u64 =>
                {
                    last.bytes += block.bytes;
                    last.blocks.push(block);
                }
                _ => segments.push(Segment {
                    address: block.address,
                    bytes: block.bytes,
                    pool: self.pools[pool].name.clone(),
                    pool_id: pool as u64,
                    asleep: !self.pools[pool].holds_memory(),
                    blocks: vec![block],
                }),
            }
        }
        let streams = self.timeline.streams().map(|stream| StreamInfo {
            id: self.timeline.serial(stream),
            name: self.timeline.name(stream).to_owned(),
        });
        let (events, overwritten_events) =
            self.history.as_ref().map(History::events).unwrap_or_default();
        Snapshot {
            device,
            stats: self.stats(),
            page_bytes: self.policy.page_for(1, &self.stats),
            pending_budget: Some(self.policy.pending_budget).filter(|&bytes| bytes != u64::MAX),
            streams: streams.collect(),
            segments,
            events,
            overwritten_events,
        }
    }

    fn describe_block(&self, id: NodeId) -> Block {
        let node = &self.space[id];
        let state = match node.state {
            State::Live => BlockState::Live,
            State::Pending => BlockState::Pending,
            _ => BlockState::Free,
        };
        let record = self.records.get(id as usize).filter(|_| state != BlockState::Free);
        Block {
            address: node.address,
            bytes: node.bytes,
            requested_bytes: record.map_or(0, |record| record.requested),
            state,
            stream: self.serial(self.home_of(id)),
            origin: record.map(|record| record.origin.clone()),
            holders: match state {
                BlockState::Pending => self.holders(id).collect(),
                _ => Vec::new(),
            },
        }
    }

    /// What keeps a dropped block from its own stream.
    pub(super) fn holders(&self, id: NodeId) -> impl Iterator<Item = Holder> + '_ {
        let (home, record) = (self.home_of(id), &self.records[id as usize]);
        let stamps = record.uses.stamps().filter(move |&stamp| !self.timeline.ordered(home, stamp));
        stamps.map(|stamp| Holder {
            stream: self.timeline.serial(stamp.stream),
            collective: record.collective,
        })
    }

    fn serial(&self, stream: Option<StreamId>) -> u64 {
        stream.map_or(0, |stream| self.timeline.serial(stream))
    }

    pub(super) fn log(
        &mut self,
        action: Action,
        address: u64,
        bytes: u64,
        stream: Option<StreamId>,
        origin: Option<Origin>,
    ) {
        let stream = self.serial(stream);
        if let Some(history) = &mut self.history {
            let happening = Happening::Other(Box::new((action, origin)));
            history.push(happening, (address, bytes), stream, None);
        }
    }

    pub(super) fn log_block(&mut self, action: Action, id: NodeId) {
        if self.history.is_some() {
            let record = &self.records[id as usize];
            let (bytes, origin) = (record.requested, record.origin.clone());
            self.log(action, self.space[id].address, bytes, self.home_of(id), Some(origin));
        }
    }

    #[inline(never)]
    pub(super) fn log_alloc(&mut self, id: NodeId) {
        if !self.log_briefly(Happening::Alloc, id) {
            self.log_block(Action::Alloc, id);
        }
    }

    #[inline(never)]
    pub(super) fn log_immediate_free(&mut self, id: NodeId) {
        if !self.log_briefly(Happening::Free, id) {
            self.log_block(Action::FreeRequested(None), id);
            self.log_block(Action::FreeCompleted, id);
        }
    }

    /// Returns false if it logged nothing: a backtrace does not fit a brief entry.
    #[inline]
    fn log_briefly(&mut self, happening: Happening, id: NodeId) -> bool {
        let (record, stream) = (&self.records[id as usize], self.serial(self.home_of(id)));
        let history = self.history.as_mut().filter(|_| record.origin.backtrace.is_none());
        let Some(history) = history else { return false };
        let block = (self.space[id].address, record.requested);
        history.push(happening, block, stream, Some(&record.origin));
        true
    }
}
