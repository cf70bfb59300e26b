//! Points in a stream's order, and vector clocks over them.

/// A dense index of a stream. It is reused once the host has seen the old stream drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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

impl Stamp {
    /// `other` if it is later work on the same stream.
    pub fn or_later(self, other: Self) -> Self {
        if other.stream == self.stream && other.epoch > self.epoch { other } else { self }
    }
}

/// The latest work on each of some streams. Its size follows those streams, not all that exist.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<Stamp>);

impl Clock {
    #[inline]
    pub fn get(&self, stream: StreamId) -> u64 {
        self.place(stream).map_or(0, |place| self.0[place].epoch)
    }

    #[inline]
    pub fn covers(&self, stamp: Stamp) -> bool {
        self.get(stamp.stream) >= stamp.epoch
    }

    #[inline]
    pub fn advance(&mut self, stamp: Stamp) {
        match self.place(stamp.stream) {
            Ok(place) => self.0[place].epoch = stamp.epoch.max(self.0[place].epoch),
            Err(place) => self.0.insert(place, stamp),
        }
    }

    /// Keeps its storage, so that pooled fences allocate nothing.
    pub fn copy_from(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }

    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(Stamp) -> bool) {
        self.0.retain(|&stamp| keep(stamp));
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.0.iter().copied()
    }

    #[inline]
    fn place(&self, stream: StreamId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&stream, |stamp| stamp.stream)
    }
}

impl Extend<Stamp> for Clock {
    fn extend<I: IntoIterator<Item = Stamp>>(&mut self, work: I) {
        work.into_iter().for_each(|stamp| self.advance(stamp));
    }
}
