//! Pools beside the default one: opening and closing them, and their sleep.

use std::ops::Range;
use std::sync::Arc;

use ebbtide_core::{PoolId, PoolKind, PoolSpec, Refusal};

use super::mapping::Page;
use super::{Engine, Operand, Storage, StreamState};
use crate::backend::Opaque;
use crate::locks::{Rank, Ranked, set_aside};
use crate::{Element, Error, PoolStats, Result, lock};

/// A pool of the heap, closed on drop.
pub(crate) struct OpenPool {
    pub engine: Arc<Engine>,
    pub(super) id: PoolId,
}

impl OpenPool {
    pub(super) fn new(engine: &Arc<Engine>, spec: PoolSpec) -> Self {
        Self { id: engine.state().heap.add_pool(spec), engine: engine.clone() }
    }

    fn guaranteed(engine: &Arc<Engine>, spec: &PoolSpec, bytes: u64) -> Arc<Self> {
        let open = Self::new(engine, spec.clone());
        engine.state().heap.guarantee(open.id, bytes);
        Arc::new(open)
    }

    pub fn stats(&self) -> PoolStats {
        let heap = &mut self.engine.state().heap;
        heap.settle();
        heap.pool_stats(self.id)
    }
}

impl Drop for OpenPool {
    fn drop(&mut self) {
        self.engine.state().heap.close_pool(self.id);
    }
}

pub(crate) struct NamedPool {
    pub engine: Arc<Engine>,
    /// Replaced when a failure has retired it.
    open: Ranked<Arc<OpenPool>>,
    pub spec: PoolSpec,
    reserve: u64,
    /// The offloaded contents. Held while the pool falls asleep or wakes.
    saved: Ranked<Option<Opaque>>,
}

impl NamedPool {
    #[track_caller]
    pub fn new(engine: &Arc<Engine>, spec: PoolSpec, reserve: u64) -> Result<Self> {
        let open = OpenPool::guaranteed(engine, &spec, reserve);
        engine.reserve(open.id, reserve)?;
        Ok(Self {
            engine: engine.clone(),
            open: Ranked::new(Rank::Pool, open),
            spec,
            reserve,
            saved: Ranked::new(Rank::Sleep, None),
        })
    }

    pub fn is_registered(&self) -> bool {
        self.spec.kind == PoolKind::Registered
    }

    pub fn open(&self) -> Arc<OpenPool> {
        lock(&self.open).clone()
    }

    /// As [`NamedPool::open`], with new memory if a failure has retired the old.
    #[track_caller]
    fn usable(&self) -> Result<Arc<OpenPool>> {
        let (engine, mut open) = (&self.engine, lock(&self.open));
        if self.is_registered() && engine.has_failures() {
            if engine.state().heap.is_retired(open.id) {
                *open = OpenPool::guaranteed(engine, &self.spec, self.reserve);
            }
            // This can run the application's out-of-memory hook, which no rank binds.
            let _aside = set_aside();
            engine.reserve(open.id, self.reserve)?;
        }
        Ok(open.clone())
    }

    #[track_caller]
    pub fn allocate<T: Element>(
        &self,
        stream: &Arc<StreamState>,
        len: usize,
    ) -> Result<(Storage, u64)> {
        let (engine, open) = (&self.engine, self.usable()?);
        let lane = engine.state().heap.lane(open.id, Some(stream.id));
        let (request, capture) = (engine.request::<T>(lane, len)?, stream.current_capture()?);
        let waiter = capture.is_none().then_some(&**stream);
        let (storage, address) = stream.own(engine.allocate_slowly(&request, waiter)?);
        if let Some(capture) = capture {
            capture.note_use(Operand::touching(storage.block))?;
        }
        Ok((storage, address))
    }

    pub fn reset(&self) -> Result<()> {
        let open = self.open();
        let outcome = self.engine.state().heap.reset_pool(open.id);
        Ok(outcome?)
    }

    pub fn sleep(&self, offload: bool) -> Result<()> {
        let (engine, id, mut saved) = (&self.engine, self.open().id, lock(&self.saved));
        if self.open().stats().asleep {
            return Ok(());
        }
        let orders = engine.state().heap.take_idle_of(id);
        engine.release(orders)?;
        let work = engine.state().heap.begin_sleep(id)?;
        let pages = engine.state().heap.pages_of(id);
        let outcome =
            work.iter().try_for_each(|&stamp| engine.wait_on_host(stamp, "a pool's work"));
        match outcome.and_then(|()| engine.unmap_all(&pages, offload)) {
            Ok(offloaded) => *saved = offloaded,
            Err(error) => {
                engine.state().heap.cancel_sleep(id);
                return Err(error);
            }
        }
        // A page that the driver refuses is offered again at the next trim.
        pages.iter().for_each(|&(_, _, page)| _ = engine.release_page(page));
        engine.state().heap.finish_sleep(id);
        Ok(())
    }

    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        let (engine, id, mut saved) = (&self.engine, self.open().id, lock(&self.saved));
        let pages = engine.state().heap.pages_of(id);
        if self.try_wake(&pages, saved.as_ref())? || {
            engine.release_idle(u64::MAX)?;
            self.try_wake(&pages, saved.as_ref())?
        } {
            *saved = None;
            return Ok(());
        }
        drop(saved);
        Err(engine.pool_out_of_memory(id, pages.iter().map(|page| page.1).sum()))
    }

    /// Returns false if there is no room.
    fn try_wake(&self, pages: &[Page], saved: Option<&Opaque>) -> Result<bool> {
        let (engine, id) = (&self.engine, self.open().id);
        let begun = engine.state().heap.begin_wake(id);
        match begun {
            Ok(true) => {}
            Ok(false) => return Ok(true),
            Err(Refusal::OverLimit(_)) => return Ok(false),
            Err(refusal) => return Err(refusal.into()),
        }
        let outcome = engine.map_all(pages, saved);
        let handles = outcome.as_ref().ok().and_then(Option::as_deref);
        engine.state().heap.finish_wake(id, handles);
        outcome.map(|handles| handles.is_some())
    }

    /// The addresses of a registered pool's one page.
    #[track_caller]
    pub fn registered_range(&self) -> Result<(Arc<OpenPool>, Range<u64>)> {
        let open = self.usable()?;
        let pages = self.engine.state().heap.pages_of(open.id);
        match pages[..] {
            [(address, bytes, _)] if self.is_registered() => Ok((open, address..address + bytes)),
            _ => Err(Error::InvalidArgument(format!(
                "pool {:?} was not made with `PoolOptions::registered`",
                self.spec.name
            ))),
        }
    }
}
