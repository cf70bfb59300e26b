//! Tracked use of a buffer on a stream.

use std::fmt;
use std::time::{Duration, Instant};

use ebbtide_core::{BlockId, Span};

use crate::backend::AccessKind;
use crate::buffer::Storage;
use crate::runtime::{State, StateGuard};
use crate::{Element, Error, Result, Stream, View};

/// How long a launch and another thread's access to the same buffer wait for each other.
const CONTENTION_PATIENCE: Duration = Duration::from_secs(1);

/// What a piece of work does with a block.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub block: BlockId,
    pub kind: AccessKind,
    /// The work needs what the block held before.
    pub reads: bool,
    /// The bytes that it writes with no regard to what they held.
    pub replaces: Option<u64>,
}

impl Operand {
    /// Work that may leave any part of the block as it was, and that a failed result does not stop.
    pub fn touching(block: BlockId) -> Self {
        Self { block, kind: AccessKind::Write, reads: false, replaces: None }
    }
}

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
        self.storage.keep_alive(self.stream);
        self.span = self.span.and(Some(Span::Open));
        self.address
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        if let Some(span) = self.span {
            let heap = &mut self.stream.shared().state().heap;
            let Operand { block, kind, replaces, .. } = self.operand;
            if let Some((bytes, from_host)) = replaces.zip(self.queued_from_host) {
                heap.overwrite(block, bytes, from_host);
            }
            heap.end_access(block, self.stream.inner.id, kind, span);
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
        stream.shared().backend.announce(stream.raw(), self.address(), self.bytes(), kind);
        Ok(access.queued(false))
    }

    pub(crate) fn operand(self, kind: AccessKind) -> Operand {
        let (block, reads) = (self.storage.block, kind == AccessKind::Read);
        Operand { block, kind, reads, replaces: (!reads).then(|| self.bytes()) }
    }

    /// The caller holds the borrow that `kind` needs.
    pub(crate) fn access(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        let (storage, operand) = (self.storage, self.operand(kind));
        stream.runtime().check_owns(storage.stream.runtime(), "buffer")?;
        let span = match stream.current_capture()? {
            Some(capture) => capture.note_use(operand).map(|()| None)?,
            None => stream.begin_accesses(&[operand]).map(|_| Some(Span::Queued))?,
        };
        let address = self.address();
        Ok(Access { address, storage, stream, operand, span, queued_from_host: None })
    }

    pub(crate) fn keep_until_drop(self, stream: &Stream) -> Result<()> {
        stream.runtime().check_owns(self.storage.stream.runtime(), "buffer")?;
        let block = self.storage.block;
        match stream.current_capture()? {
            Some(capture) => capture.note_use(Operand::touching(block)),
            // The buffer's own stream counts as using it anyway, under either identity.
            None if stream.raw() == self.storage.stream.raw()
                && self.storage.stream.is_for_untracked_use() =>
            {
                Ok(())
            }
            None => {
                self.storage.keep_alive(stream);
                Ok(stream.shared().state().heap.keep_until_drop(block, stream.inner.id)?)
            }
        }
    }

    /// Fails if the contents are the result of a collective that did not succeed.
    pub(crate) fn check_producer(self) -> Result<()> {
        let shared = self.storage.stream.shared();
        if !shared.has_failures() {
            return Ok(());
        }
        let State { heap, failures, .. } = &mut *shared.state();
        failures.check_contents(heap, self.storage.block)
    }
}

impl Stream {
    /// Orders this stream after the blocks' conflicting uses, and begins all the accesses or none.
    pub(crate) fn begin_accesses(&self, operands: &[Operand]) -> Result<StateGuard<'_, State>> {
        let (stream, mut contended_since) = (self.inner.id, None);
        loop {
            let mut state = self.shared().state();
            let State { heap, failures, .. } = &mut *state;
            if heap.timeline.is_capturing(stream) {
                return Err(crate::graph::captured_elsewhere());
            }
            let mut conflicts = operands.iter().map(|o| heap.conflict(o.block, stream, o.kind));
            let conflict = conflicts.find_map(Result::transpose).transpose();
            if let Some(stamp) = conflict.map_err(|refusal| failures.explain(refusal))? {
                drop(state);
                self.order_after(stamp)?;
            } else if operands.iter().any(|o| heap.is_contended(o.block, o.kind)) {
                drop(state);
                if contended_since.get_or_insert_with(Instant::now).elapsed() > CONTENTION_PATIENCE
                {
                    let message = "a graph's launch and another access want one buffer at once";
                    return Err(Error::Unavailable(message.into()));
                }
                std::thread::sleep(Duration::from_micros(20));
            } else {
                failures.check_accesses(heap, operands, stream)?;
                operands.iter().for_each(|o| heap.begin_access(o.block, stream, o.kind));
                return Ok(state);
            }
        }
    }
}
