//! One suite for the simulator, the host backend and CUDA. See `docs/testing.md`.
//!
//! A scenario is a function of a [`harness::Bench`], and `suite!` makes a test of it for each
//! backend. Streams are called `a` (compute) and `b` (another); the communicator has its own.

#[macro_use]
mod harness;

mod all_to_all;
mod bare_addresses;
mod collectives;
mod deadlines;
mod dropped_pools;
mod eviction;
mod failures;
mod forks;
mod graphs;
mod growable;
mod history;
mod injection;
mod late_senders;
mod lifetimes;
mod memory;
mod misuse;
mod narrow_types;
mod notices;
mod parts;
mod patterns;
mod pinned;
mod pools;
mod random;
mod recovery;
mod registration;
mod soak;
mod spoilt;
mod streams;
mod tight_fits;
mod trials;
mod untracked;
mod views;
