//! Tensor-parallel workloads, and the ways of running their collectives that `ebbtide compare`
//! sets side by side. Also the all-reduce benchmark.
//!
//! ```
//! use ebbtide::BackendKind;
//! use ebbtide_launch::Launch;
//! use ebbtide_tp::{Comparison, Mode, Model};
//!
//! let mut comparison = Comparison::new(Model::preset("llama-3.1-8b")?, vec![32768]);
//! comparison.modes = vec![Mode::Inplace, Mode::LeakyInplace];
//! let job = Launch::new().backend(BackendKind::Sim).plan()?;
//! let report = job.run(|rank| comparison.run(rank, &|_| {}))?.expect("rank 0 is here");
//! let buffers = |row: usize| report.modes[row].peak_bytes_above_resident() / report.buffer_bytes;
//! assert_eq!((buffers(0), buffers(1)), (1, 64));
//! # Ok::<(), ebbtide_tp::Error>(())
//! ```

pub mod all_reduce;
mod branch;
mod capture;
mod check;
mod comparison;
mod error;
mod input;
mod kernels;
mod limits;
mod measure;
mod modes;
mod network;
mod reference;
mod registered;
mod report;
mod routing;
mod shape;
mod table;
mod values;

pub use comparison::{Comparison, Precision, Progress};
pub use error::{Error, Result};
pub use input::{Experts, Model, Requests, read_requests};
pub use modes::Mode;
pub use report::{ModeReport, Report};
pub use shape::Workload;
