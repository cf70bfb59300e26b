//! Times swaps of a cache's blocks beside the driver's own copies, a decode loop beside those swaps,
//! and a warm pinned allocation.

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use ebbtide::cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async};
use ebbtide::{BackendKind, Buffer, HostBuffer, Runtime, Stream, parse_size};
use ebbtide_benches::spread::Spread;

const ROUNDS: usize = 15;
/// Half of them are decoded, and every second one of the rest is swapped.
const BLOCKS: usize = 1024;
const DECODE_STEPS: usize = 20;
const PINNED_CALLS: u32 = 100_000;

#[derive(Parser)]
struct Options {
    /// The size of a block. Llama 3.1 8B keeps 2 MiB for 16 tokens.
    #[arg(long, default_value = "2MiB", value_parser = parse_size)]
    block: u64,
    /// `host` only shows that it runs.
    #[arg(long, default_value = "cuda")]
    backend: BackendKind,
}

struct Scene {
    compute: Stream,
    copies: Stream,
    cache: Buffer<u8>,
    host: HostBuffer<u8>,
    block: usize,
    /// Each swapped block and its place on the host.
    pairs: Vec<(usize, usize)>,
}

impl Scene {
    fn swap_out(&mut self) -> Result<()> {
        self.copies.download_blocks(&self.cache, &mut self.host, self.block, &self.pairs)?;
        Ok(())
    }

    fn swap_in(&mut self) -> Result<()> {
        let pairs: Vec<_> = self.pairs.iter().map(|&(block, slot)| (slot, block)).collect();
        Ok(self.copies.upload_blocks(&self.host, &mut self.cache, self.block, &pairs)?)
    }

    /// The same bytes in one call of the driver's, which is the most that the link can do.
    fn raw(&mut self, to_host: bool) -> Result<()> {
        let cuda = self.copies.cuda_stream()?;
        cuda.context().bind_to_thread()?;
        let (device, host) = (self.cache.address(), self.host.get_mut(..)?);
        // SAFETY: both are idle and large enough, and the stream is drained before either is used.
        unsafe {
            match to_host {
                true => memcpy_dtoh_async(host, device, cuda.cu_stream()),
                false => memcpy_htod_async(device, host, cuda.cu_stream()),
            }
        }?;
        Ok(self.copies.synchronize()?)
    }

    fn gigabytes_per_second(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<f64> {
        self.compute.runtime().synchronize()?;
        let began = Instant::now();
        work(self)?;
        self.copies.synchronize()?;
        Ok(self.host.len() as f64 / 1e9 / began.elapsed().as_secs_f64())
    }

    /// A step writes all the decoded blocks, so like attention it is bound by the device's memory.
    fn decode_microseconds(&mut self, while_swapping: bool) -> Result<f64> {
        self.compute.runtime().synchronize()?;
        let (began, decoded) = (Instant::now(), BLOCKS / 2 * self.block);
        for step in 0..DECODE_STEPS {
            self.compute.fill(&mut self.cache.slice_mut(..decoded)?.cast_mut::<u32>()?, 1)?;
            if while_swapping && step == 0 {
                self.swap_out()?;
                self.swap_in()?;
            }
        }
        self.compute.synchronize()?;
        Ok(began.elapsed().as_secs_f64() * 1e6 / DECODE_STEPS as f64)
    }
}

fn pinned_nanoseconds(runtime: &Runtime) -> Result<f64> {
    let began = Instant::now();
    (0..PINNED_CALLS).try_for_each(|_| runtime.pinned::<u8>(1 << 20).map(drop))?;
    Ok(began.elapsed().as_secs_f64() * 1e9 / f64::from(PINNED_CALLS))
}

fn main() -> Result<()> {
    let Options { block, backend } = Options::parse();
    let (runtime, block) = (Runtime::builder().backend(backend).open()?, block as usize);
    let (compute, copies) = (runtime.stream()?, runtime.stream()?);
    let pairs: Vec<_> = (BLOCKS / 2..BLOCKS).step_by(2).zip(0..).collect();
    let (cache, host) = (compute.alloc(BLOCKS * block)?, runtime.pinned(pairs.len() * block)?);
    let mut scene = Scene { compute, copies, cache, host, block, pairs };

    type Measure = fn(&mut Scene) -> Result<f64>;
    let mut rows: Vec<(&str, Measure)> = vec![
        ("swap out, GB/s", |scene| scene.gigabytes_per_second(Scene::swap_out)),
        ("swap in, GB/s", |scene| scene.gigabytes_per_second(Scene::swap_in)),
        ("decode step alone, µs", |scene| scene.decode_microseconds(false)),
        ("decode step beside swaps, µs", |scene| scene.decode_microseconds(true)),
        ("pinned allocation and drop, ns", |scene| pinned_nanoseconds(scene.compute.runtime())),
    ];
    if runtime.device().backend == BackendKind::Cuda {
        rows.push(("one raw copy out, GB/s", |scene| scene.gigabytes_per_second(|s| s.raw(true))));
        rows.push(("one raw copy in, GB/s", |scene| scene.gigabytes_per_second(|s| s.raw(false))));
    }
    let mut samples = vec![Vec::new(); rows.len()];
    for _ in 0..ROUNDS {
        for ((_, measure), samples) in rows.iter().zip(&mut samples) {
            samples.push(measure(&mut scene)?);
        }
    }
    println!("{}", runtime.device().name);
    for ((name, _), samples) in rows.iter().zip(samples) {
        let Spread { median, quartiles: [low, high], .. } = Spread::of(&samples);
        println!("{name:<32} {median:.1} ({low:.1} to {high:.1})");
    }
    Ok(())
}
