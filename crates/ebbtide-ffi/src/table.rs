//! The blocks that C holds, by address, and running totals of them.

use ebbtide::{Buffer, plug_in};
use foldhash::HashMap;

/// The largest block that PyTorch's statistics call small.
const SMALL_BYTES: u64 = 1 << 20;

/// `ebbtide_tally`
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Tally {
    added: u64,
    removed: u64,
    peak: u64,
}

/// `ebbtide_tallies`: for all, small and large blocks, their number, bytes and requested bytes.
pub type Tallies = [Amounts; 3];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Amounts([Tally; 3]);

#[derive(Default)]
pub struct Table {
    buffers: HashMap<u64, Buffer<u8>>,
    pub tallies: Tallies,
}

impl Table {
    pub fn get(&self, address: u64) -> Option<&Buffer<u8>> {
        self.buffers.get(&address)
    }

    pub fn insert(&mut self, buffer: Buffer<u8>) {
        self.count(&buffer, |tally, amount| {
            tally.added = tally.added.wrapping_add(amount);
            tally.peak = tally.peak.max(tally.added.wrapping_sub(tally.removed));
        });
        self.buffers.insert(buffer.address(), buffer);
    }

    pub fn remove(&mut self, address: u64) -> Option<Buffer<u8>> {
        let buffer = self.buffers.remove(&address)?;
        self.count(&buffer, |tally, amount| tally.removed = tally.removed.wrapping_add(amount));
        Some(buffer)
    }

    pub fn reset_peaks(&mut self) {
        for tally in self.tallies.iter_mut().flat_map(|amounts| &mut amounts.0) {
            tally.peak = tally.added.wrapping_sub(tally.removed);
        }
    }

    #[inline]
    fn count(&mut self, buffer: &Buffer<u8>, change: impl Fn(&mut Tally, u64)) {
        let bytes = plug_in::block_bytes(buffer);
        for class in [0, if bytes <= SMALL_BYTES { 1 } else { 2 }] {
            let tallies = self.tallies[class].0.iter_mut();
            tallies.zip([1, bytes, buffer.len() as u64]).for_each(|(tally, by)| change(tally, by));
        }
    }
}
