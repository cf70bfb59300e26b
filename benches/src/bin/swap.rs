//! Times swaps of a cache's blocks beside the driver's own copies, a decode loop beside those swaps,
//! and pinned allocations beside PyTorch's.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ebbtide::cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async};
use ebbtide::{BackendKind, Buffer, HostBuffer, Runtime, Stream, parse_size};
use ebbtide_benches::spread::Spread;

const ROUNDS: usize = 31;
/// Half of them are decoded, and every second one of the rest is swapped.
const BLOCKS: usize = 1024;
/// On an H100 they last about as long as one swap out and in.
const DECODE_STEPS: usize = 64;
const PINNED_CALLS: u32 = 100_000;
const PINNED_BYTES: usize = 1 << 20;
/// 129.5 MiB.
const AWKWARD_BYTES: usize = 259 << 19;

#[derive(Parser)]
struct Options {
    /// The size of a block. Llama 3.1 8B keeps 2 MiB for 16 tokens.
    #[arg(long, default_value = "2MiB", value_parser = parse_size)]
    block: u64,
    /// `host` only shows that it runs.
    #[arg(long, default_value = "cuda")]
    backend: BackendKind,
    /// The folder that benches/peers/build.sh filled, to measure PyTorch's pinned memory too.
    #[arg(long, value_name = "FOLDER")]
    peers: Option<PathBuf>,
}

/// `peers/pytorch_pinned.cpp`.
#[derive(Clone, Copy)]
struct PytorchPinned(extern "C" fn(bytes: usize, times: u32) -> u64);

impl PytorchPinned {
    fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("libpeer_pytorch_pinned.so");
        // SAFETY: the library's initialisers have no preconditions.
        let library = unsafe { libloading::Library::new(&path) };
        let library = library.with_context(|| format!("cannot load {}", path.display()))?;
        // SAFETY: that is the function's type, and the library is never unloaded.
        Ok(Self(*unsafe { Box::leak(Box::new(library)).get("allocate_and_free") }?))
    }

    fn allocate_and_free(self, bytes: usize, times: u32) -> Result<u64> {
        let held = self.0(bytes, times);
        ensure!(held > 0, "PyTorch could not allocate {bytes} bytes");
        Ok(held)
    }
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

    fn swap_out_and_in(&mut self) -> Result<()> {
        self.swap_out()?;
        self.swap_in()
    }

    /// As many bytes in one call of the driver's, which is the most that the link can do.
    fn raw(&mut self, to_host: bool) -> Result<()> {
        let cuda = self.copies.cuda_stream()?;
        cuda.context().bind_to_thread()?;
        let device = self.cache.address() + (BLOCKS / 2 * self.block) as u64;
        let host = self.host.get_mut(..)?;
        // SAFETY: both are large enough, only this stream uses them, and each measurement drains it.
        Ok(unsafe {
            match to_host {
                true => memcpy_dtoh_async(host, device, cuda.cu_stream()),
                false => memcpy_htod_async(device, host, cuda.cu_stream()),
            }
        }?)
    }

    fn gigabytes_per_second(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<f64> {
        self.compute.runtime().synchronize()?;
        let began = Instant::now();
        work(self)?;
        self.copies.synchronize()?;
        Ok(self.host.len() as f64 / 1e9 / began.elapsed().as_secs_f64())
    }

    fn host_microseconds(&mut self) -> Result<f64> {
        self.compute.runtime().synchronize()?;
        let began = Instant::now();
        self.swap_out()?;
        Ok(began.elapsed().as_secs_f64() * 1e6)
    }

    /// A step writes all the decoded blocks, so like attention it is bound by the device's memory.
    /// The copies are queued once `lead` steps are.
    fn decode_microseconds(
        &mut self,
        lead: usize,
        copy: fn(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        self.compute.runtime().synchronize()?;
        let (began, decoded) = (Instant::now(), BLOCKS / 2 * self.block);
        for step in 1..=DECODE_STEPS {
            self.compute.fill(&mut self.cache.slice_mut(..decoded)?.cast_mut::<u32>()?, 1)?;
            if step == lead {
                copy(self)?;
            }
        }
        self.compute.synchronize()?;
        let elapsed = began.elapsed();
        self.copies.synchronize()?;
        Ok(elapsed.as_secs_f64() * 1e6 / DECODE_STEPS as f64)
    }
}

/// Returns the pinned bytes that are then held.
fn allocate_and_free(runtime: &Runtime, bytes: usize, times: u32) -> Result<u64> {
    (0..times).try_for_each(|_| runtime.pinned::<u8>(bytes).map(drop))?;
    Ok(runtime.stats().host_reserved_bytes)
}

fn pinned_nanoseconds(allocate_and_free: impl Fn(usize, u32) -> Result<u64>) -> Result<f64> {
    allocate_and_free(PINNED_BYTES, 1)?;
    let began = Instant::now();
    allocate_and_free(PINNED_BYTES, PINNED_CALLS)?;
    Ok(began.elapsed().as_secs_f64() * 1e9 / f64::from(PINNED_CALLS))
}

fn main() -> Result<()> {
    let Options { block, backend, peers } = Options::parse();
    let pytorch = peers.as_deref().map(PytorchPinned::load).transpose()?;
    let (runtime, block) = (Runtime::builder().backend(backend).open()?, block as usize);
    println!("{}", runtime.device().name);
    println!("129.5 MiB pins {} MiB", allocate_and_free(&runtime, AWKWARD_BYTES, 1)? >> 20);
    if let Some(pytorch) = pytorch {
        println!("in PyTorch, {} MiB", pytorch.allocate_and_free(AWKWARD_BYTES, 1)? >> 20);
    }
    let (compute, copies) = (runtime.stream()?, runtime.stream()?);
    let pairs: Vec<_> = (BLOCKS / 2..BLOCKS).step_by(2).zip(0..).collect();
    let (cache, host) = (compute.alloc(BLOCKS * block)?, runtime.pinned(pairs.len() * block)?);
    let mut scene = Scene { compute, copies, cache, host, block, pairs };

    type Measure<'a> = &'a dyn Fn(&mut Scene) -> Result<f64>;
    let ours = |_: &mut Scene| pinned_nanoseconds(|b, times| allocate_and_free(&runtime, b, times));
    let theirs = pytorch
        .map(|it| move |_: &mut Scene| pinned_nanoseconds(|b, n| it.allocate_and_free(b, n)));
    let mut rows: Vec<(&str, Measure)> = vec![
        ("swap out, GB/s", &|scene| scene.gigabytes_per_second(Scene::swap_out)),
        ("swap in, GB/s", &|scene| scene.gigabytes_per_second(Scene::swap_in)),
        ("the host's time in a swap, µs", &Scene::host_microseconds),
        ("decode step alone, µs", &|scene| scene.decode_microseconds(1, |_| Ok(()))),
        ("decode step beside swaps, µs", &|scene| {
            scene.decode_microseconds(1, Scene::swap_out_and_in)
        }),
        ("the same, 8 steps ahead, µs", &|scene| {
            scene.decode_microseconds(8, Scene::swap_out_and_in)
        }),
        ("pinned allocation and drop, ns", &ours),
    ];
    rows.extend(theirs.as_ref().map(|theirs| ("the same in PyTorch, ns", theirs as Measure)));
    if runtime.device().backend == BackendKind::Cuda {
        rows.push(("one raw copy out, GB/s", &|scene| scene.gigabytes_per_second(|s| s.raw(true))));
        rows.push(("one raw copy in, GB/s", &|scene| scene.gigabytes_per_second(|s| s.raw(false))));
        rows.push(("decode step beside those two, µs", &|scene| {
            scene.decode_microseconds(1, |s| s.raw(true).and_then(|()| s.raw(false)))
        }));
    }
    let mut samples = vec![Vec::new(); rows.len()];
    for _ in 0..ROUNDS {
        for ((_, measure), samples) in rows.iter().zip(&mut samples) {
            samples.push(measure(&mut scene)?);
        }
    }
    for ((name, _), samples) in rows.iter().zip(samples) {
        let Spread { median, quartiles: [low, high], .. } = Spread::of(&samples);
        println!("{name:<32} {median:.1} ({low:.1} to {high:.1})");
    }
    Ok(())
}
