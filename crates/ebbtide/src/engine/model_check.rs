//! Model checking of the runtime's locking, with shuttle.
//!
//! Threads meet only in the allocator's lock and in the backend, so a test may switch threads just
//! before the lock is taken and just after it is released. The simulator's race checker and the
//! heap's own check then judge each schedule.
//!
//! The engine's other locks are real mutexes, of which shuttle knows nothing. If one thread is
//! paused with such a lock and the next wants it, the test hangs. So no scenario has two threads
//! that call one communicator, launch from one pool, or put one pool to sleep.

mod calls;
mod graphs;
mod poison;
mod sleep;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use shuttle::thread;

use crate::sim::{Schedule, Sim};
use crate::{Buffer, Builder, Error, PoolOptions, Result, Runtime, Stream};

const PAGE: usize = 2 << 20;
/// More than most runs have, so that it does little but free a thread that waits for another.
const SWITCHES_PER_YIELD: u32 = 200;

thread_local! {
    /// Shuttle runs all its threads on the one that started it.
    static CHECKING: Cell<bool> = const { Cell::new(false) };
    static SWITCHES: Cell<u32> = const { Cell::new(0) };
}

/// Lets shuttle switch threads when it is dropped.
pub(super) struct Switch;

impl Drop for Switch {
    fn drop(&mut self) {
        if CHECKING.get() && !std::thread::panicking() {
            // The next thread to run shares this one's thread-locals, but not its locks.
            let _ours = crate::locks::set_aside();
            SWITCHES.set(SWITCHES.get() + 1);
            match SWITCHES.get() % SWITCHES_PER_YIELD {
                0 => thread::yield_now(),
                _ => thread::sleep(Duration::ZERO),
            }
        }
    }
}

/// Stands in for `std::thread` where it must tell shuttle's threads apart.
pub(super) mod threads {
    #[derive(Clone, Copy, PartialEq)]
    pub struct ThreadId(std::thread::ThreadId, Option<shuttle::thread::ThreadId>);

    pub fn current() -> ThreadId {
        let ours = super::CHECKING.get().then(|| shuttle::thread::current().id());
        ThreadId(std::thread::current().id(), ours)
    }

    impl ThreadId {
        pub fn id(self) -> Self {
            self
        }
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// Runs `threads`, during which shuttle may switch between those that it spawns.
fn switching<R>(threads: impl FnOnce() -> R) -> R {
    SWITCHES.set(0);
    CHECKING.set(true);
    let outcome = threads();
    CHECKING.set(false);
    outcome
}

/// Runs two things at once.
fn both<A: Send, B: Send>(a: impl FnOnce() -> A + Send, b: impl FnOnce() -> B + Send) -> (A, B) {
    switching(|| {
        thread::scope(|scope| {
            let (a, b) = (scope.spawn(a), scope.spawn(b));
            (a.join().unwrap(), b.join().unwrap())
        })
    })
}

/// Runs the tasks that `set_up` makes, all at once.
fn check(limit: &'static str, set_up: fn(&Runtime) -> Vec<Task>) {
    explore_with(Runtime::builder().limit(limit), move |runtime, _| {
        let tasks = set_up(runtime);
        switching(|| {
            let threads: Vec<_> = tasks.into_iter().map(thread::spawn).collect();
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
        Ok(())
    });
}

fn explore(scenario: impl Fn(&Runtime, &Sim) -> Result<()> + Copy + Send + Sync + 'static) {
    explore_with(Runtime::builder(), scenario);
}

/// Runs a scenario under random schedules, and under ones with few switches.
fn explore_with(
    builder: Builder,
    scenario: impl Fn(&Runtime, &Sim) -> Result<()> + Copy + Send + Sync + 'static,
) {
    let run = move || {
        let sim = Sim::builder().schedule(Schedule::HostAhead).build();
        let runtime = builder.clone().sim(sim.clone()).set("pending_budget", "0").open().unwrap();
        scenario(&runtime, &sim).unwrap();

        runtime.check_invariants().unwrap();
        runtime.synchronize().unwrap();
        runtime.trim().unwrap();
        assert_eq!(sim.physical_bytes(), 0);
        assert!(sim.violations().is_empty(), "{:#?}", sim.violations());
    };
    let schedules = std::env::var("MODEL_CHECK_SCHEDULES").map_or(150, |n| n.parse().unwrap());
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    let random = shuttle::scheduler::RandomScheduler::new(schedules);
    shuttle::Runner::new(random, config.clone()).run(run.clone());
    shuttle::Runner::new(shuttle::scheduler::PctScheduler::new(4, schedules), config).run(run);
}

/// A buffer that has been written, unless other threads have taken the memory.
fn written(stream: &Stream, pages: usize) -> Option<Buffer<u8>> {
    let mut buffer = match stream.alloc(pages * PAGE) {
        Err(Error::OutOfMemory(_)) => return None,
        other => other.unwrap(),
    };
    stream.fill(&mut buffer, 1).unwrap();
    Some(buffer)
}

/// What a call gave, or `None` if another thread's capture was in its way.
#[track_caller]
fn unless_captured<T>(outcome: Result<T>) -> Option<T> {
    match outcome {
        Err(Error::Capture(_)) => None,
        other => Some(other.unwrap()),
    }
}

#[test]
fn a_fence_from_another_thread_never_hides_a_use() {
    check("1GiB", |runtime| {
        let [home, reader, other] = [(); 3].map(|()| runtime.stream().unwrap());
        let (buffer, mut copy) = (written(&home, 1).unwrap(), written(&reader, 1).unwrap());
        let (fenced, waiter) = (reader.clone(), home.clone());
        vec![
            Box::new(move || {
                reader.copy(&buffer, &mut copy).unwrap();
                drop(buffer);
                written(&home, 1);
            }),
            Box::new(move || (0..2).for_each(|_| waiter.wait_for(&fenced).unwrap())),
            Box::new(move || drop(written(&other, 1))),
        ]
    });
}

#[test]
fn growing_moving_and_trimming_at_once_keep_every_page_safe() {
    check("16MiB", |runtime| {
        let churn = |stream: Stream| -> Task {
            Box::new(move || {
                let (hole, wall) = (written(&stream, 1), written(&stream, 1));
                drop(hole);
                drop((written(&stream, 3), wall));
            })
        };
        let trimmer = runtime.clone();
        let trim = move || {
            trimmer.trim().unwrap();
            trimmer.check_invariants().unwrap();
        };
        vec![churn(runtime.stream().unwrap()), churn(runtime.stream().unwrap()), Box::new(trim)]
    });
}

#[test]
fn streams_can_end_and_begin_while_others_take_their_blocks() {
    check("1GiB", |runtime| {
        let short_lived = |runtime: Runtime| -> Task {
            Box::new(move || {
                for _ in 0..2 {
                    let buffer = written(&runtime.stream().unwrap(), 1).unwrap();
                    drop(buffer.read_on(&runtime.stream().unwrap()).unwrap());
                }
            })
        };
        let waiter = runtime.clone();
        let wait = Box::new(move || waiter.synchronize().unwrap());
        vec![short_lived(runtime.clone()), short_lived(runtime.clone()), wait]
    });
}

#[test]
fn a_lent_buffer_can_be_dropped_while_the_last_one_ends_their_stream() {
    explore(|runtime, _| {
        let (owner, user) = (runtime.stream()?, runtime.stream()?);
        // Few schedules run all of one drop in the middle of the other.
        for _ in 0..16 {
            let home = owner.for_untracked_use();
            let (lent, last) = (home.alloc::<u8>(1)?, home.alloc::<u8>(1)?);
            lent.record_stream(&user)?;
            drop(home);
            both(|| drop(lent), || drop(last));
        }
        Ok(())
    });
}

#[test]
fn a_pool_can_be_reset_and_dropped_while_it_is_used_and_borrowed_from() {
    check("4MiB", |runtime| {
        let pool = runtime.pool(PoolOptions::new("scratch")).unwrap();
        let [user, borrower] = [(); 2].map(|()| runtime.stream().unwrap());
        let mut buffer = pool.alloc::<u8>(&user, 2 * PAGE).unwrap();
        let allowed = |outcome| assert!(matches!(outcome, Ok(()) | Err(Error::Unavailable(_))));
        vec![
            Box::new(move || (0..2).for_each(|value| allowed(user.fill(&mut buffer, value)))),
            Box::new(move || allowed(pool.reset())),
            Box::new(move || (0..2).for_each(|_| drop(written(&borrower, 1)))),
        ]
    });
}

#[test]
fn a_fence_claims_no_wait_that_was_queued_after_it() {
    check("1GiB", |runtime| {
        let [home, middle, last] = [(); 3].map(|()| runtime.stream().unwrap());
        let (mut buffer, waiter) = (written(&home, 1).unwrap(), middle.clone());
        let fence = home.fence().unwrap();
        vec![
            Box::new(move || {
                last.wait_for(&middle).unwrap();
                last.fill(&mut buffer, 2).unwrap();
            }),
            Box::new(move || waiter.wait(&fence).unwrap()),
        ]
    });
}

#[test]
fn a_wait_never_lands_on_an_event_that_was_recorded_again() {
    check("1GiB", |runtime| {
        let [home, waiter, held] = [(); 3].map(|()| runtime.stream().unwrap());
        let (gate, fence) = (Arc::new(held.hold().unwrap()), home.fence().unwrap());
        let (same_gate, same_fence) = (gate.clone(), fence.clone());
        vec![
            Box::new(move || {
                waiter.wait(&fence).unwrap();
                waiter.synchronize().unwrap();
                drop(gate);
            }),
            Box::new(move || {
                same_fence.synchronize().unwrap();
                held.fence().unwrap();
                drop(same_gate);
            }),
        ]
    });
}

#[test]
fn growths_at_once_stay_under_the_limit_together() {
    explore_with(Runtime::builder().limit("8MiB"), |runtime, sim| {
        let (a, b) = (runtime.stream()?, runtime.stream()?);
        let (first, second) = both(|| written(&a, 3), || written(&b, 3));
        assert!(first.is_some() != second.is_some(), "there is room for exactly one");
        assert!(sim.peak_physical_bytes() <= 4 * PAGE as u64);
        Ok(())
    });
}
