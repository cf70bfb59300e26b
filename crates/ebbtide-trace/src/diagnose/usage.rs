//! Memory by call site, within one snapshot and between two.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use super::case::Case;
use super::sites::{Site, Sites};
use crate::Recording;
use crate::ledger::{Ledger, NEVER};

const MOST_SITES: usize = 25;

/// What one call site allocated.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SiteUsage {
    /// The site.
    pub site: String,
    /// Its bytes at the peak, in use or withheld.
    pub bytes_at_peak: u64,
    /// Its blocks at the peak.
    pub blocks_at_peak: u64,
    /// Its bytes in use when the snapshot was taken.
    pub bytes_at_end: u64,
    /// Its blocks, freed or not.
    pub allocations: u64,
}

/// The sites with the most bytes at the peak.
pub(super) fn rank(case: &Case<'_>, sites: &mut Sites<'_>) -> Vec<SiteUsage> {
    let mut by_site = HashMap::<Site, SiteUsage>::default();
    for life in &case.ledger.lives {
        let usage = by_site.entry(sites.of(life.origin)).or_default();
        usage.allocations += 1;
        if life.occupies_at(case.peak.moment) {
            usage.bytes_at_peak += life.size;
            usage.blocks_at_peak += 1;
        }
        if life.dropped == NEVER {
            usage.bytes_at_end += life.size;
        }
    }
    let mut ranked: Vec<_> = by_site.into_iter().collect();
    ranked.sort_by_key(|(site, usage)| (Reverse((usage.bytes_at_peak, usage.bytes_at_end)), *site));
    let ranked = ranked.into_iter().take(MOST_SITES);
    ranked.map(|(site, usage)| SiteUsage { site: sites.label(site), ..usage }).collect()
}

/// What changed between two snapshots, over all their devices. Withheld blocks count as held.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Growth {
    /// Bytes in blocks in the earlier snapshot.
    pub before_bytes: u64,
    /// Bytes in blocks in the later one.
    pub after_bytes: u64,
    /// Bytes reserved in the earlier snapshot.
    pub before_reserved_bytes: u64,
    /// Bytes reserved in the later one.
    pub after_reserved_bytes: u64,
    /// The sites that grew, the most first.
    pub sites: Vec<SiteGrowth>,
}

/// How one call site grew.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SiteGrowth {
    /// The site.
    pub site: String,
    /// The bytes that it gained.
    pub bytes: u64,
    /// Its blocks in the earlier snapshot.
    pub before_blocks: u64,
    /// Its blocks in the later one.
    pub after_blocks: u64,
}

impl Growth {
    pub(super) fn between(before: &Recording, after: &Recording) -> Self {
        let (before, after) = (Holdings::of(before), Holdings::of(after));
        let grown = after.sites.iter().filter_map(|(site, &(bytes, after_blocks))| {
            let (bytes_before, before_blocks) = before.sites.get(site).copied().unwrap_or_default();
            let bytes = bytes.saturating_sub(bytes_before);
            (bytes > 0).then(|| SiteGrowth {
                site: site.clone(),
                bytes,
                before_blocks,
                after_blocks,
            })
        });
        let mut sites: Vec<_> = grown.collect();
        sites.sort_by_key(|site| Reverse(site.bytes));
        sites.truncate(MOST_SITES);
        Self {
            before_bytes: before.bytes,
            after_bytes: after.bytes,
            before_reserved_bytes: before.reserved,
            after_reserved_bytes: after.reserved,
            sites,
        }
    }
}

#[derive(Default)]
struct Holdings {
    /// Bytes and blocks by label, since two files number their names differently.
    sites: BTreeMap<String, (u64, u64)>,
    bytes: u64,
    reserved: u64,
}

impl Holdings {
    fn of(recording: &Recording) -> Self {
        let (mut holdings, mut sites) = (Self::default(), Sites::new(&recording.names));
        for device in recording.devices.values() {
            holdings.reserved += device.segments.iter().map(|segment| segment.size).sum::<u64>();
            for life in Ledger::new(device).lives.iter().filter(|life| life.ended == NEVER) {
                // A block with no stack may be older than one history and within the other.
                let site = Some(sites.of(life.origin)).filter(|site| site.is_known());
                let site = site.unwrap_or_default();
                let (bytes, blocks) = holdings.sites.entry(sites.label(site)).or_default();
                *bytes += life.size;
                *blocks += 1;
                holdings.bytes += life.size;
            }
        }
        holdings
    }
}
