//! What an out-of-memory error says.

use std::fmt;

use crate::{Stats, Usage};

/// A request that did not fit, and where the memory is instead.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What was asked for.
    pub requested_bytes: u64,
    /// The pool that was asked.
    pub pool: String,
    /// That pool's cap.
    pub pool_cap: Option<u64>,
    /// The runtime's limit.
    pub limit: Option<u64>,
    /// What is live, pending and free, in all pools.
    pub stats: Stats,
    /// What the device has left.
    pub device_free_bytes: u64,
    /// What libraries and other processes hold on the device.
    pub outside_bytes: u64,
    /// The tags and call sites that hold the most, largest first.
    pub largest: Vec<Usage>,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out of memory: {} asked of pool {:?}", Size(self.requested_bytes), self.pool)?;
        if let Some(cap) = self.pool_cap {
            write!(f, ", whose cap is {}", Size(cap))?;
        }
        let Stats { live_bytes, pending_bytes, free_bytes, reserved_bytes, .. } = self.stats;
        write!(f, "\n  reserved {}", Size(reserved_bytes))?;
        if let Some(limit) = self.limit {
            write!(f, " under a limit of {}", Size(limit))?;
        }
        let [live, pending, free] = [live_bytes, pending_bytes, free_bytes].map(Size);
        write!(f, ": {live} live, {pending} pending on other streams, {free} free")?;
        let [outside, left] = [self.outside_bytes, self.device_free_bytes].map(Size);
        write!(f, "\n  device: {outside} outside the allocator, {left} left")?;
        for Usage { tag, site, bytes, buffers, .. } in &self.largest {
            let plural = if *buffers == 1 { "" } else { "s" };
            write!(f, "\n  {} in {buffers} buffer{plural} from {site}", Size(*bytes))?;
            if !tag.is_empty() {
                write!(f, " ({tag})")?;
            }
        }
        Ok(())
    }
}

/// A byte count as a person reads it.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.checked_ilog(1024).unwrap_or(0);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let digits = if power == 0 { 0 } else { 2 };
        f.pad(&format!("{:.digits$} {unit}", self.0 as f64 / 1024f64.powi(power as i32)))
    }
}
