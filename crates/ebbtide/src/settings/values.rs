//! Sizes, times and switches, to and from text.

use std::time::Duration;

use crate::{Error, Result};

pub(super) const MIB: u64 = 1 << 20;
pub(super) const GIB: u64 = 1 << 30;

/// Longer than any real value, and short enough to quote in a message.
const LONGEST_TEXT: usize = 64;
const TIME_UNITS: [(&str, u64); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];

/// Reads a number of bytes. Every suffix is binary: `512M`, `512MB` and `512MiB` are the same.
///
/// ```
/// assert_eq!(ebbtide::parse_size("1.5GiB")?, 3 << 29);
/// assert!(ebbtide::parse_size("lots").is_err());
/// # Ok::<(), ebbtide::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::InvalidArgument`] if the text is not a size, or the size needs more than 64 bits.
pub fn parse_size(text: &str) -> Result<u64> {
    // The parser overflows when it rounds away a 21st digit.
    let problem = if text.bytes().filter(u8::is_ascii_digit).count() > 20 {
        "has too many digits for a size"
    } else {
        match parse_size::Config::new().with_binary().parse_size(text.trim()) {
            Ok(bytes) => return Ok(bytes),
            Err(parse_size::Error::PosOverflow) => "is too large a size",
            Err(_) => "is not a size, such as 4096, 512M or 1.5GiB",
        }
    };
    Err(Error::InvalidArgument(format!("{} {problem}", quoted(text))))
}

/// Bounded, so that sums of settings cannot overflow.
pub(super) fn size(text: &str) -> Option<u64> {
    parse_size(text).ok().filter(|&bytes| bytes <= 1 << 50)
}

pub(super) fn show_size(bytes: u64) -> String {
    let units = [("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", 1024)];
    in_largest_unit(bytes, &units)
}

/// Whole milliseconds, bounded so that adding them to an `Instant` cannot overflow.
pub(super) fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
    let (_, scale) = TIME_UNITS.iter().find(|(name, _)| *name == unit)?;
    let milliseconds = (number.trim().parse::<f64>().ok()? * *scale as f64).round();
    let year = 365.0 * TIME_UNITS[0].1 as f64;
    (1.0..=year).contains(&milliseconds).then(|| Duration::from_millis(milliseconds as u64))
}

pub(super) fn show_duration(time: Duration) -> String {
    // People write 120s more often than 2m, so minutes are read but not shown.
    let [days, hours, _, seconds, milliseconds] = TIME_UNITS;
    in_largest_unit(time.as_millis() as u64, &[days, hours, seconds, milliseconds])
}

fn in_largest_unit(amount: u64, units: &[(&str, u64)]) -> String {
    match units.iter().find(|(_, scale)| amount.is_multiple_of(*scale)) {
        Some((unit, scale)) if amount > 0 => format!("{}{unit}", amount / scale),
        _ => amount.to_string(),
    }
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "1" => Some(true),
        "false" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// A path that `EBBTIDE_CONF` can carry. Bytes that were not UTF-8 have been replaced by now.
pub(super) fn folder(text: &str) -> Option<String> {
    let is_lost = |c: char| c.is_control() || matches!(c, ',' | ':' | char::REPLACEMENT_CHARACTER);
    (!text.is_empty() && !text.contains(is_lost)).then(|| text.to_owned())
}

/// Extends a reader with a word that stands for no value.
pub(super) fn or<T>(
    word: &str,
    read: impl Fn(&str) -> Option<T>,
) -> impl Fn(&str) -> Option<Option<T>> {
    move |text| match text.eq_ignore_ascii_case(word) {
        true => Some(None),
        false => read(text).map(Some),
    }
}

pub(super) fn show_or<T>(word: &str, show: impl Fn(T) -> String) -> impl Fn(Option<T>) -> String {
    move |value| value.map_or_else(|| word.to_owned(), &show)
}

/// A user's text for a message: on one line, with no control characters, and not too long.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(LONGEST_TEXT) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
