//! One GPU's runtime, and the buffers that stand behind the addresses it has given out.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use ebbtide::cudarc::driver::sys::{CUcontext, CUstream};
use ebbtide::cudarc::driver::{CudaContext, CudaStream};
use ebbtide::{BackendKind, Buffer, Builder, Runtime, Stream};
use rustc_hash::FxHashMap;

use crate::error::{Result, invalid};
use crate::stand_ins::StandIns;
use crate::thread::{Entered, context_of, is_capturing};
use crate::{is_built_in, lock};

/// GPUs from this number on cannot be served.
pub const MAX_GPUS: usize = 32;

static GPUS: [OnceLock<Box<Gpu>>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
static OPENING: Mutex<()> = Mutex::new(());

/// A GPU that is being served. It lasts as long as the process.
pub struct Gpu {
    runtime: Runtime,
    addresses: Range<u64>,
    context: Arc<CudaContext>,
    kept: Mutex<Vec<(Arc<CudaStream>, Stream)>>,
    stand_ins: StandIns,
    /// Each has its own lock, so that a collective can borrow one and hold up no allocation.
    buffers: Mutex<FxHashMap<u64, Arc<RwLock<Buffer<u8>>>>>,
}

impl Gpu {
    /// The runtime that suits a program whose streams we do not see.
    pub fn builder(ordinal: usize) -> Builder {
        // Another stream's work may be a receive that we cannot see. So, like the driver's pool,
        // this runtime makes one stream wait for another only when memory has run out.
        Runtime::builder().backend(BackendKind::Cuda).device(ordinal).set("pending_budget", "off")
    }

    /// The GPU of this number, if it has a runtime.
    pub fn get(ordinal: usize) -> Option<&'static Self> {
        Some(GPUS.get(ordinal)?.get()?)
    }

    /// Calls `open` only if the GPU has no runtime yet.
    pub fn get_or_open(
        ordinal: usize,
        open: impl FnOnce(usize) -> Result<Runtime>,
    ) -> Result<&'static Self> {
        let Some(slot) = GPUS.get(ordinal) else {
            return invalid(format!("GPU {ordinal}: at most {MAX_GPUS} GPUs are supported"));
        };
        let _opening = lock(&OPENING);
        if let Some(gpu) = slot.get() {
            return Ok(gpu);
        }
        let runtime = open(ordinal)?;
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

    /// Those that have a runtime.
    pub fn opened() -> impl Iterator<Item = &'static Self> {
        (0..MAX_GPUS).filter_map(Self::get)
    }

    /// `None` for an address that is not ours.
    pub fn owning(address: u64) -> Option<&'static Self> {
        Self::opened().find(|gpu| gpu.addresses.contains(&address))
    }

    /// Its number.
    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    /// Its runtime.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub(crate) fn context(&self) -> CUcontext {
        self.context.cu_ctx()
    }

    /// Keeps `stream` alive, and serves it directly from here on.
    pub fn keep(&self, stream: &Arc<CudaStream>, name: &str) -> Result<()> {
        if !is_built_in(stream.cu_stream()) && self.find_kept(stream.cu_stream()).is_none() {
            let attached = self.runtime.attach(stream)?;
            attached.set_name(name);
            lock(&self.kept).push((stream.clone(), attached));
        }
        Ok(())
    }

    /// The buffer that starts at `address`. Let go of it before that address is freed.
    pub fn buffer(&self, address: u64) -> Option<Arc<RwLock<Buffer<u8>>>> {
        lock(&self.buffers).get(&address).cloned()
    }

    /// Gives `None` for a stream of another context.
    ///
    /// # Safety
    ///
    /// `stream` is live and not capturing, and this GPU's context is current.
    pub(crate) unsafe fn allocate(&self, bytes: usize, stream: CUstream) -> Result<Option<u64>> {
        let buffer = match self.find_kept(stream) {
            Some(kept) => kept.alloc::<u8>(bytes)?,
            // SAFETY: the caller's promise.
            None => unsafe {
                let Some(stand_in) = self.stand_ins.get(&self.runtime, stream)? else {
                    return Ok(None);
                };
                let buffer = stand_in.stream.alloc::<u8>(bytes)?;
                stand_in.precede(stream)?;
                buffer
            },
        };
        let (address, buffer) = (buffer.address(), Arc::new(RwLock::new(buffer)));
        lock(&self.buffers).insert(address, buffer);
        Ok(Some(address))
    }

    /// After an error the memory stays allocated, since its last use is unknown.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn free(&self, address: u64, stream: CUstream) -> Result<()> {
        // cudarc frees in whichever context the thread has, and a built-in handle follows that.
        // The program may mean either context's stream, so the memory waits for both.
        let entered = Entered::new(self.context())?;
        let mut elsewhere = entered.displaced().filter(|_| is_built_in(stream));
        // SAFETY: the caller's promise.
        if unsafe { is_capturing(stream) }? {
            tracing::warn!("leaking memory freed during a capture, as the graph may use it");
            return Ok(());
        }
        let kept = self.find_kept(stream);
        let mut stand_in = None;
        if kept.is_none() {
            // SAFETY: the caller's promise.
            unsafe {
                stand_in = self.stand_ins.get(&self.runtime, stream)?;
                match &stand_in {
                    Some(stand_in) => stand_in.follow(stream)?,
                    None => elsewhere = Some(context_of(stream)?),
                }
            }
        }
        let foreign = elsewhere.map(|context| {
            // SAFETY: the caller's promise, and the stream is that context's.
            unsafe { self.stand_ins.follow_foreign(&self.runtime, context, stream) }
        });
        let foreign = foreign.transpose()?;
        let stand_in = stand_in.as_ref().map(|stand_in| &stand_in.stream);
        self.drop_behind(address, kept.iter().chain(stand_in).chain(&foreign))
    }

    /// Frees memory whose every use the caller has seen finish, as `cuMemFree` does.
    pub fn free_finished(&self, address: u64) -> Result<()> {
        self.drop_behind(address, [])
    }

    fn drop_behind<'a>(
        &self,
        address: u64,
        last_users: impl IntoIterator<Item = &'a Stream>,
    ) -> Result<()> {
        let Some(shared) = lock(&self.buffers).remove(&address) else {
            return invalid(format!("{address:#x} is not the start of a live allocation"));
        };
        let buffer = shared.read().unwrap_or_else(PoisonError::into_inner);
        // The program's kernels were never announced, so the buffer counts as in use up to here.
        let recorded = last_users.into_iter().try_for_each(|user| buffer.record_stream(user));
        if recorded.is_err() {
            std::mem::forget(shared.clone());
        }
        Ok(recorded?)
    }

    fn find_kept(&self, stream: CUstream) -> Option<Stream> {
        let kept = lock(&self.kept);
        kept.iter().find(|(raw, _)| raw.cu_stream() == stream).map(|(_, ours)| ours.clone())
    }
}
