//! The results of a run, as they are written to JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Workload;
use crate::allocators::Contender;
use crate::measure::Measurement;
use crate::workloads::Family;

const FORMAT_VERSION: u32 = 1;

/// A whole run. It prints as Markdown tables.
#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    pub(crate) machine: Machine,
    pub(crate) allocators: Vec<Summary>,
    pub(crate) workloads: Vec<Row>,
}

/// Where the run took place.
#[derive(Debug, Serialize)]
pub struct Machine {
    /// The device's name.
    pub device: String,
    /// ebbtide's backend. Only `cuda` has peers.
    pub backend: String,
    /// The processor's name.
    pub cpu: String,
    /// How many threads can run at once.
    pub cores: usize,
    /// ebbtide's settings in force.
    pub settings: BTreeMap<String, String>,
}

/// Every allocator's outcome on one workload.
#[derive(Debug, Serialize)]
pub struct Row {
    pub(crate) name: String,
    pub(crate) family: Family,
    operations: usize,
    pub(crate) peak_live_bytes: u64,
    results: BTreeMap<&'static str, Outcome>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Outcome {
    Measured(Measurement),
    Failed { error: String },
}

#[derive(Debug, Serialize)]
pub(crate) struct Summary {
    pub(crate) name: Contender,
    pub(crate) version: String,
    /// Absent unless the allocator finished every trace.
    pub(crate) traces: Option<Overall>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Overall {
    pub(crate) reserved_over_live_geometric_mean: Option<f64>,
    pub(crate) reserved_over_live_worst: Option<f64>,
    pub(crate) first_pass_ms: f64,
    pub(crate) warm_ns_per_op: f64,
}

impl Report {
    /// Sums up `workloads` for each allocator, given with its version.
    pub fn new(
        machine: Machine,
        allocators: Vec<(Contender, String)>,
        workloads: Vec<Row>,
    ) -> Self {
        let summary =
            |(name, version)| Summary { name, version, traces: overall(name, &workloads) };
        let allocators = allocators.into_iter().map(summary).collect();
        Self { version: FORMAT_VERSION, machine, allocators, workloads }
    }

    /// Each workload and allocator that gave no figures, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.workloads.iter().flat_map(|row| {
            row.results.iter().filter_map(|(allocator, outcome)| match outcome {
                Outcome::Measured(_) => None,
                Outcome::Failed { error } => Some((row.name.as_str(), *allocator, error.as_str())),
            })
        })
    }
}

impl Row {
    /// A row with no outcomes yet.
    pub fn new(workload: &Workload) -> Self {
        Self {
            name: workload.name.clone(),
            family: workload.family,
            operations: workload.operations(),
            peak_live_bytes: workload.peak_live_bytes(),
            results: BTreeMap::new(),
        }
    }

    /// Adds one allocator's outcome.
    pub fn record(&mut self, contender: Contender, outcome: anyhow::Result<Measurement>) {
        let failed = |error| Outcome::Failed { error: format!("{error:#}") };
        self.results.insert(contender.name(), outcome.map_or_else(failed, Outcome::Measured));
    }

    pub(crate) fn measured(&self, contender: Contender) -> Option<&Measurement> {
        match self.results.get(contender.name())? {
            Outcome::Measured(measurement) => Some(measurement),
            Outcome::Failed { .. } => None,
        }
    }

    /// RMM's pool has no ratio: its size is a preset.
    pub(crate) fn over_live(
        &self,
        contender: Contender,
        bytes: fn(&Measurement) -> u64,
    ) -> Option<f64> {
        let measured = self.measured(contender).filter(|_| contender != Contender::RmmPool)?;
        Some(bytes(measured) as f64 / self.peak_live_bytes as f64)
    }
}

fn overall(contender: Contender, rows: &[Row]) -> Option<Overall> {
    let traces: Vec<_> = rows.iter().filter(|row| row.family == Family::Traces).collect();
    if traces.is_empty() {
        return None;
    }
    let (mut first_pass_ms, mut warm_ns, mut operations) = (0.0, 0.0, 0.0);
    for row in &traces {
        let measured = row.measured(contender)?;
        first_pass_ms += measured.first_pass_ms;
        warm_ns += measured.warm_ns_per_op * row.operations as f64;
        operations += row.operations as f64;
    }
    let ratios: Option<Vec<f64>> = traces
        .iter()
        .map(|row| row.over_live(contender, |measured| measured.peak_reserved_bytes))
        .collect();
    let geometric_mean = |ratios: &[f64]| {
        (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
    };
    Some(Overall {
        reserved_over_live_geometric_mean: ratios.as_deref().map(geometric_mean),
        reserved_over_live_worst: ratios.and_then(|ratios| ratios.into_iter().reduce(f64::max)),
        first_pass_ms,
        warm_ns_per_op: warm_ns / operations,
    })
}
