//! A full check of the heap's bookkeeping, for tests and stress runs.

use super::Heap;
use crate::policy::ALIGNMENT;
use crate::space::{NIL, State};

macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(format!($($message)*));
        }
    };
}

impl Heap {
    /// Recomputes every list and counter from the blocks, and names the first that disagrees.
    pub fn check(&self) -> Result<(), String> {
        self.check_links()?;
        self.check_lists()?;
        self.check_pages()?;
        self.check_counters()
    }

    fn check_links(&self) -> Result<(), String> {
        let mut previous = NIL;
        for id in self.space.iter() {
            let (node, before) = (&self.space[id], &self.space[previous]);
            ensure!(node.left == previous, "{node:?} is linked wrongly");
            ensure!(previous == NIL || before.end() == node.address, "{node:?} leaves a hole");
            ensure!(
                node.bytes > 0 && node.state != State::Detached,
                "{node:?} should not be listed"
            );
            ensure!((node.address | node.bytes) % ALIGNMENT == 0, "{node:?} is misaligned");
            let same_lane = node.state == State::Free && node.lane == before.lane;
            let mergeable = before.state == node.state && (same_lane || node.state == State::Gap);
            ensure!(!mergeable, "{node:?} should have merged with {before:?}");
            if node.state == State::Free {
                let inside = node.clean.within(node.range()).bytes == node.clean.bytes;
                let whole = self.home_of(id).is_some() || node.clean.bytes == node.bytes;
                ensure!(inside && whole, "{node:?} has a wrong clean part");
            }
            previous = id;
        }
        Ok(())
    }

    fn check_lists(&self) -> Result<(), String> {
        let mut free = Vec::new();
        for (index, lane) in (0..).zip(&self.lanes) {
            let blocks: Vec<_> = lane.bins.at_least(&self.space, 0).collect();
            ensure!(blocks.len() == lane.bins.blocks, "lane {index} miscounts its blocks");
            for &id in &blocks {
                let node = &self.space[id];
                let found = lane.bins.at_least(&self.space, node.bytes).next().is_some();
                ensure!(node.lane == index && found, "{node:?} is in the wrong bin");
            }
            free.extend(blocks);
        }
        let lists = [
            (State::Free, &free),
            (State::Pending, &self.pending),
            (State::Gap, &self.gaps),
            (State::Retired, &self.retired),
        ];
        for (state, list) in lists {
            let mut listed = list.clone();
            listed.sort_unstable_by_key(|&id| self.space[id].address);
            let actual = self.space.iter().filter(|&id| self.space[id].state == state);
            ensure!(actual.eq(listed), "the list of {state:?} nodes is wrong");
        }
        let retired: u64 = self.retired.iter().map(|&id| self.space[id].bytes).sum();
        ensure!(retired == self.retired_bytes, "retired bytes are miscounted");
        Ok(())
    }

    /// With equal totals for each pool, this shows that blocks and pages cover the same addresses.
    fn check_pages(&self) -> Result<(), String> {
        for id in self.space.iter().filter(|&id| self.space[id].state.is_backed()) {
            let node = &self.space[id];
            let mut reached = node.address;
            while reached < node.end() {
                let page = self.pages.range(..=reached).next_back();
                let end = page
                    .filter(|(_, page)| page.pool == self.pool_of(id))
                    .map_or(0, |(address, page)| address + page.bytes);
                ensure!(end > reached, "{node:?} has no page of its pool at {reached:#x}");
                reached = end;
            }
        }
        Ok(())
    }

    fn check_counters(&self) -> Result<(), String> {
        // Reserved, live, pending and requested bytes.
        let mut by_pool = vec![[0; 4]; self.pools.len()];
        for id in self.space.iter().filter(|&id| self.space[id].state.is_backed()) {
            let (node, sums) = (&self.space[id], &mut by_pool[self.pool_of(id)]);
            sums[0] += node.bytes;
            match node.state {
                State::Live => {
                    sums[1] += node.bytes;
                    sums[3] += self.records[id as usize].requested;
                }
                State::Pending => sums[2] += node.bytes,
                _ => {}
            }
        }
        let mut total = [0; 4];
        for (index, (pool, sums)) in self.pools.iter().zip(by_pool).enumerate() {
            let (name, counted) = (&pool.name, [pool.reserved, pool.live, pool.pending]);
            ensure!(counted == sums[..3], "pool {name} counts {counted:?} but holds {sums:?}");
            let pages = self.pages.values().filter(|page| page.pool == index);
            let paged: u64 = pages.map(|page| page.bytes).sum();
            ensure!(paged == pool.reserved, "pool {name} has {paged} bytes of pages");
            ensure!(pool.reserved <= pool.cap, "pool {name} is over its cap");
            if pool.holds_memory() {
                total = std::array::from_fn(|i| total[i] + sums[i]);
            }
        }
        let stats = &self.stats;
        let counted =
            [stats.reserved_bytes, stats.live_bytes, stats.pending_bytes, stats.requested_bytes];
        ensure!(counted == total, "the heap counts {counted:?} but holds {total:?}");
        ensure!(stats.reserved_bytes <= self.policy.limit, "the heap is over its limit");
        Ok(())
    }
}
