//! One GPU's runtime, and the buffers that stand behind its tensors.

use std::sync::{Arc, Mutex, OnceLock};

use candle_core::cuda::WrapErr;
use ebbtide::cudarc::driver::sys::{self, CUstream, CUstreamCaptureStatus};
use ebbtide::cudarc::driver::{CudaContext, CudaStream, result};
use ebbtide::{BackendKind, Buffer, Runtime, Stream};
use rustc_hash::FxHashMap;

use super::lock;
use super::stand_ins::StandIns;
use super::thread::Entered;
use crate::cuda::is_built_in;
use crate::error::{Result, invalid};

const MAX_GPUS: usize = 32;

static GPUS: [OnceLock<Box<Gpu>>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
static OPENING: Mutex<()> = Mutex::new(());

pub(super) struct Gpu {
    runtime: Runtime,
    addresses: std::ops::Range<u64>,
    context: Arc<CudaContext>,
    kept: Mutex<Vec<(Arc<CudaStream>, Stream)>>,
    stand_ins: StandIns,
    buffers: Mutex<FxHashMap<u64, Buffer<u8>>>,
}

impl Gpu {
    pub fn get_or_open(ordinal: usize, given: Option<&Runtime>) -> Result<&'static Self> {
        let Some(slot) = GPUS.get(ordinal) else {
            return invalid(format!("GPU {ordinal}: at most {MAX_GPUS} GPUs are supported"));
        };
        if let (Some(gpu), None) = (slot.get(), given) {
            return Ok(gpu);
        }
        let _opening = lock(&OPENING);
        if let Some(gpu) = slot.get() {
            if given.is_some_and(|given| given.address_range() != gpu.addresses) {
                return invalid(format!(
                    "GPU {ordinal} already has another runtime: install before its first tensor"
                ));
            }
            return Ok(gpu);
        }
        let runtime = match given {
            Some(given) => given.clone(),
            // Another stream's work may be a receive that we cannot see. So, like the driver's pool,
            // this runtime makes one stream wait for another only when memory has run out.
            None => {
                let builder = Runtime::builder().backend(BackendKind::Cuda).device(ordinal);
                builder.set("pending_budget", "off").open()?
            }
        };
        let context = runtime.cuda_context()?.clone();
        if context.ordinal() != ordinal {
            let other = context.ordinal();
            return invalid(format!("the device is GPU {ordinal}, the runtime is on GPU {other}"));
        }
        Ok(slot.get_or_init(|| {
            Box::new(Self {
                addresses: runtime.address_range(),
                runtime,
                context,
                kept: Mutex::default(),
                stand_ins: StandIns::default(),
                buffers: Mutex::default(),
            })
        }))
    }

    pub fn owning(address: u64) -> Option<&'static Self> {
        let mut opened = GPUS.iter().filter_map(|slot| Some(&**slot.get()?));
        opened.find(|gpu| gpu.addresses.contains(&address))
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Serves `stream` directly from here on.
    pub fn keep(&self, stream: &Arc<CudaStream>) -> Result<()> {
        if !is_built_in(stream.cu_stream()) && self.find_kept(stream.cu_stream()).is_none() {
            let attached = self.runtime.attach(stream)?;
            attached.set_name("candle");
            lock(&self.kept).push((stream.clone(), attached));
        }
        Ok(())
    }

    /// Allocates on the current GPU, or gives `None` if the request is the driver's to serve.
    ///
    /// # Safety
    ///
    /// `stream` is live, and belongs to the current context.
    pub unsafe fn allocate(bytes: usize, stream: CUstream) -> Result<Option<u64>> {
        let Some(context) = result::ctx::get_current().w()? else {
            return Ok(None);
        };
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxGetDevice(&mut ordinal) }.result().w()?;
        // SAFETY: the caller's promise.
        if unsafe { is_capturing(stream) }? {
            return Ok(None);
        }
        let gpu = Self::get_or_open(ordinal as usize, None)?;
        if gpu.context.cu_ctx() != context {
            return Ok(None);
        }
        let buffer = match gpu.find_kept(stream) {
            Some(kept) => kept.alloc::<u8>(bytes)?,
            // SAFETY: the caller's promise.
            None => unsafe {
                let stand_in = gpu.stand_ins.get(&gpu.runtime, stream)?;
                let buffer = stand_in.stream.alloc::<u8>(bytes)?;
                stand_in.precede(stream)?;
                buffer
            },
        };
        let address = buffer.address();
        lock(&gpu.buffers).insert(address, buffer);
        Ok(Some(address))
    }

    /// After an error the memory stays allocated, since its last use is unknown.
    ///
    /// # Safety
    ///
    /// `stream` is live, and belongs to this GPU.
    pub unsafe fn free(&self, address: u64, stream: CUstream) -> Result<()> {
        // cudarc frees in whichever context the thread has, and a built-in handle follows that.
        let _entered = Entered::new(&self.context)?;
        // SAFETY: the caller's promise.
        if unsafe { is_capturing(stream) }? {
            tracing::warn!("leaking a tensor dropped during a capture, as the graph may use it");
            return Ok(());
        }
        if let Some(kept) = self.find_kept(stream) {
            return self.drop_behind(address, &kept);
        }
        // SAFETY: the caller's promise.
        let stand_in = unsafe { self.stand_ins.get(&self.runtime, stream) }?;
        // SAFETY: the caller's promise.
        unsafe { stand_in.follow(stream) }?;
        self.drop_behind(address, &stand_in.stream)
    }

    fn drop_behind(&self, address: u64, last_user: &Stream) -> Result<()> {
        let Some(buffer) = lock(&self.buffers).remove(&address) else {
            return invalid(format!("{address:#x} is not the start of a live allocation"));
        };
        // candle's kernels were never announced, so the buffer counts as in use up to here.
        if let Err(error) = buffer.record_stream(last_user) {
            std::mem::forget(buffer);
            return Err(error.into());
        }
        Ok(())
    }

    fn find_kept(&self, stream: CUstream) -> Option<Stream> {
        let kept = lock(&self.kept);
        kept.iter().find(|(raw, _)| raw.cu_stream() == stream).map(|(_, ours)| ours.clone())
    }
}

/// # Safety
///
/// `stream` is live.
unsafe fn is_capturing(stream: CUstream) -> Result<bool> {
    // SAFETY: the caller's promise.
    let status = unsafe { result::stream::is_capturing(stream) }.w()?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}
