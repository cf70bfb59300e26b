//! The CUDA backend: the driver's virtual memory, streams, events and graphs, and NCCL.
//!
//! Each method enters the context and leaves the thread as it was. Those that a capture on
//! another thread would forbid enter it in relaxed mode.

mod batch;
mod context;
mod gates;
mod graphs;
mod loader;
mod meter;
mod nccl;
mod nvml;
mod pages;
mod pinned;
pub mod public;
mod streams;
mod timeout;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream, result, sys};

use self::context::{Context, Entered, driver, during};
pub(crate) use self::meter::Meter;
use super::{
    Backend, Graphs, Joined, Links, Memory, Move, Opaque, PageHandle, RawEvent, RawGraph,
    RawStream, Streams, Transfers,
};
use crate::{BackendKind, CommId, Device, Error, Result, lock};

pub(crate) struct CudaBackend {
    device: Device,
    pages: pages::Pages,
    streams: streams::Streams,
    staging: transfer::Staging,
    gates: Arc<gates::Gates>,
    meter: Arc<Meter>,
    context: Context,
}

impl CudaBackend {
    /// Uses the GPU's primary context, as the CUDA runtime, PyTorch and cudarc do. It becomes
    /// the calling thread's context only if that thread had none.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = public::device_count()?;
        if ordinal >= count {
            return Err(Error::InvalidArgument(format!(
                "there is no GPU {ordinal}: this process can see {count}"
            )));
        }
        let _caller = Entered::remember()?;
        let context = CudaContext::new(ordinal).map_err(during("cuDevicePrimaryCtxRetain"))?;
        let backend = Self::from_context(context)?;
        // With tracking on, cudarc's first stream synchronises the device, which breaks any capture
        // under way in the process.
        // SAFETY: nobody else has this wrapper of the context yet, so it has no slices to track.
        unsafe {
            backend.context().disable_event_tracking();
            backend.streams.own()?;
            backend.context().enable_event_tracking();
        }
        Ok(backend)
    }

    pub fn from_context(context: Arc<CudaContext>) -> Result<Self> {
        loader::load(public::Library::Driver)?;
        let (ordinal, handle) = (context.ordinal(), context.cu_device());
        let context = Context::new(context);
        let pages = pages::Pages::new(&context)?;
        // SAFETY: the context's own device.
        let total_bytes = unsafe { result::device::total_mem(handle) };
        Ok(Self {
            device: Device {
                backend: BackendKind::Cuda,
                name: result::device::get_name(handle).map_err(during("cuDeviceGetName"))?,
                ordinal,
                total_bytes: total_bytes.map_err(during("cuDeviceTotalMem"))? as u64,
                granularity: pages.granularity()?,
            },
            pages,
            streams: streams::Streams::new(&context),
            staging: transfer::Staging::new(&context),
            gates: gates::Gates::new(&context),
            meter: Meter::of(&context)?,
            context,
        })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.context.cudarc()
    }

    /// Makes a call that takes its context from its stream, and can be made twice. Entering the
    /// context would be a twentieth of a hand-over's cost, and only the legacy stream needs it.
    #[inline]
    fn on_stream(&self, stream: RawStream, call: impl Fn() -> Result<()>) -> Result<()> {
        if stream.0 != 0
            && let outcome @ (Ok(()) | Err(Error::Capture(_))) = call()
        {
            return outcome;
        }
        let _entered = self.context.enter()?;
        call()
    }

    pub fn share_pages_with(&self, ordinal: usize) -> Result<()> {
        let number = i32::try_from(ordinal).unwrap_or(i32::MAX);
        self.pages.share_with(result::device::get(number).map_err(during("cuDeviceGet"))?)
    }

    /// Fails for a stream on which this backend cannot record events.
    pub fn check_trackable(&self, stream: &CudaStream) -> Result<()> {
        self.streams.check_trackable(stream)
    }

    /// Holds the application's stream until a matching [`Backend::destroy_stream`]. The same
    /// stream always gets the same name.
    pub fn adopt(&self, stream: Arc<CudaStream>) -> Result<RawStream> {
        self.streams.adopt(stream)
    }

    /// # Safety
    ///
    /// `stream` must be a stream, and stay one until [`Backend::destroy_stream`].
    pub unsafe fn adopt_raw(&self, stream: sys::CUstream) -> Result<RawStream> {
        // SAFETY: the caller's promise.
        unsafe { self.streams.adopt_raw(stream) }
    }
}

impl Backend for CudaBackend {
    fn device(&self) -> &Device {
        &self.device
    }

    fn context_id(&self) -> usize {
        self.context().cu_ctx().addr()
    }

    fn as_cuda(&self) -> Option<&Self> {
        Some(self)
    }

    fn meter(&self) -> Option<&Arc<Meter>> {
        Some(&self.meter)
    }
}

impl Memory for CudaBackend {
    fn free_bytes(&self) -> Result<u64> {
        let _entered = self.context.enter_relaxed()?;
        meter::free_bytes()
    }

    fn reserve_addresses(&self, bytes: u64) -> Result<u64> {
        self.pages.reserve(bytes, self.device.granularity)
    }

    fn free_addresses(&self, address: u64, bytes: u64) -> Result<()> {
        self.pages.unreserve(address, bytes)
    }

    fn create_page(&self, bytes: u64, exportable: bool) -> Result<Option<PageHandle>> {
        let page = self.pages.create(bytes, exportable)?;
        Ok(page.inspect(|&page| self.meter.page_created(page, bytes)))
    }

    fn release_page(&self, page: PageHandle) -> Result<()> {
        self.meter.page_released(page);
        self.pages.release(page)
    }

    fn map(&self, address: u64, bytes: u64, page: PageHandle) -> Result<()> {
        self.pages.map(address, bytes, page)
    }

    fn grant_access(&self, address: u64, bytes: u64) -> Result<()> {
        self.pages.grant_access(address, bytes)
    }

    fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        self.pages.unmap(address, bytes)
    }
}

impl Streams for CudaBackend {
    fn create_stream(&self, urgent: bool) -> Result<RawStream> {
        self.streams.create(urgent)
    }

    fn destroy_stream(&self, stream: RawStream) {
        self.streams.release(stream);
    }

    fn cuda_stream(&self, stream: RawStream) -> Option<Arc<CudaStream>> {
        self.streams.get(stream)
    }

    fn hold(&self, stream: RawStream) -> Result<Opaque> {
        self.gates.hold(stream)
    }

    fn create_event(&self) -> Result<RawEvent> {
        let _entered = self.context.enter_relaxed()?;
        streams::create_event()
    }

    fn destroy_event(&self, event: RawEvent) {
        let _entered = self.context.enter_relaxed();
        streams::destroy_event(event);
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.on_stream(stream, || streams::record(event, stream))
    }

    fn record_everywhere(&self, event: RawEvent) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: both handles are alive, and the event is the context's.
        unsafe { driver!(cuCtxRecordEvent(self.context().cu_ctx(), event.cuda())) }
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: both handles are alive.
        self.on_stream(stream, || unsafe {
            driver!(cuStreamWaitEvent(stream.cuda(), event.cuda(), 0))
        })
    }

    fn finished(&self, event: RawEvent, timeout: Duration) -> Result<bool> {
        let _entered = self.context.enter_relaxed()?;
        streams::finished(event, timeout)
    }
}

impl Transfers for CudaBackend {
    fn fill(&self, stream: RawStream, address: u64, pattern: &[u8], count: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        transfer::fill(stream, address, pattern, count)
    }

    fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        transfer::copy(stream, from, to, bytes)
    }

    fn upload(&self, stream: RawStream, from: &[u8], to: u64, timeout: Duration) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        self.staging.upload(stream, from, to, timeout)
    }

    fn download(
        &self,
        stream: RawStream,
        from: u64,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        self.staging.download(stream, from, to, timeout)
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<(u64, Opaque)> {
        let mut memory = pinned::Pinned::new(&self.context);
        Ok((memory.allocate(bytes as usize)? as u64, Box::new(memory)))
    }

    fn copy_to_host(&self, stream: RawStream, moves: &[Move]) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        batch::copy(stream, moves)
    }

    fn copy_from_host(&self, stream: RawStream, moves: &[Move]) -> Result<()> {
        self.copy_to_host(stream, moves)
    }

    fn offload(&self, pages: &[(u64, u64)], timeout: Duration) -> Result<Opaque> {
        let _entered = self.context.enter_relaxed()?;
        transfer::offload(&self.context, self.streams.own()?, pages, timeout)
    }

    fn restore(&self, saved: &Opaque, timeout: Duration) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        transfer::restore(self.streams.own()?, saved, timeout)
    }
}

impl Graphs for CudaBackend {
    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        graphs::begin(stream)
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let _entered = self.context.enter_relaxed()?;
        graphs::end(stream)
    }

    fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        graphs::launch(graph, stream)
    }

    fn destroy_graph(&self, graph: RawGraph) {
        let _entered = self.context.enter_relaxed();
        graphs::destroy(graph);
    }

    /// A stream that can capture knows its own context, so this need not enter it.
    fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        let capture = graphs::capture_of(stream).or_else(|_| {
            let _entered = self.context.enter()?;
            graphs::capture_of(stream)
        })?;
        Ok(capture.map(|capture| capture.id))
    }

    fn tie_to_capture(&self, stream: RawStream, token: Opaque) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        graphs::tie(stream, token)
    }
}

impl Links for CudaBackend {
    fn new_comm_id(&self) -> Result<CommId> {
        nccl::new_id(&self.context)
    }

    fn join(&self, id: &CommId, rank: usize, world: usize, timeout: Duration) -> Result<Joined> {
        nccl::NcclLink::join(&self.context, &self.meter, id, rank, world, timeout)
    }
}
