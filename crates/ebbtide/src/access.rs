//! Tracked use of a buffer on a stream.

use std::fmt;

use ebbtide_core::Span;

use crate::backend::AccessKind;
use crate::engine::{Operand, Storage};
use crate::{Element, Result, Stream, View};

/// Permission for work on one stream to use a buffer. Keep it until that work has been queued.
///
/// A reference to it is a cudarc kernel argument. On the simulator, taking the guards is the kernel.
#[must_use = "the use is tracked only while this lives"]
pub struct Access<'a> {
    pub(crate) address: u64,
    storage: &'a Storage,
    stream: &'a Stream,
    operand: Operand,
    /// `None` in a capture, where each launch is tracked instead.
    span: Option<Span>,
    /// Once the work is queued: whether its bytes come from the host.
    queued_from_host: Option<bool>,
}

impl Access<'_> {
    /// The device address; on the host backend, a pointer.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Says that the write is queued, so that it counts as replacing what was there.
    pub(crate) fn queued(mut self, from_host: bool) -> Self {
        self.queued_from_host = Some(from_host);
        self
    }

    /// Ends the guard before its work is queued, and leaves the use open instead.
    pub(crate) fn leave_open(mut self) -> u64 {
        self.storage.keep_alive(&self.stream.inner);
        self.span = self.span.and(Some(Span::Open));
        self.address
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        if let Some(span) = self.span {
            self.stream.inner.end_access(self.operand, span, self.queued_from_host);
        }
    }
}

impl fmt::Debug for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Access({:?} of {:#x} on {:?})", self.operand.kind, self.address, self.stream)
    }
}

impl<'a, T: Element> View<'a, T> {
    /// An access for work that the application queues itself.
    pub(crate) fn announced(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        let access = self.access(stream, kind)?;
        stream.engine().backend.announce(stream.inner.raw, self.address(), self.bytes(), kind);
        Ok(access.queued(false))
    }

    pub(crate) fn operand(self, kind: AccessKind) -> Operand {
        let (block, reads) = (self.storage.block, kind == AccessKind::Read);
        Operand { block, kind, reads, replaces: (!reads).then(|| self.bytes()) }
    }

    /// The caller holds the borrow that `kind` needs.
    pub(crate) fn access(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        let (storage, operand) = (self.storage, self.operand(kind));
        stream.engine().check_owns(self.home().engine(), "buffer")?;
        let span = stream.inner.begin_access(operand)?;
        let address = self.address();
        Ok(Access { address, storage, stream, operand, span, queued_from_host: None })
    }
}
