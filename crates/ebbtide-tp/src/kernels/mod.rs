//! The few kernels that the workloads need, on each backend.

mod blas;
mod cuda;
mod host;
mod nvrtc;

use std::marker::PhantomData;

use ebbtide::{BackendKind, Buffer, Stream};
pub(crate) use host::multiply;

use crate::capture::between_captures;
use crate::values::{Float, Matrix};
use crate::{Model, Result};

/// What cuBLASLt asks for on Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

/// `out[rows, columns] = input[rows, inner] × weight[columns, inner]ᵀ`, summed in f32.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gemm {
    pub input: u64,
    /// Elements from one row of the input to the next.
    pub input_stride: usize,
    pub weight: u64,
    pub out: u64,
    /// Elements from one row of the output to the next.
    pub out_stride: usize,
    /// Whether the product is added to what `out` holds.
    pub adds: bool,
    /// Holds [`Kernels::workspace_bytes`].
    pub workspace: u64,
    pub rows: usize,
    pub inner: usize,
    pub columns: usize,
}

/// Operands are addresses of row-major matrices, as wide as the model unless said otherwise.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernel {
    Fill {
        out: u64,
        matrix: Matrix,
    },
    Gemm(Gemm),
    /// From `[rows, 2 × width]`, gate then up, to `[rows, width]`.
    SwiGlu {
        input: u64,
        out: u64,
        rows: usize,
        width: usize,
    },
    /// Copies or `adds` rows that lie `steps[0]` rows apart to rows that lie `steps[1]` apart.
    MoveRows {
        input: u64,
        out: u64,
        steps: [usize; 2],
        rows: usize,
        adds: bool,
    },
    /// `residual += term; out = rms_norm(residual) × gain`. `out` may be `term`.
    AddNorm {
        term: u64,
        residual: u64,
        gain: u64,
        out: u64,
        rows: usize,
    },
    /// Adds to two `u64`s at `tally`: the elements that match the `period` repeating f32 rows
    /// at `expected`, and a checksum of all the bits.
    Verify {
        values: u64,
        expected: u64,
        tally: u64,
        rows: usize,
        period: usize,
        tolerance: f32,
    },
}

enum Device {
    Cuda(Box<cuda::Device>),
    Host(host::Device),
    /// The simulator needs only to be told what a kernel touches, which the caller's guards do.
    Sim,
}

/// Runs kernels on one stream.
pub(crate) struct Kernels<T> {
    device: Device,
    pub stream: Stream,
    element: PhantomData<T>,
}

impl<T: Float> Kernels<T> {
    pub fn load(stream: Stream, model: &Model) -> Result<Self> {
        let device = match stream.runtime().device().backend {
            BackendKind::Cuda => {
                let load = || cuda::Device::load(&stream, T::DTYPE, model);
                Device::Cuda(Box::new(between_captures(load)?))
            }
            BackendKind::Host => {
                Device::Host(host::Device { hidden: model.hidden, epsilon: model.norm_epsilon })
            }
            _ => Device::Sim,
        };
        Ok(Self { device, stream, element: PhantomData })
    }

    /// Whether kernels give results, and take real time.
    pub fn computes(&self) -> bool {
        !matches!(self.device, Device::Sim)
    }

    /// The simulator counts a workspace too, since it predicts what a GPU would hold.
    pub fn workspace_bytes(&self) -> usize {
        if matches!(self.device, Device::Host(_)) { 1 } else { WORKSPACE_BYTES }
    }

    /// Writes the matrices one after another.
    pub fn fill(&self, buffer: &mut Buffer<T>, matrices: &[Matrix]) -> Result<()> {
        assert!(matrices.iter().map(Matrix::len).sum::<usize>() <= buffer.len());
        let guard = buffer.write_on(&self.stream)?;
        let mut out = guard.address();
        for &matrix in matrices {
            // SAFETY: they fit, as checked above, and the guard is held.
            unsafe { self.launch(Kernel::Fill { out, matrix }) }?;
            out += bytes::<T>(matrix.len());
        }
        Ok(())
    }

    /// # Safety
    /// Each operand must be as large as the kernel's description says, and stay valid until the
    /// kernel has run, with no conflicting use. Holding an access guard for each ensures that.
    pub unsafe fn launch(&self, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            match self.device {
                Device::Cuda(ref device) => device.launch(kernel),
                Device::Host(device) => Ok(self.stream.enqueue(move || device.run::<T>(kernel))?),
                Device::Sim => Ok(()),
            }
        }
    }
}

impl<T> Drop for Kernels<T> {
    fn drop(&mut self) {
        if let Device::Cuda(device) = std::mem::replace(&mut self.device, Device::Sim) {
            between_captures(|| drop(device));
        }
    }
}

pub(crate) fn bytes<T>(elements: usize) -> u64 {
    (elements * size_of::<T>()) as u64
}

fn pointer<T>(value: &T) -> *const std::ffi::c_void {
    std::ptr::from_ref(value).cast()
}
