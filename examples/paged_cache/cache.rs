//! A paged KV cache in one growable buffer, with a swap space on the host.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use ebbtide::{Error, GrowableBuffer, HostBuffer, Result, Stream};

pub const BLOCK_TOKENS: usize = 16;
/// Llama 3.2 1B keeps 32 KiB for each token.
pub const BLOCK_BYTES: usize = BLOCK_TOKENS << 15;
const BLOCK: usize = BLOCK_BYTES / size_of::<u32>();
const BLOCKS: usize = 1 << 15;
const HOST_BLOCKS: usize = 1 << 10;

/// Stands for the tokens up to a block's end. It is all that this example writes there.
pub type Key = u32;

pub struct Cache {
    memory: GrowableBuffer<u32>,
    host: HostBuffer<u32>,
    /// The lowest goes first, which keeps the blocks in use on few pages.
    free: BTreeSet<usize>,
    free_on_host: Vec<usize>,
    /// Each key's block and the sequences that use it.
    known: HashMap<Key, (usize, usize)>,
    /// Prefixes that no sequence uses, oldest first.
    idle: VecDeque<Key>,
    swapped: HashMap<Key, usize>,
    compute: Stream,
    copies: Stream,
}

fn elements(block: usize) -> Range<usize> {
    block * BLOCK..(block + 1) * BLOCK
}

impl Cache {
    pub fn new(compute: &Stream) -> Result<Self> {
        Ok(Self {
            memory: compute.growable(BLOCKS * BLOCK)?,
            host: compute.runtime().pinned(HOST_BLOCKS * BLOCK)?,
            free: (0..BLOCKS).collect(),
            free_on_host: (0..HOST_BLOCKS).rev().collect(),
            known: HashMap::new(),
            idle: VecDeque::new(),
            swapped: HashMap::new(),
            compute: compute.clone(),
            copies: compute.runtime().stream()?,
        })
    }

    pub fn bytes_in_use(&self) -> u64 {
        (self.known.len() * BLOCK_BYTES) as u64
    }

    /// Gives a sequence the key's block: shared, swapped in or computed. False if there is no room.
    pub fn take(&mut self, key: Key) -> Result<bool> {
        if let Some((_, users)) = self.known.get_mut(&key) {
            self.idle.retain(|&idle| idle != key);
            *users += 1;
            return Ok(true);
        }
        let Some(block) = self.commit_block()? else { return Ok(false) };
        self.known.insert(key, (block, 1));
        if let Some(slot) = self.swapped.remove(&key) {
            self.copies.upload_blocks(&self.host, &mut self.memory, BLOCK, &[(slot, block)])?;
            self.free_on_host.push(slot);
        } else {
            self.compute.fill(&mut self.memory.slice_mut(elements(block))?.slice_mut(..1)?, key)?;
        }
        Ok(true)
    }

    fn commit_block(&mut self) -> Result<Option<usize>> {
        while let Some(&block) = self.free.first() {
            // This may evict from the other cache, and waits for released pages if it must.
            match self.memory.commit(elements(block)) {
                Ok(()) => return Ok(self.free.pop_first()),
                Err(Error::OutOfMemory(_)) if self.evict()? => {}
                Err(Error::OutOfMemory(_)) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// One guard for the attention kernel. It waits for swaps of these blocks, and of no others.
    pub fn decode(&mut self, sequences: &[&[Key]]) -> Result<()> {
        let block = |key: &Key| self.known[key].0;
        let read: Vec<_> = sequences.iter().flat_map(|keys| *keys).map(block).collect();
        let newest: Vec<_> = sequences.iter().filter_map(|keys| keys.last()).map(block).collect();
        self.memory.blocks_on(&self.compute, BLOCK, &read, &newest).map(drop)
    }

    pub fn read(&self, key: Key) -> Result<Key> {
        let block = self.memory.slice(elements(self.known[&key].0))?;
        Ok(self.compute.read(&block.slice(..1)?)?[0])
    }

    /// A sequence has finished with a block. One that others may share stays until it is evicted.
    pub fn give_up(&mut self, key: Key, is_prefix: bool) -> Result<()> {
        let entry = self.known.entry(key).and_modify(|(_, users)| *users -= 1).or_default();
        match (entry.1, is_prefix) {
            (0, true) => self.idle.push_back(key),
            (0, false) => self.release(key)?,
            _ => {}
        }
        Ok(())
    }

    /// Moves a sequence's own blocks to the host. Those that do not fit will be computed again.
    pub fn swap_out(&mut self, keys: &[Key]) -> Result<()> {
        let mut pairs = Vec::new();
        for (&key, slot) in keys.iter().zip(std::iter::from_fn(|| self.free_on_host.pop())) {
            self.swapped.insert(key, slot);
            pairs.push((self.known[&key].0, slot));
        }
        self.copies.download_blocks(&self.memory, &mut self.host, BLOCK, &pairs)?;
        keys.iter().try_for_each(|&key| self.release(key))
    }

    pub fn evict(&mut self) -> Result<bool> {
        self.idle.pop_front().map_or(Ok(false), |key| self.release(key).map(|()| true))
    }

    /// The host does not wait: the page goes back once the copies and kernels on it have finished.
    fn release(&mut self, key: Key) -> Result<()> {
        let Some((block, _)) = self.known.remove(&key) else { return Ok(()) };
        self.free.insert(block);
        self.memory.release(elements(block))
    }
}
