//! Starts or finds the ranks of a job, and gives each a [`Runtime`](ebbtide::Runtime) and a
//! [`Communicator`](ebbtide::Communicator).
//!
//! Under `mpirun` or `srun` each process is one rank, which needs the `mpi` feature. With no
//! launcher the job starts its own ranks: threads on the host and sim backends, and on CUDA one
//! process for each, running the same command line.
//!
//! ```
//! use ebbtide::{BackendKind, Reduce};
//! use ebbtide_launch::{Error, Launch};
//!
//! let job = Launch::new().backend(BackendKind::Host).ranks(Some(3)).plan()?;
//! let sum = job.run(|rank| {
//!     let stream = rank.runtime().stream()?;
//!     let mine = stream.upload(&[rank.index() as i32 + 1])?;
//!     let sum = rank.communicator().all_reduce(&stream, mine, Reduce::Sum)?.wait(&stream)?;
//!     Ok::<_, Error>(stream.read(&sum)?)
//! })?;
//! assert_eq!(sum, Some(vec![6]));
//! # Ok::<(), Error>(())
//! ```

mod environment;
mod error;
mod exchange;
mod gpu;
mod job;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod processes;
mod rank;
mod signals;
mod threads;
mod transport;

pub use error::Error;
pub use job::{Job, Launch, MAX_RANKS};
pub use launcher::Launcher;
pub use rank::{Placement, Rank};
pub use transport::Transport;

/// Whether this build can take its ranks from MPI.
pub const HAS_MPI: bool = cfg!(feature = "mpi");
