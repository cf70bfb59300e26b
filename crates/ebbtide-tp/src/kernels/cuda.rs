//! Compiles and launches `kernels.cu`.

use std::sync::Arc;

use ebbtide::cuda::{Library, load};
use ebbtide::cudarc::driver::{
    CudaFunction, CudaStream, DeviceRepr, LaunchArgs, LaunchConfig, PushKernelArg,
};
use ebbtide::cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};
use ebbtide::{DType, Stream};

use super::Kernel;
use super::blas::Blas;
use crate::error::During;
use crate::values::{INPUT_PERIOD, Matrix};
use crate::{Model, Result};

const THREADS: u32 = 256;

// SAFETY: it is `repr(C)` plain data, and the kernel declares the same fields.
unsafe impl DeviceRepr for Matrix {}

pub(super) struct Device {
    stream: Arc<CudaStream>,
    blas: Blas,
    fill: CudaFunction,
    swiglu: CudaFunction,
    add_norm: CudaFunction,
    verify: CudaFunction,
    norm_threads: u32,
    epsilon: f32,
}

impl Device {
    pub fn load(stream: &Stream, dtype: DType, model: &Model) -> Result<Self> {
        let runtime = stream.runtime();
        let context = runtime.cuda_context()?;
        let (major, _) = context.compute_capability().during("reading the GPU's generation")?;
        let (ptx, norm_threads) = compile(dtype, model.hidden, major)?;
        let functions = runtime.charge("loaded modules", || {
            let module = context.load_module(ptx)?;
            let load = |name| module.load_function(name);
            load("fill")
                .and_then(|fill| Ok([fill, load("swiglu")?, load("add_norm")?, load("verify")?]))
        });
        let [fill, swiglu, add_norm, verify] = functions.during("loading the kernels")?;
        let blas = Blas::new(stream, dtype)?;
        let (stream, epsilon) = (Arc::clone(stream.cuda_stream()?), model.norm_epsilon);
        Ok(Self { stream, blas, fill, swiglu, add_norm, verify, norm_threads, epsilon })
    }

    /// # Safety
    /// As for [`super::Kernels::launch`].
    pub unsafe fn launch(&self, kernel: Kernel) -> Result<()> {
        let with = |function| self.stream.launch_builder(function);
        let run = |arguments: &mut LaunchArgs<'_>, rows: usize, threads: u32| {
            let grid_dim = (rows as u32, 1, 1);
            let config = LaunchConfig { grid_dim, block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
            // SAFETY: the arguments below match `kernels.cu`, and the caller vouches for them.
            unsafe { arguments.launch(config) }.map(drop).during("launching a kernel")
        };
        match kernel {
            // SAFETY: the caller vouches for the operands.
            Kernel::Gemm(call) => unsafe { self.blas.multiply(call) },
            Kernel::Fill { out, matrix } => {
                run(with(&self.fill).arg(&out).arg(&matrix), matrix.rows as usize, THREADS)
            }
            Kernel::SwiGlu { input, out, rows, width } => {
                run(with(&self.swiglu).arg(&input).arg(&out).arg(&(width as u32)), rows, THREADS)
            }
            Kernel::AddNorm { term, residual, gain, out, rows } => run(
                with(&self.add_norm)
                    .arg(&term)
                    .arg(&residual)
                    .arg(&gain)
                    .arg(&out)
                    .arg(&self.epsilon),
                rows,
                self.norm_threads,
            ),
            Kernel::Verify { values, expected, tally, rows, tolerance } => run(
                with(&self.verify).arg(&values).arg(&expected).arg(&tally).arg(&tolerance),
                rows,
                THREADS,
            ),
        }
    }
}

/// The code, and `add_norm`'s block size.
fn compile(dtype: DType, hidden: usize, generation: i32) -> Result<(Ptx, u32)> {
    load(Library::Nvrtc)?;
    let lanes = (16 / dtype.size()).min(1 << hidden.trailing_zeros());
    let norm_threads = (hidden / lanes).next_multiple_of(32).min(1024);
    let options = CompileOptions {
        // The driver finishes the compilation for whichever GPU it has.
        arch: (generation >= 8).then_some("compute_80"),
        options: vec![
            format!("-DELEMENT_{}", dtype.name()),
            format!("-DHIDDEN={hidden}"),
            format!("-DLANES={lanes}"),
            format!("-DNORM_THREADS={norm_threads}"),
            format!("-DINPUT_PERIOD={INPUT_PERIOD}"),
        ],
        ..CompileOptions::default()
    };
    let ptx = compile_ptx_with_opts(include_str!("kernels.cu"), options);
    Ok((ptx.during("compiling the kernels")?, norm_threads as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_kernels_compile_for_every_type_and_odd_widths() {
        for dtype in [DType::BF16, DType::F16, DType::F32] {
            for (hidden, generation) in [(4096, 9), (16384, 9), (30, 7)] {
                let (ptx, _) = compile(dtype, hidden, generation).unwrap();
                assert!(ptx.to_src().contains(".entry add_norm"));
            }
        }
    }
}
