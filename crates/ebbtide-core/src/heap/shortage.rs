//! What a request that does not fit lacks, which is what the application is asked for.

use super::{Heap, Request};

/// What stands in a request's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PressureCause {
    /// The runtime's limit. Dropping a buffer of any pool can help.
    Limit,
    /// The device is full. So too.
    Device,
    /// The cap of the pool that was asked. Only dropping its own buffers can help.
    PoolCap,
}

impl Heap {
    /// Changes the limit. What is held beyond it stays until it is idle, and nothing is added.
    pub fn set_limit(&mut self, bytes: u64) {
        self.policy.limit = bytes;
        self.held_when_limited = self.stats.reserved_bytes + self.pages.in_transit();
    }

    /// Why a request for `bytes` more in its pool fails, and how much it would still lack once all
    /// work had finished. `None` if no eviction could help.
    pub fn shortage(&self, request: &Request, device_free: u64) -> Option<(PressureCause, u64)> {
        let (bytes, pool) = (request.bytes, &self.pools[self.blocks.list(request.list).pool]);
        let cap = match pool.spec.symmetric && pool.reserved > 0 {
            true => pool.reserved,
            false => pool.spec.cap - pool.spec.cap % self.policy.granularity,
        };
        let pages = bytes.checked_next_multiple_of(self.policy.granularity)?;
        if bytes > cap || pages > self.policy.limit {
            return None;
        }
        let reachable = device_free.saturating_add(self.stats.reserved_bytes);
        let (cause, ceiling) = match reachable <= self.policy.limit {
            true => (PressureCause::Device, reachable),
            false => (PressureCause::Limit, self.policy.limit),
        };
        // Room beyond what the cap lets the pool take is of no use to it.
        let room = if pool.holds_memory() { cap.saturating_sub(pool.reserved) } else { u64::MAX };
        let shortfall = self.taken_bytes().saturating_add(pages.min(room)).saturating_sub(ceiling);
        let over_cap = (pool.live + bytes).saturating_sub(cap);
        if pool.holds_memory() && (over_cap > 0 || room == 0 || room < pages && shortfall == 0) {
            return Some((PressureCause::PoolCap, over_cap));
        }
        Some((cause, shortfall))
    }
}
