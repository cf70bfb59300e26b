//! The `ebbtide` command: arguments, launching and printing.

mod all_reduce;
mod compare;
mod doctor;
mod inspect;
mod output;
mod replay;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use ebbtide::Settings;
use tracing_subscriber::filter::LevelFilter;

/// A GPU allocator and NCCL collectives that share one lifetime tracker
#[derive(Parser)]
#[command(name = "ebbtide", version, after_help = AFTER_HELP)]
enum Command {
    /// Compare the peak memory and speed of ways to run a tensor-parallel pass
    Compare(compare::Args),
    /// Time and check all-reduce, with the flags and columns of nccl-tests
    AllReduce(all_reduce::Args),
    /// Say where the memory in a snapshot went, and what is wrong
    Inspect(inspect::Args),
    /// Play a PyTorch snapshot through ebbtide's allocator, and compare what each reserves
    Replay(replay::Args),
    /// Show the GPUs, libraries, launcher and settings, and run a quick self-test
    Doctor(doctor::Args),
    /// Show each setting in force, and where it came from
    Config,
}

const AFTER_HELP: &str = "\
Settings come from EBBTIDE_CONF (key:value,...). RUST_LOG=debug shows what the runtime does.
The exit status is 2 for a bad argument, setting or file, and 1 for any other failure.";

fn main() -> ExitCode {
    let syntax = Command::command().mut_subcommand("all-reduce", all_reduce::add_fixed_flags);
    let command = Command::from_arg_matches(&syntax.get_matches());
    let command = command.unwrap_or_else(|error| error.exit());
    let level = std::env::var("RUST_LOG").ok().and_then(|level| level.parse().ok());
    let logger = tracing_subscriber::fmt().with_max_level(level.unwrap_or(LevelFilter::OFF));
    logger.with_writer(std::io::stderr).without_time().log_internal_errors(false).init();
    for warning in Settings::misspelt_variables() {
        output::note(format_args!("warning: {warning}"));
    }
    let outcome = match command {
        Command::Compare(args) => compare::run(args),
        Command::AllReduce(args) => all_reduce::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Config => config(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::note(format_args!("error: {error:#}"));
    ExitCode::from(if is_usage(&error) { 2 } else { 1 })
}

fn config() -> anyhow::Result<()> {
    output::print(Settings::from_env()?)
}

/// Whether the user can mend it by changing arguments, settings or files.
fn is_usage(error: &anyhow::Error) -> bool {
    error.is::<output::BadPath>()
        || error.is::<ebbtide_trace::Error>()
        || error.downcast_ref().is_some_and(ebbtide_tp::Error::is_usage)
        || error.downcast_ref().is_some_and(ebbtide_launch::Error::is_usage)
        || matches!(error.downcast_ref(), Some(ebbtide::Error::Setting(_)))
}
