//! Captures, and launches that run each of a graph's branches on a thread.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::worker::{Job, Step, run_caught};
use crate::backend::Opaque;
use crate::backend::branches::{Branches, Node};
use crate::backend::monitor::Monitor;
use crate::{Error, Result, lock};

/// What a capture has recorded, and what it keeps alive.
#[derive(Default)]
pub(super) struct Recording {
    pub steps: Branches<Step>,
    pub tokens: Vec<Opaque>,
}

pub(super) struct Capture {
    pub id: u64,
    /// `None` once it has ended.
    recording: Mutex<Option<Recording>>,
}

fn ended() -> Error {
    Error::Capture("the capture has ended".into())
}

impl Capture {
    pub fn open() -> Arc<Self> {
        static CAPTURES: AtomicU64 = AtomicU64::new(1);
        let id = CAPTURES.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { id, recording: Mutex::new(Some(Recording::default())) })
    }

    pub fn is_open(&self) -> bool {
        lock(&self.recording).is_some()
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut Recording) -> R) -> Result<R> {
        lock(&self.recording).as_mut().map(change).ok_or_else(ended)
    }

    pub fn close(&self) -> Result<Recording> {
        let recording = lock(&self.recording).take().ok_or_else(ended)?;
        match recording.steps.are_joined() {
            true => Ok(recording),
            false => Err(Error::Capture("it ended with work that was not joined to it".into())),
        }
    }
}

impl Recording {
    pub fn launch(self: &Arc<Self>) -> Job {
        let jobs = self.steps.nodes.iter().map(|(branch, node)| match *node {
            Node::Work(ref step) => (*branch, Node::Work(step())),
            Node::Record(point) => (*branch, Node::Record(point)),
            Node::Wait(point) => (*branch, Node::Wait(point)),
        });
        let mut branches: Vec<_> = (0..self.steps.count()).map(|_| Vec::new()).collect();
        jobs.for_each(|(branch, node)| branches[branch].push(node));
        let graph = Arc::clone(self);
        Box::new(move || {
            let (_alive, reached) = (graph, &Monitor::default());
            let first = branches.remove(0);
            std::thread::scope(|scope| {
                let others: Vec<_> =
                    branches.into_iter().map(|nodes| scope.spawn(|| run(nodes, reached))).collect();
                let outcome = run(first, reached);
                others.into_iter().flat_map(|thread| thread.join()).fold(outcome, Result::and)
            })
        })
    }
}

/// Jobs after a failure still run, so that peers and other branches are not left waiting.
fn run(nodes: Vec<Node<Job>>, reached: &Monitor<HashSet<usize>>) -> Result<()> {
    let mut outcome = Ok(());
    for node in nodes {
        match node {
            Node::Work(job) => outcome = outcome.and(run_caught(job)),
            Node::Record(point) => _ = reached.update(|reached| reached.insert(point)),
            Node::Wait(point) => drop(reached.wait(|reached| reached.contains(&point))),
        }
    }
    outcome
}
