//! Entering a context without disturbing the thread, and the driver's errors as ours.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DriverError};

use crate::{Error, Result};

/// Calls a function of `cudarc::driver::sys`, and names it in the error.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::context::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use driver;

#[inline]
pub(super) fn check(call: &'static str, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(driver_error(call, code)),
    }
}

/// For `map_err` on one of cudarc's own wrappers.
pub(super) fn during(call: &'static str) -> impl FnOnce(DriverError) -> Error {
    move |error| driver_error(call, error.0)
}

#[cold]
pub(super) fn driver_error(call: &'static str, code: CUresult) -> Error {
    const CAPTURE_CODES: std::ops::RangeInclusive<i32> = 900..=908;
    let message = match DriverError(code).error_string() {
        Ok(text) => text.to_string_lossy().into_owned(),
        Err(_) => "the driver has no description of it".to_owned(),
    };
    let code = code as i32;
    if CAPTURE_CODES.contains(&code) {
        return Error::Capture(format!("{call} failed: {message} (code {code})"));
    }
    Error::Driver { call, code, message }
}

/// A context that leaves each thread as it found it, even when it is dropped.
#[derive(Clone)]
pub(super) struct Context(ManuallyDrop<Arc<CudaContext>>);

impl Context {
    pub fn new(context: Arc<CudaContext>) -> Self {
        Self(ManuallyDrop::new(context))
    }

    pub fn cudarc(&self) -> &Arc<CudaContext> {
        &self.0
    }

    /// Makes the context current until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let previous = current()?;
        let switch = previous != self.0.cu_ctx();
        if switch {
            // SAFETY: `self` keeps the context alive.
            unsafe { driver!(cuCtxSetCurrent(self.0.cu_ctx())) }?;
        }
        Ok(Entered { previous: switch.then_some(previous), capture_mode: None })
    }

    /// Also allows the calls that a capture in global mode forbids to every thread.
    #[inline]
    pub fn enter_relaxed(&self) -> Result<Entered> {
        let mut entered = self.enter()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    pub fn has(&self, attribute: sys::CUdevice_attribute) -> bool {
        let mut value = 0;
        // SAFETY: the pointer is valid for the call.
        let asked =
            unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, self.0.cu_device())) };
        asked.is_ok() && value != 0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // cudarc binds a context to the thread that drops it.
        let _entered = self.enter();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// The calling thread's context, or null.
#[inline]
pub(super) fn current() -> Result<sys::CUcontext> {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    unsafe { driver!(cuCtxGetCurrent(&mut context)) }?;
    Ok(context)
}

/// Puts back what was changed on this thread.
pub(super) struct Entered {
    previous: Option<sys::CUcontext>,
    capture_mode: Option<CUstreamCaptureMode>,
}

impl Entered {
    /// Returns to the thread's present context, if it has one.
    pub fn remember() -> Result<Self> {
        Ok(Self {
            previous: Some(current()?).filter(|context| !context.is_null()),
            capture_mode: None,
        })
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both values came from the driver, on this thread.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                sys::cuThreadExchangeStreamCaptureMode(mode);
            }
            if let Some(previous) = self.previous {
                sys::cuCtxSetCurrent(previous);
            }
        }
    }
}
