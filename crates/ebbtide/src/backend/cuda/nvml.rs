//! The three NVML calls behind the account. They go through our own loader, so that `doctor` and
//! the account agree on which library is in use.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use super::loader::{self, Handle};
use super::public::Library;

const INSUFFICIENT_SIZE: c_int = 7;
const NOT_AVAILABLE: u64 = u64::MAX;

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Process {
    pid: c_uint,
    bytes: u64,
    gpu_instance: c_uint,
    compute_instance: c_uint,
}

type ListProcesses = unsafe extern "C" fn(*mut c_void, *mut c_uint, *mut Process) -> c_int;

/// One GPU as NVML knows it. NVML is never shut down: the application may be using it too.
pub(super) struct Nvml {
    device: *mut c_void,
    list: ListProcesses,
}

// SAFETY: NVML is thread-safe, and its device handles last as long as it does.
unsafe impl Send for Nvml {}
// SAFETY: as above.
unsafe impl Sync for Nvml {}

impl Nvml {
    /// Finds a GPU by its PCI address, because NVML's numbering ignores `CUDA_VISIBLE_DEVICES`.
    pub fn open(pci_address: &CStr) -> Result<Self, String> {
        type Init = unsafe extern "C" fn() -> c_int;
        type Find = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;

        let library = loader::load(Library::Nvml).map_err(|_| "NVML is not installed")?;
        // SAFETY: the signatures in nvml.h.
        let (Some(init), Some(find), Some(list)) = (unsafe {
            let handle = &library.handle;
            (
                handle.function::<Init>(c"nvmlInit_v2"),
                handle.function::<Find>(c"nvmlDeviceGetHandleByPciBusId_v2"),
                handle.function(c"nvmlDeviceGetComputeRunningProcesses_v3"),
            )
        }) else {
            return Err("NVML is too old".to_owned());
        };
        let mut device = std::ptr::null_mut();
        // SAFETY: both pointers are valid for the call.
        unsafe {
            check("start", init())?;
            check("find the GPU", find(pci_address.as_ptr(), &mut device))?;
        }
        Ok(Self { device, list })
    }

    /// The device memory that this process holds.
    pub fn own_bytes(&self) -> Result<u64, String> {
        let mut processes = vec![Process::default(); 64];
        loop {
            let mut count = processes.len() as c_uint;
            // SAFETY: `processes` has room for `count` entries.
            let status = unsafe { (self.list)(self.device, &mut count, processes.as_mut_ptr()) };
            if status == INSUFFICIENT_SIZE && count as usize > processes.len() {
                processes.resize(2 * count as usize, Process::default());
                continue;
            }
            check("list the GPU's processes", status)?;
            processes.truncate(count as usize);
            return bytes_of(std::process::id(), &processes);
        }
    }
}

fn bytes_of(pid: u32, processes: &[Process]) -> Result<u64, String> {
    match processes.iter().find(|process| process.pid == pid) {
        Some(own) if own.bytes != NOT_AVAILABLE => Ok(own.bytes),
        Some(_) => Err("NVML gives no figure for a process on this GPU".to_owned()),
        None => Err("NVML does not list this process, as in many containers".to_owned()),
    }
}

fn check(action: &str, status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        code => Err(format!("NVML could not {action} (code {code})")),
    }
}

pub(super) fn version(library: &Handle) -> Option<String> {
    type Version = unsafe extern "C" fn(*mut c_char, c_uint) -> c_int;
    let mut text: [c_char; 80] = [0; _];
    // SAFETY: the signature in nvml.h. The last byte stays zero, so `text` is a C string.
    unsafe {
        let ask = library.function::<Version>(c"nvmlSystemGetNVMLVersion")?;
        (ask(text.as_mut_ptr(), text.len() as c_uint - 1) == 0).then(|| loader::text(text.as_ptr()))
    }
}
