//! Last words.
//!
//! When one rank dies, a launcher sends the others SIGTERM long before any deadline passes, and
//! SIGKILL about a second later. They use that second to say which collective they were in.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ebbtide::Communicator;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use crate::Error;

/// Long enough for NCCL to abort, and for the application to answer its own clients.
const GRACE: Duration = Duration::from_millis(700);

/// While this lives, SIGTERM aborts the communicator and reports it before ending the process.
pub(crate) struct Watch {
    communicator: Arc<Mutex<Option<Communicator>>>,
}

impl Watch {
    pub fn start(communicator: &Communicator) -> Result<Self, Error> {
        let mut signals = Signals::new([SIGTERM]).map_err(Error::Start)?;
        let communicator = Arc::new(Mutex::new(Some(communicator.clone())));
        let watched = Arc::clone(&communicator);
        // The thread outlives the watch: a handler cannot be removed, only left to do nothing.
        let wait = move || {
            signals.forever().next();
            if let Some(communicator) = watched.lock().ok().and_then(|mut slot| slot.take()) {
                report(communicator);
            }
            signal_hook::low_level::exit(128 + SIGTERM);
        };
        thread::Builder::new().name("ebbtide-signals".into()).spawn(wait).map_err(Error::Start)?;
        Ok(Self { communicator })
    }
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
