//! The files that the `snapshots` setting asks for.

use std::panic::catch_unwind;
use std::path::PathBuf;
use std::sync::{LazyLock, Once};
use std::{fs, path};

use ebbtide::{HistoryOptions, Runtime, Settings};
use ebbtide_interpose::{Gpu, Result};
use ebbtide_trace::{Bytes, Recording};

use crate::{process, stacks};

const EVENTS: usize = 1_000_000;

/// Absolute, since the program may change its directory. Opening a runtime reports a bad setting.
static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| path::absolute(Settings::from_env().ok()?.snapshots()?).ok());

pub(crate) fn are_wanted() -> bool {
    FOLDER.is_some()
}

/// Starts a new runtime's history. A folder that cannot be written is refused now, and not at the
/// end of a long run.
pub(crate) fn prepare(runtime: &Runtime) -> Result<()> {
    static AT_EXIT: Once = Once::new();
    let Some(folder) = &*FOLDER else { return Ok(()) };
    fs::create_dir_all(folder)
        .and_then(|()| ebbtide_trace::check_writable(folder.join(file_name(runtime, "exit"))))
        .map_err(|error| {
            let folder = folder.display();
            ebbtide::Error::Setting(format!("`snapshots`: cannot write in {folder}: {error}"))
        })?;
    runtime.record_history(Some(HistoryOptions::new(EVENTS)));
    // SAFETY: a preloaded library is never unloaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(())
}

/// It makes no call of the driver, which may have shut down.
extern "C" fn at_exit() {
    if let Some(_inside) = process::enter() {
        _ = catch_unwind(|| Gpu::opened().for_each(|gpu| write(gpu, "exit")));
    }
}

pub(crate) fn write(gpu: &Gpu, occasion: &str) {
    let Some(folder) = &*FOLDER else { return };
    let path = folder.join(file_name(gpu.runtime(), occasion));
    let mut snapshot = gpu.runtime().snapshot();
    stacks::restore(&mut snapshot);
    let [live, reserved] =
        [snapshot.stats.peak_live_bytes, snapshot.stats.peak_reserved_bytes].map(Bytes);
    let file = path.display();
    match Recording::from(&snapshot).save(&path) {
        Ok(()) => tracing::warn!("wrote {file}; at most {live} live and {reserved} reserved"),
        Err(error) => tracing::warn!("cannot write {file}: {error}"),
    }
}

/// The program's child processes inherit the setting.
fn file_name(runtime: &Runtime, occasion: &str) -> String {
    format!("{}-gpu{}-{occasion}.pickle", std::process::id(), runtime.device().ordinal)
}
