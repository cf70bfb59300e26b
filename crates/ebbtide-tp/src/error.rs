//! Why a benchmark could not run.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a benchmark could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a file is at fault.
    #[error("{0}")]
    Input(String),
    /// A CUDA library refused a call that this crate made itself.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Cuda {
        /// What was being done.
        call: &'static str,
        /// The library's answer.
        message: String,
    },
    /// The driver's own pool, which one baseline uses, is full.
    #[error("the driver's pool is out of memory")]
    DriverPoolFull,
    /// The runtime or a collective failed.
    #[error(transparent)]
    Runtime(#[from] ebbtide::Error),
    /// The ranks could not start or reach each other.
    #[error(transparent)]
    Launch(#[from] ebbtide_launch::Error),
}

impl Error {
    /// Whether the user can mend it by changing arguments, settings or files.
    pub fn is_usage(&self) -> bool {
        match self {
            Self::Input(_) => true,
            Self::Launch(error) => error.is_usage(),
            _ => false,
        }
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::DriverPoolFull | Self::Runtime(ebbtide::Error::OutOfMemory(_)))
    }
}

/// Names the call behind one of cudarc's errors.
pub(crate) trait During<T> {
    fn during(self, call: &'static str) -> Result<T>;
}

impl<T, E: std::fmt::Display> During<T> for Result<T, E> {
    fn during(self, call: &'static str) -> Result<T> {
        self.map_err(|error| Error::Cuda { call, message: error.to_string() })
    }
}

/// Finds `name` among `choices`, or lists them.
pub(crate) fn choose<T>(
    what: &str,
    name: &str,
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> Result<T> {
    let mut known = Vec::new();
    for (candidate, value) in choices {
        if candidate.eq_ignore_ascii_case(name.trim()) {
            return Ok(value);
        }
        known.push(candidate);
    }
    Err(Error::Input(format!("unknown {what} {name:?}; choose from {}", known.join(", "))))
}
