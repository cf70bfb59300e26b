//! Private pools: memory that the application's own graphs refer to.
//!
//! The runtime sees neither a graph's launches nor how its branches are ordered. So a pool keeps a
//! [`Silo`] for each stream: a block goes only to the stream that freed it, and everything stays
//! mapped in place until the pool's last reference goes.

mod checkpoint;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use ebbtide::plug_in::{self, Pause, Silo};
use ebbtide::{Buffer, Error, Result, Runtime, Stream};
use foldhash::HashMap;

use crate::runtime::{RuntimeHandle, lock, shared};
use crate::status::{Out, Status, guarded, returning};
use crate::stream::{StreamHandle, handle};

/// `ebbtide_pool_id`. The default stands for no pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct PoolId(u64, u64);

/// `ebbtide_owner`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Owner {
    pub pool: PoolId,
    pub stream: u64,
}

#[derive(Default)]
pub struct Pools {
    /// No device call is made under this lock, and so no silo is dropped under it.
    open: Mutex<BTreeMap<PoolId, Pool>>,
    /// By silo. A history can tell of silos that are gone, so these few bytes stay.
    owners: Mutex<HashMap<u64, Owner>>,
}

#[derive(Default)]
struct Pool {
    references: u64,
    /// By the number of their stream.
    silos: HashMap<u64, Arc<Silo>>,
    /// Between a begin and its end.
    is_begun: bool,
    /// Held while that may be for a capture.
    pause: Option<Pause>,
    lends: bool,
}

impl Pools {
    fn with<R>(&self, id: PoolId, act: impl FnOnce(&mut Pool) -> Result<R>) -> Result<R> {
        act(lock(&self.open).get_mut(&id).ok_or_else(|| id.refusal("does not exist"))?)
    }

    fn retain(&self, id: PoolId) -> Result<()> {
        if id == PoolId::default() {
            return Err(id.refusal("stands for no pool"));
        }
        lock(&self.open).entry(id).or_default().references += 1;
        Ok(())
    }

    fn release(&self, id: PoolId) -> Result<()> {
        let mut open = lock(&self.open);
        let pool = open.get_mut(&id).ok_or_else(|| id.refusal("does not exist"))?;
        pool.references -= 1;
        // A capture that failed may never be ended, and then its pause goes here too.
        let released = if pool.references == 0 { open.remove(&id) } else { None };
        drop(open);
        drop(released);
        Ok(())
    }

    fn begin(&self, id: PoolId, runtime: &Runtime) -> Result<()> {
        let pause = plug_in::pause(runtime);
        self.retain(id)?;
        self.with(id, |pool| {
            if std::mem::replace(&mut pool.is_begun, true) {
                pool.references -= 1;
                return Err(id.refusal("is already recording"));
            }
            pool.pause = Some(pause);
            Ok(())
        })
    }

    fn end(&self, id: PoolId) -> Result<()> {
        self.with(id, |pool| {
            pool.pause = None;
            let was_begun = std::mem::take(&mut pool.is_begun);
            was_begun.then_some(()).ok_or_else(|| id.refusal("is not recording"))
        })
    }

    /// The silo for a request that is about to be made.
    fn silo(&self, id: PoolId, stream: &Stream) -> Result<Arc<Silo>> {
        // A graph is given only its capture's requests. Any other shows that the pool was begun
        // for something else, which can last long and must not keep streams from sharing memory.
        let is_capturing = plug_in::is_capturing(stream)?;
        self.with(id, |pool| {
            let pause = pool.pause.take();
            pool.pause = (is_capturing && pool.is_begun)
                .then(|| pause.unwrap_or_else(|| plug_in::pause(stream.runtime())));
            let silo = pool.silos.entry(stream.id()).or_insert_with(|| {
                let silo = Silo::new(stream, |silo| format!("private {id}{SILO_MARK}{silo}"));
                lock(&self.owners).insert(silo.id(), Owner { pool: id, stream: stream.id() });
                Arc::new(silo)
            });
            Ok(silo.clone())
        })
    }

    fn silos(&self, id: PoolId) -> Result<Vec<Arc<Silo>>> {
        self.with(id, |pool| Ok(pool.silos.values().cloned().collect()))
    }

    /// A free block of a pool that lends, for a request that nothing else can serve.
    #[cold]
    pub fn lend(&self, stream: &Stream, bytes: usize) -> Option<Buffer<u8>> {
        let open = lock(&self.open);
        let lenders = open.values().filter(|pool| pool.lends);
        let silos: Vec<_> =
            lenders.filter_map(|pool| pool.silos.get(&stream.id()).cloned()).collect();
        drop(open);
        silos.iter().find_map(|silo| silo.alloc(bytes).ok())
    }

    /// What a stream's number in a snapshot stands for.
    pub fn owner_of_stream(&self, stream: u64) -> Owner {
        lock(&self.owners).get(&stream).copied().unwrap_or(Owner { stream, ..Owner::default() })
    }

    /// The same for a pool's name, if that is a silo's.
    pub fn owner_of_pool(&self, name: &str) -> Option<Owner> {
        Some(self.owner_of_stream(name.rsplit_once(SILO_MARK)?.1.parse().ok()?))
    }
}

const SILO_MARK: &str = ", silo ";

impl PoolId {
    fn refusal(self, problem: &str) -> Error {
        Error::InvalidArgument(format!("pool {self} {problem}"))
    }
}

impl fmt::Display for PoolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {})", self.0, self.1)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_retain(runtime: Option<&RuntimeHandle>, pool: PoolId) -> Status {
    guarded(|| shared(runtime)?.pools.retain(pool))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_release(runtime: Option<&RuntimeHandle>, pool: PoolId) -> Status {
    guarded(|| shared(runtime)?.pools.release(pool))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_references(
    runtime: Option<&RuntimeHandle>,
    pool: PoolId,
    count: Out<u64>,
) -> Status {
    returning(count, || {
        Ok(lock(&shared(runtime)?.pools.open).get(&pool).map_or(0, |pool| pool.references))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_begin(runtime: Option<&RuntimeHandle>, pool: PoolId) -> Status {
    guarded(|| {
        let shared = shared(runtime)?;
        shared.pools.begin(pool, &shared.runtime)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_end(runtime: Option<&RuntimeHandle>, pool: PoolId) -> Status {
    guarded(|| shared(runtime)?.pools.end(pool))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_lend(
    runtime: Option<&RuntimeHandle>,
    pool: PoolId,
    lends: bool,
) -> Status {
    guarded(|| {
        shared(runtime)?.pools.with(pool, |pool| {
            pool.lends = lends;
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_pool_alloc(
    stream: Option<&StreamHandle>,
    pool: PoolId,
    bytes: usize,
    block: Out<*mut c_void>,
) -> Status {
    returning(block, || {
        let StreamHandle { stream, owner } = handle(stream)?;
        let silo = owner.pools.silo(pool, stream)?;
        if bytes == 0 { Ok(ptr::null_mut()) } else { owner.serve(|| silo.alloc(bytes)) }
    })
}
