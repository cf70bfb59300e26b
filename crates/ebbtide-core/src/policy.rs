//! The allocator's tunable decisions: how sizes round, which are small, and how large pages are.

use std::ops::RangeInclusive;

use crate::report::Stats;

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

/// Smaller blocks keep to pages of their own, where those that outlive the large ones strand little.
const SMALL_BELOW: u64 = 4 << 20;
/// That costs part of a page, which a pool with room for fewer of the smallest cannot spare.
const FEWEST_PAGES_FOR_TWO_SIZES: u64 = 128;
/// From this size up a small block may lie among the large ones, since it strands little beside itself.
const MIXABLE_FROM: u64 = 2 << 20;

/// Driver time follows the number of pages, and each hole strands about one page. So pages grow
/// with their pool, and a hole costs it about 0.4%. Sizing them by the request does no better.
const PAGES_PER_POOL: u64 = 256;
const USUAL_PAGES: RangeInclusive<u64> = 8 << 20..=128 << 20;
/// While buffers are made and hardly any dropped, as when weights load, there are few holes, and
/// pages are this many times larger.
const LOADING_FACTOR: u64 = 4;
const LOADING_ALLOCATIONS_PER_FREE: u64 = 8;
/// A small pool gets pages of at most this fraction of it, so that it strands little too.
const FEWEST_PAGES: u64 = 32;
/// Small blocks get new pages of at most this fraction of what they have.
const FEWEST_SMALL_PAGES: u64 = 8;

impl Policy {
    /// The size below which a request to a pool with this cap is small.
    pub(crate) fn small_below(&self, cap: u64) -> u64 {
        let pages = cap.min(self.limit) / self.granularity;
        if pages < FEWEST_PAGES_FOR_TWO_SIZES { 0 } else { SMALL_BELOW }
    }

    /// Whether a small request that fits no small hole goes among the large blocks, whose holes can be
    /// stitched. It does once `idle` small bytes are no use to it, and matter to the pool.
    pub(crate) fn joins_large(bytes: u64, idle: u64, reserved: u64) -> bool {
        bytes >= MIXABLE_FROM && idle > (8 * bytes).max(reserved / 100)
    }

    /// The size of the pages to make for a pool that is growing to `pool_bytes`, if it is to be no
    /// more than `most`.
    pub(crate) fn page_for(&self, pool_bytes: u64, most: u64, stats: &Stats) -> u64 {
        self.page_size.unwrap_or_else(|| {
            let is_loading = stats.frees < stats.allocations / LOADING_ALLOCATIONS_PER_FREE;
            let usual = (pool_bytes / PAGES_PER_POOL).max(*USUAL_PAGES.start());
            let usual = if is_loading { usual * LOADING_FACTOR } else { usual };
            let bytes = usual.min(*USUAL_PAGES.end()).min(pool_bytes / FEWEST_PAGES).min(most);
            (bytes / self.granularity).max(1) * self.granularity
        })
    }

    /// The most that a new page for small blocks may be, when they have `small_bytes` of pages.
    pub(crate) fn largest_small_page(small_bytes: u64) -> u64 {
        small_bytes / FEWEST_SMALL_PAGES
    }

    /// Pages of at most `page` bytes that hold `missing` within `room`. Unless their size is set,
    /// a growth of a page or more ends in a shorter one.
    pub(crate) fn cut_into_pages(&self, missing: u64, page: u64, room: u64) -> Option<Vec<u64>> {
        let room = room - room % self.granularity;
        let step =
            if missing >= page && self.page_size.is_none() { self.granularity } else { page };
        let mut left = missing.checked_next_multiple_of(step).map_or(room, |bytes| bytes.min(room));
        let sizes = std::iter::from_fn(|| {
            let bytes = left.min(page);
            left -= bytes;
            (bytes > 0).then_some(bytes)
        });
        (missing <= room).then(|| sizes.collect())
    }

    /// What a view must save to be made for a request that sets a record of live bytes. A pool
    /// that is still rising will use new memory anyway.
    pub(crate) fn price_of_view(bytes: u64, reserved: u64) -> u64 {
        (bytes / 4).min(reserved / 100)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_growth_ends_in_a_shorter_page_unless_the_size_is_set() {
        let policy = Policy { granularity: 2, page_size: None, limit: 100, pending_budget: 0 };
        assert_eq!(policy.cut_into_pages(19, 8, 100), Some(vec![8, 8, 4]));
        assert_eq!(policy.cut_into_pages(3, 8, 100), Some(vec![8]));
        assert_eq!(policy.cut_into_pages(3, 8, 5), Some(vec![4]));
        assert_eq!(policy.cut_into_pages(5, 8, 5), None);
        let set = Policy { page_size: Some(8), ..policy };
        assert_eq!(set.cut_into_pages(19, 8, 100), Some(vec![8; 3]));
    }

    #[test]
    fn divisions_cut_each_power_of_two_evenly() {
        let rounding = Rounding { multiple: 256, divisions: Some(4) };
        let sizes = [0, 257, 1200, 4096, 4097, (1 << 20) + 1].map(|bytes| rounding.apply(bytes));
        assert_eq!(sizes, [256, 512, 1280, 4096, 5120, 5 << 18].map(Some));
        assert_eq!(rounding.apply(u64::MAX), None);
    }
}
