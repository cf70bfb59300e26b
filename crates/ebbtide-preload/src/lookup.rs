//! `dlsym`, through which a program that loads the driver at run time asks for its functions.
//!
//! A look-up on a library's handle ignores preloaded definitions. Taking the driver's name would
//! reach such programs too, but would load the driver into every process, and fail with none.
//!
//! Replacements for `malloc` call this before any library is set up. So for a name that is not
//! ours it allocates nothing, locks nothing and uses no thread-local.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::exports;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// Every glibc has `dlsym` under the first version of its architecture.
const FIRST_GLIBC: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// glibc reads the return address to learn what `RTLD_NEXT` and `RTLD_DEFAULT` mean. So this jumps
/// to the function that [`choose`] returns, and leaves no frame of its own.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {choose}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "hint #34", // bti c
        "stp x0, x1, [sp, #-32]!",
        ".cfi_adjust_cfa_offset 32",
        "str x30, [sp, #16]",
        ".cfi_rel_offset x30, 16",
        "bl {choose}",
        "mov x16, x0",
        "ldr x30, [sp, #16]",
        ".cfi_restore x30",
        "ldp x0, x1, [sp], #32",
        ".cfi_adjust_cfa_offset -32",
        "br x16",
        ".cfi_endproc",
        choose = sym choose,
    );
}

/// # Safety
///
/// The arguments are those of a valid call of `dlsym`.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    let next = next_dlsym();
    // These two find our exports by themselves.
    if handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT {
        return next;
    }
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    let is_drivers = |own: NonNull<c_void>| {
        // SAFETY: the caller's promise.
        own.as_ptr() == unsafe { next(handle, name.as_ptr()) }
    };
    // Either way the loader's last call is the caller's own look-up, so `dlerror` tells of that.
    if exports::replacement(name).is_some() && in_driver(name).is_some_and(is_drivers) {
        return replaced;
    }
    next
}

/// # Safety
///
/// `name` is a C string.
unsafe extern "C" fn replaced(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    exports::replacement(unsafe { CStr::from_ptr(name) }).unwrap_or(ptr::null_mut())
}

/// The one that the program would have had: glibc's, or that of a library preloaded after this.
fn next_dlsym() -> Dlsym {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let mut next = NEXT.load(Ordering::Relaxed);
    // SAFETY: each address is that of a function named `dlsym`, and the strings are C strings.
    unsafe {
        if next.is_null() {
            let glibc = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_GLIBC.as_ptr());
            let Some(glibc) = std::mem::transmute::<*mut c_void, Option<Dlsym>>(glibc) else {
                // The loader has resolved this library's own imports from that same glibc.
                libc::abort();
            };
            next = glibc(libc::RTLD_NEXT, c"dlsym".as_ptr());
            next = if next.is_null() { glibc as *mut c_void } else { next };
            NEXT.store(next, Ordering::Relaxed);
        }
        std::mem::transmute::<*mut c_void, Dlsym>(next)
    }
}

/// A function of the driver that the process has loaded, which from then on stays loaded.
///
/// `RTLD_NEXT` would miss a driver that only a plug-in, such as a Python module, depends on.
fn in_driver(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the strings are C strings, nothing new is loaded, and the handle is never closed.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        NonNull::new(next_dlsym()(NonNull::new(driver)?.as_ptr(), name.as_ptr()))
    }
}

/// One of the driver's own functions, found at its first call.
pub(crate) struct DriverFunction {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl DriverFunction {
    /// `name` ends in a zero byte.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("not a C string") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Ordering::Acquire)).or_else(|| {
            in_driver(self.name)
                .inspect(|found| self.address.store(found.as_ptr(), Ordering::Release))
        })
    }
}
