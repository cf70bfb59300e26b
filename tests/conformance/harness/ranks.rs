//! Running a scenario's ranks: as threads, or on CUDA as copies of this test binary.
//!
//! Each rank takes a GPU of its own if there are enough. `TEST_TRANSPORT=p2p` has NCCL connect them
//! directly, which on one GPU needs 2.30.3; by default they claim different hosts, and use sockets.
//! With `TEST_RANKS=threads` they are threads of one copy.
//!
//! A context is slow to make, so most tests of one rank run in this process instead. They take
//! turns, or one test's held stream could block another's driver calls.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ebbtide::cudarc::driver::CudaContext;
use ebbtide::sim::{Resources, Schedule, Sim};
use ebbtide::{BackendKind, Result, Runtime};

use super::meeting::{self, Meeting};
use super::verifier::Verifier;
use super::{Bench, PATIENCE, eventually, from_env};

const RANK: &str = "CONFORMANCE_RANK";
const DIRECTORY: &str = "CONFORMANCE_DIRECTORY";

/// Tests share the GPU, except those that fill it or measure it.
static GPU: RwLock<()> = RwLock::new(());

/// Kept from one test to the next, and locked by the one that is using it.
static CONTEXT: Mutex<Option<Arc<CudaContext>>> = Mutex::new(None);

type Scenario = fn(&Bench) -> Result<()>;

pub struct Plan {
    world: usize,
    alone: bool,
    needs_processes: bool,
    time_limit: Duration,
}

/// What every scenario owes the simulator: no rule broken, and nothing left behind.
#[track_caller]
pub fn check_sim(sim: &Sim) {
    let began = Instant::now();
    // Communicators close in the background.
    let settled = || Ok(sim.resources() == Resources::default() || began.elapsed() > PATIENCE / 4);
    assert_eq!(sim.violations(), []);
    eventually("the runtime has closed", settled).unwrap();
    assert_eq!(sim.violations(), []);
    assert_eq!(sim.resources(), Resources::default(), "leaked");
}

impl Plan {
    pub fn ranks(world: usize) -> Self {
        Self {
            world,
            alone: false,
            needs_processes: false,
            time_limit: from_env("CONFORMANCE_TIME_LIMIT")
                .map_or(2 * PATIENCE, Duration::from_secs),
        }
    }

    pub fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// On CUDA the ranks are processes, whatever `TEST_RANKS` says.
    pub fn in_own_processes(self) -> Self {
        Self { needs_processes: true, ..self }
    }

    fn uses_threads(&self) -> bool {
        let asked = std::env::var("TEST_RANKS").is_ok_and(|ranks| ranks == "threads");
        asked && self.world > 1 && !self.needs_processes
    }

    pub fn lasting(self, duration: Duration) -> Self {
        let time_limit = self.time_limit + duration;
        Self { time_limit, ..self }
    }

    pub fn sim(&self, scenario: Scenario) {
        for schedule in [Schedule::HostAhead, Schedule::Eager, Schedule::Seeded(1)] {
            println!("under {schedule:?}");
            self.on_threads(Some(schedule), scenario);
        }
    }

    pub fn host(&self, scenario: Scenario) {
        self.on_threads(None, scenario);
    }

    fn on_threads(&self, schedule: Option<Schedule>, scenario: Scenario) {
        let directory = tempfile::tempdir().unwrap();
        let backend = schedule.map_or(BackendKind::Host, |_| BackendKind::Sim);
        std::thread::scope(|scope| {
            for rank in 0..self.world {
                let sim = schedule.map(|s| Sim::builder().capacity(80 << 30).schedule(s).build());
                let directory = directory.path();
                scope.spawn(move || self.run_rank(backend, sim, rank, directory, scenario));
            }
        });
    }

    fn run_rank(
        &self,
        backend: BackendKind,
        sim: Option<Sim>,
        rank: usize,
        directory: &Path,
        scenario: Scenario,
    ) {
        let began = Instant::now();
        let on_gpu = backend == BackendKind::Cuda;
        let device = if on_gpu { rank % ebbtide::cuda::device_count().unwrap() } else { 0 };
        let bench = Bench {
            backend,
            rank,
            world: self.world,
            sim,
            device,
            has_own_process: on_gpu && !self.uses_threads(),
            meeting: Meeting::new(directory, rank, self.world),
            verifier: Verifier::new(backend, device),
        };
        bench.meet_if_sharing_a_context();
        let set_up = began.elapsed();
        if let Err(error) = scenario(&bench) {
            panic!("rank {rank}: {error}\n{error:?}");
        }
        assert_eq!(bench.verifier.wrong_elements(), 0, "wrong elements");
        bench.sim.iter().for_each(check_sim);
        let name = std::thread::current().name().unwrap_or("a thread").to_owned();
        println!("{name}: rank {rank} took {:.1?}, {set_up:.1?} of it to set up", began.elapsed());
        bench.meeting.report_success();
    }

    /// `test` is the calling test's path, beginning with this crate's name.
    pub fn cuda(&self, test: &str, scenario: Scenario) {
        if let Some((rank, directory)) = from_env(RANK).zip(from_env::<PathBuf>(DIRECTORY)) {
            let run = |rank| self.run_rank(BackendKind::Cuda, None, rank, &directory, scenario);
            return match self.uses_threads() {
                true => std::thread::scope(|scope| {
                    (0..self.world).for_each(|rank| _ = scope.spawn(move || run(rank)));
                }),
                false => run(rank),
            };
        }
        // A failed test poisons the lock, which still locks.
        let _turn = match self.alone {
            true => (Some(GPU.write()), None),
            false => (None, Some(GPU.read())),
        };
        let (_, test) = test.split_once("::").unwrap();
        let directory = tempfile::tempdir().unwrap();
        if self.world > 1 || self.alone {
            return self.in_processes(test, directory.path());
        }
        let mut context = CONTEXT.lock().unwrap_or_else(PoisonError::into_inner);
        context.get_or_insert_with(|| {
            let runtime = Runtime::builder().backend(BackendKind::Cuda).open().unwrap();
            runtime.cuda_context().unwrap().clone()
        });
        std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                if ended.recv_timeout(self.time_limit) == Err(RecvTimeoutError::Timeout) {
                    // A thread cannot be killed, and it has the context that the others need.
                    _ = writeln!(std::io::stderr(), "{test} outlasted {:?}", self.time_limit);
                    std::process::abort();
                }
            });
            self.run_rank(BackendKind::Cuda, None, 0, directory.path(), scenario);
        });
        // Freeing memory in the background would wait for a stream that the next test holds.
        ebbtide::await_teardowns(PATIENCE / 12);
    }

    fn in_processes(&self, test: &str, directory: &Path) {
        let log = |rank| directory.join(format!("log.{rank}"));
        let start = |rank: usize| {
            let (log, mut copy) = (File::create(log(rank)).unwrap(), start_copy(test, rank));
            if self.uses_threads() {
                // They share a context, where a kernel must neither queue nor load behind a
                // waiting peer, and all their kernels must fit at once.
                copy.env("CUDA_DEVICE_MAX_CONNECTIONS", "32").env("CUDA_MODULE_LOADING", "EAGER");
                copy.env("NCCL_MAX_CTAS", "8");
            }
            copy.env(RANK, rank.to_string()).env(DIRECTORY, directory);
            copy.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
        };
        let copies = if self.uses_threads() { 1 } else { self.world };
        let mut ranks: Vec<Child> = (0..copies).map(start).collect();
        let began = Instant::now();
        self.supervise(&mut ranks);

        let mut passed = (0..self.world).all(|rank| meeting::has_succeeded(directory, rank));
        for (rank, mut child) in ranks.into_iter().enumerate() {
            let _ = child.kill();
            let status = child.wait().unwrap();
            passed &= status.success();
            let output = fs::read(log(rank)).unwrap();
            let output = String::from_utf8_lossy(&output);
            println!(
                "{test}: rank {rank}, after {:.1?}: {status}\n{}",
                began.elapsed(),
                output.trim()
            );
        }
        assert!(passed, "a rank failed, or outlasted {:?}", self.time_limit);
    }

    /// Returns once all ranks have ended, soon after one has failed, or at the time limit.
    fn supervise(&self, ranks: &mut [Child]) {
        let mut deadline = Instant::now() + self.time_limit;
        while Instant::now() < deadline {
            let ended: Vec<_> = ranks.iter_mut().filter_map(|r| r.try_wait().unwrap()).collect();
            if ended.len() == ranks.len() {
                return;
            }
            if ended.iter().any(|status| !status.success()) {
                deadline = deadline.min(Instant::now() + Duration::from_secs(1));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// The command for a copy of this binary that runs `test` as one of several NCCL ranks.
pub fn start_copy(test: &str, rank: usize) -> Command {
    let mut copy = Command::new(std::env::current_exe().unwrap());
    copy.args([test, "--exact", "--ignored", "--nocapture", "--quiet"]);
    copy.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    match std::env::var("TEST_TRANSPORT").as_deref() {
        Ok("p2p") => copy.env("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        Ok("sockets") | Err(_) => copy.env("NCCL_HOSTID", format!("conformance-{rank}")),
        Ok(other) => panic!("TEST_TRANSPORT is p2p or sockets, not {other}"),
    };
    copy
}
