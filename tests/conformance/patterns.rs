//! Real bytes under a random load: every block gets its own value, and is checked as it is freed.

use ebbtide::{Buffer, Result, Runtime, Stream};
use fastrand::Rng;

use crate::harness::{Bench, empty, from_env};

suite!(Plan::ranks(1), [sim, host, cuda]: no_byte_is_wrong_while_pages_move);

const LIVE_BLOCKS: usize = 12;
const LEAST_MOVES: u64 = 50;

/// One thread's load, on streams of its own.
pub struct Churn<'a> {
    t: &'a Bench,
    rng: Rng,
    streams: [Stream; 2],
    blocks: Vec<(Buffer<u32>, u32)>,
}

impl<'a> Churn<'a> {
    pub fn new(t: &'a Bench, runtime: &Runtime, seed: u64) -> Result<Self> {
        Ok(Self {
            t,
            rng: Rng::with_seed(seed),
            streams: [runtime.stream()?, runtime.stream()?],
            blocks: Vec::new(),
        })
    }

    /// The host waits only at the end and in trims, so it runs well ahead of the device.
    pub fn run(&mut self, steps: usize) -> Result<()> {
        let Self { t, rng, streams, blocks } = self;
        for _ in 0..steps {
            let [first, second] = [(); 2].map(|()| &streams[rng.usize(..2)]);
            if rng.usize(..LIVE_BLOCKS) < blocks.len() {
                let (block, value) = blocks.swap_remove(rng.usize(..blocks.len()));
                t.expect(first, &block, value)?;
            } else {
                let largest = t.words(256) >> [0, 0, 2, 6, 12][rng.usize(..5)];
                let (mut block, value) = (first.alloc(rng.usize(1..=largest))?, rng.u32(..));
                second.fill(&mut block, value)?;
                blocks.push((block, value));
            }
            if rng.usize(..200) == 0 {
                first.runtime().trim()?;
            }
        }
        streams.iter().try_for_each(Stream::synchronize)
    }

    pub fn finish(self) -> Result<()> {
        let check = |(block, value): &(_, u32)| self.t.expect(&self.streams[0], block, *value);
        self.blocks.iter().try_for_each(check)
    }
}

fn no_byte_is_wrong_while_pages_move(t: &Bench) -> Result<()> {
    let (runtime, _) = t.open()?;
    let rounds = from_env("CONFORMANCE_PATTERN_ROUNDS").unwrap_or(t.pick(8, 2));
    let load = |seed| {
        let mut churn = Churn::new(t, &runtime, seed)?;
        // How often pages move depends on timing, so a run that has moved too few goes on.
        let too_few = || runtime.stats().pages_moved < LEAST_MOVES;
        for _ in (0..rounds + 100).take_while(|&round| round < rounds || too_few()) {
            churn.run(250)?;
            runtime.check_invariants().unwrap();
        }
        churn.finish()
    };
    std::thread::scope(|scope| {
        let threads = [1, 2].map(|seed| scope.spawn(move || load(seed)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    let stats = runtime.stats();
    println!("{} blocks, {} pages moved", stats.allocations, stats.pages_moved);
    assert!(stats.pages_moved >= LEAST_MOVES, "too few pages moved to show anything");
    empty(&runtime)
}
