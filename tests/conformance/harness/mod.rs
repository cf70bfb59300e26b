//! What a scenario needs in order to run unchanged on every backend.

mod meeting;
mod ranks;
mod verifier;

use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use ebbtide::cuda::{self, Library, LibraryInfo};
use ebbtide::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ebbtide::sim::Sim;
use ebbtide::{
    BackendKind, Builder, CollectiveError, CommId, Communicator, Error, OutOfMemory, Readable,
    Reduce, Registration, Result, Runtime, Stream,
};
pub use ranks::{Plan, check_sim, start_copy};

pub const MIB: u64 = 1 << 20;

/// Longer than anything here takes on a busy machine, so that running into it is a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Makes a test of each scenario for each backend.
macro_rules! suite {
    ($plan:expr, $backends:tt: $($scenario:ident),+ $(,)?) => {
        $(suite!(@scenario $plan, $scenario, $backends);)+
    };
    (@scenario $plan:expr, $scenario:ident, [$($backend:ident),+]) => {
        mod $scenario {
            use crate::harness::Plan;
            $(suite!(@test $backend, $plan, super::$scenario);)+
        }
    };
    (@test cuda, $plan:expr, $scenario:path) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn cuda() {
            $plan.cuda(concat!(module_path!(), "::cuda"), $scenario);
        }
    };
    (@test $backend:ident, $plan:expr, $scenario:path) => {
        #[test]
        fn $backend() {
            $plan.$backend($scenario);
        }
    };
}

/// One rank's view of a scenario.
pub struct Bench {
    pub backend: BackendKind,
    pub rank: usize,
    pub world: usize,
    /// This rank's device, if it is simulated.
    pub sim: Option<Sim>,
    device: usize,
    /// Whether the other ranks are in other processes.
    pub has_own_process: bool,
    meeting: meeting::Meeting,
    verifier: verifier::Verifier,
}

impl Bench {
    /// Sizes shrink where bytes cross the CPU: on the host, and between ranks that share a GPU.
    fn is_scaled_down(&self) -> bool {
        self.backend == BackendKind::Host || self.backend == BackendKind::Cuda && self.world > 1
    }

    /// `full`, or the stand-in for it where bytes are slow.
    pub fn pick<T>(&self, full: T, scaled_down: T) -> T {
        if self.is_scaled_down() { scaled_down } else { full }
    }

    /// So many MiB at full size, in bytes at this bench's scale.
    pub fn mib(&self, mib: u64) -> u64 {
        mib * MIB / self.pick(1, 32)
    }

    /// The same, in `u32` elements.
    pub fn words(&self, mib: u64) -> usize {
        self.mib(mib) as usize / 4
    }

    /// What whole pages may add to a figure.
    pub fn slack(&self) -> u64 {
        self.pick(32, 2) * MIB
    }

    /// Default settings, except that pages and the pending budget shrink with the sizes.
    pub fn builder(&self) -> Builder {
        let builder = Runtime::builder().backend(self.backend).device(self.device);
        let builder = self.sim.iter().cloned().fold(builder, Builder::sim);
        let builder = builder.set("deadline", "30s").set("join_deadline", "60s");
        match self.is_scaled_down() {
            true => builder.set("page_size", "2MiB").set("pending_budget", "1MiB"),
            false => builder,
        }
    }

    pub fn open(&self) -> Result<(Runtime, Stream)> {
        open(self.builder())
    }

    pub fn open_with(&self, key: &str, value: impl ToString) -> Result<(Runtime, Stream)> {
        open(self.builder().set(key, &value.to_string()))
    }

    /// Every rank's bytes, exchanged without ebbtide.
    pub fn share(&self, ours: &[u8]) -> Vec<Vec<u8>> {
        self.meeting.share(ours)
    }

    pub fn barrier(&self) {
        self.share(&[]);
    }

    /// For a call that waits for the whole device, as setting up does and ending a capture can. A
    /// peer in the same context must not be in a collective meanwhile.
    pub fn meet_if_sharing_a_context(&self) {
        if self.backend == BackendKind::Cuda && !self.has_own_process {
            self.barrier();
        }
    }

    pub fn join(&self, runtime: &Runtime) -> Result<Communicator> {
        let id = match self.rank {
            0 => CommId::new(runtime)?.to_bytes(),
            _ => [0; 128],
        };
        let id = self.share(&id).remove(0).try_into().expect("an id");
        Communicator::join(runtime, CommId::from_bytes(id), self.rank, self.world)
    }

    /// Joins, and leaves the allocator empty. NCCL's first call of a size connects the ranks,
    /// which could block behind a held stream, so that call is made here.
    pub fn join_warm(&self, stream: &Stream, words: usize) -> Result<Communicator> {
        let comm = self.join(stream.runtime())?;
        let mut whole = stream.alloc::<u32>(words)?;
        let part = stream.alloc::<u32>(words / self.world)?;
        comm.all_gather(stream, &part, &mut whole)?.synchronize()?;
        comm.all_reduce(stream, whole, Reduce::Sum)?.synchronize()?;
        drop(part);
        empty(stream.runtime())?;
        // A rank's abort also fails the calls that its peers have not yet seen finish.
        self.barrier();
        Ok(comm)
    }

    /// Makes the first send from `from` to `to`, which waits for the other end to connect.
    pub fn connect(&self, comm: &Communicator, a: &Stream, [from, to]: [usize; 2]) -> Result<()> {
        let mut data = a.alloc::<u32>(64)?;
        if self.rank == from {
            comm.send(a, &data, to)?.synchronize()?;
        } else if self.rank == to {
            comm.receive(a, &mut data, from)?.synchronize()?;
        }
        Ok(())
    }

    /// Makes this rank's later collectives wait for a peer, where the peers are imaginary.
    pub fn lose_peer(&self) {
        self.sim.iter().for_each(Sim::stall_peer);
    }

    /// Queues a kernel that reads all of `data` and counts the elements that are not `value`.
    /// The host does not wait, so no race is hidden; the test fails at its end if any were found.
    pub fn expect(
        &self,
        stream: &Stream,
        data: &impl Readable<Element = u32>,
        value: u32,
    ) -> Result<()> {
        self.verifier.expect(stream, data.view(), value)
    }

    /// Reads `data` back and compares it, except on the simulator, which has no contents.
    #[track_caller]
    pub fn assert_holds<B>(&self, stream: &Stream, data: &B, expected: &[B::Element]) -> Result<()>
    where
        B: Readable<Element: PartialEq + Debug>,
    {
        let found = stream.read(data)?;
        assert_eq!(found.len(), expected.len());
        if self.sim.is_none() && found != expected {
            let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
            let kind = std::any::type_name::<B::Element>();
            panic!("{kind} element {at} is {:?}, not {:?}", found[at], expected[at]);
        }
        Ok(())
    }

    /// Captures with the backend's own calls, and returns what launches the graph.
    pub fn foreign_capture(
        &self,
        a: &Stream,
        record: impl FnOnce() -> Result<()>,
    ) -> Result<Box<dyn Fn()>> {
        if let Some(sim) = &self.sim {
            let ((graph, recorded), a) = (sim.foreign_capture(a, record)?, a.clone());
            return recorded.map(|()| Box::new(move || graph.launch(&a).unwrap()) as _);
        }
        let stream = a.cuda_stream()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        record()?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().expect("a graph");
        Ok(Box::new(move || graph.launch().unwrap()))
    }

    /// What the device, not the allocator, says that this process holds.
    pub fn device_use(&self, runtime: &Runtime) -> Result<u64> {
        let account = runtime.account()?;
        Ok(match self.backend {
            BackendKind::Cuda => account.process_bytes,
            _ => runtime.device().total_bytes - account.device_free_bytes,
        })
    }

    /// The ways in which this rank's NCCL, if it has one, can register a pool.
    pub fn registrations(&self) -> Vec<Registration> {
        let is_too_old = |nccl: LibraryInfo| {
            nccl.version.split('.').map(|part| part.parse::<u32>().unwrap()).lt([2, 29, 7])
        };
        match self.backend == BackendKind::Cuda && is_too_old(cuda::load(Library::Nccl).unwrap()) {
            true => vec![Registration::Buffers],
            false => vec![Registration::Buffers, Registration::Window],
        }
    }

    /// Ends this rank's process as a program does that has nothing left to do.
    pub fn exit(&self) -> ! {
        self.meeting.report_success();
        std::process::exit(0)
    }

    /// Ends this rank's process with no goodbye, if it has one to itself.
    pub fn vanish(&self) {
        if self.has_own_process {
            self.meeting.report_success();
            // SAFETY: it ends the process, and runs nothing more.
            unsafe { libc::_exit(0) }
        }
    }
}

pub fn open(builder: Builder) -> Result<(Runtime, Stream)> {
    let runtime = builder.open()?;
    let stream = runtime.stream()?;
    Ok((runtime, stream))
}

/// Finishes all work, and checks that every byte then goes back to the driver.
#[track_caller]
pub fn empty(runtime: &Runtime) -> Result<()> {
    runtime.synchronize()?;
    let (trimmed, stats) = (runtime.trim()?, runtime.stats());
    assert_eq!([stats.reserved_bytes, stats.mapped_address_bytes], [0, 0], "a trim {trimmed}");
    runtime.check_invariants().unwrap();
    runtime.reset_peaks();
    Ok(())
}

/// As [`empty`], where the application has destroyed a graph of its own. The driver says so in its
/// own time, and the graph's memory stays until then.
#[track_caller]
pub fn empty_after_foreign_graphs(runtime: &Runtime) -> Result<()> {
    runtime.synchronize()?;
    eventually("the graphs let go", || {
        let stats = runtime.trim().map(|_| runtime.stats())?;
        // A sleeping pool's blocks are not reserved.
        Ok(stats.reserved_bytes == 0 && stats.allocations == stats.frees)
    })?;
    empty(runtime)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds()? {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep((began.elapsed() / 4).min(Duration::from_millis(5)));
    }
    Ok(())
}

/// Opens a gate later than any request's first short wait would have ended.
pub fn open_soon(gate: ebbtide::Gate) {
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(300));
        drop(gate);
    });
}

#[track_caller]
pub fn assert_at_most(what: &str, bytes: u64, bound: u64) {
    assert!(bytes <= bound, "{what}: {bytes} is more than {bound}");
}

#[track_caller]
pub fn out_of_memory<T: Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, but got {other:?}"),
    }
}

#[track_caller]
pub fn failure<T: Debug>(result: Result<T>) -> CollectiveError {
    match result {
        Err(Error::Collective(error)) => *error,
        other => panic!("expected a failed collective, but got {other:?}"),
    }
}

/// Returns once the link has let go of its streams, which `abort` alone does not wait for.
pub fn abort(comm: &Communicator) {
    comm.abort();
    failure(comm.shutdown());
}

/// A communicator that has only this rank.
pub fn alone(runtime: &Runtime) -> Result<Communicator> {
    Communicator::join(runtime, CommId::new(runtime)?, 0, 1)
}

/// Checks that a result is the given kind of error, and that its message has these words.
macro_rules! assert_refused {
    ($result:expr, $kind:ident, $words:expr) => {
        match $result {
            Err(error @ ebbtide::Error::$kind { .. }) if error.to_string().contains($words) => {}
            other => panic!("expected {} with {:?}, got {other:?}", stringify!($kind), $words),
        }
    };
}

pub fn from_env<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name}={text} is not a number")))
}

/// The smallest executor. It polls only when woken, so a lost wake-up is a failure.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Signal(std::sync::mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, woken) = std::sync::mpsc::channel();
    let waker = Arc::new(Signal(sender)).into();
    let mut future = std::pin::pin!(future.into_future());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv_timeout(PATIENCE).expect("a wake-up"),
        }
    }
}
