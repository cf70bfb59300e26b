//! Collectives on CUDA tensors, with no copy.
//!
//! candle uses and frees a tensor on its device's one stream. So a tensor is safe from reuse once
//! that stream waits for the collective, whichever allocator it came from.

use std::cell::Cell;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaDevice, CudaStorage, InplaceOp1, Layout, Storage, Tensor};
use ebbtide::cudarc::driver::sys::CUstream;
use ebbtide::cudarc::driver::{DevicePtr, DevicePtrMut};
use ebbtide::{Communicator, DType, Element, Fence, Reduce, Runtime, Stream};

use crate::collectives::{Finish, Operation};
use crate::error::{Result, invalid};

/// Whether the handle is one of the driver's built-in ones (null, legacy, per-thread), whose
/// meaning depends on the calling thread.
pub(crate) fn is_built_in(stream: CUstream) -> bool {
    stream.addr() <= 2
}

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
    writing(tensor, |at| {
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
    let running = reading(&input, |from| {
        writing(&output, |to| {
            // SAFETY: both tensors are contiguous and of the sizes that the operation needs.
            // `Operands` keeps them until the stream that frees them waits for the collective.
            Ok(unsafe {
                match operation {
                    Operation::AllReduce(reduce) => {
                        communicator.all_reduce_raw(stream, from, to, count, dtype, reduce)
                    }
                    Operation::AllGather => {
                        communicator.all_gather_raw(stream, from, to, count, dtype)
                    }
                }
            }?)
        })
    })?;
    let operands = Operands {
        tensors: vec![input, output.clone()],
        finished: running.fence().clone(),
        stream: stream.clone(),
    };
    Ok(Box::new(move || {
        running.wait(&operands.stream)?;
        // Moves cudarc's own "last written" event to after the wait.
        writing(&output, |_| Ok(()))?;
        drop(operands);
        Ok(output)
    }))
}

/// Tensors that a collective on another stream is using.
struct Operands {
    tensors: Vec<Tensor>,
    finished: Fence,
    stream: Stream,
}

impl Drop for Operands {
    fn drop(&mut self) {
        if let Err(error) = self.stream.wait(&self.finished) {
            tracing::warn!(%error, "leaking a collective's tensors, which may still be in use");
            std::mem::forget(std::mem::take(&mut self.tensors));
        }
    }
}

fn dtype_of(tensor: &Tensor) -> Result<DType> {
    with_element!(tensor.dtype(), T => Ok(<T as Element>::DTYPE))
}

/// Calls `queue` with the address of the tensor's first element, under candle's read lock.
fn reading<R>(tensor: &Tensor, queue: impl FnOnce(u64) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        return invalid("the tensor is not on a GPU");
    };
    let stream = storage.device.cuda_stream();
    with_element!(storage.dtype(), T => {
        let (base, _record) = storage.as_cuda_slice::<T>()?.device_ptr(&stream);
        queue(base + (layout.start_offset() * size_of::<T>()) as u64)
    })
}

/// As [`reading`], under the write lock, which candle lends only to an in-place operation.
fn writing<R>(tensor: &Tensor, queue: impl FnOnce(u64) -> Result<R>) -> Result<R> {
    let write = Write { queue: Cell::new(Some(queue)), result: Cell::new(None) };
    tensor.inplace_op1(&write)?;
    write.result.take().unwrap_or_else(|| invalid("the tensor is not on a GPU"))
}

struct Write<F, R> {
    queue: Cell<Option<F>>,
    result: Cell<Option<Result<R>>>,
}

impl<F: FnOnce(u64) -> Result<R>, R> InplaceOp1 for Write<F, R> {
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
                queue(base + (layout.start_offset() * size_of::<T>()) as u64)
            })
        }));
        Ok(())
    }
}
