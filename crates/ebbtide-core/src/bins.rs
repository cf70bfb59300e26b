//! Free blocks by size, in two levels of bitmaps as in TLSF: a good fit in constant time.

use crate::policy::ALIGNMENT;
use crate::space::{NIL, NodeId, Space};

/// Each power of two is cut into 64 bins, so sizes in a bin differ by under 1.6%.
const STEP_BITS: u32 = 6;
const STEPS: usize = 1 << STEP_BITS;
/// Enough for any `u64`, and a power of two so that indexing needs no check.
const LEVELS: usize = 64;
/// Blocks tried in the request's own bin, where some may be too small.
const PROBES: usize = 4;

#[inline]
fn bin_of(bytes: u64) -> usize {
    let units = bytes / ALIGNMENT;
    let shift = (units | STEPS as u64).ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (units >> shift) as usize
}

pub(crate) struct Bins {
    levels: u64,
    steps: [u64; LEVELS],
    heads: Box<[NodeId; LEVELS * STEPS]>,
    pub blocks: usize,
}

impl Default for Bins {
    fn default() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: Box::new([NIL; LEVELS * STEPS]), blocks: 0 }
    }
}

impl Bins {
    #[inline]
    pub fn insert(&mut self, space: &mut Space, id: NodeId) {
        let node = &mut space[id];
        let bin = bin_of(node.bytes) % (LEVELS * STEPS);
        let next = std::mem::replace(&mut self.heads[bin], id);
        (node.bin, node.previous_in_bin, node.next_in_bin) = (bin as u16, NIL, next);
        space[next].previous_in_bin = id;
        self.steps[bin / STEPS] |= 1 << (bin % STEPS);
        self.levels |= 1 << (bin / STEPS);
        self.blocks += 1;
    }

    #[inline]
    pub fn remove(&mut self, space: &mut Space, id: NodeId) {
        let node = &space[id];
        let (previous, next) = (node.previous_in_bin, node.next_in_bin);
        let bin = usize::from(node.bin) % (LEVELS * STEPS);
        space[next].previous_in_bin = previous;
        self.blocks -= 1;
        if previous != NIL {
            space[previous].next_in_bin = next;
            return;
        }
        self.heads[bin] = next;
        let steps = &mut self.steps[bin / STEPS];
        *steps &= !(u64::from(next == NIL) << (bin % STEPS));
        self.levels &= !(u64::from(*steps == 0) << (bin / STEPS));
    }

    /// Moves a listed block whose size has changed, if its bin has.
    #[inline]
    pub fn resize(&mut self, space: &mut Space, id: NodeId) {
        if bin_of(space[id].bytes) != usize::from(space[id].bin) {
            self.remove(space, id);
            self.insert(space, id);
        }
    }

    /// A block of at least `bytes`, close to the smallest such.
    #[inline]
    pub fn good_fit(&self, space: &Space, bytes: u64) -> Option<NodeId> {
        let bin = bin_of(bytes) % (LEVELS * STEPS);
        let mut id = self.heads[bin];
        for _ in 0..PROBES {
            if id == NIL {
                break;
            }
            if space[id].bytes >= bytes {
                return Some(id);
            }
            id = space[id].next_in_bin;
        }
        self.next_bin(bin).map(|bin| self.heads[bin % (LEVELS * STEPS)])
    }

    /// The blocks of at least `bytes`, roughly from the smallest up.
    pub fn at_least<'a>(
        &'a self,
        space: &'a Space,
        bytes: u64,
    ) -> impl Iterator<Item = NodeId> + 'a {
        std::iter::successors(Some(bin_of(bytes)), |&bin| self.next_bin(bin))
            .flat_map(|bin| {
                std::iter::successors(Some(self.heads[bin]), |&id| Some(space[id].next_in_bin))
                    .take_while(|&id| id != NIL)
            })
            .filter(move |&id| space[id].bytes >= bytes)
    }

    /// The first bin above `bin` that holds a block.
    #[inline]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let level = bin / STEPS % LEVELS;
        let steps = self.steps[level] & (!1 << (bin % STEPS));
        if steps != 0 {
            return Some(level * STEPS + steps.trailing_zeros() as usize);
        }
        let levels = self.levels & (!1 << level);
        let level = levels.trailing_zeros() as usize;
        (levels != 0).then(|| level * STEPS + self.steps[level % LEVELS].trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_rise_with_size_and_stay_in_range() {
        let mut sizes: Vec<u64> = (1..5000).map(|units| units * ALIGNMENT).collect();
        sizes.extend((21..64).flat_map(|power| [(1 << power) - ALIGNMENT, 1 << power]));
        assert!(sizes.windows(2).all(|pair| bin_of(pair[0]) <= bin_of(pair[1])));
        assert!(bin_of(u64::MAX) < LEVELS * STEPS);
    }

    #[test]
    fn a_hole_of_exactly_the_right_size_is_preferred_to_a_larger_one() {
        let mut space = Space::new(0..1 << 40);
        let mut bins = Bins::default();
        let odd = (100 << 20) + 3 * ALIGNMENT;
        let [exact, ..] = [odd, odd - ALIGNMENT, 1 << 30].map(|bytes| {
            let id = space.split_front(1, bytes);
            bins.insert(&mut space, id);
            id
        });
        assert_eq!(bins.good_fit(&space, odd), Some(exact));
        assert_eq!(bins.good_fit(&space, 2 << 30), None);
    }
}
