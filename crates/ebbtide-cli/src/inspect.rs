//! `ebbtide inspect`.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ebbtide_trace::Recording;
use serde::Serialize;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A PyTorch or ebbtide memory snapshot, plain or gzipped; - for standard input
    file: PathBuf,
    /// A later snapshot of the same job. It is the one inspected, and what grew since FILE is shown
    later: Option<PathBuf>,
    #[command(flatten)]
    reports: Reports,
    /// Write the history as a timeline for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let inputs: Vec<&Path> =
        [&args.file].into_iter().chain(&args.later).map(AsRef::as_ref).collect();
    output::check(args.reports.paths().chain(&args.perfetto), &inputs)?;
    let earlier = args.later.as_ref().map(|_| open(&args.file)).transpose()?;
    let recording = open(args.later.as_ref().unwrap_or(&args.file))?;
    let inspection = match &earlier {
        Some(earlier) => recording.inspect_since(earlier),
        None => recording.inspect(),
    };
    let perfetto = (args.perfetto.as_ref())
        .map_or(Ok(()), |path| output::stream(path, |out| recording.write_perfetto(out)));
    let title = inputs.iter().map(|path| name(path)).collect::<Vec<_>>().join(" to ");
    let stdout_is_taken = args.perfetto.as_deref().is_some_and(output::is_stdout);
    let reports = args.reports.write(&inspection, || inspection.html(&title), stdout_is_taken);
    output::all([perfetto, reports])
}

/// The outputs that `inspect` and `replay` share.
#[derive(clap::Args)]
pub struct Reports {
    /// Write the result as JSON; - for standard output, in place of the text
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the result as a self-contained web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Reports {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.json.iter().chain(&self.html)
    }

    pub fn write(
        &self,
        result: &(impl Display + Serialize),
        html: impl FnOnce() -> String,
        stdout_is_taken: bool,
    ) -> Result<()> {
        let prints = !stdout_is_taken && !self.paths().any(|path| output::is_stdout(path));
        let outcomes = [
            prints.then(|| output::print(result)),
            self.json.as_ref().map(|path| output::write_json(path, result)),
            self.html.as_ref().map(|path| output::write(path, &html())),
        ];
        output::all(outcomes.into_iter().flatten())
    }
}

pub fn open(path: &Path) -> Result<Recording> {
    let recording = if path == Path::new("-") {
        Recording::read(io::stdin().lock())
    } else {
        Recording::open(path)
    };
    recording.with_context(|| format!("cannot read {}", path.display()))
}

/// What a page calls the file.
pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}
