//! The files that users bring.

mod config;
mod log;
mod model;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use jiter::JsonValue;
pub use log::{Requests, read_requests};
pub use model::{Experts, Model};

use crate::{Error, Result};

/// Hands `parse` the file's text, unzipped and in UTF-8. Errors get the file's name.
fn parse_file<T>(path: &Path, parse: impl FnOnce(&mut dyn Read) -> Result<T, String>) -> Result<T> {
    let parsed = File::open(path).map_err(|error| error.to_string()).and_then(|file| {
        let bytes = deko::read::AnyDecoder::new(file);
        parse(&mut DecodeReaderBytesBuilder::new().build(bytes))
    });
    parsed.map_err(|cause| Error::Input(format!("{}: {cause}", path.display())))
}

/// The first `most` bytes of `text`, or all of a shorter one.
fn read_start(text: &mut dyn Read, most: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    text.take(most).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

/// Adds the likeliest reason why a file that starts with these bytes was not understood.
fn explained(cause: String, start: &[u8]) -> String {
    match start.iter().take(256).any(|byte| *byte == 0) {
        true => format!("it is not text, so save it as UTF-8, plain or gzipped ({cause})"),
        false => cause,
    }
}

fn unreadable(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the compressed file is cut off".into(),
        _ => error.to_string(),
    }
}

/// Makes `ContextTokens`, `context_tokens` and `Context tokens` the same name.
fn fold_name(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// A file's own words, short and harmless enough for a message.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

/// A JSON number, or one that was saved as text.
fn number(value: &JsonValue<'_>) -> Option<f64> {
    match value {
        JsonValue::Int(number) => Some(*number as f64),
        JsonValue::Float(number) => Some(*number),
        JsonValue::Str(text) => text.trim().parse().ok(),
        _ => None,
    }
}

/// As [`number`], for one from 0 to `u32::MAX` with no fraction.
fn whole_number(value: &JsonValue<'_>) -> Option<usize> {
    let fits = |n: &f64| n.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(n);
    number(value).filter(fits).map(|n| n as usize)
}

/// A value as its file has it, cut short for a message.
fn shown(value: &JsonValue<'_>) -> String {
    match value {
        JsonValue::Float(number) => format!("{number:?}"),
        _ => format!("{:.40}", String::from_utf8_lossy(&value.to_json())),
    }
}
