//! One tour of the library, repeated with a failure at each backend call in turn.

use std::collections::HashSet;

use ebbtide::sim::{CallKind, Schedule, Sim};
use ebbtide::{
    CommId, Communicator, PoolOptions, Reduce, Registration, Result, Runtime, Sleep, Stream,
};

use crate::harness::{MIB, alone, check_sim, empty, empty_after_foreign_graphs, eventually};

const WORDS_IN_A_MIB: usize = MIB as usize / 4;

fn move_pages(a: &Stream, b: &Stream) -> Result<()> {
    let (mut hole, _wall) = (a.alloc::<u32>(8 * WORDS_IN_A_MIB)?, a.upload(&[1u32])?);
    let gate = b.hold()?;
    b.fill(&mut hole, 1)?;
    drop(hole);
    let mut larger = a.alloc::<u32>(12 * WORDS_IN_A_MIB)?;
    a.fill(&mut larger, 2)?;
    drop(gate);
    a.read(&larger.slice(..1)?)?;
    a.runtime().trim().map(drop)
}

fn sleep_and_wake(a: &Stream) -> Result<()> {
    let pool = a.runtime().pool(PoolOptions::new("weights").reserve(4 * MIB))?;
    let mut w = pool.alloc::<u32>(a, 6 * WORDS_IN_A_MIB)?;
    a.fill(&mut w, 3)?;
    // After either fails, the pool must be wholly awake or wholly asleep.
    let outcome = pool.sleep(Sleep::Offload).and_then(|()| pool.wake());
    if outcome.is_err() {
        pool.wake().expect("a second wake");
    }
    a.fill(&mut w, 4)?;
    outcome.and(pool.reset())
}

fn communicate(sim: &Sim, a: &Stream, b: &Stream) -> Result<()> {
    let runtime = a.runtime();
    let comm = Communicator::join(runtime, CommId::new(runtime)?, 1, 2)?;
    let pool = runtime.pool(PoolOptions::new("nccl").registered(2 * MIB))?;
    comm.register(&pool, Registration::Buffers)?;
    let mut y = comm.all_reduce(a, pool.alloc::<u32>(a, 64)?, Reduce::Sum)?.wait(b)?;
    let mut step = || {
        let mut scratch = a.alloc(64)?;
        a.copy(&y, &mut scratch)?;
        comm.all_reduce_into(a, &scratch, &mut y, Reduce::Sum).map(drop)
    };
    a.capture(&runtime.graph_pool(), &mut step)?.0.launch(b)?;
    let (foreign, recorded) = sim.foreign_capture(a, step)?;
    recorded?;
    drop(foreign);
    comm.shutdown()
}

fn tour(sim: &Sim, runtime: &Runtime) -> Result<()> {
    let (a, b) = (runtime.stream()?, runtime.stream()?);
    move_pages(&a, &b)?;
    sleep_and_wake(&a)?;
    communicate(sim, &a, &b)
}

/// Returns the call that failed, or `None` if there were fewer than `nth`.
fn fail_once(schedule: Schedule, nth: u64) -> Result<Option<CallKind>> {
    let sim = Sim::builder().capacity(4 << 30).schedule(schedule).build();
    sim.fail_call(Some(nth));
    let builder = Runtime::builder().sim(sim.clone()).set("page_size", "2MiB");
    let outcome = builder.set("pending_budget", "0").open().and_then(|runtime| {
        let outcome = tour(&sim, &runtime);
        runtime.check_invariants().unwrap();
        if let Some(call) = sim.failed_call() {
            println!("{schedule:?}: call {nth} was {call:?}, and gave {outcome:?}");
            eventually("no buffer is left", || Ok(runtime.stats().live_bytes == 0))?;
            tour(&sim, &runtime).expect("a second tour");
            empty_after_foreign_graphs(&runtime).expect("a trim");
            assert_eq!(sim.physical_bytes(), 0);
        }
        outcome
    });
    if let Err(error) = outcome {
        assert!(error.to_string().contains("injected failure"), "{error}");
    }
    check_sim(&sim);
    Ok(sim.failed_call())
}

#[test]
fn a_failure_at_any_backend_call_keeps_the_invariants_and_leaks_nothing() -> Result<()> {
    use CallKind::*;
    let mut failed = HashSet::new();
    for schedule in [Schedule::HostAhead, Schedule::Eager] {
        for nth in 1.. {
            let Some(call) = fail_once(schedule, nth)? else { break };
            failed.insert(call);
        }
    }
    #[rustfmt::skip]
    let fallible = [
        FreeBytes, ReserveAddresses, FreeAddresses, CreatePage, ReleasePage, Map, GrantAccess,
        Unmap, CreateStream, CreateEvent, Record, Wait, Query, Synchronize, Fill, Copy, Upload,
        Download, Offload, Restore, Hold, BeginCapture, EndCapture, Launch, CaptureId,
        TieToCapture, NewCommId, Join, Submit, Register, Close,
    ];
    let missed: Vec<_> = fallible.iter().filter(|call| !failed.contains(call)).collect();
    assert!(missed.is_empty(), "the tour never makes {missed:?}");
    Ok(())
}

/// The caller of a raw call frees the memory in stream order, whether or not it got an error.
#[test]
fn memory_can_be_freed_after_a_raw_call_that_failed() -> Result<()> {
    for nth in 1.. {
        let sim = Sim::default();
        let runtime = Runtime::builder().sim(sim.clone()).open()?;
        let (a, comm) = (runtime.stream()?, alone(&runtime)?);
        let x = a.alloc::<u32>(64)?;
        sim.fail_call(Some(nth));
        let (at, dtype) = (x.address(), ebbtide::DType::U32);
        // SAFETY: `x` is freed on `a`, after an error or a wait.
        let running = unsafe { comm.all_reduce_raw(&a, at, at, 64, dtype, Reduce::Sum) };
        let failed = sim.failed_call();
        sim.fail_call(None);
        comm.abort();
        drop(running.and_then(|running| running.wait(&a)));
        drop(x);
        a.fill(&mut a.alloc::<u32>(64)?, 1)?;
        assert_eq!(sim.violations(), [], "with {failed:?} failing");
        if failed.is_none() {
            break;
        }
    }
    Ok(())
}

#[test]
fn a_page_that_the_driver_would_not_take_back_still_counts_against_the_limit() -> Result<()> {
    for nth in 1..50 {
        let sim = Sim::default();
        let runtime = Runtime::builder().sim(sim.clone()).limit("16MiB").open()?;
        let a = runtime.stream()?;
        drop(a.alloc::<u32>(16 * WORDS_IN_A_MIB)?);
        runtime.synchronize()?;
        sim.fail_call(Some(nth));
        let trimmed = runtime.trim();
        if sim.failed_call() == Some(CallKind::ReleasePage) {
            assert_refused!(trimmed, Driver, "injected failure");
            let _all = a.alloc::<u32>(16 * WORDS_IN_A_MIB)?;
            assert_eq!(sim.peak_physical_bytes(), 16 * MIB);
            return Ok(());
        }
    }
    panic!("the trim released no page");
}

#[test]
fn a_dropped_pool_keeps_the_addresses_that_a_failed_wake_left_mapped() -> Result<()> {
    let mut refusals = 0;
    for nth in 1.. {
        let sim = Sim::builder().capacity(16 * MIB).build();
        let runtime = Runtime::builder().sim(sim.clone()).set("page_size", "2MiB").open()?;
        let (a, pool) = (runtime.stream()?, runtime.pool(PoolOptions::new("old"))?);
        let w = pool.alloc::<u32>(&a, 8 * WORDS_IN_A_MIB)?;
        pool.sleep(Sleep::Discard)?;
        let neighbour = Runtime::builder().sim(sim.clone()).set("page_size", "2MiB").open()?;
        let obstacle = neighbour.stream()?.alloc::<u32>(12 * WORDS_IN_A_MIB)?;
        sim.fail_call(Some(nth));
        assert!(pool.wake().is_err());
        let Some(failed) = sim.failed_call() else { break };
        refusals += u32::from(failed == CallKind::Unmap);
        drop((w, pool, obstacle));
        empty(&neighbour)?;
        // This ends dropped pools but, unlike a trim, tries no refused unmap again.
        runtime.synchronize()?;
        drop(runtime.pool(PoolOptions::new("new"))?.alloc::<u32>(&a, 8 * WORDS_IN_A_MIB)?);
        empty(&runtime)?;
        assert_eq!((sim.violations(), sim.physical_bytes()), (vec![], 0));
    }
    assert!(refusals > 0);
    Ok(())
}
