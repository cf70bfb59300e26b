//! fp8 and 16-bit integers, which move everywhere and reduce only where NCCL can.

use std::fmt::Debug;

use ebbtide::Reduce::{Average, Max, Min, Product, Sum};
use ebbtide::{BackendKind, Communicator, DType, Element, F8E4M3, F8E5M2, Result, Stream};

use crate::harness::Bench;

suite!(Plan::ranks(2), [sim, host, cuda]:
    they_move_through_every_call,
    fp8_reduces_as_a_float_and_saturates,
    a_reduction_that_nccl_lacks_is_refused_and_the_communicator_goes_on,
);

fn check_moves<T>(t: &Bench, comm: &Communicator, a: &Stream, from: fn(u8) -> T) -> Result<()>
where
    T: Element + PartialEq + Debug,
{
    let of = |rank: usize| [1, 2, 3].map(|index| from(4 * rank as u8 + index));
    let (ours, peer) = (a.upload(&of(t.rank))?, 1 - t.rank);
    let gathered = comm.all_gather(a, &ours, a.alloc(6)?)?.wait(a)?;
    t.assert_holds(a, &gathered, &[of(0), of(1)].concat())?;
    t.assert_holds(a, &comm.broadcast(a, a.upload(&of(t.rank))?, 1)?.wait(a)?, &of(1))?;

    let mut theirs = a.alloc(3)?;
    a.fill(&mut theirs, from(9))?;
    t.assert_holds(a, &theirs, &[from(9); 3])?;
    let swap = comm.group(a, |group| {
        group.send(&ours, peer)?;
        group.receive(&mut theirs, peer)
    });
    swap?.wait(a)?;
    t.assert_holds(a, &theirs, &of(peer))?;

    let (part, receives) = ([0..1, 1..3][t.rank].clone(), [t.rank + 1; 2]);
    let parts = comm.all_to_all(a, &ours, &[1, 2], a.alloc(2 * part.len())?, &receives)?;
    t.assert_holds(a, &parts.wait(a)?, &[&of(0)[part.clone()], &of(1)[part]].concat())
}

fn they_move_through_every_call(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    check_moves(t, &comm, &a, F8E4M3::from_bits)?;
    check_moves(t, &comm, &a, F8E5M2::from_bits)?;
    check_moves(t, &comm, &a, |n| u16::from(n) * 1001)?;
    check_moves(t, &comm, &a, |n| i16::from(n) * -1001)
}

fn check_reductions<T>(
    t: &Bench,
    comm: &Communicator,
    a: &Stream,
    from: fn(f32) -> T,
    most: f32,
) -> Result<()>
where
    T: Element + PartialEq + Debug,
{
    let ours = a.upload(&[[1.0, -3.0, 0.25, most], [0.5, 2.0, -0.5, most]][t.rank].map(from))?;
    for (how, expected) in [
        (Sum, [1.5, -1.0, -0.25, most]),
        (Product, [0.5, -6.0, -0.125, most]),
        (Min, [0.5, -3.0, -0.5, most]),
        (Max, [1.0, 2.0, 0.25, most]),
    ] {
        let expected = expected.map(from);
        t.assert_holds(a, &comm.all_reduce_into(a, &ours, a.alloc(4)?, how)?.wait(a)?, &expected)?;
        let part = comm.reduce_scatter(a, &ours, a.alloc(2)?, how)?.wait(a)?;
        t.assert_holds(a, &part, &expected[2 * t.rank..][..2])?;
    }
    Ok(())
}

fn fp8_reduces_as_a_float_and_saturates(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    if t.backend == BackendKind::Cuda && runtime.cuda_context()?.compute_capability().unwrap().0 < 9
    {
        let refused = comm.all_reduce(&a, a.alloc::<F8E4M3>(4)?, Sum);
        assert_refused!(refused, Unsupported, "compute capability 9.0");
        return comm.check();
    }
    check_reductions(t, &comm, &a, F8E4M3::from_f32, 448.0)?;
    check_reductions(t, &comm, &a, F8E5M2::from_f32, 57344.0)
}

fn a_reduction_that_nccl_lacks_is_refused_and_the_communicator_goes_on(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let comm = t.join(&runtime)?;
    let (mut x, mut y) = (a.upload(&[1u16, 2])?, a.upload(&[1u32])?);
    assert_refused!(
        comm.all_reduce(&a, &mut x, Sum),
        Unsupported,
        "all-reduce of u16: NCCL has no"
    );
    let scattered = comm.reduce_scatter(&a, &x.cast::<i16>()?, a.alloc(1)?, Max);
    assert_refused!(scattered, Unsupported, "reduce-scatter of i16");
    let averaged = comm.all_reduce(&a, x.cast_mut::<F8E5M2>()?, Average);
    assert_refused!(averaged, Unsupported, "average of fp8");
    // SAFETY: the memory is the buffer's, which outlives the call.
    let raw = unsafe { comm.all_reduce_raw(&a, x.address(), x.address(), 2, DType::I16, Min) };
    assert_refused!(raw, Unsupported, "16-bit integers");

    // A group may go on without the call that was refused.
    let calls = comm.group(&a, |group| {
        assert_refused!(group.all_reduce(&mut x, Sum), Unsupported, "u16");
        group.all_reduce(&mut y, Sum)
    });
    calls?.wait(&a)?;
    t.assert_holds(&a, &x, &[1, 2])?;
    t.assert_holds(&a, &y, &[2])
}
