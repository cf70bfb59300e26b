//! Prompt lengths from a request log. It is read as a stream, and only as far as needed.

mod field;
mod json_lines;
mod lines;
mod table;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::Path;

use lines::Lines;
use table::Layout;

use super::{explained, parse_file, read_start};
use crate::{Error, Result};

/// How much of a log is looked at to tell its layout.
const START_BYTES: u64 = 64 << 10;
const MAX_REQUESTS: usize = 1 << 27;

/// The start of a request log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Requests {
    /// Each request's prompt length. There is at least one, and none is 0.
    pub lengths: Vec<usize>,
    /// What was skipped on the way.
    pub warnings: Vec<String>,
}

impl Requests {
    /// Reads up to `most` requests from CSV or JSON Lines, plain or gzipped.
    ///
    /// The length is found by its name, such as `ContextTokens`, `prompt_tokens` or
    /// `input_length`. A file with one number on each line needs no header. Requests with no
    /// tokens, which is how logs record failures, are skipped.
    pub fn read(path: &Path, most: usize) -> Result<Self> {
        let tally = parse_file(path, |text| parse(text, most.max(1)))?;
        let (path, line) = (path.display(), tally.first_skipped_line);
        let warnings = match tally.skipped {
            0 => vec![],
            1 => vec![format!("{path}: skipped 1 row with no prompt tokens, on line {line}")],
            rows => {
                vec![format!("{path}: skipped {rows} rows with no prompt tokens, from line {line}")]
            }
        };
        Ok(Self { lengths: tally.lengths, warnings })
    }
}

/// All the lengths that [`Requests::read`] finds in a log of at most 2²⁷ requests.
pub fn read_requests(path: &Path) -> Result<Vec<usize>> {
    let lengths = Requests::read(path, MAX_REQUESTS + 1)?.lengths;
    if lengths.len() > MAX_REQUESTS {
        let path = path.display();
        return Err(Error::Input(format!("{path}: over the limit of {MAX_REQUESTS} requests")));
    }
    Ok(lengths)
}

fn parse(text: &mut dyn Read, most: usize) -> Result<Tally, String> {
    let mut tally = Tally { most, ..Tally::default() };
    let start = read_start(text, START_BYTES)?;
    let whole = start.as_slice().chain(text);
    let read = match (json_lines::titles_in(&start), Layout::find(&start)) {
        (Some(titles @ 0), _) | (Some(titles), Err(_)) => {
            json_lines::read(whole, titles, &mut tally)
        }
        (_, layout) => layout.and_then(|layout| table::read(whole, &layout, &mut tally)),
    };
    read.map_err(|cause| explained(cause, &start))?;
    match (tally.lengths.len(), tally.skipped) {
        (0, 0) => Err("the log holds no request".into()),
        (0, _) => Err("every request in the log has zero tokens".into()),
        _ => Ok(tally),
    }
}

/// What has been read so far.
#[derive(Debug, Default)]
struct Tally {
    most: usize,
    lengths: Vec<usize>,
    skipped: u64,
    first_skipped_line: u64,
}

impl Tally {
    fn is_full(&self) -> bool {
        self.lengths.len() == self.most
    }

    fn add(&mut self, length: usize, lines: &mut Lines<impl Read>) {
        if length > 0 {
            self.lengths.push(length);
            return lines.found_request();
        }
        if self.skipped == 0 {
            self.first_skipped_line = lines.number;
        }
        self.skipped += 1;
    }
}
