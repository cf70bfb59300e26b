//! Replays a request log's lengths against the server, on ebbtide's allocator and on the driver's.
//!
//! The model has random weights. Requests are sent in the log's order, as fast as the server takes
//! them, so every run does the same work.

#[path = "../tests/common/mod.rs"]
mod common;

use std::collections::VecDeque;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use common::{BINARY, Server, Shape, greedy_request, relative_difference};
use serde_json::Value;

const MAX_BATCH: usize = 64;
/// More than a batch, so that the server never waits for the client.
const IN_FLIGHT: usize = 4 * MAX_BATCH;
const WARM_UP_REQUESTS: usize = 24;

#[derive(Parser)]
struct Args {
    /// A CSV file with the columns ContextTokens and GeneratedTokens
    log: Option<PathBuf>,
    #[arg(long, default_value_t = 1000)]
    requests: usize,
    /// Longer prompts are cut to this
    #[arg(long, default_value_t = 8000)]
    max_prompt: usize,
    /// Longer completions are cut to this
    #[arg(long, default_value_t = 64)]
    max_generated: usize,
    /// What to run, in order: `logits`, `kill`, or ALLOCATOR:RANKS
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "logits,kill,ebbtide:1,driver:1,driver-keep:1,ebbtide:2"
    )]
    runs: Vec<String>,
    /// `host` takes a tiny model, and only tries the benchmark out
    #[arg(long, default_value = "cuda")]
    backend: String,
    /// Let the ranks share one GPU
    #[arg(long)]
    share_gpu: bool,
    #[arg(long, default_value = BINARY, hide_default_value = true)]
    server: PathBuf,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

macro_rules! say {
    ($($text:tt)*) => { writeln!(std::io::stdout(), $($text)*)? };
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(args: Args) -> Result<bool> {
    let Some(log) = &args.log else {
        say!("no request log was given, so nothing ran; see --help");
        return Ok(true);
    };
    let logged = read_log(log, args.requests).with_context(|| log.display().to_string())?;
    let cut = |&(prompt, new): &(usize, usize)| {
        (prompt.min(args.max_prompt), new.min(args.max_generated))
    };
    let lengths: Vec<_> = logged.iter().map(cut).collect();
    let context = args.max_prompt.saturating_add(args.max_generated);
    let shape = match args.backend.as_str() {
        "host" => Shape { context, ..Shape::TINY },
        _ => Shape {
            layers: 2,
            hidden: 1024,
            heads: 8,
            kv_heads: 4,
            intermediate: 4096,
            vocabulary: 8192,
            context,
        },
    };
    say!("{shape:?}");
    say!(
        "{} requests; {} prompts cut to {}, {} completions cut to {}",
        lengths.len(),
        logged.iter().filter(|each| each.0 > args.max_prompt).count(),
        args.max_prompt,
        logged.iter().filter(|each| each.1 > args.max_generated).count(),
        args.max_generated
    );
    let model = shape.write();
    let bench = Bench { args: &args, shape, model: model.path(), lengths };
    let mut passed = true;
    for name in &args.runs {
        let began = Instant::now();
        let ok = match name.split_once(':') {
            Some((allocator, ranks)) => {
                bench.replay(allocator, ranks.parse().context("--runs")?)?
            }
            None if name == "logits" => bench.compare_logits()?,
            None if name == "kill" => bench.kill_a_rank()?,
            None => anyhow::bail!("--runs has {name:?}; see --help"),
        };
        say!(
            "{name}: {} ({:.1?} with start-up)",
            if ok { "ok" } else { "FAILED" },
            began.elapsed()
        );
        passed &= ok;
    }
    Ok(passed)
}

/// The first `count` pairs of prompt and completion lengths.
fn read_log(path: &Path, count: usize) -> Result<Vec<(usize, usize)>> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Row {
        context_tokens: std::num::NonZeroUsize,
        generated_tokens: std::num::NonZeroUsize,
    }
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_path(path)?;
    let rows = reader.deserialize().take(count).collect::<Result<Vec<Row>, _>>()?;
    ensure!(
        rows.len() == count && count > 0,
        "it has {} of the {count} requests asked for",
        rows.len()
    );
    Ok(rows.iter().map(|row| (row.context_tokens.get(), row.generated_tokens.get())).collect())
}

struct Bench<'a> {
    args: &'a Args,
    shape: Shape,
    model: &'a Path,
    lengths: Vec<(usize, usize)>,
}

impl Bench<'_> {
    fn start(&self, ranks: usize, options: &str) -> Server {
        let Args { backend, share_gpu, server, .. } = self.args;
        let sharing = if *share_gpu { "--share-gpu" } else { "" };
        let options = format!(
            "--backend {backend} --ranks {ranks} {sharing} --max-batch {MAX_BATCH} \
             --step-tokens 8192 --max-context {} --cache-budget 8GiB {options}",
            self.shape.context
        );
        Server::start(Command::new(server), self.model, &options)
    }

    /// Two ranks on ebbtide's allocator, against one rank on the driver's.
    fn compare_logits(&self) -> Result<bool> {
        let prompt = self.shape.prompt(self.args.max_prompt.min(600), 0);
        let count = self.args.max_generated.min(8);
        let (dtypes, stock) = match self.args.backend.as_str() {
            "host" => (&[("f32", 1e-4)][..], "ebbtide"),
            // bf16 keeps 8 bits, and each rank rounds its partial sum.
            _ => (&[("f32", 1e-4), ("bf16", 3e-2)][..], "driver"),
        };
        let mut passed = true;
        for (dtype, tolerance) in dtypes {
            let one = self
                .start(1, &format!("--dtype {dtype} --allocator {stock}"))
                .greedy(&prompt, count);
            let server = self.start(2, &format!("--dtype {dtype}"));
            let two = server.greedy(&prompt, count);
            server.unload();
            let same = one.0.iter().zip(&two.0).take_while(|(a, b)| a == b).count();
            // Once a near tie goes the other way, the later rows have different inputs.
            let rows = count.min(same + 1);
            let difference = relative_difference(&one.1[..rows], &two.1[..rows]);
            say!(
                "{dtype}: 2 ranks' logits differ from 1 rank's by {difference:.1e} of the largest, \
                 over {rows} rows; {same} of {count} tokens are the same"
            );
            passed &= difference < *tolerance;
        }
        Ok(passed)
    }

    fn kill_a_rank(&self) -> Result<bool> {
        ensure!(self.args.backend != "host", "`kill` needs ranks that are processes, as on CUDA");
        let mut server = self.start(2, "");
        let mut running = server.stream(greedy_request(&[1], self.shape.context - 1));
        running.next();
        server.signal(1, libc::SIGKILL);
        let killed = Instant::now();
        let last = running.last().unwrap_or_default();
        say!("{:.1?} after rank 1 was killed, the client had: {last}", killed.elapsed());
        Ok(last["error"]["code"] == 503 && !server.wait().success())
    }

    fn replay(&self, allocator: &str, ranks: usize) -> Result<bool> {
        let requests: Vec<Value> = (self.lengths.iter().zip(0..))
            .map(|(&(prompt, new), seed)| greedy_request(&self.shape.prompt(prompt, seed), new))
            .collect();
        let server = self.start(ranks, &format!("--allocator {allocator}"));
        let loaded = server.memory();
        send_all(&server, requests[..WARM_UP_REQUESTS.min(requests.len())].to_vec())?;

        let began = Instant::now();
        let quarters = send_all(&server, requests)?;
        let seconds = began.elapsed().as_secs_f64();
        let idle = server.memory_when_idle();
        let unloaded = server.unload();

        let (prompt, new) =
            self.lengths.iter().fold((0, 0), |sum, each| (sum.0 + each.0, sum.1 + each.1));
        let mib = |rank: &Value, key: &str| {
            rank["allocator"][key].as_f64().unwrap_or(f64::NAN) / 1048576.
        };
        let first = |report: &Value, key| mib(&report["ranks"][0], key);
        let by_quarter = |key| quarters.iter().map(|report| first(report, key)).collect::<Vec<_>>();
        say!(
            "{allocator}, {ranks} rank(s): {prompt} prompt and {new} generated tokens in \
             {seconds:.2} s: {:.0} tokens/s, {:.0} generated/s",
            (prompt + new) as f64 / seconds,
            new as f64 / seconds
        );
        say!("  rank 0, MiB, after each quarter of the requests:");
        say!("    peak live     {:.0?}", by_quarter("peak_live_bytes"));
        say!("    peak reserved {:.0?}", by_quarter("peak_reserved_bytes"));
        let live = [&loaded, &idle].map(|report| first(report, "live_bytes"));
        let left: Vec<_> = unloaded.iter().map(|rank| mib(rank, "reserved_bytes")).collect();
        say!("  live before and after {live:.2?}; reserved on each rank after unloading {left:?}");
        let late_growth = |key| first(&idle, key) - first(&quarters[(quarters.len() - 1) / 2], key);
        // Reserved memory may follow a new peak of live memory, and must not drift beyond that.
        let drift = late_growth("peak_reserved_bytes") - late_growth("peak_live_bytes");
        let flat = drift <= 0.05 * first(&idle, "peak_reserved_bytes");
        Ok(flat && live[0] == live[1] && left.iter().all(|&mib| mib == 0.))
    }
}

/// Sends the requests in order, and gives the memory report from when each quarter had finished.
fn send_all(server: &Server, requests: Vec<Value>) -> Result<Vec<Value>> {
    let total = requests.len();
    let mut waiting = requests.into_iter();
    let mut running = VecDeque::new();
    std::thread::scope(|scope| {
        let mut reports = Vec::new();
        for done in 1..=total {
            let more = waiting.by_ref().take(IN_FLIGHT - running.len());
            running.extend(
                more.map(|request| (request["max_tokens"].clone(), server.stream(request))),
            );
            let (wanted, events) = running.pop_front().context("no request is running")?;
            let last = events.last().unwrap_or_default();
            ensure!(last["usage"]["completion_tokens"] == wanted, "a request ended with {last}");
            if done * 4 / total > (done - 1) * 4 / total {
                reports.push(scope.spawn(|| server.memory()));
            }
        }
        reports.into_iter().map(|report| report.join().ok().context("no memory report")).collect()
    })
}
