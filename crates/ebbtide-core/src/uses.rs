//! A block's last use on each stream.

use crate::clock::{Stamp, StreamId};
use crate::timeline::Timeline;

/// Whether work reads a block or may change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessKind {
    /// Reads may overlap one another.
    Read,
    /// A write follows every earlier use.
    Write,
}

/// How much of a stream's work a use may be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// What has been queued so far.
    Queued,
    /// Work is about to be queued and nobody will say when: everything up to the next
    /// conflicting use, by which time the borrow has ended.
    Open,
}

#[derive(Clone, Copy, Debug)]
struct Use {
    stream: StreamId,
    wrote: u64,
    touched: u64,
    open: Option<AccessKind>,
    /// In use until the block is dropped, whatever other streams do in between.
    until_drop: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Uses {
    by_stream: Vec<Use>,
    /// Reads and writes that have begun and not ended.
    in_progress: [u32; 2],
    /// The last write replaced all of the block with bytes that the host gave.
    pub from_host: bool,
}

impl Uses {
    #[inline]
    pub fn clear(&mut self) {
        self.by_stream.clear();
        (self.in_progress, self.from_host) = ([0; 2], false);
    }

    pub fn is_empty(&self) -> bool {
        self.by_stream.is_empty()
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.by_stream.iter().map(|used| Stamp { stream: used.stream, epoch: used.touched })
    }

    pub fn note(&mut self, stamp: Stamp, kind: AccessKind, span: Span) {
        let used = self.entry(stamp.stream);
        used.touched = used.touched.max(stamp.epoch);
        if kind == AccessKind::Write {
            used.wrote = used.wrote.max(stamp.epoch);
        }
        if span == Span::Open {
            used.open = used.open.max(Some(kind));
        }
    }

    pub fn in_progress(&mut self, kind: AccessKind) -> &mut u32 {
        &mut self.in_progress[kind as usize]
    }

    pub fn clashes_with(&self, kind: AccessKind) -> bool {
        let [reads, writes] = self.in_progress;
        writes > 0 || (kind == AccessKind::Write && reads > 0)
    }

    pub fn writes(&self) -> impl Iterator<Item = Stamp> + '_ {
        let writers = self.by_stream.iter().filter(|used| used.wrote > 0);
        writers.map(|used| Stamp { stream: used.stream, epoch: used.wrote })
    }

    pub fn keep_until_drop(&mut self, stream: StreamId) {
        self.entry(stream).until_drop = true;
    }

    /// An earlier use that `stream` must still be ordered after before this access.
    pub fn conflict(
        &mut self,
        timeline: &Timeline,
        stream: StreamId,
        kind: AccessKind,
    ) -> Option<Stamp> {
        self.by_stream.iter_mut().filter(|used| used.stream != stream).find_map(|used| {
            let now = timeline.now(used.stream).epoch;
            if used.open == Some(AccessKind::Write) {
                // An open read may hide behind the write, and its borrow may still be running.
                (used.wrote, used.open) = (now, Some(AccessKind::Read));
            }
            let epoch = match kind {
                AccessKind::Read => used.wrote,
                AccessKind::Write => {
                    if used.open.take().is_some() {
                        used.touched = now;
                    }
                    used.touched
                }
            };
            let stamp = Stamp { stream: used.stream, epoch };
            (!timeline.ordered(Some(stream), stamp)).then_some(stamp)
        })
    }

    /// A write on `stream` follows all earlier uses, so from then on it stands for them.
    pub fn supersede(&mut self, stream: StreamId) {
        self.by_stream.retain(|used| used.stream == stream || used.until_drop);
        self.by_stream.iter_mut().for_each(|used| used.wrote = 0);
        self.from_host = false;
    }

    /// The block is being dropped: whatever was open ends now.
    pub fn close(&mut self, timeline: &Timeline) {
        for used in &mut self.by_stream {
            if used.open.take().is_some() | std::mem::take(&mut used.until_drop) {
                used.touched = timeline.now(used.stream).epoch;
            }
        }
    }

    fn entry(&mut self, stream: StreamId) -> &mut Use {
        let index =
            self.by_stream.iter().position(|used| used.stream == stream).unwrap_or_else(|| {
                self.by_stream.push(Use {
                    stream,
                    wrote: 0,
                    touched: 0,
                    open: None,
                    until_drop: false,
                });
                self.by_stream.len() - 1
            });
        &mut self.by_stream[index]
    }
}
