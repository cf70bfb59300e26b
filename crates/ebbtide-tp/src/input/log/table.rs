//! A log with a row for each request, as people and spreadsheets save one.

use std::io::Read;

use csv::{ByteRecord, Reader, ReaderBuilder, StringRecord};

use super::lines::Lines;
use super::{Tally, field};
use crate::input::{fold_name, quoted, unreadable};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How many rows of titles and notes may come before the header.
const PREAMBLE_ROWS: usize = 50;

pub(super) fn read(text: impl Read, layout: &Layout, tally: &mut Tally) -> Result<(), String> {
    let mut rows = Rows::new(Lines::new(text), layout.separator);
    for _ in 0..layout.rows_before_data {
        rows.next().transpose()?;
    }
    while !tally.is_full()
        && let Some(row) = rows.next().transpose()?
    {
        let lines = rows.0.get_mut();
        let length =
            layout.read(&row).map_err(|cause| format!("line {}: {cause}", lines.number))?;
        if let Some(length) = length {
            tally.add(length, lines);
        }
    }
    Ok(())
}

/// The rows that are not blank, trimmed.
struct Rows<R>(Reader<R>);

impl<R: Read> Rows<R> {
    fn new(text: R, separator: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        Self(builder.delimiter(separator).has_headers(false).flexible(true).from_reader(text))
    }
}

impl<R: Read> Iterator for Rows<R> {
    type Item = Result<StringRecord, String>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let mut bytes = ByteRecord::new();
            match self.0.read_byte_record(&mut bytes).map_err(csv::Error::into_kind) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(csv::ErrorKind::Io(error)) => return Some(Err(unreadable(error))),
                Err(other) => return Some(Err(format!("{other:?}"))),
            }
            // All that matters is ASCII, so text in a legacy encoding may be garbled.
            let mut row = StringRecord::from_byte_record_lossy(bytes);
            row.trim();
            if !row.as_slice().chars().all(char::is_control) {
                return Some(Ok(row));
            }
        }
    }
}

pub(super) struct Layout {
    separator: u8,
    rows_before_data: usize,
    column: usize,
    columns: usize,
}

impl Layout {
    pub fn find(start: &[u8]) -> Result<Self, String> {
        let mut best: Option<Self> = None;
        for separator in SEPARATORS {
            let rows = Rows::new(start, separator).take(PREAMBLE_ROWS).flatten();
            for (index, row) in rows.enumerate() {
                let Some(column) = field::find(row.iter())? else { continue };
                // A title can hold the column's name too, but a header is the wider.
                let columns = row.len();
                if best.as_ref().is_none_or(|best| columns > best.columns) {
                    best = Some(Self { separator, rows_before_data: index + 1, column, columns });
                }
            }
        }
        let first = Rows::new(start, b',').flatten().next().unwrap_or_default();
        let is_bare =
            first.len() <= 1 && first.as_slice().bytes().all(|byte| byte.is_ascii_digit());
        let bare = Self { separator: b',', rows_before_data: 0, column: 0, columns: 1 };
        best.or(is_bare.then_some(bare)).ok_or_else(|| field::not_found("column"))
    }

    /// `None` for a row that is no request: a note, a total, or the header again.
    fn read(&self, row: &StringRecord) -> Result<Option<usize>, String> {
        let cell = row.get(self.column).unwrap_or("");
        let label = row.iter().find(|cell| !cell.is_empty()).unwrap_or("");
        let is_total = || matches!(&*fold_name(label), "total" | "totals" | "grandtotal" | "sum");
        let count = self.count(cell);
        if is_total()
            || count.is_none() && (label.starts_with('#') || field::rarity(cell).is_some())
        {
            return Ok(None);
        }
        if row.iter().skip(self.columns).any(|extra| !extra.is_empty()) {
            return Err(format!("{} fields, but the header has {}", row.len(), self.columns));
        }
        count.map(Some).ok_or_else(|| {
            let cell = quoted(cell);
            format!(
                "the prompt length {cell} is not plainly a whole number; write it in digits alone"
            )
        })
    }

    /// Takes `4808`, `4808.0`, `4.808E+03` and `4 808`. `4,808` is taken only where commas
    /// cannot be decimal marks, and `4.808` never.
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
