//! The account and the budget, as the application sees them.

use std::fmt;

use crate::AccountBasis;

/// Where the process's device memory is. The lines add up to `process_bytes`.
///
/// ```
/// use ebbtide::{BackendKind, Runtime};
///
/// let runtime = Runtime::builder().backend(BackendKind::Host).open()?;
/// let _weights = runtime.stream()?.alloc::<u8>(1 << 20)?;
/// let account = runtime.account()?;
/// assert_eq!(account.bytes("live"), 1 << 20);
/// println!("{account}");
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Account {
    /// `live`, `pending` and `cached`. On CUDA also `CUDA context`, `loaded modules`, `cuBLAS`,
    /// `NCCL`, `graphs`, the application's own names, `driver's pool` and `unattributed`, and
    /// `other runtimes` if the process has more than one on this GPU.
    pub lines: Vec<AccountLine>,
    /// All that this process holds on the device.
    pub process_bytes: u64,
    /// What other processes, and the driver itself, hold.
    pub others_bytes: u64,
    /// What nobody holds.
    pub device_free_bytes: u64,
    /// How `process_bytes` was found.
    pub basis: AccountBasis,
}

/// One part of an [`Account`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AccountLine {
    /// What holds the memory.
    pub name: String,
    /// How much it holds.
    pub bytes: u64,
    /// Whether its owner counted it. If not, it is an estimate from changes in the total.
    pub exact: bool,
}

/// How much more the application can allocate, and the figures behind that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// What a long-lived allocation, such as a KV cache, may safely take: `available_bytes` less
    /// `transient_bytes`, in whole pages.
    pub bytes: u64,
    /// What could be allocated now, within the limit and leaving the headroom free. Idle pages
    /// count, unless a graph pool, a registered pool or a reservation keeps them.
    pub available_bytes: u64,
    /// How far live memory has been above its present level since the peaks were last reset.
    pub transient_bytes: u64,
}

impl Account {
    /// The bytes on the line with this name, or zero.
    pub fn bytes(&self, name: &str) -> u64 {
        let named = self.lines.iter().filter(|line| line.name == name);
        named.map(|line| line.bytes).sum()
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let longest = self.lines.iter().map(|line| line.name.chars().count());
        let width = longest.max().unwrap_or(0).clamp(24, 48);
        let mut row = |name: &str, bytes: u64, note: &dyn fmt::Display| {
            let name = name.replace(char::is_control, " ");
            let mebibytes = bytes as f64 / f64::from(1 << 20);
            writeln!(f, "{name:<width$} {mebibytes:>10.1} MiB  {note}")
        };
        for line in &self.lines {
            let share = 100.0 * line.bytes as f64 / self.process_bytes.max(1) as f64;
            let kind = if line.exact { "exact" } else { "estimated" };
            let name = format!("  {}", line.name);
            row(&name, line.bytes, &format_args!("{share:>5.1}%  {kind}"))?;
        }
        row("this process", self.process_bytes, &self.basis)?;
        row("other processes, driver", self.others_bytes, &"estimated")?;
        row("free on the device", self.device_free_bytes, &"device-wide")
    }
}

impl fmt::Display for AccountBasis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerProcess => f.write_str("from NVML"),
            Self::DeviceWide(why) => write!(f, "from device-wide changes, because {why}"),
            Self::Allocator => f.write_str("from the allocator"),
        }
    }
}
