//! Prompt lengths from a request log, as people and spreadsheets save one.

use std::path::Path;

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{fold_name, parse_file};
use crate::Result;

const COLUMNS: [&str; 10] = [
    "ContextTokens",
    "prompt_tokens",
    "prompt_length",
    "prompt_len",
    "input_tokens",
    "input_length",
    "input_len",
    "request_tokens",
    "num_prompt_tokens",
    "num_prefill_tokens",
];
const SEPARATORS: [u8; 4] = *b",;\t|";
/// How many rows of titles and notes may come before the header.
const PREAMBLE_ROWS: usize = 50;

/// Each request's prompt length, from a CSV file of at most 256 MiB.
///
/// The column is found by its name, such as `ContextTokens`, `prompt_tokens` or `input_length`.
/// A file with one number on each line needs no header.
pub fn read_requests(path: &Path) -> Result<Vec<usize>> {
    parse_file(path, 256, parse)
}

fn parse(text: &str) -> Result<Vec<usize>, String> {
    let layout = Layout::find(text)?;
    let mut lengths = Vec::new();
    for row in rows(text, layout.separator).skip(layout.rows_before_data) {
        let row = row.map_err(|error| error.to_string())?;
        let length = layout.read(&row).map_err(|cause| {
            // The reader places a row where the last one ended, before any empty lines.
            let (line, byte) = row.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
            let skipped = text.bytes().skip(byte).take_while(|byte| *byte == b'\n').count();
            format!("line {}: {cause}", line + skipped as u64)
        })?;
        lengths.extend(length);
    }
    if lengths.is_empty() { Err("the log holds no request".into()) } else { Ok(lengths) }
}

fn rows(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    let is_blank = |row: &StringRecord| row.iter().all(str::is_empty);
    let rows = builder.from_reader(text.as_bytes()).into_records();
    rows.filter(move |row| !row.as_ref().is_ok_and(is_blank))
}

fn is_prompt_column(name: &str) -> bool {
    let name = fold_name(name);
    COLUMNS.iter().any(|known| fold_name(known) == name)
}

struct Layout {
    separator: u8,
    rows_before_data: usize,
    column: usize,
    columns: usize,
}

impl Layout {
    fn find(text: &str) -> Result<Self, String> {
        let mut best: Option<Self> = None;
        for separator in SEPARATORS {
            for (index, row) in rows(text, separator).take(PREAMBLE_ROWS).flatten().enumerate() {
                let mut found = row.iter().enumerate().filter(|(_, name)| is_prompt_column(name));
                let Some((column, first)) = found.next() else {
                    continue;
                };
                if let Some((_, second)) = found.next() {
                    return Err(format!(
                        "both {first:?} and {second:?} could be the prompt length; rename one"
                    ));
                }
                // A title can hold the column's name too, but a header is the wider.
                let columns = row.len();
                if best.as_ref().is_none_or(|best| columns > best.columns) {
                    best = Some(Self { separator, rows_before_data: index + 1, column, columns });
                }
            }
        }
        let first_line = text.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or("");
        let bare = Self { separator: b',', rows_before_data: 0, column: 0, columns: 1 };
        best.or(first_line.bytes().all(|byte| byte.is_ascii_digit()).then_some(bare)).ok_or_else(
            || format!("no column holds prompt lengths; name it one of {}", COLUMNS.join(", ")),
        )
    }

    /// `None` for a row that is no request: a note, a total, or the header again.
    fn read(&self, row: &StringRecord) -> Result<Option<usize>, String> {
        let cell = row.get(self.column).unwrap_or("");
        let label = row.iter().find(|cell| !cell.is_empty()).unwrap_or("");
        let is_total = || matches!(&*fold_name(label), "total" | "totals" | "grandtotal" | "sum");
        let count = self.count(cell);
        if is_total() || count.is_none() && (label.starts_with('#') || is_prompt_column(cell)) {
            return Ok(None);
        }
        if row.iter().skip(self.columns).any(|extra| !extra.is_empty()) {
            return Err(format!("{} fields, but the header has {}", row.len(), self.columns));
        }
        match count {
            Some(0) => Err("a prompt of zero tokens; remove the row".into()),
            Some(count) => Ok(Some(count)),
            None => Err(format!(
                "the prompt length {:?} is not plainly a whole number; write it in digits alone",
                cell.chars().take(40).collect::<String>()
            )),
        }
    }

    /// Takes `4808`, `4808.0`, `4.808E+03` and `4 808`. `4,808` is taken only where commas cannot be decimal
    /// marks, and `4.808` never.
    fn count(&self, cell: &str) -> Option<usize> {
        if let Some((mantissa, _)) = cell.split_once(['e', 'E']) {
            // A spreadsheet that shows fewer digits than the number has may have rounded it.
            let number = cell.parse::<f64>().ok().filter(|number| number.fract() == 0.0)?;
            let shown = mantissa.bytes().filter(u8::is_ascii_digit).count();
            return number.to_string().parse().ok().filter(|_| shown >= number.to_string().len());
        }
        let whole = match cell.rsplit_once(['.', ',']) {
            Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|b| b == b'0') => whole,
            _ => cell,
        };
        let commas_group = self.separator == b',' && self.columns > 1;
        let is_mark = |c: char| c.is_whitespace() || c == '\'' || c == ',' && commas_group;
        let groups: Vec<&str> = whole.split(is_mark).collect();
        let is_grouped = groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
        (groups.len() == 1 || is_grouped).then(|| groups.concat().parse().ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_a_log_gives_the_same_lengths() {
        for text in [
            "TIMESTAMP,ContextTokens,GeneratedTokens\n1,4808,10\n2,31,8\n",
            "time;CONTEXT TOKENS\n0,5;4808,0\n;\n\n1,5;31",
            "Prompt tokens\n\n\"input_length\"\tnote\n 4 808 \t\"a\nb\"\n31\n",
            "sep=|\nid|prompt_len|\n1|4808|\nid|prompt_len|\n# a note\n2|31.00|\nTotal|4839|\n",
            "Monday's requests,,\nid,prompt_tokens\n1,\"4,808\"\n2,31\n",
            "4808\n3.1E+01\n",
        ] {
            assert_eq!(parse(text), Ok(vec![4808, 31]), "{text}");
        }
    }

    #[test]
    fn an_unclear_log_names_the_cause() {
        for (text, cause) in [
            ("", "no request"),
            ("a,b\n1,2\n", "no column holds prompt lengths"),
            ("prompt_tokens,input_tokens\n1,2\n", "both \"prompt_tokens\" and \"input_tokens\""),
            ("id;prompt_tokens\n\n1;4.000\n", "line 3: the prompt length \"4.000\""),
            ("id,prompt_tokens\n1,4,808\n", "line 2: 3 fields"),
            ("id,prompt_tokens\n1,\n", "line 2: the prompt length \"\""),
            ("prompt_tokens\n5\n-5\n", "line 3"),
            ("prompt_tokens\n4.81E+03\n", "line 2"),
            ("prompt_tokens\n0\n", "zero tokens"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
