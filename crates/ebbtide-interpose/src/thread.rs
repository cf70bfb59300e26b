//! The calling thread's CUDA state: questions about it, and changes that are undone when they drop.

use std::ptr;

use ebbtide::cudarc::driver::result;
use ebbtide::cudarc::driver::sys::{
    self, CUcontext, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use crate::Result;

/// Makes a context current. Holds the thread's own, or null, if that was another.
pub(crate) struct Entered(Option<CUcontext>);

impl Entered {
    pub fn new(context: CUcontext) -> Result<Self> {
        let previous = result::ctx::get_current()?.unwrap_or(ptr::null_mut());
        if previous == context {
            return Ok(Self(None));
        }
        // SAFETY: every caller has the context from the driver, and it is live.
        unsafe { result::ctx::set_current(context) }?;
        Ok(Self(Some(previous)))
    }

    /// The other context that the thread had, if any.
    pub fn displaced(&self) -> Option<CUcontext> {
        self.0.filter(|context| !context.is_null())
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: it came from the driver, on this thread.
            _ = unsafe { result::ctx::set_current(previous) };
        }
    }
}

/// Allows the calls that would otherwise break a capture in global mode on any thread.
pub struct Relaxed(CUstreamCaptureMode);

impl Relaxed {
    /// Drop it on the same thread.
    pub fn new() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
        Ok(Self(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the mode came from the driver, on this thread.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// # Safety
///
/// `stream` is live.
pub(crate) unsafe fn is_capturing(stream: CUstream) -> Result<bool> {
    // SAFETY: the caller's promise.
    let status = unsafe { result::stream::is_capturing(stream) }?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// # Safety
///
/// `stream` is live and not capturing.
pub(crate) unsafe fn context_of(stream: CUstream) -> Result<CUcontext> {
    let mut context = ptr::null_mut();
    // SAFETY: the caller's promise, and the pointer is to a local.
    unsafe { sys::cuStreamGetCtx(stream, &mut context) }.result()?;
    Ok(context)
}
