//! Settings, from the builder and from `EBBTIDE_CONF`.

mod environment;
mod keys;
mod pytorch;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use self::keys::KEYS;
pub use self::values::parse_size;
use self::values::{GIB, MIB, quoted, show_size};
use crate::{Error, Result};

/// How a runtime behaves. `EBBTIDE_CONF` (`key:value,key:value`) overrides what the program sets.
///
/// ```
/// use ebbtide::{SettingSource, Settings};
///
/// let mut settings = Settings::default();
/// settings.set("limit", "1.5GiB")?;
/// let limit = &settings.entries()[0];
/// assert_eq!((&*limit.value, limit.source), ("1536MiB", SettingSource::Builder));
///
/// let error = settings.set("limt", "1G").unwrap_err();
/// assert!(error.to_string().contains("did you mean `limit`?"));
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub(crate) limit: Option<u64>,
    pub(crate) reserve: u64,
    /// `None` lets the allocator choose.
    pub(crate) page_size: Option<u64>,
    /// `None` inserts a wait only when memory runs out.
    pub(crate) pending_budget: Option<u64>,
    pub(crate) round_to: u64,
    pub(crate) roundup_power2_divisions: Option<u32>,
    pub(crate) idle_release: Option<Duration>,
    pub(crate) deadline: Duration,
    pub(crate) join_deadline: Duration,
    pub(crate) shutdown_deadline: Duration,
    pub(crate) check_collectives: bool,
    pub(crate) headroom: u64,
    snapshots: Option<String>,
    pub(crate) host_limit: Option<u64>,
    sources: [SettingSource; KEYS.len()],
    warnings: [Option<String>; KEYS.len()],
}

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingSource {
    /// Nobody set it.
    Default,
    /// The program set it.
    Builder,
    /// `EBBTIDE_CONF` set it.
    Environment,
}

/// One setting as it is in force.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingEntry {
    /// Its name.
    pub key: &'static str,
    /// Its value, in a form that [`Settings::set`] reads back exactly.
    pub value: String,
    /// Who set it.
    pub source: SettingSource,
    /// What it does, in one line.
    pub about: &'static str,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limit: None,
            reserve: 0,
            page_size: None,
            pending_budget: Some(32 * MIB),
            round_to: 256,
            roundup_power2_divisions: None,
            idle_release: None,
            deadline: Duration::from_secs(120),
            join_deadline: Duration::from_secs(120),
            shutdown_deadline: Duration::from_secs(10),
            check_collectives: false,
            headroom: 2 * GIB,
            snapshots: None,
            host_limit: None,
            sources: [SettingSource::Default; _],
            warnings: [const { None }; _],
        }
    }
}

impl Settings {
    /// The defaults, overridden by `EBBTIDE_CONF`.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] if the variable has an unknown key or a bad value.
    pub fn from_env() -> Result<Self> {
        Self::default().under_env()
    }

    /// Sets one value, written as in `EBBTIDE_CONF`.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`], which suggests a remedy. The settings are then unchanged.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.assign(key, value, SettingSource::Builder).map_err(Error::Setting)
    }

    /// The most that all pools together may reserve.
    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    /// The device memory to leave free for other libraries.
    pub fn headroom(&self) -> u64 {
        self.headroom
    }

    /// The folder in which the preload library writes snapshots.
    pub fn snapshots(&self) -> Option<&Path> {
        self.snapshots.as_deref().map(Path::new)
    }

    /// How long the host waits for the device or for a collective.
    pub fn deadline(&self) -> Duration {
        self.deadline
    }

    /// How long joining a communicator waits for the other ranks.
    pub fn join_deadline(&self) -> Duration {
        self.join_deadline
    }

    /// The pending bytes above which an allocation waits on the device, not for more memory.
    pub fn pending_budget(&self) -> Option<u64> {
        self.pending_budget
    }

    /// Every setting, with its value and where that came from. `Display` shows them as a table,
    /// and below it a warning for each small size that has no unit.
    pub fn entries(&self) -> Vec<SettingEntry> {
        (KEYS.iter().zip(self.sources))
            .map(|(key, source)| SettingEntry {
                key: key.name,
                value: (key.show)(self),
                source,
                about: key.about,
            })
            .collect()
    }

    /// A warning for each environment variable that looks like a slip for one of ebbtide's.
    /// Opening a runtime logs the same warnings through `tracing`.
    pub fn misspelt_variables() -> Vec<String> {
        environment::misspelt(std::env::vars_os().map(|(name, _)| name))
    }

    /// The environment has the last word, so that an operator can override a program.
    pub(crate) fn under_env(self) -> Result<Self> {
        for warning in Self::misspelt_variables() {
            tracing::warn!("{warning}");
        }
        let text = std::env::var_os(environment::CONF).unwrap_or_default();
        let settings = self.under(&text.to_string_lossy())?;
        for warning in settings.warnings() {
            tracing::warn!("{warning}");
        }
        Ok(settings)
    }

    /// One for each value that is valid but looks like a slip.
    pub(crate) fn warnings(&self) -> Vec<&str> {
        self.warnings.iter().filter_map(Option::as_deref).collect()
    }

    fn under(mut self, text: &str) -> Result<Self> {
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            item.split_once(':')
                .ok_or_else(|| format!("{} is not of the form key:value", quoted(item.trim())))
                .and_then(|(key, value)| self.assign(key, value, SettingSource::Environment))
                .map_err(|problem| Error::Setting(format!("{}: {problem}", environment::CONF)))?;
        }
        self.check_together()?;
        Ok(self)
    }

    fn assign(&mut self, key: &str, value: &str, source: SettingSource) -> Result<(), String> {
        let (index, value) = (keys::find(key.trim())?, value.trim());
        let key = &KEYS[index];
        if value.contains(':') && !value.starts_with('[') {
            return Err(format!(
                "bad value {} for `{}`: put a comma between settings",
                quoted(value),
                key.name
            ));
        }
        (key.read)(self, value).map_err(|expected| {
            format!("bad value {} for `{}`: expected {expected}", quoted(value), key.name)
        })?;
        self.sources[index] = source;
        self.warnings[index] = key.missing_unit(value);
        Ok(())
    }

    fn check_together(&self) -> Result<()> {
        let parts = [("reserve", Some(self.reserve)), ("page_size", self.page_size)];
        for (key, bytes) in parts {
            if let (Some(bytes), Some(limit)) = (bytes, self.limit)
                && bytes > limit
            {
                let (bytes, limit) = (show_size(bytes), show_size(limit));
                return Err(Error::Setting(format!(
                    "`{key}` ({bytes}) is more than `limit` ({limit})"
                )));
            }
        }
        Ok(())
    }
}

impl fmt::Display for SettingSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::Builder => "builder",
            Self::Environment => environment::CONF,
        })
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<25} {:<9} {:<13} meaning", "setting", "value", "from")?;
        for entry in self.entries() {
            let SettingEntry { key, value, source, about } = entry;
            write!(f, "\n{key:<25} {value:<9} {source:<13} {about}")?;
        }
        self.warnings().iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))
    }
}
