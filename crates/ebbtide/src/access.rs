//! Tracked use of buffers on a stream.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_core::{Slice, Span};

use crate::backend::AccessKind;
use crate::engine::{Begun, Operand, Queued};
use crate::{Element, Error, Readable, Result, Stream, View, ViewMut};

/// Permission for work on one stream to use a buffer. Keep it until that work has been queued.
///
/// A reference to it is a cudarc kernel argument. On the simulator, taking the guards is the kernel.
#[must_use = "the use is tracked only while this lives"]
pub struct Access<'a> {
    address: u64,
    address_taken: AtomicBool,
    stream: &'a Stream,
    operands: Operands,
    begun: Begun,
    span: Span,
    queued: Queued,
}

/// Most accesses have one, which must not cost an allocation.
pub(crate) enum Operands {
    One(Operand),
    Several(Vec<Operand>),
}

impl Operands {
    #[inline]
    fn as_slice(&self) -> &[Operand] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Several(all) => all,
        }
    }
}

impl<'a> Access<'a> {
    /// The caller holds the borrows that the operands need, and they are the stream's runtime's.
    #[inline(always)]
    pub(crate) fn begin(stream: &'a Stream, address: u64, operands: Operands) -> Result<Self> {
        let begun = stream.inner.begin_access(operands.as_slice())?;
        let (address_taken, span, queued) = (false.into(), Span::Queued, Queued::Perhaps);
        Ok(Self { address, address_taken, stream, operands, begun, span, queued })
    }

    /// The device address; on the host backend, a pointer.
    pub fn address(&self) -> u64 {
        *self.take_address()
    }

    pub(crate) fn take_address(&self) -> &u64 {
        self.address_taken.store(true, Relaxed);
        &self.address
    }

    /// Says that the work is queued, so that what it writes counts as replacing what was there.
    #[inline(always)]
    pub(crate) fn queued(mut self, how: Queued) -> Self {
        self.queued = how;
        self
    }

    /// Ends an access whose work is these copies, now queued.
    pub(crate) fn copied(self, copies: &[(Slice, Slice)]) {
        if let Begun::Running = self.begun {
            self.stream.engine().note_copies(copies);
        }
    }

    /// For work that the application queues itself.
    #[inline(always)]
    fn announced(self) -> Self {
        let (backend, stream) = (&self.stream.engine().backend, self.stream.inner.raw);
        for &Operand { slice, kind, .. } in self.operands.as_slice() {
            backend.announce(stream, slice.start, slice.end - slice.start, kind);
        }
        self.queued(Queued::Unlikely)
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        let is_likely = self.queued == Queued::Unlikely && *self.address_taken.get_mut();
        let queued = if is_likely { Queued::FromDevice } else { self.queued };
        self.stream.inner.end_access(&self.begun, self.operands.as_slice(), self.span, queued);
    }
}

impl fmt::Debug for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.operands.as_slice().iter().map(|operand| operand.kind).max();
        let kind = kind.unwrap_or(AccessKind::Read);
        write!(f, "Access({kind:?} of {:#x} on {:?})", self.address, self.stream)
    }
}

impl<'a, T: Element> View<'a, T> {
    /// An access for work that the application queues itself.
    #[inline(always)]
    pub(crate) fn announced(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        self.access(stream, kind).map(Access::announced)
    }

    /// As [`View::announced`], where nobody will say when the work has been queued.
    pub(crate) fn leave_open(self, stream: &'a Stream, kind: AccessKind) -> Result<u64> {
        let mut access = self.announced(stream, kind)?;
        self.storage.keep_alive(&stream.inner);
        access.span = Span::Open;
        Ok(access.address())
    }

    pub(crate) fn as_slice(self) -> Slice {
        Slice::new(self.storage.block, self.address()..self.address() + self.bytes())
    }

    pub(crate) fn operand(self, kind: AccessKind) -> Operand {
        Operand::new(self.as_slice(), kind)
    }

    /// The caller holds the borrow that `kind` needs.
    #[inline(always)]
    pub(crate) fn access(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        stream.engine().check_owns(self.home().engine(), "buffer")?;
        Access::begin(stream, self.address(), Operands::One(self.operand(kind)))
    }

    /// The caller holds an exclusive borrow.
    pub(crate) fn blocks_on(
        self,
        stream: &'a Stream,
        block_len: usize,
        [read, updated]: [&[usize]; 2],
    ) -> Result<Access<'a>> {
        stream.engine().check_owns(self.home().engine(), "buffer")?;
        let mut operands = Vec::new();
        for (blocks, kind) in [(read, AccessKind::Read), (updated, AccessKind::Write)] {
            let mut blocks = blocks.to_vec();
            blocks.sort_unstable();
            for run in blocks.chunk_by(|below, above| above - below <= 1) {
                let addresses = Blocks::of::<T>(self.as_slice(), block_len);
                let slice = addresses.run(run[0], run[run.len() - 1])?;
                operands.push(Operand { kind, ..Operand::new(slice, AccessKind::Read) });
            }
        }
        Access::begin(stream, self.address(), Operands::Several(operands)).map(Access::announced)
    }
}

/// Memory as numbered blocks of one size.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub all: Slice,
    bytes: u64,
}

impl Blocks {
    pub fn of<T>(all: Slice, block_len: usize) -> Self {
        Self { all, bytes: (block_len as u64).saturating_mul(size_of::<T>() as u64) }
    }

    /// From the start of one block to the end of the same or a later one.
    pub fn run(self, first: usize, last: usize) -> Result<Slice> {
        let count = (self.all.end - self.all.start).checked_div(self.bytes);
        let count =
            count.ok_or_else(|| Error::InvalidArgument("a block's length is zero".into()))?;
        if last as u64 >= count {
            let message = format!("there is no block {last} in a buffer of {count} blocks");
            return Err(Error::InvalidArgument(message));
        }
        let at = |block: usize| self.all.start + block as u64 * self.bytes;
        Ok(Slice::new(self.all.block, at(first)..at(last + 1)))
    }
}

impl Stream {
    /// One guard for a kernel that reads some parts and updates others in place, such as those that
    /// [`Buffer::into_parts`](crate::Buffer::into_parts) gives. It is as
    /// [`Buffer::blocks_on`](crate::Buffer::blocks_on), and its address is that of the allocation
    /// that the first part was cut from.
    pub fn access<'a, T: Element>(
        &'a self,
        read: impl IntoIterator<Item = View<'a, T>>,
        updated: impl IntoIterator<Item = ViewMut<'a, T>>,
    ) -> Result<Access<'a>> {
        let mut operands = Vec::new();
        let mut add = |part: View<'_, T>, kind| {
            operands.push(Operand { kind, ..part.operand(AccessKind::Read) });
            self.engine().check_owns(part.home().engine(), "buffer")
        };
        read.into_iter().try_for_each(|part| add(part, AccessKind::Read))?;
        updated.into_iter().try_for_each(|part| add(part.view(), AccessKind::Write))?;
        let address =
            operands.first().map_or(0, |first| self.engine().base_address(first.slice.block));
        Access::begin(self, address, Operands::Several(operands)).map(Access::announced)
    }
}
