//! The page for a comparison of collective modes.

use crate::Sample;

/// What a comparison of collective modes measured.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// One line that names the run, such as `llama-3.1-8b, 2 ranks, 32,768 tokens`.
    pub title: String,
    /// The run's shape and hardware, as label and value.
    pub facts: Vec<(String, String)>,
    /// Warnings to show at the top, such as that the ranks shared one GPU.
    pub notes: Vec<String>,
    /// The size of one all-reduce buffer, or 0 if peaks are not to be counted in buffers.
    pub buffer_bytes: u64,
    /// What [`Sample::at`] counts, with its unit. Empty means allocator events.
    pub timeline_label: String,
    /// The modes, in the order to show them.
    pub modes: Vec<ComparedMode>,
}

/// One mode's result in a [`Comparison`].
#[derive(Clone, Debug, Default)]
pub struct ComparedMode {
    /// Such as `inplace`.
    pub name: String,
    /// What the mode does, in one line.
    pub description: String,
    /// Whether it stands for another system.
    pub baseline: bool,
    /// Bytes live before the pass. Charts show what comes on top of this.
    pub resident_bytes: u64,
    /// The most bytes live at once, resident ones included.
    pub peak_live_bytes: u64,
    /// The most bytes reserved at once, resident ones included.
    pub peak_reserved_bytes: u64,
    /// Milliseconds for one step, if time was measured.
    pub step_ms: Option<f64>,
    /// The number of wrong values, if results were checked.
    pub wrong: Option<u64>,
    /// Why the mode did not finish, such as `out of memory`.
    pub failure: Option<String>,
    /// Memory over the run, resident bytes included. Empty if it was not recorded.
    pub timeline: Vec<Sample>,
}
