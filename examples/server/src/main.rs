//! A tensor-parallel Llama server on candle and ebbtide.
//!
//! Every rank holds a slice of the [`model`] in a [`worker`]. Rank 0 also runs [`http`], which
//! admits requests by the [`budget`], and the [`scheduler`], which turns them into steps that all
//! the ranks run together.

mod budget;
mod http;
mod memory;
mod model;
mod prompt;
mod sampler;
mod scheduler;
mod worker;

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use candle_core::DType;
use clap::Parser;
use ebbtide::BackendKind;
use ebbtide_launch::{Launch, Rank};

use crate::budget::Budget;
use crate::memory::Allocator;
use crate::model::Config;
use crate::prompt::{ChatTemplate, Tokenizer};
use crate::scheduler::Scheduler;
use crate::worker::Worker;

ebbtide_candle::global_allocator!();

const DEFAULT_BACKEND: &str = if cfg!(feature = "cuda") { "auto" } else { "host" };

/// Serves a Llama-architecture model, sharded over ranks, with OpenAI's completion and chat routes.
#[derive(Parser)]
#[command(version, mut_arg("backend", |backend| backend.default_value(DEFAULT_BACKEND)))]
struct Args {
    /// A folder with config.json, tokenizer.json and *.safetensors, and for chat a template
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Where to listen. There is no authentication. Port 0 takes a free port
    #[arg(long, default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// How long a client may take to send a request, or go without reading its answer
    #[arg(long, value_name = "SECONDS", default_value = "10")]
    idle_timeout: NonZeroU32,
    #[command(flatten)]
    launch: Launch,
    /// f32, f16 or bf16 [default: bf16 on CUDA, f32 on the CPU]
    #[arg(long, value_parser = ["f32", "f16", "bf16"], hide_possible_values = true)]
    dtype: Option<String>,
    /// Bytes of KV cache on each rank [default: what is left of the GPU; 1GiB on the CPU]
    #[arg(long, value_name = "SIZE", value_parser = ebbtide::parse_size)]
    cache_budget: Option<u64>,
    /// Most tokens in a prompt and its completion, if the model allows as many
    #[arg(long, value_name = "TOKENS", default_value = "8192")]
    max_context: NonZeroUsize,
    /// Most requests that run together
    #[arg(long, value_name = "N", default_value = "32")]
    max_batch: NonZeroUsize,
    /// Most tokens in one step. Longer prompts take several
    #[arg(long, value_name = "TOKENS", default_value = "2048")]
    step_tokens: NonZeroUsize,
    /// What holds the CUDA tensors
    #[arg(long, value_enum, default_value_t)]
    allocator: Allocator,
}

/// Marks an error as the caller's to mend.
#[derive(Debug)]
struct BadInput;

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("cannot start")
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else {
        return ExitCode::SUCCESS;
    };
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    let usage = error.downcast_ref().is_some_and(ebbtide_launch::Error::is_usage);
    ExitCode::from(if usage || error.is::<BadInput>() { 2 } else { 1 })
}

fn run(args: &Args) -> Result<()> {
    let job = args.launch.plan()?.leave_signals_alone();
    let config = Config::read(&args.model, args.max_context.get()).context(BadInput)?;
    config.check_ranks(job.world()).context(BadInput)?;
    let dtype = choose_dtype(args, job.backend()).context(BadInput)?;
    job.run(|rank| {
        let mut worker = Worker::load(rank, args, &config, dtype).context(BadInput)?;
        let budget = Budget::agree(rank, args, &config, dtype).context(BadInput)?;
        // Rank 0 must not take requests while another rank may still fail to load.
        rank.gather(&())?;
        if rank.index() == 0 {
            lead(rank, args, &config, &mut worker, budget)
        } else {
            follow(rank, &mut worker)
        }
    })?;
    Ok(())
}

fn choose_dtype(args: &Args, backend: BackendKind) -> Result<DType> {
    let default = if backend == BackendKind::Cuda { "bf16" } else { "f32" };
    let dtype = args.dtype.as_deref().unwrap_or(default).parse()?;
    anyhow::ensure!(
        dtype != DType::BF16 || backend == BackendKind::Cuda,
        "candle has no bf16 matrix product on the CPU; use --dtype f32"
    );
    Ok(dtype)
}

fn lead(
    rank: &Rank,
    args: &Args,
    config: &Config,
    worker: &mut Worker,
    budget: Budget,
) -> Result<()> {
    let tokenizer = Tokenizer::read(&args.model, config.context).context(BadInput)?;
    let listener = TcpListener::bind(args.listen)
        .with_context(|| format!("cannot listen on {}", args.listen))
        .context(BadInput)?;
    let address = listener.local_addr()?;
    let (mut scheduler, commands) = Scheduler::new(args);
    let name = args.model.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().into();
    let service = http::Service {
        name,
        started: http::unix_time(),
        idle_timeout: Duration::from_secs(args.idle_timeout.get().into()),
        config: config.clone(),
        template: ChatTemplate::read(&args.model, &tokenizer),
        tokenizer,
        budget,
        commands,
        runtime: rank.runtime().clone(),
        counters: http::Counters::default(),
        closing: tokio::sync::watch::Sender::new(None),
    };
    let server = http::Server::start(listener, service)?;
    let (world, device) = (rank.world(), &rank.runtime().device().name);
    say(&format!("listening on http://{address} with {world} rank(s) on {device}"));

    let outcome = scheduler.run(worker);
    server.stop(outcome.as_ref().err());
    outcome?;
    say(&serde_json::json!({ "version": 1, "unloaded": worker.unload()? }).to_string());
    Ok(())
}

fn follow(rank: &Rank, worker: &mut Worker) -> Result<()> {
    if rank.placements()[0].pid != std::process::id() {
        // These reach every process, but it is for rank 0 to stop the others in order. And mpirun
        // kills the rest as soon as one obeys, before rank 0 has answered its clients.
        for signal in [libc::SIGINT, libc::SIGTERM] {
            // SAFETY: ignoring a signal installs no handler.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
    }
    worker.follow()
}

/// Prints a line. The server goes on if nobody is reading.
fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
