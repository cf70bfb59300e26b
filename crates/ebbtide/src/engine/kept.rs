//! Streams that must not get their last fence yet, because a buffer has an open use on them.
//!
//! Such a use covers whatever the stream is given later. Once nobody can give it anything, the use
//! is closed and the stream let go, so a long-lived buffer does not keep every stream that used it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ebbtide_core::{BlockId, StreamId};

use super::{Engine, State, StreamState};

#[derive(Default)]
pub(super) struct KeptStreams {
    by_stream: BTreeMap<StreamId, (Arc<StreamState>, BTreeSet<BlockId>)>,
    by_block: BTreeMap<BlockId, Vec<StreamId>>,
}

impl KeptStreams {
    pub fn keep(&mut self, stream: &Arc<StreamState>, block: BlockId) {
        let kept =
            self.by_stream.entry(stream.id).or_insert_with(|| (stream.clone(), BTreeSet::new()));
        if kept.1.insert(block) {
            self.by_block.entry(block).or_default().push(stream.id);
        }
    }

    /// The streams that a dropped block kept. Drop them only once the lock has been let go.
    pub fn remove(&mut self, block: BlockId) -> Vec<Arc<StreamState>> {
        let streams = self.by_block.remove(&block).into_iter().flatten().filter_map(|id| {
            let (stream, blocks) = self.by_stream.get_mut(&id)?;
            blocks.remove(&block);
            match blocks.is_empty() {
                true => self.by_stream.remove(&id).map(|kept| kept.0),
                false => Some(stream.clone()),
            }
        });
        streams.collect()
    }
}

impl Engine {
    pub(super) fn let_go_of_finished_streams(&self) {
        let mut finished = Vec::new();
        let State { timeline, tracker, kept_streams: kept, .. } = &mut *self.state();
        kept.by_stream.retain(|&id, (stream, blocks)| {
            if Arc::strong_count(stream) > 1 || stream.is_reachable_from_outside() {
                return true;
            }
            for block in blocks.iter() {
                tracker.close_uses_on(*block, timeline.now(id));
                kept.by_block
                    .entry(*block)
                    .and_modify(|streams| streams.retain(|&other| other != id));
            }
            finished.push(stream.clone());
            false
        });
        // The guard was made after `finished`, and so is dropped before it.
    }
}
