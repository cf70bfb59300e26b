//! All-to-all with uneven counts.

use std::time::Duration;

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, FailureCause, Result, Stream};

use crate::harness::{Bench, assert_at_most, block_on, empty, eventually, failure};

suite!(Plan::ranks(2), [sim, host, cuda]:
    uneven_and_empty_parts_arrive_with_no_copy,
    counts_that_do_not_fit_are_refused_and_nothing_is_queued,
    it_runs_in_groups_and_graphs,
    handles_that_are_dropped_keep_the_peak_bounded,
    a_missing_rank_fails_it_by_name_and_spoils_its_output,
);
suite!(Plan::ranks(4), [sim, host, cuda]: four_ranks_are_right_too);
suite!(Plan::ranks(1), [sim, host, cuda]: one_rank_is_right_too);
// Imaginary ranks always agree.
suite!(Plan::ranks(4), [host, cuda]: the_checking_mode_names_the_pair_whose_counts_differ);
// NCCL hangs or corrupts instead.
suite!(Plan::ranks(2), [host]: different_counts_on_the_host_are_an_error_without_the_checking_mode);

/// The elements that one rank sends to another.
type Pattern = fn(usize, usize) -> usize;

const UNEVEN: Pattern = |from, to| (3 * from + 5 * to) % 7 * 11;

/// This rank's side of an exchange.
struct Side {
    sends: Vec<usize>,
    receives: Vec<usize>,
    input: Buffer<u32>,
    expected: Vec<u32>,
}

impl Side {
    fn new(t: &Bench, a: &Stream, count: Pattern) -> Result<Self> {
        let part = |from: usize, to: usize| {
            (0..count(from, to)).map(move |index| (from << 28 | to << 24 | index) as u32)
        };
        let (rank, peers) = (t.rank, || 0..t.world);
        Ok(Self {
            sends: peers().map(|to| count(rank, to)).collect(),
            receives: peers().map(|from| count(from, rank)).collect(),
            input: a.upload(&Vec::from_iter(peers().flat_map(|to| part(rank, to))))?,
            expected: peers().flat_map(|from| part(from, rank)).collect(),
        })
    }

    fn exchange(&self, t: &Bench, comm: &Communicator, a: &Stream) -> Result<()> {
        let output = a.alloc(self.expected.len())?;
        let exchanging = comm.all_to_all(a, &self.input, &self.sends, output, &self.receives)?;
        t.assert_holds(a, &exchanging.wait(a)?, &self.expected)
    }
}

fn uneven_and_empty_parts_arrive_with_no_copy(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let patterns: [Pattern; 5] = [
        UNEVEN,
        |_, _| 0,
        // Rank 0 gets everything and gives nothing.
        |from, to| if to == 0 { from } else { 0 },
        // More than a transport's buffering.
        |from, to| if from == 0 { 300_001 + to } else { 1 },
        |_, _| 64,
    ];
    for pattern in patterns {
        let side = Side::new(t, &a, pattern)?;
        for comm in [comm.clone(), comm.inline()] {
            let before = runtime.stats();
            side.exchange(t, &comm, &a)?;
            let after = runtime.stats();
            assert_at_most(
                "new buffers, with the output",
                after.allocations - before.allocations,
                1,
            );
            assert_eq!(after.collectives, before.collectives + 1);
        }
    }
    comm.shutdown()
}

fn four_ranks_are_right_too(t: &Bench) -> Result<()> {
    uneven_and_empty_parts_arrive_with_no_copy(t)
}

fn one_rank_is_right_too(t: &Bench) -> Result<()> {
    uneven_and_empty_parts_arrive_with_no_copy(t)
}

fn counts_that_do_not_fit_are_refused_and_nothing_is_queued(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let (x, mut y) = (a.alloc::<f32>(8)?, a.alloc::<f32>(8)?);
    let cases: [(&[usize], &[usize], &str); 5] = [
        (&[8], &[4, 4], "1 send counts for 2 ranks"),
        (&[4, 4], &[], "0 receive counts for 2 ranks"),
        (&[4, 4], &[4, 3], "add up to 7, but the output has 8"),
        (&[usize::MAX, 9], &[4, 4], "but the input has 8"),
        (&[4, 4], &[3, 5], "sends itself 4 elements but expects"),
    ];
    for (sends, receives, words) in cases {
        assert_refused!(comm.all_to_all(&a, &x, sends, &mut y, receives), InvalidArgument, words);
    }
    assert_eq!(runtime.stats().collectives, 0);
    Side::new(t, &a, UNEVEN)?.exchange(t, &comm, &a)
}

fn it_runs_in_groups_and_graphs(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let (tokens, scales) = (Side::new(t, &a, UNEVEN)?, Side::new(t, &a, |from, _| from)?);
    let [mut x, mut y] = [a.alloc(tokens.expected.len())?, a.alloc(scales.expected.len())?];
    let mut sum = a.upload(&[1u32])?;
    let mut together = || {
        let calls = comm.group(&a, |group| {
            group.all_to_all(&tokens.input, &tokens.sends, &mut x, &tokens.receives)?;
            group.all_to_all(&scales.input, &scales.sends, &mut y, &scales.receives)?;
            group.all_reduce(&mut sum, Sum)
        });
        calls?.wait(&a).map(drop)
    };
    together()?;
    assert_eq!(runtime.stats().collectives, 3);
    a.synchronize()?;
    t.barrier();
    let (graph, ()) = a.capture(&runtime.graph_pool(), together)?;
    for total in [4, 8] {
        a.fill(&mut x, 0)?;
        a.fill(&mut y, 0)?;
        t.barrier();
        graph.launch(&a)?;
        t.assert_holds(&a, &x, &tokens.expected)?;
        t.assert_holds(&a, &y, &scales.expected)?;
        t.assert_holds(&a, &sum, &[total])?;
    }
    Ok(())
}

/// Behind a group of sends and receives no wait may be inserted, so each would keep its buffers.
fn handles_that_are_dropped_keep_the_peak_bounded(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    Side::new(t, &a, UNEVEN)?.exchange(t, &comm, &a)?;
    empty(&runtime)?;
    let counts = [t.words(64); 2];
    for _ in 0..12 {
        let mut input = a.alloc::<u32>(t.words(128))?;
        a.fill(&mut input, 7)?;
        drop(comm.all_to_all(&a, &input, &counts, a.alloc(t.words(128))?, &counts)?);
    }
    assert_at_most("the peak", runtime.stats().peak_reserved_bytes, t.mib(512) + t.slack());
    empty(&runtime)
}

fn a_missing_rank_fails_it_by_name_and_spoils_its_output(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, side) = (t.join(&runtime)?, Side::new(t, &a, UNEVEN)?);
    side.exchange(t, &comm, &a)?;
    t.barrier();
    if t.rank == 0 {
        t.lose_peer();
        let (deadline, mut output) = (Duration::from_millis(300), a.alloc(side.expected.len())?);
        let hasty = comm.with_deadline(Some(deadline));
        let exchanging =
            hasty.all_to_all(&a, &side.input, &side.sends, &mut output, &side.receives);
        let error = failure(exchanging.and_then(block_on));
        assert_eq!((error.operation, error.sequence), ("all-to-all", 2));
        assert_eq!(error.cause, FailureCause::Deadline(deadline));
        failure(comm.shutdown());
        failure(a.read(&output));
    }
    t.barrier();
    comm.abort();
    drop(comm);
    eventually("the streams drain", || Ok(runtime.synchronize().is_ok()))?;
    side.exchange(t, &t.join(&runtime)?, &a)
}

fn the_checking_mode_names_the_pair_whose_counts_differ(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("check_collectives", true)?;
    let comm = t.join(&runtime)?;
    Side::new(t, &a, UNEVEN)?.exchange(t, &comm, &a)?;
    let more_from_1_to_3: Pattern = |from, to| if (from, to) == (1, 3) { 5 } else { 2 };
    let side = Side::new(t, &a, if t.rank == 1 { more_from_1_to_3 } else { |_, _| 2 })?;
    let error = failure(side.exchange(t, &comm, &a));
    let message = "rank 1 sends 5 elements to rank 3, which expects 2";
    assert_eq!((error.sequence, error.cause), (2, FailureCause::Mismatch(message.into())));
    Ok(())
}

fn different_counts_on_the_host_are_an_error_without_the_checking_mode(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    // Rank 0 sends nothing, and rank 1 expects something.
    let side = Side::new(t, &a, if t.rank == 0 { |_, _| 0 } else { |from, _| 1 - from })?;
    let outcome = side.exchange(t, &comm, &a);
    if t.rank == 1 {
        assert_refused!(outcome, Collective, "rank 0 made a different call");
    }
    t.barrier();
    Ok(())
}
