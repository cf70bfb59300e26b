//! Saving which of a pool's blocks are live, and going back to that.

use std::sync::{Arc, Weak};

use ebbtide::Result;
use ebbtide::plug_in::Silo;

use super::PoolId;
use crate::runtime::{RuntimeHandle, Shared, lock, shared};
use crate::status::{Out, Status, destroy, guarded, present, returning};

/// `ebbtide_checkpoint`, followed by what C does not see.
#[repr(C)]
pub struct Checkpoint {
    blocks: *const u64,
    block_count: usize,
    pool: PoolId,
    pub(super) addresses: Vec<u64>,
    /// The silo and the length of the block at each address.
    places: Vec<(Weak<Silo>, usize)>,
}

impl Shared {
    fn checkpoint(&self, pool: PoolId) -> Result<Checkpoint> {
        let (mut addresses, mut places) = (Vec::new(), Vec::new());
        for silo in self.pools.silos(pool)? {
            let (live, blocks) = (silo.live(), lock(&self.blocks));
            // The others have been freed, and wait for another GPU.
            for (address, len) in live.into_iter().filter(|live| blocks.get(live.0).is_some()) {
                addresses.push(address);
                places.push((Arc::downgrade(&silo), len as usize));
            }
        }
        let (blocks, block_count) = (addresses.as_ptr(), addresses.len());
        Ok(Checkpoint { blocks, block_count, pool, addresses, places })
    }

    fn restore(&self, saved: &Checkpoint) -> Result<()> {
        let silos = self.pools.silos(saved.pool)?;
        let places = saved.places.iter().map(|(silo, len)| {
            let silo = silos.iter().find(|open| Arc::as_ptr(open) == silo.as_ptr());
            let stale = || saved.pool.refusal("is not the one that this checkpoint was taken of");
            Ok((silo.ok_or_else(stale)?, *len))
        });
        let places = places.collect::<Result<Vec<_>>>()?;
        let await_other_streams = || match silos.iter().any(|silo| silo.may_hold_back()) {
            true => self.runtime.synchronize(),
            false => Ok(()),
        };

        // A wait that cannot succeed fails here, before anything has changed.
        let live = self.checkpoint(saved.pool)?.addresses;
        live.iter().try_for_each(|&address| self.peers.end_uses(address))?;
        self.peers.wait()?;
        await_other_streams()?;

        live.into_iter().for_each(|address| _ = self.free(address));
        await_other_streams()?;
        for (&address, (silo, len)) in saved.addresses.iter().zip(places) {
            self.serve(|| silo.alloc_at(address, len))?;
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_checkpoint_take(
    runtime: Option<&RuntimeHandle>,
    pool: PoolId,
    checkpoint: Out<Box<Checkpoint>>,
) -> Status {
    returning(checkpoint, || shared(runtime)?.checkpoint(pool).map(Box::new))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_checkpoint_restore(
    runtime: Option<&RuntimeHandle>,
    checkpoint: Option<&Checkpoint>,
) -> Status {
    guarded(|| shared(runtime)?.restore(present(checkpoint, "the checkpoint")?))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_checkpoint_destroy(checkpoint: Option<Box<Checkpoint>>) {
    destroy(checkpoint);
}
