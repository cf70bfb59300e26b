//! The lock rules fire on an engine's own locks, and only when they are broken.

use crate::locks::{Rank, Ranked, set_aside};
use crate::{BackendKind, CommId, Communicator, Runtime, lock};

fn open() -> Runtime {
    Runtime::builder().backend(BackendKind::Sim).open().unwrap()
}

fn join(runtime: &Runtime) -> Communicator {
    Communicator::join(runtime, CommId::new(runtime).unwrap(), 0, 1).unwrap()
}

#[test]
#[should_panic(expected = "a backend was called with the state lock held")]
fn a_backend_call_under_the_state_lock_panics() {
    let runtime = open();
    let _state = runtime.engine.state();
    let _ = runtime.engine.backend.free_bytes();
}

#[test]
#[should_panic(expected = "a backend was called with the state lock held")]
fn a_link_call_under_the_state_lock_panics() {
    let runtime = open();
    let (comm, _state) = (join(&runtime), runtime.engine.state());
    comm.nccl_handle();
}

#[test]
#[should_panic(expected = "the Roster lock was taken under")]
fn an_outer_lock_under_the_state_lock_panics() {
    let runtime = open();
    let _state = runtime.engine.state();
    runtime.engine.communicators.any_open();
}

#[test]
#[should_panic(expected = "the State lock was taken under")]
fn the_state_lock_under_itself_panics_instead_of_spinning() {
    let runtime = open();
    let _state = runtime.engine.state();
    runtime.stats();
}

#[test]
#[should_panic(expected = "the Watch lock was taken under")]
fn two_locks_of_one_rank_panic_also_after_other_work() {
    let [first, second] = [(); 2].map(|()| Ranked::new(Rank::Watch, ()));
    let _first = lock(&first);
    {
        let _aside = set_aside();
        lock(&second);
    }
    lock(&second);
}

#[test]
fn turns_may_nest_and_guards_may_end_in_any_order() {
    let locks = [Rank::Turn, Rank::Turn, Rank::Watch].map(|rank| Ranked::new(rank, ()));
    drop(locks.each_ref().map(lock));
    lock(&Ranked::new(Rank::Sleep, ()));
}
