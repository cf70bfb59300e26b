//! What only the CUDA backend does: loading, cudarc, NCCL between processes, and the account.
//!
//! `cargo test -p ebbtide --test cuda -- --include-ignored` runs them all, on one GPU.

mod account;
mod driver;
mod interop;
mod loading;
mod nccl;
mod nvml;
mod pages;
mod processes;
mod stand_ins;

use ebbtide::{BackendKind, Builder, Runtime};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const MIB: u64 = 1 << 20;

/// Deadlines are short, so that a failure does not look like a hang.
fn on_gpu() -> Builder {
    let builder = Runtime::builder().backend(BackendKind::Cuda);
    builder.set("deadline", "20s").set("join_deadline", "30s")
}
