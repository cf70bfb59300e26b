//! Four ranks make random collectives, and one of them is struck at a random moment. Every result
//! that a rank is given must be right.
//!
//! On CUDA the ranks are processes, which this one kills, freezes or has abort; it prints how soon
//! each death was reported. `TRIALS` and `TRIALS_SEED` choose the trials.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use ebbtide::Reduce::Sum;
use ebbtide::{BackendKind, Buffer, CommId, Communicator, Error, Result, Runtime, Stream};

use crate::harness::{Bench, PATIENCE, from_env, start_copy};

const WORLD: usize = 4;
/// How long the survivors of a freeze wait.
const DEADLINE: Duration = Duration::from_millis(1500);

suite!(Plan::ranks(super::WORLD), [host]: every_result_is_right_or_an_error_whenever_a_rank_aborts);

/// Queues one collective whose result depends on the step, and says what each part must be.
fn queue(comm: &Communicator, a: &Stream, step: u32) -> Result<(Buffer<u32>, [u32; WORLD])> {
    let value = |rank: usize| step * 16 + rank as u32 + 1;
    let total: u32 = (0..WORLD).map(value).sum();
    let part = [64, 4096, 1 << 18][step as usize % 3];
    let filled = |words| -> Result<Buffer<u32>> {
        let mut x = a.alloc(words)?;
        a.fill(&mut x, value(comm.rank())).map(|()| x)
    };
    let (call, parts) = match step / 3 % 4 {
        0 => (comm.all_reduce(a, filled(WORLD * part)?, Sum), [total; WORLD]),
        1 => {
            let call = comm.all_gather(a, &filled(part)?, filled(WORLD * part)?);
            (call, std::array::from_fn(value))
        }
        2 => (comm.reduce_scatter(a, &filled(WORLD * part)?, filled(part)?, Sum), [total; WORLD]),
        _ => (comm.inline().broadcast(a, filled(WORLD * part)?, 0), [value(0); WORLD]),
    };
    Ok((call?.wait(a)?, parts))
}

/// Checks results until one is an error, and returns how many were right. Ranks run ahead by
/// different amounts, so that some are late.
fn run_until_failure(comm: &Communicator, a: &Stream, seed: u64, started: impl Fn()) -> usize {
    let mut random = fastrand::Rng::with_seed(seed * WORLD as u64 + comm.rank() as u64);
    let (mut step, mut right) = (seed as u32 % 12, 0);
    loop {
        let ahead = step..step + random.u32(1..=3);
        step = ahead.end;
        let queued: Vec<_> = ahead.map(|step| queue(comm, a, step)).collect();
        for call in queued {
            match call.and_then(|(y, parts)| Ok((a.read(&y)?, parts))) {
                Ok((found, parts)) => {
                    for (found, expected) in found.chunks(found.len() / WORLD).zip(parts) {
                        assert!(*found == vec![expected; found.len()], "WRONG, from seed {seed}");
                    }
                }
                Err(Error::Collective(_)) => return right,
                Err(error) => panic!("{error}"),
            }
            right += 1;
            if right == 1 {
                started();
            }
        }
        if random.u8(..4) == 0 {
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
        }
    }
}

fn every_result_is_right_or_an_error_whenever_a_rank_aborts(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    for seed in seeds(10) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (victim, moment) = (random.usize(..WORLD), Duration::from_millis(random.u64(..100)));
        let comm = t.join(&runtime)?;
        std::thread::scope(|scope| {
            if t.rank == victim {
                scope.spawn(|| {
                    std::thread::sleep(moment);
                    comm.abort();
                });
            }
            run_until_failure(&comm, &a, seed, || ());
        });
        assert!(comm.shutdown().is_err());
    }
    Ok(())
}

fn seeds(by_default: u64) -> std::ops::Range<u64> {
    let first = from_env("TRIALS_SEED").unwrap_or(0);
    first..first + from_env("TRIALS").unwrap_or(by_default)
}

/// A rank's process, which takes orders on its standard input.
struct Rank {
    process: Child,
    said: Receiver<(String, Instant)>,
}

impl Rank {
    fn start(rank: usize) -> Self {
        let mut copy = start_copy("trials::ranks_that_are_killed_frozen_or_aborted", rank);
        copy.env("TRIALS_RANK", rank.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut process, (sender, said)) = (copy.spawn().unwrap(), channel());
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        std::thread::spawn(move || {
            let mut ours = lines.map_while(Result::ok).filter(|line| line.starts_with('@'));
            ours.try_for_each(|line| sender.send((line, Instant::now())))
        });
        Self { process, said }
    }

    fn order(&mut self, order: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{order}").unwrap();
    }

    /// The rest of its next line, and when that came.
    #[track_caller]
    fn expect(&self, word: &str) -> (String, Instant) {
        let (line, at) = self.said.recv_timeout(PATIENCE).expect("a rank crashed or hung");
        (line.strip_prefix(word).unwrap_or_else(|| panic!("{line}")).trim().to_owned(), at)
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn serve(rank: usize) -> Result<()> {
    let builder = Runtime::builder().backend(BackendKind::Cuda);
    let builder = builder.device(rank % ebbtide::cuda::device_count()?);
    let runtime = builder.set("deadline", &format!("{}ms", DEADLINE.as_millis())).open()?;
    let (a, mut orders) = (runtime.stream()?, std::io::stdin().lines().map_while(Result::ok));
    while let Some(order) = orders.next() {
        let Some((seed, id)) = order.split_once(' ') else {
            let id = CommId::new(&runtime)?.to_bytes().map(|byte| byte.to_string());
            println!("@id {}", id.join(","));
            continue;
        };
        let id: Vec<u8> = id.split(',').map(|byte| byte.parse().unwrap()).collect();
        let id = CommId::from_bytes(id.try_into().unwrap());
        let comm = Communicator::join(&runtime, id, rank, WORLD)?;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let right = run_until_failure(&comm, &a, seed.parse().unwrap(), || println!("@on"));
                if right == 0 {
                    println!("@on");
                }
                println!("@failed {right}");
            });
            if orders.next().is_none_or(|order| order == "abort") {
                comm.abort();
            }
        });
        assert!(comm.shutdown().is_err());
        println!("@closed");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_are_killed_frozen_or_aborted() -> Result<()> {
    if let Some(rank) = from_env("TRIALS_RANK") {
        return serve(rank);
    }
    let mut ranks: Vec<Rank> = (0..WORLD).map(Rank::start).collect();
    let (mut reports, mut right, mut struck) = (Vec::new(), 0, [0; 3]);
    let mut seeds = seeds(9);
    let mut misfires = 0;
    while let Some(seed) = seeds.clone().next() {
        let mut random = fastrand::Rng::with_seed(seed);
        let (victim, how) = (random.usize(..WORLD), seed as usize % 3);
        ranks[0].order("id");
        let (id, _) = ranks[0].expect("@id");
        ranks.iter_mut().for_each(|rank| rank.order(&format!("{seed} {id}")));
        ranks.iter().for_each(|rank| drop(rank.expect("@on")));
        std::thread::sleep(Duration::from_micros(random.u64(..300_000)));

        let moment = Instant::now();
        match how {
            0 => ranks[victim].signal(libc::SIGKILL),
            1 => ranks[victim].signal(libc::SIGSTOP),
            _ => {}
        }
        let mut failures = Vec::new();
        for (index, rank) in ranks.iter_mut().enumerate() {
            if index != victim || how != 0 {
                rank.order(if index == victim && how == 2 { "abort" } else { "carry on" });
            }
        }
        let survivors = || ranks.iter().enumerate().filter(|&(index, _)| index != victim);
        failures.extend(survivors().map(|(_, rank)| rank.expect("@failed")));
        let last_report = failures.iter().map(|(_, at)| *at).max().unwrap();
        if how == 1 {
            // It wakes to find that its queued calls have finished.
            ranks[victim].signal(libc::SIGCONT);
        }
        if how != 0 {
            failures.push(ranks[victim].expect("@failed"));
            ranks[victim].expect("@closed");
        } else {
            ranks[victim] = Rank::start(victim);
        }
        let survivors = ranks.iter().enumerate().filter(|&(index, _)| index != victim);
        survivors.for_each(|(_, rank)| drop(rank.expect("@closed")));

        // On a busy GPU, the short deadline can pass before the blow. That is no trial.
        if failures.iter().any(|(count, at)| count == "0" || *at < moment) {
            misfires += 1;
            assert!(misfires < 5, "the ranks keep failing by themselves");
            continue;
        }
        misfires = 0;
        right += failures.iter().map(|(count, _)| count.parse::<usize>().unwrap()).sum::<usize>();
        reports.extend((how == 0).then(|| last_report - moment));
        struck[how] += 1;
        let how = ["killed", "frozen", "aborted"][how];
        println!(
            "seed {seed}: rank {victim} {how}; the last error came {:.0?} later",
            last_report - moment
        );
        seeds.next();
    }
    reports.sort();
    let [killed, frozen, aborted] = struck;
    println!("{killed} killed, {frozen} frozen, {aborted} aborted: {right} results, all right");
    if let Some(longest) = reports.last() {
        let median = reports[reports.len() / 2];
        println!("every survivor had its error {median:.0?} after a death, at most {longest:.0?}");
    }
    Ok(())
}
