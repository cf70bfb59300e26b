//! Runs one mode on one rank: from an empty allocator, through checked and timed steps.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ebbtide::{
    AccountBasis, BackendKind, Graph, HistoryOptions, Pool, Reduce, Registration, Runtime, Snapshot,
};
use ebbtide_launch::Rank;

use crate::check::Check;
use crate::kernels::Kernels;
use crate::modes::Strategy;
use crate::network::{Network, Piece};
use crate::shape::Shard;
use crate::values::Float;
use crate::{Comparison, Mode, ModeReport, Result, capture, reference, registered};

const HISTORY_EVENTS: usize = 1 << 18;

/// What the modes share.
pub(crate) struct Bench<'a, T> {
    comparison: &'a Comparison,
    rank: &'a Rank,
    runtime: &'a Runtime,
    shard: Shard<'a>,
    kernels: Kernels<T>,
    /// The different token counts, largest first.
    shapes: Vec<usize>,
    unsharded_output: OnceCell<Vec<f32>>,
}

impl<'a, T: Float> Bench<'a, T> {
    pub fn new(comparison: &'a Comparison, rank: &'a Rank) -> Result<Self> {
        let runtime = rank.runtime();
        let stream = runtime.stream()?;
        stream.set_name("compute");
        let kernels = Kernels::load(stream, &comparison.model)?;
        if runtime.device().backend == BackendKind::Cuda {
            rank.communicator().warm_up()?;
        }
        let shard = comparison.shard(rank.index(), rank.world());
        let shapes =
            BTreeSet::from_iter(comparison.tokens.iter().copied()).into_iter().rev().collect();
        Ok(Self {
            comparison,
            rank,
            runtime,
            shard,
            kernels,
            shapes,
            unsharded_output: OnceCell::new(),
        })
    }

    /// `starting` is told of each step.
    pub fn measure(&self, mode: Mode, starting: &dyn Fn(usize)) -> Result<ModeReport> {
        self.release_cache()?;
        if mode != Mode::Window {
            return self.measure_with(mode, None, starting);
        }
        let rows = self.comparison.most_tokens().next_multiple_of(self.shard.world);
        let bytes = (rows * self.comparison.row_bytes()) as u64;
        let window = registered::pool(self.rank, 1, bytes, Registration::Window)?;
        let report = self.measure_with(mode, Some(&window), starting)?;
        // Or it would count against the next mode.
        registered::release(self.runtime, window)?;
        Ok(report)
    }

    fn measure_with(
        &self,
        mode: Mode,
        window: Option<&Pool>,
        starting: &dyn Fn(usize),
    ) -> Result<ModeReport> {
        let (runtime, expected) = (self.runtime, self.expected(mode));
        let shard = Shard { whole_experts: mode == Mode::ExpertParallel, ..self.shard };
        let mut network = Network::new(&self.kernels, shard, self.comparison.most_tokens())?;
        let mut check = Check::new(&self.kernels, self.shard, &expected)?;
        self.warm_up(mode, window, &mut network)?;
        self.release_cache()?;

        runtime.reset_peaks();
        let mut report = ModeReport::new(mode, runtime.stats().live_bytes);
        let records = self.comparison.snapshots && self.rank.index() == 0;
        runtime.record_history(records.then(|| HistoryOptions::new(HISTORY_EVENTS)));
        let mut run = Run::start(self, mode, window, &network)?;
        let graphs = self.capture(&mut run, &mut network)?;
        let mut times = Vec::new();
        let mut canary = None;
        for (step, &tokens) in self.comparison.tokens.iter().enumerate() {
            starting(step);
            network.load_input(tokens)?;
            runtime.synchronize()?;
            self.rank.gather(&())?;

            let began = Instant::now();
            match graphs.get(&tokens) {
                Some(graph) => graph.launch(network.stream)?,
                None => run.pass(&mut network, 0..self.shard.sublayer_count(), tokens)?,
            }
            if mode == Mode::Detached
                && step + 1 == self.comparison.tokens.len()
                && graphs.is_empty()
            {
                // The last all-reduce is still to run, and this asks for its buffer's size.
                let mut buffer = network.collective_buffer(tokens)?;
                network.stream.fill(&mut buffer, T::narrow(1.0))?;
                canary = Some((buffer, tokens));
            }
            runtime.synchronize()?;
            times.push(began.elapsed().as_secs_f64() * 1e3);

            self.rank.communicator().check()?;
            check.add(&network.normed, tokens)?;
        }

        run.note_memory()?;
        let Memory { live, reserved, process, snapshot } = run.memory.take().unwrap_or_default();
        (report.peak_live_bytes, report.peak_reserved_bytes) = (live, reserved);
        (report.process_bytes, report.snapshot) = (process, snapshot);
        runtime.record_history(None);
        report.out_of_memory = run.strategy.is_none();
        if self.kernels.computes() && !report.out_of_memory {
            report.checksum = Some(format!("{:016x}", check.tally()?.1));
            if let Some((canary, rows)) = canary {
                check.expect_only(1.0)?;
                check.add(&canary, rows)?;
            }
            report.wrong = Some(check.tally()?.0);
            report.step_ms = Some(median(&mut times));
        }
        Ok(report)
    }

    fn expected(&self, mode: Mode) -> Vec<f32> {
        if !self.kernels.computes() {
            vec![0.0; self.shard.period() * self.shard.model.hidden]
        } else if mode == Mode::Detached && self.shard.world > 1 {
            reference::output(self.shard)
        } else {
            self.unsharded_output.get_or_init(|| reference::output(self.shard.unsharded())).clone()
        }
    }

    fn release_cache(&self) -> Result<()> {
        self.runtime.synchronize()?;
        self.runtime.trim()?;
        Ok(())
    }

    /// Each kind of layer at each shape makes the GEMM plans and NCCL's connections, which a timed
    /// step should not pay for and a capture cannot. The host backend has neither.
    fn warm_up(
        &self,
        mode: Mode,
        window: Option<&Pool>,
        network: &mut Network<'_, T>,
    ) -> Result<()> {
        if self.runtime.device().backend == BackendKind::Host {
            return Ok(());
        }
        network.load_input(self.comparison.most_tokens())?;
        for &tokens in &self.shapes {
            Run::start(self, mode, window, network)?.pass(
                network,
                self.shard.each_kind_of_sublayer(),
                tokens,
            )?;
            self.runtime.synchronize()?;
        }
        Ok(())
    }

    /// A graph for each shape, all in one pool; none unless graphs were asked for.
    fn capture(
        &self,
        run: &mut Run<'_, T>,
        network: &mut Network<'_, T>,
    ) -> Result<BTreeMap<usize, Graph>> {
        if !self.comparison.graph {
            return Ok(BTreeMap::new());
        }
        let (pool, stream) = (self.runtime.graph_pool(), network.stream);
        let capture = |&tokens: &usize| {
            let pass = || run.pass(network, 0..self.shard.sublayer_count(), tokens);
            Ok((tokens, capture::graph(stream, &pool, pass)?))
        };
        self.shapes.iter().map(capture).collect()
    }
}

#[derive(Default)]
struct Memory {
    live: u64,
    reserved: u64,
    process: Option<u64>,
    snapshot: Option<Snapshot>,
}

/// A mode's state over its steps.
struct Run<'a, T> {
    bench: &'a Bench<'a, T>,
    mode: Mode,
    /// `None` once a baseline has run out of memory.
    strategy: Option<Box<dyn Strategy<T>>>,
    memory: Option<Memory>,
}

impl<'a, T: Float> Run<'a, T> {
    fn start(
        bench: &'a Bench<'a, T>,
        mode: Mode,
        window: Option<&Pool>,
        network: &Network<'_, T>,
    ) -> Result<Self> {
        let strategy = Some(mode.start(network, bench.rank.communicator(), window)?);
        Ok(Self { bench, mode, strategy, memory: None })
    }

    fn pass(
        &mut self,
        network: &mut Network<'_, T>,
        sublayers: impl Iterator<Item = usize>,
        tokens: usize,
    ) -> Result<()> {
        for sublayer in sublayers {
            if let Some(strategy) = &mut self.strategy {
                match strategy.sublayer(network, Piece { sublayer, rows: 0..tokens }) {
                    Ok(()) => continue,
                    Err(error) if error.is_out_of_memory() && self.mode.is_baseline() => {
                        self.note_memory()?;
                        self.strategy = None;
                    }
                    Err(error) => return Err(error),
                }
            }
            // Other ranks may still have room, so this one keeps its part in their all-reduces.
            let (stream, elements) = (network.stream, network.elements(tokens));
            let resident = network.normed.slice_mut(..elements)?;
            self.bench
                .rank
                .communicator()
                .all_reduce(stream, resident, Reduce::Sum)?
                .wait(stream)?;
        }
        self.strategy.as_mut().map_or(Ok(()), |strategy| strategy.finish(network))
    }

    /// Takes the figures while the mode still holds all that it has hoarded.
    fn note_memory(&mut self) -> Result<()> {
        let Some(strategy) = &self.strategy else {
            return Ok(());
        };
        let Bench { runtime, comparison, rank, .. } = self.bench;
        let (stats, (live, reserved)) = (runtime.stats(), strategy.peaks_elsewhere()?);
        self.memory = Some(Memory {
            live: stats.peak_live_bytes + live,
            reserved: stats.peak_reserved_bytes + reserved,
            process: process_bytes(runtime),
            snapshot: (comparison.snapshots && rank.index() == 0).then(|| runtime.snapshot()),
        });
        Ok(())
    }
}

/// The driver's figure for this process, where it has one.
fn process_bytes(runtime: &Runtime) -> Option<u64> {
    let account = runtime.account().ok()?;
    (account.basis == AccountBasis::PerProcess).then_some(account.process_bytes)
}

pub(crate) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
