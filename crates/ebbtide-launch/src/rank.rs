//! One rank's life: choose a device, open the runtime, join, work, leave.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ebbtide::{BackendKind, Builder, Communicator, Runtime, Settings};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::exchange::{Exchange, gather};
use crate::{Error, Transport, gpu, signals};

/// Where a rank runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placement {
    /// The rank.
    pub rank: usize,
    /// Its machine's name.
    pub host: String,
    /// Its process.
    pub pid: u32,
    /// Its device's name.
    pub device: String,
    /// Its device's number among those that the process can see.
    pub ordinal: usize,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, ordinal, host, pid, .. } = self;
        write!(f, "{device} (device {ordinal}) on {host}, pid {pid}")
    }
}

/// What one rank works with.
pub struct Rank {
    communicator: Communicator,
    runtime: Runtime,
    exchange: Arc<dyn Exchange>,
    placements: Vec<Placement>,
    sharing: Option<Transport>,
}

impl Rank {
    /// This rank's number, from 0.
    pub fn index(&self) -> usize {
        self.exchange.rank()
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.exchange.world()
    }

    /// This rank's own runtime.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// A communicator of all the ranks. The job shuts it down.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// Where each rank runs.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// Whether the ranks were allowed to share GPUs.
    pub fn shares_gpu(&self) -> bool {
        self.sharing.is_some()
    }

    /// How ranks that share a GPU talk; never `Auto`. `None` unless [`Rank::shares_gpu`].
    pub fn transport(&self) -> Option<Transport> {
        self.sharing
    }

    /// Every rank's `value`, in rank order. Every rank must call it, so it is also a barrier.
    /// It uses no device memory, and carries at most 16 MiB of JSON from each.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>, Error> {
        gather(&*self.exchange, value, self.runtime.settings().deadline())
    }

    /// Leaves together with the others, so that none takes an early exit for a failure.
    pub(crate) fn leave(self) -> Result<(), Error> {
        self.runtime.synchronize()?;
        self.gather(&())?;
        Ok(self.communicator.shutdown()?)
    }
}

/// What every rank of a job has in common.
pub(crate) struct Setup {
    pub requested: BackendKind,
    pub backend: BackendKind,
    /// `None` unless ranks may share a GPU.
    pub sharing: Option<Transport>,
    pub handles_signals: bool,
    pub last_words: Option<signals::LastWords>,
    pub configure: Box<dyn Fn(Builder) -> Builder + Sync>,
}

impl Setup {
    pub fn enter(&self, exchange: Arc<dyn Exchange>) -> Result<Rank, Error> {
        let patience = Settings::from_env()?.join_deadline();
        let (host, rank) = (host_name(), exchange.rank());
        let ordinal = self.choose_device(&*exchange, &host, patience)?;
        let builder = (self.configure)(Runtime::builder());
        let runtime = builder.backend(self.requested).device(ordinal).open()?;
        let device = runtime.device();
        if device.backend != self.backend {
            return Err(Error::Usage(format!(
                "a GPU is visible but cannot be used ({}); mend that, or pass --backend host",
                runtime.backend_reason()
            )));
        }
        let pid = std::process::id();
        let here = Placement { rank, host, pid, device: device.name.clone(), ordinal };
        let placements = gather(&*exchange, &here, patience)?;
        let communicator = exchange.join(&runtime, patience)?;
        Ok(Rank { communicator, runtime, exchange, placements, sharing: self.sharing })
    }

    fn choose_device(
        &self,
        exchange: &dyn Exchange,
        host: &str,
        patience: Duration,
    ) -> Result<usize, Error> {
        let all = gather(exchange, &(host.to_owned(), self.backend.to_string()), patience)?;
        if let Some(odd) = all.iter().position(|(_, backend)| *backend != all[0].1) {
            return Err(Error::Usage(format!(
                "rank 0 chose the {} backend and rank {odd}, on {}, chose {}; pass --backend",
                all[0].1, all[odd].0, all[odd].1
            )));
        }
        if self.backend != BackendKind::Cuda {
            return Ok(0);
        }
        let local_rank = all[..exchange.rank()].iter().filter(|(other, _)| other == host).count();
        gpu::choose(exchange, local_rank, self.sharing.is_some(), patience)
    }

    /// Runs the one rank that this process holds.
    pub fn run_process<T, E: From<Error>>(
        &self,
        exchange: Arc<dyn Exchange>,
        work: impl Fn(&Rank) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let rank = self.enter(exchange)?;
        let start = || signals::Watch::start(Some(rank.communicator()), self.last_words.clone());
        let watch = self.handles_signals.then(start).transpose()?;
        let result = work(&rank).inspect_err(|_| rank.communicator.abort())?;
        let is_first = rank.index() == 0;
        drop(watch);
        rank.leave()?;
        Ok(is_first.then_some(result))
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
