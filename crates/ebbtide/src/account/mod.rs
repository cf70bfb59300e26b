//! One report that says where all of the process's device memory is.

mod report;

pub use self::report::{Account, AccountLine, Budget};
use crate::{AccountBasis, Result, Runtime};

impl Runtime {
    /// Splits the process's device memory by what holds it. It never waits for the device.
    ///
    /// # Errors
    ///
    /// If the driver cannot be asked.
    pub fn account(&self) -> Result<Account> {
        let stats = self.stats();
        let mut lines = Vec::new();
        let mut add = |name: &str, bytes, exact| {
            let name = name.to_owned();
            lines.push(AccountLine { name, bytes, exact });
        };
        add("live", stats.live_bytes, true);
        add("pending", stats.pending_bytes, true);
        add("cached", stats.free_bytes, true);

        let mut basis = AccountBasis::Allocator;
        if let Some(meter) = self.engine.backend.meter() {
            let (reading, charges) = meter.statement()?;
            let elsewhere = reading.pages.saturating_sub(stats.reserved_bytes);
            if elsewhere > 0 {
                add("other runtimes", elsewhere, true);
            }
            let mut unattributed = reading.outside;
            for (name, bytes) in charges {
                add(&name, bytes, false);
                unattributed -= bytes;
            }
            add("driver's pool", reading.driver_pool, true);
            add("unattributed", unattributed, false);
            basis = meter.basis();
        }

        let process_bytes = lines.iter().map(|line| line.bytes).sum();
        let device_free_bytes = self.engine.backend.free_bytes()?;
        let taken = self.device().total_bytes.saturating_sub(device_free_bytes);
        Ok(Account {
            lines,
            process_bytes,
            others_bytes: taken.saturating_sub(process_bytes),
            device_free_bytes,
            basis,
        })
    }

    /// Runs `work`, and charges the device memory that it takes or frees outside the allocator to
    /// the account's line `name`. Wrap a library's set-up and first calls in it.
    ///
    /// Scopes may nest; the innermost pays. What another thread takes meanwhile is charged too.
    /// Memory freed outside every scope comes off the unattributed line first, and then off the last
    /// names. After 256 names, new ones share a line.
    ///
    /// On CUDA it asks NVML twice, so keep it off the hot path. Elsewhere it only runs `work`.
    ///
    /// ```no_run
    /// use ebbtide::cudarc::cublas::CudaBlas;
    ///
    /// let runtime = ebbtide::Runtime::builder().open()?;
    /// let stream = runtime.stream()?.cuda_stream()?.clone();
    /// let blas = runtime.charge("cuBLAS", || CudaBlas::new(stream))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn charge<R>(&self, name: &str, work: impl FnOnce() -> R) -> R {
        self.engine.charge(name, work)
    }

    /// How much a KV cache, or any other long-lived allocation, may safely take.
    ///
    /// Load the weights, call [`Runtime::reset_peaks`], run the largest batch once, and then ask:
    /// the budget leaves room for that batch again, and the `headroom` setting for other
    /// libraries.
    ///
    /// # Errors
    ///
    /// If the driver cannot be asked.
    pub fn budget(&self) -> Result<Budget> {
        let (stats, settings) = (self.stats(), self.settings());
        let reachable = self.engine.backend.free_bytes()? + stats.reserved_bytes;
        let limit = self.engine.limit().unwrap_or(u64::MAX);
        let ceiling = reachable.saturating_sub(settings.headroom).min(limit);
        let taken = self.engine.taken_bytes();
        let available_bytes = (ceiling - ceiling % self.device().granularity).saturating_sub(taken);
        let transient_bytes = stats.peak_live_bytes.saturating_sub(stats.live_bytes);
        // The cache and the batch may lie in different pools, which share no page.
        let page = settings.page_size.unwrap_or(1).next_multiple_of(self.device().granularity);
        let bytes = available_bytes.saturating_sub(transient_bytes);
        Ok(Budget { bytes: bytes - bytes % page, available_bytes, transient_bytes })
    }
}
