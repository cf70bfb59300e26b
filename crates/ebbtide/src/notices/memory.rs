//! Wires between ranks that are threads of one process.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Heard, Notice, Wires};
use crate::lock;

/// What each rank has been sent and has not yet received.
#[derive(Default)]
pub(crate) struct Inboxes(Mutex<HashMap<usize, Vec<(usize, Heard)>>>);

struct InMemory {
    inboxes: Arc<Inboxes>,
    rank: usize,
    world: usize,
}

impl Inboxes {
    pub fn wires(self: &Arc<Self>, rank: usize, world: usize) -> Box<dyn Wires> {
        Box::new(InMemory { inboxes: self.clone(), rank, world })
    }
}

impl InMemory {
    fn post(&self, to: usize, heard: Heard) {
        lock(&self.inboxes.0).entry(to).or_default().push((self.rank, heard));
    }
}

impl Wires for InMemory {
    fn reaches(&self, _rank: usize) -> bool {
        true
    }

    fn send(&mut self, to: usize, key: u64, notice: &Notice) {
        self.post(to, Heard::Notice(key, notice.clone()));
    }

    fn has_delivered(&self, _to: usize) -> bool {
        true
    }

    fn receive(&mut self) -> Vec<(usize, Heard)> {
        lock(&self.inboxes.0).remove(&self.rank).unwrap_or_default()
    }
}

impl Drop for InMemory {
    fn drop(&mut self) {
        (0..self.world).for_each(|rank| self.post(rank, Heard::Closed));
    }
}
