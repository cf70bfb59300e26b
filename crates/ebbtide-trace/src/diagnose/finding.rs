//! What `inspect` says is wrong.

use serde::Serialize;

/// A kind of memory problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FindingKind {
    /// Freed blocks piled up while another stream held them.
    WithheldFrees,
    /// A site keeps allocating blocks that it never frees.
    Leak,
    /// The allocator held much free memory in pieces that it could not use.
    Fragmentation,
    /// Memory went back to the driver and was taken again, over and over.
    AllocationChurn,
    /// A request failed.
    Oom,
}

impl FindingKind {
    /// The name that the kind has in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::WithheldFrees => "withheld-frees",
            Self::Leak => "leak",
            Self::Fragmentation => "fragmentation",
            Self::AllocationChurn => "allocation-churn",
            Self::Oom => "oom",
        }
    }
}

/// One problem, with its evidence and its cure.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What sort of problem it is.
    pub kind: FindingKind,
    /// The bytes withheld, leaked, wasted, taken again or asked for.
    pub bytes: u64,
    /// The call site most to blame, or `(no stack)`.
    pub site: String,
    /// The device's ordinal.
    pub device: u32,
    /// The collective that used the blocks, such as `all-reduce`.
    pub collective: Option<String>,
    /// The problem in one sentence.
    pub summary: String,
    /// What in the snapshot shows it.
    pub evidence: Vec<String>,
    /// What to do about it.
    pub cure: String,
    /// One stack through the site, innermost frame first.
    pub stack: Vec<String>,
}
