//! Keeps NCCL from registering the buffers of captured collectives.
//!
//! It assumes that their pages stay for good. Ours move, sleep and are released, after which a peer
//! writes to the old page, or keeps it from being freed. NCCL has only a variable for this, which
//! it reads once, so the variable is set before `main`: later, `setenv` races with other threads.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

const VARIABLE: &CStr = c"NCCL_GRAPH_REGISTER";

#[used]
// SAFETY: the section holds pointers to functions, which may ignore their arguments.
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = turn_off_unless_set;

extern "C" fn turn_off_unless_set() {
    // SAFETY: both are C strings. A program has no other thread yet, and one that loads this as a
    // shared library runs its constructors as it would any other's.
    unsafe { libc::setenv(VARIABLE.as_ptr(), c"0".as_ptr(), 0) };
}

pub(super) fn is_on() -> bool {
    std::env::var_os(OsStr::from_bytes(VARIABLE.to_bytes())).is_none_or(|value| value != "0")
}
