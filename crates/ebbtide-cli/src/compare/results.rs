//! Where a comparison's results go, even if the run is cut short.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use ebbtide_tp::{Mode, Report};
use ebbtide_trace::Recording;

use crate::output::{self, BadPath};

#[derive(Clone, clap::Args)]
pub struct Paths {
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

impl Paths {
    pub fn need_snapshots(&self) -> bool {
        self.snapshot.is_some() || self.html.is_some()
    }

    pub fn prepare(&self, modes: &[Mode], inputs: &[&Path]) -> Result<()> {
        if let Some(folder) = &self.snapshot {
            std::fs::create_dir_all(folder).with_context(|| BadPath(folder.clone()))?;
        }
        let snapshots = modes.iter().filter_map(|mode| self.snapshot_of(mode.name()));
        output::check(self.files().cloned().chain(snapshots), inputs)
    }

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.json.iter().chain(&self.html).chain(&self.svg)
    }

    fn snapshot_of(&self, mode: &str) -> Option<PathBuf> {
        self.snapshot.as_ref().map(|folder| folder.join(format!("{mode}.pickle")))
    }

    /// Tries every output that is `wanted`, so that one bad path does not lose the run.
    fn write(&self, report: &Report, wanted: impl Fn(&PathBuf) -> bool) -> Result<()> {
        let prints = !self.files().any(|path| output::is_stdout(path));
        let [json, html, svg] = [&self.json, &self.html, &self.svg]
            .map(|path| path.as_ref().filter(|path| wanted(path)));
        let mut outcomes = vec![
            prints.then(|| output::print(report)),
            json.map(|path| output::write_json(path, report)),
            html.map(|path| output::write(path, &report.page().html())),
            svg.map(|path| output::write(path, &report.page().peak_chart_svg())),
        ];
        outcomes.extend(report.modes.iter().map(|mode| {
            let (snapshot, path) =
                (mode.snapshot.as_ref()?, self.snapshot_of(&mode.name).filter(&wanted)?);
            Some(Recording::from(snapshot).save(&path).context(BadPath(path)))
        }));
        output::all(outcomes.into_iter().flatten())
    }
}

/// The run and the thread that handles signals share it. Whichever comes first writes, and holds
/// the lock meanwhile, so that the other cannot end the process halfway.
pub struct Results {
    paths: Paths,
    state: Mutex<State>,
}

enum State {
    Waiting(Option<Box<Report>>),
    Written,
}

impl Results {
    pub fn new(paths: Paths) -> Self {
        Self { paths, state: Mutex::new(State::Waiting(None)) }
    }

    /// Notes the modes that have finished so far.
    pub fn keep(&self, report: &Report) {
        if let State::Waiting(kept) = &mut *self.lock() {
            *kept = Some(Box::new(report.clone()));
        }
        if let Some(mode) = report.modes.last() {
            tracing::info!("{} has finished", mode.name);
        }
    }

    pub fn write_whole(&self, report: &Report) -> Result<()> {
        let mut state = self.lock();
        match std::mem::replace(&mut *state, State::Written) {
            State::Waiting(_) => self.paths.write(report, |_| true),
            State::Written => Ok(()),
        }
    }

    /// Writes the modes that have finished, but not over a file, which may hold a whole run.
    pub fn write_finished(&self) {
        let mut state = self.lock();
        let State::Waiting(Some(mut report)) = std::mem::replace(&mut *state, State::Written)
        else {
            return;
        };
        report.warnings.push("the run was cut short: these are the modes that had finished".into());
        let is_free = |path: &PathBuf| {
            let is_taken = !output::is_stdout(path) && path.is_file();
            if is_taken {
                output::note(format_args!("warning: {} was left as it was", path.display()));
            }
            !is_taken
        };
        if let Err(error) = self.paths.write(&report, is_free) {
            output::note(format_args!("error: {error:#}"));
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
