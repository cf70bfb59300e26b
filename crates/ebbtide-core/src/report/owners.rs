//! Who holds each block, with a running total for each tag and call site.
//!
//! The totals let a refusal name the largest holders without walking the blocks, and a block's
//! entry is the smaller for naming one of them.

use std::backtrace::Backtrace;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use std::panic::Location;
use std::sync::Arc;

use super::{Origin, Usage};
use crate::blocks::NodeId;
use crate::heap::Request;

type Site = (&'static str, &'static Location<'static>);

const RECENT_SITES: usize = 64;

#[derive(Clone, Copy, Default)]
pub(crate) struct Owner {
    pub requested: u64,
    total: u32,
    /// The block's place among its pool's members.
    pub member: u32,
}

pub(crate) struct Owners {
    /// By node id; valid while the block is live or pending.
    owners: Vec<Owner>,
    pub backtraces: HashMap<NodeId, Arc<Backtrace>>,
    pub labels: HashMap<NodeId, String>,
    totals: Vec<Usage>,
    places: HashMap<Site, u32>,
    /// A cache of `places`, which goes by addresses alone.
    recent: [Option<(Site, u32)>; RECENT_SITES],
}

impl Default for Owners {
    fn default() -> Self {
        let (backtraces, labels, places) = Default::default();
        Self {
            owners: Vec::new(),
            backtraces,
            labels,
            totals: Vec::new(),
            places,
            recent: [None; RECENT_SITES],
        }
    }
}

impl Owners {
    #[inline(always)]
    pub fn add(&mut self, id: NodeId, request: &Request) {
        let Origin { tag, site, .. } = request.origin;
        let slot = (std::ptr::from_ref(site).addr() / 8 + tag.as_ptr().addr()) % RECENT_SITES;
        let total = match self.recent[slot] {
            Some((known, total)) if std::ptr::eq(known.0, tag) && std::ptr::eq(known.1, site) => {
                total
            }
            _ => self.find_total(slot, (tag, site)),
        };
        if id as usize >= self.owners.len() {
            self.make_room(id);
        }
        self[id] = Owner { requested: request.requested, total, member: 0 };
        self.count_in(id, request.bytes);
    }

    /// Adds a block of `bytes` to its total, and returns the bytes that were asked for.
    #[inline]
    pub fn count_in(&mut self, id: NodeId, bytes: u64) -> u64 {
        let Owner { requested, total, .. } = self[id];
        let total = &mut self.totals[total as usize];
        (total.bytes, total.buffers) = (total.bytes + bytes, total.buffers + 1);
        requested
    }

    #[inline]
    pub fn count_out(&mut self, id: NodeId, bytes: u64) -> u64 {
        let Owner { requested, total, .. } = self[id];
        let total = &mut self.totals[total as usize];
        (total.bytes, total.buffers) = (total.bytes - bytes, total.buffers - 1);
        requested
    }

    pub fn origin(&self, id: NodeId) -> Origin {
        let Usage { tag, site, .. } = self.totals[self[id].total as usize];
        let backtrace = (!self.backtraces.is_empty()).then(|| self.backtraces.get(&id).cloned());
        Origin::new(site, tag, backtrace.flatten())
    }

    /// Gives a block's entry to the id that takes its place.
    pub fn rename(&mut self, id: NodeId, successor: NodeId) {
        self.make_room(successor);
        self[successor] = self[id];
        let backtrace = self.backtraces.remove(&id);
        self.backtraces.extend(backtrace.map(|backtrace| (successor, backtrace)));
        let label = self.labels.remove(&id);
        self.labels.extend(label.map(|label| (successor, label)));
    }

    #[inline]
    pub fn forget_details(&mut self, id: NodeId) {
        if !(self.backtraces.is_empty() && self.labels.is_empty()) {
            self.backtraces.remove(&id);
            self.labels.remove(&id);
        }
    }

    /// The totals that are not zero, largest first.
    pub fn usage(&self) -> Vec<Usage> {
        let mut usage: Vec<_> =
            self.totals.iter().filter(|total| total.buffers > 0).copied().collect();
        usage.sort_unstable_by_key(|usage| (Reverse(usage.bytes), usage.tag, usage.site));
        usage
    }

    #[cold]
    fn find_total(&mut self, slot: usize, key @ (tag, site): Site) -> u32 {
        let place = *self.places.entry(key).or_insert_with(|| {
            self.totals.push(Usage { tag, site, bytes: 0, buffers: 0 });
            self.totals.len() as u32 - 1
        });
        self.recent[slot] = Some((key, place));
        place
    }

    #[cold]
    fn make_room(&mut self, id: NodeId) {
        self.owners.resize(self.owners.len().max(id as usize + 1), Owner::default());
    }
}

impl Index<NodeId> for Owners {
    type Output = Owner;

    #[inline]
    fn index(&self, id: NodeId) -> &Owner {
        &self.owners[id as usize]
    }
}

impl IndexMut<NodeId> for Owners {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Owner {
        &mut self.owners[id as usize]
    }
}
