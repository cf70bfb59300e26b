//! Where the memory went, and what is wrong. Each rule has a file; `docs/finding-a-leak.md` states
//! their thresholds.

mod case;
mod doubt;
mod driver;
mod finding;
mod frames;
mod leak;
mod oom;
mod sites;
mod split;
mod steps;
mod suspect;
mod swelling;
mod usage;
mod withheld;

use serde::Serialize;

pub use finding::{Finding, FindingKind};
pub(crate) use sites::Sites;
pub use split::Split;
pub use usage::{Growth, SiteGrowth, SiteUsage};

use crate::ledger::{Ledger, Life};
use crate::recording::Device;
use crate::units::{Bytes, Count, counted};
use crate::{Recording, Sample, timeline};
use case::Case;

const JSON_VERSION: u32 = 1;

/// The diagnosis of a snapshot. It displays as a report for a terminal, and serialises as JSON.
///
/// ```
/// use ebbtide_trace::{FindingKind, Recording};
///
/// let inspection = Recording::open("tests/snapshots/never_waited.pickle.gz")?.inspect();
/// assert_eq!(inspection.findings[0].kind, FindingKind::Leak);
/// assert!(inspection.findings[0].site.starts_with("row_parallel_linear"));
/// # Ok::<(), ebbtide_trace::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The version of the JSON form.
    pub version: u32,
    /// The allocator that the snapshot came from: `PyTorch` or `ebbtide`.
    pub producer: &'static str,
    /// The most bytes in use at once on any device, not counting withheld ones.
    pub peak_live_bytes: u64,
    /// The most bytes freed but withheld that any allocation found.
    pub peak_withheld_bytes: u64,
    /// The most bytes reserved on any device.
    pub peak_reserved_bytes: u64,
    /// What is wrong, by device. Empty for a healthy run.
    pub findings: Vec<Finding>,
    /// What the snapshot cannot show or settle, and what to record next.
    pub warnings: Vec<String>,
    /// Each device that has memory or history.
    pub devices: Vec<DeviceUsage>,
    /// What grew since an earlier snapshot, if one was given.
    pub growth: Option<Growth>,
}

/// Where one device's memory went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceUsage {
    /// The device's ordinal.
    pub device: u32,
    /// The events in its history.
    pub events: u64,
    /// The blocks that were allocated before the history began.
    pub older_blocks: u64,
    /// The most bytes in use at once.
    pub peak_live_bytes: u64,
    /// The most bytes freed but withheld that any allocation found.
    pub peak_withheld_bytes: u64,
    /// The most bytes reserved.
    pub peak_reserved_bytes: u64,
    /// What was reserved at the peak: when bytes reserved and bytes in blocks were together greatest.
    pub peak: Split,
    /// Up to 25 sites, by their bytes at that moment.
    pub sites: Vec<SiteUsage>,
    #[serde(skip)]
    pub(crate) timeline: Vec<Sample>,
}

impl Recording {
    /// Splits each device's peak, ranks its call sites, and looks for what is wrong.
    pub fn inspect(&self) -> Inspection {
        let mut sites = Sites::new(&self.names);
        let page_bytes =
            self.ebbtide.as_ref().map_or(split::PYTORCH_PAGE_BYTES, |ours| ours.page_bytes);
        let (mut findings, mut warnings, mut devices) = (Vec::new(), Vec::new(), Vec::new());
        if !self.devices.values().any(Device::has_history) {
            warnings.push(format!("No history was recorded, so the peak is the snapshot's one moment, and growth cannot be seen. {}", self.how_to_record()));
        }
        for (&ordinal, device) in &self.devices {
            let case = Case::new(self, ordinal, Ledger::new(device));
            let peak = Split::at(&case.ledger, case.peak, page_bytes);
            findings.extend(withheld::find(&case, &mut sites));
            let (leaks, doubts) = leak::find(&case, &mut sites);
            findings.extend(leaks);
            warnings.extend(doubts);
            findings.extend(driver::fragmentation(&case, &mut sites, &peak));
            findings.extend(driver::churn(&case, &mut sites));
            findings.extend(oom::find(&case, &mut sites));
            devices.push(DeviceUsage {
                device: ordinal,
                events: case.ledger.end().into(),
                older_blocks: case.ledger.lives.iter().filter(|life| life.born == 0).count() as u64,
                peak_live_bytes: case.peak_in_use,
                peak_withheld_bytes: case.most_withheld.withheld,
                peak_reserved_bytes: case.peak_reserved,
                peak,
                sites: usage::rank(&case, &mut sites),
                timeline: timeline::of_ledger(&case.ledger),
            });
        }
        for finding in findings.iter_mut().filter(|finding| finding.site == sites::UNKNOWN) {
            if self.ebbtide.is_none() {
                finding
                    .evidence
                    .push("No Python stack was recorded for this, so the line is unknown.".into());
            }
        }
        let most = |bytes: fn(&DeviceUsage) -> u64| devices.iter().map(bytes).max().unwrap_or(0);
        Inspection {
            version: JSON_VERSION,
            producer: self.producer(),
            peak_live_bytes: most(|device| device.peak_live_bytes),
            peak_withheld_bytes: most(|device| device.peak_withheld_bytes),
            peak_reserved_bytes: most(|device| device.peak_reserved_bytes),
            findings,
            warnings,
            devices,
            growth: None,
        }
    }

    /// As [`Self::inspect`], and also says which sites grew since `earlier`.
    pub fn inspect_since(&self, earlier: &Recording) -> Inspection {
        Inspection { growth: Some(Growth::between(earlier, self)), ..self.inspect() }
    }
}

/// "24 blocks of 23.4 MiB", or "24 blocks of 1 MiB to 9 MiB".
fn describe_blocks(lives: &[&Life]) -> String {
    let sizes = || lives.iter().map(|life| life.size);
    let (least, most) = (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
    let up_to = if least < most { format!(" to {}", Bytes(most)) } else { String::new() };
    format!("{} of {}{up_to}", counted(lives.len(), "block"), Bytes(least))
}

fn describe_collective(case: &Case<'_>, operation: &str, blocks: usize) -> String {
    let blocks = Count(blocks as u64);
    if case.is_ours() {
        format!("The {operation} used {blocks} of them.")
    } else {
        format!("An NCCL {operation} started right after {blocks} of them were allocated.")
    }
}
