//! Whether a call is ours to serve: not within another, not in a forked child, and not on a GPU
//! that has been left to the driver.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ebbtide::Runtime;
use ebbtide::cuda::{self, Library};
use ebbtide_interpose::{Current, Error, Gpu, MAX_GPUS, Result};

use crate::{log, snapshots};

thread_local! {
    /// It has no destructor, so a free still finds it while the thread or the process ends.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

static FORKED: AtomicBool = AtomicBool::new(false);
static LEFT_TO_DRIVER: [AtomicBool; MAX_GPUS] = [const { AtomicBool::new(false) }; _];

/// While it lives, this thread's calls go straight to the driver. They are ebbtide's own.
pub(crate) struct Inside(());

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.set(false);
    }
}

pub(crate) fn enter() -> Option<Inside> {
    (!FORKED.load(Ordering::Relaxed) && !INSIDE.replace(true)).then(|| Inside(()))
}

/// Call it before any use of cudarc. It says whether the driver is one that ebbtide can use.
pub(crate) fn start() -> bool {
    /// CUDA does not survive a fork, and our locks may be held by threads that the child lacks.
    extern "C" fn in_child() {
        if Gpu::opened().next().is_some() {
            FORKED.store(true, Ordering::Relaxed);
        }
    }

    static USABLE: OnceLock<bool> = OnceLock::new();
    *USABLE.get_or_init(|| {
        // This reads the settings, whose warnings come again when a runtime opens.
        snapshots::are_wanted();
        log::to_standard_error();
        // SAFETY: the handler touches only atomics.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        // This also makes our cudarc find the program's driver, and not a toolkit's stub.
        let loaded = cuda::load(Library::Driver);
        loaded
            .inspect_err(|error| tracing::warn!("all memory is left to the driver: {error}"))
            .is_ok()
    })
}

/// The thread's context, if its GPU may be served. The driver reports whatever is wrong with it.
pub(crate) fn current() -> Option<Current> {
    let current = start().then(Current::find)?.ok()??;
    is_served(current.ordinal()).then_some(current)
}

pub(crate) fn is_served(ordinal: usize) -> bool {
    LEFT_TO_DRIVER.get(ordinal).is_some_and(|left| !left.load(Ordering::Acquire))
}

/// The GPUs that have a runtime and are still served.
pub(crate) fn served() -> impl Iterator<Item = &'static Gpu> {
    Gpu::opened().filter(|gpu| is_served(gpu.ordinal()))
}

/// From now on, no call touches this GPU's runtime.
pub(crate) fn leave_to_driver(ordinal: usize, why: &dyn std::fmt::Display) {
    if LEFT_TO_DRIVER.get(ordinal).is_some_and(|left| !left.swap(true, Ordering::AcqRel)) {
        tracing::warn!("GPU {ordinal} is left to the driver, with no limit or snapshot: {why}");
    }
}

/// Runs `call`, which may open this GPU's runtime. A GPU that ebbtide cannot use is left to the
/// driver, and gives `None`. Settings that cannot be met are an error.
pub(crate) fn opening<T>(
    ordinal: usize,
    call: impl FnOnce(&dyn Fn(usize) -> Result<Runtime>) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let open = |ordinal| {
        if !is_served(ordinal) {
            return Err(Error::InvalidArgument("another thread could not open it".into()));
        }
        let runtime = Gpu::builder(ordinal).open().inspect_err(|error| {
            if !matches!(error, ebbtide::Error::Setting(_) | ebbtide::Error::OutOfMemory(_)) {
                leave_to_driver(ordinal, error);
            }
        })?;
        snapshots::prepare(&runtime)?;
        Ok(runtime)
    };
    call(&open).or_else(|error| if is_served(ordinal) { Err(error) } else { Ok(None) })
}
