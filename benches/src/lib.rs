//! Plays the same allocator calls through ebbtide and through its peers, and reports time and memory.
//!
//! A [`Workload`] is turned into flat lists of operations before any clock starts. Each allocator then
//! walks those lists in a loop of its own, and is called there as its users would call it.

pub mod allocators;
pub mod footprint;
pub mod measure;
pub mod report;
pub mod script;
pub mod spread;
mod table;
pub mod workloads;

pub use workloads::Workload;
