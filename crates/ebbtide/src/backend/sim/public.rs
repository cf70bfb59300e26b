//! Building and inspecting a simulated device, which the application does through `crate::sim`.

use std::fmt;
use std::sync::Arc;

use super::machine::{Machine, Peers};
pub use super::report::{CallKind, Calls, Resources, Violation, ViolationKind};
use crate::Result;
use crate::backend::{RawGraph, RawStream};

/// When a simulated device finishes its work. Races are found under every schedule; what changes
/// is which paths the allocator takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// The host is as far ahead as it can be: work finishes only when the host waits for it.
    /// Polling never sees it finish.
    #[default]
    HostAhead,
    /// Work has finished whenever the host asks, unless a gate or a lost peer is in its way.
    Eager,
    /// Work finishes at random moments, which are the same for the same seed and calls.
    Seeded(u64),
}

/// Describes a simulated device. See [`Sim::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    capacity: u64,
    granularity: u64,
    schedule: Schedule,
}

impl SimBuilder {
    /// The device's memory in bytes; 4 TiB by default.
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// The smallest page in bytes; 2 MiB by default. Opening a runtime fails unless it is a power
    /// of two, at least 256 and at most the capacity.
    pub fn granularity(self, granularity: u64) -> Self {
        Self { granularity, ..self }
    }

    /// When work finishes.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Makes the device.
    pub fn build(self) -> Sim {
        let machine = Machine::new(self.capacity, self.granularity, self.schedule);
        Sim { machine: Arc::new(machine) }
    }
}

/// A simulated device: it holds no bytes, and checks the order of every access.
///
/// Clones refer to the same device, so keep one to inspect it while a runtime uses it, or after.
///
/// ```
/// use ebbtide::Runtime;
/// use ebbtide::sim::{Schedule, Sim};
///
/// let sim = Sim::builder().capacity(80 << 30).schedule(Schedule::Seeded(7)).build();
/// let runtime = Runtime::builder().sim(sim.clone()).open()?;
/// let stream = runtime.stream()?;
/// let mut weights = stream.alloc::<f32>(1 << 30)?;
/// stream.fill(&mut weights, 1.0)?;
/// assert!(sim.physical_bytes() >= 4 << 30);
/// assert_eq!(sim.violations(), []);
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone)]
pub struct Sim {
    pub(super) machine: Arc<Machine>,
}

impl Default for Sim {
    fn default() -> Self {
        Self::builder().build()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim")
            .field("capacity", &self.machine.capacity)
            .field("granularity", &self.machine.granularity)
            .finish_non_exhaustive()
    }
}

impl Sim {
    /// Starts from the defaults.
    pub fn builder() -> SimBuilder {
        SimBuilder { capacity: 4 << 40, granularity: 2 << 20, schedule: Schedule::default() }
    }

    /// The first 64 rules broken, oldest first.
    pub fn violations(&self) -> Vec<Violation> {
        self.machine.state.lock().violations.clone()
    }

    /// The calls made so far.
    pub fn calls(&self) -> Calls {
        self.machine.state.lock().calls
    }

    /// The bytes of all pages that exist: what a driver would report as used.
    pub fn physical_bytes(&self) -> u64 {
        self.machine.state.lock().memory.used_bytes
    }

    /// The most that [`physical_bytes`](Self::physical_bytes) has been.
    pub fn peak_physical_bytes(&self) -> u64 {
        self.machine.state.lock().memory.peak_bytes
    }

    /// What is alive on the device.
    pub fn resources(&self) -> Resources {
        let state = self.machine.state.lock();
        let [reservations, pages, mappings] = state.memory.counts();
        Resources {
            reservations,
            pages,
            mappings,
            streams: state.streams.len(),
            events: state.events.len(),
            graphs: state.graphs.len(),
            communicators: state.links.len(),
            registrations: state.registrations,
        }
    }

    /// Makes the `nth` call from now fail, once, counting from 1 and only calls that can fail.
    /// `None` withdraws a failure that has not happened yet.
    pub fn fail_call(&self, nth: Option<u64>) {
        let mut state = self.machine.state.lock();
        state.failure_in = nth;
        state.failed_call = None;
    }

    /// The call that the latest [`fail_call`](Self::fail_call) hit, if it has come.
    pub fn failed_call(&self) -> Option<CallKind> {
        self.machine.state.lock().failed_call
    }

    /// Kills a peer of every open communicator. Later collectives hang until it is aborted, and
    /// its transport reports an error. Communicators joined afterwards work.
    pub fn kill_peer(&self) {
        self.set_peers(Peers::Dead);
    }

    /// As [`kill_peer`](Self::kill_peer), but with no error, so that only a deadline can tell.
    pub fn stall_peer(&self) {
        self.set_peers(Peers::Stalled);
    }

    /// Has a peer of every open communicator abort. As between GPUs, collectives then finish, over
    /// garbage, and only the peer's notice says so.
    pub fn abort_peer(&self) {
        self.machine.state.update(|state| {
            for (&link, peers) in &mut state.links {
                *peers = Peers::Aborted;
                state.timeline.clear_link(link);
            }
        });
    }

    fn set_peers(&self, peers: Peers) {
        let mut state = self.machine.state.lock();
        state.links.values_mut().for_each(|link| *link = peers);
    }

    pub(crate) fn capture_raw<R>(
        &self,
        stream: RawStream,
        record: impl FnOnce() -> R,
    ) -> Result<(ForeignGraph, R)> {
        self.machine.checked(|state| state.begin_capture(stream))?;
        let recorded = record();
        let raw = self.machine.checked(|state| state.end_capture(stream))?;
        Ok((ForeignGraph { raw, sim: self.clone() }, recorded))
    }
}

/// A graph that the runtime did not capture. See [`Sim::foreign_capture`].
#[derive(Debug)]
pub struct ForeignGraph {
    sim: Sim,
    raw: RawGraph,
}

impl ForeignGraph {
    pub(crate) fn launch_raw(&self, stream: RawStream) -> Result<()> {
        self.sim.machine.checked(|state| state.launch(self.raw, stream))
    }
}

impl Drop for ForeignGraph {
    fn drop(&mut self) {
        // The graph is ours, so it exists.
        let _ = self.sim.machine.checked(|state| state.destroy_graph(self.raw));
    }
}
