//! Changes to the calling thread's CUDA state, which are undone when they drop.

use std::ptr;

use candle_core::cuda::WrapErr;
use ebbtide::cudarc::driver::sys::{self, CUcontext, CUstreamCaptureMode};
use ebbtide::cudarc::driver::{CudaContext, result};

use crate::error::Result;

/// Makes a context current. Holds the thread's own, or null, if that was another.
pub(super) struct Entered(Option<CUcontext>);

impl Entered {
    pub fn new(context: &CudaContext) -> Result<Self> {
        let previous = result::ctx::get_current().w()?.unwrap_or(ptr::null_mut());
        if previous == context.cu_ctx() {
            return Ok(Self(None));
        }
        // SAFETY: the context is live.
        unsafe { result::ctx::set_current(context.cu_ctx()) }.w()?;
        Ok(Self(Some(previous)))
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
pub(super) struct Relaxed(CUstreamCaptureMode);

impl Relaxed {
    pub fn new() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().w()?;
        Ok(Self(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the mode came from the driver, on this thread.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}
