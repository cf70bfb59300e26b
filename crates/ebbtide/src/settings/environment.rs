//! Spotting a misspelt variable, which would otherwise be ignored in silence.

use std::ffi::OsString;

use super::values::quoted;

pub(super) const CONF: &str = "EBBTIDE_CONF";

/// Each variable, and the word that gives it away in a longer name.
const VARIABLES: [(&str, &str); 2] = [(CONF, "CONF"), ("EBBTIDE_LIBRARY_PATH", "LIB")];

pub(super) fn misspelt(names: impl Iterator<Item = OsString>) -> Vec<String> {
    let mut warnings: Vec<_> = names
        .filter_map(|name| {
            let name = name.to_string_lossy();
            Some(format!("{} is ignored; did you mean {}?", quoted(&name), meant(&name)?))
        })
        .collect();
    warnings.sort();
    warnings
}

fn meant(name: &str) -> Option<String> {
    if name.len() > 64 || VARIABLES.iter().any(|(right, _)| name == *right) {
        return None;
    }
    let name = name.to_ascii_uppercase();
    let near = |(right, word): &&(&str, &str)| {
        strsim::osa_distance(&name, right) <= 2 || name.contains("EBBTIDE") && name.contains(word)
    };
    if let Some((right, _)) = VARIABLES.iter().find(near) {
        return Some((*right).to_owned());
    }
    // A setting given a variable of its own.
    let key = name.strip_prefix("EBBTIDE_")?.to_ascii_lowercase();
    (super::keys::find(&key).ok()).map(|_| format!("{CONF}={key}:..."))
}
