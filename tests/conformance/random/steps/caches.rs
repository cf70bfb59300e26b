//! What a KV cache does: parts, block tables, growable buffers and swaps to the host.

use std::ops::Range;

use ebbtide::{Error, Readable, Result};

use super::{stream, words};
use crate::random::actor::{Actor, Block, Growable, any, take};

/// The elements of a block, of which a growable buffer has `BLOCKS` and a host buffer a few.
const BLOCK: usize = 3 << 16;
pub const BLOCKS: usize = 24;

fn run_of_blocks(a: &mut Actor) -> Range<usize> {
    let first = a.rng.usize(..BLOCKS);
    first..BLOCKS.min(first + a.rng.usize(1..10))
}

pub fn cut_into_parts(a: &mut Actor) -> Result<()> {
    let block = or_skip!(take(&mut a.rng, &mut a.blocks));
    let middle = a.rng.usize(..block.buffer.len()) / 64 * 64;
    if middle == 0 || block.captured {
        a.blocks.push(block);
        return Ok(());
    }
    let lens = [middle, block.buffer.len() - middle];
    for (index, buffer) in block.buffer.into_parts(&lens)?.into_iter().enumerate() {
        let (pool, spoilt) = (block.pool.clone(), block.spoilt && index == 1);
        a.blocks.push(Block { buffer, pool, spoilt, ..block });
    }
    Ok(())
}

pub fn use_several_parts(a: &mut Actor) -> Result<()> {
    let (on, middle) = (stream(a), a.rng.usize(..=a.blocks.len()));
    let (read, updated) = a.blocks.split_at_mut(middle);
    let (read, updated) = (or_skip!(any(&mut a.rng, read)), or_skip!(any(&mut a.rng, updated)));
    let half = updated.buffer.len() / 2;
    let (low, high) = updated.buffer.split_at_mut(half)?;
    on.access([read.buffer.view(), low.view()], [high]).map(drop)
}

pub fn add_or_drop_growable(a: &mut Actor) -> Result<()> {
    if a.growables.len() > a.rng.usize(..3) {
        take(&mut a.rng, &mut a.growables);
        return Ok(());
    }
    let buffer = stream(a).growable(BLOCKS * BLOCK)?;
    a.growables.push(Growable { buffer, committed: [false; BLOCKS] });
    commit_or_release(a)
}

pub fn commit_or_release(a: &mut Actor) -> Result<()> {
    let (blocks, way) = (run_of_blocks(a), a.rng.u8(..5));
    let Growable { buffer, committed } = or_skip!(any(&mut a.rng, &mut a.growables));
    let elements = blocks.start * BLOCK..blocks.end * BLOCK;
    match way {
        0..2 => buffer.release(elements)?,
        2 if !buffer.try_commit(elements.clone())? => return Ok(()),
        _ => buffer.commit(elements)?,
    }
    committed[blocks].fill(way >= 2);
    let page = buffer.page_bytes() as usize / 4;
    let is_needed = |&start: &usize| {
        (start / BLOCK..(start + page).div_ceil(BLOCK))
            .any(|block| committed.get(block) == Some(&true))
    };
    let pages = (0..BLOCKS * BLOCK).step_by(page).filter(is_needed).count();
    assert_eq!(buffer.held_bytes(), 4 * (pages * page) as u64);
    Ok(())
}

/// Uses two blocks in one way or another, which must be refused unless both are committed.
pub fn use_growable_on(a: &mut Actor, on: &ebbtide::Stream, captured: bool) -> Result<()> {
    let (x, way) = (a.rng.usize(..BLOCKS), a.rng.u8(..if captured { 2 } else { 4 }));
    let y = (x + a.rng.usize(1..3)) % BLOCKS;
    let Growable { buffer, committed } = or_skip!(any(&mut a.rng, &mut a.growables));
    let outcome = match (way, any(&mut a.rng, &mut a.host_buffers)) {
        (0, _) | (2.., None) => buffer.blocks_on(on, BLOCK, &[x], &[y]).map(drop),
        (1, _) => on.copy_blocks(buffer, BLOCK, &[(x, y)]),
        (2, Some(host)) => on.download_blocks(buffer, host, BLOCK, &[(x, x % 2), (y, 2)]).map(drop),
        (_, Some(host)) => on.upload_blocks(host, buffer, BLOCK, &[(x % 3, x), (2, y)]),
    };
    let is_refused = matches!(&outcome, Err(Error::Unavailable(why)) if why.contains("no memory"));
    match committed[x] && committed[y] {
        true => assert!(!is_refused, "committed blocks were refused"),
        false => assert!(captured || outcome.is_err(), "blocks with no memory were used"),
    }
    outcome
}

pub fn use_growable(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    use_growable_on(a, &on, false)
}

pub fn add_or_drop_host_buffer(a: &mut Actor) -> Result<()> {
    if a.host_buffers.len() > a.rng.usize(..3) {
        take(&mut a.rng, &mut a.host_buffers);
        return Ok(());
    }
    let len = 3 * BLOCK + words(a) / 8;
    let mut host = a.runtime.pinned(len)?;
    host.get_mut(..)?;
    a.host_buffers.push(host);
    Ok(())
}

pub fn swap(a: &mut Actor) -> Result<()> {
    let on = stream(a);
    let host = or_skip!(any(&mut a.rng, &mut a.host_buffers));
    let block = or_skip!(any(&mut a.rng, &mut a.blocks));
    let (at, end) = (a.rng.usize(..host.len()), block.buffer.len());
    let len = a.rng.usize(1..=end.min(host.len() - at));
    match a.rng.u8(..5) {
        0 => host.get(at..).map(drop),
        1 => host.get_mut(..at).map(drop),
        2 => {
            block.spoilt = false;
            on.upload_from(host, at, &mut block.buffer.slice_mut(end - len..)?)
        }
        _ => on.download(&block.buffer.slice(end - len..)?, host, at).map(drop),
    }
}
