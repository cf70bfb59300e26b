//! Work that is queued by address, which the runtime must cover without having seen it.

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, DType, Graph, Result, Runtime, Stream};

use crate::harness::{Bench, alone, eventually};

suite!(Plan::ranks(1), [sim, host, cuda]:
    a_captures_output_stays_mapped_under_work_on_its_own_stream,
    a_captures_output_is_not_given_to_another_graph_under_work_on_its_own_stream,
    a_launch_follows_work_on_a_dropped_part_of_its_output,
    a_launch_follows_work_on_a_dropped_part_of_a_captured_buffer,
    a_launch_follows_the_recorded_stream_of_a_dropped_part,
    a_block_is_not_reused_under_the_work_of_a_forgotten_guard,
    a_read_follows_the_write_of_a_forgotten_guard,
    a_write_follows_the_read_of_a_forgotten_guard,
    a_recorded_stream_ends_with_its_last_handle_while_the_buffer_lives_on,
    a_block_is_not_reused_under_the_work_of_a_recorded_stream_that_has_ended,
);
// Only the runtime can capture on the host.
suite!(Plan::ranks(1), [sim, cuda]:
    a_foreign_captures_output_stays_mapped_under_work_on_its_own_stream,
);

const WORDS: usize = 1024;

/// Copies by address on any backend: an all-reduce over one rank does just that.
struct Copier(Communicator);

impl Copier {
    /// Makes one copy, since the first could block behind a held stream.
    fn new(a: &Stream) -> Result<Self> {
        let comm = alone(a.runtime())?.inline();
        comm.all_reduce_into(a, &a.alloc::<u32>(WORDS)?, a.alloc(WORDS)?, Sum)?.synchronize()?;
        Ok(Self(comm))
    }

    /// # Safety
    ///
    /// Both addresses hold `WORDS` words, which `stream` may use until the copy has finished.
    unsafe fn copy(&self, stream: &Stream, from: u64, to: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.all_reduce_raw(stream, from, to, WORDS, DType::U32, Sum) }.map(drop)
    }
}

fn filled(stream: &Stream, value: u32) -> Result<Buffer<u32>> {
    let mut buffer = stream.alloc(WORDS)?;
    stream.fill(&mut buffer, value).map(|()| buffer)
}

/// Drops `output`, which holds ones, under a copy on its stream, and calls `meanwhile`.
fn drop_under_a_copy(
    t: &Bench,
    output: Buffer<u32>,
    meanwhile: impl FnOnce(&Runtime) -> Result<()>,
) -> Result<()> {
    let a = output.stream().clone();
    let (runtime, copier, copy) = (a.runtime(), Copier::new(&a)?, filled(&a, 0)?);
    runtime.synchronize()?;
    runtime.trim()?;

    let gate = a.hold()?;
    // SAFETY: both buffers were allocated on `a`, which is not being captured.
    unsafe { copier.copy(&a, output.address(), copy.address()) }?;
    drop(output);
    // If the memory has gone, opening the gate would crash every test in this process.
    let gate = std::mem::ManuallyDrop::new(gate);
    meanwhile(runtime)?;
    drop(std::mem::ManuallyDrop::into_inner(gate));
    t.expect(&a, &copy, 1)
}

fn releases_nothing(runtime: &Runtime) -> Result<()> {
    runtime.trim().map(|trimmed| assert_eq!(trimmed.released_bytes, 0))
}

fn a_captures_output_stays_mapped_under_work_on_its_own_stream(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (graph, output) = a.capture(&runtime.graph_pool(), || filled(&a, 1))?;
    graph.launch(&a)?;
    drop(graph);
    drop_under_a_copy(t, output, releases_nothing)
}

fn a_captures_output_is_not_given_to_another_graph_under_work_on_its_own_stream(
    t: &Bench,
) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, pool) = (runtime.stream()?, runtime.graph_pool());
    let (graph, output) = a.capture(&pool, || filled(&a, 1))?;
    graph.launch(&a)?;
    drop_under_a_copy(t, output, |_| b.capture(&pool, || filled(&b, 2).map(drop))?.0.launch(&b))
}

/// Drops half of `whole` under a copy on `user`, and launches `graph`, which writes to all of it.
fn launch_over_a_dropped_part(
    t: &Bench,
    graph: &Graph,
    mut whole: Buffer<u32>,
    user: &Stream,
) -> Result<()> {
    let runtime = user.runtime();
    let (launcher, copier, copy) = (runtime.stream()?, Copier::new(user)?, filled(user, 0)?);
    user.fill(&mut whole, 1)?;
    if user.id() != whole.stream().id() {
        whole.record_stream(user)?;
    }
    let mut parts = whole.into_parts(&[WORDS, WORDS])?;
    runtime.synchronize()?;

    let gate = user.hold()?;
    // SAFETY: each buffer was allocated or recorded on `user`, which is not being captured.
    unsafe { copier.copy(user, parts[1].address(), copy.address()) }?;
    drop(parts.pop());
    graph.launch(&launcher)?;
    assert!(!launcher.fence()?.is_finished()?);
    drop(gate);
    t.expect(user, &copy, 1)?;
    t.expect(user, &parts[0], 2)
}

fn a_launch_follows_work_on_a_dropped_part_of_its_output(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (graph, output) = a.capture(&runtime.graph_pool(), || {
        let mut output = a.alloc(2 * WORDS)?;
        a.fill(&mut output, 2).map(|()| output)
    })?;
    launch_over_a_dropped_part(t, &graph, output, &a)
}

fn a_launch_follows_work_on_a_dropped_part_of_a_captured_buffer(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let mut whole = a.alloc(2 * WORDS)?;
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut whole, 2))?;
    launch_over_a_dropped_part(t, &graph, whole, &a)
}

fn a_launch_follows_the_recorded_stream_of_a_dropped_part(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let mut whole = a.alloc(2 * WORDS)?;
    let (graph, ()) = a.capture(&runtime.graph_pool(), || a.fill(&mut whole, 2))?;
    launch_over_a_dropped_part(t, &graph, whole, &runtime.stream()?)
}

fn a_foreign_captures_output_stays_mapped_under_work_on_its_own_stream(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (input, mut output) = (filled(&a, 1)?, None);
    let launch = t.foreign_capture(&a, || a.copy(&input, output.insert(a.alloc(WORDS)?)))?;
    launch();
    a.synchronize()?;
    // The input goes when the graph does, which is how to tell that it has.
    drop((launch, input));
    eventually("the graph lets go", || Ok(runtime.stats().live_bytes == 4 * WORDS as u64))?;
    drop_under_a_copy(t, output.unwrap(), releases_nothing)
}

fn a_block_is_not_reused_under_the_work_of_a_forgotten_guard(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open_with("pending_budget", "off")?;
    let (b, copier) = (runtime.stream()?, Copier::new(&a)?);
    let (ones, mut x) = (filled(&b, 1)?, a.alloc::<u32>(WORDS)?);
    let guard = x.write_on(&b)?;
    // The stamp from when the guard was taken is now over, and only its drop would renew it.
    b.synchronize()?;
    let (address, gate) = (guard.address(), b.hold()?);
    // SAFETY: `ones` was allocated on `b`, and the guard allows the write.
    unsafe { copier.copy(&b, ones.address(), address) }?;
    std::mem::forget(guard);
    drop(x);

    let next = filled(&a, 2)?;
    assert_ne!(next.address(), address);
    a.synchronize()?;
    drop(gate);
    b.synchronize()?;
    t.expect(&a, &next, 2)
}

fn a_read_follows_the_write_of_a_forgotten_guard(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, copier) = (runtime.stream()?, Copier::new(&a)?);
    let (ones, mut x) = (filled(&b, 1)?, filled(&a, 0)?);
    let guard = x.write_on(&b)?;
    b.synchronize()?;
    let gate = b.hold()?;
    // SAFETY: `ones` was allocated on `b`, and the guard allows the write.
    unsafe { copier.copy(&b, ones.address(), guard.address()) }?;
    std::mem::forget(guard);

    t.expect(&a, &x, 1)?;
    assert!(!a.fence()?.is_finished()?);
    drop(gate);
    Ok(())
}

fn a_write_follows_the_read_of_a_forgotten_guard(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let (b, copier) = (runtime.stream()?, Copier::new(&a)?);
    let (mut x, copy) = (filled(&a, 1)?, filled(&b, 0)?);
    let guard = x.read_on(&b)?;
    b.synchronize()?;
    let gate = b.hold()?;
    // SAFETY: the guard allows the read, and `copy` was allocated on `b`.
    unsafe { copier.copy(&b, guard.address(), copy.address()) }?;
    std::mem::forget(guard);

    a.fill(&mut x, 2)?;
    assert!(!a.fence()?.is_finished()?);
    drop(gate);
    t.expect(&b, &copy, 1)
}

fn a_recorded_stream_ends_with_its_last_handle_while_the_buffer_lives_on(t: &Bench) -> Result<()> {
    let (runtime, a) = t.open()?;
    let weights = filled(&a, 1)?;
    for _ in 0..20 {
        weights.record_stream(&runtime.stream()?)?;
    }
    runtime.synchronize()?;
    assert_eq!(runtime.snapshot().streams.len(), 1);
    assert!(t.sim.iter().all(|sim| sim.resources().streams == 1));
    t.expect(&a, &weights, 1)
}

fn a_block_is_not_reused_under_the_work_of_a_recorded_stream_that_has_ended(
    t: &Bench,
) -> Result<()> {
    let (runtime, a) = t.open_with("pending_budget", "off")?;
    let (held, request, copier) = (runtime.stream()?, runtime.stream()?, Copier::new(&a)?);
    let (weights, copy) = (filled(&a, 1)?, filled(&a, 0)?);
    weights.record_stream(&request)?;
    copy.record_stream(&request)?;
    runtime.synchronize()?;

    // A gate on the stream itself would be a handle to it.
    let (address, gate) = (weights.address(), held.hold()?);
    request.wait_for(&held)?;
    // SAFETY: both buffers are recorded on `request`, and `copy` is next used after a synchronise.
    unsafe { copier.copy(&request, address, copy.address()) }?;
    drop(request);
    let newcomer = runtime.stream()?;
    drop(weights);

    let next = [filled(&a, 2)?, filled(&newcomer, 2)?];
    assert!(next.iter().all(|buffer| buffer.address() != address));
    a.synchronize()?;
    drop(gate);
    runtime.synchronize()?;
    t.expect(&a, &copy, 1)
}
