//! Looks up one level of a config, under any of a key's names and with its family's defaults.

use std::collections::BTreeMap;

use jiter::JsonValue;

use crate::input::{fold_name, quoted, shown, whole_number};

/// DBRX, MPT and Mistral's own format group some keys. They are found as `section.key`.
const SECTIONS: [&str; 3] = ["attnconfig", "ffnconfig", "moe"];

/// A key's names, the most usual or the most specific first. Defaults go by the first.
pub(super) type Names = &'static [&'static str];

pub(super) struct Entry<'a> {
    /// As the file spells it, in quotes.
    pub name: String,
    pub folded: String,
    pub value: &'a JsonValue<'a>,
    pub was_read: bool,
}

pub(super) struct Keys<'a> {
    pub entries: Vec<Entry<'a>>,
    pub defaults: Vec<(&'static str, usize)>,
    /// The keys that have a value for each layer, and not all the same.
    pub uneven: Vec<String>,
}

impl<'a> Keys<'a> {
    /// `None` unless `value` is an object.
    pub fn of(value: &'a JsonValue<'a>) -> Option<Self> {
        let JsonValue::Object(object) = value else { return None };
        // Of a repeated key the last counts, as in Python.
        let mut flat = BTreeMap::new();
        for (name, value) in object.iter() {
            match value {
                JsonValue::Object(section) if SECTIONS.contains(&&*fold_name(name)) => {
                    let name = name.trim().chars().take(20).collect::<String>();
                    flat.extend(section.iter().map(|(key, value)| (format!("{name}.{key}"), value)))
                }
                _ => flat.extend([(name.to_string(), value)]),
            }
        }
        let entry = |(name, value): (String, _)| Entry {
            name: quoted(&name),
            folded: fold_name(&name),
            value,
            was_read: false,
        };
        let entries = flat.into_iter().map(entry).collect();
        Some(Self { entries, defaults: Vec::new(), uneven: Vec::new() })
    }

    /// The first of `names` that is there and not null, as the file spells it, and its value.
    pub fn find(&mut self, names: Names) -> Result<Option<(String, &'a JsonValue<'a>)>, String> {
        let mut first = None;
        for wanted in names.iter().map(|name| fold_name(name)) {
            let mut found: Option<(String, &JsonValue<'_>)> = None;
            for entry in self.entries.iter_mut().filter(|entry| entry.folded == wanted) {
                entry.was_read = true;
                match &found {
                    _ if *entry.value == JsonValue::Null => {}
                    Some((other, value)) if *value != entry.value => {
                        return Err(format!("the keys {other} and {} disagree", entry.name));
                    }
                    _ => found = Some((entry.name.clone(), entry.value)),
                }
            }
            first = first.or(found);
        }
        Ok(first)
    }

    /// A whole number from 0 up. Of a list, with one for each layer, the largest.
    pub fn count(&mut self, names: Names) -> Result<Option<usize>, String> {
        let Some((name, value)) = self.find(names)? else {
            return Ok(self.default(names));
        };
        let counts = counts(&name, value)?;
        if counts.iter().any(|count| *count != counts[0]) {
            self.uneven.push(name);
        }
        Ok(counts.into_iter().max())
    }

    /// As [`Self::count`], where 0 too means that there is none.
    pub fn size(&mut self, names: Names) -> Result<Option<usize>, String> {
        Ok(self.count(names)?.filter(|size| *size > 0))
    }

    /// As [`Self::size`], or else `otherwise`, or else an error.
    pub fn require(&mut self, names: Names, otherwise: Option<usize>) -> Result<usize, String> {
        match (self.size(names)?.or(otherwise), self.find(names)?) {
            (Some(size), _) => Ok(size),
            (None, Some((name, value))) => Err(format!("{name} cannot be {}", shown(value))),
            (None, None) => Err(format!("the key {:?} is missing", names[0])),
        }
    }

    pub fn flag(&mut self, names: Names) -> Result<Option<bool>, String> {
        let Some((name, value)) = self.find(names)? else {
            return Ok(self.default(names).map(|default| default > 0));
        };
        let flag = truth(value).or_else(|| Some(whole_number(value)? > 0));
        flag.map(Some).ok_or_else(|| format!("{name} must be true or false, not {}", shown(value)))
    }

    /// A name such as `model_type`'s, folded.
    pub fn word(&mut self, names: Names) -> Result<Option<String>, String> {
        Ok(self.find(names)?.and_then(|(_, value)| word(value)))
    }

    /// Whether any of `names` is there, even as null.
    pub fn mentions(&self, names: Names) -> bool {
        let names: Vec<_> = names.iter().map(|name| fold_name(name)).collect();
        self.entries.iter().any(|entry| names.contains(&entry.folded))
    }

    /// A null is a choice: it turns the family's default off.
    fn default(&self, names: Names) -> Option<usize> {
        let default = self.defaults.iter().find(|(name, _)| *name == names[0]);
        default.filter(|_| !self.mentions(names)).map(|(_, value)| *value)
    }
}

/// The whole numbers in a list, or the one that `value` is.
pub(super) fn counts(name: &str, value: &JsonValue<'_>) -> Result<Vec<usize>, String> {
    let count = |value| {
        whole_number(value).ok_or_else(|| {
            format!("{name} must be a whole number up to {}, not {}", u32::MAX, shown(value))
        })
    };
    items(value).iter().map(count).collect()
}

/// A list's items. Any other value is a list of one.
pub(super) fn items<'v, 'a>(value: &'v JsonValue<'a>) -> &'v [JsonValue<'a>] {
    match value {
        JsonValue::Array(items) => items,
        _ => std::slice::from_ref(value),
    }
}

pub(super) fn word(value: &JsonValue<'_>) -> Option<String> {
    match value {
        JsonValue::Str(text) => Some(fold_name(text)),
        _ => None,
    }
}

/// A JSON boolean, or one that was saved as text.
pub(super) fn truth(value: &JsonValue<'_>) -> Option<bool> {
    match value {
        JsonValue::Bool(flag) => Some(*flag),
        _ => word(value)?.parse().ok(),
    }
}
