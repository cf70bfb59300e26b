//! Points in a stream's order, and vector clocks over them.

/// A dense index of a stream. It is reused once the host has seen the old stream drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub(crate) u32);

impl StreamId {
    /// The index, for tables kept beside the timeline.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The work that a stream was given before its fence number `epoch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The stream.
    pub stream: StreamId,
    /// Fences are numbered from 1, so epoch 0 stands for no work at all.
    pub epoch: u64,
}

/// For each stream, the last fence that the clock's owner is ordered after.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    #[inline]
    pub fn get(&self, stream: StreamId) -> u64 {
        self.0.get(stream.index()).copied().unwrap_or(0)
    }

    #[inline]
    pub fn covers(&self, stamp: Stamp) -> bool {
        self.get(stamp.stream) >= stamp.epoch
    }

    pub fn advance(&mut self, stamp: Stamp) {
        self.widen(stamp.stream.index() + 1);
        let epoch = &mut self.0[stamp.stream.index()];
        *epoch = stamp.epoch.max(*epoch);
    }

    pub fn merge(&mut self, other: &Self) {
        self.widen(other.0.len());
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = (*ours).max(*theirs);
        }
    }

    /// Keeps its storage, so that pooled fences allocate nothing.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        (0..).map(StreamId).zip(&self.0).map(|(stream, &epoch)| Stamp { stream, epoch })
    }

    fn widen(&mut self, len: usize) {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
    }
}
