//! The files that users bring.

mod model;
mod requests;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use model::Model;
pub use requests::read_requests;

use crate::{Error, Result};

/// Reads a text file of at most `limit_mib` and parses it. Errors get the file's name.
fn parse_file<T>(
    path: &Path,
    limit_mib: u64,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take((limit_mib << 20) + 1).read_to_end(&mut bytes))
            .map_err(|error| error.to_string())?;
        if bytes.len() as u64 > limit_mib << 20 {
            return Err(format!("the file is over the limit of {limit_mib} MiB"));
        }
        parse(&decode(&bytes))
    };
    read().map_err(|cause| Error::Input(format!("{}: {cause}", path.display())))
}

/// UTF-8, or UTF-16 as Windows tools write it. All that matters in our files is ASCII, so text
/// in a legacy encoding may be garbled without harm.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_matches(['\u{feff}', '\u{1a}']).replace("\r\n", "\n").replace('\r', "\n")
}

/// Makes `ContextTokens`, `context_tokens` and `Context tokens` the same name.
fn fold_name(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_encodings_and_line_ends_do_not_matter() {
        let text = "\u{feff}a\r\nb\r";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big, &little[2..]] {
            assert_eq!(decode(bytes), "a\nb\n");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = parse_file(Path::new("/dev/zero"), 1, |_| Ok(())).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: the file is over the limit of 1 MiB");
    }
}
