//! Captures over several streams.

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, Result, Sleep, Stream};

use crate::harness::{Bench, alone, empty, empty_after_foreign_graphs};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_stream_joins_a_capture_by_waiting_for_it,
    a_failed_capture_lets_all_its_streams_go,
    a_fence_concerns_only_its_own_capture,
    a_graph_pool_sleeps_and_its_graphs_stay_valid,
    a_graph_pool_does_not_sleep_under_work_on_its_outputs_own_stream,
    an_untracked_block_that_is_dropped_in_a_capture_waits_for_every_stream,
    a_call_can_be_waited_for_under_the_streams_other_identity,
);
suite!(Plan::ranks(1), [sim, cuda]: the_applications_capture_forks_too);
suite!(Plan::ranks(2), [sim, host, cuda]: collectives_overlap_in_a_graph_and_hold_two_chunks);
suite!(Plan::ranks(2), [host, cuda]:
    reuse_in_a_graph_never_waits_for_a_receive,
    nor_for_another_stream_that_has_come_to_follow_one,
    nor_on_a_stream_that_joined_by_waiting_for_a_call,
);
suite!(Plan::ranks(2), [host]: work_after_a_captured_collective_runs_beside_it);

const WORDS: usize = 1 << 18;

/// Hands scratch back and forth, and reuses its memory, with no wait but the fork and the join.
fn zigzag(a: &Stream, b: &Stream, out: &mut Buffer<u32>) -> Result<()> {
    b.wait_for(a)?;
    for (round, mut part) in out.chunks_mut(WORDS)?.enumerate() {
        let (maker, user) = if round % 2 == 0 { (a, b) } else { (b, a) };
        let mut scratch = maker.alloc(WORDS)?;
        maker.fill(&mut scratch, round as u32)?;
        user.copy(&scratch, &mut part)?;
    }
    Ok(())
}

fn expect_rounds(t: &Bench, on: &Stream, out: &Buffer<u32>) -> Result<()> {
    (0..4).try_for_each(|round| {
        t.expect(on, &out.slice(round * WORDS..(round + 1) * WORDS)?, round as u32)
    })
}

fn a_stream_joins_a_capture_by_waiting_for_it(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool, mut out) = (runtime.stream()?, runtime.graph_pool(), a.alloc(4 * WORDS)?);
    let (graph, ()) = a.capture(&pool, || zigzag(&a, &b, &mut out))?;
    assert_eq!(pool.stats().peak_live_bytes, 4 * WORDS as u64);
    for on in [&a, &b, &a] {
        b.fill(&mut out, 9)?;
        graph.launch(on)?;
        expect_rounds(t, &b, &out)?;
    }
    drop((graph, pool, out));
    empty(&runtime)
}

fn the_applications_capture_forks_too(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut out) = (runtime.stream()?, a.alloc(4 * WORDS)?);
    let launch =
        t.foreign_capture(&a, || zigzag(&a, &b, &mut out).and_then(|()| a.wait_for(&b)))?;
    launch();
    launch();
    expect_rounds(t, &a, &out)?;
    b.fill(&mut b.alloc::<u32>(1)?, 1)?;
    runtime.synchronize()?;
    drop((launch, out));
    empty_after_foreign_graphs(&runtime)
}

fn a_failed_capture_lets_all_its_streams_go(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut out) = (runtime.stream()?, a.upload(&[1u32; 2])?);
    let failed = a.capture(&runtime.graph_pool(), || {
        b.wait_for(&a)?;
        b.fill(&mut out, 2)?;
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| b.alloc::<u8>(1)).join());
        assert_refused!(elsewhere.unwrap(), Capture, "another thread");
        b.synchronize()
    });
    assert_refused!(failed, Capture, "captured work");
    b.fill(&mut out.slice_mut(1..)?, 3)?;
    t.assert_holds(&a, &out, &[1, 3])
}

fn a_fence_concerns_only_its_own_capture(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, c) = (runtime.stream()?, runtime.stream()?);
    let (_, fence) = a.capture(&runtime.graph_pool(), || {
        let fence = a.fence()?;
        assert_refused!(
            b.capture(&runtime.graph_pool(), || b.wait(&fence)),
            Capture,
            "another capture"
        );
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| c.wait(&fence)).join());
        assert_refused!(elsewhere.unwrap(), Capture, "another thread");
        Ok::<_, ebbtide::Error>(fence)
    })?;
    c.wait(&fence)?;
    c.synchronize()
}

fn a_graph_pool_sleeps_and_its_graphs_stay_valid(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let pool = runtime.graph_pool();
    let (scratch, ()) = a.capture(&pool, || a.fill(&mut a.alloc::<u32>(4 * WORDS)?, 1))?;
    scratch.launch(&a)?;
    pool.sleep(Sleep::Discard)?;
    assert_eq!(runtime.stats().reserved_bytes, 0);
    assert_refused!(scratch.launch(&a), Unavailable, "asleep");
    pool.wake()?;

    let (graph, out) = a.capture(&pool, || {
        assert_refused!(pool.sleep(Sleep::Discard), Capture, "during its capture");
        let mut out = a.alloc::<u32>(WORDS)?;
        a.fill(&mut out, 5).map(|()| out)
    })?;
    graph.launch(&a)?;
    pool.sleep(Sleep::Offload)?;
    pool.wake()?;
    t.expect(&a, &out, 5)?;
    scratch.launch(&a)?;
    drop((scratch, graph, out, pool));
    empty(&runtime)
}

fn a_graph_pool_does_not_sleep_under_work_on_its_outputs_own_stream(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("deadline", "500ms")?;
    let pool = runtime.graph_pool();
    let (_graph, _output) = a.capture(&pool, || a.alloc::<u32>(WORDS))?;
    // It stands for a kernel that has the output's bare address.
    let busy = a.hold()?;
    assert_refused!(pool.sleep(Sleep::Discard), Timeout, "a pool's work");
    drop(busy);
    runtime.synchronize()?;
    pool.sleep(Sleep::Discard)
}

fn an_untracked_block_that_is_dropped_in_a_capture_waits_for_every_stream(t: &Bench) -> Result<()> {
    let (runtime, original) = t.open()?;
    let (a, unnamed) = (original.for_untracked_use(), runtime.stream()?);
    let x = a.alloc::<u32>(WORDS)?;
    let (_graph, _busy) = a.capture(&runtime.graph_pool(), || {
        let busy = unnamed.hold();
        drop(x);
        busy
    })?;
    assert_eq!(runtime.trim()?.released_bytes, 0);
    Ok(())
}

fn a_call_can_be_waited_for_under_the_streams_other_identity(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, other) = (alone(&runtime)?, a.for_untracked_use());
    let (x, mut y) = (a.upload(&[3u32; 64])?, a.alloc::<u32>(64)?);
    let (graph, _) = a.capture(&runtime.graph_pool(), || {
        comm.all_reduce_into(&a, &x, &mut y, Sum)?.wait(&other).map(drop)
    })?;
    graph.launch(&a)?;
    t.assert_holds(&a, &y, &[3; 64])
}

fn collectives_overlap_in_a_graph_and_hold_two_chunks(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, pool) = (t.join_warm(&a, WORDS)?, runtime.graph_pool());
    let mut out = a.alloc::<u32>(8 * WORDS)?;
    let (graph, ()) = a.capture(&pool, || {
        let mut previous = None;
        for part in out.chunks_mut(WORDS)? {
            let mut chunk = a.alloc::<u32>(WORDS)?;
            a.fill(&mut chunk, 1 + t.rank as u32)?;
            if let Some((call, mut part)) =
                previous.replace((comm.all_reduce(&a, chunk, Sum)?, part))
            {
                a.copy(&call.wait(&a)?, &mut part)?;
            }
        }
        // Neither this call nor the reuse of the first one's memory is waited for by hand.
        drop(comm.all_reduce(&a, a.alloc::<u32>(WORDS)?, Sum)?);
        a.fill(&mut a.alloc::<u32>(WORDS)?, 0)?;
        previous.into_iter().try_for_each(|(call, mut part)| a.copy(&call.wait(&a)?, &mut part))
    })?;
    assert_eq!(pool.stats().peak_live_bytes, 2 * 4 * WORDS as u64);
    for _ in 0..3 {
        a.fill(&mut out, 0)?;
        graph.launch(&a)?;
        t.expect(&a, &out, 3)?;
    }
    a.synchronize()
}

/// Rank 1 takes part only once it has heard from the kernel that follows rank 0's call.
fn work_after_a_captured_collective_runs_beside_it(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, mut x) = (t.join_warm(&a, 64)?, a.upload(&[1u32; 64])?);
    let (ran, has_run) = std::sync::mpsc::channel();
    let (graph, ()) = a.capture(&runtime.graph_pool(), || {
        drop(comm.all_reduce(&a, &mut x, Sum)?);
        // SAFETY: the kernel touches no buffer.
        unsafe { a.enqueue(move || _ = ran.send(())) }
    })?;
    if t.rank == 0 {
        graph.launch(&a)?;
        has_run.recv_timeout(crate::harness::PATIENCE / 4).expect("it ran beside the call");
    }
    t.barrier();
    if t.rank == 1 {
        graph.launch(&a)?;
    }
    t.assert_holds(&a, &x, &[2; 64])
}

/// Rank 1 answers only after rank 0's send, whose buffer could have been the receive's. `listen` is
/// given the capture's stream, and captures that receive on another.
fn ask_while_listening(
    t: &Bench,
    listen: impl FnOnce(&Stream, [&Communicator; 2], &mut Buffer<u32>) -> Result<()>,
) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (questions, answers) = (t.join(&runtime)?, t.join(&runtime)?);
    t.connect(&questions, &a, [0, 1])?;
    t.connect(&answers, &a, [1, 0])?;
    if t.rank == 1 {
        let question = questions.receive(&a, a.alloc::<u32>(64)?, 0)?.synchronize()?;
        return answers.send(&a, &question, 0)?.synchronize().map(drop);
    }
    let (solo, mut out) = (alone(&runtime)?, a.alloc::<u32>(64)?);
    let (graph, ()) = a.capture(&runtime.graph_pool(), || {
        listen(&a, [&answers, &solo], &mut out)?;
        let mut question = a.alloc::<u32>(64)?;
        a.fill(&mut question, 42)?;
        questions.send(&a, &question, 1).map(drop)
    })?;
    graph.launch(&a)?;
    t.assert_holds(&a, &out, &[42; 64])
}

fn forked_from(a: &Stream) -> Result<Stream> {
    let b = a.runtime().stream()?;
    b.wait_for(a).map(|()| b)
}

fn reuse_in_a_graph_never_waits_for_a_receive(t: &Bench) -> Result<()> {
    ask_while_listening(t, |a, [answers, _], out| {
        let b = forked_from(a)?;
        b.copy(&answers.receive(&b, b.alloc::<u32>(64)?, 1)?.wait(&b)?, out)
    })
}

fn nor_for_another_stream_that_has_come_to_follow_one(t: &Bench) -> Result<()> {
    ask_while_listening(t, |a, [answers, _], out| {
        let (b, c) = (forked_from(a)?, forked_from(a)?);
        c.fill(&mut c.alloc::<u32>(64)?, 1)?;
        answers.receive(&b, out, 1)?.wait(&c).map(drop)
    })
}

fn nor_on_a_stream_that_joined_by_waiting_for_a_call(t: &Bench) -> Result<()> {
    ask_while_listening(t, |a, [answers, solo], out| {
        let b = a.runtime().stream()?;
        solo.all_reduce(a, &mut *out, Sum)?.wait(&b)?;
        b.copy(&answers.receive(&b, b.alloc::<u32>(64)?, 1)?.wait(&b)?, out)
    })
}
