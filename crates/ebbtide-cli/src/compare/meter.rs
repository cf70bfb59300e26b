//! Progress on standard error: one line that a terminal rewrites, or a line now and then in a log.

use std::cell::Cell;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use ebbtide_tp::Progress;

use crate::output;

pub struct Meter {
    last_shown: Cell<Instant>,
    is_terminal: bool,
}

impl Meter {
    const ERASE_LINE: &str = "\r\x1b[K";

    pub fn new() -> Self {
        Self { last_shown: Cell::new(Instant::now()), is_terminal: std::io::stderr().is_terminal() }
    }

    pub fn erase() {
        if std::io::stderr().is_terminal() {
            let _ = write!(std::io::stderr(), "{}", Self::ERASE_LINE);
        }
    }

    pub fn show(&self, Progress { mode, step, finished, total, .. }: Progress) {
        let interval = Duration::from_millis(if self.is_terminal { 100 } else { 5000 });
        if self.last_shown.get().elapsed() < interval {
            return;
        }
        self.last_shown.set(Instant::now());
        let line = format!("[{:>3}%] {mode}, step {}", 100 * finished / total, step + 1);
        match self.is_terminal {
            true => drop(write!(std::io::stderr(), "{}{line}", Self::ERASE_LINE)),
            false => output::note(line),
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        Self::erase();
    }
}
