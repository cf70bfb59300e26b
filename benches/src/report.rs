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
    pub(crate) settled_reserved_over_live_geometric_mean: Option<f64>,
    pub(crate) settled_reserved_over_live_worst: Option<f64>,
    pub(crate) first_pass_ms: f64,
    pub(crate) first_pass_ms_quartiles: [f64; 2],
    pub(crate) warm_ns_per_op: f64,
    pub(crate) warm_ns_per_op_quartiles: [f64; 2],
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

    /// Adds an allocator's outcome, unless it has failed before or had faster warm passes.
    pub fn record(&mut self, contender: Contender, outcome: anyhow::Result<Measurement>) {
        let outcome = match (self.results.get(contender.name()), outcome) {
            (Some(Outcome::Failed { .. }), _) => return,
            (Some(Outcome::Measured(best)), Ok(new))
                if best.warm_ns_per_op <= new.warm_ns_per_op =>
            {
                return;
            }
            (_, Ok(new)) => Outcome::Measured(new),
            (_, Err(error)) => Outcome::Failed { error: format!("{error:#}") },
        };
        self.results.insert(contender.name(), outcome);
    }

    pub(crate) fn measured(&self, contender: Contender) -> Option<&Measurement> {
        match self.results.get(contender.name())? {
            Outcome::Measured(measurement) => Some(measurement),
            Outcome::Failed { .. } => None,
        }
    }

    /// A preset allocator has no ratio.
    pub(crate) fn over_live(
        &self,
        contender: Contender,
        bytes: fn(&Measurement) -> u64,
    ) -> Option<f64> {
        let measured = self.measured(contender).filter(|_| !contender.is_preset())?;
        Some(bytes(measured) as f64 / self.peak_live_bytes as f64)
    }
}

fn overall(contender: Contender, rows: &[Row]) -> Option<Overall> {
    let traces = rows.iter().filter(|row| row.family == Family::Traces);
    let traces: Vec<_> =
        traces.map(|row| Some((row, row.measured(contender)?))).collect::<Option<_>>()?;
    if traces.is_empty() {
        return None;
    }
    let operations: usize = traces.iter().map(|(row, _)| row.operations).sum();
    let sum = |time: &dyn Fn(&Measurement) -> f64| traces.iter().map(|(_, it)| time(it)).sum();
    let mean_by_operation = |time: &dyn Fn(&Measurement) -> f64| {
        let total: f64 = traces.iter().map(|(row, it)| time(it) * row.operations as f64).sum();
        total / operations as f64
    };
    let ratios = |bytes| -> Option<Vec<f64>> {
        traces.iter().map(|(row, _)| row.over_live(contender, bytes)).collect()
    };
    let first = ratios(|it| it.peak_reserved_bytes);
    let settled = ratios(|it| it.settled_peak_reserved_bytes);
    Some(Overall {
        reserved_over_live_geometric_mean: first.as_deref().map(geometric_mean),
        reserved_over_live_worst: first.as_deref().map(worst),
        settled_reserved_over_live_geometric_mean: settled.as_deref().map(geometric_mean),
        settled_reserved_over_live_worst: settled.as_deref().map(worst),
        first_pass_ms: sum(&|it| it.first_pass_ms),
        first_pass_ms_quartiles: [0, 1].map(|i| sum(&|it| it.first_pass_ms_quartiles[i])),
        warm_ns_per_op: mean_by_operation(&|it| it.warm_ns_per_op),
        warm_ns_per_op_quartiles: [0, 1]
            .map(|i| mean_by_operation(&|it| it.warm_ns_per_op_quartiles[i])),
    })
}

fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

fn worst(ratios: &[f64]) -> f64 {
    ratios.iter().copied().fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_round_stands_unless_one_fails() {
        let mut row = Row::new(&Workload::generated(Family::Streams)[0]);
        let round = |warm_ns_per_op| Ok(Measurement { warm_ns_per_op, ..Measurement::default() });
        for time in [9.0, 5.0, 7.0] {
            row.record(Contender::Ebbtide, round(time));
        }
        assert_eq!(row.measured(Contender::Ebbtide).unwrap().warm_ns_per_op, 5.0);
        row.record(Contender::Ebbtide, Err(anyhow::anyhow!("out of memory")));
        row.record(Contender::Ebbtide, round(1.0));
        assert!(row.measured(Contender::Ebbtide).is_none());
    }
}
