//! The ownership of a block, whose end is the whole of a free.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_core::{BlockId, Slice};

use super::{State, StreamState};

/// A block, and the stream that allocated it.
///
/// All of a stream's buffers share one reference to it, which the first takes and the last gives
/// up. They are counted under the allocator's lock, which saves an atomic operation on each.
pub(crate) struct Storage {
    stream: ManuallyDrop<Arc<StreamState>>,
    pub block: BlockId,
    /// Whether the block may have an entry in `State::kept_streams` or `State::further_owners`.
    entangled: AtomicBool,
    /// Its addresses, if others own the rest. Boxed, so that whole buffers stay small.
    part: Option<Box<Range<u64>>>,
}

/// A block that is counted among its stream's buffers, and must become a [`Storage`].
#[must_use]
pub(super) struct Counted(BlockId);

impl Storage {
    /// `state` is that of the stream's engine.
    #[inline]
    pub(super) fn count(state: &mut State, stream: &Arc<StreamState>, block: BlockId) -> Counted {
        let buffers = &mut state.streams[stream.id.index()].buffers;
        if *buffers == 0 {
            std::mem::forget(stream.clone());
        }
        *buffers += 1;
        Counted(block)
    }

    /// `stream` is the one that the block was counted for.
    #[inline]
    pub(super) fn new(stream: &Arc<StreamState>, Counted(block): Counted) -> Self {
        Self {
            // SAFETY: the shared reference keeps the stream alive while this copy is counted, and
            // only the last copy is ever dropped.
            stream: ManuallyDrop::new(unsafe { std::ptr::read(stream) }),
            block,
            entangled: false.into(),
            part: None,
        }
    }

    #[inline]
    pub fn stream(&self) -> &Arc<StreamState> {
        &self.stream
    }

    /// Owners of these ranges, which take over its uses. The block is freed with the last of them.
    pub fn cut(mut self, ranges: impl Iterator<Item = Range<u64>>) -> Vec<Self> {
        (self.entangled, self.part) = (true.into(), None);
        let mut state = self.stream.engine.state();
        let parts = ranges.map(|range| {
            *state.further_owners.entry(self.block).or_default() += 1;
            let mut part =
                Self::new(&self.stream, Self::count(&mut state, &self.stream, self.block));
            (part.entangled, part.part) = (true.into(), Some(Box::new(range)));
            part
        });
        parts.collect()
    }

    /// Where receives go unseen, a later fence could end up behind one. If this fails, there will
    /// be a later one all the same.
    #[cold]
    fn fence_kept_streams(kept_streams: Vec<Arc<StreamState>>, is_untracked: bool) {
        for user in kept_streams.iter().filter(|_| is_untracked) {
            let _ = user.engine.fence_now(user.id);
        }
    }

    /// Keeps a stream from ending, and so from getting its last fence, before the block is dropped.
    pub fn keep_alive(&self, user: &Arc<StreamState>) {
        if user.id == self.stream.id {
            return;
        }
        self.entangled.store(true, Relaxed);
        self.stream.engine.state().kept_streams.keep(user, self.block);
    }
}

impl State {
    /// Counts one of a block's owners out, unless it is the last.
    #[cold]
    fn is_last_owner(&mut self, block: BlockId) -> bool {
        let Some(further) = self.further_owners.remove(&block) else { return true };
        self.further_owners.extend((further > 1).then_some((block, further - 1)));
        false
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        let entangled = *self.entangled.get_mut();
        let mut state = self.stream.engine.state();
        let is_owner = !entangled || state.is_last_owner(self.block);
        let State { heap, timeline, tracker, .. } = &mut *state;
        if is_owner {
            heap.free(timeline, tracker, self.block, self.stream.id);
        } else if let Some(part) = self.part.take() {
            heap.drop_part(timeline, tracker, Slice::new(self.block, *part), self.stream.id);
        }
        let kept = (entangled && is_owner)
            .then(|| (state.kept_streams.remove(self.block), self.stream.is_for_untracked_use()));
        let buffers = &mut state.streams[self.stream.id.index()].buffers;
        *buffers -= 1;
        let last = *buffers == 0;
        // Unless this is the last, another thread can free the stream from here on.
        drop(state);
        if let Some((kept_streams, is_untracked)) = kept {
            Self::fence_kept_streams(kept_streams, is_untracked);
        }
        if last {
            // SAFETY: this gives up the shared reference, which no other copy is left to use. A
            // buffer made from now on takes a new one, through a handle of its own.
            unsafe { ManuallyDrop::drop(&mut self.stream) };
        }
    }
}
