//! Model checking of the runtime's locking, with shuttle.
//!
//! Threads meet only in the allocator's lock and in the backend, so a test may switch threads just
//! before the lock is taken and just after it is released. The simulator's race checker and the
//! heap's own check then judge each schedule.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use shuttle::thread;

use crate::sim::{Schedule, Sim};
use crate::{Buffer, Error, PoolOptions, Runtime, Stream};

const PAGE: usize = 2 << 20;

thread_local! {
    /// Shuttle runs all its threads on the one that started it.
    static CHECKING: Cell<bool> = const { Cell::new(false) };
}

/// Lets shuttle switch threads when it is dropped.
pub(super) struct Switch;

impl Drop for Switch {
    fn drop(&mut self) {
        if CHECKING.get() && !std::thread::panicking() {
            // The next thread to run shares this one's thread-locals, but not its locks.
            let _ours = crate::locks::set_aside();
            thread::sleep(Duration::ZERO);
        }
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// Runs the tasks that `set_up` makes under random schedules, and under ones with few switches.
fn check(limit: &'static str, set_up: fn(&Runtime) -> Vec<Task>) {
    let run = move || {
        let sim = Sim::builder().schedule(Schedule::HostAhead).build();
        // With no patience for another thread's growth, an unfair schedule cannot spin for ever.
        let builder = Runtime::builder().sim(sim.clone()).set("shutdown_deadline", "1ms");
        let runtime = builder.limit(limit).set("pending_budget", "0").open().unwrap();
        let tasks = set_up(&runtime);
        CHECKING.set(true);
        let threads: Vec<_> = tasks.into_iter().map(thread::spawn).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        CHECKING.set(false);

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
    shuttle::Runner::new(random, config.clone()).run(run);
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
    check("8MiB", |runtime| {
        let grow = |stream: Stream| -> Task {
            Box::new(move || {
                let _buffer = written(&stream, 3);
                assert!(stream.runtime().stats().peak_reserved_bytes <= 4 * PAGE as u64);
            })
        };
        vec![grow(runtime.stream().unwrap()), grow(runtime.stream().unwrap())]
    });
}
