//! Which part of which weight each rank holds.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::error::choose;
use crate::routing::Routing;
use crate::values::{INPUT_PERIOD, Matrix};
use crate::{Error, Experts, Model, Result};

/// Above the seeds of every sublayer's other weights.
const ROUTED_SEEDS: u32 = 1 << 20;

/// What a layer computes. Each has two all-reduces, each followed by a residual add and RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// Two square row-parallel GEMMs. Only the all-reduce buffer is allocated during a pass.
    Projection,
    /// A layer's real GEMMs, experts included. Attention itself is left out: queries pass through.
    Block,
}

impl Workload {
    fn name(self) -> &'static str {
        match self {
            Self::Projection => "projection",
            Self::Block => "block",
        }
    }
}

impl FromStr for Workload {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("workload", name, [Self::Projection, Self::Block].map(|it| (it.name(), it)))
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What feeds a row-parallel GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feed {
    /// The rank's own columns of the normed input.
    Input,
    /// The first columns of a column-parallel GEMM's result: the queries, or all of an MLP with no
    /// gate, whose activation would work in place.
    FirstColumns,
    /// SwiGLU of the two halves of a column-parallel GEMM's result.
    SwiGlu,
}

/// One rank's weights for half a layer. Its result is the sum of its branches'.
pub(crate) struct Sublayer {
    pub branches: Vec<Branch>,
    pub gain: Matrix,
}

/// Attention, an MLP, or a layer's routed experts. The first two count as a single expert.
pub(crate) struct Branch {
    pub feed: Feed,
    pub routing: Routing,
    pub experts: Vec<Expert>,
}

/// Each weight is `[outputs, inputs]`, as in PyTorch's `Linear`.
pub(crate) struct Expert {
    /// Stacked, these make the column-parallel weight.
    pub column_parallel: Vec<Matrix>,
    pub row_parallel: Matrix,
}

/// One rank's share of a workload.
#[derive(Clone, Copy)]
pub(crate) struct Shard<'a> {
    pub model: &'a Model,
    pub workload: Workload,
    pub rank: usize,
    pub world: usize,
    /// Whether a rank holds some routed experts whole, and not its part of each.
    pub whole_experts: bool,
}

impl<'a> Shard<'a> {
    pub fn unsharded(self) -> Self {
        Self { rank: 0, world: 1, ..self }
    }

    /// The model's experts, if the workload runs them.
    pub fn experts(&self) -> Option<&'a Experts> {
        self.model.experts.as_ref().filter(|_| self.workload == Workload::Block)
    }

    fn experts_in(&self, layer: usize) -> Option<&'a Experts> {
        self.experts().filter(|experts| !experts.dense_layers.contains(&layer))
    }

    pub fn routes_tokens(&self) -> bool {
        (0..self.model.layers).any(|layer| self.experts_in(layer).is_some())
    }

    /// The input's rows repeat with this period, and so do the output's.
    pub fn period(&self) -> usize {
        self.experts().map_or(INPUT_PERIOD, |experts| Routing::among(experts).period)
    }

    pub fn sublayer_count(&self) -> usize {
        2 * self.model.layers
    }

    /// Sublayers that between them have every shape of GEMM.
    pub fn each_kind_of_sublayer(&self) -> impl Iterator<Item = usize> {
        let is_routed = |layer| self.experts_in(layer).is_some();
        let other = (1..self.model.layers).find(|layer| is_routed(*layer) != is_routed(0));
        (0..2).chain(other.map(|layer| 2 * layer + 1))
    }

    pub fn sublayer(&self, index: usize) -> Sublayer {
        let Model { hidden, intermediate, .. } = *self.model;
        let seed = 8 * (index as u32 + 1);
        let branches = match (self.workload, self.experts_in(index / 2)) {
            (Workload::Projection, _) => vec![self.single(seed, Feed::Input, hidden, Vec::new())],
            _ if index.is_multiple_of(2) => vec![self.attention(seed)],
            (_, None) => vec![self.mlp(seed, Routing::DENSE, intermediate)],
            (_, Some(experts)) => {
                let routed =
                    self.mlp(seed + ROUTED_SEEDS, Routing::among(experts), experts.intermediate);
                let width = experts.shared_intermediate;
                let shared = (width > 0).then(|| self.mlp(seed, Routing::DENSE, width));
                shared.into_iter().chain([routed]).collect()
            }
        };
        Sublayer { branches, gain: Matrix::gain(seed + 4, hidden) }
    }

    fn attention(&self, seed: u32) -> Branch {
        let Model { heads, kv_heads, head_width, .. } = *self.model;
        let first = self.rank * kv_heads / self.world * head_width;
        let keys = first..first + kv_heads.div_ceil(self.world) * head_width;
        let parts = [self.part_of(heads * head_width), keys.clone(), keys];
        let stacked = (seed..).zip(parts).map(|(seed, rows)| self.widening(seed, rows)).collect();
        self.single(seed, Feed::FirstColumns, heads * head_width, stacked)
    }

    fn single(&self, seed: u32, feed: Feed, inner: usize, column_parallel: Vec<Matrix>) -> Branch {
        let row_parallel = self.narrowing(seed + 3, self.part_of(inner), inner);
        let experts = vec![Expert { column_parallel, row_parallel }];
        Branch { feed, routing: Routing::DENSE, experts }
    }

    fn mlp(&self, seed: u32, routing: Routing, width: usize) -> Branch {
        let (feed, stacked) =
            if self.model.gated { (Feed::SwiGlu, 2) } else { (Feed::FirstColumns, 1) };
        let (held, own) = match self.holds_whole(routing) {
            true => (routing.held_by(self.rank, self.world), 0..width),
            false => (0..routing.experts, self.part_of(width)),
        };
        let expert = |expert: usize| {
            let own = expert * width + own.start..expert * width + own.end;
            let widening = |part| self.widening(seed + part, own.clone());
            Expert {
                column_parallel: (0..stacked).map(widening).collect(),
                row_parallel: self.narrowing(seed + 3, own, width * routing.per_token),
            }
        };
        Branch { feed, routing, experts: held.map(expert).collect() }
    }

    /// Whether a branch's experts are each on one rank. Shared ones never are.
    pub fn holds_whole(&self, routing: Routing) -> bool {
        self.whole_experts && routing != Routing::DENSE
    }

    fn widening(&self, seed: u32, rows: Range<usize>) -> Matrix {
        let hidden = self.model.hidden;
        Matrix::new(seed, rows, 0..hidden, (hidden as f32).powf(-0.5))
    }

    /// `terms` go into each output, over all the ranks.
    fn narrowing(&self, seed: u32, columns: Range<usize>, terms: usize) -> Matrix {
        // All sublayers together add about as much as the input holds, so that rounding errors
        // add up without multiplying.
        let rms = ((terms * self.sublayer_count()) as f32).powf(-0.5);
        Matrix::new(seed, 0..self.model.hidden, columns, rms)
    }

    /// This rank's part of `whole`, which the ranks divide.
    pub fn part_of(&self, whole: usize) -> Range<usize> {
        let part = whole / self.world;
        self.rank * part..(self.rank + 1) * part
    }
}
