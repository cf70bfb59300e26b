//! Destroying graphs.
//!
//! For some graphs the driver first waits for the whole device, and no thread can queue work
//! meanwhile. Beside a call whose peer is waiting for this process, that is a deadlock. So a graph
//! goes in a *lull*, when no communicator on the device has an unfinished call.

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

/// A runtime's graphs that await a lull. While there are any, one thread looks for it.
#[derive(Clone, Default)]
pub(super) struct Discarded(Arc<Mutex<Vec<RawGraph>>>);

impl Discarded {
    fn destroy(&self, backend: &Unlocked<dyn Backend>) {
        let graphs = std::mem::take(&mut *lock(&self.0));
        graphs.into_iter().for_each(|graph| backend.destroy_graph(graph));
    }
}

impl Engine {
    /// NCCL does not free a communicator until its graphs have gone, so that may be closed at once.
    pub(super) fn discard_graph(&self, graph: RawGraph) {
        {
            let mut graphs = lock(&self.discarded.0);
            graphs.push(graph);
            if graphs.len() > 1 {
                return;
            }
        }
        let (discarded, backend) = (self.discarded.clone(), self.backend.clone());
        let (teardown, (first_try, tried)) = (Teardown::begin(), mpsc::channel::<()>());
        let spawned = background::spawn("discard", move || {
            let mut first_try = Some(first_try);
            while !in_a_lull(backend.context_id(), || discarded.destroy(&backend)) {
                first_try.take();
                std::thread::sleep(BETWEEN_TRIES);
            }
            drop((backend, first_try, teardown));
        });
        match spawned {
            Ok(()) => _ = tried.recv_timeout(COURTESY),
            Err(_) => self.discarded.destroy(&self.backend),
        }
    }
}
