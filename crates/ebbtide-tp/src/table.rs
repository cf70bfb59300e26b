//! A comparison as people read it: a table for the terminal, or a page.

use std::fmt;

use ebbtide_trace::report::{ComparedMode, Comparison as Page};
use ebbtide_trace::{Bytes, Count, Recording};

use crate::{Mode, ModeReport, Report, Workload};

const BAR_CELLS: u64 = 24;

pub(crate) fn shared_gpu_note(transport: &str) -> String {
    format!(
        "The ranks shared a GPU and talked over NCCL's {transport} transport: results and memory \
         are real, but the times do not reflect an interconnect."
    )
}

fn compared(mode: &ModeReport) -> ComparedMode {
    let mut shown = ComparedMode::default();
    shown.name = mode.name.clone();
    shown.description = mode.description.clone();
    shown.baseline = mode.baseline;
    shown.resident_bytes = mode.resident_bytes;
    shown.peak_live_bytes = mode.peak_live_bytes;
    shown.peak_reserved_bytes = mode.peak_reserved_bytes;
    shown.step_ms = mode.step_ms;
    shown.wrong = mode.wrong;
    shown.failure = mode.out_of_memory.then(|| "out of memory".into());
    // The driver's pool is outside the history.
    if let Some(snapshot) = mode.snapshot.as_ref().filter(|_| mode.name != Mode::DriverPool.name())
    {
        shown.timeline = Recording::from(snapshot).timeline();
    }
    shown
}

impl Report {
    /// The results as a page, with memory over time for the modes that have a snapshot.
    pub fn page(&self) -> Page {
        let mut page = Page::default();
        page.title = self.title();
        page.facts = self.facts();
        page.notes = self.warnings.iter().cloned().chain(self.notes()).collect();
        page.buffer_bytes = self.buffer_bytes;
        page.modes = self.modes.iter().map(compared).collect();
        page
    }

    fn title(&self) -> String {
        let least = self.tokens.iter().min().map_or(0, |tokens| *tokens as u64);
        let most = self.tokens.iter().max().map_or(0, |tokens| *tokens as u64);
        let from = if least < most { format!("{} to ", Count(least)) } else { String::new() };
        let ranks = if self.ranks == 1 { "rank" } else { "ranks" };
        format!("{}, {} {ranks}, {from}{} tokens", self.model.name, self.ranks, Count(most))
    }

    fn facts(&self) -> Vec<(String, String)> {
        let Self { workload, dtype, model, collectives, .. } = self;
        let replayed = if self.graph { ", replayed from graphs" } else { "" };
        let (steps, buffer) = (self.tokens.len(), Bytes(self.buffer_bytes));
        let resident = self.modes.iter().map(|mode| mode.resident_bytes).max().unwrap_or(0);
        let experts = model.experts.as_ref().filter(|_| *workload == Workload::Block.to_string());
        let experts = experts.map_or(String::new(), |experts| {
            format!(", {} of {} experts for each token", experts.per_token, experts.count)
        });
        let facts = [
            (
                "workload",
                format!(
                    "{workload}, {dtype}, hidden {}, layers {}{experts}",
                    model.hidden, model.layers
                ),
            ),
            (
                "steps",
                format!("{steps}, of {collectives} all-reduces; one buffer is {buffer}{replayed}"),
            ),
            ("resident", format!("{} on each rank", Bytes(resident))),
            ("backend", format!("{} ({})", self.backend, self.backend_reason)),
        ];
        let ranks =
            self.placements.iter().map(|place| (format!("rank {}", place.rank), place.to_string()));
        facts.into_iter().map(|(label, value)| (label.to_owned(), value)).chain(ranks).collect()
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let is_cuda = self.backend == "cuda";
        let peak = |wanted: Mode| {
            let mode = self.modes.iter().find(|mode| mode.name == wanted.name());
            mode.map(ModeReport::peak_bytes_above_resident)
        };
        let piles_up = peak(Mode::Detached).zip(peak(Mode::Inplace)).is_some_and(|(a, b)| a > b);
        let notes = [
            (
                piles_up,
                "detached: buffers this small may pile up, but only to the pending_budget setting.",
            ),
            (self.ranks == 1, "With one rank an in-place all-reduce does no work."),
            (
                self.backend == "host",
                "The host backend runs on the CPU: its times say nothing about a GPU.",
            ),
            (
                self.backend == "sim",
                "Simulated, with the host as far ahead as it can be: no times and no values.",
            ),
            (
                is_cuda,
                "\"process\" is the driver's own figure, with the context, NCCL and cuBLAS in it.",
            ),
        ];
        let notes = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into());
        self.transport.as_deref().map(shared_gpu_note).into_iter().chain(notes)
    }

    fn write_row(&self, f: &mut fmt::Formatter<'_>, mode: &ModeReport) -> fmt::Result {
        let longest = self.modes.iter().map(ModeReport::peak_bytes_above_resident).max();
        let above = mode.peak_bytes_above_resident();
        let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
        let cells = [
            mode.name.clone(),
            bar(above, longest.unwrap_or(0)),
            Bytes(above).to_string(),
            format!("{:.2}", above as f64 / self.buffer_bytes as f64),
            Bytes(mode.peak_reserved_bytes).to_string(),
            or_dash(mode.process_bytes.map(|bytes| Bytes(bytes).to_string())),
            or_dash(mode.step_ms.map(|ms| format!("{ms:.0$}", if ms < 100.0 { 3 } else { 1 }))),
            match mode.out_of_memory {
                true => "out of memory".into(),
                false => or_dash(mode.wrong.map(|wrong| wrong.to_string())),
            },
        ];
        self.write_cells(f, cells.each_ref().map(String::as_str))
    }

    fn write_cells(&self, f: &mut fmt::Formatter<'_>, cells: [&str; 8]) -> fmt::Result {
        let [name, bar, above, buffers, reserved, process, time, wrong] = cells;
        write!(f, "{name:<16}{bar:<0$}{above:>10}{buffers:>9}{reserved:>10}", BAR_CELLS as usize)?;
        if self.backend == "cuda" {
            write!(f, "{process:>10}")?;
        }
        writeln!(f, "{time:>10}  {wrong:>5}")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title())?;
        for (label, value) in self.facts() {
            writeln!(f, "  {label:<9} {value}")?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        let (ours, baselines): (Vec<_>, Vec<_>) =
            self.modes.iter().partition(|mode| !mode.baseline);
        for (heading, modes) in [("ebbtide", &ours), ("baselines", &baselines)] {
            if !modes.is_empty() {
                writeln!(f)?;
                let bar = "peak above resident";
                let cells =
                    [heading, bar, "", "buffers", "reserved", "process", "step ms", "wrong"];
                self.write_cells(f, cells)?;
                modes.iter().try_for_each(|mode| self.write_row(f, mode))?;
            }
        }
        writeln!(f)?;
        baselines
            .iter()
            .try_for_each(|mode| writeln!(f, "{}: {}.", mode.name, mode.description))?;
        self.notes().try_for_each(|note| writeln!(f, "{note}"))
    }
}

/// Any amount above zero shows.
fn bar(value: u64, longest: u64) -> String {
    let eighths = (value * BAR_CELLS * 8).div_ceil(longest.max(1)) as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}
