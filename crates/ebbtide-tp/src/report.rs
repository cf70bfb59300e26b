//! A comparison's results, which are also its JSON.

use ebbtide::Snapshot;
use ebbtide_launch::{Placement, Rank};
use serde::{Deserialize, Serialize};

use crate::{Comparison, Mode, Model};

/// What a comparison measured. It displays as a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Always `ebbtide-compare`.
    pub format: &'static str,
    /// The format's version, now 1.
    pub version: u32,
    /// `cuda`, `host` or `sim`.
    pub backend: String,
    /// Why that backend was taken.
    pub backend_reason: String,
    /// The number of ranks.
    pub ranks: usize,
    /// Where each rank ran.
    pub placements: Vec<Placement>,
    /// Whether ranks could share a GPU, so that the times reflect no interconnect.
    pub shared_gpu: bool,
    /// How those ranks talked: `p2p` or `sockets`. `None` unless `shared_gpu`.
    pub transport: Option<String>,
    /// The model's dimensions.
    pub model: Model,
    /// `projection` or `block`.
    pub workload: String,
    /// `bf16`, `f16` or `f32`.
    pub dtype: String,
    /// Each step's tokens.
    pub tokens: Vec<usize>,
    /// Whether passes were replayed from graphs.
    pub graph: bool,
    /// The all-reduce buffer of the largest step.
    pub buffer_bytes: u64,
    /// The all-reduces in one step, before any mode divides them up.
    pub collectives: usize,
    /// Where the run differs from what its inputs describe.
    pub warnings: Vec<String>,
    /// Each mode's result.
    pub modes: Vec<ModeReport>,
}

/// One mode's result. Each figure is the worst rank's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModeReport {
    /// The mode's name.
    pub name: String,
    /// What it does, and for a baseline, what it stands for.
    pub description: String,
    /// Whether it stands for another system.
    pub baseline: bool,
    /// Bytes live before the first pass: weights, activations and the GEMM workspace.
    pub resident_bytes: u64,
    /// The most bytes live at once, resident ones included.
    pub peak_live_bytes: u64,
    /// The most bytes taken from the device at once, resident ones included.
    pub peak_reserved_bytes: u64,
    /// What the driver says the whole process holds after the last step. CUDA only.
    pub process_bytes: Option<u64>,
    /// The median step's time. `None` on sim, and after running out of memory.
    pub step_ms: Option<f64>,
    /// Output elements that differ from the reference, over all steps. `None` with `step_ms`.
    pub wrong: Option<u64>,
    /// A hash of the bits of every rank's outputs, in hexadecimal. `None` with `step_ms`.
    pub checksum: Option<String>,
    /// Whether a baseline ran out of memory. The peaks are then those it had reached.
    pub out_of_memory: bool,
    /// Rank 0's allocator and its history, if [`Comparison::snapshots`] was set.
    #[serde(skip)]
    pub snapshot: Option<Snapshot>,
}

impl Report {
    pub(crate) fn new(comparison: &Comparison, rank: &Rank) -> Self {
        Self {
            format: "ebbtide-compare",
            version: 1,
            backend: rank.runtime().device().backend.to_string(),
            backend_reason: rank.runtime().backend_reason().to_owned(),
            ranks: rank.world(),
            placements: rank.placements().to_vec(),
            shared_gpu: rank.shares_gpu(),
            transport: rank.transport().map(|transport| transport.to_string()),
            model: comparison.model.clone(),
            workload: comparison.workload.to_string(),
            dtype: comparison.precision.to_string(),
            tokens: comparison.tokens.clone(),
            graph: comparison.graph,
            buffer_bytes: (comparison.most_tokens() * comparison.row_bytes()) as u64,
            collectives: comparison.shard(0, 1).sublayer_count(),
            warnings: comparison.all_warnings(),
            modes: Vec::new(),
        }
    }

    /// The modes whose results were wrong.
    pub fn wrong_modes(&self) -> Vec<&str> {
        let wrong = self.modes.iter().filter(|mode| mode.wrong.is_some_and(|count| count > 0));
        wrong.map(|mode| mode.name.as_str()).collect()
    }
}

impl ModeReport {
    pub(crate) fn new(mode: Mode, resident_bytes: u64) -> Self {
        let (name, description) = (mode.name().into(), mode.description().into());
        Self { name, description, baseline: mode.is_baseline(), resident_bytes, ..Self::default() }
    }

    /// What the mode cost: peak reserved bytes, less those resident.
    pub fn peak_bytes_above_resident(&self) -> u64 {
        self.peak_reserved_bytes.saturating_sub(self.resident_bytes)
    }

    /// `ranks` includes this one.
    pub(crate) fn worst_of(self, ranks: &[Self]) -> Self {
        let most = |figure: fn(&Self) -> u64| ranks.iter().map(figure).max().unwrap_or(0);
        // One rank that ran out of memory spoils the results of all.
        let times: Option<Vec<_>> = ranks.iter().map(|rank| rank.step_ms).collect();
        let wrong: Option<Vec<_>> = ranks.iter().map(|rank| rank.wrong).collect();
        let checksum = ranks.iter().try_fold(0u64, |sum, rank| {
            let own = u64::from_str_radix(rank.checksum.as_ref()?, 16).ok()?;
            Some(sum.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(own))
        });
        Self {
            resident_bytes: most(|rank| rank.resident_bytes),
            peak_live_bytes: most(|rank| rank.peak_live_bytes),
            peak_reserved_bytes: most(|rank| rank.peak_reserved_bytes),
            process_bytes: ranks.iter().filter_map(|rank| rank.process_bytes).max(),
            step_ms: times.and_then(|times| times.into_iter().reduce(f64::max)),
            wrong: wrong.and_then(|wrong| wrong.into_iter().max()),
            checksum: checksum.map(|checksum| format!("{checksum:016x}")),
            out_of_memory: ranks.iter().any(|rank| rank.out_of_memory),
            ..self
        }
    }
}
