//! Peers that die, lag or disagree: an error that names the call, and never a hang.

use std::time::Duration;

use ebbtide::Reduce::Sum;
use ebbtide::{BackendKind, CommId, Communicator, FailureCause, Result, Stream, bf16};

use crate::harness::{Bench, alone, block_on, empty, eventually, failure, open, out_of_memory};

suite!(Plan::ranks(2), [sim, host, cuda]:
    a_rank_that_exits_fails_the_next_collective,
    a_rank_that_ran_out_of_memory_is_a_deadline_and_a_new_communicator_works,
    an_aborted_result_is_an_error_and_its_buffer_waits_for_the_stream,
    a_rank_can_trim_at_its_limit_while_its_peer_waits_for_it,
);
// Imaginary ranks always arrive and agree.
suite!(Plan::ranks(1).alone(), [host, cuda]: a_rank_that_never_arrives_fails_the_join);
suite!(Plan::ranks(2), [host, cuda]: the_checking_mode_names_the_first_call_that_differs);
suite!(Plan::ranks(2), [sim, host, cuda]: local_sizes_and_ranks_are_always_checked);
// NCCL hangs or corrupts instead.
suite!(Plan::ranks(2), [host]: different_sizes_on_the_host_are_an_error_without_the_checking_mode);
// The simulator ends a blocking wait early.
suite!(Plan::ranks(1), [host, cuda]: a_read_that_is_already_waiting_fails_with_its_collective);

fn all_reduce(t: &Bench, comm: &Communicator, a: &Stream) -> Result<()> {
    let mut y = a.alloc(1024)?;
    a.fill(&mut y, 1)?;
    t.expect(a, &comm.all_reduce(a, y, Sum)?.synchronize()?, comm.world() as u32)
}

/// Long enough for NCCL to connect, or for a busy machine to run the other rank.
fn short_deadline(t: &Bench) -> Duration {
    Duration::from_secs(if t.backend == BackendKind::Cuda { 5 } else { 2 })
}

fn after_nine_collectives(t: &Bench, deadline: Duration) -> Result<(Stream, Communicator)> {
    let builder = t.builder().limit("64MiB");
    let (runtime, a) = open(builder.set("deadline", &format!("{}ms", deadline.as_millis())))?;
    let comm = t.join(&runtime)?;
    (0..9).try_for_each(|_| all_reduce(t, &comm, &a))?;
    a.synchronize()?;
    t.barrier();
    Ok((a, comm))
}

/// Awaits, because the simulator ends a blocking wait early.
fn tenth_fails(comm: &Communicator, a: &Stream, meanwhile: impl Fn()) -> Result<FailureCause> {
    let reducing = comm.all_reduce(a, a.alloc::<u32>(1024)?, Sum);
    meanwhile();
    let error = failure(reducing.and_then(block_on));
    assert_eq!((error.rank, error.operation, error.sequence), (0, "all-reduce", 10));
    assert_eq!(failure(comm.all_reduce(a, a.alloc::<u32>(1)?, Sum)).sequence, 10);
    Ok(error.cause)
}

/// The abort happens in the background.
fn drain(a: &Stream) -> Result<()> {
    eventually("the streams drain", || Ok(a.runtime().synchronize().is_ok()))?;
    empty(a.runtime())
}

fn a_rank_that_exits_fails_the_next_collective(t: &Bench) -> Result<()> {
    let (a, comm) = after_nine_collectives(t, Duration::from_secs(20))?;
    if t.rank == 1 {
        t.barrier();
        t.vanish();
        return Ok(());
    }
    t.sim.iter().for_each(|sim| sim.kill_peer());
    let cause = tenth_fails(&comm, &a, || t.barrier())?;
    assert!(matches!(cause, FailureCause::Transport(_)), "{cause}");
    drop(comm);
    drain(&a)?;
    all_reduce(t, &alone(a.runtime())?, &a)
}

fn a_rank_that_ran_out_of_memory_is_a_deadline_and_a_new_communicator_works(
    t: &Bench,
) -> Result<()> {
    let deadline = t.sim.as_ref().map_or(short_deadline(t), |_| Duration::from_millis(300));
    let (a, comm) = after_nine_collectives(t, deadline)?;
    if t.rank == 1 {
        out_of_memory(a.alloc::<u8>(1 << 30));
    } else {
        t.lose_peer();
        assert_eq!(tenth_fails(&comm, &a, || ())?, FailureCause::Deadline(deadline));
    }
    t.barrier();
    comm.abort();
    drop(comm);
    drain(&a)?;
    all_reduce(t, &t.join(a.runtime())?, &a)
}

fn an_aborted_result_is_an_error_and_its_buffer_waits_for_the_stream(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("pending_budget", "off")?;
    let (b, comm) = (runtime.stream()?, t.join_warm(&a, 1024)?);
    if t.rank == 1 {
        t.barrier();
        comm.abort();
        return Ok(());
    }
    let gate = comm.stream().hold()?;
    let waited = comm.all_reduce(&a, a.alloc::<u32>(1024)?, Sum)?.wait(&b)?;
    let unwaited = a.alloc::<u32>(1024)?;
    let address = unwaited.address();
    let unwaited = comm.all_reduce(&a, unwaited, Sum)?;
    std::thread::scope(|scope| _ = scope.spawn(|| comm.abort()));
    assert_eq!(failure(unwaited.wait(&a)).cause, FailureCause::Aborted);
    assert_eq!(runtime.stats().pending_bytes, 4096);
    assert_ne!(a.alloc::<u32>(1024)?.address(), address);

    drop(gate);
    assert_eq!(failure(b.synchronize()).cause, FailureCause::Aborted);
    drop(comm);
    assert_eq!(failure(a.read(&waited)).cause, FailureCause::Aborted);
    drop(waited);
    t.barrier();
    drain(&a)
}

/// Dropping the communicator clears the stream's failure, so only the buffer can still tell.
fn a_read_that_is_already_waiting_fails_with_its_collective(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let gate = comm.stream().hold()?;
    let y = comm.all_reduce(&a, a.alloc::<u32>(1024)?, Sum)?.wait(&a)?;
    let fences = runtime.stats().fences;
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| a.read(&y));
        eventually("the read is waiting", || Ok(runtime.stats().fences > fences))?;
        comm.abort();
        drop((comm, gate));
        assert_eq!(failure(reader.join().unwrap()).cause, FailureCause::Aborted);
        Ok(())
    })
}

fn a_rank_can_trim_at_its_limit_while_its_peer_waits_for_it(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("limit", t.mib(512))?;
    let comm = t.join_warm(&a, 1024)?;
    let mut y = a.alloc(1024)?;
    a.fill(&mut y, 1)?;
    if t.rank == 0 {
        drop(comm.all_reduce(&a, &mut y, Sum)?);
        t.barrier();
    } else {
        t.barrier();
        a.fill(&mut a.alloc::<u32>(t.words(384))?, 0)?;
        out_of_memory(a.alloc::<u32>(t.words(512)));
        eventually("a trim returns pages", || Ok(runtime.trim()?.released_bytes > 0))?;
        drop(comm.all_reduce(&a, &mut y, Sum)?);
    }
    t.expect(&a, &y, 2)?;
    a.synchronize()
}

fn a_rank_that_never_arrives_fails_the_join(t: &Bench) -> Result<()> {
    let (runtime, _) = t.open_with("join_deadline", "300ms")?;
    let error = failure(Communicator::join(&runtime, CommId::new(&runtime)?, 0, 2));
    let cause = FailureCause::Deadline(Duration::from_millis(300));
    assert_eq!((error.operation, error.sequence, error.cause), ("join", 0, cause));
    let id = CommId::new(&runtime)?;
    assert_refused!(Communicator::join(&runtime, id, 2, 2), InvalidArgument, "no rank 2");
    Ok(())
}

fn the_checking_mode_names_the_first_call_that_differs(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("check_collectives", true)?;
    type Call<'a> = &'a dyn Fn(&Communicator) -> Result<()>;
    let differences: [(Call, &str); 3] = [
        (
            &|comm| comm.all_reduce(&a, a.alloc::<f32>(409_598)?, Sum).map(drop),
            "all-reduce of 409598 f32",
        ),
        (
            &|comm| comm.all_reduce(&a, a.alloc::<bf16>(409_600)?, Sum).map(drop),
            "all-reduce of 409600 bf16",
        ),
        // This rank has skipped the all-reduce.
        (&|comm| comm.broadcast(&a, a.alloc::<f32>(8)?, 0).map(drop), "broadcast of 8 f32"),
    ];
    for (different, description) in differences {
        let comm = t.join(&runtime)?;
        all_reduce(t, &comm, &a)?;
        let error = failure(match t.rank {
            0 => comm.all_reduce(&a, a.alloc::<f32>(409_600)?, Sum).map(drop),
            _ => different(&comm),
        });
        let message = error.to_string();
        assert!(matches!(error.cause, FailureCause::Mismatch(_)), "{message}");
        assert_eq!(error.sequence, 2, "{message}");
        assert!(message.contains("rank 0 called all-reduce of 409600 f32"), "{message}");
        assert!(message.contains(&format!("rank 1 called {description}")), "{message}");
    }
    Ok(())
}

fn local_sizes_and_ranks_are_always_checked(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let (x, mut y) = (a.alloc::<f32>(8)?, a.alloc::<f32>(7)?);
    assert_refused!(comm.all_reduce_into(&a, &x, &mut y, Sum), InvalidArgument, "the output 7");
    assert_refused!(comm.all_gather(&a, &x, &mut y), InvalidArgument, "output has 7");
    assert_refused!(comm.reduce_scatter(&a, &x, &mut y, Sum), InvalidArgument, "input has 8");
    assert_refused!(comm.broadcast(&a, &mut y, 2), InvalidArgument, "no rank 2");
    assert_refused!(comm.receive(&a, &mut y, 2), InvalidArgument, "no rank 2");
    all_reduce(t, &comm, &a)
}

fn different_sizes_on_the_host_are_an_error_without_the_checking_mode(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let y = a.alloc::<f32>(409_600 - 2 * t.rank)?;
    let comm = t.join(&runtime)?;
    let error = failure(comm.all_reduce(&a, y, Sum).and_then(|call| call.synchronize()));
    // The first rank to notice leaves, which may be all that the other learns.
    let messages = t.share(error.to_string().as_bytes()).concat();
    assert!(String::from_utf8(messages).unwrap().contains("a different call"));
    Ok(())
}
