//! Deadlines for a driver whose own waits have none.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Asks until there is an answer or `timeout` runs out, and at least once.
#[inline]
pub(super) fn poll<T>(
    timeout: Duration,
    mut ask: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    // Sleeping overshoots by about 0.1 ms, which matters only to short waits.
    const SPIN: Duration = Duration::from_millis(20);
    const LONGEST_NAP: Duration = Duration::from_millis(1);

    let mut started = None;
    loop {
        let answer = ask()?;
        if answer.is_some() || timeout.is_zero() {
            return Ok(answer);
        }
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited >= timeout => return Ok(None),
            waited if waited < SPIN => thread::yield_now(),
            waited => thread::sleep((waited / 1000).min(LONGEST_NAP)),
        }
    }
}

/// Runs a call that may block on a thread of its own, so that the caller can stop waiting.
pub(super) fn in_background<T: Send + 'static>(
    name: &str,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name(name.to_owned()).spawn(move || _ = sender.send(call())).map_err(
        |error| Error::Driver {
            call: "pthread_create",
            code: error.raw_os_error().unwrap_or(0),
            message: error.to_string(),
        },
    )?;
    Ok(receiver)
}

/// Gives up on `call` after `timeout`, and leaves it running.
pub(super) fn within<T: Send + 'static>(
    what: &'static str,
    timeout: Duration,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    in_background("ebbtide-nccl", call)?
        .recv_timeout(timeout)
        .map_err(|_| timed_out(what, timeout))?
}

pub(super) fn timed_out(what: &'static str, after: Duration) -> Error {
    Error::Timeout { what, after }
}
