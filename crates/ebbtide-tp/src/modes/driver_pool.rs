//! The all-reduce buffer from the driver's own pool, which is what plain cudarc uses. It is shown
//! at its best: in place, on one stream, and keeping its memory between steps.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use ebbtide::cudarc::driver::result::{device, mem_pool};
use ebbtide::cudarc::driver::sys::{CUmemPool_attribute as Attribute, CUmemoryPool, CUresult};
use ebbtide::cudarc::driver::{CudaStream, DevicePtrMut};
use ebbtide::{Communicator, Reduce::Sum, Stream};

use super::Strategy;
use crate::error::During;
use crate::network::{Network, Piece};
use crate::values::Float;
use crate::{Error, Result};

pub(super) struct DriverPool {
    comm: Communicator,
    stream: Stream,
    cuda_stream: Arc<CudaStream>,
    pool: CUmemoryPool,
}

impl DriverPool {
    /// `comm` must run on the caller's stream.
    pub fn new(comm: Communicator, stream: &Stream) -> Result<Self> {
        let cuda_stream = Arc::clone(stream.cuda_stream()?);
        let context = cuda_stream.context();
        context.bind_to_thread().during("binding the context")?;
        // SAFETY: the context keeps its device valid.
        let pool =
            unsafe { device::get_mem_pool(context.cu_device()) }.during("cuDeviceGetMemPool")?;
        let this = Self { comm, stream: stream.clone(), cuda_stream, pool };
        this.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        this.set(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
        this.set(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)?;
        Ok(this)
    }

    fn set(&self, attribute: Attribute, mut value: u64) -> Result<()> {
        // SAFETY: every attribute used here is 64 bits wide.
        unsafe { mem_pool::set_attribute(self.pool, attribute, pointer(&mut value)) }
            .during("cuMemPoolSetAttribute")
    }

    fn get(&self, attribute: Attribute) -> Result<u64> {
        let mut value = 0;
        // SAFETY: as in `set`.
        unsafe { mem_pool::get_attribute(self.pool, attribute, pointer(&mut value)) }
            .during("cuMemPoolGetAttribute")?;
        Ok(value)
    }
}

fn pointer(value: &mut u64) -> *mut c_void {
    ptr::from_mut(value).cast()
}

impl Drop for DriverPool {
    /// Leaves the pool empty, so that it does not count against the next mode.
    fn drop(&mut self) {
        let _ = self.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0);
        let _ = self.stream.synchronize();
        // SAFETY: the device's pool lives as long as the context.
        let _ = unsafe { mem_pool::trim_to(self.pool, 0) };
    }
}

impl<T: Float> Strategy<T> for DriverPool {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let count = network.elements(piece.rows.len());
        // SAFETY: the GEMM writes all of it before anything reads it.
        let mut slice = match unsafe { self.cuda_stream.alloc::<u8>(count * size_of::<T>()) } {
            Err(error) if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::DriverPoolFull)
            }
            other => other.during("cuMemAllocAsync"),
        }?;
        let (sum, _use) = slice.device_ptr_mut(&self.cuda_stream);
        // SAFETY: the slice has the piece's size, and is allocated, used and freed on one stream.
        unsafe {
            network.partial_sum_at(&piece, sum)?;
            let reducing =
                self.comm.all_reduce_raw(&self.stream, sum, sum, count, T::DTYPE, Sum)?;
            reducing.wait(&self.stream)?;
            network.add_norm_at(&piece, sum, false)
        }
    }

    fn peaks_elsewhere(&self) -> Result<(u64, u64)> {
        let live = self.get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?;
        Ok((live, self.get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?))
    }
}
