//! Everything that a random program can do. A step with nothing to act on does nothing.

use std::sync::atomic::Ordering::Relaxed;

use ebbtide::Reduce::Sum;
use ebbtide::{
    Buffer, CommId, Communicator, DType, Error, PoolOptions, Registration, Result, Sleep, Stream,
};

use super::actor::{Actor, any, take};
use super::one_of;
use crate::harness::MIB;

type Step = fn(&mut Actor) -> Result<()>;

macro_rules! weighted {
    ($($weight:literal $name:ident,)*) => {
        /// Each step's weight, name and code.
        pub const STEPS: &[(u32, &str, Step)] = &[$(($weight, stringify!($name), $name)),*];
    };
}

weighted! {
    44 allocate,
    36 drop_buffer,
    24 read_or_write,
    6 copy,
    4 use_bare_address,
    8 fence_or_wait,
    4 observe,
    4 add_or_drop_stream,
    3 hold_or_release,
    3 trim_or_reserve,
    4 add_or_drop_pool,
    4 reset_sleep_or_wake,
    12 collective,
    7 end_collective,
    1 abort_or_leave,
    5 capture,
    8 launch,
    2 drop_graph,
    2 foreign_graph,
    3 inject_failure,
    3 fork,
}

macro_rules! or_skip {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(()),
        }
    };
}

fn stream(a: &mut Actor) -> Stream {
    a.streams[a.rng.usize(..a.streams.len())].clone()
}

/// A few sizes recur, so that exact fits happen; the rest spread from bytes to many pages.
fn words(a: &mut Actor) -> usize {
    let largest = one_of(&mut a.rng, &[64, 1 << 12, 1 << 18, 1 << 20, 1 << 22, 6 << 20]);
    if a.rng.bool() { largest } else { a.rng.usize(1..=largest) }
}

fn allocate(a: &mut Actor) -> Result<()> {
    let (on, words, named) = (stream(a), words(a), a.rng.u8(..3) == 0);
    let pool = any(&mut a.rng, &mut a.pools).filter(|_| named).cloned();
    let mut buffer = match &pool {
        Some(pool) => pool.alloc(&on, words)?,
        None => on.alloc(words)?,
    };
    if a.rng.u8(..4) > 0 {
        let user = if a.rng.u8(..4) == 0 { stream(a) } else { on };
        drop(buffer.write_on(&user)?);
    }
    a.keep(buffer, pool.map(|pool| pool.name().to_owned()));
    Ok(())
}

fn drop_buffer(a: &mut Actor) -> Result<()> {
    take(&mut a.rng, &mut a.blocks);
    Ok(())
}

fn read_or_write(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    let block = or_skip!(any(&mut a.rng, &mut a.blocks));
    let start = a.rng.usize(..block.buffer.len()) * a.rng.usize(..2);
    let mut view = block.buffer.slice_mut(start..)?;
    match a.rng.u8(..8) {
        0..4 => drop(view.read_on(&on)?),
        4 => drop(view.cast_mut::<u8>()?.write_on(&on)?),
        5 => on.write(&[1], &mut view.slice_mut(..1)?)?,
        6 => on.fill(&mut view, 1)?,
        _ => {
            // Another thread could do this between a guard and its kernel.
            let _early = view.read_on(&on)?;
            on.fence()?;
            drop(view.read_on(&on)?);
        }
    }
    assert!(!block.revoked, "a buffer of a pool that was reset is usable");
    Ok(())
}

fn copy_on(a: &mut Actor, on: &Stream) -> Result<()> {
    let [from, to] =
        or_skip!(a.blocks.len().checked_sub(1).map(|last| [(); 2].map(|()| a.rng.usize(..=last))));
    let [from, to] = or_skip!(a.blocks.get_disjoint_mut([from, to]).ok());
    let len = from.buffer.len().min(to.buffer.len());
    on.copy(&from.buffer.slice(..len)?, &mut to.buffer.slice_mut(..len)?)
}

fn copy(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    copy_on(a, &on)
}

/// Work that the runtime is not told of, on a buffer's own stream or on a recorded one.
fn use_bare_address(a: &mut Actor) -> Result<()> {
    let (comm, home, user) = (communicator(a)?.inline(), stream(a), stream(a));
    let buffer = home.alloc::<u32>(words(a))?;
    if user.id() != home.id() {
        user.wait_for(&home)?;
        buffer.record_stream(&user)?;
    }
    user.fence()?;
    let (address, len) = (buffer.address(), buffer.len());
    // SAFETY: nothing else uses the buffer, and its drop is ordered after `user`'s work.
    unsafe { comm.all_reduce_raw(&user, address, address, len, DType::U32, Sum) }.map(drop)
}

fn fence_or_wait(a: &mut Actor) -> Result<()> {
    let (on, other) = (stream(a), stream(a));
    match a.rng.u8(..3) {
        0 => on.fence().map(|fence| a.fences.push(fence)),
        1 => on.wait(or_skip!(any(&mut a.rng, &mut a.fences))),
        _ => on.wait_for(&other),
    }
}

fn observe(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    match a.rng.u8(..8) {
        0 => a.runtime.synchronize(),
        1 => on.synchronize(),
        2 => on.read(&or_skip!(any(&mut a.rng, &mut a.blocks)).buffer.slice(..1)?).map(drop),
        3 | 4 => or_skip!(take(&mut a.rng, &mut a.fences)).synchronize(),
        5 | 6 => or_skip!(any(&mut a.rng, &mut a.fences)).is_finished().map(drop),
        _ => {
            let snapshot = a.runtime.snapshot();
            let awake = snapshot.segments.iter().filter(|segment| !segment.asleep);
            let bytes: u64 = awake.map(|segment| segment.bytes).sum();
            assert!(bytes <= snapshot.stats.reserved_bytes);
            Ok(())
        }
    }
}

fn add_or_drop_stream(a: &mut Actor) -> Result<()> {
    if a.streams.len() > a.rng.usize(1..5) {
        take(&mut a.rng, &mut a.streams);
        return Ok(());
    }
    a.runtime.stream().map(|stream| a.streams.push(stream))
}

fn hold_or_release(a: &mut Actor) -> Result<()> {
    if take(&mut a.rng, &mut a.gates).is_none() && a.world.uses_gates {
        let gate = stream(a).hold()?;
        a.gates.push(gate);
    }
    Ok(())
}

fn trim_or_reserve(a: &mut Actor) -> Result<()> {
    match a.rng.u8(..4) {
        0 => a.runtime.reserve(a.rng.u64(..64 * MIB)),
        _ => a.runtime.trim().map(drop),
    }
}

fn add_or_drop_pool(a: &mut Actor) -> Result<()> {
    if a.pools.len() > a.rng.usize(..4) {
        take(&mut a.rng, &mut a.pools);
        return Ok(());
    }
    let (kind, bytes) = (a.rng.u8(..4), a.rng.u64(1..32 * MIB));
    let options = PoolOptions::new(format!("{kind} {:x}", a.rng.u64(..)));
    let pool = a.runtime.pool(match kind {
        0 => options.registered(bytes),
        1 => options.cap(bytes),
        2 => options.reserve(bytes),
        _ => options,
    })?;
    a.pools.push(pool.clone());
    match &a.comm {
        Some(comm) if kind == 0 => comm.register(&pool, Registration::Buffers),
        _ => Ok(()),
    }
}

fn reset_sleep_or_wake(a: &mut Actor) -> Result<()> {
    let pool = or_skip!(any(&mut a.rng, &mut a.pools));
    match a.rng.u8(..3) {
        _ if pool.stats().asleep => pool.wake(),
        0 if !a.forked && a.in_flight.is_empty() => {
            pool.reset()?;
            let ours = a.blocks.iter_mut().filter(|b| b.pool.as_deref() == Some(pool.name()));
            ours.for_each(|block| block.revoked = true);
            Ok(())
        }
        _ => match pool.sleep(one_of(&mut a.rng, &[Sleep::Discard, Sleep::Offload])) {
            Err(Error::Unsupported(_)) if pool.base_address().is_ok() => Ok(()),
            outcome => outcome,
        },
    }
}

fn communicator(a: &mut Actor) -> Result<Communicator> {
    let comm = match a.comm.take().filter(|comm| comm.check().is_ok()) {
        Some(comm) => comm,
        None => Communicator::join(&a.runtime, CommId::new(&a.runtime)?, a.rng.usize(..2), 2)?,
    };
    Ok(a.comm.insert(comm).clone())
}

fn collective(a: &mut Actor) -> Result<()> {
    let (comm, on) = (communicator(a)?, stream(a));
    let comm = if a.rng.u8(..4) == 0 { comm.inline() } else { comm };
    let x = &mut or_skip!(any(&mut a.rng, &mut a.blocks)).buffer;
    let (len, half) = (x.len(), x.len() / 2);
    let new = |len| on.alloc::<u32>(len);
    let call = match a.rng.u8(..9) {
        0 => return comm.all_reduce(&on, x, Sum)?.wait(&on).map(drop),
        1 => return comm.broadcast(&on, x.slice_mut(half..)?, 0).map(drop),
        2 => return comm.send(&on, x, 0).map(drop),
        3 => {
            let mut other = new(len)?;
            let calls = comm.group(&on, |group| {
                group.receive(&mut other, 1)?;
                group.all_reduce(x, Sum)
            });
            return calls.map(drop);
        }
        4 => comm.all_reduce_into(&on, x, new(len)?, Sum)?,
        5 => comm.all_gather(&on, &x.slice(..=half)?, new(2 * half + 2)?)?,
        6 if half > 0 => comm.reduce_scatter(&on, &x.slice(..2 * half)?, new(half)?, Sum)?,
        7 => comm.receive(&on, new(len)?, 1)?,
        _ => comm.all_reduce(&on, new(len)?, Sum)?,
    };
    a.in_flight.push(call);
    Ok(())
}

fn end_collective(a: &mut Actor) -> Result<()> {
    let (call, on) = (or_skip!(take(&mut a.rng, &mut a.in_flight)), stream(a));
    let buffer = match a.rng.u8(..6) {
        0 => call.synchronize()?,
        1 | 2 => return call.is_finished().map(drop),
        _ => call.wait(&on)?,
    };
    a.keep(buffer, None);
    Ok(())
}

fn abort_or_leave(a: &mut Actor) -> Result<()> {
    let comm = or_skip!(a.comm.take());
    if a.world.uses_failures {
        a.world.sabotaged.store(true, Relaxed);
        comm.abort();
    }
    Ok(())
}

/// A graph's work. `outside` lets it use the program's buffers, and other streams go on meanwhile.
fn record(a: &mut Actor, on: &Stream, outside: bool) -> Result<Vec<Buffer<u32>>> {
    let mut scratch: Vec<Buffer<u32>> = Vec::new();
    for _ in 0..a.rng.u8(1..8) {
        match a.rng.u8(..9) {
            0..3 => {
                let mut buffer = on.alloc(words(a))?;
                on.fill(&mut buffer, 1)?;
                scratch.push(buffer);
            }
            3 => drop(take(&mut a.rng, &mut scratch)),
            4 => {
                if let Some((comm, x)) = a.comm.as_ref().zip(scratch.last_mut()) {
                    comm.all_reduce(on, x, Sum)?.wait(on)?;
                }
            }
            5 | 6 if outside => copy_on(a, on)?,
            7 => drop_buffer(a)?,
            _ => {
                let other = stream(a);
                if other.id() != on.id() {
                    other.fill(&mut other.alloc::<u32>(words(a))?, 1)?;
                    let shared = scratch.last_mut().filter(|_| outside && a.rng.bool());
                    shared.map_or(Ok(()), |x| other.fill(x, 2))?;
                    let graph = any(&mut a.rng, &mut a.graphs).filter(|_| outside);
                    graph.map_or(Ok(()), |graph| graph.launch(&other))?;
                }
            }
        }
    }
    Ok(scratch)
}

fn capture(a: &mut Actor) -> Result<()> {
    // Another thread's work on the same stream would be captured too.
    let on = if a.forked { a.runtime.stream()? } else { stream(a) };
    let pool = a.graph_pools[a.rng.usize(..a.graph_pools.len())].clone();
    let (graph, mut scratch) = on.capture(&pool, || record(a, &on, true))?;
    a.graphs.push(graph);
    if let Some(output) = take(&mut a.rng, &mut scratch) {
        a.keep(output, None);
    }
    Ok(())
}

fn launch(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    or_skip!(any(&mut a.rng, &mut a.graphs)).launch(&on)
}

fn drop_graph(a: &mut Actor) -> Result<()> {
    take(&mut a.rng, &mut a.graphs);
    a.graph_pools.push(a.runtime.graph_pool());
    take(&mut a.rng, &mut a.graph_pools);
    Ok(())
}

/// Its launches are the application's to order, so it keeps to one stream and its own buffers.
fn foreign_graph(a: &mut Actor) -> Result<()> {
    if let Some((graph, on)) = take(&mut a.rng, &mut a.foreign_graphs) {
        return graph.launch(&on);
    }
    let on = if a.forked { a.runtime.stream()? } else { stream(a) };
    // Nobody could stop a launch after an abort.
    let comm = a.comm.take_if(|_| a.world.uses_failures);
    let captured = a.world.sim.foreign_capture(&on, || record(a, &on, false));
    a.comm = comm.or(a.comm.take());
    let (graph, scratch) = captured?;
    drop(scratch?);
    graph.launch(&on)?;
    a.foreign_graphs.push((graph, on));
    Ok(())
}

fn inject_failure(a: &mut Actor) -> Result<()> {
    if a.world.uses_failures {
        a.world.sabotaged.store(true, Relaxed);
        a.world.sim.fail_call(Some(a.rng.u64(1..25)));
    }
    Ok(())
}

fn fork(a: &mut Actor) -> Result<()> {
    if a.world.uses_threads && !a.forked {
        a.fork();
    }
    Ok(())
}
