//! Opening a runtime, and the calls on it as a whole.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use ebbtide::{BackendKind, Error, Result, Runtime, Settings, plug_in};

use crate::peers::Peers;
use crate::pools::Pools;
use crate::status::{Out, Status, destroy, guarded, present, returning, text};
use crate::table::Table;

/// `ebbtide_runtime`
pub struct RuntimeHandle(Arc<Shared>);

/// What a runtime's handle and its streams' handles keep alive.
pub struct Shared {
    pub blocks: Mutex<Table>,
    pub pools: Pools,
    pub peers: Peers,
    /// The history's times count from here.
    pub history_began: Mutex<SystemTime>,
    pub runtime: Runtime,
}

impl RuntimeHandle {
    pub fn new(runtime: Runtime) -> Self {
        Self(Arc::new(Shared {
            blocks: Mutex::default(),
            pools: Pools::default(),
            peers: Peers::default(),
            history_began: Mutex::new(SystemTime::now()),
            runtime,
        }))
    }
}

pub fn shared(handle: Option<&RuntimeHandle>) -> Result<&Arc<Shared>> {
    Ok(&present(handle, "the runtime")?.0)
}

/// Nothing here is left half-changed by a panic, so poison is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbtide_open(
    backend: *const c_char,
    device: usize,
    settings: *const c_char,
    runtime: Out<Box<RuntimeHandle>>,
) -> Status {
    returning(runtime, || {
        // SAFETY: the crate's contract on strings.
        let (backend, settings) =
            unsafe { (text(backend, "the backend")?, parse_settings(settings)?) };
        let backend: BackendKind = present(backend, "the backend")?.parse()?;
        let runtime =
            Runtime::builder().backend(backend).device(device).settings(settings).open()?;
        Ok(Box::new(RuntimeHandle::new(runtime)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbtide_check_settings(settings: *const c_char) -> Status {
    guarded(|| {
        // SAFETY: the crate's contract on strings.
        unsafe { parse_settings(settings) }?;
        Settings::from_env().map(drop)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbtide_settings_warnings(
    settings: *const c_char,
    warnings: Out<*const c_char>,
) -> Status {
    thread_local! {
        static LATEST: RefCell<CString> = RefCell::default();
    }
    returning(warnings, || {
        // SAFETY: the crate's contract on strings.
        let lines = plug_in::warnings(unsafe { parse_settings(settings) }?)?;
        LATEST.set(CString::new(lines.join("\n")).unwrap_or_default());
        Ok(LATEST.with_borrow(|text| text.as_ptr()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_close(runtime: Option<Box<RuntimeHandle>>) {
    destroy(runtime);
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_synchronize(runtime: Option<&RuntimeHandle>) -> Status {
    guarded(|| {
        let shared = shared(runtime)?;
        shared.peers.wait()?;
        shared.runtime.synchronize()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_reserve(runtime: Option<&RuntimeHandle>, bytes: u64) -> Status {
    guarded(|| shared(runtime)?.runtime.reserve(bytes))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_trim(runtime: Option<&RuntimeHandle>) -> Status {
    guarded(|| {
        let shared = shared(runtime)?;
        shared.peers.collect();
        shared.runtime.trim().map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_set_limit(runtime: Option<&RuntimeHandle>, bytes: u64) -> Status {
    guarded(|| {
        let runtime = &shared(runtime)?.runtime;
        let asked = (bytes != u64::MAX).then_some(bytes);
        runtime.set_limit(asked.into_iter().chain(plug_in::limit(runtime.settings())).min());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_share_memory_with(
    runtime: Option<&RuntimeHandle>,
    device: usize,
) -> Status {
    guarded(|| shared(runtime)?.runtime.share_memory_with(device))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_set_pending_budget(
    runtime: Option<&RuntimeHandle>,
    bytes: u64,
) -> Status {
    guarded(|| {
        shared(runtime)?.runtime.set_pending_budget((bytes != u64::MAX).then_some(bytes));
        Ok(())
    })
}

/// # Safety
/// `list` is null or ends in a null byte.
unsafe fn parse_settings(list: *const c_char) -> Result<Settings> {
    // SAFETY: the caller's promise.
    let list = unsafe { text(list, "the list of settings") }?.unwrap_or_default();
    let mut settings = Settings::default();
    for item in list.split(',').filter(|item| !item.trim().is_empty()) {
        let malformed = || Error::Setting(format!("{item:?} is not of the form key:value"));
        let (key, value) = item.split_once(':').ok_or_else(malformed)?;
        settings.set(key, value)?;
    }
    Ok(settings)
}
