//! Captures and launches, the runtime's and the application's.

use std::sync::atomic::Ordering::SeqCst;

use ebbtide::Reduce::Sum;
use ebbtide::{Buffer, Result, Sleep, Stream};

use super::buffers::{copy_on, drop_buffer};
use super::caches::use_growable_on;
use super::pools::is_registered;
use super::{one_of, stream, words};
use crate::random::actor::{Actor, Comm, Foreign, Launchable, any, take};

#[derive(Default)]
struct Recorded {
    scratch: Vec<Buffer<u32>>,
    results: Vec<(u64, Comm)>,
}

/// A graph's work. If it is `ours`, it may use the program's buffers. Other streams go on meanwhile.
fn record(a: &mut Actor, first: &Stream, ours: bool) -> Result<Recorded> {
    let mut lanes = vec![first.clone()];
    let recorded = record_on(a, &mut lanes, ours);
    lanes.iter().filter(|_| !ours).try_for_each(|lane| first.wait_for(lane)).and(recorded)
}

fn record_on(a: &mut Actor, lanes: &mut Vec<Stream>, ours: bool) -> Result<Recorded> {
    let Recorded { mut scratch, mut results } = Recorded::default();
    // Nobody could stop a foreign launch after an abort.
    let may_call = ours || !(a.world.uses_failures || a.world.uses_aborts);
    // Only we can join the streams of a capture that fails.
    let may_fork =
        (ours || !a.world.uses_failures) && (!a.forked || ours && a.world.shares_captures);
    for _ in 0..a.rng.u8(1..12) {
        let on = &lanes[a.rng.usize(..lanes.len())].clone();
        let comm = a.comms[a.rng.usize(..2)].clone().filter(|_| may_call);
        match (a.rng.u8(..16), comm) {
            (0..3, _) => {
                let mut buffer = on.alloc(words(a))?;
                on.fill(&mut buffer, 1)?;
                scratch.push(buffer);
            }
            (3, _) => drop(take(&mut a.rng, &mut scratch)),
            (4, Some(Comm { handle, .. })) => match (scratch.last_mut(), a.rng.u8(..3)) {
                (None, _) => {}
                (Some(x), 0) => drop(handle.receive(on, x, 1 - handle.rank())?.wait(on)?),
                (Some(x), 1) if ours => drop(handle.all_reduce(on, x, Sum)?),
                (Some(x), _) => drop(handle.all_reduce(on, x, Sum)?.wait(on)?),
            },
            (5 | 6, Some(comm)) if ours => {
                if let Some(block) = any(&mut a.rng, &mut a.blocks).filter(|b| !b.guarded) {
                    block.captured = true;
                    comm.handle.all_reduce(on, &mut block.buffer, Sum)?.wait(on)?;
                    results.push((block.buffer.address(), comm));
                }
            }
            (5..9, _) if ours => copy_on(a, on, true)?,
            (9, _) => drop_buffer(a)?,
            (10 | 11, _) if may_fork => {
                let other = if ours { stream(a) } else { a.runtime.stream()? };
                other.wait_for(on)?;
                lanes.push(other);
            }
            (12 | 13, _) => any(&mut a.rng, &mut scratch).map_or(Ok(()), |x| on.fill(x, 3))?,
            (14, _) if ours => use_growable_on(a, on, true)?,
            _ => {
                let other = stream(a);
                if lanes.iter().all(|lane| lane.id() != other.id()) {
                    other.fill(&mut other.alloc::<u32>(words(a))?, 1)?;
                    let shared = scratch.last_mut().filter(|_| ours && a.rng.bool());
                    shared.map_or(Ok(()), |x| other.fill(x, 2))?;
                    if ours {
                        launch_on(a, &other)?;
                    }
                }
            }
        }
    }
    Ok(Recorded { scratch, results })
}

pub fn capture(a: &mut Actor) -> Result<()> {
    let on = if a.forked && !a.world.shares_captures { a.runtime.stream()? } else { stream(a) };
    let pool = a.graph_pools[a.rng.usize(..a.graph_pools.len())].clone();
    let (graph, Recorded { mut scratch, results }) = on.capture(&pool, || record(a, &on, true))?;
    a.graphs.push(Launchable { graph, results });
    if let Some(output) = take(&mut a.rng, &mut scratch) {
        a.keep(output, None).rewritten = true;
    }
    Ok(())
}

fn launch_on(a: &mut Actor, on: &Stream) -> Result<()> {
    let Launchable { graph, results } = or_skip!(any(&mut a.rng, &mut a.graphs));
    let doomed = results.iter().filter(|(_, comm)| comm.is_doomed(a.world));
    let doomed: Vec<_> = doomed.map(|&(address, _)| address).collect();
    graph.launch(on)?;
    a.blocks.iter_mut().for_each(|block| block.spoilt |= doomed.contains(&block.buffer.address()));
    Ok(())
}

pub fn launch(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    launch_on(a, &on)
}

pub fn drop_graph(a: &mut Actor) -> Result<()> {
    take(&mut a.rng, &mut a.graphs);
    a.graph_pools.push(a.runtime.graph_pool());
    take(&mut a.rng, &mut a.graph_pools);
    Ok(())
}

pub fn sleep_and_wake(a: &mut Actor) -> Result<()> {
    let pool = or_skip!(any(&mut a.rng, &mut a.graph_pools));
    if !pool.stats().asleep {
        pool.sleep(one_of(&mut a.rng, &[Sleep::Discard, Sleep::Offload]))?;
    }
    if a.rng.u8(..4) == 0 { Ok(()) } else { pool.wake() }
}

pub fn foreign_graph(a: &mut Actor) -> Result<()> {
    // The other thread could be capturing its stream, or putting its pool to sleep.
    if !a.forked
        && let Some(Foreign { graph, stream, pool }) = take(&mut a.rng, &mut a.foreign_graphs)
    {
        let is_asleep = pool.is_some_and(|pool| pool.stats().asleep);
        return if is_asleep { Ok(()) } else { graph.launch(&stream) };
    }
    a.world.has_foreign_graphs.store(true, SeqCst);
    // Another thread's work on the same stream would be captured too.
    let (on, loader) = (if a.forked { a.runtime.stream()? } else { stream(a) }, stream(a));
    // A registered pool cannot sleep, and a failure can take its memory away.
    let pool = any(&mut a.rng, &mut a.pools).filter(|pool| !a.forked && !is_registered(pool));
    let pool = pool.cloned();
    let mut loaded = pool.as_ref().map(|pool| pool.alloc::<u32>(&loader, 64)).transpose()?;
    let (graph, recorded) = a.world.sim.foreign_capture(&on, || {
        loaded.iter_mut().try_for_each(|loaded| on.fill(loaded, 1))?;
        record(a, &on, false)
    })?;
    let mut scratch = recorded?.scratch;
    graph.launch(&on)?;
    match a.rng.u8(..4) {
        0 => {
            // The last launch is behind it, and a tracked write lets other streams follow that.
            let mut output = or_skip!(scratch.pop());
            drop(output.write_on(&on)?);
            a.keep(output, None);
        }
        _ => a.foreign_graphs.push(Foreign { graph, stream: on, pool }),
    }
    Ok(())
}
