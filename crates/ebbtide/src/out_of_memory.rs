//! What the application is told of a request that does not fit.

use std::fmt;

use crate::{PressureCause, Stats, Trimmed, Usage};

/// A request that will fail unless something is dropped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pressure {
    /// The pool that was asked.
    pub pool: String,
    /// What stands in the way.
    pub cause: PressureCause,
    /// What it needs, after rounding.
    pub requested_bytes: u64,
    /// About how much must go. More may have to, since only whole pages can move.
    pub shortfall_bytes: u64,
}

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
    /// What holds the bytes that are not live.
    pub(crate) kept: Trimmed,
    /// The request was for pinned host memory.
    pub(crate) on_host: bool,
}

impl OutOfMemory {
    pub(crate) fn on_host(requested_bytes: u64, cap: u64, stats: Stats) -> Self {
        Self {
            requested_bytes,
            pool: "pinned host memory".into(),
            pool_cap: Some(cap),
            limit: None,
            stats,
            device_free_bytes: 0,
            outside_bytes: 0,
            largest: Vec::new(),
            kept: Trimmed::default(),
            on_host: true,
        }
    }

    fn explain_free_bytes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reasons = [
            (
                self.kept.fragmented_bytes,
                "share pages with buffers in use; a smaller `page_size` strands less",
            ),
            (self.kept.unfinished_bytes, "wait for work that has not finished"),
            (self.kept.pinned_bytes, "belong to graph or registered pools"),
            (self.kept.reservation_bytes, "are kept for pools' reservations"),
        ];
        let mut reasons = reasons.iter().filter(|(bytes, _)| *bytes > 0);
        reasons.try_for_each(|&(bytes, why)| write!(f, "\n  {} of those {why}", Size(bytes)))
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out of memory: {} asked of pool {:?}", Size(self.requested_bytes), self.pool)?;
        if let Some(cap) = self.pool_cap {
            write!(f, ", whose cap is {}", Size(cap))?;
        }
        if self.on_host {
            let [held, live] =
                [self.stats.host_reserved_bytes, self.stats.host_live_bytes].map(Size);
            return write!(f, " (the `host_limit` setting)\n  reserved {held}: {live} live");
        }
        let Stats { live_bytes, pending_bytes, free_bytes, reserved_bytes, .. } = self.stats;
        write!(f, "\n  reserved {}", Size(reserved_bytes))?;
        if let Some(limit) = self.limit {
            write!(f, " under a limit of {}", Size(limit))?;
        }
        let [live, pending, free] = [live_bytes, pending_bytes, free_bytes].map(Size);
        write!(f, ": {live} live, {pending} pending on other streams, {free} free")?;
        if pending_bytes + free_bytes >= self.requested_bytes.min(reserved_bytes / 8).max(1) {
            self.explain_free_bytes(f)?;
        }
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
