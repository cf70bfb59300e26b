//! Which GPU a call is for, and whether it is ours to serve.

use ebbtide::Runtime;
use ebbtide::cudarc::driver::result;
use ebbtide::cudarc::driver::sys::{self, CUcontext, CUstream};

use crate::thread::{Relaxed, is_capturing};
use crate::{Gpu, Result};

/// The calling thread's context.
#[derive(Clone, Copy)]
pub struct Current {
    context: CUcontext,
    ordinal: usize,
}

impl Current {
    /// `None` if the thread has no context.
    pub fn find() -> Result<Option<Self>> {
        let Some(context) = result::ctx::get_current()? else {
            return Ok(None);
        };
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxGetDevice(&mut ordinal) }.result()?;
        Ok(Some(Self { context, ordinal: ordinal as usize }))
    }

    /// The number of its GPU.
    pub fn ordinal(self) -> usize {
        self.ordinal
    }

    /// Its GPU, which `open` gives a runtime if it has none. `None` if that is on another context.
    pub fn gpu(self, open: impl FnOnce(usize) -> Result<Runtime>) -> Result<Option<&'static Gpu>> {
        let gpu = match Gpu::get(self.ordinal) {
            Some(gpu) => gpu,
            None if self.primary_is_active()? => {
                let _relaxed = Relaxed::new()?;
                Gpu::get_or_open(self.ordinal, open)?
            }
            // Opening would start a second context, which takes hundreds of megabytes.
            None => return Ok(None),
        };
        Ok(Some(gpu).filter(|gpu| gpu.context() == self.context))
    }

    /// Gives the address of new memory, or `None` if the request is the driver's to serve.
    ///
    /// # Safety
    ///
    /// `stream` is live, and this is still the thread's context.
    pub unsafe fn allocate(
        self,
        bytes: usize,
        stream: CUstream,
        open: impl FnOnce(usize) -> Result<Runtime>,
    ) -> Result<Option<u64>> {
        // SAFETY: the caller's promise.
        if unsafe { is_capturing(stream) }? {
            return Ok(None);
        }
        // SAFETY: the caller's promise, and the GPU is on this context.
        self.gpu(open)?.map_or(Ok(None), |gpu| unsafe { gpu.allocate(bytes, stream) })
    }

    fn primary_is_active(self) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both pointers are to locals.
        unsafe { sys::cuDevicePrimaryCtxGetState(self.ordinal as i32, &mut flags, &mut active) }
            .result()?;
        Ok(active != 0)
    }
}
