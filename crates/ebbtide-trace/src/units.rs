//! Numbers as people read them.

use std::fmt;

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// A byte count that displays in binary units.
#[derive(Clone, Copy)]
pub struct Bytes(pub u64);

impl Bytes {
    /// The largest unit that the count fills, and that unit's size.
    pub(crate) fn unit(self) -> (&'static str, f64) {
        let power = self.0.max(1).ilog2() / 10;
        (UNITS[power as usize], (1u64 << (10 * power)) as f64)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, size) = self.unit();
        let value = self.0 as f64 / size;
        let decimals = match value {
            _ if value.fract() == 0.0 => 0,
            ..10.0 => 2,
            ..100.0 => 1,
            _ => 0,
        };
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

/// A count that displays with thousands separators.
pub struct Count(pub u64);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = self.0.to_string();
        for at in (1..digits.len()).rev().skip(2).step_by(3) {
            digits.insert(at, ',');
        }
        f.pad(&digits)
    }
}

/// "1 block", "2 blocks".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", Count(count as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well_at_every_magnitude() {
        let bytes = [0, 1023, 1536, 24_576_000, 256 << 20, u64::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(bytes, ["0 B", "1023 B", "1.50 KiB", "23.4 MiB", "256 MiB", "16 EiB"]);
        let counts = [0, 999, 1000, 123_456, 1_234_567].map(|n| Count(n).to_string());
        assert_eq!(counts, ["0", "999", "1,000", "123,456", "1,234,567"]);
    }
}
