//! Memory that is registered with the ranks' communicator.

use std::time::{Duration, Instant};

use ebbtide::{Pool, PoolOptions, Registration, Runtime};
use ebbtide_launch::Rank;

use crate::{Error, Result};

/// A pool with room for `buffers` of `bytes` each. All the ranks must call it.
pub(crate) fn pool(rank: &Rank, buffers: u64, bytes: u64, how: Registration) -> Result<Pool> {
    let runtime = rank.runtime();
    let room = buffers * bytes.max(1).next_multiple_of(runtime.device().granularity);
    let pool = runtime.pool(PoolOptions::new("registered").registered(room))?;
    match rank.communicator().register(&pool, how) {
        Err(ebbtide::Error::Unsupported(why)) => Err(Error::Input(why)),
        registered => Ok(registered.map(|()| pool)?),
    }
}

/// Waits until the page of a pool with no buffers left has gone back to the driver. The
/// communicator ends the registration in the background.
pub(crate) fn release(runtime: &Runtime, pool: Pool) -> Result<()> {
    runtime.synchronize()?;
    runtime.trim()?;
    let others = runtime.stats().reserved_bytes - pool.stats().reserved_bytes;
    drop(pool);
    let (began, deadline) = (Instant::now(), runtime.settings().deadline());
    while runtime.stats().reserved_bytes > others {
        if began.elapsed() > deadline {
            let message = format!("NCCL did not let go of a registered pool within {deadline:?}");
            return Err(ebbtide::Error::Unavailable(message).into());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
