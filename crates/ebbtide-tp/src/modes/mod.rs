//! The ways of running a pass's collectives.

mod baselines;
mod driver_pool;
mod ours;

use std::fmt;
use std::str::FromStr;

use ebbtide::{Communicator, Pool};

use crate::error::choose;
use crate::network::{Network, Piece};
use crate::values::Float;
use crate::{Error, Result};

/// A way of running the collectives: one of ebbtide's, or a baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// All-reduce in the GEMM's own buffer, on the communicator's stream.
    Inplace,
    /// All-reduce into a second buffer.
    OutOfPlace,
    /// Eight chunks of tokens, each one's GEMM beside the all-reduce of the one before.
    Overlap,
    /// Sequence parallel: reduce-scatter, norm one rank's tokens, all-gather.
    ReduceScatter,
    /// Every handle is dropped without a wait.
    Detached,
    /// Imitates a registry that holds each buffer for a wait that never matches.
    LeakyInplace,
    /// Imitates PyTorch's `record_stream`: a buffer returns once the host sees its use finish.
    RecordStream,
    /// Imitates today's PyTorch: the work handle holds the buffer until it is waited for.
    HoldUntilWait,
    /// Imitates candle and mistral.rs: out of place, on the compute stream.
    SameStream,
    /// The driver's own pool through cudarc, in place on the compute stream. CUDA only.
    DriverPool,
    /// All-reduce in place in a symmetric window. On CUDA it needs NCCL 2.29.7.
    Window,
    /// As `ReduceScatter`, but each routed expert is whole on one rank, and tokens reach it by
    /// all-to-all. It needs the block workload of a mixture of experts.
    ExpertParallel,
}

impl Mode {
    /// Every mode that runs by default, ours first.
    pub const ALL: &[Self] = &[
        Self::Inplace,
        Self::OutOfPlace,
        Self::Overlap,
        Self::ReduceScatter,
        Self::Detached,
        Self::LeakyInplace,
        Self::RecordStream,
        Self::HoldUntilWait,
        Self::SameStream,
        Self::DriverPool,
    ];

    /// The modes that run only if they are named, since they need more of NCCL or of the model.
    pub const ON_REQUEST: &[Self] = &[Self::Window, Self::ExpertParallel];

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Inplace => ("inplace", "all-reduce in the GEMM's own buffer"),
            Self::OutOfPlace => ("out-of-place", "all-reduce into a second buffer"),
            Self::Overlap => ("overlap", "chunks pipelined, each freed as it lands"),
            Self::ReduceScatter => ("reduce-scatter", "sequence parallel, with an all-gather"),
            Self::Detached => ("detached", "every handle dropped without a wait"),
            Self::LeakyInplace => ("leaky-inplace", "imitates a registry whose wait never matches"),
            Self::RecordStream => ("record-stream", "imitates PyTorch's record_stream"),
            Self::HoldUntilWait => {
                ("hold-until-wait", "imitates today's PyTorch, always waited for")
            }
            Self::SameStream => ("same-stream", "imitates candle and mistral.rs"),
            Self::DriverPool => ("driver-pool", "the real driver pool, through cudarc's CudaSlice"),
            Self::Window => ("window", "all-reduce in one of NCCL's symmetric windows"),
            Self::ExpertParallel => ("expert-parallel", "tokens go to whole experts by all-to-all"),
        }
    }

    /// The name on the command line.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// What it does, in one line.
    pub fn description(self) -> &'static str {
        self.words().1
    }

    /// Whether it stands for another system.
    pub fn is_baseline(self) -> bool {
        use Mode::*;
        matches!(self, LeakyInplace | RecordStream | HoldUntilWait | SameStream | DriverPool)
    }

    /// `window` is the registered pool of the mode of that name.
    pub(crate) fn start<T: Float>(
        self,
        network: &Network<'_, T>,
        comm: &Communicator,
        window: Option<&Pool>,
    ) -> Result<Box<dyn Strategy<T>>> {
        let (comm, runtime) = (comm.clone(), network.stream.runtime());
        Ok(match self {
            Self::Inplace => Box::new(ours::Inplace(comm)),
            Self::OutOfPlace => Box::new(ours::OutOfPlace(comm)),
            Self::Overlap => Box::new(ours::Overlap::new(comm)),
            Self::ReduceScatter | Self::ExpertParallel => Box::new(ours::SequenceParallel(comm)),
            Self::Window => {
                Box::new(ours::Window::new(comm, network, window.expect("the mode has a pool"))?)
            }
            Self::Detached => Box::new(ours::Detached(comm)),
            Self::LeakyInplace => Box::new(baselines::LeakyInplace::new(comm)),
            Self::RecordStream => Box::new(baselines::RecordStream::new(comm, runtime)?),
            Self::HoldUntilWait => Box::new(baselines::HoldUntilWait(comm)),
            Self::SameStream => Box::new(ours::OutOfPlace(comm.inline())),
            Self::DriverPool => {
                Box::new(driver_pool::DriverPool::new(comm.inline(), network.stream)?)
            }
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose(
            "mode",
            name,
            Self::ALL.iter().chain(Self::ON_REQUEST).map(|mode| (mode.name(), *mode)),
        )
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A mode at work. Nothing here may make the host wait.
pub(crate) trait Strategy<T: Float> {
    /// Queues one sublayer, for all of the step's tokens. A baseline must do all its allocating
    /// before its one all-reduce, so that a rank that runs out of memory knows what it still owes.
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()>;

    /// Queues whatever the pass's last sublayer left over.
    fn finish(&mut self, _network: &mut Network<'_, T>) -> Result<()> {
        Ok(())
    }

    /// The peak live and reserved bytes that the mode took from outside the runtime.
    fn peaks_elsewhere(&self) -> Result<(u64, u64)> {
        Ok((0, 0))
    }
}
