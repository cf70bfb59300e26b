//! `ebbtide replay`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ebbtide::{BackendKind, Runtime};
use ebbtide_trace::Replay;

use crate::inspect::{Reports, name, open};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A PyTorch or ebbtide memory snapshot, plain or gzipped; - for standard input
    file: PathBuf,
    /// sim, which needs no GPU, or cuda
    #[arg(long, default_value = "sim")]
    backend: BackendKind,
    /// The recorded device to play [default: the one with the longest history]
    #[arg(long, value_name = "N")]
    device: Option<u32>,
    /// How many times to play the history
    #[arg(long, value_name = "N", default_value_t = Replay::DEFAULT_PASSES)]
    passes: NonZeroU32,
    #[command(flatten)]
    reports: Reports,
}

pub fn run(args: Args) -> Result<()> {
    output::check(args.reports.paths(), &[&args.file])?;
    let recording = open(&args.file)?;
    let runtime = Runtime::builder().backend(args.backend).open()?;
    let replay = recording.replay_passes(&runtime, args.device, args.passes);
    let replay = replay.with_context(|| format!("cannot replay {}", args.file.display()))?;
    args.reports.write(&replay, || replay.html(&name(&args.file)), false)
}
