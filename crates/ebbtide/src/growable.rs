//! Giving a growable buffer memory by range, and taking it away.

use std::ops::RangeBounds;

use crate::engine::Scope;
use crate::eviction::if_it_fits;
use crate::{Buffer, Element, GrowableBuffer, Readable, Result, Stream};

impl Stream {
    /// Reserves addresses for `len` elements, and no memory. A runtime has addresses for sixteen
    /// times its device.
    #[track_caller]
    pub fn growable<T: Element>(&self, len: usize) -> Result<GrowableBuffer<T>> {
        Ok(GrowableBuffer(Buffer::new(self.inner.reserve_addresses::<T>(len)?, len)))
    }
}

impl<T: Element> GrowableBuffer<T> {
    /// Gives a range memory, which every stream can use at once. Elements that were committed keep
    /// their contents, and the others' are unspecified. If it fails, nothing has changed.
    ///
    /// Like an allocation, it may call the runtime's evictors. When memory has run out, it waits on
    /// the host for work that holds some back, though never for a send or a receive.
    pub fn commit(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        self.0.stream().inner.commit(self.slice(range)?.as_slice())
    }

    /// As [`GrowableBuffer::commit`] in the manner of [`Stream::try_alloc`]. Says whether it fitted.
    pub fn try_commit(&mut self, range: impl RangeBounds<usize>) -> Result<bool> {
        let _scope = Scope::trying();
        if_it_fits(self.commit(range)).map(|done| done.is_some())
    }

    /// Takes a range's memory away, and does not wait for the work that uses it.
    ///
    /// A page with no committed element goes back to the driver once that work has finished: at a
    /// later commit, release, synchronisation or trim, or when anything else needs the room. A
    /// request that would otherwise fail waits on the host for that work.
    pub fn release(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        self.0.stream().inner.release(self.slice(range)?.as_slice())
    }

    /// The size of its pages: the `page_size` setting, or else the device's smallest.
    pub fn page_bytes(&self) -> u64 {
        self.0.stream().engine().region_bytes(self.view().storage.block).0
    }

    /// The bytes of the pages that its committed elements lie in.
    pub fn held_bytes(&self) -> u64 {
        self.0.stream().engine().region_bytes(self.view().storage.block).1
    }
}
