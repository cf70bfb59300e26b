//! A value for every address, kept as runs. One that is never cut allocates nothing.

use std::collections::BTreeMap;
use std::ops::Range;

/// Runs of addresses that cover all of `0..u64::MAX`.
#[derive(Clone, Debug, Default)]
pub struct Stretches<T> {
    first: T,
    /// By where each begins.
    rest: BTreeMap<u64, T>,
}

impl<T: Clone + PartialEq> Stretches<T> {
    /// The number of places where one run ends and another begins.
    pub(crate) fn cuts(&self) -> usize {
        self.rest.len()
    }

    /// The runs that overlap a range, each with its part of the range.
    pub fn over(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let inner = range.start.saturating_add(1).min(range.end)..range.end;
        let mut later = self.rest.range(inner).map(|(&start, value)| (start, value));
        let mut next = (!range.is_empty()).then(|| (range.start, self.at(range.start)));
        std::iter::from_fn(move || {
            let (start, value) = next?;
            next = later.next();
            Some((start..next.map_or(range.end, |next| next.0), value))
        })
    }

    /// The value of each run.
    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.first).chain(self.rest.values())
    }

    /// Changes the values of exactly this range.
    #[inline]
    pub fn update(&mut self, range: Range<u64>, mut change: impl FnMut(&mut T)) {
        if let Some(value) = self.run_mut(&range) {
            return change(value);
        }
        if range.is_empty() {
            return;
        }
        self.cut(range.start);
        self.cut(range.end);
        let first = (range.start == 0).then_some(&mut self.first);
        let rest = self.rest.range_mut(range).map(|(_, value)| value);
        first.into_iter().chain(rest).for_each(change);
    }

    /// Joins equal runs that meet in the range or at its ends.
    pub fn join(&mut self, range: Range<u64>) {
        let (mut runs, mut needless) = (self.rest.range(..=range.end).rev().peekable(), Vec::new());
        while let Some((&start, value)) = runs.next_if(|run| *run.0 >= range.start) {
            let below = runs.peek().map_or(&self.first, |run| run.1);
            needless.extend((below == value).then_some(start));
        }
        needless.iter().for_each(|start| _ = self.rest.remove(start));
    }

    /// Makes it one run again, and returns that.
    pub(crate) fn collapse(&mut self) -> &mut T {
        // Even an empty map takes a while to clear.
        if !self.rest.is_empty() {
            self.rest.clear();
        }
        &mut self.first
    }

    fn at(&self, address: u64) -> &T {
        self.rest.range(..=address).next_back().map_or(&self.first, |(_, value)| value)
    }

    /// The run that is exactly this range, in one search at most. An access comes back to its
    /// range several times.
    #[inline]
    fn run_mut(&mut self, range: &Range<u64>) -> Option<&mut T> {
        if self.rest.is_empty() {
            return (*range == (0..u64::MAX)).then_some(&mut self.first);
        }
        let mut runs = self.rest.range_mut(range.start..);
        let (&start, value) = runs.next()?;
        let end = runs.next().map_or(u64::MAX, |(&end, _)| end);
        (*range == (start..end)).then_some(value)
    }

    fn cut(&mut self, at: u64) {
        if at > 0 && at < u64::MAX && !self.rest.contains_key(&at) {
            self.rest.insert(at, self.at(at).clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_cut_where_they_change_and_joined_where_they_agree() {
        let mut runs = Stretches::<u8>::default();
        runs.update(10..20, |value| *value += 1);
        runs.update(15..30, |value| *value += 1);
        assert!(runs.over(5..17).eq([(5..10, &0), (10..15, &1), (15..17, &2)]));
        runs.update(12..12, |_| unreachable!());
        assert_eq!((runs.over(15..15).count(), runs.cuts()), (0, 4));
        runs.update(15..20, |value| *value = 1);
        runs.join(15..20);
        assert!(runs.over(0..40).eq([(0..10, &0), (10..30, &1), (30..40, &0)]));
    }
}
