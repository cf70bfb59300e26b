//! A stream-ordered GPU allocator and NCCL collectives that share one lifetime tracker.
//!
//! The [`Runtime`] knows which [`Stream`] is ordered after which. A [`Buffer`] remembers its last
//! use on each stream, so it can be dropped at any time, on any thread: its memory goes to the next
//! request that is ordered after those uses, and to no other. A [`Communicator`]'s collectives are
//! tracked the same way, so none can leak a buffer or write into one that was handed out again.
//!
//! ```
//! use ebbtide::{CommId, Communicator, Reduce, Runtime};
//!
//! let runtime = Runtime::builder().limit("1GiB").open()?;
//! let compute = runtime.stream()?;
//! let comm = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
//!
//! let y = compute.upload(&[1.0f32, 2.0, 3.0])?;
//! let reducing = comm.all_reduce(&compute, y, Reduce::Sum)?; // runs on the communicator's stream
//! let y = reducing.wait(&compute)?; // a wait on the device; the host goes on
//! assert_eq!(compute.read(&y)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), ebbtide::Error>(())
//! ```

mod access;
mod account;
mod backend;
mod background;
mod buffer;
mod comm;
mod comm_id;
mod device;
mod element;
mod engine;
mod error;
mod eviction;
mod fence;
mod graph;
mod growable;
mod host_buffer;
mod interop;
mod locks;
mod metrics;
mod notices;
mod out_of_memory;
#[doc(hidden)]
pub mod plug_in;
mod pool;
mod runtime;
mod settings;
pub mod sim;
mod stream;
mod swap;
mod tag;
mod transfer;

pub use access::Access;
pub use account::{Account, AccountLine, Budget};
pub use backend::books::AccountBasis;
pub use backend::cuda::public as cuda;
#[doc(hidden)]
pub use background::await_teardowns;
pub use buffer::{Buffer, GrowableBuffer, Readable, View, ViewMut, Writable};
pub use comm::{Communicator, Finished, Group, InFlight, Registration};
pub use comm_id::CommId;
pub use cudarc;
pub use device::{BackendKind, Device};
pub use ebbtide_core::{
    Action, Block, BlockState, CollectiveId, Event, Holder, Origin, PoolStats, PressureCause,
    Segment, Snapshot, Stats, StreamInfo, Trimmed, Usage,
};
pub use element::{DType, Element, F8E4M3, F8E5M2, Reduce};
pub use error::{CollectiveError, Error, FailureCause, Refused, Result};
pub use eviction::Evictor;
pub use fence::{Fence, Reached};
pub use graph::{Graph, GraphPool};
pub use half::{bf16, f16};
pub use host_buffer::HostBuffer;
use locks::lock;
pub use metrics::prometheus;
pub use out_of_memory::{OutOfMemory, Pressure};
pub use pool::{Pool, PoolOptions, Sleep};
pub use runtime::{Builder, HistoryOptions, Runtime};
pub use settings::{SettingEntry, SettingSource, Settings, parse_size};
pub use stream::{Gate, Stream};
pub use tag::{Tag, tag};

/// The backend that keeps real bytes in host memory.
pub mod host {
    pub use crate::backend::host::Transport;
}
