//! Which part of which weight each rank holds.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::error::choose;
use crate::values::Matrix;
use crate::{Error, Model, Result};

/// What a layer computes. Each has two all-reduces, each followed by a residual add and RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// Two square row-parallel GEMMs. Only the all-reduce buffer is allocated during a pass.
    Projection,
    /// A layer's four GEMMs and SwiGLU. Attention itself is left out: queries pass through.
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
    /// The queries: the first columns of a column-parallel GEMM's result.
    Queries,
    /// SwiGLU of the two halves of a column-parallel GEMM's result.
    SwiGlu,
}

/// One rank's weights for half a layer. Each is `[outputs, inputs]`, as in PyTorch's `Linear`.
pub(crate) struct Sublayer {
    pub feed: Feed,
    /// Stacked, these make the column-parallel weight.
    pub column_parallel: Vec<Matrix>,
    pub row_parallel: Matrix,
    pub gain: Matrix,
}

/// One rank's share of a workload.
#[derive(Clone, Copy)]
pub(crate) struct Shard<'a> {
    pub model: &'a Model,
    pub workload: Workload,
    pub rank: usize,
    pub world: usize,
}

impl Shard<'_> {
    pub fn unsharded(self) -> Self {
        Self { rank: 0, world: 1, ..self }
    }

    pub fn check(&self) -> Result<()> {
        let Self { model, world, .. } = *self;
        let queries = model.heads.saturating_mul(model.head_width);
        for (what, value, most) in [
            ("the number of layers", model.layers, 1 << 12),
            ("the hidden size", model.hidden, 1 << 16),
            ("the intermediate size", model.intermediate, 1 << 20),
            ("the width of all attention heads", queries, 1 << 20),
            ("the number of key-value heads", model.kv_heads, model.heads),
        ] {
            if !(1..=most).contains(&value) {
                return Err(Error::Input(format!("{what} must be from 1 to {most}, not {value}")));
            }
        }
        let mut divided = match self.workload {
            Workload::Projection => vec![("hidden size", model.hidden)],
            Workload::Block => {
                vec![("attention heads", model.heads), ("intermediate size", model.intermediate)]
            }
        };
        // With more ranks than key-value heads, several ranks hold a copy of each.
        if self.workload == Workload::Block && !world.is_multiple_of(model.kv_heads) {
            divided.push(("key-value heads", model.kv_heads));
        }
        match divided.into_iter().find(|(_, value)| !value.is_multiple_of(world)) {
            Some((what, value)) => Err(Error::Input(format!(
                "{world} ranks do not divide the {what} of {} ({value})",
                model.name
            ))),
            None => Ok(()),
        }
    }

    pub fn sublayer_count(&self) -> usize {
        2 * self.model.layers
    }

    pub fn sublayer(&self, index: usize) -> Sublayer {
        let Model { hidden, intermediate, heads, kv_heads, head_width, .. } = *self.model;
        let seed = |part: u32| 8 * (index as u32 + 1) + part;
        let widen =
            |part, rows| Matrix::new(seed(part), rows, 0..hidden, (hidden as f32).powf(-0.5));
        let (feed, inner, column_parallel) = match self.workload {
            Workload::Projection => (Feed::Input, hidden, Vec::new()),
            Workload::Block if index.is_multiple_of(2) => {
                let first = self.rank * kv_heads / self.world * head_width;
                let keys = first..first + kv_heads.div_ceil(self.world) * head_width;
                let queries = widen(0, self.part_of(heads * head_width));
                let stacked = vec![queries, widen(1, keys.clone()), widen(2, keys)];
                (Feed::Queries, heads * head_width, stacked)
            }
            Workload::Block => {
                let halves = [0, 1].map(|part| widen(part, self.part_of(intermediate)));
                (Feed::SwiGlu, intermediate, halves.to_vec())
            }
        };
        // All sublayers together add about as much as the input holds, so that rounding errors
        // add up without multiplying.
        let rms = ((inner * self.sublayer_count()) as f32).powf(-0.5);
        Sublayer {
            feed,
            column_parallel,
            row_parallel: Matrix::new(seed(3), 0..hidden, self.part_of(inner), rms),
            gain: Matrix::gain(seed(4), hidden),
        }
    }

    /// This rank's part of `whole`, which the ranks divide.
    pub fn part_of(&self, whole: usize) -> Range<usize> {
        let part = whole / self.world;
        self.rank * part..(self.rank + 1) * part
    }
}
