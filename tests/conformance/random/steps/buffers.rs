//! Allocating, using and dropping buffers.

use ebbtide::{Buffer, Pool, Result, Stream};

use super::{stream, words};
use crate::random::actor::{Actor, any, take};

pub fn allocate(a: &mut Actor) -> Result<()> {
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

/// Leaves holes between survivors, and asks for what only a view of them can serve.
pub fn allocate_over_holes(a: &mut Actor) -> Result<()> {
    let (on, named) = (stream(a), a.rng.bool());
    let pool = any(&mut a.rng, &mut a.pools).filter(|_| named).cloned();
    let name = pool.as_ref().map(|pool| pool.name().to_owned());
    let written = |a: &mut Actor, words| -> Result<Buffer<u32>> {
        let alloc = |pool: &Pool| pool.alloc(&on, words);
        let mut buffer = pool.as_ref().map_or_else(|| on.alloc(words), alloc)?;
        let user = if a.rng.u8(..4) == 0 { stream(a) } else { on.clone() };
        drop(buffer.write_on(&user)?);
        Ok(buffer)
    };
    let (words, mut holes) = (a.rng.usize(1 << 19..3 << 19), Vec::new());
    for _ in 0..2 {
        holes.push(written(a, words)?);
        let wall = if a.rng.bool() { words } else { 64 };
        let wall = written(a, wall)?;
        a.keep(wall, name.clone());
    }
    drop(holes);
    let block = written(a, 2 * words)?;
    a.keep(block, name);
    Ok(())
}

pub fn drop_buffer(a: &mut Actor) -> Result<()> {
    take(&mut a.rng, &mut a.blocks);
    Ok(())
}

pub fn read_or_write(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    let block = or_skip!(any(&mut a.rng, &mut a.blocks));
    let start = a.rng.usize(..block.buffer.len()) * a.rng.usize(..2);
    let (mut view, way) = (block.buffer.slice_mut(start..)?, a.rng.u8(..8));
    block.spoilt &= !(matches!(way, 4 | 6) || way == 5 && view.len() == 1);
    match way {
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

pub fn copy_on(a: &mut Actor, on: &Stream, captured: bool) -> Result<()> {
    let [from, to] =
        or_skip!(a.blocks.len().checked_sub(1).map(|last| [(); 2].map(|()| a.rng.usize(..=last))));
    let [from, to] = or_skip!(a.blocks.get_disjoint_mut([from, to]).ok());
    if captured {
        if from.guarded || to.guarded {
            return Ok(());
        }
        (from.captured, to.captured, to.rewritten) = (true, true, true);
    }
    let len = from.buffer.len().min(to.buffer.len());
    to.spoilt &= len < to.buffer.len();
    on.copy(&from.buffer.slice(..len)?, &mut to.buffer.slice_mut(..len)?)
}

pub fn copy(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    copy_on(a, &on, false)
}

/// Hands something to the eviction callback, which drops it in the middle of some allocation.
pub fn offer_for_eviction(a: &mut Actor) -> Result<()> {
    let spare: Box<dyn std::any::Any + Send> = match a.rng.u8(..4) {
        0 => Box::new(or_skip!(take(&mut a.rng, &mut a.graphs))),
        1 => Box::new(or_skip!(take(&mut a.rng, &mut a.pools))),
        _ => Box::new(or_skip!(take(&mut a.rng, &mut a.blocks))),
    };
    a.cache.lock().unwrap().push(spare);
    Ok(())
}
