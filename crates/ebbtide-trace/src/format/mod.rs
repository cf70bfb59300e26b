//! The snapshot file: PyTorch's pickle, with a few keys of our own. See `docs/formats.md`.

mod decode;
mod encode;
mod fields;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

use crate::error::Result;
use crate::limits::Limits;
use crate::{Recording, pickle, write_whole};

/// The version of the keys that ebbtide adds.
const VERSION: u64 = 1;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

impl Recording {
    /// Reads a snapshot file, plain or gzipped. A pickle that would run code is refused.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.len() > Limits::DEFAULT.input_bytes {
            return Err(Limits::DEFAULT.input_too_large());
        }
        Self::read(file)
    }

    /// As [`Self::open`], from any source of bytes.
    pub fn read(source: impl Read) -> Result<Self> {
        read_within(Box::new(source), Limits::DEFAULT)
    }

    /// Writes a PyTorch snapshot file, whole or not at all. A name that ends in `.gz` is gzipped.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        write_whole(path, |out| {
            if path.extension().is_none_or(|extension| extension != "gz") {
                return self.write(out);
            }
            let mut gzip = GzEncoder::new(out, Compression::default());
            self.write(&mut gzip)?;
            gzip.finish().map(drop)
        })
    }

    /// Writes the pickle, uncompressed, to any sink.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        encode::encode(self, &mut out)?;
        out.flush()
    }
}

fn read_within(mut source: Box<dyn Read + '_>, limits: Limits) -> Result<Recording> {
    let mut magic = Vec::new();
    source.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let mut whole = magic.chain(source);
    let (document, root) = if magic == GZIP_MAGIC {
        pickle::read(&mut MultiGzDecoder::new(whole), limits)?
    } else {
        pickle::read(&mut whole, limits)?
    };
    decode::decode(&document, root, limits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_holds_after_decompression() {
        let gzipped = include_bytes!("../../tests/snapshots/healthy.pickle.gz");
        let just_above = gzipped.len() as u64 + 1;
        for (limits, cause) in [
            (Limits { input_bytes: just_above, ..Limits::DEFAULT }, "after decompression"),
            (Limits { parsed_bytes: just_above, ..Limits::DEFAULT }, "in memory"),
            (Limits { records: 50, ..Limits::DEFAULT }, "50 events"),
        ] {
            let message = read_within(Box::new(&gzipped[..]), limits).unwrap_err().to_string();
            assert!(message.contains("too large") && message.contains(cause), "{message}");
        }
    }
}
