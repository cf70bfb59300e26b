//! A candle program that knows nothing of ebbtide, to run with and without the preload library.
//! Each thread computes on its per-thread stream.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::Instant;

use candle_core::{D, Device, Result, Tensor};

const THREADS: usize = 8;
const REQUESTS: usize = 40;
const WIDTH: usize = 1024;

/// The same values in every run, between -1 and 1.
fn pattern(rows: usize, seed: usize, device: &Device) -> Result<Tensor> {
    let steps = Tensor::arange(0f32, (rows * WIDTH) as f32, device)?;
    steps.affine(0.37, seed as f64)?.sin()?.reshape((rows, WIDTH))
}

fn layer(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let scores = (x.matmul(&x.t()?)? / WIDTH as f64)?.exp()?;
    let attention = scores.broadcast_div(&scores.sum_keepdim(D::Minus1)?)?;
    (x + attention.matmul(x)?.matmul(weights)?.silu()?)?.sin()
}

/// Returns a hash of every bit of the results.
fn serve(thread: usize) -> Result<u64> {
    // A device has one cuBLAS workspace, which two streams cannot share.
    let (device, mut hasher) = (Device::new_cuda(0)?, DefaultHasher::new());
    let layers: Vec<_> = (0..8).map(|n| pattern(WIDTH, n, &device)).collect::<Result<_>>()?;
    for request in thread * REQUESTS..(thread + 1) * REQUESTS {
        let prompt = pattern(16 + request * 613 % 1500, request, &device)?;
        let output = layers.iter().try_fold(prompt, |x, weights| layer(&x, weights))?;
        for value in output.sum(0)?.to_vec1::<f32>()? {
            assert!(value.is_finite());
            value.to_bits().hash(&mut hasher);
        }
    }
    Ok(hasher.finish())
}

fn main() -> Result<()> {
    let in_turn: Vec<_> = (0..THREADS).map(serve).collect::<Result<_>>()?;
    let began = Instant::now();
    let threads: Vec<_> = (0..THREADS).map(|number| thread::spawn(move || serve(number))).collect();
    let at_once: Vec<_> =
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<_>>()?;
    println!("{:.2?} for {at_once:x?}", began.elapsed());
    assert_eq!(at_once, in_turn);
    Ok(())
}
