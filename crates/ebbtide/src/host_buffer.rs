//! Pinned host memory, which copies reach without the host waiting.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use ebbtide_core::Slice;

use crate::backend::AccessKind;
use crate::buffer::within;
use crate::engine::PinnedBlock;
use crate::{Element, Result, Runtime};

/// Pinned host memory for a number of elements. Its copies are tracked by range, as a
/// [`Buffer`](crate::Buffer)'s uses are, and it too can be dropped at any time.
///
/// Copy it with [`Stream::upload_from`](crate::Stream::upload_from) and its like. cudarc's copies of
/// a pinned slice return before they have run, and are not tracked: wait for one before its borrow
/// ends. Other GPUs may be unable to reach the memory.
///
/// ```
/// let runtime = ebbtide::Runtime::builder().open()?;
/// let stream = runtime.stream()?;
/// let mut host = runtime.pinned::<u32>(4)?;
/// let landed = stream.download(&stream.upload(&[5u32, 6])?, &mut host, 1)?;
/// landed.synchronize()?; // or `landed.await?`
/// assert_eq!(host.get(1..3)?, [5, 6]);
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub struct HostBuffer<T> {
    pub(crate) block: PinnedBlock,
    len: usize,
    _element: PhantomData<T>,
}

impl Runtime {
    /// Allocates `len` elements of pinned host memory, with unspecified contents.
    ///
    /// The memory is pooled under the `host_limit` setting. It goes back to the driver at a trim, or
    /// at that limit, where the host may also wait for dropped buffers' copies. A driver older than
    /// CUDA 13 takes it back only once the whole device is idle, and holds up other threads until then.
    #[track_caller]
    pub fn pinned<T: Element>(&self, len: usize) -> Result<HostBuffer<T>> {
        Ok(HostBuffer { block: self.engine.allocate_pinned::<T>(len)?, len, _element: PhantomData })
    }
}

impl<T: Element> HostBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A range of the elements. It waits for the downloads into that range, at most for the
    /// `deadline` setting, and fails if they may bring the result of a failed collective.
    pub fn get(&self, range: impl RangeBounds<usize>) -> Result<&[T]> {
        let (first, len) = self.settled(range, AccessKind::Read)?;
        // SAFETY: the range is aligned, initialised memory of ours, and any bytes are a `T`. No copy
        // is writing it, and none can begin while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(first, len) })
    }

    /// As [`HostBuffer::get`], to change. It also waits for the uploads from that range.
    pub fn get_mut(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [T]> {
        let (first, len) = self.settled(range, AccessKind::Write)?;
        // SAFETY: as above, and no copy is reading it either.
        Ok(unsafe { std::slice::from_raw_parts_mut(first, len) })
    }

    fn settled(&self, range: impl RangeBounds<usize>, kind: AccessKind) -> Result<(*mut T, usize)> {
        let slice = self.slice(range)?;
        self.block.engine.await_copies(slice, kind)?;
        Ok((slice.start as *mut T, (slice.end - slice.start) as usize / size_of::<T>()))
    }

    pub(crate) fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice> {
        let range = within(range, self.len)?;
        let at = |index| self.block.address + (index * size_of::<T>()) as u64;
        Ok(Slice::new(self.block.block, at(range.start)..at(range.end)))
    }
}

impl<T: Element> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer([{}; {}] at {:#x})", T::DTYPE.name(), self.len, self.block.address)
    }
}
