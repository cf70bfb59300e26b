//! The command that shows whether the cost of a call grows with what else the runtime holds.

mod cases;
mod cost;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::cases::{CASES, Case};
use crate::cost::Cost;

/// Room for the cache misses of a larger state, and far below what a scan costs.
const MOST_RATIO: f64 = 3.0;
const SAMPLES: usize = 3;

/// Times calls on the simulator, in a runtime that holds little and in one that holds much.
///
/// The exit status is 1 if a cost more than triples.
#[derive(Parser)]
#[command(name = "growth", version)]
struct Arguments {
    /// Runs only the cases whose name contains this.
    word: Option<String>,
    /// How many times as much the second runtime holds.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(2..=1000))]
    factor: u16,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::from(2)
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    let word = arguments.word.as_deref().unwrap_or_default();
    let cases: Vec<_> = CASES.iter().filter(|case| case.name.contains(word)).collect();
    ensure!(!cases.is_empty(), "no case has {word:?} in its name");

    let (mut out, mut growing) = (io::stdout(), 0);
    writeln!(
        out,
        "{:<48}{:>7}{:>12}{:>9}{:>12}{:>8}",
        "Held: call", "few", "cost", "many", "cost", "ratio"
    )?;
    for case in &cases {
        let (few, many) = (case.few, case.few * usize::from(arguments.factor));
        let (small, large) = least_costs(case, few, many).context(case.name)?;
        let ratio = large.amount / small.amount;
        let verdict = if ratio > MOST_RATIO { "  grows" } else { "" };
        writeln!(
            out,
            "{:<48}{few:>7}{small:>12}{many:>9}{large:>12}{ratio:>8.1}{verdict}",
            case.name
        )?;
        growing += usize::from(ratio > MOST_RATIO);
    }
    writeln!(out, "{growing} of {} costs grow", cases.len())?;
    Ok(ExitCode::from(u8::from(growing > 0)))
}

/// The sizes take turns, so that a slow spell of the machine falls on both.
fn least_costs(case: &Case, few: usize, many: usize) -> Result<(Cost, Cost)> {
    let (mut small, mut large) = ((case.cost)(few)?, (case.cost)(many)?);
    for _ in 1..SAMPLES {
        small = small.min((case.cost)(few)?);
        large = large.min((case.cost)(many)?);
    }
    Ok((small, large))
}
