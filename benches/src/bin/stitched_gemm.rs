//! Times one GEMM on the driver's own memory, on ebbtide's pages, and on blocks stitched from holes.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use ebbtide::cuda::{Library, load};
use ebbtide::cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use ebbtide::cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use ebbtide::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, result};
use ebbtide::{BackendKind, Buffer, Runtime, Stream};
use ebbtide_benches::spread::Spread;
use half::bf16;

const SIDE: usize = 8192;
const ELEMENTS: usize = SIDE * SIDE;
const ROUNDS: usize = 15;
const GEMMS_PER_ROUND: u32 = 10;

type Matrix = Buffer<bf16>;

fn main() -> Result<()> {
    let runtime = Runtime::builder().backend(BackendKind::Cuda).open()?;
    let stream = runtime.stream()?;
    load(Library::Cublas)?;
    let cuda = stream.cuda_stream()?;
    let blas = CudaBlas::new(cuda.clone())?;

    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<_> = (0..ELEMENTS).map(|_| bf16::from_f32(rng.f32() - 0.5)).collect();
    let mut plain = [from_driver(cuda)?, from_driver(cuda)?, from_driver(cuda)?];
    let mut at_home = [stream.alloc(ELEMENTS)?, stream.alloc(ELEMENTS)?, stream.alloc(ELEMENTS)?];
    let (mut stitched, _walls) = from_holes(&stream)?;
    plain.iter_mut().try_for_each(|matrix| cuda.memcpy_htod(&values, matrix))?;
    at_home.iter_mut().chain(&mut stitched).try_for_each(|to| cuda.memcpy_htod(&values, to))?;

    // In turns, since the GPU's clock falls as it warms.
    let mut rates = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        rates[0].push(teraflops(&blas, cuda, &mut plain)?);
        rates[1].push(teraflops(&blas, cuda, &mut at_home)?);
        rates[2].push(teraflops(&blas, cuda, &mut stitched)?);
    }
    ensure!(stream.read(&stitched[2])? == cuda.clone_dtoh(&plain[2])?, "the products differ");
    for (name, rates) in ["cuMemAlloc", "pages at home", "stitched"].into_iter().zip(rates) {
        let Spread { median, quartiles: [low, high], .. } = Spread::of(&rates);
        println!("{name:<14} {median:.0} TFLOP/s ({low:.0} to {high:.0})");
    }
    Ok(())
}

fn from_driver(stream: &Arc<CudaStream>) -> Result<CudaSlice<bf16>> {
    stream.context().bind_to_thread()?;
    // SAFETY: the slice owns a new allocation of its size, which is written before it is read.
    Ok(unsafe { stream.upgrade_device_ptr(result::malloc_sync(2 * ELEMENTS)?, ELEMENTS) })
}

/// Three matrices in holes of a quarter of one each, and the blocks that keep the holes apart.
fn from_holes(stream: &Stream) -> Result<([Matrix; 3], Vec<Matrix>)> {
    let pair = |_| Ok((stream.alloc::<bf16>(ELEMENTS / 4)?, stream.alloc(ELEMENTS / 4 + 4096)?));
    let (holes, walls): (Vec<_>, Vec<_>) = (0..48).map(pair).collect::<Result<_>>()?;
    drop(holes);
    let stitch = || {
        let before = stream.runtime().stats().pages_moved;
        let matrix = stream.alloc(ELEMENTS)?;
        ensure!(stream.runtime().stats().pages_moved > before, "a matrix was not stitched");
        Ok(matrix)
    };
    Ok(([stitch()?, stitch()?, stitch()?], walls))
}

fn teraflops<M: DevicePtr<bf16> + DevicePtrMut<bf16>>(
    blas: &CudaBlas,
    stream: &CudaStream,
    [a, b, product]: &mut [M; 3],
) -> Result<f64> {
    let side = SIDE as i32;
    let config = GemmConfig {
        transa: CUBLAS_OP_T,
        transb: CUBLAS_OP_N,
        m: side,
        n: side,
        k: side,
        alpha: bf16::ONE,
        lda: side,
        ldb: side,
        beta: bf16::ZERO,
        ldc: side,
    };
    stream.synchronize()?;
    let began = Instant::now();
    for _ in 0..GEMMS_PER_ROUND {
        // SAFETY: each matrix has `SIDE` rows and columns.
        unsafe { blas.gemm(config, a, b, product) }?;
    }
    stream.synchronize()?;
    Ok(2e-12 * (SIDE as f64).powi(3) * f64::from(GEMMS_PER_ROUND) / began.elapsed().as_secs_f64())
}
