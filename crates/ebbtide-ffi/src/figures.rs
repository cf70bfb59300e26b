//! The runtime's counters.

use crate::runtime::{RuntimeHandle, lock, shared};
use crate::status::{Out, Status, guarded, returning};
use crate::table::Tallies;

macro_rules! stats_for_c {
    ($($field:ident),*) => {
        /// `ebbtide_stats`
        #[repr(C)]
        pub struct Stats {
            $($field: u64),*
        }

        impl From<ebbtide::Stats> for Stats {
            fn from(stats: ebbtide::Stats) -> Self {
                Self { $($field: stats.$field),* }
            }
        }
    };
}

stats_for_c!(
    live_bytes,
    requested_bytes,
    pending_bytes,
    free_bytes,
    reserved_bytes,
    peak_live_bytes,
    peak_requested_bytes,
    peak_reserved_bytes,
    allocations,
    frees,
    pages_created,
    pages_released,
    pages_moved,
    inserted_waits,
    out_of_memory
);

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_get_stats(runtime: Option<&RuntimeHandle>, stats: Out<Stats>) -> Status {
    returning(stats, || Ok(shared(runtime)?.runtime.stats().into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_get_tallies(
    runtime: Option<&RuntimeHandle>,
    tallies: Out<Tallies>,
) -> Status {
    returning(tallies, || Ok(lock(&shared(runtime)?.blocks).tallies))
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_reset_peaks(runtime: Option<&RuntimeHandle>) -> Status {
    guarded(|| {
        let shared = shared(runtime)?;
        shared.runtime.reset_peaks();
        lock(&shared.blocks).reset_peaks();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ebbtide_available_bytes(
    runtime: Option<&RuntimeHandle>,
    bytes: Out<u64>,
) -> Status {
    returning(bytes, || Ok(shared(runtime)?.runtime.budget()?.available_bytes))
}
