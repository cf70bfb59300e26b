//! One GPU's runtime, and the buffers that stand behind its tensors.
//!
//! The runtime records events on a stream long after it allocated there, and from any thread. That
//! is safe on a stream that we keep alive. Any other might be destroyed first, or be the
//! per-thread handle, which means another stream on each thread. Those are served by a *stand-in*
//! of our own: the caller's stream waits for it after an allocation, and it waits for the caller's
//! stream before a free.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use candle_core::cuda::WrapErr;
use ebbtide::cudarc::driver::sys::{self, CUevent_wait_flags, CUstream, CUstreamCaptureStatus};
use ebbtide::cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};
use ebbtide::{BackendKind, Buffer, Runtime, Stream};
use rustc_hash::FxHashMap;

use crate::cuda::is_built_in;
use crate::error::{Result, invalid};

const MAX_GPUS: usize = 32;
/// Streams share stand-ins, so that a thread for each request leaks nothing. Sharing only adds
/// order between them.
const STAND_INS: u64 = 16;

static GPUS: [OnceLock<Box<Gpu>>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
static OPENING: Mutex<()> = Mutex::new(());

pub(super) struct Gpu {
    runtime: Runtime,
    addresses: std::ops::Range<u64>,
    context: Arc<CudaContext>,
    kept: Mutex<Vec<(Arc<CudaStream>, Stream)>>,
    stand_ins: Mutex<FxHashMap<u64, Arc<StandIn>>>,
    buffers: Mutex<FxHashMap<u64, Buffer<u8>>>,
}

struct StandIn {
    stream: Stream,
    /// Locked from a record until the wait for it is queued.
    event: Mutex<CudaEvent>,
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
            None => Runtime::builder().backend(BackendKind::Cuda).device(ordinal).open()?,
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
                stand_ins: Mutex::default(),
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
                let stand_in = gpu.stand_in_for(stream)?;
                let buffer = stand_in.stream.alloc::<u8>(bytes)?;
                stand_in.order(stand_in.handle()?, stream)?;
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
        // cudarc frees without binding, and the dropping thread may never have used CUDA.
        if result::ctx::get_current().w()?.is_none() {
            self.context.bind_to_thread().w()?;
        }
        // SAFETY: the caller's promise.
        if unsafe { is_capturing(stream) }? {
            tracing::warn!("leaking a tensor dropped during a capture, as the graph may use it");
            return Ok(());
        }
        let last_user = match self.find_kept(stream) {
            Some(kept) => kept,
            // SAFETY: the caller's promise.
            None => unsafe {
                let stand_in = self.stand_in_for(stream)?;
                stand_in.order(stream, stand_in.handle()?)?;
                stand_in.stream.clone()
            },
        };
        let Some(buffer) = lock(&self.buffers).remove(&address) else {
            return invalid(format!("{address:#x} is not the start of a live allocation"));
        };
        // candle's kernels were never announced, so the buffer counts as in use up to here.
        if let Err(error) = buffer.record_stream(&last_user) {
            std::mem::forget(buffer);
            return Err(error.into());
        }
        Ok(())
    }

    fn find_kept(&self, stream: CUstream) -> Option<Stream> {
        let kept = lock(&self.kept);
        kept.iter().find(|(raw, _)| raw.cu_stream() == stream).map(|(_, ours)| ours.clone())
    }

    /// # Safety
    ///
    /// `stream` is live.
    unsafe fn stand_in_for(&self, stream: CUstream) -> Result<Arc<StandIn>> {
        let mut id = 0;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { sys::cuStreamGetId(stream, &mut id) }.result().w()?;
        let key = id % STAND_INS;
        if let Some(found) = lock(&self.stand_ins).get(&key) {
            return Ok(found.clone());
        }
        let event = Mutex::new(self.context.new_event(None).w()?);
        let made = Arc::new(StandIn { stream: self.runtime.stream()?, event });
        made.stream.set_name("candle stand-in");
        Ok(lock(&self.stand_ins).entry(key).or_insert(made).clone())
    }
}

impl StandIn {
    fn handle(&self) -> Result<CUstream> {
        Ok(self.stream.cuda_stream()?.cu_stream())
    }

    /// Makes `later` wait for what is queued on `earlier`.
    ///
    /// # Safety
    ///
    /// Both streams are live.
    unsafe fn order(&self, earlier: CUstream, later: CUstream) -> Result<()> {
        let event = lock(&self.event);
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the caller's promise, and the event is ours.
        unsafe {
            result::event::record(event.cu_event(), earlier).w()?;
            Ok(result::stream::wait_event(later, event.cu_event(), flags).w()?)
        }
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

/// No update under these locks can be left half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
