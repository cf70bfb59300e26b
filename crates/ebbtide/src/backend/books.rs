//! Who is charged for memory that the allocator did not hand out.
//!
//! Such memory can only be seen as a total. The total is read whenever a scope opens or closes,
//! and the change since the last reading goes to the newest open scope. So scopes may nest and
//! overlap, and no byte is charged twice.

pub(crate) const CONTEXT: &str = "CUDA context";
pub(crate) const NCCL: &str = "NCCL";

/// Names beyond this many share one line, so that a name for each request cannot grow the books.
const MOST_NAMES: usize = 256;
const OVERFLOW: &str = "other scopes";

/// How an `Account` knows what the process holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AccountBasis {
    /// NVML's figure for this process. Other processes cannot move it.
    PerProcess,
    /// The change in the device's free memory since the runtime opened, for the reason given.
    /// Other processes move the estimated lines, and the context counts as theirs.
    DeviceWide(String),
    /// The allocator's own counters: this backend has no other users of memory.
    Allocator,
}

pub(crate) struct Books {
    /// In order of first appearance.
    charges: Vec<(String, u64)>,
    /// Indices into `charges`, the newest last.
    open: Vec<usize>,
    last_reading: u64,
}

impl Books {
    /// What is there before any scope is the context's.
    pub fn new(reading: u64) -> Self {
        let mut charges =
            [CONTEXT, "loaded modules", "cuBLAS", NCCL, "graphs"].map(|name| (name.to_owned(), 0));
        charges[0].1 = reading;
        Self { charges: charges.into(), open: Vec::new(), last_reading: reading }
    }

    /// Returns what [`Books::close`] needs.
    pub fn open(&mut self, name: &str) -> usize {
        let position = |name| self.charges.iter().position(|(known, _)| known == name);
        let full = self.charges.len() >= MOST_NAMES && position(name).is_none();
        let name = if full { OVERFLOW } else { name };
        let line = position(name).unwrap_or(self.charges.len());
        if line == self.charges.len() {
            self.charges.push((name.to_owned(), 0));
        }
        self.open.push(line);
        line
    }

    pub fn close(&mut self, line: usize) {
        if let Some(newest) = self.open.iter().rposition(|&open| open == line) {
            self.open.remove(newest);
        }
    }

    pub fn note(&mut self, reading: u64) {
        if let Some(&line) = self.open.last() {
            let (_, bytes) = &mut self.charges[line];
            *bytes = (*bytes + reading).saturating_sub(self.last_reading);
        }
        self.last_reading = reading;
    }

    /// Charges that add up to no more than the last reading. Memory freed outside any scope has
    /// no known owner, so it comes off the last names first.
    pub fn charges(&self) -> Vec<(String, u64)> {
        let mut left = self.last_reading;
        let mut charges = self.charges.clone();
        for (_, bytes) in &mut charges {
            *bytes = left.min(*bytes);
            left -= *bytes;
        }
        charges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charged(books: &Books) -> Vec<(String, u64)> {
        let all = books.charges().into_iter();
        all.filter(|(_, bytes)| *bytes > 0).collect()
    }

    fn lines<const N: usize>(lines: [(&str, u64); N]) -> [(String, u64); N] {
        lines.map(|(name, bytes)| (name.to_owned(), bytes))
    }

    #[test]
    fn overlapping_scopes_charge_each_byte_once_and_growth_outside_them_to_nobody() {
        let mut books = Books::new(500);
        books.note(507);
        let first = books.open("first");
        books.note(607);
        let second = books.open("second");
        books.note(627);
        books.close(first);
        books.note(630);
        books.close(second);
        books.note(700);
        assert_eq!(charged(&books), lines([(CONTEXT, 500), ("first", 100), ("second", 23)]));
    }

    #[test]
    fn freed_memory_comes_off_its_scope_or_else_off_the_last_names() {
        let mut books = Books::new(500);
        for (name, reading) in [(NCCL, 900), ("mine", 950), (NCCL, 650)] {
            let line = books.open(name);
            books.note(reading);
            books.close(line);
        }
        assert_eq!(charged(&books), lines([(CONTEXT, 500), (NCCL, 100), ("mine", 50)]));
        books.note(610);
        assert_eq!(charged(&books), lines([(CONTEXT, 500), (NCCL, 100), ("mine", 10)]));
    }

    #[test]
    fn endless_names_share_a_line_and_lose_no_bytes() {
        let mut books = Books::new(0);
        for request in 1..=1000 {
            let line = books.open(&format!("request {request}"));
            books.note(request);
            books.close(line);
        }
        let charges = books.charges();
        assert_eq!(charges.len(), MOST_NAMES + 1);
        assert_eq!(charges.iter().map(|(_, bytes)| bytes).sum::<u64>(), 1000);
    }
}
