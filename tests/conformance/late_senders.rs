//! A receive holds up only the work that needs it, since its sender may be waiting for the rest.
//!
//! Here the sender never comes, so whatever finishes was not behind the receive.

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Communicator, Graph, Result, Stream};

use crate::harness::{Bench, failure};

suite!(Plan::ranks(2), [sim, host, cuda]:
    no_wait_is_inserted_behind_an_inline_call_that_follows_a_receive,
    no_wait_is_inserted_behind_a_launch_that_follows_a_receive,
    no_wait_is_inserted_behind_a_call_that_follows_an_inline_receive,
    no_wait_is_inserted_behind_a_call_that_follows_a_launched_receive,
    an_earlier_write_is_readable_while_its_stream_waits_for_a_receive,
    an_earlier_write_is_readable_while_its_stream_reads_what_a_receive_will_bring,
    an_earlier_write_is_readable_while_its_stream_receives_inline,
    an_earlier_write_is_readable_while_its_stream_receives_in_a_graph,
);

const WORDS: usize = 64;

/// How a call gets into a stream's work.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// It runs on the communicator's stream, and the caller waits for it.
    Waited,
    Inline,
    Launched,
}

#[derive(Clone, Copy)]
enum Operation {
    Receive,
    AllReduce,
}

/// A call that is ready to be queued, with no allocation or capture left to do.
struct Call {
    operation: Operation,
    comm: Communicator,
    stream: Stream,
    data: Buffer<u32>,
    graph: Option<Graph>,
}

impl Call {
    fn new(comm: &Communicator, operation: Operation, route: Route) -> Result<Self> {
        let stream = comm.stream().runtime().stream()?;
        let comm = if route == Route::Inline { comm.inline() } else { comm.clone() };
        let data = stream.alloc(WORDS)?;
        let mut call = Self { operation, comm, stream: stream.clone(), data, graph: None };
        if route == Route::Launched {
            call.graph = Some(stream.capture(&stream.runtime().graph_pool(), || call.queue())?.0);
        }
        Ok(call)
    }

    fn queue(&mut self) -> Result<()> {
        let Self { comm, stream, data, .. } = self;
        if let Some(graph) = &self.graph {
            return graph.launch(stream);
        }
        let running = match self.operation {
            Operation::Receive => comm.receive(stream, &mut *data, 1)?,
            Operation::AllReduce => comm.all_reduce(stream, &mut *data, Sum)?,
        };
        running.wait(stream).map(drop)
    }
}

/// Runs `scenario` on rank 0. It returns its calls, which only the abort here can end.
fn with_no_sender(
    t: &Bench,
    scenario: impl FnOnce(&Stream, &Communicator) -> Result<Vec<Call>>,
) -> Result<()> {
    let (_runtime, a) = t.open_with("pending_budget", 0)?;
    let comm = t.join_warm(&a, WORDS)?;
    t.connect(&comm, &a, [1, 0])?;
    t.barrier();
    if t.rank == 0 {
        t.lose_peer();
        let calls = scenario(&a, &comm)?;
        comm.abort();
        calls.iter().for_each(|call| _ = failure(call.stream.synchronize()));
    }
    t.barrier();
    Ok(())
}

/// A communicator runs its calls in turn whatever their streams, so the second is stuck too.
fn reuse_behind(t: &Bench, receive: Route, next_call: Route) -> Result<()> {
    with_no_sender(t, |a, comm| {
        let mut first = Call::new(comm, Operation::Receive, receive)?;
        let mut second = Call::new(comm, Operation::AllReduce, next_call)?;
        let mut stuck = second.stream.alloc::<u32>(t.words(256))?;
        first.queue()?;
        second.queue()?;
        second.stream.fill(&mut stuck, 1)?;
        drop(stuck);

        let waits = a.runtime().stats().inserted_waits;
        let mut x = a.alloc(t.words(256))?;
        assert_eq!(a.runtime().stats().inserted_waits, waits);
        a.fill(&mut x, 2)?;
        t.expect(a, &x, 2)?;
        a.synchronize()?;
        Ok(vec![first, second])
    })
}

fn no_wait_is_inserted_behind_an_inline_call_that_follows_a_receive(t: &Bench) -> Result<()> {
    reuse_behind(t, Route::Waited, Route::Inline)
}

fn no_wait_is_inserted_behind_a_launch_that_follows_a_receive(t: &Bench) -> Result<()> {
    reuse_behind(t, Route::Waited, Route::Launched)
}

fn no_wait_is_inserted_behind_a_call_that_follows_an_inline_receive(t: &Bench) -> Result<()> {
    reuse_behind(t, Route::Inline, Route::Waited)
}

fn no_wait_is_inserted_behind_a_call_that_follows_a_launched_receive(t: &Bench) -> Result<()> {
    reuse_behind(t, Route::Launched, Route::Waited)
}

/// `receive` gets its stream stuck, and first calls what it is given to write there. That write has
/// no fence of its own, and one recorded on demand would come after the receive.
fn read_what_came_before(
    t: &Bench,
    route: Route,
    receive: fn(&mut Call, &mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<()> {
    with_no_sender(t, |a, comm| {
        let mut call = Call::new(comm, Operation::Receive, route)?;
        let (b, mut question) = (call.stream.clone(), call.stream.alloc(WORDS)?);
        receive(&mut call, &mut || b.fill(&mut question, 7))?;
        t.expect(a, &question, 7)?;
        a.synchronize()?;
        Ok(vec![call])
    })
}

fn an_earlier_write_is_readable_while_its_stream_waits_for_a_receive(t: &Bench) -> Result<()> {
    read_what_came_before(t, Route::Waited, |Call { comm, stream, data, .. }, write| {
        let receiving = comm.receive(stream, data, 1)?;
        write()?;
        receiving.wait(stream).map(drop)
    })
}

fn an_earlier_write_is_readable_while_its_stream_reads_what_a_receive_will_bring(
    t: &Bench,
) -> Result<()> {
    read_what_came_before(t, Route::Waited, |Call { comm, stream, data, .. }, write| {
        drop(comm.receive(stream, &mut *data, 1)?);
        write()?;
        data.read_on(stream).map(drop)
    })
}

fn an_earlier_write_is_readable_while_its_stream_receives_inline(t: &Bench) -> Result<()> {
    read_what_came_before(t, Route::Inline, |call, write| write().and_then(|()| call.queue()))
}

fn an_earlier_write_is_readable_while_its_stream_receives_in_a_graph(t: &Bench) -> Result<()> {
    read_what_came_before(t, Route::Launched, |call, write| write().and_then(|()| call.queue()))
}
