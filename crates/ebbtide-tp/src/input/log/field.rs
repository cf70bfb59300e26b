//! Which column or key of a log holds the prompt's length.

use std::sync::LazyLock;

use crate::input::{fold_name, quoted};

const USUAL: [&str; 10] = [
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
/// These count only where there is none of the usual ones.
const RARE: [&str; 9] = [
    "usage.prompt_tokens",
    "usage.input_tokens",
    "prompt_token_count",
    "input_token_count",
    "num_input_tokens",
    "number_input_tokens",
    "input_sequence_length",
    "prompt_size",
    "isl",
];

static FOLDED: LazyLock<[Vec<String>; 2]> =
    LazyLock::new(|| [USUAL.map(fold_name).into(), RARE.map(fold_name).into()]);

/// 0 for a usual name of the prompt's length, and 1 for a rare one.
pub(super) fn rarity(name: &str) -> Option<usize> {
    let name = fold_name(name);
    FOLDED.iter().position(|known| known.contains(&name))
}

/// The place of the one among `names` that is the prompt's length.
pub(super) fn find<'a>(names: impl Iterator<Item = &'a str>) -> Result<Option<usize>, String> {
    let known = names.enumerate().filter_map(|(place, name)| Some((rarity(name)?, place, name)));
    let mut known: Vec<_> = known.collect();
    known.sort_unstable();
    match known[..] {
        [(rarity, _, first), (same, _, second), ..] if rarity == same => Err(format!(
            "both {} and {} could be the prompt length; rename one",
            quoted(first),
            quoted(second)
        )),
        _ => Ok(known.first().map(|(_, place, _)| *place)),
    }
}

/// `kind` is `column` or `key`.
pub(super) fn not_found(kind: &str) -> String {
    format!("no {kind} holds prompt lengths; name it one of {}", USUAL.join(", "))
}
