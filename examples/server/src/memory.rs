//! Chooses a rank's device and allocator, and reports their use.

use anyhow::{Result, bail};
use candle_core::Device;
use ebbtide::{BackendKind, Runtime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Allocator {
    /// ebbtide's allocator
    #[default]
    Ebbtide,
    /// The driver's pool, as candle leaves it
    Driver,
    /// The driver's pool, told to keep its memory between steps
    DriverKeep,
}

#[derive(Serialize, Deserialize)]
pub struct RankReport {
    pub rank: usize,
    pub pid: u32,
    pub cache_bytes: u64,
    pub allocator: Usage,
}

#[derive(Serialize, Deserialize)]
pub struct Usage {
    name: Allocator,
    live_bytes: u64,
    reserved_bytes: u64,
    peak_live_bytes: u64,
    peak_reserved_bytes: u64,
}

pub struct Memory {
    runtime: Runtime,
    device: Device,
    #[cfg(feature = "cuda")]
    pool: Option<driver::Pool>,
}

impl Memory {
    pub fn open(runtime: &Runtime, allocator: Allocator) -> Result<Self> {
        match runtime.device().backend {
            BackendKind::Host if allocator == Allocator::Ebbtide => Ok(Self {
                runtime: runtime.clone(),
                device: Device::Cpu,
                #[cfg(feature = "cuda")]
                pool: None,
            }),
            BackendKind::Host => bail!("--allocator applies only to CUDA"),
            #[cfg(feature = "cuda")]
            BackendKind::Cuda => {
                let device = Device::new_cuda_with_stream(runtime.device().ordinal)?;
                // SAFETY: candle uses its one stream only, and collectives are ordered with it.
                unsafe { device.as_cuda_device()?.disable_event_tracking() };
                ebbtide_candle::allocator::install(&device, runtime)?;
                let pool = driver::Pool::take_over(runtime, allocator)?;
                Ok(Self { runtime: runtime.clone(), device, pool })
            }
            BackendKind::Sim => bail!("the sim backend holds no bytes, so it cannot run a model"),
            other => bail!("this build cannot use the {other} backend; add `--features cuda`"),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn usage(&self) -> Result<Usage> {
        #[cfg(feature = "cuda")]
        if let Some(pool) = &self.pool {
            return pool.usage();
        }
        let stats = self.runtime.stats();
        Ok(Usage {
            name: Allocator::Ebbtide,
            live_bytes: stats.live_bytes,
            reserved_bytes: stats.reserved_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
        })
    }

    /// Gives idle memory back to the device.
    pub fn trim(&self) -> Result<()> {
        self.runtime.synchronize()?;
        self.runtime.trim()?;
        #[cfg(feature = "cuda")]
        if let Some(pool) = &self.pool {
            self.device.synchronize()?;
            pool.trim()?;
        }
        Ok(())
    }

    /// Adds the allocator's own account of a failure, of which candle sees only a code.
    pub fn explain(error: anyhow::Error) -> anyhow::Error {
        #[cfg(feature = "cuda")]
        if let Some(cause) = ebbtide_candle::allocator::take_last_failure() {
            return error.context(cause);
        }
        error
    }
}

/// The baseline: where candle's tensors live without ebbtide.
#[cfg(feature = "cuda")]
mod driver {
    use anyhow::Result;
    use ebbtide::Runtime;
    use ebbtide::cudarc::driver::result::{device, mem_pool};
    use ebbtide::cudarc::driver::sys::{CUmemPool_attribute as Attribute, CUmemoryPool};

    use super::{Allocator, Usage};

    pub struct Pool {
        handle: CUmemoryPool,
        name: Allocator,
    }

    impl Pool {
        pub fn take_over(runtime: &Runtime, name: Allocator) -> Result<Option<Self>> {
            if name == Allocator::Ebbtide {
                return Ok(None);
            }
            ebbtide_candle::allocator::bypass(true);
            // SAFETY: the runtime's context keeps the device valid.
            let handle = unsafe { device::get_mem_pool(runtime.cuda_context()?.cu_device()) }?;
            if name == Allocator::DriverKeep {
                let (attribute, mut all) = (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
                // SAFETY: the pool is the device's own, and this attribute is a u64.
                unsafe { mem_pool::set_attribute(handle, attribute, (&raw mut all).cast()) }?;
            }
            Ok(Some(Self { handle, name }))
        }

        pub fn usage(&self) -> Result<Usage> {
            let read = |attribute| {
                let mut bytes = 0u64;
                // SAFETY: the pool is the device's own, and each attribute below is a u64.
                unsafe { mem_pool::get_attribute(self.handle, attribute, (&raw mut bytes).cast()) }
                    .map(|()| bytes)
            };
            Ok(Usage {
                name: self.name,
                live_bytes: read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
                reserved_bytes: read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
                peak_live_bytes: read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
                peak_reserved_bytes: read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
            })
        }

        pub fn trim(&self) -> Result<()> {
            // SAFETY: the pool is the device's own.
            Ok(unsafe { mem_pool::trim_to(self.handle, 0) }?)
        }
    }
}
