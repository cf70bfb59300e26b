//! Teardown that a drop must not wait for.
//!
//! A process that exits while a thread is inside the driver or NCCL can crash in their own exit
//! handlers, so the exit waits a little for teardowns under way. NCCL can need a peer for longer
//! than that; the process then ends without running those handlers.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, Once};
use std::time::Duration;

use crate::{Error, Result, lock};

const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

static UNDER_WAY: Mutex<usize> = Mutex::new(0);
static ENDED: Condvar = Condvar::new();
static INSIDE_NCCL: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    /// As `atexit`, with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Waits until this process has no teardown under way, or for `timeout`.
pub fn await_teardowns(timeout: Duration) {
    drop(ENDED.wait_timeout_while(lock(&UNDER_WAY), timeout, |count| *count > 0));
}

fn watch_exit() {
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        await_teardowns(EXIT_TIMEOUT);
        if INSIDE_NCCL.load(Ordering::SeqCst) > 0 {
            // SAFETY: null flushes every stream, and the process is ending anyway.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(status);
            }
        }
    }
    static REGISTER: Once = Once::new();
    // Handlers run last in, first out, so this one precedes those of libraries already loaded.
    // SAFETY: the handler is a plain function that does not unwind.
    REGISTER.call_once(|| _ = unsafe { on_exit(exiting, std::ptr::null_mut()) });
}

/// Held by a thread that is freeing a communicator, which nobody may be waiting for.
pub(crate) struct InsideNccl(());

impl InsideNccl {
    pub fn enter() -> Self {
        watch_exit();
        INSIDE_NCCL.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for InsideNccl {
    fn drop(&mut self) {
        INSIDE_NCCL.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Delays the process's exit while it exists.
pub(crate) struct Teardown(());

impl Teardown {
    pub fn begin() -> Self {
        watch_exit();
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
