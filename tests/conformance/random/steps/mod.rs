//! Everything that a random program can do. A step with nothing to act on does nothing.

macro_rules! or_skip {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(()),
        }
    };
}

mod bare_addresses;
mod buffers;
mod caches;
mod collectives;
mod failures;
mod graphs;
mod pools;
mod streams;

pub use caches::BLOCKS;
use ebbtide::{Result, Stream};
pub use failures::refuse_read;

use super::actor::Actor;
use super::one_of;

type Step = fn(&mut Actor) -> Result<()>;

macro_rules! weighted {
    ($($weight:literal $module:ident::$name:ident,)*) => {
        /// Each step's weight, name and code.
        pub const STEPS: &[(u32, &str, Step)] = &[$(($weight, stringify!($name), $module::$name)),*];
    };
}

weighted! {
    44 buffers::allocate,
    8 buffers::allocate_over_holes,
    36 buffers::drop_buffer,
    24 buffers::read_or_write,
    6 buffers::copy,
    3 buffers::offer_for_eviction,
    5 caches::cut_into_parts,
    4 caches::use_several_parts,
    6 caches::add_or_drop_growable,
    12 caches::commit_or_release,
    16 caches::use_growable,
    5 caches::add_or_drop_host_buffer,
    10 caches::swap,
    3 bare_addresses::use_bare_address,
    3 bare_addresses::use_by_address_and_drop,
    3 bare_addresses::forget_guard,
    8 bare_addresses::allocate_untracked,
    8 streams::fence_or_wait,
    4 streams::observe,
    4 streams::add_or_drop_stream,
    3 streams::hold_or_release,
    3 streams::fork,
    3 pools::trim_or_reserve,
    5 pools::add_or_drop_pool,
    4 pools::reset_sleep_or_wake,
    1 pools::drop_pool_with_moved_pages,
    1 pools::serve_requests,
    1 pools::evict_graph,
    12 collectives::collective,
    7 collectives::end_collective,
    1 collectives::leave,
    1 collectives::work_beside_late_receive,
    2 failures::abort_here,
    2 failures::abort_by_peer,
    6 failures::read_failed_result,
    3 failures::inject_failure,
    5 graphs::capture,
    8 graphs::launch,
    2 graphs::drop_graph,
    2 graphs::sleep_and_wake,
    2 graphs::foreign_graph,
}

fn stream(a: &mut Actor) -> Stream {
    a.streams[a.rng.usize(..a.streams.len())].clone()
}

/// A few sizes recur, so that exact fits happen; the rest spread from bytes to many pages.
fn words(a: &mut Actor) -> usize {
    let largest = one_of(&mut a.rng, &[64, 1 << 12, 1 << 18, 1 << 20, 1 << 22, 6 << 20]);
    if a.rng.bool() { largest } else { a.rng.usize(1..=largest) }
}
