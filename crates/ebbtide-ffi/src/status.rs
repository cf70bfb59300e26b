//! Turns errors and panics into a status and a message, and checks what C passes in.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};

use ebbtide::{Error, Result};

/// `ebbtide_status`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Ok,
    OutOfMemory,
    InvalidArgument,
    Unsupported,
    Timeout,
    Failed,
    Bug,
}

/// Where C wants a result. It may be null, and what it points to may be uninitialised.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_abi_version() -> u32 {
    1
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|message| message.borrow().as_ptr())
        .unwrap_or(c"the thread is ending".as_ptr())
}

/// Runs the body of an exported function. No panic gets past it.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    let (status, message) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            (Status::Bug, format!("a bug in ebbtide: {}", text.unwrap_or("no message")))
        }
    };
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // Blocks are freed by other thread-local destructors, which may run after ours.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

/// As [`guarded`], for a function with one result. `body` does not run if there is nowhere to put it.
pub fn returning<T>(out: Out<T>, body: impl FnOnce() -> Result<T>) -> Status {
    guarded(|| {
        let out = present(out, "the result pointer")?;
        out.write(body()?);
        Ok(())
    })
}

/// Drops a handle that C gives back.
pub fn destroy<T>(handle: Option<Box<T>>) {
    guarded(|| {
        drop(handle);
        Ok(())
    });
}

pub fn present<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::InvalidArgument(format!("{name} is null")))
}

/// # Safety
/// `string` is null, or ends in a null byte and outlives `'a`.
pub unsafe fn text<'a>(string: *const c_char, name: &str) -> Result<Option<&'a str>> {
    if string.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let string = unsafe { CStr::from_ptr(string) };
    string.to_str().map(Some).map_err(|_| Error::InvalidArgument(format!("{name} is not UTF-8")))
}

fn status_of(error: &Error) -> Status {
    match error {
        Error::OutOfMemory(_) => Status::OutOfMemory,
        Error::InvalidArgument(_) | Error::Setting(_) => Status::InvalidArgument,
        Error::Unsupported(_) | Error::Capture(_) => Status::Unsupported,
        Error::Timeout { .. } => Status::Timeout,
        _ => Status::Failed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guarded(|| panic!("at {}\0", line!() > 0)), Status::Bug);
        // SAFETY: the message lasts until this thread's next failure.
        let message = unsafe { CStr::from_ptr(ebbtide_last_error()) };
        assert_eq!(message, c"a bug in ebbtide: at true\\0");
    }
}
