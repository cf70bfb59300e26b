//! Destroying graphs.
//!
//! For a graph with branches, as NCCL's have, the driver first waits for the whole device, and no
//! thread can queue work meanwhile. Beside a call whose peer is waiting for this process, that is a
//! deadlock. So a graph goes on another thread, in a *lull* with no such call.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::Engine;
use super::comm::in_a_lull;
use crate::backend::{Backend, RawGraph};
use crate::background::{self, Teardown};
use crate::lock;
use crate::locks::Unlocked;

/// How long a drop gives the first try. On an idle device, the graph has then gone before the
/// caller queues work that the driver would wait for.
const COURTESY: Duration = Duration::from_millis(200);
const BETWEEN_TRIES: Duration = Duration::from_millis(2);

/// A runtime's graphs that have yet to go. Whoever adds the first sees to them all.
#[derive(Clone, Default)]
pub(super) struct Discarded(Arc<Mutex<VecDeque<RawGraph>>>);

impl Discarded {
    /// Returns whether it is the first.
    fn add(&self, graph: RawGraph) -> bool {
        let mut graphs = lock(&self.0);
        graphs.push_back(graph);
        graphs.len() == 1
    }

    fn drain_from(&self, first: RawGraph, mut destroy: impl FnMut(RawGraph)) {
        let mut next = Some(first);
        while let Some(graph) = next {
            destroy(graph);
            let mut graphs = lock(&self.0);
            graphs.pop_front();
            next = graphs.front().copied();
        }
    }
}

fn destroy_in_a_lull(backend: &Unlocked<dyn Backend>, graph: RawGraph, mut put_off: impl FnMut()) {
    while !in_a_lull(backend.context_id(), || backend.destroy_graph(graph)) {
        put_off();
        std::thread::sleep(BETWEEN_TRIES);
    }
}

impl Engine {
    /// NCCL does not free a communicator until its graphs have gone, so that may be closed at once.
    pub(super) fn discard_graph(&self, graph: RawGraph) {
        if !self.discarded.add(graph) {
            return;
        }
        let (discarded, backend) = (self.discarded.clone(), self.backend.clone());
        let (teardown, (caller, first_try)) = (Teardown::begin(), mpsc::channel::<()>());
        let spawned = background::spawn("discard", move || {
            let mut caller = Some(caller);
            discarded.drain_from(graph, |next| destroy_in_a_lull(&backend, next, || caller = None));
            drop((backend, caller, teardown));
        });
        match spawned {
            Ok(()) => _ = first_try.recv_timeout(COURTESY),
            Err(_) => self.discarded.drain_from(graph, |next| self.backend.destroy_graph(next)),
        }
    }
}
