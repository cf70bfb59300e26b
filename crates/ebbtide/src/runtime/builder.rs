//! Choosing a backend and opening a runtime on it.

use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc};

use cudarc::driver::CudaContext;
use ebbtide_core::{Heap, Policy, Rounding};

use super::{HistoryOptions, Runtime, Shared, State, StateLock};
use crate::account::Ledger;
use crate::backend::Backend;
use crate::backend::cuda::CudaBackend;
use crate::backend::host::HostBackend;
use crate::backend::sim::SimBackend;
use crate::sim::Sim;
use crate::{BackendKind, Error, Result, Settings};

/// Addresses reserved for each byte of the device. Moved pages need new ones while their old ones
/// wait to be unmapped.
const ADDRESSES_PER_BYTE: u64 = 16;
/// With less address space than this, a runtime's threads would fail to start.
const FEWEST_ADDRESSES: u64 = 256 << 20;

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
        let device = backend.device();
        tracing::info!(backend = %device.backend, device = device.name, backend_reason, "opening");
        let policy = Policy {
            granularity: device.granularity,
            page_size: settings.page_size.map(|bytes| {
                bytes.min(device.total_bytes).max(1).next_multiple_of(device.granularity)
            }),
            limit: settings.limit.unwrap_or(u64::MAX).min(device.total_bytes),
            pending_budget: settings.pending_budget.unwrap_or(u64::MAX),
        };
        let addresses = reserve_addresses(&*backend, policy.limit)?;
        let (stop, stopped) = mpsc::channel();
        let shared = Arc::new(Shared {
            state: StateLock::new(State::new(Heap::new(addresses.clone(), policy))),
            rounding: Rounding {
                multiple: settings.round_to,
                divisions: settings.roundup_power2_divisions,
            },
            ledger: Ledger::new(&*backend),
            communicators: Default::default(),
            any_failure: false.into(),
            backtraces: false.into(),
            hooks: Mutex::default(),
            _idle_release: stop,
            backend,
            settings,
            addresses,
            backend_reason,
        });
        if let Some(period) = shared.settings.idle_release {
            Shared::start_idle_release(&shared, period, stopped)?;
        }
        let runtime = Runtime { shared };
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

/// Settles for fewer addresses where the process is short of them. The heap can hold `capacity`.
fn reserve_addresses(backend: &dyn Backend, capacity: u64) -> Result<Range<u64>> {
    // Ranks open at once, and each must see what the others have taken.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let device = backend.device();
    let mut bytes = device.total_bytes.saturating_mul(ADDRESSES_PER_BYTE);
    // A simulated device's addresses are only numbers.
    if let Some(left) = addresses_left().filter(|_| device.backend != BackendKind::Sim) {
        let shortage = format!("`ulimit -v` leaves {} MiB of address space", left >> 20);
        if left < FEWEST_ADDRESSES {
            let message = format!("{shortage}; a runtime needs {} MiB", FEWEST_ADDRESSES >> 20);
            return Err(Error::Driver { call: "mmap", code: libc::ENOMEM, message });
        }
        // Threads, `malloc` and other runtimes need theirs, so over half is only for a full heap.
        let full = if capacity <= left - left / 8 { capacity } else { 0 };
        bytes = bytes.min(full.max(left / 2));
        if bytes < capacity {
            tracing::warn!("{shortage}, so this runtime can hold only {} MiB", bytes >> 20);
        }
    }
    let mut pages = (bytes / device.granularity).max(1);
    loop {
        let bytes = pages * device.granularity;
        match backend.reserve_addresses(bytes) {
            Ok(start) => return Ok(start..start + bytes),
            Err(error) if bytes <= device.total_bytes / 4 || pages == 1 => return Err(error),
            Err(_) => pages /= 2,
        }
    }
}

/// What `ulimit -v` still allows this process, if it is set.
fn addresses_left() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is valid for the call to write.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    if limit.rlim_cur == libc::RLIM_INFINITY {
        return None;
    }
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"))?;
    Some(limit.rlim_cur.saturating_sub(crate::parse_size(size).ok()?))
}
