//! One suite for the simulator, the host backend and CUDA. See `docs/testing.md`.
//!
//! A scenario is a function of a [`harness::Bench`], and `suite!` makes a test of it for each
//! backend. Streams are called `a` (compute) and `b` (another); the communicator has its own.
//!
//! ```ignore
//! suite!(Plan::ranks(1), [sim, host, cuda]: a_read_follows_a_write);
//!
//! fn a_read_follows_a_write(t: &Bench) -> Result<()> {
//!     let (runtime, a) = t.open()?;
//!     let (b, mut x) = (runtime.stream()?, a.alloc(t.words(64))?);
//!     let _gate = a.hold()?; // makes the race certain
//!     a.fill(&mut x, 1)?;
//!     t.expect(&b, &x, 1) // a kernel on b, so the host does not wait
//! }
//! ```
//!
//! On the simulator it runs under three schedules, and fails if a rule is broken or anything is left
//! on the device. Sizes are divided by 32 on the host, and between ranks that share a GPU. On CUDA,
//! NCCL's first call of a size can block behind a held stream, so join with `t.join_warm`.
//!
//! # Under sanitizers
//!
//! Set `CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER` to the first line of a pair, and run the second.
//!
//! ```sh
//! valgrind -q --fair-sched=yes --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=definite --show-leak-kinds=definite
//! cargo test --release -p ebbtide-tests -- ::host --skip fills_the_device --skip a_kernel_that_panics --test-threads 1
//!
//! compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 9
//! cargo test -p ebbtide-tests -- --ignored --test-threads 1 no_byte_is_wrong every_collective_is_right
//! ```
//!
//! Filling the device needs gigabytes of valgrind's shadow memory, and a runtime whose kernel has
//! panicked leaks on purpose. Under compute-sanitizer, leave out the tests that need the device to
//! themselves, and `a_new_stream_inherits_no_order`, which destroys a stream behind a gate and hangs.
//! `a_rank_that_never_arrives` passes and then crashes at exit, under that tool only.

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
