//! Last words.
//!
//! When one rank dies, a launcher sends the others SIGTERM long before any deadline passes, and
//! SIGKILL about a second later. They use that second to say which collective they were in.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ebbtide::Communicator;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::Error;

/// Long enough for NCCL to abort, and for the application to answer its own clients.
const GRACE: Duration = Duration::from_millis(700);

/// What the application does before SIGINT or SIGTERM ends the process.
pub(crate) type LastWords = Arc<dyn Fn() + Send + Sync>;

/// While this lives, SIGTERM aborts the communicator and reports it before ending the process.
pub(crate) struct Watch {
    communicator: Arc<Mutex<Option<Communicator>>>,
}

impl Watch {
    /// SIGINT is watched only for the sake of `last_words`.
    pub fn start(
        communicator: Option<&Communicator>,
        last_words: Option<LastWords>,
    ) -> Result<Self, Error> {
        let wanted = last_words.as_ref().map(|_| SIGINT).into_iter().chain([SIGTERM]);
        let mut signals = Signals::new(wanted).map_err(Error::Start)?;
        let communicator = Arc::new(Mutex::new(communicator.cloned()));
        let watched = Arc::clone(&communicator);
        // The thread outlives the watch: a handler cannot be removed, only left to do nothing.
        let wait = move || {
            let signal = signals.forever().next().unwrap_or(SIGTERM);
            last_words.inspect(|speak| speak());
            if signal == SIGTERM
                && let Some(communicator) = watched.lock().ok().and_then(|mut slot| slot.take())
            {
                report(communicator);
            }
            exit_for(signal);
        };
        thread::Builder::new().name("ebbtide-signals".into()).spawn(wait).map_err(Error::Start)?;
        Ok(Self { communicator })
    }
}

/// A shell stops its own script only if the command died of SIGINT, so that is raised again.
pub(crate) fn exit_for(signal: i32) -> ! {
    if signal == SIGINT {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    signal_hook::low_level::exit(128 + signal)
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Ok(mut slot) = self.communicator.lock() {
            *slot = None;
        }
    }
}

fn report(communicator: Communicator) {
    communicator.abort();
    if let Err(error) = communicator.check() {
        let line = format!("error: told to stop, as when another rank has died: {error}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    thread::sleep(GRACE);
}
