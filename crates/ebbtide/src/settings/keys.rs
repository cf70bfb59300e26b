//! Each key: what it means, what it accepts and how it is shown.

use super::values::{self, GIB, MIB, or, quoted, show_duration, show_or, show_size};
use super::{Settings, pytorch};

pub(super) struct Key {
    pub name: &'static str,
    pub about: &'static str,
    /// Fails with a description of what it accepts.
    pub read: fn(&mut Settings, &str) -> Result<(), &'static str>,
    pub show: fn(&Settings) -> String,
}

impl Key {
    /// A warning if `text`, which this key accepts, looks like a size whose unit was forgotten.
    pub fn missing_unit(&self, text: &str) -> Option<String> {
        let bare =
            !text.ends_with(char::is_alphabetic) && text.contains(|c| matches!(c, '1'..='9'));
        // Programs pass exact counts of bytes, and nobody means a million MiB.
        let slip = bare
            && self.name != "snapshots"
            && values::size(text).is_some_and(|bytes| bytes < MIB)
            && (self.read)(&mut Settings::default(), &format!("{text}MiB")).is_ok();
        slip.then(|| {
            let (name, value) = (self.name, quoted(text));
            format!(
                "`{name}` is {value}, which counts as bytes; add a unit, as in {text}MiB or {text}B"
            )
        })
    }
}

macro_rules! key {
    ($field:ident, $about:literal, $read:expr, $show:expr, $expected:expr) => {
        Key {
            name: stringify!($field),
            about: $about,
            read: |settings, text| {
                settings.$field = $read(text).ok_or($expected)?;
                Ok(())
            },
            show: |settings| $show(settings.$field),
        }
    };
}

const SIZE: &str = "a size of at most 1PiB, such as 512M or 1.5GiB";
const DURATION: &str = "a time from 1ms to 365d, such as 500ms, 30s or 2m";

pub(super) const KEYS: [Key; 14] = [
    key!(
        limit,
        "the most device memory that the runtime takes",
        or("off", |text| values::size(text).filter(|&bytes| bytes >= 2 * MIB)),
        show_or("off", show_size),
        "`off`, or a size from 2MiB to 1PiB, such as 512M or 70GiB"
    ),
    key!(reserve, "memory taken when the runtime opens", values::size, show_size, SIZE),
    key!(
        page_size,
        "the unit in which memory is taken, moved and given back",
        or("auto", |text| values::size(text)
            .filter(|bytes| (1..=GIB).contains(bytes) && bytes % (2 * MIB) == 0)),
        show_or("auto", show_size),
        "`auto`, or a multiple of 2MiB up to 1GiB"
    ),
    key!(
        pending_budget,
        "freed bytes that may await other streams before a stream waits for them",
        or("off", values::size),
        show_or("off", show_size),
        "`off`, or a size of at most 1PiB, such as 32MiB"
    ),
    key!(
        round_to,
        "every request is rounded up to a multiple of this",
        |text| values::size(text)
            .filter(|bytes| bytes.is_power_of_two() && (256..=2 * MIB).contains(bytes)),
        show_size,
        "a power of two from 256 to 2MiB"
    ),
    key!(
        roundup_power2_divisions,
        "rounds requests up to one of this many steps between powers of two",
        or("off", |text| text
            .parse()
            .ok()
            .filter(|steps: &u32| steps.is_power_of_two() && *steps <= 1024)),
        show_or("off", |steps: u32| steps.to_string()),
        "`off`, or one power of two from 1 to 1024 (PyTorch's list by size is not accepted)"
    ),
    key!(
        idle_release,
        "gives unused pages back to the driver after this long",
        or("off", values::duration),
        show_or("off", show_duration),
        "`off`, or a time from 1ms to 365d, such as 30s"
    ),
    key!(
        deadline,
        "the longest that a collective, or a wait for one stream, may take",
        values::duration,
        show_duration,
        DURATION
    ),
    key!(
        join_deadline,
        "the longest wait for all ranks to join a communicator",
        values::duration,
        show_duration,
        DURATION
    ),
    key!(
        shutdown_deadline,
        "the longest wait for a communicator to close before it is aborted",
        values::duration,
        show_duration,
        DURATION
    ),
    key!(
        check_collectives,
        "compares each collective across ranks before running it (slow)",
        values::switch,
        |on: bool| on.to_string(),
        "`true` or `false`"
    ),
    key!(
        headroom,
        "device memory left free for NCCL and other libraries",
        values::size,
        show_size,
        SIZE
    ),
    Key {
        name: "snapshots",
        about: "where the preload library writes snapshots, on out-of-memory and at exit",
        read: |settings, text| {
            let folder = or("off", values::folder)(text);
            settings.snapshots =
                folder.ok_or("`off`, or a folder's path with no comma or colon")?;
            Ok(())
        },
        show: |settings| settings.snapshots.clone().unwrap_or_else(|| "off".to_owned()),
    },
    key!(
        host_limit,
        "the most pinned host memory that host buffers take; `auto` is half of the machine's",
        or("auto", values::size),
        show_or("auto", show_size),
        "`auto`, or a size such as 512M or 70GiB"
    ),
];

/// Names that other libraries use for the same things.
const SYNONYMS: [(&str, &str); 4] = [
    ("timeout", "deadline"),
    ("max_memory", "limit"),
    ("memory_limit", "limit"),
    ("release_threshold", "idle_release"),
];

/// The key's index in [`KEYS`], or a message that suggests the nearest.
pub(super) fn find(name: &str) -> Result<usize, String> {
    if let Some(index) = KEYS.iter().position(|key| key.name == name) {
        return Ok(index);
    }
    let plain = name.chars().take(64).collect::<String>().to_lowercase();
    let advice = pytorch::advice(&plain).unwrap_or_else(|| match nearest(&plain) {
        Some(key) => format!("did you mean `{key}`?"),
        None => format!("the settings are {}", KEYS.map(|key| key.name).join(", ")),
    });
    Err(format!("unknown setting {}; {advice}", quoted(name)))
}

fn nearest(name: &str) -> Option<&'static str> {
    (KEYS.iter().map(|key| (key.name, key.name)).chain(SYNONYMS))
        .map(|(spelling, key)| (strsim::jaro_winkler(name, spelling), key))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, key)| key)
}
