//! Memory that NCCL hands to the peers, who then reach it by themselves.
//!
//! Its pages must stay where they are for as long as it is registered. So only a registered pool
//! may be, and the communicator ends a registration before the pool's page is released.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_core::PoolId;

use super::Communicator;
use super::health::Health;
use crate::backend::{Call, Opaque};
use crate::{Error, Pool, Result, Runtime, background, lock};

/// How a pool is registered with NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Registration {
    /// As user buffers.
    Buffers,
    /// As a symmetric window, which needs NCCL 2.29.7. Registering is then itself a collective.
    Window,
}

/// Keeps a pool's page mapped until its registration has ended.
pub(super) struct Registered {
    pub pool: PoolId,
    addresses: Range<u64>,
    token: Option<Opaque>,
    runtime: Runtime,
    /// A thread has been started to end it.
    ending: bool,
}

impl Drop for Registered {
    fn drop(&mut self) {
        drop(self.token.take());
        let registered = &mut self.runtime.shared.state().registered;
        let place = registered.iter().position(|&pool| pool == self.pool);
        place.map(|place| registered.swap_remove(place));
    }
}

impl Communicator {
    /// Registers a pool made with [`PoolOptions::registered`](crate::PoolOptions::registered), so
    /// that NCCL may skip its own copies. If one rank passes registered buffers to a call, all must.
    ///
    /// If the communicator fails, a late peer may still write into that memory. The pool's buffers
    /// can then no longer be used, and it takes new memory for the next ones.
    pub fn register(&self, pool: &Pool, registration: Registration) -> Result<()> {
        let (runtime, health) = (self.runtime(), &self.member.health);
        let (open, addresses) = pool.registered_range(runtime)?;
        // NCCL places a window by what each rank has ended so far, so that must not be a matter
        // of timing.
        let dropped = match registration {
            Registration::Window => health.await_dropped_pools()?,
            Registration::Buffers => Vec::new(),
        };
        let register = || {
            health.end_registrations(&dropped);
            let (bytes, window) =
                (addresses.end - addresses.start, registration == Registration::Window);
            let token = Some(health.link.register(addresses.start, bytes, window)?);
            let (pool, runtime) = (open.id, runtime.clone());
            runtime.shared.state().registered.push(pool);
            let registered = Registered { pool, addresses, token, runtime, ending: false };
            let mut watch = lock(&health.watch);
            if watch.failure.is_some() {
                registered.runtime.shared.state().heap.retire_pool(pool);
            }
            watch.registered.push(registered);
            Ok(())
        };
        runtime.charge("NCCL", || health.blocking_call("register", register))
    }
}

impl Health {
    /// Fails if capturing these calls would have NCCL register pages that may later move or go.
    pub fn check_capturable(&self, calls: &[Call]) -> Result<()> {
        if self.world == 1 || !self.link.registers_in_captures() {
            return Ok(());
        }
        let (ours, watch) = (self.runtime.address_range(), lock(&self.watch));
        let is_fixed = |address| watch.registered.iter().any(|r| r.addresses.contains(&address));
        let mut addresses = calls.iter().flat_map(|call| [call.input, call.output]);
        if addresses.all(|address| !ours.contains(&address) || is_fixed(address)) {
            return Ok(());
        }
        Err(Error::Capture(
            "NCCL would register this collective's pages, which then could neither move nor be \
             freed; set NCCL_GRAPH_REGISTER=0, or use a pool registered with this communicator"
                .into(),
        ))
    }

    /// Ends the registrations that no buffer or work needs any more. That can wait for a peer, so
    /// it happens on a thread of its own, as a call with a deadline.
    pub fn deregister_dropped_pools(self: &Arc<Self>) {
        let shared = &self.runtime.shared;
        let pools: Vec<_> =
            lock(&self.watch).registered.iter().filter(|r| !r.ending).map(|r| r.pool).collect();
        for pool in pools {
            let Some(work) = shared.state().heap.last_work_in(pool) else { continue };
            if !work.is_empty() {
                // A failure to ask only puts this off.
                let _ = shared.poll(&work, Duration::ZERO);
                continue;
            }
            let health = self.clone();
            let mut watch = lock(&self.watch);
            let of_pool = watch.registered.iter_mut().filter(|registered| registered.pool == pool);
            if of_pool.fold(false, |new, r| new | !std::mem::replace(&mut r.ending, true)) {
                drop(watch);
                background::tear_down((health, pool), |(health, pool)| health.deregister(pool));
            }
        }
    }

    /// The registered pools that have no handle or buffer left, once their work has finished.
    fn await_dropped_pools(&self) -> Result<Vec<PoolId>> {
        let (shared, mut dropped) = (&self.runtime.shared, Vec::new());
        let pools: Vec<_> = lock(&self.watch).registered.iter().map(|r| r.pool).collect();
        for pool in pools {
            let Some(work) = shared.state().heap.last_work_in(pool) else { continue };
            work.into_iter().try_for_each(|work| shared.wait_on_host(work, "a pool's work"))?;
            dropped.push(pool);
        }
        Ok(dropped)
    }

    /// The caller has the turn. Meanwhile an id may have gone to a new pool, which is left alone.
    fn end_registrations(&self, pools: &[PoolId]) {
        let (mut watch, state) = (lock(&self.watch), self.runtime.shared.state());
        let is_due = |pool| pools.contains(&pool) && state.heap.is_closed_and_drained(pool);
        let ended: Vec<_> = watch.registered.extract_if(.., |r| is_due(r.pool)).collect();
        drop((state, watch));
        drop(ended);
    }

    fn deregister(&self, pool: PoolId) {
        let end = || {
            self.end_registrations(&[pool]);
            Ok(())
        };
        // If the communicator is ending, that ends them.
        if self.blocking_call("deregister", end).is_ok()
            && let Err(error) = self.runtime.shared.release_closed_pools()
        {
            tracing::warn!(%error, "could not give a dropped pool's pages back");
        }
    }
}
