//! Compiles and launches `kernels.cu`.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use ebbtide::cudarc::driver::{CudaFunction, CudaStream, sys};
use ebbtide::cudarc::nvrtc::Ptx;
use ebbtide::{DType, Stream};

use super::blas::Blas;
use super::{Kernel, nvrtc, pointer};
use crate::error::During;
use crate::{Model, Result};

const THREADS: u32 = 256;

/// From this generation on, a kernel can start before the last has ended, and wait for it itself.
const HOPPER: i32 = 9;

pub(super) struct Device {
    stream: Arc<CudaStream>,
    blas: Blas,
    fill: CudaFunction,
    swiglu: CudaFunction,
    move_rows: CudaFunction,
    add_norm: CudaFunction,
    verify: CudaFunction,
    norm_threads: u32,
    norm_starts_early: bool,
    epsilon: f32,
}

impl Device {
    pub fn load(stream: &Stream, dtype: DType, model: &Model) -> Result<Self> {
        let runtime = stream.runtime();
        let context = runtime.cuda_context()?;
        let (major, minor) = context.compute_capability().during("reading the GPU's generation")?;
        let (code, norm_threads) = compile(dtype, model.hidden, 10 * major + minor)?;
        let functions = runtime.charge("loaded modules", || {
            let module = context.load_module(code)?;
            let load = |name| module.load_function(name);
            load("fill").and_then(|fill| {
                Ok([fill, load("swiglu")?, load("move_rows")?, load("add_norm")?, load("verify")?])
            })
        });
        let [fill, swiglu, move_rows, add_norm, verify] =
            functions.during("loading the kernels")?;
        let blas = Blas::new(stream, dtype)?;
        let (stream, epsilon) = (Arc::clone(stream.cuda_stream()?), model.norm_epsilon);
        let norm_starts_early = major >= HOPPER;
        Ok(Self {
            stream,
            blas,
            fill,
            swiglu,
            move_rows,
            add_norm,
            verify,
            norm_threads,
            norm_starts_early,
            epsilon,
        })
    }

    /// # Safety
    /// As for [`super::Kernels::launch`].
    pub unsafe fn launch(&self, kernel: Kernel) -> Result<()> {
        let config = |rows: usize, threads: u32| sys::CUlaunchConfig {
            gridDimX: rows as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.stream.cu_stream(),
            attrs: ptr::null_mut(),
            numAttrs: 0,
        };
        let run = |function: &CudaFunction, config, arguments: &[*const c_void]| {
            self.stream.context().bind_to_thread().during("binding the context")?;
            let (function, arguments) =
                (function.cu_function(), arguments.as_ptr().cast_mut().cast());
            // SAFETY: the arguments below match `kernels.cu`, and the caller vouches for them.
            let code =
                unsafe { sys::cuLaunchKernelEx(&config, function, arguments, ptr::null_mut()) };
            code.result().during("launching a kernel")
        };
        match kernel {
            // SAFETY: the caller vouches for the operands.
            Kernel::Gemm(call) => unsafe { self.blas.multiply(call) },
            Kernel::Fill { out, matrix } => run(
                &self.fill,
                config(matrix.rows as usize, THREADS),
                &[pointer(&out), pointer(&matrix)],
            ),
            Kernel::SwiGlu { input, out, rows, width } => {
                let width = width as u32;
                run(
                    &self.swiglu,
                    config(rows, THREADS),
                    &[pointer(&input), pointer(&out), pointer(&width)],
                )
            }
            Kernel::MoveRows { input, out, steps, rows, adds } => {
                let numbers = [steps[0] as u32, steps[1] as u32, adds.into()];
                let [input_step, out_step, adds] = numbers.each_ref().map(pointer);
                let arguments = [pointer(&input), pointer(&out), input_step, out_step, adds];
                run(&self.move_rows, config(rows, THREADS), &arguments)
            }
            Kernel::AddNorm { term, residual, gain, out, rows } => {
                let mut early_start = sys::CUlaunchAttribute {
                    id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                    pad: [0; 4],
                    value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
                };
                let mut config = config(rows, self.norm_threads);
                (config.attrs, config.numAttrs) =
                    (&raw mut early_start, self.norm_starts_early.into());
                let [term, residual, gain, out] = [&term, &residual, &gain, &out].map(pointer);
                run(&self.add_norm, config, &[term, residual, gain, out, pointer(&self.epsilon)])
            }
            Kernel::Verify { values, expected, tally, rows, period, tolerance } => {
                let period = period as u32;
                let [values, expected, tally] = [&values, &expected, &tally].map(pointer);
                run(
                    &self.verify,
                    config(rows, THREADS),
                    &[values, expected, tally, pointer(&period), pointer(&tolerance)],
                )
            }
        }
    }
}

/// The code, and `add_norm`'s block size.
fn compile(dtype: DType, hidden: usize, architecture: i32) -> Result<(Ptx, u32)> {
    let lanes = (16 / dtype.size()).min(1 << hidden.trailing_zeros());
    let norm_threads = (hidden / lanes).next_multiple_of(32).min(1024);
    let options = vec![
        format!("-DELEMENT_{}", dtype.name()),
        format!("-DHIDDEN={hidden}"),
        format!("-DLANES={lanes}"),
        format!("-DNORM_THREADS={norm_threads}"),
    ];
    Ok((nvrtc::compile(include_str!("kernels.cu"), options, architecture)?, norm_threads as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_kernels_compile_for_every_type_and_odd_widths() {
        for dtype in [DType::BF16, DType::F16, DType::F32] {
            for (hidden, architecture) in [(4096, 90), (16384, 90), (30, 75)] {
                let (code, threads) = compile(dtype, hidden, architecture).unwrap();
                assert!(code.as_bytes().is_none(), "it is PTX");
                assert!(threads <= 1024 && threads.is_multiple_of(32));
            }
        }
    }
}
