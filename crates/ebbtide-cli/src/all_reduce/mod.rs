//! `ebbtide all-reduce`

mod fixed;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ebbtide::{Registration, parse_size};
use ebbtide_launch::Launch;
use ebbtide_tp::all_reduce::{Benchmark, Growth, Report, parse_dtypes, parse_ops};

use crate::output;

pub use fixed::add_to as add_fixed_flags;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: Launch,
    /// The smallest size; K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "32M", value_parser = parse_size)]
    minbytes: u64,
    /// The largest size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = parse_size)]
    maxbytes: u64,
    /// Bytes from one size to the next
    #[arg(short = 'i', long, value_name = "SIZE", default_value = "1M", value_parser = parse_size)]
    stepbytes: u64,
    /// Multiply each size by this instead, if it is above 1
    #[arg(short = 'f', long, value_name = "N", default_value_t = 1)]
    stepfactor: u64,
    /// Timed calls at each size
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    iters: usize,
    /// Untimed calls before those
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 1)]
    warmup_iters: usize,
    /// int8, uint8, int32, uint32, int64, uint64, half, bfloat16, float, double or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float")]
    datatype: String,
    /// sum, prod, min, max, avg or all
    #[arg(short = 'o', long, default_value = "sum")]
    op: String,
    /// Checked calls at each size; 0 turns checking off
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    check: usize,
    /// Capture the timed calls in a graph, and launch it this many times
    #[arg(short = 'G', long, value_name = "N", default_value_t = 0)]
    cudagraph: usize,
    /// Register the buffers with NCCL: 1 as user buffers, 2 as a symmetric window
    #[arg(short = 'R', long = "local_register", value_name = "0|1|2", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=2))]
    local_register: u8,
    /// Run collectives on the caller's stream, not the communicator's own
    #[arg(long)]
    same_stream: bool,
    /// Write the results as JSON; with -, in place of the table
    #[arg(short = 'J', long, alias = "output_file", value_name = "FILE|-")]
    json: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let growth = match args.stepfactor {
        0 | 1 => Growth::Step(args.stepbytes),
        factor => Growth::Factor(factor),
    };
    let mut benchmark = Benchmark::new(args.minbytes, args.maxbytes, growth)?;
    benchmark.dtypes = parse_dtypes(&args.datatype)?;
    benchmark.ops = parse_ops(&args.op)?;
    benchmark.iterations = args.iters;
    benchmark.warm_ups = args.warmup_iters;
    benchmark.checks = args.check;
    benchmark.same_stream = args.same_stream;
    benchmark.graph_launches = args.cudagraph;
    benchmark.registration = match args.local_register {
        0 => None,
        1 => Some(Registration::Buffers),
        _ => Some(Registration::Window),
    };
    let job = args.launch.plan()?;
    benchmark.check(job.backend())?;

    let shows_table = !args.json.as_deref().is_some_and(output::is_stdout);
    let report = job.run(|rank| {
        if rank.index() == 0 {
            output::check(&args.json, &[])?;
        }
        let show = |report: &Report| {
            if shows_table && rank.index() == 0 {
                // A lasting failure shows when the footer is printed.
                let _ = output::print(
                    report.rows.last().map_or_else(|| report.header(), ToString::to_string),
                );
            }
        };
        anyhow::Ok(benchmark.run(rank, &show)?)
    })?;
    let Some(report) = report else { return Ok(()) };
    let outcomes = [
        args.json.as_deref().map(|path| output::write_json(path, &report)),
        shows_table.then(|| output::print(report.footer())),
        (report.wrong() > 0).then(|| Err(anyhow!("{} elements were wrong", report.wrong()))),
    ];
    output::all(outcomes.into_iter().flatten())
}
