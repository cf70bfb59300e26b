//! A log with a JSON object on each line.

use std::io::{BufRead, BufReader, Read};

use jiter::JsonValue;

use super::lines::Lines;
use super::{Tally, field};
use crate::input::{shown, unreadable, whole_number};

/// After so many records with no length, the rest of a long log is not searched for one.
const MAX_ROWS_WITHOUT_KEY: u64 = 10_000;

/// How many lines of titles come before the first that starts as JSON does, if one does.
pub(super) fn titles_in(start: &[u8]) -> Option<usize> {
    let lines = start.split(|byte| matches!(byte, b'\r' | b'\n'));
    lines.filter(|line| !is_note(line)).position(|line| {
        let mut marks = line.iter().filter(|byte| !byte.is_ascii_whitespace());
        matches!(
            (marks.next(), marks.next()),
            (Some(b'{'), None | Some(b'"' | b'}')) | (Some(b'['), None | Some(b'{'))
        )
    })
}

fn is_note(line: &[u8]) -> bool {
    matches!(line.trim_ascii(), [] | [b'#', ..] | [b'/', b'/', ..])
}

pub(super) fn read(text: impl Read, mut titles: usize, tally: &mut Tally) -> Result<(), String> {
    let mut text = BufReader::new(Lines::new(text));
    let (mut line, mut has_key) = (Vec::new(), false);
    while !tally.is_full() {
        line.clear();
        if text.read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            break;
        }
        if is_note(&line) {
            continue;
        }
        if titles > 0 {
            titles -= 1;
            continue;
        }
        let lines = text.get_mut();
        let length = length(&String::from_utf8_lossy(&line))
            .map_err(|cause| format!("line {}: {cause}", lines.number))?;
        has_key |= length.is_some();
        // A failed request, or a record of something else, has no length.
        tally.add(length.unwrap_or(0), lines);
        if !has_key && tally.skipped == MAX_ROWS_WITHOUT_KEY {
            break;
        }
    }
    if has_key { Ok(()) } else { Err(field::not_found("key")) }
}

/// The outermost length counts. API responses keep theirs further in, under `usage`.
fn length(line: &str) -> Result<Option<usize>, String> {
    const ADVICE: &str = "write one object on each line, as `jq -c` does";
    let record = JsonValue::parse(line.as_bytes(), true)
        .map_err(|error| format!("not JSON ({}); {ADVICE}", error.error_type))?;
    let JsonValue::Object(record) = &record else {
        return Err(format!("not a JSON object; {ADVICE}"));
    };
    let mut level: Vec<_> = record.iter().collect();
    while !level.is_empty() {
        level.retain(|(_, value)| *value != JsonValue::Null);
        let (inner, plain): (Vec<_>, Vec<_>) =
            level.into_iter().partition(|(_, value)| matches!(value, JsonValue::Object(_)));
        let mut known: Vec<_> =
            plain.into_iter().filter(|(key, _)| field::rarity(key).is_some()).collect();
        known.dedup_by(|a, b| a.1 == b.1);
        if let Some(place) = field::find(known.iter().map(|(key, _)| &**key))? {
            let value = &known[place].1;
            let unclear = || format!("the prompt length {} is not a whole number", shown(value));
            return whole_number(value).map(Some).ok_or_else(unclear);
        }
        level = Vec::new();
        for (_, value) in inner {
            if let JsonValue::Object(keys) = value {
                level.extend(keys.iter());
            }
        }
    }
    Ok(None)
}
