//! The benchmark's results, as JSON and in nccl-tests' columns.

use std::fmt;

use ebbtide::Registration;
use ebbtide_launch::{Placement, Rank};
use serde::Serialize;

use super::Benchmark;
use crate::table::shared_gpu_note;

/// What the benchmark measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Always `ebbtide-all-reduce`.
    pub format: &'static str,
    /// The format's version, now 1.
    pub version: u32,
    /// `cuda` or `host`.
    pub backend: String,
    /// The number of ranks.
    pub ranks: usize,
    /// Where each rank ran.
    pub placements: Vec<Placement>,
    /// Whether ranks could share a GPU, so that the times reflect no interconnect.
    pub shared_gpu: bool,
    /// How those ranks talked: `p2p` or `sockets`. `None` unless `shared_gpu`.
    pub transport: Option<String>,
    /// Whether collectives ran on the caller's stream.
    pub same_stream: bool,
    /// How the buffers were registered with NCCL: `buffers`, `window` or not at all.
    pub registration: Option<&'static str>,
    /// The launches of a graph of the timed calls, or 0 if there was no graph.
    pub graph_launches: usize,
    /// Timed calls at each size.
    pub iterations: usize,
    /// One for each type, operation and size. Each displays as a line of the table.
    pub rows: Vec<Row>,
}

/// One size's results.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The buffer's size, rounded down to whole elements.
    pub size_bytes: u64,
    /// Its elements.
    pub count: usize,
    /// The element type, as nccl-tests names it.
    pub dtype: &'static str,
    /// The operation, as nccl-tests names it.
    pub op: &'static str,
    /// ebbtide's all-reduce into a second buffer, and the wait for it.
    pub out_of_place: Timing,
    /// ebbtide's all-reduce in place, and the wait for it.
    pub in_place: Timing,
    /// `ncclAllReduce` in place on the caller's stream. CUDA only.
    pub raw_nccl: Option<Timing>,
    /// That call with the events and waits that ebbtide queues, written by hand. CUDA only, and
    /// not with a graph.
    pub raw_nccl_with_events: Option<Timing>,
    /// The most that any rank's allocator reserved.
    pub peak_reserved_bytes: u64,
}

/// One kind of call at one size. Times are means over the ranks.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The whole batch's wall time, divided by its calls.
    pub time_us: f64,
    /// The median time that the host spends in one call.
    pub host_us: f64,
    /// Size over time, in 10⁹ bytes a second.
    pub algbw_gb_s: f64,
    /// That times 2(n − 1)/n, for n ranks.
    pub busbw_gb_s: f64,
    /// Wrong elements on all the ranks, if they were checked.
    pub wrong: Option<u64>,
}

/// Each column's name, unit and width.
const COLUMNS: [(&str, &str, usize); 17] = [
    ("size", "(B)", 12),
    ("count", "(elements)", 12),
    ("type", "", 8),
    ("redop", "", 5),
    ("root", "", 4),
    ("time", "(us)", 10),
    ("algbw", "(GB/s)", 7),
    ("busbw", "(GB/s)", 7),
    ("#wrong", "", 6),
    ("time", "(us)", 10),
    ("algbw", "(GB/s)", 7),
    ("busbw", "(GB/s)", 7),
    ("#wrong", "", 6),
    ("host", "(us)", 7),
    ("time", "(us)", 10),
    ("host", "(us)", 7),
    ("peak", "(MiB)", 8),
];

fn line<S: AsRef<str>>(margin: char, cells: impl IntoIterator<Item = S>) -> String {
    let cells = cells.into_iter().zip(COLUMNS);
    let cells: Vec<_> =
        cells.map(|(cell, (.., width))| format!("{:>width$}", cell.as_ref())).collect();
    format!("{margin}{}", cells.join(" "))
}

impl Report {
    pub(super) fn new(benchmark: &Benchmark, rank: &Rank) -> Self {
        Self {
            format: "ebbtide-all-reduce",
            version: 1,
            backend: rank.runtime().device().backend.to_string(),
            ranks: rank.world(),
            placements: rank.placements().to_vec(),
            shared_gpu: rank.shares_gpu(),
            transport: rank.transport().map(|transport| transport.to_string()),
            same_stream: benchmark.same_stream,
            registration: benchmark.registration.map(|how| match how {
                Registration::Window => "window",
                _ => "buffers",
            }),
            graph_launches: benchmark.graph_launches,
            iterations: benchmark.iterations,
            rows: Vec::new(),
        }
    }

    fn ours(&self) -> impl Iterator<Item = Timing> {
        self.rows.iter().flat_map(|row| [row.out_of_place, row.in_place])
    }

    /// The wrong elements in all the rows.
    pub fn wrong(&self) -> u64 {
        self.ours().filter_map(|timing| timing.wrong).sum()
    }

    /// The lines above the rows.
    pub fn header(&self) -> String {
        let Self { backend, ranks, iterations, .. } = self;
        let stream = if self.same_stream { "caller's" } else { "communicator's" };
        let mut lines = vec![format!(
            "# ebbtide all-reduce: backend {backend}, ranks {ranks}, iterations {iterations}, on the {stream} stream"
        )];
        lines.extend(self.registration.map(|how| format!("# Registered with NCCL as: {how}")));
        if self.graph_launches > 0 {
            lines.push(format!(
                "# Launches of a graph of those iterations: {}",
                self.graph_launches
            ));
        }
        lines.extend(
            self.placements.iter().map(|place| format!("#  Rank {:>2} {place}", place.rank)),
        );
        lines.extend(self.transport.as_deref().map(|name| format!("# {}", shared_gpu_note(name))));
        lines.push(format!(
            "#\n#{:46}{:^34}{:^42}{:^19}  memory",
            "", "out-of-place", "in-place", "raw NCCL"
        ));
        lines.push(line('#', COLUMNS.map(|(name, ..)| name)));
        lines.push(line('#', COLUMNS.map(|(_, unit, _)| unit)));
        lines.join("\n")
    }

    /// The lines below the rows.
    pub fn footer(&self) -> String {
        let verdict = match self.wrong() {
            _ if self.ours().all(|timing| timing.wrong.is_none()) => "not checked".into(),
            0 => "0 OK".into(),
            wrong => format!("{wrong} FAILED"),
        };
        let mean =
            self.ours().map(|timing| timing.busbw_gb_s).sum::<f64>() / self.ours().count() as f64;
        format!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {mean:.4}")
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimal = |value: f64| format!("{value:.2}");
        let or_blank = |cell: Option<String>| cell.unwrap_or_else(|| "N/A".into());
        let mut cells = vec![self.size_bytes.to_string(), self.count.to_string()];
        cells.extend([self.dtype, self.op, "-1"].map(String::from));
        for timing in [self.out_of_place, self.in_place] {
            cells.extend([timing.time_us, timing.algbw_gb_s, timing.busbw_gb_s].map(decimal));
            cells.push(or_blank(timing.wrong.map(|wrong| wrong.to_string())));
        }
        cells.push(decimal(self.in_place.host_us));
        cells.push(or_blank(self.raw_nccl.map(|raw| decimal(raw.time_us))));
        cells.push(or_blank(self.raw_nccl.map(|raw| decimal(raw.host_us))));
        cells.push(self.peak_reserved_bytes.div_ceil(1 << 20).to_string());
        f.write_str(&line(' ', cells))
    }
}
