//! What one rank's abort, death or departure does to the others.

use std::time::Duration;

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, FailureCause, Result, Stream};

use crate::harness::{Bench, abort, block_on, eventually, failure};

suite!(Plan::ranks(2), [sim, host, cuda]:
    a_late_rank_gets_an_error_and_not_what_an_aborted_peer_left,
    calls_that_were_queued_before_a_peer_aborted_fail_by_every_route,
);
// The rest need peers that are real.
suite!(Plan::ranks(2), [host, cuda]:
    an_idle_rank_hears_of_an_abort,
    a_rank_that_leaves_after_its_last_call_fails_nobody,
);
// NCCL's shutdown would wait for the other rank.
suite!(Plan::ranks(2), [host]: a_call_that_needs_a_rank_which_has_left_is_never_queued);
suite!(Plan::ranks(3), [host, cuda]:
    the_others_can_go_on_sending_when_a_rank_has_left,
    an_abort_stays_within_its_part_of_a_split,
);
suite!(Plan::ranks(4), [host, cuda]: no_survivor_reads_data_after_one_of_four_has_gone);
// Only on CUDA can ranks be processes.
suite!(Plan::ranks(2).in_own_processes(), [cuda]:
    an_idle_rank_hears_of_a_death,
    a_process_that_exits_with_its_communicator_open_has_not_died,
);

fn ones(a: &Stream, words: usize) -> Result<Buffer<u32>> {
    let mut y = a.alloc(words)?;
    a.fill(&mut y, 1).map(|()| y)
}

fn sum(comm: &Communicator, a: &Stream, words: usize) -> Result<u32> {
    let y = comm.all_reduce(a, ones(a, words)?, Sum)?.wait(a)?;
    Ok(a.read(&y)?[words - 1])
}

fn a_late_rank_gets_an_error_and_not_what_an_aborted_peer_left(t: &Bench) -> Result<()> {
    let (_runtime, a) = t.open()?;
    // NCCL uses a different protocol for each.
    for words in [1024, 1 << 20] {
        let comm = t.join_warm(&a, words)?;
        if t.rank == 0 {
            t.lose_peer();
            drop(comm.all_reduce(&a, ones(&a, words)?, Sum)?);
            abort(&comm);
            t.barrier();
        } else {
            t.barrier();
            t.sim.iter().for_each(|sim| sim.abort_peer());
            let message = failure(sum(&comm, &a, words)).to_string();
            assert!(message.contains("rank 0 reports: the communicator was aborted"), "{message}");
            failure(comm.shutdown());
        }
    }
    Ok(())
}

fn calls_that_were_queued_before_a_peer_aborted_fail_by_every_route(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join_warm(&a, 1024)?;
    let gate = (t.rank == 1).then(|| comm.stream().hold()).transpose()?;
    t.lose_peer();
    let call = || comm.all_reduce(&a, ones(&a, 1024)?, Sum);
    let [polled, awaited, blocked, waited] = [call()?, call()?, call()?, call()?];
    let (y, mut derived) = (waited.wait(&a)?, a.alloc(1024)?);
    a.copy(&y, &mut derived)?;
    t.barrier();
    if t.rank == 0 {
        comm.abort();
        failure(a.synchronize());
    }
    t.barrier();
    t.sim.iter().for_each(|sim| sim.abort_peer());
    drop(gate);
    failure(blocked.synchronize());
    failure(polled.is_finished());
    failure(block_on(awaited));
    failure(a.read(&derived));
    failure(runtime.synchronize());
    failure(comm.shutdown());
    Ok(())
}

fn an_idle_rank_hears_of_an_abort(t: &Bench) -> Result<()> {
    let (_runtime, a) = t.open()?;
    let comm = t.join(a.runtime())?;
    let y = comm.all_reduce(&a, ones(&a, 64)?, Sum)?.synchronize()?;
    t.barrier();
    if t.rank == 0 {
        comm.abort();
    }
    eventually("the abort is reported", || Ok(comm.check().is_err()))?;
    assert_eq!(failure(comm.check()).sequence, 2);
    t.assert_holds(&a, &y, &[2; 64])
}

fn an_idle_rank_hears_of_a_death(t: &Bench) -> Result<()> {
    let (runtime, _) = t.open()?;
    let comm = t.join(&runtime)?;
    t.barrier();
    if t.rank == 1 {
        t.vanish();
    }
    eventually("the death is reported", || Ok(comm.check().is_err()))?;
    assert_eq!(failure(comm.check()).cause, FailureCause::Transport("rank 1 has died".into()));
    Ok(())
}

/// Rank 0 looks at its result only long after rank 1 has gone.
fn outlive_rank_1(t: &Bench, leave: impl FnOnce(Communicator)) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let reducing = comm.all_reduce(&a, ones(&a, 64)?, Sum)?;
    if t.rank == 1 {
        reducing.synchronize()?;
        t.barrier();
        leave(comm);
        return Ok(());
    }
    t.barrier();
    std::thread::sleep(Duration::from_secs(if t.has_own_process { 2 } else { 0 }).max(WHILE));
    t.assert_holds(&a, &reducing.wait(&a)?, &[2; 64])?;
    comm.check()?;
    let message = failure(sum(&comm, &a, 64)).to_string();
    assert!(message.contains("rank 1 has left"), "{message}");
    Ok(())
}

/// Longer than calls get to finish after a death.
const WHILE: Duration = Duration::from_millis(400);

fn a_rank_that_leaves_after_its_last_call_fails_nobody(t: &Bench) -> Result<()> {
    outlive_rank_1(t, drop)
}

fn a_process_that_exits_with_its_communicator_open_has_not_died(t: &Bench) -> Result<()> {
    outlive_rank_1(t, |_open| t.exit())
}

fn a_call_that_needs_a_rank_which_has_left_is_never_queued(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    if t.rank == 1 {
        comm.shutdown()?;
    }
    t.barrier();
    if t.rank == 0 {
        let mut y = ones(&a, 64)?;
        let message = failure(comm.all_reduce(&a, &mut y, Sum).map(drop)).to_string();
        assert!(message.contains("rank 1 has left"), "{message}");
        t.assert_holds(&a, &y, &[1; 64])?;
    }
    Ok(())
}

fn the_others_can_go_on_sending_when_a_rank_has_left(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    t.connect(&comm, &a, [0, 1])?;
    t.connect(&comm, &a, [1, 2])?;
    t.barrier();
    if t.rank == 0 {
        drop(comm);
        t.barrier();
        return Ok(());
    }
    std::thread::sleep(WHILE);
    t.connect(&comm, &a, [1, 2])?;
    t.barrier();
    if t.rank == 1 {
        let unanswered = comm.receive(&a, a.alloc::<u32>(64)?, 0).and_then(block_on);
        assert!(matches!(failure(unanswered).cause, FailureCause::Transport(_)));
    }
    Ok(())
}

fn an_abort_stays_within_its_part_of_a_split(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let whole = t.join(&runtime)?;
    let pair = whole.split((t.rank > 0).then_some(0), 0)?;
    if let Some(pair) = pair {
        assert_eq!(sum(&pair, &a, 64)?, 2);
        t.barrier();
        if pair.rank() == 1 {
            pair.abort();
        }
        failure(sum(&pair, &a, 64));
        failure(pair.shutdown());
    } else {
        t.barrier();
    }
    t.barrier();
    assert_eq!(sum(&whole, &a, 64)?, 3);
    Ok(())
}

/// The first survivor to give up must not hand the later ones garbage.
fn no_survivor_reads_data_after_one_of_four_has_gone(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    assert_eq!(sum(&comm, &a, 1 << 18)?, 4);
    t.barrier();
    if t.rank == 0 {
        t.vanish();
        return Ok(());
    }
    std::thread::sleep(Duration::from_millis(100) * (t.rank as u32 - 1));
    let cause = failure(sum(&comm, &a, 1 << 18)).cause;
    assert!(matches!(cause, FailureCause::Transport(_)), "{cause}");
    Ok(())
}
