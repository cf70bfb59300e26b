//! `ebbtide compare`

mod meter;
mod results;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use ebbtide::{BackendKind, Runtime};
use ebbtide_launch::{Job, Launch};
use ebbtide_tp::{Comparison, Mode, Model, Precision, Report, Requests, Workload};
use meter::Meter;
use results::{Paths, Results};

use crate::output;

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
    /// The modes to run [default: all that can, but window and expert-parallel]
    #[arg(long, value_name = "a,b", value_delimiter = ',', long_help = modes_help())]
    modes: Vec<Mode>,
    /// Capture each pass in a graph, and replay it
    #[arg(long)]
    graph: bool,
    #[command(flatten)]
    paths: Paths,
}

fn modes_help() -> String {
    let [usual, named] = [Mode::ALL, Mode::ON_REQUEST].map(|modes| {
        String::from_iter(modes.iter().map(|mode| format!("\n  {mode:<16} {}", mode.description())))
    });
    format!("The modes to run [default: all of these that can]\n{usual}\n\nOnly if named:\n{named}")
}

pub fn run(args: Args) -> Result<()> {
    let job = args.launch.plan()?;
    let comparison = args.comparison(job.backend())?;
    comparison.check(job.backend(), job.world())?;
    let results = Arc::new(Results::new(args.paths.clone()));
    let interrupted = Arc::clone(&results);
    let job = share_host_memory(job)?.before_stopping(move || {
        Meter::erase();
        interrupted.write_finished();
    });
    let outcome = job.run(|rank| {
        // Only rank 0 writes, and other nodes need not have its folders.
        if rank.index() != 0 {
            return Ok(comparison.run(rank, &|_| {})?);
        }
        let modes = if args.modes.is_empty() { Mode::ALL } else { &args.modes };
        let inputs = args.requests.as_deref().into_iter().chain(comparison.model.file());
        args.paths.prepare(modes, &Vec::from_iter(inputs))?;
        let meter = Meter::new();
        let keep = |report: &Report| results.keep(report);
        anyhow::Ok(comparison.run_reporting(rank, &|progress| meter.show(progress), &keep)?)
    });
    let Some(report) = outcome.inspect_err(|_| results.write_finished())? else { return Ok(()) };
    let wrong = report.wrong_modes();
    let verdict = match wrong.is_empty() {
        true => Ok(()),
        false => Err(anyhow!("wrong results in {}", wrong.join(", "))),
    };
    output::all([results.write_whole(&report), verdict])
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
        comparison.snapshots = self.paths.need_snapshots();
        Ok(comparison)
    }
}
