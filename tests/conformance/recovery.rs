//! Going on after a failure, and what must not pass for that.

use ebbtide::Reduce::Sum;
use ebbtide::{Communicator, Result, Stream};

use crate::harness::{Bench, abort, alone, eventually, failure};
use crate::spoilt::{doomed, result_and_copy};

suite!(Plan::ranks(2), [sim, host, cuda]:
    an_unrelated_join_hides_nothing,
    a_smaller_replacement_works_while_the_old_one_is_held,
    a_replacement_frees_the_streams_but_not_what_they_computed,
    dropping_a_communicator_does_not_hide_a_failure_that_nobody_has_heard_of,
);

fn sums(t: &Bench, comm: &Communicator, a: &Stream) -> Result<()> {
    let y = comm.all_reduce(a, a.upload(&[1u32; 64])?, Sum)?.wait(a)?;
    t.assert_holds(a, &y, &[comm.world() as u32; 64])
}

fn an_unrelated_join_hides_nothing(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let [_, derived] = result_and_copy(&a, &comm)?;
    abort(&comm);
    t.barrier();
    sums(t, &alone(&runtime)?, &runtime.stream()?)?;
    t.assert_holds(&a, &a.upload(&[7u32])?, &[7])?;
    failure(a.synchronize());
    failure(a.read(&derived));
    Ok(())
}

fn a_smaller_replacement_works_while_the_old_one_is_held(t: &Bench) -> Result<()> {
    let runtime = t.builder().open()?;
    let Some((a, comm)) = doomed(t, &runtime)? else { return Ok(()) };
    let _spoilt = result_and_copy(&a, &comm)?;
    abort(&comm);
    t.barrier();
    sums(t, &alone(&runtime)?, &a)?;
    runtime.synchronize()
}

fn a_replacement_frees_the_streams_but_not_what_they_computed(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let old = t.join_warm(&a, 64)?;
    t.lose_peer();
    let spoilt = (t.rank == 0).then(|| result_and_copy(&a, &old)).transpose()?;
    t.barrier();
    abort(&old);
    let fresh = a.upload(&[3u32; 64])?;

    let new = t.join(&runtime)?;
    runtime.synchronize()?;
    t.assert_holds(&a, &fresh, &[3; 64])?;
    sums(t, &new, &a)?;
    if let Some([_, mut derived]) = spoilt {
        a.fill(&mut derived.slice_mut(..1)?, 0)?;
        failure(a.read(&derived));
        a.copy(&fresh, &mut derived)?;
        t.assert_holds(&a, &derived, &[3; 64])?;
    }
    Ok(())
}

fn dropping_a_communicator_does_not_hide_a_failure_that_nobody_has_heard_of(
    t: &Bench,
) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (other, comm) = (alone(&runtime)?, t.join_warm(&a, 64)?);
    if t.rank == 1 {
        t.barrier();
        abort(&comm);
        return Ok(());
    }
    t.lose_peer();
    let [_, derived] = result_and_copy(&a, &comm)?;
    t.barrier();
    t.sim.iter().for_each(|sim| sim.abort_peer());
    // The allocator sees the stream drain, which reports nothing.
    drop(a.alloc::<u32>(t.words(64))?);
    eventually("the stream drains", || Ok(a.runtime().trim()?.unfinished_bytes == 0))?;
    other.abort();
    drop(comm);
    failure(alone(a.runtime())?.all_gather(&a, &derived, a.alloc(64)?));
    a.synchronize()
}
