//! The facts about one device that every rule starts from.

use std::hash::Hash;

use foldhash::HashMap;

use super::sites::{Site, Sites};
use super::{Finding, FindingKind};
use crate::Recording;
use crate::ledger::{Ledger, Level, Life, NEVER};
use crate::names::Name;
use crate::recording::{Action, Origin};

pub(super) struct Case<'a> {
    pub recording: &'a Recording,
    pub ordinal: u32,
    pub ledger: Ledger<'a>,
    pub peak_in_use: u64,
    pub peak_occupied: u64,
    pub peak_reserved: u64,
    /// Where bytes reserved and bytes occupied are together greatest. The first alone would pick
    /// some idle moment after the cache has grown, and the second alone would miss that growth.
    pub peak: Level,
    /// Read at allocations, since only those are hurt by it.
    pub most_withheld: Level,
    /// Pools other than the default, such as CUDA graphs', as sorted `(start, end)`.
    private_ranges: Vec<(u64, u64)>,
}

impl<'a> Case<'a> {
    pub fn new(recording: &'a Recording, ordinal: u32, ledger: Ledger<'a>) -> Self {
        let (mut peak_in_use, mut peak_occupied, mut peak_reserved) = (0, 0, 0);
        let (mut peak, mut last, mut most_withheld) =
            (Level::default(), Level::default(), None::<Level>);
        for (level, event) in ledger.levels() {
            peak_in_use = level.in_use.max(peak_in_use);
            peak_occupied = level.occupied().max(peak_occupied);
            peak_reserved = level.reserved.max(peak_reserved);
            if level.reserved + level.occupied() > peak.reserved + peak.occupied() {
                peak = level;
            }
            if event.is_some_and(|event| event.action == Action::Allocate)
                && most_withheld.is_none_or(|most| level.withheld > most.withheld)
            {
                most_withheld = Some(level);
            }
            last = level;
        }
        let private = ledger.device.segments.iter().filter(|segment| segment.pool != (0, 0));
        let mut private_ranges: Vec<_> =
            private.map(|s| (s.address, s.address.saturating_add(s.size))).collect();
        private_ranges.sort_unstable();
        let most_withheld = most_withheld.unwrap_or(last);
        Self {
            recording,
            ordinal,
            ledger,
            peak_in_use,
            peak_occupied,
            peak_reserved,
            peak,
            most_withheld,
            private_ranges,
        }
    }

    pub fn is_ours(&self) -> bool {
        self.recording.ebbtide.is_some()
    }

    pub fn in_private_pool(&self, address: u64) -> bool {
        let after = self.private_ranges.partition_point(|&(start, _)| start <= address);
        self.private_ranges[..after].last().is_some_and(|&(_, end)| address < end)
    }

    /// Whether `bytes` is worth a finding: `one_in` parts of the working set, or `plenty` outright.
    pub fn significance(&self, one_in: u64, plenty: u64) -> impl Fn(u64) -> bool + use<> {
        // Weights that predate the history would dwarf everything that happens in it.
        let lasting =
            self.ledger.lives.iter().filter(|life| life.born == 0 && life.dropped == NEVER);
        let working_set = match self.peak_in_use - lasting.map(|life| life.size).sum::<u64>() {
            0 => self.peak_in_use,
            changing => changing,
        };
        // PyTorch programs keep scalars, such as each step's loss, as a matter of course.
        let least = if self.is_ours() { 1 } else { 1 << 20 };
        move |bytes| bytes >= plenty.min(working_set / one_in).max(least)
    }

    /// The collective that used most of these blocks, and how many of them.
    pub fn usual_collective(&self, lives: &[&Life]) -> Option<(&'a str, usize)> {
        let (name, count): (Name, _) = heaviest(lives.iter().map(|life| (life.collective, 1)))?;
        let count = count as usize;
        (!name.is_empty() && 2 * count > lives.len()).then(|| (&self.recording.names[name], count))
    }

    /// A finding with its site filled in and nothing said yet.
    pub fn finding(
        &self,
        sites: &mut Sites<'_>,
        kind: FindingKind,
        bytes: u64,
        origin: Origin,
    ) -> Finding {
        let site = sites.of(origin);
        Finding {
            kind,
            bytes,
            site: sites.label(site),
            device: self.ordinal,
            collective: None,
            summary: String::new(),
            evidence: Vec::new(),
            cure: String::new(),
            stack: sites.stack_labels(origin.stack),
        }
    }
}

/// The key with the greatest total weight, and that total.
pub(super) fn heaviest<K: Copy + Ord + Hash>(
    weights: impl Iterator<Item = (K, u64)>,
) -> Option<(K, u64)> {
    let mut totals = HashMap::<K, u64>::default();
    for (key, weight) in weights {
        *totals.entry(key).or_default() += weight;
    }
    totals.into_iter().max_by_key(|&(key, total)| (total, key))
}

/// An origin at the site with the most bytes, that site, and its bytes.
pub(super) fn heaviest_site(
    sites: &mut Sites<'_>,
    mut sized: impl Iterator<Item = (Origin, u64)> + Clone,
) -> (Origin, Site, u64) {
    let (site, bytes) =
        heaviest(sized.clone().map(|(origin, size)| (sites.of(origin), size))).unwrap_or_default();
    let origin = sized.find(|&(origin, _)| sites.of(origin) == site).unwrap_or_default().0;
    (origin, site, bytes)
}
