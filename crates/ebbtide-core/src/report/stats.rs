//! Counters and reports.

use std::fmt;
use std::panic::Location;

/// A counter's kind, name and help, and how to read it.
pub type Metric<T> = (&'static str, &'static str, &'static str, fn(&T) -> u64);

macro_rules! stats {
    ($($kind:literal $name:ident $help:literal,)*) => {
        /// A runtime's counters. Reserved is always live plus pending plus free; sleeping pools
        /// count towards none of them.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $(#[doc = $help] pub $name: u64,)*
        }

        /// Every counter.
        pub const METRICS: &[Metric<Stats>] =
            &[$(($kind, stringify!($name), $help, |stats| stats.$name)),*];
    };
}

stats! {
    "gauge" live_bytes "Bytes in buffers, after rounding.",
    "gauge" requested_bytes "Bytes in buffers, as asked for.",
    "gauge" pending_bytes "Bytes dropped that another stream may still use.",
    "gauge" free_bytes "Bytes cached for reuse.",
    "gauge" reserved_bytes "Bytes of device memory held.",
    "gauge" peak_live_bytes "The most live bytes since the peaks were reset.",
    "gauge" peak_requested_bytes "The most requested bytes since the peaks were reset.",
    "gauge" peak_reserved_bytes "The most reserved bytes since the peaks were reset.",
    "gauge" mapped_address_bytes "Address space in use, with the views of stitched blocks.",
    "gauge" host_live_bytes "Bytes in pinned host buffers, after rounding.",
    "gauge" host_reserved_bytes "Bytes of pinned host memory held for such buffers.",
    "gauge" events "Events in the pool.",
    "counter" allocations "Buffers handed out.",
    "counter" frees "Buffers given back.",
    "counter" pages_created "Pages taken from the driver.",
    "counter" pages_released "Pages returned to the driver.",
    "counter" pages_moved "Pages mapped a second time, to stitch a block from holes.",
    "counter" inserted_waits "Device-side waits that the allocator queued in order to reuse a block.",
    "counter" fences "Events recorded.",
    "counter" collectives "Collectives, sends and receives queued.",
    "counter" evictions "Times that a callback dropped something to make room.",
    "counter" failures "Communicators that have failed.",
    "counter" out_of_memory "Requests that failed for lack of memory.",
}

impl Stats {
    /// The counters in Prometheus's text format, with names that begin `ebbtide_`. The function
    /// `ebbtide::prometheus` adds labels and pools.
    pub fn prometheus(&self) -> String {
        let metrics = METRICS.iter();
        metrics
            .map(|&(kind, name, help, read)| metric(kind, name, help, [("", read(self))]))
            .collect()
    }
}

/// One metric in Prometheus's text format. Each sample's labels are written out already.
pub fn metric(
    kind: &str,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (impl fmt::Display, u64)>,
) -> String {
    let name = format!("ebbtide_{name}{}", if kind == "counter" { "_total" } else { "" });
    let samples = samples.into_iter().map(|(labels, value)| format!("{name}{labels} {value}\n"));
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{}", samples.collect::<String>())
}

/// One pool's share of the [`Stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Bytes in buffers, after rounding, awake or asleep.
    pub live_bytes: u64,
    /// Bytes dropped that another stream may still use.
    pub pending_bytes: u64,
    /// Bytes cached for reuse.
    pub free_bytes: u64,
    /// Bytes of device memory held; zero while asleep.
    pub reserved_bytes: u64,
    /// The most live bytes since the peaks were reset.
    pub peak_live_bytes: u64,
    /// The most reserved bytes since the peaks were reset.
    pub peak_reserved_bytes: u64,
    /// Whether the pool is asleep.
    pub asleep: bool,
}

/// What a trim returned, and why it kept the rest. The kept parts add up to what is reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// Returned to the driver.
    pub released_bytes: u64,
    /// Kept because buffers or graphs own them.
    pub live_bytes: u64,
    /// Kept because the host has not yet seen their last use finish.
    pub unfinished_bytes: u64,
    /// Kept because they share a page with live or unfinished bytes.
    pub fragmented_bytes: u64,
    /// Kept because they are free space in a graph pool or a registered pool.
    pub pinned_bytes: u64,
    /// Kept for a named pool's reservation.
    pub reservation_bytes: u64,
}

impl fmt::Display for Trimmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "released {} bytes", self.released_bytes)?;
        [
            (self.live_bytes, "in use"),
            (self.unfinished_bytes, "whose work has not finished"),
            (self.fragmented_bytes, "that share a page with bytes in use"),
            (self.pinned_bytes, "in graph or registered pools"),
            (self.reservation_bytes, "for pools' reservations"),
        ]
        .iter()
        .filter(|(bytes, _)| *bytes > 0)
        .try_for_each(|(bytes, why)| write!(f, "; kept {bytes} {why}"))
    }
}

/// The live buffers of one call site under one tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The tag, or an empty string.
    pub tag: &'static str,
    /// The call that allocated them.
    pub site: &'static Location<'static>,
    /// Their bytes.
    pub bytes: u64,
    /// Their number.
    pub buffers: u64,
}
