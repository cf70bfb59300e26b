//! Loads each library once, and checks it before cudarc can panic over it.
//!
//! cudarc's own probes do not exist when an application links CUDA dynamically, and do not try
//! `libnccl.so.2`, so this calls the system's loader directly.

mod alias;
mod catalog;
mod search;

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::CUresult;
use libloading::os::unix;

use self::catalog::Entry;
use super::public::Library;
use crate::{Error, Result};

/// An open library. It is never closed, because cudarc keeps pointers to its functions.
pub(super) struct Handle(ManuallyDrop<unix::Library>);

impl Handle {
    fn open(name: impl AsRef<OsStr>, flags: c_int) -> Result<Self, String> {
        // SAFETY: NVIDIA's libraries may be initialised on any thread, and are never unloaded.
        match unsafe { unix::Library::open(Some(name.as_ref()), flags) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            // The source holds the system's own message.
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// # Safety
    ///
    /// `F` must be the function's true pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller vouches for the type, and a null address becomes `None`.
        unsafe { self.0.get::<Option<F>>(name) }.ok().and_then(|symbol| *symbol)
    }

    fn address(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: any symbol's address can be held as an untyped pointer.
        unsafe { self.function(name) }
    }

    /// The file that defines `name`, which may be one that this library depends on.
    fn file_of(&self, name: &CStr) -> Option<PathBuf> {
        let address = self.address(name)?;
        // SAFETY: `Dl_info` is plain data, and on success names a library that stays loaded.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address.as_ptr(), &mut info) != 0 && !info.dli_fname.is_null())
                .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
        }
    }
}

/// Copies a C string; null gives an empty one.
///
/// # Safety
///
/// `pointer` must be null or point to a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let borrowed = unsafe { CStr::from_ptr(pointer) };
    borrowed.to_string_lossy().into_owned()
}

pub(super) struct Loaded {
    pub handle: Handle,
    pub path: PathBuf,
    pub version: String,
}

/// A failure is not remembered, so that a later call finds a library loaded in between.
pub(super) fn load(library: Library) -> Result<&'static Loaded> {
    static LOADED: [OnceLock<Loaded>; Library::ALL.len()] = [const { OnceLock::new() }; _];
    static SEARCHING: Mutex<()> = Mutex::new(());

    let slot = &LOADED[library as usize];
    if let Some(loaded) = slot.get() {
        return Ok(loaded);
    }
    let entry = catalog::entry(library);
    // Before the lock, since it may load the driver.
    let matching = matching_the_driver(entry);
    let _searching = SEARCHING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(loaded) = slot.get() {
        return Ok(loaded);
    }
    let found = find(entry, matching).map_err(Unloadable::into_message);
    let loaded = found.and_then(|handle| accept(entry, handle)).map_err(|problem| {
        Error::MissingLibrary {
            name: entry.files[0].to_owned(),
            detail: format!("{problem}. {}", entry.remedy),
        }
    })?;
    Ok(slot.get_or_init(|| loaded))
}

/// Says so if there is no driver, or the driver has no device. It asks `cuInit` directly, which
/// even a driver or a stub too old for [`load`] can answer.
pub(super) fn driver_or_device_absent() -> Option<String> {
    const NO_DEVICE: c_int = CUresult::CUDA_ERROR_NO_DEVICE as c_int;
    const STUB: c_int = CUresult::CUDA_ERROR_STUB_LIBRARY as c_int;
    match find(catalog::entry(Library::Driver), None).map(|driver| catalog::start_driver(&driver)) {
        Err(Unloadable::Absent(message)) => Some(format!("no CUDA driver: {message}")),
        Ok(Some(STUB)) => Some("no CUDA driver: libcuda is the toolkit's stub".into()),
        Ok(Some(NO_DEVICE)) => Some("CUDA sees no GPU".into()),
        _ => None,
    }
}

/// Of a library's names, that of the driver's own major version. A later one would load, and then
/// fail at its first use of the GPU.
fn matching_the_driver(entry: &Entry) -> Option<&'static str> {
    if entry.files.len() < 2 {
        return None;
    }
    let (major, _) = load(Library::Driver).ok()?.version.split_once('.')?;
    entry.files.iter().copied().find(|file| file.rsplit('.').next() == Some(major))
}

/// Each holds the system loader's message.
enum Unloadable {
    Absent(String),
    Broken(String),
}

impl Unloadable {
    fn into_message(self) -> String {
        let (Self::Absent(message) | Self::Broken(message)) = self;
        message
    }
}

fn find(entry: &Entry, preferred: Option<&'static str>) -> Result<Handle, Unloadable> {
    let mut names = [entry.files, &[entry.link]].concat();
    names.sort_by_key(|name| Some(*name) != preferred);
    // Two copies of NCCL or cuBLAS in one process do not mix, so the application's comes first.
    let resident = |name| Handle::open(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok();
    if let Some(handle) = names.iter().find_map(resident) {
        return Ok(handle);
    }
    // A file that the operator chose must not give way to another in silence.
    if let Some(chosen) = files_in(search::chosen_folders(), &names).next() {
        return Handle::open(chosen, libc::RTLD_LAZY).map_err(Unloadable::Broken);
    }

    let (first, rest) = names.split_at(usize::from(preferred.is_some()));
    let candidates =
        [first, rest].into_iter().filter(|names| !names.is_empty()).flat_map(|names| {
            let usual = std::iter::once_with(search::usual_folders);
            names
                .iter()
                .map(PathBuf::from)
                .chain(usual.flat_map(|folders| files_in(folders, names)))
        });
    let mut problem = None;
    for file in candidates {
        match Handle::open(&file, libc::RTLD_LAZY) {
            Ok(handle) => {
                if search::is_guessed(&file) {
                    tracing::warn!(
                        "loaded {} from a guessed folder; set EBBTIDE_LIBRARY_PATH to choose one",
                        file.display()
                    );
                }
                return Ok(handle);
            }
            // A message starts with the file at fault, which is the bare name if none was found.
            Err(message)
                if file.is_relative() && message.starts_with(&format!("{}:", file.display())) =>
            {
                problem.get_or_insert(Unloadable::Absent(message));
            }
            Err(message) => problem = Some(Unloadable::Broken(message)),
        }
    }
    Err(problem.unwrap_or(Unloadable::Absent(String::new())))
}

fn files_in(folders: Vec<PathBuf>, names: &[&str]) -> impl Iterator<Item = PathBuf> {
    folders
        .into_iter()
        .flat_map(move |folder| names.iter().map(move |name| folder.join(name)))
        .filter(|file| file.is_file())
}

fn accept(entry: &Entry, found: Handle) -> Result<Loaded, String> {
    let found_at = checked_path(entry, &found)?;
    if let Some(prefix) = entry.companion {
        load_companion(&found_at, prefix);
    }
    let handle =
        if entry.used_by_cudarc { as_cudarc_sees_it(entry, found, &found_at)? } else { found };
    let path = checked_path(entry, &handle)?;
    Ok(Loaded {
        version: (entry.version)(&handle).unwrap_or_else(|| "unknown".to_owned()),
        path: path.canonicalize().unwrap_or(path),
        handle,
    })
}

fn checked_path(entry: &Entry, handle: &Handle) -> Result<PathBuf, String> {
    let path = entry.functions.iter().find_map(|name| handle.file_of(name));
    let missing = entry.functions.iter().find(|f| handle.address(f).is_none());
    match (path, missing) {
        (Some(path), None) => Ok(path),
        (Some(path), Some(name)) => Err(format!("{} has no function {name:?}", path.display())),
        (None, _) => Err("the file by that name is some other library".to_owned()),
    }
}

/// cudarc asks for the development link first. Make that name lead to the library we found.
fn as_cudarc_sees_it(entry: &Entry, found: Handle, path: &Path) -> Result<Handle, String> {
    if let Ok(handle) = Handle::open(entry.link, libc::RTLD_LAZY | libc::RTLD_NOLOAD) {
        return Ok(handle);
    }
    let aliased = alias::load(entry.link, path);
    match (Handle::open(entry.link, libc::RTLD_LAZY), aliased) {
        (Ok(handle), _) => Ok(handle),
        (Err(_), _) if path.file_name().is_some_and(cudarc_tries) => Ok(found),
        (Err(problem), Ok(())) | (Err(_), Err(problem)) => Err(format!(
            "{} needs a link named {} on LD_LIBRARY_PATH ({problem})",
            path.display(),
            entry.link
        )),
    }
}

fn cudarc_tries(file: &OsStr) -> bool {
    let built_for = format!(".so.{}", cudarc::driver::sys::CUDA_VERSION / 1000);
    [".so.1", ".so.12", &built_for]
        .iter()
        .any(|ending| file.as_bytes().ends_with(ending.as_bytes()))
}

/// Loads a neighbour that the library will later ask for by name alone.
fn load_companion(library: &Path, prefix: &str) {
    let folder = library.parent().unwrap_or(library);
    if let Some(file) = search::children(folder, prefix).next() {
        // Without it the library may still find a copy on the search path, or says that it cannot.
        _ = Handle::open(file, libc::RTLD_LAZY);
    }
}
