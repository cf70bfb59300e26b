//! Which backend and device a runtime runs on.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// What carries out a runtime's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// CUDA if there is a GPU, and the host if there is no driver or no device. A driver that
    /// fails is an error.
    #[default]
    Auto,
    /// An NVIDIA GPU, with NCCL.
    Cuda,
    /// Real bytes in host memory, with a thread for each stream.
    Host,
    /// No bytes: a simulated schedule with a race checker.
    Sim,
}

const NAMES: [(BackendKind, &str); 4] = [
    (BackendKind::Auto, "auto"),
    (BackendKind::Cuda, "cuda"),
    (BackendKind::Host, "host"),
    (BackendKind::Sim, "sim"),
];

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        known.map(|&(kind, _)| kind).ok_or_else(|| {
            Error::InvalidArgument(format!("unknown backend {text:?}; use auto, cuda, host or sim"))
        })
    }
}

/// The device behind a runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Never [`BackendKind::Auto`].
    pub backend: BackendKind,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Its number among the devices that this process can see.
    pub ordinal: usize,
    /// Its memory.
    pub total_bytes: u64,
    /// The size of its smallest page.
    pub granularity: u64,
}
