//! Working inside an application that uses cudarc.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Once};

use cudarc::driver::sys::{CUdeviceptr, CUevent, CUresult, CUstream};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};

use crate::backend::cuda::CudaBackend;
use crate::backend::{AccessKind, RawEvent, RawStream};
use crate::{
    Access, Buffer, Element, Error, GrowableBuffer, Readable, Result, Runtime, Stream, View,
    ViewMut,
};

impl Runtime {
    fn cuda(&self) -> Result<&CudaBackend> {
        self.engine.backend.as_cuda().ok_or_else(|| not_cuda(self))
    }

    /// The CUDA context that it runs on.
    pub fn cuda_context(&self) -> Result<&Arc<CudaContext>> {
        self.cuda().map(CudaBackend::context)
    }

    /// Tracks one of the application's own streams, for as long as the result or a buffer from it
    /// lives. Attaching a stream again gives the same [`Stream`].
    pub fn attach(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        self.engine.recycle_streams()?;
        // Anyone can make another handle to the default stream.
        let is_default = stream.cu_stream() as u64 <= 1;
        Ok(self.watched(self.cuda()?.adopt(stream.clone())?, is_default))
    }

    /// As [`Runtime::attach`], for a bare handle.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream, and stay one until the result and the buffers used on it are
    /// dropped and calls that other threads had begun on this runtime have returned. If it is being
    /// captured at that moment, it must stay one for as long as the runtime exists.
    pub unsafe fn attach_raw(&self, stream: CUstream) -> Result<Stream> {
        // SAFETY: the caller's promise.
        Ok(self.watched(unsafe { self.cuda()?.adopt_raw(stream) }?, true))
    }

    /// Lets kernels on another GPU, by its number, use this runtime's device memory from now on.
    /// Their work is not tracked: order it with a stream here before a buffer is dropped.
    pub fn share_memory_with(&self, device: usize) -> Result<()> {
        self.cuda()?.share_pages_with(device)
    }

    /// The reserved bytes that a new block cannot count on. For `ebbtide-preload` only.
    #[doc(hidden)]
    pub fn taken_bytes(&self) -> u64 {
        self.engine.taken_bytes()
    }

    fn watched(&self, raw: RawStream, is_borrowed: bool) -> Stream {
        let inner = self.engine.adopt_stream(raw);
        inner.is_borrowed.fetch_or(is_borrowed, Relaxed);
        inner.watch_for_captures();
        Stream { inner }
    }
}

impl Stream {
    /// The same stream, for cudarc's calls.
    ///
    /// From then on each allocation asks the driver whether the stream is being captured, which
    /// adds about 20 ns.
    pub fn cuda_stream(&self) -> Result<&Arc<CudaStream>> {
        let stream = self.inner.cuda.as_ref().ok_or_else(|| not_cuda(self.runtime()))?;
        self.inner.watch_for_captures();
        Ok(stream)
    }

    /// How many waits the runtime has queued on it. For `ebbtide-interpose` only.
    #[doc(hidden)]
    pub fn waits(&self) -> u64 {
        self.inner.waits.load(Acquire)
    }

    /// Has each later fence on it wait for `event`'s latest record. For `ebbtide-interpose` only.
    ///
    /// # Safety
    ///
    /// It is called at most once, and `event` lasts as long as the runtime.
    #[doc(hidden)]
    pub unsafe fn put_fences_behind(&self, event: CUevent) {
        self.inner.put_fences_behind(RawEvent(event as u64));
    }
}

fn not_cuda(runtime: &Runtime) -> Error {
    Error::Unsupported(format!("the {} backend has no CUDA handles", runtime.device().backend))
}

impl<T: Element> View<'_, T> {
    /// cudarc says which stream will use a buffer, but not when the work has been queued, and
    /// takes no error. So the use is left open, and an error is left on the context with a null
    /// address.
    fn for_cudarc<'s>(self, on: &'s CudaStream, kind: AccessKind) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.lend(on, kind).unwrap_or_else(|error| {
            tracing::error!(%error, "cannot hand a buffer to cudarc");
            on.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
            (0, SyncOnDrop::Record(None))
        })
    }

    fn lend<'s>(
        self,
        on: &'s CudaStream,
        kind: AccessKind,
    ) -> Result<(CUdeviceptr, SyncOnDrop<'s>)> {
        let home = self.home();
        let runtime = home.runtime();
        if runtime.cuda()?.check_trackable(on).is_err() {
            // No fence of ours can go on that stream, so the host waits before and after.
            warn_of_synchronising();
            let address = self.announced(home, kind)?.address();
            home.synchronize()?;
            return Ok((address, SyncOnDrop::Sync(Some(on))));
        }
        let raw = RawStream(on.cu_stream() as u64);
        if let Some(inner) = runtime.engine.find_stream(raw) {
            let stream = Stream { inner };
            return Ok((self.leave_open(&stream, kind)?, SyncOnDrop::Record(None)));
        }
        // Nothing keeps this stream alive for a later fence, so its work must end in this call.
        if runtime.engine.backend.capture_id(raw)?.is_some() {
            return Err(Error::Capture(
                "give a stream to Runtime::attach before capturing it".into(),
            ));
        }
        warn_of_synchronising();
        // SAFETY: `on` outlives this borrow, and so the attachment.
        let raw = unsafe { runtime.cuda()?.adopt_raw(on.cu_stream()) }?;
        let stream = Stream { inner: runtime.engine.adopt_for_one_call(raw) };
        let address = self.announced(&stream, kind)?.address();
        Ok((address, SyncOnDrop::Sync(Some(on))))
    }
}

fn warn_of_synchronising() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!("cudarc calls on a stream not given to Runtime::attach will synchronise it");
    });
}

macro_rules! device_ptr {
    ($($type:ty),*) => {$(
        impl<T: Element> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.view().len()
            }

            /// # Panics
            ///
            /// If the buffer is not on the CUDA backend; the trait leaves no other way.
            fn stream(&self) -> &Arc<CudaStream> {
                let stream = self.view().home().cuda_stream();
                stream.expect("cudarc was given a buffer that is not on the CUDA backend")
            }
        }

        impl<T: Element> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.view().for_cudarc(stream, AccessKind::Read)
            }
        }
    )*};
}

macro_rules! device_ptr_mut {
    ($($type:ty),*) => {$(
        impl<T: Element> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.view().for_cudarc(stream, AccessKind::Write)
            }
        }
    )*};
}

device_ptr!(Buffer<T>, GrowableBuffer<T>, View<'_, T>, ViewMut<'_, T>);
device_ptr_mut!(Buffer<T>, GrowableBuffer<T>, ViewMut<'_, T>);

// SAFETY: it pushes a device address, which the guard keeps in place until after the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b Access<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, access: &'b Access<'_>) -> &mut Self {
        self.arg(access.take_address())
    }
}
