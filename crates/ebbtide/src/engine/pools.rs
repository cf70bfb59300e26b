//! Pools beside the default one: opening them, allocating from them and closing them.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use ebbtide_core::{PoolId, PoolSpec, Request, Slice};

use super::{Engine, Operand, State, Storage, StreamState};
use crate::backend::Opaque;
use crate::locks::{Rank, Ranked};
use crate::{Element, Error, PoolStats, Result, lock};

/// A pool of the heap, closed on drop.
pub(crate) struct OpenPool {
    pub engine: Arc<Engine>,
    pub id: PoolId,
    /// The offloaded contents. Held while the pool falls asleep or wakes.
    pub(super) saved: Ranked<Option<Opaque>>,
}

impl OpenPool {
    pub(super) fn new(engine: &Arc<Engine>, spec: PoolSpec) -> Self {
        Self {
            id: engine.with_heap(|heap, timeline| heap.add_pool(timeline, spec)),
            engine: engine.clone(),
            saved: Ranked::new(Rank::Sleep, None),
        }
    }

    fn guaranteed(engine: &Arc<Engine>, spec: &PoolSpec, bytes: u64) -> Arc<Self> {
        let open = Self::new(engine, spec.clone());
        engine.state().heap.guarantee(open.id, bytes);
        Arc::new(open)
    }

    pub fn stats(&self) -> PoolStats {
        self.engine.with_heap(|heap, timeline| {
            heap.free_pending_in(timeline, self.id);
            heap.pool_stats(self.id)
        })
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
    /// The id of any pool but a registered one, which never changes.
    lasting_id: Option<PoolId>,
    pub spec: PoolSpec,
    reserve: u64,
}

impl NamedPool {
    #[track_caller]
    pub fn new(engine: &Arc<Engine>, spec: PoolSpec, reserve: u64) -> Result<Self> {
        let open = OpenPool::guaranteed(engine, &spec, reserve);
        engine.reserve(open.id, reserve)?;
        Ok(Self {
            engine: engine.clone(),
            lasting_id: (!spec.symmetric).then_some(open.id),
            open: Ranked::new(Rank::Pool, open),
            spec,
            reserve,
        })
    }

    pub fn is_registered(&self) -> bool {
        self.spec.symmetric
    }

    pub fn open(&self) -> Arc<OpenPool> {
        lock(&self.open).clone()
    }

    /// As [`NamedPool::open`], with new memory if a failure has retired the old.
    #[track_caller]
    fn usable(&self) -> Result<Arc<OpenPool>> {
        let engine = &self.engine;
        if !(self.is_registered() && engine.has_failures()) {
            return Ok(self.open());
        }
        let mut current = lock(&self.open);
        if engine.state().heap.is_retired(current.id) {
            *current = OpenPool::guaranteed(engine, &self.spec, self.reserve);
        }
        let open = current.clone();
        // The application's out-of-memory hook may use this pool.
        drop(current);
        engine.reserve(open.id, self.reserve).map(|()| open)
    }

    #[track_caller]
    #[inline]
    pub fn allocate<T: Element>(
        &self,
        stream: &Arc<StreamState>,
        len: usize,
    ) -> Result<(Storage, u64)> {
        let (engine, capture) = (&self.engine, stream.current_capture()?);
        let ((requested, bytes), origin) =
            (engine.sizes::<T>(len)?, engine.origin(Location::caller()));
        let mut request = Request { list: stream.list, bytes, requested, origin };
        if let Some(id) = self.lasting_id.filter(|_| capture.is_none()) {
            let state = &mut *engine.state();
            request.list = state.heap.list(id, Some(stream.id));
            if state.heap.is_at_hand(id)
                && let Some((block, address)) = state.heap.allocate(&state.timeline, &request)
            {
                return Ok((Storage::new(stream, Storage::count(state, stream, block)), address));
            }
        }
        let open = self.usable()?;
        request.list = engine.state().heap.list(open.id, Some(stream.id));
        let waiter = capture.is_none().then_some(&**stream);
        let (block, address) = stream.own(engine.allocate_slowly(&request, waiter)?);
        let storage = Storage::new(stream, block);
        if let Some(capture) = capture {
            capture.note_use(Operand::touching(Slice::whole(storage.block)))?;
        }
        Ok((storage, address))
    }

    pub fn reset(&self) -> Result<()> {
        let open = self.open();
        let State { heap, timeline, tracker, .. } = &mut *self.engine.state();
        Ok(heap.reset_pool(timeline, tracker, open.id)?)
    }

    /// The addresses of a registered pool's one page.
    #[track_caller]
    pub fn registered_range(&self) -> Result<(Arc<OpenPool>, Range<u64>)> {
        let open = self.usable()?;
        let pages = self.engine.state().heap.pages_of(open.id);
        match pages[..] {
            [(address, bytes)] if self.is_registered() => Ok((open, address..address + bytes)),
            _ => Err(Error::InvalidArgument(format!(
                "pool {:?} was not made with `PoolOptions::registered`",
                self.spec.name
            ))),
        }
    }
}
