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

/// Permission for work on one stream to use a buffer. Keep it until that work has been queued.
///
/// A reference to it is a cudarc kernel argument. On the simulator, taking the guards is the kernel.
#[must_use = "the use is tracked only while this lives"]
pub struct Access<'a> {
    pub(crate) address: u64,
    storage: &'a Storage,
    stream: &'a Stream,
    kind: AccessKind,
    /// `None` in a capture, where each launch is tracked instead.
    span: Option<Span>,
}

impl Access<'_> {
    /// The device address; on the host backend, a pointer.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The block and the kind of access, unless it is being captured.
    pub(crate) fn tracked(&self) -> Option<(BlockId, AccessKind)> {
        self.span.map(|_| (self.storage.block, self.kind))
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
            heap.end_access(self.storage.block, self.stream.inner.id, self.kind, span);
        }
    }
}

impl fmt::Debug for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Access({:?} of {:#x} on {:?})", self.kind, self.address, self.stream)
    }
}

impl<'a, T: Element> View<'a, T> {
    /// An access for work that the application queues itself.
    pub(crate) fn announced(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        let access = self.access(stream, kind)?;
        stream.shared().backend.announce(stream.raw(), self.address(), self.bytes(), kind);
        Ok(access)
    }

    /// The caller holds the borrow that `kind` needs.
    pub(crate) fn access(self, stream: &'a Stream, kind: AccessKind) -> Result<Access<'a>> {
        let storage = self.storage;
        stream.runtime().check_owns(storage.stream.runtime(), "buffer")?;
        let span = match stream.current_capture()? {
            Some(capture) => capture.note_use(storage.block, kind).map(|()| None)?,
            None => {
                let heap = &mut stream.begin_accesses(&[(storage.block, kind)])?.heap;
                if kind == AccessKind::Write {
                    heap.overwrite(storage.block, self.bytes());
                }
                Some(Span::Queued)
            }
        };
        Ok(Access { address: self.address(), storage, stream, kind, span })
    }

    pub(crate) fn keep_until_drop(self, stream: &Stream) -> Result<()> {
        stream.runtime().check_owns(self.storage.stream.runtime(), "buffer")?;
        let block = self.storage.block;
        match stream.current_capture()? {
            Some(capture) => capture.note_use(block, AccessKind::Write),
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
        let state = shared.state();
        state.failures.check_contents(&state.heap, self.storage.block)
    }
}

impl Stream {
    /// Orders this stream after the blocks' conflicting uses, and begins all the accesses or none.
    pub(crate) fn begin_accesses(
        &self,
        blocks: &[(BlockId, AccessKind)],
    ) -> Result<StateGuard<'_, State>> {
        let (stream, mut contended_since) = (self.inner.id, None);
        loop {
            let mut state = self.shared().state();
            let State { heap, failures, .. } = &mut *state;
            if heap.timeline.is_capturing(stream) {
                return Err(crate::graph::captured_elsewhere());
            }
            let mut conflicts =
                blocks.iter().map(|&(block, kind)| heap.conflict(block, stream, kind));
            if let Some(stamp) = conflicts.find_map(Result::transpose).transpose()? {
                drop(state);
                self.order_after(stamp)?;
            } else if blocks.iter().any(|&(block, kind)| heap.is_contended(block, kind)) {
                drop(state);
                if contended_since.get_or_insert_with(Instant::now).elapsed() > CONTENTION_PATIENCE
                {
                    let message = "a graph's launch and another access want one buffer at once";
                    return Err(Error::Unavailable(message.into()));
                }
                std::thread::sleep(Duration::from_micros(20));
            } else {
                blocks
                    .iter()
                    .try_for_each(|&access| failures.check_access(heap, access, stream))?;
                blocks.iter().for_each(|&(block, kind)| heap.begin_access(block, stream, kind));
                return Ok(state);
            }
        }
    }
}
