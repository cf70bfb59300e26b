//! Printing that survives a closed pipe, and files that are written whole or not at all.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

/// An output path that cannot be written. It makes the exit status 2.
#[derive(Debug)]
pub struct BadPath(pub PathBuf);

impl Display for BadPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot write {}", self.0.display())
    }
}

/// Whether the path is `-`.
pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

/// Prints lines to standard output. A reader that has gone is no error.
pub fn print(text: impl Display) -> Result<()> {
    let text = text.to_string();
    let mut stdout = io::stdout().lock();
    match writeln!(stdout, "{}", text.trim_end_matches('\n')).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// Prints a line to standard error, in one piece, so that ranks do not garble each other's.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Writes `text` to a file, or for `-` to standard output.
pub fn write(path: &Path, text: &str) -> Result<()> {
    stream(path, |out| writeln!(out, "{}", text.trim_end_matches('\n')))
}

/// As [`write()`], for output too large to gather first.
pub fn stream(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = if is_stdout(path) {
        let mut stdout = io::BufWriter::new(io::stdout().lock());
        write(&mut stdout).and_then(|()| stdout.flush())
    } else {
        ebbtide_trace::write_whole(path, write)
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.with_context(|| BadPath(path.to_owned())),
    }
}

/// As [`write()`], for a value as JSON.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_string_pretty(value)?)
}

/// Refuses a path with no folder, or one that is a folder, before a long run is spent on it.
pub fn check_path(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let checked = match folder.unwrap_or(Path::new(".")).metadata() {
        Ok(_) if path.is_dir() && !is_stdout(path) => Err(io::ErrorKind::IsADirectory.into()),
        Ok(folder) if !folder.is_dir() => Err(io::ErrorKind::NotADirectory.into()),
        other => other.map(drop),
    };
    checked.with_context(|| BadPath(path.to_owned()))
}
