//! Order between streams, with no communicator involved.

use ebbtide::{Result, Stream};

use crate::harness::{Bench, assert_at_most, empty, eventually};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_queued_copy_gets_the_old_contents_of_a_dropped_buffer,
    accesses_on_different_streams_follow_one_another,
    pages_stay_mapped_until_the_host_has_seen_their_work_finish,
    threads_that_take_turns_share_one_allocation,
    a_new_stream_inherits_no_order_from_a_destroyed_one,
    a_recorded_stream_withholds_the_block_until_its_work_at_the_drop_is_done,
    a_shared_block_may_be_in_untracked_use_on_its_own_stream_until_the_drop,
    a_wait_for_a_held_stream_ends_at_the_deadline,
);
// Only the host runs closures as kernels.
suite!(Plan::ranks(1), [host]: a_kernel_that_panics_fails_its_stream_and_those_that_follow);

fn a_queued_copy_gets_the_old_contents_of_a_dropped_buffer(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(64));
    let b = runtime.stream()?;
    for budget in [Some(0), None] {
        runtime.set_pending_budget(budget);
        let (mut old, mut copy) = (a.alloc(words)?, b.alloc(words)?);
        a.fill(&mut old, 5)?;
        let gate = b.hold()?;
        b.copy(&old, &mut copy)?;
        drop(old);
        let mut new = a.alloc(words)?;
        a.fill(&mut new, 6)?;
        if budget.is_none() {
            a.synchronize()?;
        }
        drop(gate);
        t.expect(&b, &copy, 5)?;
        t.expect(&a, &new, 6)?;
        drop((copy, new));
        empty(&runtime)?;
    }
    Ok(())
}

fn accesses_on_different_streams_follow_one_another(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, c) = (runtime.stream()?, runtime.stream()?);
    let mut x = a.alloc(t.words(8))?;
    let is_blocked = |stream: &Stream| stream.fence()?.is_finished().map(|finished| !finished);

    let gate = a.hold()?;
    a.fill(&mut x, 1)?;
    t.expect(&b, &x, 1)?;
    assert!(is_blocked(&b)?, "a read follows a write");
    drop(gate);

    let gate = b.hold()?;
    t.expect(&b, &x, 1)?;
    t.expect(&c, &x, 1)?;
    c.synchronize()?;
    c.fill(&mut x, 2)?;
    assert!(is_blocked(&c)?, "a write follows a read, though a read does not");
    a.fill(&mut x, 3)?;
    assert!(is_blocked(&a)?, "a write follows a write");
    drop(gate);
    t.expect(&b, &x, 3)
}

fn pages_stay_mapped_until_the_host_has_seen_their_work_finish(t: &Bench) -> Result<()> {
    let ((runtime, a), words) = (t.open()?, t.words(256));
    let (mut x, wall) = (a.alloc(words)?, a.alloc::<u32>(t.words(128))?);
    let gate = a.hold()?;
    a.fill(&mut x, 3)?;
    t.expect(&a, &x, 3)?;
    drop(x);

    let trimmed = runtime.trim()?;
    assert_eq!(trimmed.released_bytes, 0);
    assert!(trimmed.unfinished_bytes >= t.mib(256), "{trimmed}");

    // The hole is too small and the wall stops it from growing, so its pages must move.
    let mut larger = a.alloc(2 * words)?;
    a.fill(&mut larger, 4)?;
    runtime.trim()?;
    let stats = runtime.stats();
    assert!(stats.pages_moved > 0 && stats.mapped_address_bytes > stats.reserved_bytes);
    assert_at_most("reserved", stats.reserved_bytes, stats.live_bytes + t.slack());

    drop(gate);
    t.expect(&a, &larger, 4)?;
    drop((larger, wall));
    empty(&runtime)
}

fn threads_that_take_turns_share_one_allocation(t: &Bench) -> Result<()> {
    let (runtime, _) = t.open()?;
    let turn = std::sync::Mutex::new(());
    let take_turn = |number| -> Result<Stream> {
        let stream = runtime.stream()?;
        let _turn = turn.lock().unwrap();
        let mut x = stream.alloc(t.words(1024))?;
        stream.fill(&mut x, number)?;
        t.expect(&stream, &x, number)?;
        Ok(stream)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|n| scope.spawn(move || take_turn(n))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
    })?;
    assert_at_most("reserved", runtime.stats().peak_reserved_bytes, t.mib(1024) + t.slack());
    empty(&runtime)
}

fn a_new_stream_inherits_no_order_from_a_destroyed_one(t: &Bench) -> Result<()> {
    let ((runtime, held), words) = (t.open_with("pending_budget", "off")?, t.words(64));
    let gate = held.hold()?;
    let old = runtime.stream()?;
    old.wait_for(&held)?;
    let mut x = old.alloc::<u32>(words)?;
    old.fill(&mut x, 1)?;
    let (old_id, address) = (old.id(), x.address());
    drop((x, old));

    let new = runtime.stream()?;
    let mut y = new.alloc(words)?;
    assert!(new.id() != old_id && y.address() != address);
    new.fill(&mut y, 2)?;
    drop(gate);
    runtime.synchronize()?;
    t.expect(&new, &y, 2)
}

fn a_recorded_stream_withholds_the_block_until_its_work_at_the_drop_is_done(
    t: &Bench,
) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, mut x) = (runtime.stream()?, a.alloc::<u32>(t.words(64))?);
    x.record_stream(&b)?;
    a.fill(&mut x, 1)?;
    a.wait_for(&b)?;
    let gate = b.hold()?;
    drop(x);
    assert_eq!(runtime.stats().pending_bytes, t.mib(64));
    a.wait_for(&b)?;
    assert_eq!(runtime.stats().pending_bytes, 0);
    drop(gate);
    empty(&runtime)
}

fn a_shared_block_may_be_in_untracked_use_on_its_own_stream_until_the_drop(
    t: &Bench,
) -> Result<()> {
    let (runtime, a) = t.open_with("pending_budget", "off")?;
    let (b, mut x) = (runtime.stream()?, a.alloc::<u32>(t.words(64))?);
    b.fill(&mut x, 1)?;
    runtime.synchronize()?;
    // Stands for a kernel that was given the bare address.
    let (address, _gate) = (x.address(), a.hold()?);
    drop(x);
    assert_ne!(b.alloc::<u32>(t.words(64))?.address(), address);
    Ok(())
}

fn a_wait_for_a_held_stream_ends_at_the_deadline(t: &Bench) -> Result<()> {
    let (_, a) = t.open_with("deadline", "50ms")?;
    let (x, gate) = (a.alloc::<u32>(1)?, a.hold()?);
    assert_refused!(a.synchronize(), Timeout, "50ms");
    assert_refused!(a.read(&x), Timeout, "50ms");
    drop(gate);
    eventually("the stream goes on", || Ok(a.synchronize().is_ok()))
}

fn a_kernel_that_panics_fails_its_stream_and_those_that_follow(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (follower, unrelated) = (runtime.stream()?, runtime.stream()?);
    // SAFETY: the kernel touches no buffer.
    unsafe { a.enqueue(|| std::panic::resume_unwind(Box::new("out of range"))) }?;
    follower.wait_for(&a)?;
    assert_refused!(a.synchronize(), Driver, "out of range");
    assert_refused!(follower.synchronize(), Driver, "out of range");
    unrelated.synchronize()
}
