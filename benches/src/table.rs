//! Prints a report as Markdown tables, one column for each allocator.

use std::fmt::{self, Display, Formatter};

use crate::allocators::Contender;
use crate::measure::Measurement;
use crate::report::{Overall, Report, Row};
use crate::workloads::Family;

const MIB: f64 = (1 << 20) as f64;

type Cell = fn(&Row, Contender) -> Option<f64>;
type Total = (&'static str, fn(&Overall) -> Option<f64>);

struct Section {
    title: &'static str,
    decimals: usize,
    cell: Cell,
    totals: &'static [Total],
}

const SECTIONS: [Section; 5] = [
    Section {
        title: "Reserved over live",
        decimals: 3,
        cell: |row, contender| row.over_live(contender, |measured| measured.peak_reserved_bytes),
        totals: &[
            ("traces, geometric mean", |overall| overall.reserved_over_live_geometric_mean),
            ("traces, worst", |overall| overall.reserved_over_live_worst),
        ],
    },
    Section {
        title: "The same, after all passes",
        decimals: 3,
        cell: |row, contender| {
            row.over_live(contender, |measured| measured.warm_peak_reserved_bytes)
        },
        totals: &[],
    },
    Section {
        title: "Driver minus own count, MiB",
        decimals: 0,
        cell: |row, contender| row.measured(contender).and_then(driver_excess),
        totals: &[],
    },
    Section {
        title: "First pass, ms",
        decimals: 1,
        cell: |row, contender| Some(row.measured(contender)?.first_pass_ms),
        totals: &[("traces, sum", |overall| Some(overall.first_pass_ms))],
    },
    Section {
        title: "Warm, ns per operation",
        decimals: 1,
        cell: |row, contender| Some(row.measured(contender)?.warm_ns_per_op),
        totals: &[("traces, all operations", |overall| Some(overall.warm_ns_per_op))],
    },
];

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let machine = &self.machine;
        writeln!(
            f,
            "{} ({} backend); {} cores of {}",
            machine.device, machine.backend, machine.cores, machine.cpu
        )?;
        let versions: Vec<_> = self
            .allocators
            .iter()
            .map(|summary| format!("{} {}", summary.name.name(), summary.version))
            .collect();
        writeln!(f, "{}", versions.join(", "))?;
        for section in &SECTIONS {
            let lines = self.lines(section);
            if lines.len() > 1 {
                writeln!(f)?;
                write_table(f, &lines)?;
            }
        }
        self.failures().try_for_each(|(workload, allocator, error)| {
            writeln!(f, "\n{allocator} on {workload}: {error}")
        })
    }
}

impl Report {
    /// The heading, the traces, their totals and the other workloads, less any line with no figure.
    fn lines(&self, section: &Section) -> Vec<Vec<String>> {
        let heading = self.allocators.iter().map(|summary| summary.name.name().to_owned());
        let mut lines = vec![std::iter::once(section.title.to_owned()).chain(heading).collect()];
        let mut push = |label: &str, figures: Vec<Option<f64>>| {
            if figures.iter().any(Option::is_some) {
                let show = |figure: Option<f64>| {
                    figure.map_or("-".into(), |x| format!("{x:.*}", section.decimals))
                };
                lines.push(
                    std::iter::once(label.to_owned())
                        .chain(figures.into_iter().map(show))
                        .collect(),
                );
            }
        };
        let figures =
            |row| self.allocators.iter().map(|summary| (section.cell)(row, summary.name)).collect();
        let (traces, others): (Vec<_>, Vec<_>) =
            self.workloads.iter().partition(|row| row.family == Family::Traces);
        traces.into_iter().for_each(|row| push(&row.name, figures(row)));
        for (label, total) in section.totals {
            push(
                label,
                self.allocators
                    .iter()
                    .map(|summary| summary.traces.as_ref().and_then(total))
                    .collect(),
            );
        }
        others.into_iter().for_each(|row| push(&row.name, figures(row)));
        lines
    }
}

fn driver_excess(measured: &Measurement) -> Option<f64> {
    Some((measured.driver_bytes? as f64 - measured.end_reserved_bytes as f64) / MIB)
}

fn write_table(f: &mut Formatter<'_>, lines: &[Vec<String>]) -> fmt::Result {
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..lines[0].len()).map(width).collect();
    for (number, line) in lines.iter().enumerate() {
        write!(f, "| {:1$} |", line[0], widths[0])?;
        line.iter()
            .zip(&widths)
            .skip(1)
            .try_for_each(|(cell, width)| write!(f, " {cell:>width$} |"))?;
        writeln!(f)?;
        if number == 0 {
            write!(f, "| {:-<1$} |", "", widths[0])?;
            widths[1..].iter().try_for_each(|width| write!(f, " {:->width$} |", ":"))?;
            writeln!(f)?;
        }
    }
    Ok(())
}
