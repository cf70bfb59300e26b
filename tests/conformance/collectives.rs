//! What collectives compute.

use std::fmt::Debug;

use ebbtide::Reduce::{self, Average, Max, Min, Product, Sum};
use ebbtide::{BackendKind, Buffer, Communicator, DType, Element, Result, Stream, bf16, f16};

use crate::harness::{Bench, block_on, eventually};

suite!(Plan::ranks(2), [sim, host, cuda]:
    every_collective_is_right_for_every_type_and_reduction,
    a_group_can_send_and_receive_in_any_order,
    completion_can_be_polled_or_awaited,
    threads_can_share_a_communicator_on_their_own_streams,
);
// The simulator has no contents, and NCCL adds in an order of its own.
suite!(Plan::ranks(3), [host, cuda]: three_ranks_are_right_too);
suite!(Plan::ranks(3), [host]: large_and_tiny_operands_give_every_rank_the_same_bits);
suite!(Plan::ranks(1), [host, cuda]: one_rank_is_right_too);
suite!(Plan::ranks(3), [host, cuda]: a_split_orders_ranks_by_key_and_leaves_out_those_with_no_colour);

/// Odd, so that no share of it is aligned.
const PART: usize = 37;

fn check_type<T>(t: &Bench, comm: &Communicator, a: &Stream, from: fn(f64) -> T) -> Result<()>
where
    T: Element + PartialOrd + Debug,
{
    let (rank, world, len) = (t.rank, t.world, PART * t.world + 1);
    let unsigned = matches!(T::DTYPE, DType::U8 | DType::U32 | DType::U64);
    // Small enough for every type to hold every result.
    let value = |rank: usize, i: usize| {
        ((i * (rank + 2) + i / 5 + rank) % 5) as f64 - if unsigned { 0.0 } else { 2.0 }
    };
    let of_rank = |rank, len| (0..len).map(move |i| from(value(rank, i)));
    let ours: Vec<T> = of_rank(rank, len).collect();
    let input = a.upload(&ours)?;

    for how in [Sum, Product, Min, Max, Average] {
        let exact = |i| combine(how, (0..world).map(|rank| value(rank, i)).collect());
        // NCCL scales each float before it adds them, and a third is not exact.
        let is_float = from(0.5) != from(0.0);
        let is_rounded = how == Average
            && is_float
            && t.backend == BackendKind::Cuda
            && !world.is_power_of_two();
        let check = |found: Buffer<T>, first: usize| {
            if !is_rounded {
                let expected: Vec<T> =
                    (first..first + found.len()).map(|i| from(exact(i))).collect();
                return t.assert_holds(a, &found, &expected);
            }
            for (i, found) in (first..).zip(a.read(&found)?) {
                assert!(
                    (from(exact(i) - 0.03)..=from(exact(i) + 0.03)).contains(&found),
                    "{found:?} at {i}"
                );
            }
            Ok(())
        };
        let in_place = comm.all_reduce(a, a.upload(&ours)?, how)?;
        let apart = comm.inline().all_reduce_into(a, &input, a.alloc(len)?, how)?;
        let scattered = comm.reduce_scatter(a, &input.slice(1..)?, a.alloc(PART)?, how)?;
        check(in_place.wait(a)?, 0)?;
        check(apart.wait(a)?, 0)?;
        check(scattered.wait(a)?, 1 + rank * PART)?;
    }
    let gathered = comm.all_gather(a, &input, a.alloc(len * world)?)?.wait(a)?;
    let everyones: Vec<T> = (0..world).flat_map(|rank| of_rank(rank, len)).collect();
    t.assert_holds(a, &gathered, &everyones)?;
    let broadcast = comm.broadcast(a, a.upload(&ours)?, world - 1)?.wait(a)?;
    t.assert_holds(a, &broadcast, &everyones[(world - 1) * len..])?;

    let (mut passed_on, previous) = (a.alloc::<T>(len)?, (rank + world - 1) % world);
    let ring = comm.group(a, |group| {
        group.send(&input, (rank + 1) % world)?;
        group.receive(&mut passed_on, previous)
    });
    ring?.wait(a)?;
    t.assert_holds(a, &passed_on, &everyones[previous * len..][..len])?;
    t.assert_holds(a, &input, &ours)
}

fn combine(how: Reduce, values: Vec<f64>) -> f64 {
    match how {
        Sum => values.iter().sum(),
        Product => values.iter().product(),
        Min => values.into_iter().fold(f64::INFINITY, f64::min),
        Max => values.into_iter().fold(f64::NEG_INFINITY, f64::max),
        Average => values.iter().sum::<f64>() / values.len() as f64,
        _ => unreachable!("{how:?} is not tested"),
    }
}

fn every_collective_is_right_for_every_type_and_reduction(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    assert_eq!((comm.rank(), comm.world()), (t.rank, t.world));
    check_type(t, &comm, &a, |x| x as i8)?;
    check_type(t, &comm, &a, |x| x as u8)?;
    check_type(t, &comm, &a, |x| x as i32)?;
    check_type(t, &comm, &a, |x| x as u32)?;
    check_type(t, &comm, &a, |x| x as i64)?;
    check_type(t, &comm, &a, |x| x as u64)?;
    check_type(t, &comm, &a, f16::from_f64)?;
    check_type(t, &comm, &a, bf16::from_f64)?;
    check_type(t, &comm, &a, |x| x as f32)?;
    check_type(t, &comm, &a, |x| x)?;
    comm.all_reduce(&a, a.alloc::<f32>(0)?, Sum)?.synchronize()?;
    comm.shutdown()
}

fn three_ranks_are_right_too(t: &Bench) -> Result<()> {
    every_collective_is_right_for_every_type_and_reduction(t)
}

fn one_rank_is_right_too(t: &Bench) -> Result<()> {
    every_collective_is_right_for_every_type_and_reduction(t)
}

fn large_and_tiny_operands_give_every_rank_the_same_bits(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    // Fewer elements than ranks, and a share of several messages. The sums are inexact.
    for len in [1, 2, 500_000] {
        let value = |rank: usize, i: usize| 0.1 * (i + 1) as f64 / (rank + 3) as f64;
        let ours: Vec<f64> = (0..len).map(|i| value(t.rank, i)).collect();
        let sums: Vec<f64> = (0..len).map(|i| value(0, i) + value(1, i) + value(2, i)).collect();
        t.assert_holds(&a, &comm.all_reduce(&a, a.upload(&ours)?, Sum)?.wait(&a)?, &sums)?;
    }
    Ok(())
}

fn a_group_can_send_and_receive_in_any_order(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, peer) = (t.join(&runtime)?, 1 - t.rank);
    // Larger than any transport's buffering.
    let (mut ours, mut theirs) = (a.alloc(t.words(256))?, a.alloc(t.words(256))?);
    let (mut sum, mut greatest) = (a.upload(&[1u32, 2])?, a.upload(&[t.rank as f32])?);
    a.fill(&mut ours, t.rank as u32)?;
    let exchange = comm.group(&a, |group| {
        group.receive(&mut theirs, peer)?;
        group.all_reduce(&mut sum, Sum)?;
        group.send(&ours, peer)?;
        group.all_reduce(&mut greatest, Max)
    });
    exchange?.wait(&a)?;
    t.expect(&a, &theirs, peer as u32)?;

    // A group that fails while it is collected queues none of its calls.
    let refused = comm.group(&a, |group| {
        group.all_reduce(&mut sum, Sum)?;
        group.send(&ours, 2)
    });
    assert_refused!(refused, InvalidArgument, "no rank 2");
    t.assert_holds(&a, &sum, &[2, 4])?;
    t.assert_holds(&a, &greatest, &[1.0])?;

    match t.rank {
        0 => comm.send(&a, &ours, 1)?.synchronize(),
        _ => t.expect(&a, &comm.receive(&a, ours, 0)?.wait(&a)?, 0),
    }
}

fn completion_can_be_polled_or_awaited(t: &Bench) -> Result<()> {
    let (_, a) = t.open()?;
    let comm = t.join_warm(&a, 1024)?;
    let mut y = a.alloc::<u32>(1024)?;
    a.fill(&mut y, 1)?;
    let gate = comm.stream().hold()?;
    let reducing = comm.all_reduce(&a, y, Sum)?;
    assert!(!reducing.is_finished()?);

    let y = block_on(async {
        let mut finished = reducing.into_future();
        let mut gate = Some(gate);
        // The gate opens only once the future has had to ask for a wake-up.
        std::future::poll_fn(|context| {
            let poll = std::pin::Pin::new(&mut finished).poll(context);
            assert!(gate.take().is_none() || poll.is_pending());
            poll
        })
        .await
    })?;

    // The call follows the caller's earlier work, though that does not touch the buffer.
    let b = a.runtime().stream()?;
    let gate = b.hold()?;
    let reducing = comm.all_reduce(&b, y, Sum)?;
    assert!(!reducing.is_finished()?);
    drop(gate);
    if t.sim.is_some() {
        reducing.fence().synchronize()?;
    }
    eventually("polling sees the end", || reducing.is_finished())?;
    t.expect(&a, &reducing.wait(&a)?, 4)
}

/// Every call is alike, so it does not matter which thread's meets which on the other rank.
fn threads_can_share_a_communicator_on_their_own_streams(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join_warm(&a, 1024)?;
    let work = |comm: Communicator| {
        let stream = runtime.stream()?;
        for _ in 0..20 {
            let mut y = stream.alloc(1024)?;
            stream.fill(&mut y, 3)?;
            t.expect(&stream, &comm.all_reduce(&stream, y, Sum)?.wait(&stream)?, 6)?;
        }
        stream.synchronize()
    };
    std::thread::scope(|scope| {
        let handles = [comm.clone(), comm.inline(), comm.inline()];
        let threads = handles.map(|comm| scope.spawn(move || work(comm)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn a_split_orders_ranks_by_key_and_leaves_out_those_with_no_colour(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (comm, ours) = (t.join(&runtime)?, a.upload(&[t.rank as u32])?);
    let part = comm.split((t.rank != 1).then_some(7), 10 - t.rank as u32)?;
    assert_eq!(part.as_ref().map(Communicator::rank), [Some(1), None, Some(0)][t.rank]);
    if let Some(part) = part {
        t.assert_holds(&a, &part.all_gather(&a, &ours, a.alloc(2)?)?.wait(&a)?, &[2, 0])?;
        part.shutdown()?;
    }
    // Where ranks share a context, a kernel that waited for the others would block their shutdown.
    t.barrier();
    t.assert_holds(&a, &comm.all_gather(&a, &ours, a.alloc(3)?)?.wait(&a)?, &[0, 1, 2])
}
