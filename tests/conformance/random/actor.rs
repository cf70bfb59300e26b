//! One thread of a random program: what it owns, and what must hold after each of its steps.

use std::any::Any;
use std::sync::{Arc, Mutex};

use ebbtide::sim::ForeignGraph;
use ebbtide::{
    Buffer, Communicator, Fence, Gate, Graph, GraphPool, GrowableBuffer, HostBuffer, InFlight,
    Pool, Runtime, Stream,
};
use fastrand::Rng;

use super::steps::{BLOCKS, STEPS};
use super::world::World;

pub struct Block {
    pub buffer: Buffer<u32>,
    /// The name of its pool, if that can be reset.
    pub pool: Option<String>,
    pub revoked: bool,
    /// Its last element is the output of a call that cannot have succeeded.
    pub spoilt: bool,
    /// A graph from another capture uses it.
    pub captured: bool,
    /// A launch may replace its contents at any time, so `spoilt` says nothing.
    pub rewritten: bool,
    /// A guard of it was forgotten. A launch would wait a second for that guard to end.
    pub guarded: bool,
}

pub struct Growable {
    pub buffer: GrowableBuffer<u32>,
    pub committed: [bool; BLOCKS],
}

#[derive(Clone)]
pub struct Comm {
    pub handle: Communicator,
    /// [`World::peer_aborts`], read after the join.
    pub joined_after: u64,
}

impl Comm {
    /// Whether its peer has aborted, so that no call made from now on can succeed.
    pub fn is_doomed(&self, world: &World) -> bool {
        self.joined_after < *world.peer_aborts.lock().unwrap()
    }
}

pub struct Launchable {
    pub graph: Graph,
    /// The addresses of the program's buffers that its collectives write.
    pub results: Vec<(u64, Comm)>,
}

/// The application orders its launches, so it keeps to one stream and to buffers of its own.
pub struct Foreign {
    pub graph: ForeignGraph,
    pub stream: Stream,
    /// A pool that it uses, and must not be launched without.
    pub pool: Option<Pool>,
}

/// What the eviction callback may drop, last first.
pub type Cache = Arc<Mutex<Vec<Box<dyn Any + Send>>>>;

pub struct Actor<'a> {
    pub world: &'a World,
    pub runtime: Runtime,
    pub rng: Rng,
    /// Whether other threads are running, so that the streams and pools are not ours alone.
    pub forked: bool,
    pub gates: Vec<Gate>,
    pub streams: Vec<Stream>,
    /// Each with the stream that it was made from.
    pub untracked: Vec<(Stream, Stream)>,
    pub blocks: Vec<Block>,
    pub growables: Vec<Growable>,
    pub host_buffers: Vec<HostBuffer<u32>>,
    pub fences: Vec<Fence>,
    pub pools: Vec<Pool>,
    pub graph_pools: Vec<GraphPool>,
    pub graphs: Vec<Launchable>,
    pub foreign_graphs: Vec<Foreign>,
    /// Each with whether it is doomed.
    pub in_flight: Vec<(InFlight<Buffer<u32>>, bool)>,
    pub comms: [Option<Comm>; 2],
    pub cache: Cache,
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
        let actor = Self::on(world, runtime, streams);
        let cache = Arc::downgrade(&actor.cache);
        runtime.on_pressure(move |_| {
            let evicted = cache.upgrade().and_then(|cache| cache.lock().unwrap().pop());
            evicted.is_some()
        });
        actor
    }

    fn on(world: &'a World, runtime: &Runtime, streams: Vec<Stream>) -> Self {
        Self {
            world,
            runtime: runtime.clone(),
            rng: Rng::with_seed(0),
            forked: false,
            gates: Vec::new(),
            streams,
            untracked: Vec::new(),
            blocks: Vec::new(),
            growables: Vec::new(),
            host_buffers: Vec::new(),
            fences: Vec::new(),
            pools: Vec::new(),
            graph_pools: vec![runtime.graph_pool()],
            graphs: Vec::new(),
            foreign_graphs: Vec::new(),
            in_flight: Vec::new(),
            comms: [None, None],
            cache: Cache::default(),
        }
    }

    pub fn step(&mut self, number: u64) {
        self.rng.seed(number);
        let mut ticket = self.rng.u32(..STEPS.iter().map(|step| step.0).sum::<u32>());
        let drawn = STEPS
            .iter()
            .find(|step| ticket.checked_sub(step.0).map(|left| ticket = left).is_none());
        let &(_, name, step) = drawn.unwrap();
        let (world, place) = (self.world, self.world.begin(name));
        step(self).unwrap_or_else(|error| world.fail(place, error));
        self.runtime.check_invariants().unwrap();
        assert_eq!(world.sim.violations(), []);
        assert!(self.runtime.stats().peak_reserved_bytes <= world.limit, "reserved over the limit");
        let held = world.sim.peak_physical_bytes();
        assert!(held <= world.limit, "the device held {held} under a limit of {}", world.limit);
    }

    /// Whether nothing can stop a stream, fail a call or take memory behind this thread's back.
    pub fn is_undisturbed(&self) -> bool {
        !self.forked && self.gates.is_empty() && !self.world.is_sabotaged()
    }

    /// The checker cannot see two live buffers overlap on one stream, so that is checked here.
    pub fn keep(&mut self, buffer: Buffer<u32>, pool: Option<String>) -> &mut Block {
        let end = |buffer: &Buffer<u32>| buffer.address() + 4 * buffer.len() as u64;
        assert!(buffer.address().is_multiple_of(256));
        for Block { buffer: other, .. } in self.blocks.iter().filter(|block| !block.revoked) {
            let apart = end(&buffer) <= other.address() || end(other) <= buffer.address();
            assert!(apart, "{buffer:?} overlaps {other:?}");
        }
        self.blocks.push(Block {
            buffer,
            pool,
            revoked: false,
            spoilt: false,
            captured: false,
            rewritten: false,
            guarded: false,
        });
        self.blocks.last_mut().unwrap()
    }

    /// Runs a few steps on two threads that share the streams, pools and communicators.
    pub fn fork(&mut self) {
        let mut other = Self::on(self.world, &self.runtime, self.streams.clone());
        other.blocks = self.blocks.split_off(self.blocks.len() / 2);
        other.growables = self.growables.split_off(self.growables.len() / 2);
        other.graphs = self.graphs.split_off(self.graphs.len() / 2);
        (other.pools, other.comms) = (self.pools.clone(), self.comms.clone());
        other.cache = self.cache.clone();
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
        self.growables.append(&mut other.growables);
        self.graphs.append(&mut other.graphs);
    }
}
