//! Checking contents in stream order, on the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbtide::cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg, result};
use ebbtide::cudarc::nvrtc::Ptx;
use ebbtide::{BackendKind, Result, Runtime, Stream, View};

use super::eventually;

pub enum Verifier {
    /// The access is all there is, and the race checker judges it.
    Sim,
    Host(Arc<AtomicU64>),
    Cuda {
        context: Arc<CudaContext>,
        kernel: CudaFunction,
        /// Memory of the driver's, so that no figure of the allocator's includes it.
        counter: u64,
    },
}

impl Verifier {
    pub fn new(backend: BackendKind, device: usize) -> Self {
        if backend == BackendKind::Sim {
            return Self::Sim;
        }
        let runtime = Runtime::builder().backend(backend).device(device).open().unwrap();
        let verifier = match runtime.cuda_context() {
            Ok(context) => Self::load(context.clone()),
            Err(_) => Self::Host(Arc::default()),
        };
        verifier.prove_itself(&runtime).unwrap();
        verifier
    }

    fn load(context: Arc<CudaContext>) -> Self {
        let module = context.load_module(Ptx::from_src(include_str!("count_wrong.ptx")));
        let kernel = module.unwrap().load_function("count_wrong").unwrap();
        // SAFETY: the context is current, and the memory is set before it is read.
        let counter = unsafe { result::malloc_sync(8) }.unwrap();
        let verifier = Self::Cuda { context, kernel, counter };
        verifier.wrong_elements();
        verifier
    }

    /// Also runs each kernel once, since a first launch can block behind a held stream.
    fn prove_itself(&self, runtime: &Runtime) -> Result<()> {
        let stream = runtime.stream()?;
        let (mut from, mut to) = (stream.alloc(100_000)?, stream.alloc(100_000)?);
        stream.fill(&mut from, 1)?;
        stream.fill(&mut from.slice_mut(99_997..)?, 2)?;
        stream.copy(&from, &mut to)?;
        self.expect(&stream, to.slice(..)?, 1)?;
        assert_eq!(self.wrong_elements(), 3);
        Ok(())
    }

    pub fn expect(&self, stream: &Stream, data: View<u32>, value: u32) -> Result<()> {
        let (access, len) = (data.read_on(stream)?, data.len());
        match self {
            Self::Sim => Ok(()),
            Self::Host(wrong) => {
                let (wrong, address) = (wrong.clone(), access.address());
                let kernel = move || {
                    // SAFETY: the access covers these elements.
                    let words = unsafe { std::slice::from_raw_parts(address as *const u32, len) };
                    // One memcmp, which is fast without optimisation.
                    if len > 0 && (words[0] != value || words[1..] != words[..len - 1]) {
                        let count = words.iter().filter(|&&word| word != value).count();
                        wrong.fetch_add(count as u64, Relaxed);
                    }
                };
                // SAFETY: the kernel only reads, and the access is alive.
                unsafe { stream.enqueue(kernel) }
            }
            Self::Cuda { kernel, counter, .. } => {
                let config = LaunchConfig {
                    grid_dim: (len.div_ceil(4096).clamp(1, 1024) as u32, 1, 1),
                    block_dim: (256, 1, 1),
                    shared_mem_bytes: 0,
                };
                let len = len as u64;
                let mut launch = stream.cuda_stream()?.launch_builder(kernel);
                launch.arg(&access).arg(&len).arg(&value).arg(counter);
                // SAFETY: the arguments match the kernel, which reads only what the access covers.
                unsafe { launch.launch(config) }.unwrap();
                Ok(())
            }
        }
    }

    /// Waits for every check, then returns the count and resets it.
    pub fn wrong_elements(&self) -> u64 {
        match self {
            Self::Sim => 0,
            Self::Host(wrong) => {
                eventually("every check has run", || Ok(Arc::strong_count(wrong) == 1)).unwrap();
                wrong.swap(0, Relaxed)
            }
            Self::Cuda { context, counter, .. } => {
                let mut wrong = [0u64];
                context.synchronize().unwrap();
                // SAFETY: the counter is 8 bytes long, and no kernel is running.
                unsafe {
                    result::memcpy_dtoh_sync(&mut wrong, *counter).unwrap();
                    result::memset_d8_sync(*counter, 0, 8).unwrap();
                }
                context.synchronize().unwrap();
                wrong[0]
            }
        }
    }
}
