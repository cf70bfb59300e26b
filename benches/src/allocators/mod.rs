//! The allocators under test, behind one interface that is called once for each pass.

mod c_interface;
mod ours;
mod peer;

use anyhow::Result;
use serde::Serialize;

pub use c_interface::CInterface;
pub use ours::Ours;
pub use peer::{Peer, PeerLibrary};

use crate::script::Operation;

/// An allocator and its configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    /// ebbtide, with the settings in EBBTIDE_CONF.
    Ebbtide,
    /// The same, through its C interface.
    EbbtideC,
    /// PyTorch's caching allocator.
    Pytorch,
    /// The same, with expandable_segments.
    PytorchExpandable,
    /// cudaMallocAsync, with its release threshold at the maximum.
    CudaAsync,
    /// RMM's pool, preset to more than the workload needs.
    RmmPool,
    /// RMM's arena, preset likewise.
    RmmArena,
}

impl Contender {
    /// The name on the command line and in the report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ebbtide => "ebbtide",
            Self::EbbtideC => "ebbtide-c",
            Self::Pytorch => "pytorch",
            Self::PytorchExpandable => "pytorch-expandable",
            Self::CudaAsync => "cuda-async",
            Self::RmmPool => "rmm-pool",
            Self::RmmArena => "rmm-arena",
        }
    }

    /// Whether it is another project's, and so needs a GPU and a library built from `peers/`.
    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Ebbtide | Self::EbbtideC)
    }

    /// Whether it is handed its memory up front, so that what it reserves says nothing.
    pub fn is_preset(self) -> bool {
        matches!(self, Self::RmmPool | Self::RmmArena)
    }
}

/// Bytes taken from the driver, by the allocator's own count. `peers/peer.hpp` declares the same layout.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Reserved {
    pub(crate) now: u64,
    pub(crate) peak: u64,
}

/// An allocator that holds no memory when it is opened.
pub trait Allocator: Sync + Sized {
    /// Holds one live block.
    type Slot: Default + Send;

    /// Does the work that a thread's first call would otherwise pay for.
    fn bind_thread(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the calls.
    ///
    /// # Safety
    /// `slots` is as long as the script asks, and has seen exactly the operations that come before these.
    unsafe fn play(&self, operations: &[Operation], slots: &mut [Self::Slot]) -> Result<()>;

    /// What the allocator holds.
    fn reserved(&self) -> Result<Reserved>;

    /// Waits for the device.
    fn synchronize(&self) -> Result<()>;

    /// Gives all memory back to the driver.
    fn close(self) -> Result<()>;
}
