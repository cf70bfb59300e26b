//! Teardown that a drop must not wait for.
//!
//! A process that exits while a thread is inside the driver or NCCL can crash in their own exit
//! handlers, so the exit waits a little for teardowns under way.

use std::sync::{Condvar, Mutex, Once};
use std::time::Duration;

use crate::{Error, Result, lock};

const EXIT_PATIENCE: Duration = Duration::from_secs(3);

static UNDER_WAY: Mutex<usize> = Mutex::new(0);
static ENDED: Condvar = Condvar::new();

/// Delays the process's exit while it exists.
pub(crate) struct Teardown(());

impl Teardown {
    pub fn begin() -> Self {
        extern "C" fn wait_at_exit() {
            drop(ENDED.wait_timeout_while(lock(&UNDER_WAY), EXIT_PATIENCE, |count| *count > 0));
        }
        static REGISTER: Once = Once::new();
        // Handlers run last in, first out, so this one precedes those of libraries already loaded.
        // SAFETY: the handler is a plain function that does not unwind.
        REGISTER.call_once(|| _ = unsafe { libc::atexit(wait_at_exit) });
        *lock(&UNDER_WAY) += 1;
        Self(())
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        *lock(&UNDER_WAY) -= 1;
        ENDED.notify_all();
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = std::thread::Builder::new().name(format!("ebbtide-{name}")).spawn(work);
    spawned.map(drop).map_err(|error| Error::Driver {
        call: "pthread_create",
        code: error.raw_os_error().unwrap_or(0),
        message: error.to_string(),
    })
}

/// Runs `finish` on a thread of its own. If there is none to be had, `value` is leaked.
pub(crate) fn tear_down<T: Send + 'static>(value: T, finish: fn(T)) {
    let (teardown, value) = (Teardown::begin(), std::mem::ManuallyDrop::new(value));
    let spawned = spawn("teardown", move || {
        finish(std::mem::ManuallyDrop::into_inner(value));
        drop(teardown);
    });
    if let Err(error) = spawned {
        tracing::warn!(%error, "leaking device resources");
    }
}
