//! Counts a log's lines as it is read, and bounds what is read between two requests.

use std::io::{self, BufRead, BufReader, Read};

const MAX_GAP_MIB: usize = 64;

/// Hands out at most one line at a time, so that a reader's buffer never runs ahead of the count.
/// The csv crate's own count is off after an empty line, and after any `\r`.
pub(super) struct Lines<R> {
    text: BufReader<R>,
    /// The line of the last byte read, from 1.
    pub number: u64,
    last_byte: u8,
    gap_bytes: usize,
}

impl<R: Read> Lines<R> {
    pub fn new(text: R) -> Self {
        Self { text: BufReader::new(text), number: 0, last_byte: b'\n', gap_bytes: 0 }
    }

    pub fn found_request(&mut self) {
        self.gap_bytes = 0;
    }
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.gap_bytes > MAX_GAP_MIB << 20 {
            let cause = format!("over the limit of {MAX_GAP_MIB} MiB with no request");
            return Err(io::Error::other(cause));
        }
        let ahead = self.text.fill_buf()?;
        let line_end = ahead.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
        let part = &ahead[..line_end.map_or(ahead.len(), |end| end + 1).min(out.len())];
        let Some(&last_byte) = part.last() else { return Ok(0) };
        let starts_line = self.last_byte == b'\n' || self.last_byte == b'\r' && part != b"\n";
        self.number += u64::from(starts_line);
        self.last_byte = last_byte;
        let len = part.len();
        out[..len].copy_from_slice(part);
        if last_byte == b'\r' {
            // Readers then need know only one line end, and they skip empty lines anyway.
            out[len - 1] = b'\n';
        }
        self.text.consume(len);
        self.gap_bytes += len;
        Ok(len)
    }
}
