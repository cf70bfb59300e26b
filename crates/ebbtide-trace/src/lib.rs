//! Memory snapshots for ebbtide and PyTorch: reading, writing, replay, diagnosis and reports.
#![forbid(unsafe_code)]

mod diagnose;
mod error;
mod export;
mod file;
mod format;
mod ledger;
mod limits;
mod names;
mod perfetto;
mod pickle;
mod ranges;
mod recording;
mod replay;
pub mod report;
mod timeline;
mod trace;
mod units;

pub use diagnose::{
    DeviceUsage, Finding, FindingKind, Growth, Inspection, SiteGrowth, SiteUsage, Split,
};
pub use error::Error;
pub use export::save_on_out_of_memory;
pub use file::{check_writable, write_whole};
pub use recording::Recording;
pub use replay::Replay;
pub use timeline::Sample;
pub use trace::{Op, Trace};
pub use units::{Bytes, Count};
