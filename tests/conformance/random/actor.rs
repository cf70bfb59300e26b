//! One thread of a random program: what it owns, and what must hold after each of its steps.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide::sim::{ForeignGraph, Sim};
use ebbtide::{
    Buffer, Communicator, Error, Fence, Gate, Graph, GraphPool, InFlight, Pool, Runtime, Stream,
};
use fastrand::Rng;

use super::steps::STEPS;

/// What a program's threads share.
pub struct World {
    pub sim: Sim,
    limit: u64,
    /// Few programs may hold streams, since waiting behind a gate takes real time.
    pub uses_gates: bool,
    pub uses_failures: bool,
    pub uses_threads: bool,
    /// A failure has been injected or a communicator aborted.
    pub sabotaged: AtomicBool,
    story: Mutex<Vec<(&'static str, Option<Error>)>>,
}

impl World {
    pub fn new(sim: Sim, limit: u64, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed.rotate_left(32) ^ 1);
        Self {
            sim,
            limit,
            uses_gates: rng.u8(..4) == 0,
            uses_failures: rng.u8(..3) == 0,
            uses_threads: rng.u8(..5) == 0,
            sabotaged: false.into(),
            story: Mutex::default(),
        }
    }

    pub fn story(&self) -> String {
        let line = |(name, error): &(_, Option<Error>)| match error {
            Some(error) => format!("  {name}: {}\n", error.to_string().lines().next().unwrap()),
            None => format!("  {name}\n"),
        };
        self.story.lock().unwrap().iter().map(line).collect()
    }

    fn can_explain(&self, error: &Error) -> bool {
        let sabotaged = self.sabotaged.load(Relaxed);
        match error {
            Error::OutOfMemory(_) | Error::Unavailable(_) | Error::Capture(_) => true,
            Error::Timeout { .. } => self.uses_gates,
            Error::Collective(_) => sabotaged,
            Error::Driver { message, .. } => sabotaged && message == "injected failure",
            _ => false,
        }
    }
}

pub struct Block {
    pub buffer: Buffer<u32>,
    /// The name of its pool, if that can be reset.
    pub pool: Option<String>,
    pub revoked: bool,
}

pub struct Actor<'a> {
    pub world: &'a World,
    pub runtime: Runtime,
    pub rng: Rng,
    /// Whether other threads are running, so that the streams and pools are not ours alone.
    pub forked: bool,
    pub gates: Vec<Gate>,
    pub streams: Vec<Stream>,
    pub blocks: Vec<Block>,
    pub fences: Vec<Fence>,
    pub pools: Vec<Pool>,
    pub graph_pools: Vec<GraphPool>,
    pub graphs: Vec<Graph>,
    pub foreign_graphs: Vec<(ForeignGraph, Stream)>,
    pub in_flight: Vec<InFlight<Buffer<u32>>>,
    pub comm: Option<Communicator>,
}

/// Removes a random item.
pub fn take<T>(rng: &mut Rng, items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(rng.usize(..items.len())))
}

pub fn any<'a, T>(rng: &mut Rng, items: &'a mut [T]) -> Option<&'a mut T> {
    rng.choice(items)
}

impl<'a> Actor<'a> {
    pub fn new(world: &'a World, runtime: &Runtime) -> Self {
        let streams = (0..2).map(|_| runtime.stream().unwrap()).collect();
        Self::on(world, runtime, streams)
    }

    fn on(world: &'a World, runtime: &Runtime, streams: Vec<Stream>) -> Self {
        Self {
            world,
            runtime: runtime.clone(),
            rng: Rng::with_seed(0),
            forked: false,
            gates: Vec::new(),
            streams,
            blocks: Vec::new(),
            fences: Vec::new(),
            pools: Vec::new(),
            graph_pools: vec![runtime.graph_pool()],
            graphs: Vec::new(),
            foreign_graphs: Vec::new(),
            in_flight: Vec::new(),
            comm: None,
        }
    }

    pub fn step(&mut self, number: u64) {
        self.rng.seed(number);
        let mut ticket = self.rng.u32(..STEPS.iter().map(|step| step.0).sum::<u32>());
        let drawn = STEPS
            .iter()
            .find(|step| ticket.checked_sub(step.0).map(|left| ticket = left).is_none());
        let &(_, name, step) = drawn.unwrap();
        let error = step(self).err();
        self.world.story.lock().unwrap().push((name, error.clone()));
        if let Some(error) = error {
            assert!(self.world.can_explain(&error), "{name}: {error:?}");
        }
        self.runtime.check_invariants().unwrap();
        assert_eq!(self.world.sim.violations(), []);
        let reserved = self.runtime.stats().peak_reserved_bytes;
        assert!(reserved <= self.world.limit, "over the limit");
    }

    /// The checker cannot see two live buffers overlap on one stream, so that is checked here.
    pub fn keep(&mut self, buffer: Buffer<u32>, pool: Option<String>) {
        let end = |buffer: &Buffer<u32>| buffer.address() + 4 * buffer.len() as u64;
        assert!(buffer.address().is_multiple_of(256));
        for Block { buffer: other, .. } in self.blocks.iter().filter(|block| !block.revoked) {
            let apart = end(&buffer) <= other.address() || end(other) <= buffer.address();
            assert!(apart, "{buffer:?} overlaps {other:?}");
        }
        let revoked = false;
        self.blocks.push(Block { buffer, pool, revoked });
    }

    /// Runs a few steps on two threads that share the streams, pools and communicator.
    pub fn fork(&mut self) {
        let mut other = Self::on(self.world, &self.runtime, self.streams.clone());
        other.blocks = self.blocks.split_off(self.blocks.len() / 2);
        other.graphs = self.graphs.split_off(self.graphs.len() / 2);
        (other.pools, other.comm) = (self.pools.clone(), self.comm.clone());
        let start = std::sync::Barrier::new(2);
        let run = |actor: &mut Self, mut rng: Rng| {
            actor.forked = true;
            start.wait();
            (0..12).for_each(|_| actor.step(rng.u64(..)));
            actor.forked = false;
        };
        let (ours, theirs) = (self.rng.fork(), self.rng.fork());
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| run(&mut other, theirs));
            run(self, ours);
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
        self.blocks.append(&mut other.blocks);
        self.graphs.append(&mut other.graphs);
    }
}
