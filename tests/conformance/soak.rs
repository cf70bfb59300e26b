//! A long run on two ranks, in which nothing may creep.

use std::time::{Duration, Instant};

use ebbtide::Reduce::Sum;
use ebbtide::{Communicator, Result, Runtime};
use fastrand::Rng;

use crate::harness::{Bench, MIB, Plan, assert_at_most, empty, from_env};
use crate::patterns::Churn;

/// Each figure's name, and how far its peak may rise on top of half its early spread.
const FIGURES: [(&str, u64); 5] = [
    ("device bytes", 32 * MIB),
    ("device bytes outside the allocator", 8 * MIB),
    ("host bytes", 8 * MIB),
    ("events", 64),
    ("address bytes", 64 * MIB),
];

fn duration() -> Duration {
    Duration::from_secs(from_env("CONFORMANCE_SOAK_SECONDS").unwrap_or(180))
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    let plan = Plan::ranks(2).alone().lasting(duration());
    plan.cuda(concat!(module_path!(), "::on_a_gpu"), soak);
}

#[test]
#[ignore = "takes minutes"]
fn on_the_host() {
    Plan::ranks(2).host(soak);
}

/// Leaves out mapped files, which on the host backend are the device's memory.
fn host_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: Vec<u64> = status.split_whitespace().map(|n| n.parse().unwrap()).collect();
    // SAFETY: it only reads a constant.
    (pages[1] - pages[2]) * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64
}

fn sample(t: &Bench, runtime: &Runtime) -> Result<[u64; FIGURES.len()]> {
    let (stats, device) = (runtime.stats(), t.device_use(runtime)?);
    let outside = device.saturating_sub(stats.reserved_bytes);
    Ok([device, outside, host_bytes(), stats.events, stats.mapped_address_bytes])
}

/// Both ranks draw the same numbers, so they make the same calls.
fn collectives(t: &Bench, runtime: &Runtime, comm: &Communicator, rng: &mut Rng) -> Result<()> {
    let (a, b) = (runtime.stream()?, runtime.stream()?);
    for _ in 0..16 {
        let (words, value) = (2 * rng.usize(1..t.words(64)), rng.u32(..1 << 30));
        let mut y = a.alloc(words)?;
        a.fill(&mut y, value)?;
        match rng.u8(..5) {
            0 => t.expect(&b, &comm.all_reduce(&a, y, Sum)?.wait(&b)?, 2 * value)?,
            1 => t.expect(&a, &comm.inline().all_reduce(&a, y, Sum)?.wait(&a)?, 2 * value)?,
            2 => t.expect(&b, &comm.all_gather(&a, &y, b.alloc(2 * words)?)?.wait(&b)?, value)?,
            3 => {
                let part = comm.reduce_scatter(&a, &y, a.alloc(words / 2)?, Sum)?;
                t.expect(&a, &part.wait(&a)?, 2 * value)?;
            }
            _ => drop(comm.all_reduce(&a, y, Sum)?),
        }
    }
    comm.stream().synchronize()
}

fn soak(t: &Bench) -> Result<()> {
    let (runtime, _) = t.open()?;
    let comm = t.join(&runtime)?;
    comm.warm_up()?;
    let churns = (0..3).map(|thread| Churn::new(t, &runtime, 3 * t.rank as u64 + thread));
    let mut churns = churns.collect::<Result<Vec<_>>>()?;
    let (mut rng, mut samples, began) = (Rng::with_seed(0), Vec::new(), Instant::now());
    while t.share(&[u8::from(began.elapsed() < duration() || samples.len() < 10)])[0] == [1] {
        std::thread::scope(|scope| {
            let threads: Vec<_> = churns.iter_mut().map(|c| scope.spawn(|| c.run(200))).collect();
            collectives(t, &runtime, &comm, &mut rng)?;
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        runtime.check_invariants().unwrap();
        samples.push(sample(t, &runtime)?);
    }
    churns.into_iter().try_for_each(Churn::finish)?;

    let stats = runtime.stats();
    println!(
        "soak: {:.0?}, {} allocations, {} collectives, {} pages moved",
        began.elapsed(),
        stats.allocations,
        stats.collectives,
        stats.pages_moved
    );
    let (first, second) = samples.split_at(samples.len() / 2);
    let peak = |half: &[[u64; 5]], figure: usize| half.iter().map(|s| s[figure]).max().unwrap();
    for (figure, (name, _)) in FIGURES.iter().enumerate() {
        let (early, late) = (peak(first, figure), peak(second, figure));
        println!("soak: {name}: at most {early} in the first half, {late} in the second");
    }
    for (figure, (name, allowance)) in FIGURES.into_iter().enumerate() {
        // What was there at the start, such as the CUDA context, earns no allowance.
        let least = first.iter().map(|sample| sample[figure]).min().unwrap();
        let early = peak(first, figure);
        assert_at_most(name, peak(second, figure), early + (early - least) / 2 + allowance);
    }
    empty(&runtime)
}
