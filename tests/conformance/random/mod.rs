//! Seeded random programs on the simulator, with the invariants checked after every step.
//!
//! A seed gives a device, settings and a list of numbers, each of which is a step. Any part of
//! the list is a program too, so a failure is shrunk by leaving steps out.

mod actor;
mod steps;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use actor::Actor;
use ebbtide::sim::{Schedule, Sim};
use ebbtide::{Builder, Error, HistoryOptions, Runtime, Stats};
use fastrand::Rng;
use world::World;

use crate::harness::{MIB, check_sim, empty, empty_after_foreign_graphs, from_env};

fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn device_and_settings(seed: u64) -> (World, Builder) {
    let rng = &mut Rng::with_seed(!seed);
    let (ahead, seeded) = (Schedule::HostAhead, Schedule::Seeded(seed));
    let capacity = one_of(rng, &[48, 128, 256, 4096]) * MIB;
    let sim = Sim::builder()
        .capacity(capacity)
        // Small blocks keep to their own pages only where there is room for many pages.
        .granularity(one_of(rng, &[2 * MIB, 2 * MIB, MIB / 4]))
        .schedule(one_of(rng, &[ahead, ahead, seeded, seeded, Schedule::Eager]))
        .build();
    let limit = one_of(rng, &[40, 100, 8192, 8192]) * MIB;
    let mut builder = Runtime::builder().sim(sim.clone()).limit(&limit.to_string());
    for (key, values) in [
        ("reserve", &["0", "0", "0", "24MiB"][..]),
        ("page_size", &["auto", "2MiB", "4MiB", "6MiB"]),
        ("pending_budget", &["0", "4MiB", "32MiB", "off"]),
        ("round_to", &["256", "256", "4096", "2MiB"]),
        ("roundup_power2_divisions", &["off", "off", "4"]),
        ("headroom", &["0", "0", "16MiB"]),
    ] {
        builder = builder.set(key, one_of(rng, values));
    }
    if rng.u8(..8) == 0 {
        builder = builder.history(HistoryOptions::new(50));
    }
    (World::new(sim, limit, capacity, seed), builder)
}

/// Drops all that the program has, and checks that its memory then returns.
fn finish(mut actor: Actor) {
    let (world, runtime) = (actor.world, actor.runtime.clone());
    let place = world.begin("the end");
    world.sim.fail_call(None);
    // A failed result stays an error when its communicator has gone, on a stream that is new.
    let blocks = std::mem::take(&mut actor.blocks);
    drop(actor);
    for block in blocks.into_iter().filter(|block| block.spoilt) {
        let refused = steps::refuse_read(world, &block, &runtime.stream().unwrap());
        refused.unwrap_or_else(|error| world.fail(place, error));
    }
    // Each communicator that failed may report that to one more wait.
    let mut reports = if world.is_sabotaged() { world.joins.load(Relaxed) } else { 0 };
    let empty =
        if world.has_foreign_graphs.load(Relaxed) { empty_after_foreign_graphs } else { empty };
    while let Err(error) = empty(&runtime) {
        assert!(matches!(error, Error::Collective(_)) && reports > 0, "unexpected {error:?}");
        reports -= 1;
    }
}

/// Returns the runtime's last counters and how many reads were refused, or what the program did and
/// how it failed.
fn run(seed: u64, steps: &[u64]) -> Result<(Stats, u64), String> {
    let (world, builder) = device_and_settings(seed);
    let program = || {
        let runtime = builder.open().unwrap();
        let mut actor = Actor::new(&world, &runtime);
        steps.iter().for_each(|&step| actor.step(step));
        finish(actor);
        assert_eq!(world.sim.physical_bytes(), 0);
        let stats = runtime.stats();
        assert_eq!(stats.allocations, stats.frees);
        drop(runtime);
        check_sim(&world.sim);
        (stats, world.refused_reads.load(Relaxed))
    };
    catch_unwind(AssertUnwindSafe(program)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        format!("{}\n{}", world.story(), text.unwrap_or("a panic"))
    })
}

fn shrink(seed: u64, mut steps: Vec<u64>, mut failure: String) -> String {
    let began = std::time::Instant::now();
    for length in [32, 8, 2, 1, 1] {
        let mut end = steps.len();
        while end > 0 && began.elapsed().as_secs() < 30 {
            let start = end.saturating_sub(length);
            let shorter = [&steps[..start], &steps[end..]].concat();
            if let Err(smaller) = run(seed, &shorter) {
                (steps, failure) = (shorter, smaller);
            }
            end = start;
        }
    }
    format!(
        "CONFORMANCE_SEED={seed} fails, and so do these {} of its steps:\n{failure}",
        steps.len()
    )
}

#[test]
fn random_programs_break_no_rule_and_leak_nothing() {
    let first: Option<u64> = from_env("CONFORMANCE_SEED");
    let programs = from_env("CONFORMANCE_PROGRAMS").unwrap_or(first.map_or(1000, |_| 1));
    let (started, failure) = (AtomicU64::new(0), Mutex::new(None));
    let totals = Mutex::new([0; 7]);
    let work = || {
        while failure.lock().unwrap().is_none() {
            let number = started.fetch_add(1, Relaxed);
            if number >= programs {
                break;
            }
            let seed = first.unwrap_or(0).wrapping_add(number);
            let mut rng = Rng::with_seed(seed);
            let steps: Vec<u64> = (0..rng.usize(10..150)).map(|_| rng.u64(..)).collect();
            match run(seed, &steps) {
                Ok((s, refused_reads)) => {
                    let counts = [
                        steps.len() as u64,
                        s.allocations,
                        s.collectives,
                        s.pages_moved,
                        s.inserted_waits,
                        s.out_of_memory,
                        refused_reads,
                    ];
                    let mut totals = totals.lock().unwrap();
                    totals.iter_mut().zip(counts).for_each(|(total, n)| *total += n);
                }
                Err(story) => _ = failure.lock().unwrap().get_or_insert((seed, steps, story)),
            }
        }
    };
    // More threads than cores, since programs sleep while they wait behind gates.
    let threads = 4 * std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    if let Some((seed, steps, story)) = failure.into_inner().unwrap() {
        panic!("{}", shrink(seed, steps, story));
    }
    let totals = totals.into_inner().unwrap();
    let names = [
        "steps",
        "allocations",
        "collectives",
        "pages moved",
        "inserted waits",
        "refusals for lack of memory",
        "refused reads of failed results",
    ];
    for (name, total) in names.iter().zip(totals) {
        println!("{programs} programs: {total} {name}");
        assert!(programs < 100 || total > 0, "the programs have no {name}");
    }
}
