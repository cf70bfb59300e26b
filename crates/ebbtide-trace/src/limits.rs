//! Bounds on the time and memory that one file can cost. `docs/formats.md` lists them.

use crate::error::Error;
use crate::units::Bytes;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// Bytes of pickle, after decompression.
    pub input_bytes: u64,
    /// Memory for the parsed pickle.
    pub parsed_bytes: u64,
    /// Events, segments, blocks and annotations together.
    pub records: u64,
}

impl Limits {
    pub const DEFAULT: Self =
        Self { input_bytes: 4 << 30, parsed_bytes: 3 << 30, records: 30_000_000 };
    pub const STRING_BYTES: u64 = 16 << 20;
    /// Containers that are open at once.
    pub const NESTING: usize = 64;
    /// Values that are not yet inside a container.
    pub const LOOSE_VALUES: usize = 1 << 25;
    /// How many times over, on average, shared values may be visited.
    pub const EXPANSION: u64 = 64;
    /// Longer names are cut, so that a report stays in proportion to its file.
    pub const NAME_BYTES: usize = 1024;

    pub fn input_too_large(&self) -> Error {
        let limit = Bytes(self.input_bytes);
        Error::TooLarge(format!("the limit is {limit}, before and after decompression"))
    }
}
