//! Decides how the ranks will start, then runs them.

use std::sync::Arc;

use ebbtide::{BackendKind, Builder};

use crate::rank::{Rank, Setup};
use crate::signals::Watch;
use crate::{Error, HAS_MPI, Launcher, Transport, environment, gpu, processes, threads};

/// The most ranks that a job starts by itself.
pub const MAX_RANKS: usize = 256;

/// What the user asked for. With the `clap` feature it can be flattened into a command line.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Launch {
    /// Where to run: auto, cuda, host or sim
    #[cfg_attr(feature = "clap", arg(long, default_value = "auto"))]
    backend: BackendKind,
    /// How many ranks to start [default: the launcher's, or 2 (1 with a single GPU)]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    ranks: Option<usize>,
    /// Let several NCCL ranks use one GPU; times then say nothing about an interconnect
    #[cfg_attr(feature = "clap", arg(long))]
    share_gpu: bool,
    /// How ranks that share a GPU talk: p2p (NCCL 2.30.3 on), sockets, or auto for p2p if it can
    #[cfg_attr(feature = "clap", arg(long, default_value = "auto"))]
    transport: Transport,
}

impl Launch {
    /// The automatic backend, and the launcher's ranks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the backend.
    pub fn backend(self, backend: BackendKind) -> Self {
        Self { backend, ..self }
    }

    /// The number of ranks. `None` takes the launcher's, or else 2, or 1 with a single GPU.
    pub fn ranks(self, ranks: Option<usize>) -> Self {
        Self { ranks, ..self }
    }

    /// Lets several ranks use one GPU, on one node only.
    pub fn share_gpu(self, share_gpu: bool) -> Self {
        Self { share_gpu, ..self }
    }

    /// Chooses how ranks that share a GPU talk. Any but `Auto` needs [`Launch::share_gpu`].
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Checks the request against the launcher and the machine. Starts nothing.
    pub fn plan(&self) -> Result<Job, Error> {
        if self.transport != Transport::Auto && !self.share_gpu {
            return Err(Error::Usage(format!(
                "--transport {} needs --share-gpu; between separate GPUs, NCCL chooses for itself",
                self.transport
            )));
        }
        let gpus = match self.backend {
            BackendKind::Auto if ebbtide::cuda::why_no_gpu()?.is_some() => 0,
            BackendKind::Auto | BackendKind::Cuda => match ebbtide::cuda::device_count()? {
                0 => return Err(gpu::none_visible()),
                count => count,
            },
            _ => 0,
        };
        let backend = match self.backend {
            BackendKind::Auto if gpus > 0 => BackendKind::Cuda,
            BackendKind::Auto => BackendKind::Host,
            chosen => chosen,
        };
        let (start, world) = match processes::own_rank()? {
            Some((rank, world)) => (Start::Child(rank), world),
            None => self.choose_start(Launcher::detect()?, gpus)?,
        };
        let shares = self.share_gpu && backend == BackendKind::Cuda && world > 1;
        let setup = Setup {
            requested: self.backend,
            backend,
            sharing: shares.then(|| self.transport.settle()).transpose()?,
            handles_signals: true,
            last_words: None,
            configure: Box::new(|builder| builder),
        };
        Ok(Job { start, world, setup })
    }

    /// `gpus` is zero unless the backend is CUDA.
    fn choose_start(
        &self,
        launcher: Option<Launcher>,
        gpus: usize,
    ) -> Result<(Start, usize), Error> {
        let world = match launcher {
            Some(launcher) if launcher.world > 1 => {
                self.check_launcher(&launcher).map_err(Error::Usage)?;
                return Ok((Start::Mpi(launcher.clone()), launcher.world));
            }
            Some(_) => self.ranks.unwrap_or(1),
            None => self.ranks.unwrap_or(if gpus == 1 && !self.share_gpu { 1 } else { 2 }),
        };
        if !(1..=MAX_RANKS).contains(&world) {
            return Err(Error::Usage(format!(
                "--ranks must be from 1 to {MAX_RANKS}, not {world}"
            )));
        }
        if gpus == 0 || world == 1 {
            return Ok((Start::Threads, world));
        }
        if !self.share_gpu {
            gpu::refuse_sharing(&(0..world).map(|rank| rank % gpus).collect::<Vec<_>>(), gpus)?;
        }
        Ok((Start::Processes, world))
    }

    fn check_launcher(&self, launcher: &Launcher) -> Result<(), String> {
        let Launcher { name, world, .. } = launcher;
        let problem = if !launcher.starts_mpi {
            "ebbtide cannot take its ranks from it; use mpirun or srun"
        } else if !HAS_MPI {
            "this build has no MPI; build it with `--features mpi`"
        } else if let Some(ranks) = self.ranks.filter(|ranks| ranks != world) {
            return Err(format!("{name} started {world} processes, but --ranks says {ranks}"));
        } else {
            return Ok(());
        };
        Err(format!(
            "{name} started {world} processes, but {problem}. Or run it once, with --ranks {world}"
        ))
    }
}

enum Start {
    Threads,
    /// This process starts the ranks, and is none of them.
    Processes,
    /// This process is one of those.
    Child(usize),
    Mpi(Launcher),
}

/// A job that is ready to run.
pub struct Job {
    start: Start,
    world: usize,
    setup: Setup,
}

impl Job {
    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.world
    }

    /// The backend that the ranks will use; never `Auto`.
    pub fn backend(&self) -> BackendKind {
        self.setup.backend
    }

    /// Adjusts each rank's runtime before it opens. The job sets the backend and the device.
    pub fn configure(mut self, adjust: impl Fn(Builder) -> Builder + Sync + 'static) -> Self {
        self.setup.configure = Box::new(adjust);
        self
    }

    /// Leaves SIGTERM to the application, as a server that stops in its own time needs. A process
    /// that started the ranks passes SIGTERM and SIGINT on to rank 0.
    ///
    /// Otherwise a rank that is told to stop says which collective it was in, and exits.
    pub fn leave_signals_alone(mut self) -> Self {
        (self.setup.handles_signals, self.setup.last_words) = (false, None);
        self
    }

    /// Calls `last_words` on a thread of its own before SIGINT or SIGTERM ends a process that holds
    /// ranks, so that finished work can be saved. A process that started the ranks passes the
    /// signal on to rank 0, and waits. This undoes [`Self::leave_signals_alone`].
    pub fn before_stopping(mut self, last_words: impl Fn() + Send + Sync + 'static) -> Self {
        self.setup.handles_signals = true;
        self.setup.last_words = Some(Arc::new(last_words));
        self
    }

    /// Runs `work` on every rank. Returns rank 0's result in the process that holds rank 0, and
    /// `None` in the others.
    ///
    /// The program may be started again with the same arguments, so do nothing before this call
    /// that must happen only once. After an error, report it and exit with a non-zero status:
    /// that is what ends the other ranks. MPI can be started only once in a process.
    pub fn run<T, E>(self, work: impl Fn(&Rank) -> Result<T, E> + Sync) -> Result<Option<T>, E>
    where
        T: Send,
        E: From<Error> + Send,
    {
        let Self { start, world, setup } = self;
        match start {
            Start::Threads => {
                if setup.last_words.is_some() {
                    Watch::start(None, setup.last_words.clone())?;
                }
                threads::run(&setup, world, work).map(Some)
            }
            Start::Processes => {
                processes::supervise(&setup, world)?;
                Ok(None)
            }
            Start::Child(rank) => setup.run_process(processes::connect(rank, world)?, work),
            Start::Mpi(launcher) => {
                if let Some(transport) = setup.sharing {
                    environment::restart_to_share(transport, launcher.rank)?;
                }
                #[cfg(feature = "mpi")]
                return crate::mpi::run(&setup, &launcher, work);
                #[cfg(not(feature = "mpi"))]
                unreachable!("planning refuses a launcher in a build without MPI")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn world(launch: Launch, gpus: usize) -> Result<usize, Error> {
        launch.choose_start(None, gpus).map(|(_, world)| world)
    }

    #[test]
    fn the_default_is_two_ranks_where_two_fit() {
        assert_eq!([0, 1, 8].map(|gpus| world(Launch::new(), gpus).unwrap()), [2, 1, 2]);
        assert_eq!(world(Launch::new().share_gpu(true), 1).unwrap(), 2);
    }

    #[test]
    fn more_ranks_than_gpus_needs_sharing() {
        let four = Launch::new().ranks(Some(4));
        assert!(world(four.clone(), 2).unwrap_err().is_usage());
        assert_eq!(world(four.share_gpu(true), 2).unwrap(), 4);
    }
}
