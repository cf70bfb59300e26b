//! This process's device memory, read from NVML with none of the account's code.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStringExt;

use ebbtide::cuda::{self, Library};

use crate::Outcome;

type Gpu = *mut c_void;

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Entry {
    pid: c_uint,
    used_bytes: u64,
    _instances: [c_uint; 2],
}

/// # Safety
///
/// `library` is an open handle, and `F` is the type of a pointer to that function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
    // SAFETY: the caller's promise about the handle.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    assert!(!address.is_null(), "NVML has no {name:?}");
    // SAFETY: the caller's promise about the type.
    unsafe { std::mem::transmute_copy(&address) }
}

/// Over all GPUs, so that it need not work out which one the runtime took.
pub fn own_bytes() -> Outcome<u64> {
    type Init = unsafe extern "C" fn() -> c_int;
    type Count = unsafe extern "C" fn(&mut c_uint) -> c_int;
    type Find = unsafe extern "C" fn(c_uint, &mut Gpu) -> c_int;
    type List = unsafe extern "C" fn(Gpu, &mut c_uint, *mut Entry) -> c_int;

    let path = CString::new(cuda::load(Library::Nvml)?.path.into_os_string().into_vec())?;
    // SAFETY: the library is loaded already, so this runs none of its code.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "cannot open {path:?}");
    // SAFETY: the signatures in nvml.h.
    let (init, count, find, list) = unsafe {
        (
            function::<Init>(library, c"nvmlInit_v2"),
            function::<Count>(library, c"nvmlDeviceGetCount_v2"),
            function::<Find>(library, c"nvmlDeviceGetHandleByIndex_v2"),
            function::<List>(library, c"nvmlDeviceGetComputeRunningProcesses_v3"),
        )
    };

    let (mut gpus, mut total) = (0, 0);
    // SAFETY: NVML may be started any number of times, and has been before it is asked.
    assert_eq!(unsafe { [init(), count(&mut gpus)] }, [0, 0]);
    for index in 0..gpus {
        let (mut gpu, mut entries, mut listed) = (Gpu::default(), [Entry::default(); 256], 256);
        // SAFETY: the handle is used only if it was found, and `entries` has room for `listed`.
        // A container may see GPUs that it is not allowed to ask.
        if unsafe {
            find(index, &mut gpu) == 0 && list(gpu, &mut listed, entries.as_mut_ptr()) == 0
        } {
            let own =
                entries[..listed as usize].iter().find(|entry| entry.pid == std::process::id());
            total += own.map_or(0, |entry| entry.used_bytes);
        }
    }
    Ok(total)
}
