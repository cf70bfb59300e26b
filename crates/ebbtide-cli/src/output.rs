//! Printing that survives a closed pipe, and files that are written whole or not at all.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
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

/// Reports every failure among steps that have all been tried. The last decides the exit status.
pub fn all(outcomes: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let last = outcomes.into_iter().filter_map(Result::err).reduce(|earlier, later| {
        note(format_args!("error: {earlier:#}"));
        later
    });
    last.map_or(Ok(()), Err)
}

/// Refuses an output that cannot be written, or that would replace an input or another output,
/// before a long run is spent on it.
pub fn check(outputs: impl IntoIterator<Item = impl AsRef<Path>>, inputs: &[&Path]) -> Result<()> {
    let inputs = inputs.iter().map(|path| or_stream(path, "/dev/stdin"));
    let mut taken: Vec<_> = inputs.filter(|path| path.is_file()).filter_map(Place::of).collect();
    let nowhere = Place::of(Path::new("/dev/null"));
    for path in outputs {
        let path = path.as_ref();
        if !is_stdout(path) {
            ebbtide_trace::check_writable(path).with_context(|| BadPath(path.to_owned()))?;
        }
        let place = Place::of(or_stream(path, "/dev/stdout"));
        if place != nowhere && place.as_ref().is_some_and(|place| taken.contains(place)) {
            let cause = anyhow!("it is already an input or another output");
            return Err(cause.context(BadPath(path.to_owned())));
        }
        taken.extend(place);
    }
    Ok(())
}

/// The shell may have put a file behind `-`.
fn or_stream<'a>(path: &'a Path, stream: &'static str) -> &'a Path {
    if path == Path::new("-") { Path::new(stream) } else { path }
}

/// Where a path leads, however it is spelt.
#[derive(PartialEq)]
enum Place {
    Existing { device: u64, inode: u64 },
    New(PathBuf),
}

impl Place {
    fn of(path: &Path) -> Option<Self> {
        if let Ok(file) = path.metadata() {
            return Some(Self::Existing { device: file.dev(), inode: file.ino() });
        }
        let folder = std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?;
        Some(Self::New(folder.join(path.file_name()?)))
    }
}
