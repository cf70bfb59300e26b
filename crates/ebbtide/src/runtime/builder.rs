//! Choosing a backend and opening a runtime on it.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::{HistoryOptions, Runtime};
use crate::backend::Backend;
use crate::backend::cuda::CudaBackend;
use crate::backend::host::HostBackend;
use crate::backend::sim::SimBackend;
use crate::backend::sim::public::Sim;
use crate::engine::Engine;
use crate::{BackendKind, Error, Result, Settings};

/// Configures and opens a [`Runtime`]. `EBBTIDE_CONF` overrides the settings given here.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    backend: BackendKind,
    device: usize,
    context: Option<Arc<CudaContext>>,
    sim: Option<Sim>,
    settings: Settings,
    history: Option<HistoryOptions>,
    bad_setting: Option<Error>,
}

impl Builder {
    /// Chooses the backend.
    pub fn backend(self, backend: BackendKind) -> Self {
        Self { backend, ..self }
    }

    /// Chooses the GPU, by its number among those that this process can see. The default is 0.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: ordinal, ..self }
    }

    /// Runs on the application's own CUDA context.
    pub fn cuda_context(self, context: Arc<CudaContext>) -> Self {
        Self { backend: BackendKind::Cuda, context: Some(context), ..self }
    }

    /// Runs on this simulated device.
    pub fn sim(self, sim: Sim) -> Self {
        Self { backend: BackendKind::Sim, sim: Some(sim), ..self }
    }

    /// Replaces all settings.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Sets one of the [`Settings`]. [`Builder::open`] reports a bad key or value.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        let outcome = self.settings.set(key, value);
        Self { bad_setting: self.bad_setting.or(outcome.err()), ..self }
    }

    /// Sets the most that all pools together may reserve, such as `70GiB`.
    pub fn limit(self, size: &str) -> Self {
        self.set("limit", size)
    }

    /// Records history from the start.
    pub fn history(self, options: HistoryOptions) -> Self {
        Self { history: Some(options), ..self }
    }

    /// Opens the runtime.
    #[track_caller]
    pub fn open(self) -> Result<Runtime> {
        if let Some(error) = self.bad_setting {
            return Err(error);
        }
        let settings = self.settings.clone().under_env()?;
        let (backend, backend_reason) = self.open_backend()?;
        let runtime = Runtime { engine: Engine::open(backend, backend_reason, settings)? };
        runtime.record_history(self.history);
        runtime.reserve(runtime.settings().reserve)?;
        Ok(runtime)
    }

    fn open_backend(&self) -> Result<(Arc<dyn Backend>, String)> {
        let cuda = || match &self.context {
            Some(context) => CudaBackend::from_context(context.clone()),
            None => CudaBackend::open(self.device),
        };
        let backend: Arc<dyn Backend> = match self.backend {
            BackendKind::Cuda => Arc::new(cuda()?),
            BackendKind::Host => Arc::new(HostBackend::open()?),
            BackendKind::Sim => Arc::new(SimBackend::open(self.sim.clone().unwrap_or_default())?),
            // A GPU that is there but will not open is an error, not a reason to run without it.
            BackendKind::Auto => {
                return Ok(match crate::cuda::why_no_gpu()? {
                    Some(reason) => (Arc::new(HostBackend::open()?), reason),
                    None => {
                        let count = crate::cuda::device_count()?;
                        (Arc::new(cuda()?), format!("CUDA sees {count} GPU(s)"))
                    }
                });
            }
        };
        Ok((backend, "it was asked for".into()))
    }
}
