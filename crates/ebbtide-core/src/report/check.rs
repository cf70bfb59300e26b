//! A full check of the heap's bookkeeping, for tests and stress runs.

use crate::blocks::{NodeId, State};
use crate::heap::Heap;
use crate::policy::ALIGNMENT;
use crate::pools::PoolId;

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
        self.blocks.space.iter().try_for_each(|id| self.check_node(id))?;
        self.check_lists()?;
        self.check_counters()
    }

    fn check_node(&self, id: NodeId) -> Result<(), String> {
        let node = &self.blocks[id];
        let (left, right) = (&self.blocks[node.left], &self.blocks[node.right]);
        ensure!(left.right == id && right.left == id, "{node:?} is linked wrongly");
        ensure!(
            left.end() == node.address && node.end() == right.address,
            "{node:?} leaves a hole"
        );
        ensure!(node.bytes > 0 && node.state != State::Unused, "{node:?} should not be listed");
        ensure!((node.address | node.bytes).is_multiple_of(ALIGNMENT), "{node:?} is misaligned");
        if node.state == State::Free {
            let unmerged = left.state == State::Free && left.list == node.list;
            ensure!(!unmerged, "{node:?} should have merged with {left:?}");
            let inside = node.ready.within(node.range()).bytes == node.ready.bytes;
            let whole = self.home_of(id).is_some() || node.ready.bytes == node.bytes;
            ensure!(inside && whole, "{node:?} has a wrong ready part");
        }
        // With equal totals for each pool, this shows that blocks and pages cover the same addresses.
        let mut reached = node.address;
        while reached < node.end() {
            let page = self.pages.at(reached).filter(|(_, page)| page.pool == self.pool_of(id));
            let Some((home, _)) = page else {
                return Err(format!("{node:?} has no page at {reached:#x}"));
            };
            let mixed = home.start < node.address && left.list.is_small() != node.list.is_small();
            ensure!(!mixed, "{node:?} shares a page with a block of the other size");
            reached = home.end;
        }
        Ok(())
    }

    fn check_lists(&self) -> Result<(), String> {
        let (mut free, mut pending, mut members) = (Vec::new(), Vec::new(), Vec::new());
        for list in self.blocks.list_ids() {
            let (bins, ids): (_, Vec<_>) =
                (&self.blocks.list(list).bins, self.blocks.at_least(list, 0).collect());
            let bytes = ids.iter().map(|&id| self.blocks[id].bytes).sum();
            ensure!(
                (ids.len(), bytes) == (bins.blocks as usize, bins.bytes),
                "{list:?} miscounts its blocks"
            );
            for node in ids.iter().map(|&id| &self.blocks[id]) {
                let found = self.blocks.at_least(list, node.bytes).next().is_some();
                ensure!(node.list == list && found, "{node:?} is in the wrong bin");
            }
            free.extend(ids);
        }
        for pool in self.pools.ids() {
            pending.extend(self.pools[pool].pending.iter().map(|entry| entry.id));
            members.extend(&self.pools[pool].members);
        }
        for (state, mut listed) in
            [(State::Free, free), (State::Pending, pending), (State::Live, members)]
        {
            let is_listed = |id| state != State::Live || self.pool_of(id) != PoolId::DEFAULT;
            let actual =
                self.all_blocks().filter(|&id| self.blocks[id].state == state && is_listed(id));
            let mut actual: Vec<_> = actual.collect();
            actual.sort_unstable();
            listed.sort_unstable();
            ensure!(actual == listed, "the list of {state:?} blocks is wrong");
        }
        ensure!(self.pages.addresses_add_up(), "addresses are miscounted");
        Ok(())
    }

    fn check_counters(&self) -> Result<(), String> {
        // Reserved, live, pending and requested bytes.
        let mut by_pool = vec![[0; 4]; self.pools.ids().count()];
        for id in self.all_blocks() {
            let (node, sums) = (&self.blocks[id], &mut by_pool[self.pool_of(id).0 as usize]);
            sums[0] += node.bytes;
            match node.state {
                State::Live => {
                    sums[1] += node.bytes;
                    sums[3] += self.owners[id].requested;
                }
                State::Pending => sums[2] += node.bytes,
                _ => {}
            }
        }
        let mut total = [0; 4];
        for (id, sums) in self.pools.ids().zip(by_pool) {
            let (pool, name) = (&self.pools[id], &self.pools[id].spec.name);
            let counted = [pool.reserved, pool.live, pool.pending.bytes];
            ensure!(counted == sums[..3], "pool {name} counts {counted:?} but holds {sums:?}");
            let paged: u64 = self.pages_of(id).iter().map(|page| page.1).sum();
            ensure!(paged == pool.reserved, "pool {name} has {paged} bytes of pages");
            ensure!(pool.reserved <= pool.spec.cap, "pool {name} is over its cap");
            if pool.holds_memory() {
                total = std::array::from_fn(|i| total[i] + sums[i]);
            }
        }
        let stats = &self.stats;
        let counted =
            [stats.reserved_bytes, stats.live_bytes, stats.pending_bytes, stats.requested_bytes];
        ensure!(counted == total, "the heap counts {counted:?} but holds {total:?}");
        let by_site: u64 = self.usage().iter().map(|usage| usage.bytes).sum();
        ensure!(by_site == stats.live_bytes, "call sites hold {by_site} bytes");
        let most = self.policy.limit.max(self.held_when_limited);
        ensure!(stats.reserved_bytes <= most, "the heap is over its limit");
        Ok(())
    }
}
