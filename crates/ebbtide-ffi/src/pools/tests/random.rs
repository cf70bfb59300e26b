//! Random programs that are correct on PyTorch's allocator.
//!
//! Each orders the uses of one pool among themselves, and nothing else. On the host backend graphs
//! are lists of writes, and each block's contents show whether it shares bytes with another.

use ebbtide::BackendKind;
use fastrand::Rng;

use super::*;

#[derive(Clone, Copy)]
struct Block {
    address: u64,
    bytes: usize,
    stream: usize,
}

#[derive(Default)]
struct Model {
    references: u64,
    live: Vec<Block>,
    /// Everything that was ever allocated from it.
    written: Vec<Block>,
    graphs: Vec<ForeignGraph>,
    checkpoints: Vec<(Box<Checkpoint>, Vec<Block>)>,
    /// The stream that last used the pool, and those that blocks were recorded on since a launch.
    last: usize,
    recorded: Vec<usize>,
}

struct Run<'a> {
    p: &'a Program,
    random: Rng,
    on_host: bool,
    pools: BTreeMap<PoolId, Model>,
    /// Blocks of no pool, or of a released one.
    loose: Vec<Block>,
    restored_bytes: usize,
}

/// Every block begins at a multiple of 256, so two that overlap share one of these words.
fn words(block: Block) -> impl Iterator<Item = *mut u64> {
    (0..block.bytes as u64).step_by(256).map(move |offset| (block.address + offset) as *mut u64)
}

impl Run<'_> {
    fn stamp(&self, block: Block, value: u64) {
        // SAFETY: on the host an address is a pointer, and the block's memory is mapped.
        words(block).take_while(|_| self.on_host).for_each(|word| unsafe { word.write(value) });
    }

    fn check_stamp(&self, block: Block) {
        let mut words = words(block).take_while(|_| self.on_host);
        // SAFETY: as above.
        assert!(words.all(|word| unsafe { word.read() } == block.address), "a block was shared");
    }

    fn alloc(&mut self, stream: usize, pool: Option<PoolId>) -> Block {
        let most = [4096, MIB, if self.on_host { 6 * MIB } else { 40 * MIB }];
        let most = most[self.random.usize(..3)];
        let bytes = self.random.usize(8..most);
        let block = Block { address: self.p.alloc(stream, pool, bytes), bytes, stream };
        self.stamp(block, block.address);
        block
    }

    fn free(&self, block: Block) {
        self.check_stamp(block);
        self.p.free(block.address);
    }

    fn follow(&self, stream: usize, earlier: usize) {
        self.p.stream(stream).wait_for(self.p.stream(earlier)).unwrap();
    }

    fn use_the_cache(&mut self, stream: usize) {
        if self.loose.len() > self.random.usize(..12) {
            let block = self.loose.swap_remove(self.random.usize(..self.loose.len()));
            return self.free(block);
        }
        let block = self.alloc(stream, None);
        self.loose.push(block);
    }

    fn use_a_pool(&mut self, id: PoolId, pool: &mut Model, stream: usize, captured: bool) {
        let mut held_back = Vec::new();
        for _ in 0..self.random.usize(1..16) {
            let other = (stream + self.random.usize(1..3)) % 3;
            if self.random.u8(..5) == 0 {
                self.use_the_cache(other);
            } else if pool.live.len() > self.random.usize(..10) {
                let block = pool.live.swap_remove(self.random.usize(..pool.live.len()));
                if self.random.u8(..4) == 0 && block.stream != other {
                    if captured {
                        held_back.push(block.address);
                    } else {
                        self.follow(other, stream);
                        plug_in::write_unseen(self.p.stream(other), block.address, 8);
                        pool.recorded.push(other);
                    }
                    self.p.record(other, block.address);
                }
                self.free(block);
            } else {
                let block = self.alloc(stream, Some(id));
                assert!(!held_back.contains(&block.address));
                pool.live.push(block);
                pool.written.push(block);
            }
        }
    }

    /// Returns whether the pool still has a reference.
    fn step(&mut self, id: PoolId, pool: &mut Model) -> bool {
        let (p, stream) = (self.p, self.random.usize(..3));
        self.follow(stream, std::mem::replace(&mut pool.last, stream));
        match self.random.u8(..if pool.references == 0 { 2 } else { 9 }) {
            0 if !self.on_host => {
                let (graph, ()) = p.capture(stream, id, || self.use_a_pool(id, pool, stream, true));
                pool.graphs.push(graph);
                pool.references += 1;
            }
            0..=2 => {
                ok(ebbtide_pool_begin(p.c(), id));
                pool.references += 1;
                let first = self.alloc(stream, Some(id));
                pool.live.push(first);
                self.use_a_pool(id, pool, stream, false);
                ok(ebbtide_pool_end(p.c(), id));
            }
            3 | 4 => {
                pool.recorded.drain(..).for_each(|user| self.follow(stream, user));
                pool.graphs.iter().for_each(|graph| graph.launch(p.stream(stream)).unwrap());
                pool.written.iter().rev().take(8).for_each(|&block| self.stamp(block, 0));
                pool.live.iter().for_each(|&block| self.stamp(block, block.address));
            }
            5 => pool.checkpoints.push((p.checkpoint(id), pool.live.clone())),
            6 if !pool.checkpoints.is_empty() => {
                let (saved, live) = &pool.checkpoints[self.random.usize(..pool.checkpoints.len())];
                ok(ebbtide_checkpoint_restore(p.c(), Some(saved)));
                pool.live = live.clone();
                for &block in live {
                    self.stamp(block, block.address);
                    self.restored_bytes += block.bytes;
                }
            }
            _ => {
                ok(ebbtide_pool_release(p.c(), id));
                pool.references -= 1;
            }
        }
        assert_eq!(result(|out| ebbtide_pool_references(p.c(), id, out)), pool.references);
        if pool.references > 0 {
            let mut live: Vec<_> = pool.live.iter().map(|block| block.address).collect();
            live.sort_unstable();
            assert_eq!(p.live(id), live);
        }
        pool.references > 0
    }
}

fn run(p: &Program, seed: u64, steps: usize) {
    let mut run = Run {
        p,
        random: Rng::with_seed(seed),
        on_host: p.runtime().device().backend == BackendKind::Host,
        pools: BTreeMap::new(),
        loose: Vec::new(),
        restored_bytes: 0,
    };
    for _ in 0..steps {
        let (id, stream) = (PoolId(0, run.random.u64(1..4)), run.random.usize(..3));
        match run.random.u8(..16) {
            0 => _ = p.empty_cache(),
            1 => ok(ebbtide_trim(p.c())),
            2..8 => run.use_the_cache(stream),
            _ => {
                let mut pool = run.pools.remove(&id).unwrap_or_default();
                match run.step(id, &mut pool) {
                    true => _ = run.pools.insert(id, pool),
                    false => run.loose.append(&mut pool.live),
                }
            }
        }
        assert_eq!(p.sim.violations(), [], "seed {seed}");
        p.check();
    }
    let stitched = p.runtime().stats().pages_moved;
    assert!(run.restored_bytes > 0 && stitched > 0, "seed {seed} shows too little");
    for (id, mut pool) in std::mem::take(&mut run.pools) {
        (0..pool.references).for_each(|_| ok(ebbtide_pool_release(p.c(), id)));
        run.loose.append(&mut pool.live);
    }
    run.loose.iter().for_each(|&block| run.free(block));
    assert_eq!(p.empty_cache(), 0, "seed {seed}");
    assert_eq!(p.runtime().stats().mapped_address_bytes, 0, "seed {seed}");
    p.check();
}

#[test]
fn on_the_simulator() {
    for seed in 0..12 {
        let schedules = [Schedule::HostAhead, Schedule::Eager, Schedule::Seeded(seed)];
        run(&Program::simulated(16 << 10, schedules[seed as usize % 3]), seed, 600);
    }
}

#[test]
fn on_the_host() {
    for seed in 0..2 {
        let runtime = Runtime::builder().backend(BackendKind::Host).limit("2GiB").open().unwrap();
        run(&Program::new(runtime, Sim::default()), seed, 600);
    }
}
