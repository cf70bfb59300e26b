//! A bounded window onto a byte stream, so that a file is never in memory whole.

use std::io::{ErrorKind, Read};

use crate::error::{Error, Result};
use crate::limits::Limits;

const WINDOW_BYTES: usize = 256 << 10;

pub(super) struct Input<'a> {
    source: &'a mut dyn Read,
    window: Vec<u8>,
    start: usize,
    end: usize,
    bytes_read: u64,
    limits: Limits,
}

impl<'a> Input<'a> {
    pub fn new(source: &'a mut dyn Read, limits: Limits) -> Self {
        Self { source, window: vec![0; WINDOW_BYTES], start: 0, end: 0, bytes_read: 0, limits }
    }

    pub fn position(&self) -> u64 {
        self.bytes_read - (self.end - self.start) as u64
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&[u8]> {
        if self.end - self.start < count {
            self.fill(count)?;
        }
        self.start += count;
        Ok(&self.window[self.start - count..self.start])
    }

    /// A little-endian integer of `N` bytes.
    #[inline]
    pub fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Up to `count` bytes, which stay unread.
    pub fn peek(&mut self, count: usize) -> Result<&[u8]> {
        while self.end - self.start < count && self.read_more()? {}
        Ok(&self.window[self.start..self.end.min(self.start + count)])
    }

    /// Reads to the end, which is where gzip checks its checksum.
    pub fn drain(&mut self) -> Result<()> {
        loop {
            (self.start, self.end) = (0, 0);
            if !self.read_more()? {
                return Ok(());
            }
        }
    }

    #[cold]
    fn fill(&mut self, count: usize) -> Result<()> {
        self.window.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.window.len() < count {
            self.window.try_reserve_exact(count - self.window.len())?;
            self.window.resize(count, 0);
        }
        while self.end < count {
            if !self.read_more()? {
                return Err(Error::CutOff);
            }
        }
        Ok(())
    }

    fn read_more(&mut self) -> Result<bool> {
        let count = loop {
            match self.source.read(&mut self.window[self.end..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                other => break other?,
            }
        };
        self.end += count;
        self.bytes_read += count as u64;
        if self.bytes_read > self.limits.input_bytes {
            return Err(self.limits.input_too_large());
        }
        Ok(count > 0)
    }
}
