//! Lists of allocator calls, in the form that every allocator's timed loop reads.

/// What an [`Operation`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Allocates `bytes` on `stream` and keeps the block in `slot`.
    Allocate,
    /// Frees the block in `slot`, which has `bytes` and was last used on `stream`.
    Free,
    /// Orders `stream` after `previous_stream`, and uses the block in `slot` there.
    HandOver,
}

/// One call. `peers/peer.hpp` declares the same layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Operation {
    pub(crate) bytes: u64,
    pub(crate) slot: u32,
    pub(crate) kind: Kind,
    pub(crate) stream: u8,
    pub(crate) previous_stream: u8,
}

/// What one thread does. Only a [`Recorder`] makes one, so no slot is freed while it is empty.
#[derive(Debug)]
pub struct Script {
    /// Played once, before the clock starts.
    pub(crate) setup: Vec<Operation>,
    /// The timed part. It frees all that it allocates, so it can be repeated.
    pub(crate) pass: Vec<Operation>,
    /// Frees what `setup` left.
    pub(crate) teardown: Vec<Operation>,
    pub(crate) slots: usize,
    pub(crate) streams: usize,
    pub(crate) peak_live_bytes: u64,
}

/// A block that a [`Recorder`] has allocated and not yet freed.
#[derive(Debug)]
pub struct Block {
    bytes: u64,
    slot: u32,
    stream: u8,
}

/// Writes a [`Script`]. Slots are reused, so that the table of live blocks stays in the cache.
#[derive(Debug, Default)]
pub struct Recorder {
    operations: Vec<Operation>,
    spare_slots: Vec<u32>,
    slots: u32,
    last_stream: u8,
    live_bytes: u64,
    peak_live_bytes: u64,
}

impl Recorder {
    /// Adds an allocation.
    pub fn allocate(&mut self, bytes: u64, stream: u8) -> Block {
        let slot = self.spare_slots.pop().unwrap_or_else(|| {
            self.slots += 1;
            self.slots - 1
        });
        self.live_bytes = self.live_bytes.saturating_add(bytes);
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        let block = Block { bytes, slot, stream };
        self.push(Kind::Allocate, &block, stream);
        block
    }

    /// Adds a use of `block` on another stream.
    pub fn hand_over(&mut self, block: &mut Block, stream: u8) {
        self.push(Kind::HandOver, block, stream);
        block.stream = stream;
    }

    /// Adds a free.
    pub fn free(&mut self, block: Block) {
        self.push(Kind::Free, &block, block.stream);
        self.live_bytes = self.live_bytes.saturating_sub(block.bytes);
        self.spare_slots.push(block.slot);
    }

    /// Adds a free for each of `blocks`.
    pub fn free_all(&mut self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| self.free(block));
    }

    /// The number of operations so far.
    pub fn recorded(&self) -> usize {
        self.operations.len()
    }

    /// Times all that was recorded.
    pub fn finish(self) -> Script {
        let all = 0..self.recorded();
        self.finish_timing(all)
    }

    /// Times the operations in `timed`. Those before it are the setup, those after it the teardown.
    pub fn finish_timing(mut self, timed: std::ops::Range<usize>) -> Script {
        assert_eq!(
            self.spare_slots.len(),
            self.slots as usize,
            "a script must free all its blocks"
        );
        let teardown = self.operations.split_off(timed.end);
        let pass = self.operations.split_off(timed.start);
        Script {
            setup: self.operations,
            pass,
            teardown,
            slots: self.slots as usize,
            streams: usize::from(self.last_stream) + 1,
            peak_live_bytes: self.peak_live_bytes,
        }
    }

    fn push(&mut self, kind: Kind, block: &Block, stream: u8) {
        self.last_stream = self.last_stream.max(stream);
        self.operations.push(Operation {
            bytes: block.bytes,
            slot: block.slot,
            kind,
            stream,
            previous_stream: block.stream,
        });
    }
}
