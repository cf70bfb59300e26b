//! Prints a report as Markdown tables, one column for each allocator.

use std::fmt::{self, Display, Formatter};

use crate::allocators::Contender;
use crate::measure::Measurement;
use crate::report::{Overall, Report, Row};
use crate::workloads::Family;

const MIB: f64 = (1 << 20) as f64;

type Cell = fn(&Row, Contender) -> Option<String>;
type Total = (&'static str, fn(&Overall) -> Option<String>);

struct Section {
    title: &'static str,
    cell: Cell,
    totals: &'static [Total],
}

const SECTIONS: [Section; 6] = [
    Section {
        title: "Reserved over live, after repeats",
        cell: |row, contender| {
            row.over_live(contender, |it| it.settled_peak_reserved_bytes).map(ratio)
        },
        totals: &[
            ("traces, geometric mean", |all| {
                all.settled_reserved_over_live_geometric_mean.map(ratio)
            }),
            ("traces, worst", |all| all.settled_reserved_over_live_worst.map(ratio)),
        ],
    },
    Section {
        title: "The same, in the first pass",
        cell: |row, contender| row.over_live(contender, |it| it.peak_reserved_bytes).map(ratio),
        totals: &[
            ("traces, geometric mean", |all| all.reserved_over_live_geometric_mean.map(ratio)),
            ("traces, worst", |all| all.reserved_over_live_worst.map(ratio)),
        ],
    },
    Section {
        title: "The same, after all passes",
        cell: |row, contender| {
            row.over_live(contender, |it| it.warm_peak_reserved_bytes).map(ratio)
        },
        totals: &[],
    },
    Section {
        title: "Driver minus own count, MiB",
        cell: |row, contender| row.measured(contender).and_then(driver_excess),
        totals: &[],
    },
    Section {
        title: "First pass, ms (quartiles)",
        cell: |row, contender| {
            row.measured(contender).map(|it| time(it.first_pass_ms, it.first_pass_ms_quartiles))
        },
        totals: &[("traces, sum", |all| {
            Some(time(all.first_pass_ms, all.first_pass_ms_quartiles))
        })],
    },
    Section {
        title: "Warm, ns per operation (quartiles)",
        cell: |row, contender| {
            row.measured(contender).map(|it| time(it.warm_ns_per_op, it.warm_ns_per_op_quartiles))
        },
        totals: &[("traces, all operations", |all| {
            Some(time(all.warm_ns_per_op, all.warm_ns_per_op_quartiles))
        })],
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
        let mut push = |label: &str, figures: Vec<Option<String>>| {
            if figures.iter().any(Option::is_some) {
                let cells = figures.into_iter().map(|figure| figure.unwrap_or("-".into()));
                lines.push(std::iter::once(label.to_owned()).chain(cells).collect());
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

fn ratio(ratio: f64) -> String {
    format!("{ratio:.3}")
}

fn time(median: f64, [low, high]: [f64; 2]) -> String {
    let decimals = usize::from(median < 100.0);
    format!("{median:.decimals$} ({low:.decimals$}-{high:.decimals$})")
}

fn driver_excess(measured: &Measurement) -> Option<String> {
    let bytes = measured.driver_bytes? as f64 - measured.end_reserved_bytes as f64;
    Some(format!("{:.0}", bytes / MIB))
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
