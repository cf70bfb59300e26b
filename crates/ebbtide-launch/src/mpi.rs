//! Ranks from MPI, and the host backend's messages over it.
//!
//! Everything after start-up is a non-blocking send or a polled receive, because a blocking MPI
//! call has no deadline and cannot be aborted.

use std::collections::HashMap;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ebbtide::host::Transport;
use ebbtide::{BackendKind, Communicator, Runtime};
use mpi::Threading;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, Destination, Equivalence, Source};

use crate::exchange::{Exchange, join_by_id, late};
use crate::rank::{Rank, Setup};
use crate::{Error, Launcher};

pub(crate) fn run<T, E: From<Error>>(
    setup: &Setup,
    launcher: &Launcher,
    work: impl Fn(&Rank) -> Result<T, E>,
) -> Result<Option<T>, E> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Serialized)
        .filter(|(_, granted)| *granted >= Threading::Serialized)
        .ok_or_else(|| Error::Usage("MPI was started before, or does not allow threads".into()))?;
    // Finalising waits for every rank, so one that fails must leave without it.
    let universe = ManuallyDrop::new(universe);
    let all = universe.world();
    let (rank, world) = (all.rank() as usize, all.size() as usize);
    if world != launcher.world {
        return Err(Error::Usage(format!(
            "{} started {} processes, but MPI sees {world}: the launcher does not belong to the \
             MPI that this was built with ({}). Use that MPI's mpirun, or `srun --mpi=pmix`",
            launcher.name,
            launcher.world,
            library_name()
        ))
        .into());
    }
    let state = Arc::new(Mutex::new(Some(State {
        comms: [all.duplicate(), all.duplicate()],
        sending: HashMap::new(),
    })));
    let endpoint = Endpoint { state: Arc::clone(&state), lane: Lane::Exchange, rank, world };
    let result = setup.run_process(Arc::new(endpoint), work);
    // A runtime's threads may outlive the rank; from here on they get errors, not MPI calls.
    let state = ManuallyDrop::new(lock(&state).take());
    if result.is_ok() {
        drop(ManuallyDrop::into_inner(state));
        drop(ManuallyDrop::into_inner(universe));
    }
    result
}

fn library_name() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    version.split([',', '\n', '\0']).next().unwrap_or_default().to_owned()
}

/// Which of the two MPI communicators to use, so that the channels of one never meet the other's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Exchange,
    Collectives,
}

/// A send under way, and the message that it reads.
struct Sending {
    request: Option<Request<'static, [u8]>>,
    message: Vec<u8>,
}

impl Sending {
    fn is_finished(&mut self) -> bool {
        self.request = self.request.take().and_then(|request| request.test().err());
        self.request.is_none()
    }
}

impl Drop for Sending {
    /// MPI may still read an unfinished message.
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            std::mem::forget((request, std::mem::take(&mut self.message)));
        }
    }
}

/// Every MPI call is made with this locked, which is all that `Threading::Serialized` asks.
struct State {
    comms: [SimpleCommunicator; 2],
    sending: HashMap<(Lane, usize, u16), Vec<Sending>>,
}

// SAFETY: MPI handles belong to the process, not to a thread.
unsafe impl Send for State {}

fn lock(state: &Mutex<Option<State>>) -> MutexGuard<'_, Option<State>> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
struct Endpoint {
    state: Arc<Mutex<Option<State>>>,
    lane: Lane,
    rank: usize,
    world: usize,
}

impl Endpoint {
    fn poll<R>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> io::Result<Option<R>> {
        let began = Instant::now();
        loop {
            let outcome = attempt(lock(&self.state).as_mut().ok_or(io::ErrorKind::NotConnected)?);
            match began.elapsed() {
                waited if outcome.is_some() || waited >= patience => return Ok(outcome),
                waited if waited < Duration::from_micros(500) => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

impl Transport for Endpoint {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn send(&self, to: usize, channel: u16, message: Vec<u8>) -> io::Result<()> {
        let mut state = lock(&self.state);
        let state = state.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        // SAFETY: `Sending` keeps the bytes, which do not move with the Vec, until MPI is done.
        let bytes: &'static [u8] = unsafe { &*std::ptr::from_ref(message.as_slice()) };
        let peer = state.comms[self.lane as usize].process_at_rank(to as i32);
        let request = Some(peer.immediate_send_with_tag(StaticScope, bytes, channel.into()));
        let queue = state.sending.entry((self.lane, to, channel)).or_default();
        queue.retain_mut(|sending| !sending.is_finished());
        queue.push(Sending { request, message });
        Ok(())
    }

    fn delivered(&self, to: usize, channel: u16, patience: Duration) -> io::Result<bool> {
        let emptied = self.poll(patience, |state| {
            let queue = state.sending.entry((self.lane, to, channel)).or_default();
            queue.retain_mut(|sending| !sending.is_finished());
            queue.is_empty().then_some(())
        });
        Ok(emptied?.is_some())
    }

    fn receive(
        &self,
        from: usize,
        channel: u16,
        patience: Duration,
    ) -> io::Result<Option<Vec<u8>>> {
        self.poll(patience, |state| {
            let peer = state.comms[self.lane as usize].process_at_rank(from as i32);
            let (message, status) = peer.immediate_matched_probe_with_tag(channel.into())?;
            let mut bytes = vec![0u8; status.count(u8::equivalent_datatype()) as usize];
            message.matched_receive_into(&mut bytes[..]);
            Some(bytes)
        })
    }
}

impl Exchange for Endpoint {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world(&self) -> usize {
        self.world
    }

    fn all_gather(&self, message: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, Error> {
        let failed = |error: io::Error| Error::Exchange(error.to_string());
        let peers = || (0..self.world).filter(|peer| *peer != self.rank);
        peers().try_for_each(|peer| self.send(peer, 0, message.to_vec())).map_err(failed)?;
        let receive =
            |peer| self.receive(peer, 0, patience).map_err(failed)?.ok_or_else(|| late(patience));
        let mut all = peers().map(receive).collect::<Result<Vec<_>, _>>()?;
        all.insert(self.rank, message.to_vec());
        for peer in peers() {
            if !self.delivered(peer, 0, patience).map_err(failed)? {
                return Err(late(patience));
            }
        }
        Ok(all)
    }

    fn join(&self, runtime: &Runtime, patience: Duration) -> Result<Communicator, Error> {
        if runtime.device().backend != BackendKind::Host {
            return join_by_id(self, runtime, patience);
        }
        let transport = Self { lane: Lane::Collectives, ..self.clone() };
        Ok(Communicator::join_over(runtime, Arc::new(transport))?)
    }
}
