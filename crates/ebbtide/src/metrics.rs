//! Several runtimes' counters, and their pools', as one page for Prometheus.

use std::collections::{BTreeMap, BTreeSet};

use ebbtide_core::{METRICS, Metric, metric};

use crate::{Error, PoolStats, Result, Runtime};

const POOL_METRICS: [Metric<PoolStats>; 4] = [
    ("gauge", "pool_live_bytes", "Bytes in a pool's buffers, awake or asleep.", |pool| {
        pool.live_bytes
    }),
    ("gauge", "pool_pending_bytes", "Bytes dropped that a stream may still use.", |pool| {
        pool.pending_bytes
    }),
    ("gauge", "pool_free_bytes", "Bytes that a pool has cached for reuse.", |pool| pool.free_bytes),
    ("gauge", "pool_reserved_bytes", "Bytes of device memory that a pool holds.", |pool| {
        pool.reserved_bytes
    }),
];

/// The counters of some runtimes in Prometheus's text format, each under its own labels, and their
/// bytes by pool. Pools of one name are added up.
///
/// ```
/// # let runtime = ebbtide::Runtime::builder().open()?;
/// let page = ebbtide::prometheus(&[(&runtime, &[("rank", "0")])])?;
/// assert!(page.contains("ebbtide_pool_live_bytes{rank=\"0\",pool=\"default\"} 0"));
/// # Ok::<(), ebbtide::Error>(())
/// ```
///
/// # Errors
///
/// If Prometheus would refuse a label's name, or two runtimes have the same labels.
pub fn prometheus(runtimes: &[(&Runtime, &[(&str, &str)])]) -> Result<String> {
    let (mut readings, mut taken) = (Vec::new(), BTreeSet::new());
    for &(runtime, labels) in runtimes {
        check_names(labels)?;
        if !taken.insert(labels.iter().collect::<BTreeSet<_>>()) {
            return Err(Error::InvalidArgument(format!("two runtimes have the labels {labels:?}")));
        }
        readings.push((labels, runtime.engine.stats_by_pool()));
    }
    let totals = METRICS.iter().map(|&(kind, name, help, read)| {
        let samples = readings.iter().map(|(labels, (stats, _))| (written(labels), read(stats)));
        metric(kind, name, help, samples)
    });
    let by_pool = POOL_METRICS.iter().map(|&(kind, name, help, read)| {
        let mut samples = BTreeMap::new();
        for (labels, (_, pools)) in &readings {
            for (pool, stats) in pools {
                let labels = written(&[labels, &[("pool", &**pool)][..]].concat());
                *samples.entry(labels).or_default() += read(stats);
            }
        }
        metric(kind, name, help, samples)
    });
    Ok(totals.chain(by_pool).collect())
}

fn check_names(labels: &[(&str, &str)]) -> Result<()> {
    let mut names = BTreeSet::from(["pool"]);
    for &(name, _) in labels {
        let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let starts_well =
            name.starts_with(|c: char| !c.is_ascii_digit()) && !name.starts_with("__");
        if !(is_word && starts_well && names.insert(name)) {
            return Err(Error::InvalidArgument(format!(
                "{name:?} cannot name a label: use letters, digits and `_`, each name once, and not `pool`"
            )));
        }
    }
    Ok(())
}

fn written(labels: &[(&str, &str)]) -> String {
    let escaped =
        |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<_> =
        labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}
