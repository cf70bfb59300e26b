//! What the reserved bytes were at one moment.

use serde::Serialize;

use crate::ledger::{Ledger, Level};
use crate::ranges::{Range, Ranges};

/// The page of PyTorch's large expandable segments.
pub(super) const PYTORCH_PAGE_BYTES: u64 = 20 << 20;

/// Reserved bytes, split four ways.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Split {
    /// Requested by the program and not yet freed.
    pub in_use_bytes: u64,
    /// Freed by the program, but not yet reusable.
    pub withheld_bytes: u64,
    /// Free, but sharing a segment or page with a block, so that it cannot be given back.
    pub fragmented_bytes: u64,
    /// Free in whole segments or pages.
    pub cached_bytes: u64,
}

impl Split {
    pub(super) fn at(ledger: &Ledger<'_>, level: Level, page_bytes: u64) -> Self {
        let mut ranges = Ranges::at_start(ledger.device);
        ledger.device.events[..level.moment as usize].iter().for_each(|event| ranges.apply(event));
        let occupying = ledger.lives.iter().filter(|life| life.occupies_at(level.moment));
        let mut blocks: Vec<_> =
            occupying.map(|life| (life.address, life.address.saturating_add(life.size))).collect();
        blocks.sort_unstable();

        let mut blocks = blocks.into_iter().peekable();
        let (mut cached, mut covered_to) = (0, 0);
        for (start, range) in joined(&ranges) {
            let length = range.end - start;
            let unit = if range.paged { page_bytes.clamp(1, length) } else { length };
            let mut gap = |from: u64, to: u64| {
                let from = (from.clamp(start, range.end) - start).div_ceil(unit) * unit;
                let to =
                    if to >= range.end { length } else { to.saturating_sub(start) / unit * unit };
                cached += to.saturating_sub(from);
            };
            while let Some((from, to)) = blocks.next_if(|&(from, _)| from < range.end) {
                gap(covered_to, from);
                covered_to = covered_to.max(to);
            }
            gap(covered_to, range.end);
        }
        let cached_bytes = cached.min(level.free());
        Self {
            in_use_bytes: level.in_use,
            withheld_bytes: level.withheld,
            fragmented_bytes: level.free() - cached_bytes,
            cached_bytes,
        }
    }

    /// The four parts together.
    pub fn reserved_bytes(&self) -> u64 {
        self.parts().iter().map(|&(_, _, bytes)| bytes).sum()
    }

    /// Each part's name, its colour in charts, and its bytes.
    pub(crate) fn parts(&self) -> [(&'static str, &'static str, u64); 4] {
        [
            ("in use", "live", self.in_use_bytes),
            ("freed but withheld", "pending", self.withheld_bytes),
            ("fragmented", "fragmented", self.fragmented_bytes),
            ("cached", "cached", self.cached_bytes),
        ]
    }
}

/// The ranges, with neighbouring mapped ones as one, since blocks span them.
fn joined(ranges: &Ranges) -> Vec<(u64, Range)> {
    let mut joined: Vec<(u64, Range)> = Vec::new();
    for (start, range) in ranges.iter() {
        match joined.last_mut() {
            Some((_, last)) if last.paged && range.paged && last.end == start => {
                last.end = range.end
            }
            _ => joined.push((start, range)),
        }
    }
    joined
}
