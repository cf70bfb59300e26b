//! Memory that NCCL hands to the peers, who then reach it by themselves.
//!
//! Its pages must stay where they are for as long as it is registered. So only a registered pool
//! may be, and the communicator ends a registration before the pool's page is released.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_core::PoolId;

use super::Watchdog;
use crate::backend::{Call, Opaque};
use crate::engine::{Engine, NamedPool};
use crate::{Error, Result, background, lock};

/// Keeps a pool's page mapped until its registration has ended.
pub(super) struct Registered {
    pub pool: PoolId,
    addresses: Range<u64>,
    token: Option<Opaque>,
    engine: Arc<Engine>,
    /// A thread has been started to end it.
    ending: bool,
}

impl Drop for Registered {
    fn drop(&mut self) {
        drop(self.token.take());
        *self.engine.state().heap.registrations(self.pool) -= 1;
    }
}

impl Watchdog {
    pub fn register(&self, pool: &NamedPool, window: bool) -> Result<()> {
        let (open, addresses) = pool.registered_range()?;
        // NCCL places a window by what each rank has ended so far, so that must not be a matter
        // of timing.
        let dropped = if window { self.await_dropped_pools()? } else { Vec::new() };
        let register = || {
            self.end_registrations(&dropped);
            let bytes = addresses.end - addresses.start;
            let token = Some(self.link.register(addresses.start, bytes, window)?);
            let (pool, engine) = (open.id, self.engine.clone());
            *engine.state().heap.registrations(pool) += 1;
            let registered = Registered { pool, addresses, token, engine, ending: false };
            let mut watch = lock(&self.watch);
            if watch.failure.is_some() {
                self.engine.state().heap.retire_pool(pool);
            }
            watch.registered.push(registered);
            Ok(())
        };
        self.engine.charge("NCCL", || self.blocking_call("register", register))
    }

    /// Fails if capturing these calls would have NCCL register pages that may later move or go.
    pub(super) fn check_capturable(&self, calls: &[Call]) -> Result<()> {
        if self.world == 1 || !self.link.registers_in_captures() {
            return Ok(());
        }
        let (ours, watch) = (&self.engine.addresses, lock(&self.watch));
        let is_fixed = |address| watch.registered.iter().any(|r| r.addresses.contains(&address));
        let with_data = calls.iter().filter(|call| call.count > 0);
        let mut addresses = with_data.flat_map(|call| [call.input, call.output]);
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
    pub(super) fn deregister_dropped_pools(self: &Arc<Self>) {
        let engine = &self.engine;
        let pools: Vec<_> =
            lock(&self.watch).registered.iter().filter(|r| !r.ending).map(|r| r.pool).collect();
        for pool in pools {
            let Some(work) = engine.with_heap(|heap, timeline| heap.last_work_in(timeline, pool))
            else {
                continue;
            };
            if !work.is_empty() {
                // A failure to ask only puts this off.
                let _ = engine.poll(&work, Duration::ZERO);
                continue;
            }
            let watchdog = self.clone();
            let mut watch = lock(&self.watch);
            let of_pool = watch.registered.iter_mut().filter(|registered| registered.pool == pool);
            if of_pool.fold(false, |new, r| new | !std::mem::replace(&mut r.ending, true)) {
                drop(watch);
                background::tear_down((watchdog, pool), |(watchdog, pool)| {
                    watchdog.deregister(pool)
                });
            }
        }
    }

    /// The registered pools that have no handle or buffer left, once their work has finished.
    fn await_dropped_pools(&self) -> Result<Vec<PoolId>> {
        let (engine, mut dropped) = (&self.engine, Vec::new());
        let pools: Vec<_> = lock(&self.watch).registered.iter().map(|r| r.pool).collect();
        for pool in pools {
            let Some(work) = engine.with_heap(|heap, timeline| heap.last_work_in(timeline, pool))
            else {
                continue;
            };
            work.into_iter().try_for_each(|work| engine.wait_on_host(work, "a pool's work"))?;
            dropped.push(pool);
        }
        Ok(dropped)
    }

    /// The caller has the turn. Meanwhile an id may have gone to a new pool, which is left alone.
    fn end_registrations(&self, pools: &[PoolId]) {
        let (mut watch, state) = (lock(&self.watch), self.engine.state());
        let is_due = |pool| pools.contains(&pool) && state.heap.is_drained(&state.timeline, pool);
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
            && let Err(error) = self.engine.release_unwanted(usize::MAX)
        {
            tracing::warn!(%error, "could not give a dropped pool's pages back");
        }
    }
}
