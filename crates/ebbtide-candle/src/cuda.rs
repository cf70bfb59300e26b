//! Collectives on CUDA tensors, with no copy.
//!
//! Tensors that ebbtide allocated on the device's stream go through the tracker. Any other is safe
//! from reuse once that stream waits for the collective, since candle uses and frees it there.

use std::cell::Cell;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaDevice, CudaStorage, InplaceOp1, Layout, Storage, Tensor};
use ebbtide::cudarc::driver::{DevicePtr, DevicePtrMut};
use ebbtide::{Communicator, DType, Element, Fence, Reduce, Runtime, Stream};
use ebbtide_interpose::{Gpu, is_built_in};

use crate::collectives::{Finish, Operation};
use crate::error::{Result, invalid};
use crate::tracked::{self, Part};

pub(crate) fn attach(runtime: &Runtime, device: &CudaDevice) -> Result<Stream> {
    let stream = device.cuda_stream();
    if is_built_in(stream.cu_stream()) {
        return invalid(
            "`Device::new_cuda` launches on a different stream on each thread, so collectives \
             cannot be ordered with it: use `Device::new_cuda_with_stream`",
        );
    }
    Ok(runtime.attach(&stream)?)
}

pub(crate) fn all_reduce_in_place(
    inline: &Communicator,
    stream: &Stream,
    tensor: &Tensor,
    reduce: Reduce,
) -> Result<()> {
    let (count, dtype) = (tensor.elem_count(), dtype_of(tensor)?);
    writing(tensor, |place| {
        if let Some(data) = place.tracked(stream) {
            return with_element!(tensor.dtype(), T => {
                tracked::all_reduce_in_place::<T>(inline, stream, &data, reduce)
            });
        }
        let at = place.address();
        // SAFETY: `at` is the start of `count` contiguous elements of `dtype`, and the collective
        // runs on the stream that orders every other use of them, their free included.
        let running = unsafe { inline.all_reduce_raw(stream, at, at, count, dtype, reduce) }?;
        Ok(running.wait(stream)?)
    })
}

/// `input` is flat and contiguous.
pub(crate) fn start(
    communicator: &Communicator,
    stream: &Stream,
    input: Tensor,
    operation: Operation,
) -> Result<Finish> {
    let (count, dtype) = (input.elem_count(), dtype_of(&input)?);
    let len = operation.output_len(&input, communicator);
    // SAFETY: the collective writes every element before anyone else can reach the tensor.
    let output = unsafe { Tensor::empty(len, input.dtype(), input.device()) }?;
    let (finished, raw) = reading(&input, |from| {
        writing(&output, |to| {
            if let (Some(from), Some(to)) = (from.tracked(stream), to.tracked(stream)) {
                return with_element!(input.dtype(), T => {
                    Ok((tracked::start::<T>(communicator, stream, (&from, &to), operation)?, None))
                });
            }
            let (from, to) = (from.address(), to.address());
            // SAFETY: both tensors are contiguous and of the sizes that the operation needs.
            // `Started` keeps them until the stream that frees them waits for the collective.
            let running = unsafe {
                match operation {
                    Operation::AllReduce(reduce) => {
                        communicator.all_reduce_raw(stream, from, to, count, dtype, reduce)
                    }
                    Operation::AllGather => {
                        communicator.all_gather_raw(stream, from, to, count, dtype)
                    }
                }
            }?;
            Ok((running.fence(), Some(running)))
        })
    })?;
    let untracked = if raw.is_some() { vec![input, output.clone()] } else { Vec::new() };
    let started = Started { untracked, finished, stream: stream.clone() };
    Ok(Box::new(move || {
        let stream = &started.stream;
        // Under the write lock, which moves cudarc's own "last written" event to after the wait.
        writing(&output, |place| match (raw, place.tracked(stream)) {
            (Some(running), _) => Ok(running.wait(stream)?),
            (None, Some(result)) => result.wait(stream),
            (None, None) => invalid("the result's memory has been freed"),
        })?;
        drop(started);
        Ok(output)
    }))
}

/// A collective on another stream. Once this is dropped, its input may be changed in place.
struct Started {
    untracked: Vec<Tensor>,
    finished: Fence,
    stream: Stream,
}

impl Drop for Started {
    fn drop(&mut self) {
        if let Err(error) = self.stream.wait(&self.finished) {
            tracing::warn!(%error, "cannot wait for a collective; its untracked tensors are leaked");
            std::mem::forget(std::mem::take(&mut self.untracked));
        }
    }
}

/// Where a contiguous tensor lies.
struct Place {
    allocation: u64,
    bytes: std::ops::Range<usize>,
}

impl Place {
    fn new<T>(allocation: u64, layout: &Layout) -> Self {
        let start = layout.start_offset() * size_of::<T>();
        Self { allocation, bytes: start..start + layout.shape().elem_count() * size_of::<T>() }
    }

    fn address(&self) -> u64 {
        self.allocation + self.bytes.start as u64
    }

    fn tracked(&self, stream: &Stream) -> Option<Part> {
        let buffer = Gpu::owning(self.allocation)?.buffer(self.allocation)?;
        Some(Part { buffer, bytes: self.bytes.clone() }).filter(|part| part.belongs_to(stream))
    }
}

fn dtype_of(tensor: &Tensor) -> Result<DType> {
    with_element!(tensor.dtype(), T => Ok(<T as Element>::DTYPE))
}

/// Calls `queue` with the tensor's place, under candle's read lock.
fn reading<R>(tensor: &Tensor, queue: impl FnOnce(Place) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        return invalid("the tensor is not on a GPU");
    };
    let stream = storage.device.cuda_stream();
    with_element!(storage.dtype(), T => {
        let (base, _record) = storage.as_cuda_slice::<T>()?.device_ptr(&stream);
        queue(Place::new::<T>(base, layout))
    })
}

/// As [`reading`], under the write lock, which candle lends only to an in-place operation.
fn writing<R>(tensor: &Tensor, queue: impl FnOnce(Place) -> Result<R>) -> Result<R> {
    let write = Write { queue: Cell::new(Some(queue)), result: Cell::new(None) };
    tensor.inplace_op1(&write)?;
    write.result.take().unwrap_or_else(|| invalid("the tensor is not on a GPU"))
}

struct Write<F, R> {
    queue: Cell<Option<F>>,
    result: Cell<Option<Result<R>>>,
}

impl<F: FnOnce(Place) -> Result<R>, R> InplaceOp1 for Write<F, R> {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        candle_core::bail!("the tensor is not on a GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        let stream = storage.device.cuda_stream();
        self.result.set(self.queue.take().map(|queue| {
            with_element!(storage.dtype(), T => {
                let (base, _record) = storage.as_cuda_slice_mut::<T>()?.device_ptr_mut(&stream);
                queue(Place::new::<T>(base, layout))
            })
        }));
        Ok(())
    }
}
