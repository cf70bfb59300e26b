//! `ebbtide compare`

use std::cell::Cell;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ebbtide::{BackendKind, Runtime};
use ebbtide_launch::{Job, Launch};
use ebbtide_tp::{Comparison, Mode, Model, Precision, Progress, Report, Requests, Workload};
use ebbtide_trace::Recording;

use crate::output::{self, BadPath};

/// How many of a log's requests run unless `--steps` says.
const DEFAULT_REQUESTS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: Launch,
    /// small, llama-3.2-1b, llama-3.1-8b, llama-3.1-70b, llama-3.1-405b, mixtral-8x7b,
    /// deepseek-v3, or a Hugging Face config.json [default: small on the host backend, otherwise llama-3.1-8b]
    #[arg(long, value_name = "NAME|config.json")]
    model: Option<String>,
    /// projection (two square GEMMs a layer) or block (a layer's real GEMMs, with its experts)
    #[arg(long, default_value = "projection")]
    workload: Workload,
    /// Tokens in each step
    #[arg(long, value_name = "N", default_value_t = 32768)]
    tokens: usize,
    /// Take each step's tokens from a log's prompt lengths: CSV or JSON Lines, plain or gzipped
    #[arg(long, value_name = "LOG", conflicts_with = "tokens")]
    requests: Option<PathBuf>,
    /// Layers to run [default: the model's]
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Passes through the layers in each mode [default: 1, or a log's first 16 requests]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=Comparison::MAX_STEPS as i64))]
    steps: Option<u32>,
    /// bf16, f16 or f32
    #[arg(long, default_value = "bf16")]
    dtype: Precision,
    /// The modes to run [default: all that can]
    #[arg(long, value_name = "a,b", value_delimiter = ',', long_help = modes_help())]
    modes: Vec<Mode>,
    /// Capture each pass in a graph, and replay it
    #[arg(long)]
    graph: bool,
    /// Write the results as JSON; with -, in place of the table
    #[arg(long, value_name = "FILE|-")]
    json: Option<PathBuf>,
    /// Write the results as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the chart of peak memory by mode as an SVG file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write rank 0's snapshot of each mode to DIR/MODE.pickle, for `ebbtide inspect`
    #[arg(long, value_name = "DIR")]
    snapshot: Option<PathBuf>,
}

fn modes_help() -> String {
    let lines = Mode::ALL.iter().map(|mode| format!("\n  {mode:<16} {}", mode.description()));
    format!("The modes to run [default: all that can]\n{}", lines.collect::<String>())
}

pub fn run(args: Args) -> Result<()> {
    let job = args.launch.plan()?;
    let comparison = args.comparison(job.backend())?;
    comparison.check(job.backend(), job.world())?;
    let report = share_host_memory(job)?.run(|rank| {
        // Only rank 0 writes, and other nodes need not have its folders.
        let meter = (rank.index() == 0).then(Meter::new);
        if meter.is_some() {
            args.prepare_paths(&comparison.model)?;
        }
        let show = |progress| meter.iter().for_each(|meter| meter.show(progress));
        anyhow::Ok(comparison.run(rank, &show)?)
    })?;
    let Some(report) = report else { return Ok(()) };
    args.write(&report)?;
    let wrong = report.wrong_modes();
    ensure!(wrong.is_empty(), "wrong results in {}", wrong.join(", "));
    Ok(())
}

/// Each host rank would take all of the machine's memory for its own, and a leaking baseline
/// would then wake the kernel's killer. `EBBTIDE_CONF` overrides this limit.
fn share_host_memory(job: Job) -> Result<Job> {
    if job.backend() != BackendKind::Host {
        return Ok(job);
    }
    let total = Runtime::builder().backend(BackendKind::Host).open()?.device().total_bytes;
    let limit = (total / 2 / job.world() as u64).to_string();
    Ok(job.configure(move |builder| builder.limit(&limit)))
}

impl Args {
    fn comparison(&self, backend: BackendKind) -> Result<Comparison> {
        let default_model = if backend == BackendKind::Host { "small" } else { "llama-3.1-8b" };
        let mut model = Model::load(self.model.as_deref().unwrap_or(default_model))?;
        model.layers = self.layers.unwrap_or(model.layers);
        let steps = self.steps.map(|steps| steps as usize);
        let (tokens, warnings) = match &self.requests {
            None => (vec![self.tokens; steps.unwrap_or(1)], Vec::new()),
            Some(log) => {
                let Requests { lengths, warnings, .. } =
                    Requests::read(log, steps.unwrap_or(DEFAULT_REQUESTS))?;
                if let Some(steps) = steps.filter(|steps| *steps > lengths.len()) {
                    let (log, held) = (log.display(), lengths.len());
                    let cause = format!("--steps is {steps}, but {log} holds only {held} requests");
                    return Err(ebbtide_tp::Error::Input(cause).into());
                }
                (lengths, warnings)
            }
        };
        let mut comparison = Comparison::new(model, tokens);
        comparison.warnings = warnings;
        comparison.workload = self.workload;
        comparison.precision = self.dtype;
        comparison.modes.clone_from(&self.modes);
        comparison.graph = self.graph;
        comparison.snapshots = self.snapshot.is_some() || self.html.is_some();
        Ok(comparison)
    }

    fn files(&self) -> impl Iterator<Item = &Path> {
        self.json.iter().chain(&self.html).chain(&self.svg).map(PathBuf::as_path)
    }

    fn snapshot_path(&self, mode: &str) -> Option<PathBuf> {
        self.snapshot.as_ref().map(|folder| folder.join(format!("{mode}.pickle")))
    }

    fn prepare_paths(&self, model: &Model) -> Result<()> {
        if let Some(folder) = &self.snapshot {
            std::fs::create_dir_all(folder).with_context(|| BadPath(folder.clone()))?;
        }
        let modes = if self.modes.is_empty() { Mode::ALL } else { &self.modes };
        let snapshots = modes.iter().filter_map(|mode| self.snapshot_path(mode.name()));
        let inputs: Vec<_> = self.requests.as_deref().into_iter().chain(model.file()).collect();
        output::check(self.files().map(PathBuf::from).chain(snapshots), &inputs)
    }

    /// Writes all that it can, so that one bad path does not lose the run.
    fn write(&self, report: &Report) -> Result<()> {
        let mut outcomes = Vec::new();
        if !self.files().any(output::is_stdout) {
            outcomes.push(output::print(report));
        }
        outcomes.extend(self.json.iter().map(|path| output::write_json(path, report)));
        outcomes.extend(self.html.iter().map(|path| output::write(path, &report.page().html())));
        outcomes.extend(
            self.svg.iter().map(|path| output::write(path, &report.page().peak_chart_svg())),
        );
        for mode in &report.modes {
            if let (Some(path), Some(snapshot)) = (self.snapshot_path(&mode.name), &mode.snapshot) {
                outcomes.push(Recording::from(snapshot).save(&path).context(BadPath(path)));
            }
        }
        output::all(outcomes)
    }
}

/// Progress on standard error: one line that a terminal rewrites, or a line now and then in a log.
struct Meter {
    last_shown: Cell<Instant>,
    is_terminal: bool,
}

impl Meter {
    const ERASE_LINE: &str = "\r\x1b[K";

    fn new() -> Self {
        Self { last_shown: Cell::new(Instant::now()), is_terminal: std::io::stderr().is_terminal() }
    }

    fn show(&self, Progress { mode, step, finished, total, .. }: Progress) {
        let interval = Duration::from_millis(if self.is_terminal { 100 } else { 5000 });
        if self.last_shown.get().elapsed() < interval {
            return;
        }
        self.last_shown.set(Instant::now());
        let line = format!("[{:>3}%] {mode}, step {}", 100 * finished / total, step + 1);
        match self.is_terminal {
            true => drop(write!(std::io::stderr(), "{}{line}", Self::ERASE_LINE)),
            false => output::note(line),
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = write!(std::io::stderr(), "{}", Self::ERASE_LINE);
        }
    }
}
