//! The allocator's tunable decisions: how sizes round, and how large new pages are.

use crate::stats::Stats;

/// Every size and address is a multiple of this. cuBLASLt assumes it.
pub(crate) const ALIGNMENT: u64 = 256;

/// How a request becomes a block size.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// A power of two that every size is a multiple of. Less than 256 counts as 256.
    pub multiple: u64,
    /// If set, the number of steps between one power of two and the next; a power of two itself.
    pub divisions: Option<u32>,
}

impl Rounding {
    /// The block size for a request, or `None` on overflow.
    #[inline]
    pub fn apply(self, bytes: u64) -> Option<u64> {
        let bytes = bytes.max(1);
        let mut step = self.multiple.max(ALIGNMENT);
        if let Some(divisions) = self.divisions {
            step = step.max((1 << bytes.ilog2()) >> divisions.trailing_zeros());
        }
        Some(bytes.checked_add(step - 1)? & !(step - 1))
    }
}

/// What the heap may do.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The device's smallest page.
    pub granularity: u64,
    /// The size of new pages, a multiple of the granularity; `None` picks one for each growth.
    pub page_size: Option<u64>,
    /// The most that all pools together may reserve.
    pub limit: u64,
    /// Bytes that may sit behind other streams before a wait is preferred to more memory.
    pub pending_budget: u64,
}

/// Driver time follows the number of pages, and each hole strands about one page. At this size a
/// gigabyte maps in about 5 ms, and twenty holes cost 1% of a 16 GB model.
const USUAL_PAGE: u64 = 8 << 20;
/// While buffers are made and hardly any dropped, as when weights load, there are few holes.
const LOADING_PAGE: u64 = 16 << 20;
const LOADING_ALLOCATIONS_PER_FREE: u64 = 8;
/// A small pool gets pages of at most this fraction of it, so that it strands little too.
const FEWEST_PAGES: u64 = 32;

impl Policy {
    /// The size of the pages to make for a pool that is growing to `pool_bytes`.
    pub(crate) fn page_for(&self, pool_bytes: u64, stats: &Stats) -> u64 {
        self.page_size.unwrap_or_else(|| {
            let loading = stats.frees < stats.allocations / LOADING_ALLOCATIONS_PER_FREE;
            let largest = if loading { LOADING_PAGE } else { USUAL_PAGE };
            let share = (pool_bytes / FEWEST_PAGES).clamp(1, largest);
            (1u64 << share.ilog2()).next_multiple_of(self.granularity)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divisions_cut_each_power_of_two_evenly() {
        let rounding = Rounding { multiple: 256, divisions: Some(4) };
        let sizes = [0, 257, 1200, 4096, 4097, (1 << 20) + 1].map(|bytes| rounding.apply(bytes));
        assert_eq!(sizes, [256, 512, 1280, 4096, 5120, 5 << 18].map(Some));
        assert_eq!(rounding.apply(u64::MAX), None);
    }
}
