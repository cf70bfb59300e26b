//! Free blocks by size, in two levels of bitmaps as in TLSF: a good fit in constant time.

use std::hint::select_unpredictable;

use super::space::{NIL, NodeId, Space};
use crate::policy::ALIGNMENT;

/// Each power of two is cut into 64 bins, so sizes in a bin differ by under 1.6%.
const STEP_BITS: u32 = 6;
const STEPS: usize = 1 << STEP_BITS;
/// Sizes from 32 TiB up share the last bin. A power of two, so that indexing needs no check.
const LEVELS: usize = 32;
const BINS: usize = LEVELS * STEPS;
/// Blocks tried in the request's own bin, where some may be too small.
const PROBES: usize = 4;

#[inline]
fn bin_of(bytes: u64) -> usize {
    let units = bytes / ALIGNMENT;
    let shift = (units | STEPS as u64).ilog2() - STEP_BITS;
    (((shift as usize) << STEP_BITS) + (units >> shift) as usize).min(BINS - 1)
}

pub(crate) struct Bins {
    levels: u64,
    steps: [u64; LEVELS],
    heads: Box<[NodeId; BINS]>,
    pub blocks: u32,
    pub bytes: u64,
}

impl Default for Bins {
    fn default() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: Box::new([NIL; BINS]), blocks: 0, bytes: 0 }
    }
}

impl Bins {
    #[inline]
    pub fn insert(&mut self, space: &mut Space, id: NodeId) {
        self.bytes += space[id].bytes;
        self.blocks += 1;
        self.link(space, id, bin_of(space[id].bytes));
    }

    #[inline]
    pub fn remove(&mut self, space: &mut Space, id: NodeId) {
        self.bytes -= space[id].bytes;
        self.blocks -= 1;
        self.unlink(space, id);
    }

    /// Notes that a listed block has lost `bytes`, and moves it if its bin has changed.
    #[inline]
    pub fn shrink(&mut self, space: &mut Space, id: NodeId, bytes: u64) {
        self.bytes -= bytes;
        let bin = bin_of(space[id].bytes);
        if bin != usize::from(space[id].bin) {
            self.unlink(space, id);
            self.link(space, id, bin);
        }
    }

    #[inline(always)]
    fn link(&mut self, space: &mut Space, id: NodeId, bin: usize) {
        let (next, node) = (std::mem::replace(&mut self.heads[bin], id), &mut space[id]);
        (node.bin, node.previous, node.next, node.marked) = (bin as u16, NIL, next, false);
        space[next].previous = id;
        self.steps[bin / STEPS] |= 1 << (bin % STEPS);
        self.levels |= 1 << (bin / STEPS);
    }

    #[inline(always)]
    fn unlink(&mut self, space: &mut Space, id: NodeId) {
        let node = &space[id];
        let (previous, next, bin) = (node.previous, node.next, usize::from(node.bin) % BINS);
        space[next].previous = previous;
        if previous != NIL {
            space[previous].next = next;
            return;
        }
        self.heads[bin] = next;
        let steps = &mut self.steps[bin / STEPS];
        *steps &= !(u64::from(next == NIL) << (bin % STEPS));
        self.levels &= !(u64::from(*steps == 0) << (bin / STEPS));
    }

    /// A block of at least `bytes`, close to the smallest such.
    #[inline]
    pub fn good_fit(&self, space: &Space, bytes: u64) -> Option<NodeId> {
        let bin = bin_of(bytes);
        let mut own_bin = self.blocks_in(space, bin).take(PROBES);
        own_bin
            .find(|&id| space[id].bytes >= bytes)
            .or_else(|| self.next_bin(bin).map(|bin| self.heads[bin % BINS]))
    }

    /// The lowest block of at least `bytes`.
    #[inline]
    pub fn lowest_fit(&self, space: &Space, bytes: u64) -> Option<NodeId> {
        let (mut lowest, mut bin) = ((u64::MAX, NIL), Some(bin_of(bytes)));
        while let Some(at) = bin {
            for id in self.blocks_in(space, at) {
                let node = &space[id];
                let is_better = (node.bytes >= bytes) & (node.address < lowest.0);
                lowest = select_unpredictable(is_better, (node.address, id), lowest);
            }
            bin = self.next_bin(at);
        }
        (lowest.1 != NIL).then_some(lowest.1)
    }

    /// The blocks of at least `bytes`, roughly from the smallest up. It looks at the first `probes`
    /// of each bin, since any number in the first may be too small.
    pub fn at_least<'a>(
        &'a self,
        space: &'a Space,
        bytes: u64,
        probes: usize,
    ) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(bin_of(bytes)), |&bin| self.next_bin(bin))
            .flat_map(move |bin| self.blocks_in(space, bin).take(probes))
            .filter(move |&id| space[id].bytes >= bytes)
    }

    /// The blocks of about `bytes` or more, roughly from the largest down.
    pub fn down_to<'a>(&'a self, space: &'a Space, bytes: u64) -> impl Iterator<Item = NodeId> {
        let levels = set_bits_down(self.levels);
        let bins = levels.flat_map(|level| {
            set_bits_down(self.steps[level]).map(move |step| level * STEPS + step)
        });
        bins.take_while(move |&bin| bin >= bin_of(bytes)).flat_map(|bin| self.blocks_in(space, bin))
    }

    /// The blocks inserted since all were last marked. They lie at the heads of the bins.
    pub fn unmarked<'a>(&'a self, space: &'a Space) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(0), |&bin| self.next_bin(bin))
            .flat_map(|bin| self.blocks_in(space, bin).take_while(|&id| !space[id].marked))
    }

    #[inline]
    fn blocks_in<'a>(
        &self,
        space: &'a Space,
        bin: usize,
    ) -> impl Iterator<Item = NodeId> + use<'a> {
        let listed = |id: NodeId| (id != NIL).then_some(id);
        std::iter::successors(listed(self.heads[bin % BINS]), move |&id| listed(space[id].next))
    }

    /// The first bin above `bin` that holds a block.
    #[inline]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let level = bin / STEPS % LEVELS;
        let steps = self.steps[level] & (!1 << (bin % STEPS));
        let levels = self.levels & (!1 << level);
        let above = levels.trailing_zeros() as usize % LEVELS;
        // Which level it is cannot be predicted, so this takes no branch.
        let (level, steps) = select_unpredictable(
            steps != 0,
            (level, steps),
            (above, self.steps[above] * u64::from(levels != 0)),
        );
        (steps != 0).then(|| level * STEPS + steps.trailing_zeros() as usize)
    }
}

fn set_bits_down(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = bits.checked_ilog2()?;
        bits ^= 1 << bit;
        Some(bit as usize)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_rise_with_size_and_stay_in_range() {
        let mut sizes: Vec<u64> = (1..5000).map(|units| units * ALIGNMENT).collect();
        sizes.extend((21..64).flat_map(|power| [(1 << power) - ALIGNMENT, 1 << power]));
        assert!(sizes.windows(2).all(|pair| bin_of(pair[0]) <= bin_of(pair[1])));
        assert!(bin_of(u64::MAX) < BINS);
    }

    #[test]
    fn a_good_fit_goes_by_size_and_the_lowest_by_address() {
        let (mut space, mut bins) = (Space::default(), Bins::default());
        let (run, odd) = (space.attach(0..1 << 40), (100 << 20) + 3 * ALIGNMENT);
        let [short, huge, exact] = [odd - ALIGNMENT, 1 << 30, odd].map(|bytes| {
            let id = space.split_front(run, bytes);
            bins.insert(&mut space, id);
            id
        });
        assert_eq!(bins.good_fit(&space, odd), Some(exact));
        assert_eq!(bins.lowest_fit(&space, odd), Some(huge));
        assert_eq!(bins.good_fit(&space, 2 << 30), None);
        assert!(bins.down_to(&space, 0).eq([huge, exact, short]));
    }
}
