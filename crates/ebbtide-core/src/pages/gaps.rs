//! The addresses that have nothing behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(crate) struct Gaps {
    /// Each gap's end, by its start.
    by_address: BTreeMap<u64, u64>,
    /// Each gap's length and start.
    by_size: BTreeSet<(u64, u64)>,
}

impl Gaps {
    pub fn new(addresses: Range<u64>) -> Self {
        let mut gaps = Self::default();
        gaps.insert(addresses);
        gaps
    }

    pub fn containing(&self, address: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.by_address.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    pub fn largest(&self) -> Option<Range<u64>> {
        self.by_size.last().map(|&(bytes, start)| start..start + bytes)
    }

    pub fn smallest_with(&self, bytes: u64) -> Option<Range<u64>> {
        self.by_size.range((bytes, 0)..).next().map(|&(bytes, start)| start..start + bytes)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.by_address.iter().map(|(&start, &end)| start..end)
    }

    pub fn bytes(&self) -> u64 {
        self.by_size.iter().map(|gap| gap.0).sum()
    }

    /// The range must lie in one gap.
    pub fn take(&mut self, range: Range<u64>) {
        if let Some(gap) = self.remove(range.start) {
            self.insert(gap.start..range.start);
            self.insert(range.end..gap.end);
        }
    }

    pub fn give_back(&mut self, range: Range<u64>) {
        let below = range.start.checked_sub(1).and_then(|address| self.remove(address));
        let end = self.remove(range.end).map_or(range.end, |above| above.end);
        self.insert(below.map_or(range.start, |below| below.start)..end);
    }

    fn insert(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.by_address.insert(gap.start, gap.end);
            self.by_size.insert((gap.end - gap.start, gap.start));
        }
    }

    fn remove(&mut self, address: u64) -> Option<Range<u64>> {
        let gap = self.containing(address)?;
        self.by_address.remove(&gap.start);
        self.by_size.remove(&(gap.end - gap.start, gap.start));
        Some(gap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_split_and_join() {
        let mut gaps = Gaps::new(0..100);
        gaps.take(10..20);
        gaps.take(20..50);
        assert_eq!((gaps.smallest_with(5), gaps.largest()), (Some(0..10), Some(50..100)));
        gaps.give_back(10..20);
        assert_eq!((gaps.containing(15), gaps.containing(20)), (Some(0..20), None));
        gaps.give_back(20..50);
        assert_eq!(gaps.largest(), Some(0..100));
    }
}
