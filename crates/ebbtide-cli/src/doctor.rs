//! `ebbtide doctor`

use std::fmt::Display;

use anyhow::{Context, Result, ensure};
use ebbtide::cuda::{self, Library};
use ebbtide::cudarc::driver::result::device;
use ebbtide::{BackendKind, Settings};
use ebbtide_launch::{HAS_MPI, Launch, Launcher, Rank};
use ebbtide_tp::{Comparison, Mode, Model};

use crate::output;

const NCCL_VERSIONS: &str =
    "NCCL 2.22 or later is accepted, but none older than 2.28 has been run with ebbtide.";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: Launch,
}

pub fn run(args: Args) -> Result<()> {
    // The survey matters most when the ranks cannot start, so it is printed then too.
    let surveyed = std::sync::Once::new();
    let survey_once = || surveyed.call_once(survey);
    let outcome = args.launch.plan().map_err(anyhow::Error::from).and_then(|job| {
        job.run(|rank| {
            if rank.index() == 0 {
                survey_once();
            }
            self_test(rank).context("the self-test failed")
        })
    });
    match outcome {
        Ok(None) => Ok(()),
        Ok(Some((verdict, account))) => {
            section("Self-test", verdict.lines());
            section("Memory account of rank 0", account.lines());
            Ok(())
        }
        Err(error) => {
            if !matches!(error.downcast_ref(), Some(ebbtide_launch::Error::RankFailed { .. })) {
                survey_once();
            }
            Err(error)
        }
    }
}

fn section(title: &str, lines: impl IntoIterator<Item = impl Display>) {
    let lines: String = lines.into_iter().map(|line| format!("\n  {line}")).collect();
    if let Err(error) = output::print(format_args!("{title}{lines}")) {
        output::note(format_args!("{error:#}"));
    }
}

fn survey() {
    section(&format!("ebbtide {}", env!("CARGO_PKG_VERSION")), [launcher()]);
    section("GPUs", gpus());
    let libraries = Library::ALL.iter().map(|&library| match cuda::load(library) {
        Ok(found) => format!("{library:<12} {:<12} {}", found.version, found.path.display()),
        Err(error) => format!("{library:<12} missing: {error}"),
    });
    section("Libraries", libraries.chain([NCCL_VERSIONS.into()]));
    let settings =
        Settings::from_env().map_or_else(|error| error.to_string(), |all| all.to_string());
    section("Settings", settings.lines());
}

fn launcher() -> String {
    let build = if HAS_MPI { "built with MPI" } else { "built without MPI" };
    match Launcher::detect() {
        Ok(Some(launcher)) => format!("{build}; launcher: {launcher}"),
        Ok(None) => format!("{build}; launcher: none"),
        Err(error) => format!("{build}; launcher: {error}"),
    }
}

fn gpus() -> Vec<String> {
    let describe = |ordinal: usize| {
        let name = device::get(ordinal as i32).and_then(device::get_name);
        format!("{ordinal}: {}", name.unwrap_or_else(|error| error.to_string()))
    };
    match cuda::device_count() {
        Ok(0) => vec!["none: the driver sees no GPU; check CUDA_VISIBLE_DEVICES".into()],
        Ok(count) => (0..count).map(describe).collect(),
        Err(error) => vec![format!("none: {error}")],
    }
}

/// A small checked comparison, eagerly and from a graph. Returns what ran, and the account.
fn self_test(rank: &Rank) -> Result<(String, String)> {
    let mut model = Model::preset("small")?;
    (model.hidden, model.layers) = (64 * rank.world(), 1);
    let mut comparison = Comparison::new(model, vec![64]);
    comparison.modes = vec![Mode::Inplace, Mode::Detached];
    for graph in [false, true] {
        comparison.graph = graph;
        let report = comparison.run(rank, &|_| {})?;
        ensure!(
            report.wrong_modes().is_empty(),
            "wrong results in {}",
            report.wrong_modes().join(", ")
        );
    }
    let runtime = rank.runtime();
    let backend = runtime.device().backend;
    let checked =
        if backend == BackendKind::Sim { "ran, with no values to check" } else { "passed" };
    let mut lines = vec![
        format!("{checked}: allocation, GEMMs, all-reduces and a graph"),
        format!("backend: {backend} ({})", runtime.backend_reason()),
    ];
    let addresses = runtime.address_range();
    let room = addresses.end - addresses.start;
    if room < runtime.device().total_bytes {
        lines.push(format!("address space: only {} MiB for rank 0; see `ulimit -v`", room >> 20));
    }
    lines.extend(rank.transport().map(|transport| format!("transport: {transport} (shared GPU)")));
    lines.extend(rank.placements().iter().map(|place| format!("rank {}: {place}", place.rank)));
    Ok((lines.join("\n"), runtime.account()?.to_string()))
}
