//! Streams, the order between them, and waits on the host.

use ebbtide::Result;

use super::stream;
use crate::random::actor::{Actor, any, take};

pub fn fence_or_wait(a: &mut Actor) -> Result<()> {
    let (on, other) = (stream(a), stream(a));
    match a.rng.u8(..3) {
        0 => on.fence().map(|fence| a.fences.push(fence)),
        1 => on.wait(or_skip!(any(&mut a.rng, &mut a.fences))),
        _ => on.wait_for(&other),
    }
}

pub fn observe(a: &mut Actor) -> Result<()> {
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

pub fn add_or_drop_stream(a: &mut Actor) -> Result<()> {
    if a.streams.len() > a.rng.usize(1..5) {
        take(&mut a.rng, &mut a.streams);
        return Ok(());
    }
    a.runtime.stream().map(|stream| a.streams.push(stream))
}

pub fn hold_or_release(a: &mut Actor) -> Result<()> {
    // A gate is a test's tool, which does not guard against another thread's capture.
    let may_hold = a.world.uses_gates && !(a.forked && a.world.shares_captures);
    if take(&mut a.rng, &mut a.gates).is_none() && may_hold {
        let gate = stream(a).hold()?;
        a.gates.push(gate);
    }
    Ok(())
}

pub fn fork(a: &mut Actor) -> Result<()> {
    if a.world.uses_threads && !a.forked {
        a.fork();
    }
    Ok(())
}
