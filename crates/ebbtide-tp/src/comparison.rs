//! What to compare, and the run over all the modes.

use std::fmt;
use std::str::FromStr;

use ebbtide::{BackendKind, DType, bf16, f16};
use ebbtide_launch::Rank;

use crate::error::choose;
use crate::measure::Bench;
use crate::shape::Shard;
use crate::values::Float;
use crate::{Error, Mode, Model, Report, Result, Workload};

const MAX_TOKENS: usize = 1 << 30;
const MAX_BUFFER_BYTES: usize = 1 << 40;

/// The type of the weights and activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `bf16`
    Bf16,
    /// `f16`
    F16,
    /// `f32`, with no TF32 shortcut.
    F32,
}

impl Precision {
    fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
        }
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("type", name, [Self::Bf16, Self::F16, Self::F32].map(|it| (it.dtype().name(), it)))
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dtype().name())
    }
}

/// How far a comparison has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The mode that is running.
    pub mode: Mode,
    /// The step that is starting, from 0.
    pub step: usize,
    /// The steps finished, over all the modes.
    pub finished: usize,
    /// The steps of all the modes.
    pub total: usize,
}

/// A workload, and the modes to run it in. The [crate's example](crate) runs one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The model's dimensions.
    pub model: Model,
    /// What a layer computes.
    pub workload: Workload,
    /// The type of the weights and activations.
    pub precision: Precision,
    /// Each step's tokens. A step is one pass through all the layers.
    pub tokens: Vec<usize>,
    /// The modes, in order. Empty means those of [`Mode::ALL`] that can run.
    pub modes: Vec<Mode>,
    /// Whether to capture each pass in a graph and replay it.
    pub graph: bool,
    /// Whether rank 0 records its allocator's history, for
    /// [`ModeReport::snapshot`](crate::ModeReport::snapshot).
    pub snapshots: bool,
    /// Warnings about the inputs, such as a log's, to go in the report beside the model's.
    pub warnings: Vec<String>,
}

impl Comparison {
    /// The most steps in one comparison.
    pub const MAX_STEPS: usize = 100_000;

    /// The projection workload in bf16, in every mode.
    pub fn new(model: Model, tokens: Vec<usize>) -> Self {
        let (workload, precision) = (Workload::Projection, Precision::Bf16);
        Self {
            model,
            workload,
            precision,
            tokens,
            modes: Vec::new(),
            graph: false,
            snapshots: false,
            warnings: Vec::new(),
        }
    }

    /// Says why the comparison cannot run on these ranks, without starting them.
    pub fn check(&self, backend: BackendKind, world: usize) -> Result<()> {
        let shard = self.shard(0, world.max(1));
        shard.check()?;
        let steps = self.tokens.len();
        if !(1..=Self::MAX_STEPS).contains(&steps) {
            let most = Self::MAX_STEPS;
            return Err(Error::Input(format!(
                "the steps must number from 1 to {most}, not {steps}"
            )));
        }
        let copies = shard.experts().map_or(1, |experts| experts.per_token);
        let most = (MAX_TOKENS / copies).min(MAX_BUFFER_BYTES / self.row_bytes());
        if let Some(tokens) = self.tokens.iter().find(|tokens| !(1..=most).contains(tokens)) {
            return Err(Error::Input(format!(
                "a step must have from 1 to {most} tokens, not {tokens}"
            )));
        }
        match self.modes.iter().find_map(|mode| Some((mode, self.obstacle(*mode, backend)?))) {
            Some((mode, obstacle)) => Err(Error::Input(format!("the mode {mode} {obstacle}"))),
            None => Ok(()),
        }
    }

    /// Runs every mode. All the ranks must call it, and each gets the worst rank's figures.
    pub fn run(&self, rank: &Rank, progress: &dyn Fn(Progress)) -> Result<Report> {
        self.run_reporting(rank, progress, &|_| {})
    }

    /// As [`Self::run`]. `so_far` sees the report after each mode, so that a run that fails or is
    /// interrupted need not lose those that have finished.
    pub fn run_reporting(
        &self,
        rank: &Rank,
        progress: &dyn Fn(Progress),
        so_far: &dyn Fn(&Report),
    ) -> Result<Report> {
        let backend = rank.runtime().device().backend;
        self.check(backend, rank.world())?;
        let mut modes = self.modes.clone();
        if modes.is_empty() {
            modes.extend(Mode::ALL.iter().filter(|mode| self.obstacle(**mode, backend).is_none()));
        }
        match self.precision {
            Precision::Bf16 => self.run_modes::<bf16>(rank, &modes, progress, so_far),
            Precision::F16 => self.run_modes::<f16>(rank, &modes, progress, so_far),
            Precision::F32 => self.run_modes::<f32>(rank, &modes, progress, so_far),
        }
    }

    fn run_modes<T: Float>(
        &self,
        rank: &Rank,
        modes: &[Mode],
        progress: &dyn Fn(Progress),
        so_far: &dyn Fn(&Report),
    ) -> Result<Report> {
        let bench = Bench::<T>::new(self, rank)?;
        let mut report = Report::new(self, rank);
        let (steps, total) = (self.tokens.len(), self.tokens.len() * modes.len());
        for (index, &mode) in modes.iter().enumerate() {
            let starting =
                |step| progress(Progress { mode, step, finished: index * steps + step, total });
            let mine = bench.measure(mode, &starting)?;
            let all = rank.gather(&mine)?;
            report.modes.push(mine.worst_of(&all));
            so_far(&report);
        }
        Ok(report)
    }

    /// Where the run differs from what its inputs describe.
    pub(crate) fn all_warnings(&self) -> Vec<String> {
        let Self { model, precision, workload, .. } = self;
        let experts = model.source.experts_key.as_ref().filter(|_| *workload != Workload::Block);
        let experts = experts.map(|key| {
            format!("{key} is not modelled: only the block workload runs a mixture of experts")
        });
        let element = model.source.element.as_ref();
        let element =
            element.filter(|(_, size)| *size != precision.dtype().size()).map(|(key, size)| {
                format!("{key} gives {}-bit weights, but the run is in {precision}", 8 * size)
            });
        let about_model = experts.iter().chain(&element).chain(&model.source.warnings);
        let about_model = about_model.map(|warning| format!("{}: {warning}", model.name));
        about_model.chain(self.warnings.iter().cloned()).collect()
    }

    fn obstacle(&self, mode: Mode, backend: BackendKind) -> Option<&'static str> {
        if self.graph && mode.is_baseline() {
            Some("is a baseline, and baselines do not run in a graph")
        } else if mode == Mode::DriverPool && backend != BackendKind::Cuda {
            Some("needs the cuda backend")
        } else if mode == Mode::ExpertParallel && !self.shard(0, 1).routes_tokens() {
            Some("needs the block workload, and a layer with routed experts")
        } else {
            None
        }
    }

    pub(crate) fn shard(&self, rank: usize, world: usize) -> Shard<'_> {
        Shard { model: &self.model, workload: self.workload, rank, world, whole_experts: false }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.model.hidden * self.precision.dtype().size()
    }

    pub(crate) fn most_tokens(&self) -> usize {
        self.tokens.iter().copied().max().unwrap_or(0)
    }
}
