//! Findings about memory taken from the driver: too much of it, or the same bytes too often.

use super::case::{Case, heaviest_site};
use super::sites::Sites;
use super::{Finding, FindingKind, Split};
use crate::recording::{Action, Origin};
use crate::units::{Bytes, counted};

/// Below this, waste is the ordinary rounding of a few segments.
const LEAST_WASTE: u64 = 128 << 20;
/// Emptying the cache between a job's few phases is no churn.
const LEAST_CYCLES: usize = 5;

/// Reserved at least half as much again as was ever needed, with proof that pieces were the cause.
pub(super) fn fragmentation(
    case: &Case<'_>,
    sites: &mut Sites<'_>,
    split: &Split,
) -> Option<Finding> {
    let private = case.ledger.device.segments.iter().filter(|segment| segment.pool != (0, 0));
    let private_free: u64 = private
        .map(|segment| {
            segment.size.saturating_sub(segment.blocks.iter().map(|block| block.size).sum())
        })
        .sum();
    // A graph's pool looks idle between replays, but the graph needs it.
    let waste = (case.peak_reserved - case.peak_occupied).saturating_sub(private_free);
    if waste < LEAST_WASTE || 2 * waste < case.peak_occupied {
        return None;
    }

    let (mut misfits, mut free_before_growth, mut most_free) = (Vec::new(), None, 0);
    let mut free = 0;
    for (level, event) in case.ledger.levels() {
        match event.map(|event| (event.action, event)) {
            Some((Action::SegmentAllocate | Action::Map, _)) => {
                free_before_growth = free_before_growth.or(Some(free))
            }
            Some((Action::Allocate, event)) => {
                if let Some(free) = free_before_growth.take()
                    && free >= event.size.max(LEAST_WASTE / 2)
                    && !case.in_private_pool(event.address)
                {
                    misfits.push((event.origin, event.size));
                    most_free = most_free.max(free);
                }
            }
            _ => {}
        }
        free = level.free();
    }
    let grew_by_misfits = 4 * misfits.iter().map(|&(_, size)| size).sum::<u64>() >= waste;
    let trapped = 3 * split.fragmented_bytes.saturating_sub(private_free) >= case.peak.reserved;
    if !grew_by_misfits && !trapped {
        return None;
    }

    let origin = if grew_by_misfits {
        heaviest_site(sites, misfits.iter().copied()).0
    } else {
        let pinning = case.ledger.lives.iter().filter(|life| life.occupies_at(case.peak.moment));
        heaviest_site(sites, pinning.map(|life| (life.origin, 1))).0
    };
    let mut finding = case.finding(sites, FindingKind::Fragmentation, waste, origin);
    finding.summary = format!(
        "{} was reserved for at most {} of blocks, because the free memory was in pieces that did not fit.",
        Bytes(case.peak_reserved),
        Bytes(case.peak_occupied),
    );
    if grew_by_misfits {
        finding.evidence.push(format!(
            "{} went to the driver although the allocator had enough bytes free, up to {}.",
            counted(misfits.len(), "request"),
            Bytes(most_free),
        ));
    }
    finding.evidence.push(format!(
        "At the peak, {} was free between blocks and {} in unused segments.",
        Bytes(split.fragmented_bytes),
        Bytes(split.cached_bytes),
    ));
    finding.cure = fragmentation_cure(case).into();
    Some(finding)
}

pub(super) fn fragmentation_cure(case: &Case<'_>) -> &'static str {
    if case.is_ours() {
        "A block can be stitched only from whole free pages and two ends. Keep long-lived buffers in a pool of their own, or lower `page_size`."
    } else if case.ledger.device.segments.iter().any(|segment| segment.paged) {
        "Expandable segments are already on. Pad sizes to a few fixed ones, make long-lived tensors first, and allocate from fewer streams, since each has its own cache."
    } else {
        "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad sizes to a few fixed ones. `ebbtide replay` shows what ebbtide would reserve for this job."
    }
}

/// Memory given back and taken again, often enough to cost time.
pub(super) fn churn(case: &Case<'_>, sites: &mut Sites<'_>) -> Option<Finding> {
    let (mut given_back, mut cycles, mut just_released) = (0, 0, false);
    let mut retaken: Vec<(Origin, u64)> = Vec::new();
    let mut releases: Vec<(Origin, u64)> = Vec::new();
    let (mut allocations, mut unexplained) = (0, 0);
    let events = &case.ledger.device.events;
    for event in events {
        match event.action {
            Action::SegmentFree | Action::Unmap => {
                given_back += event.size;
                just_released = true;
                releases.push((event.origin, event.size));
            }
            Action::SegmentAllocate | Action::Map if given_back > 0 => {
                let bytes = event.size.min(given_back);
                given_back -= bytes;
                cycles += usize::from(std::mem::take(&mut just_released));
                retaken.push((event.origin, bytes));
            }
            // Growth without a stack of its own is charged to the allocation that follows it.
            Action::Allocate => {
                allocations += 1;
                for (origin, _) in &mut retaken[unexplained..] {
                    if !sites.of(*origin).is_known() {
                        *origin = event.origin;
                    }
                }
                unexplained = retaken.len();
            }
            _ => {}
        }
    }
    let seconds = events.last()?.time_us.saturating_sub(events[0].time_us) as f64 / 1e6;
    let frequent =
        100 * retaken.len() >= allocations || (seconds > 0.0 && retaken.len() as f64 >= seconds);
    if cycles < LEAST_CYCLES || !frequent {
        return None;
    }

    let bytes = retaken.iter().map(|&(_, size)| size).sum();
    let origin = heaviest_site(sites, retaken.iter().copied()).0;
    let mut finding = case.finding(sites, FindingKind::AllocationChurn, bytes, origin);
    finding.summary = format!(
        "Memory was given back to the driver and taken again {}, {} in all.",
        counted(cycles, "time"),
        Bytes(bytes)
    );
    finding.evidence.push(format!(
        "Taking it again needed {}, in a history of {}.",
        counted(retaken.len(), "driver allocation"),
        counted(allocations, "allocation"),
    ));
    let (_, releaser, _) = heaviest_site(sites, releases.iter().copied());
    if releaser.is_known() {
        finding.evidence.push(format!("Most of it was given back from {}.", sites.label(releaser)));
    }
    finding.cure = if case.is_ours() {
        "Take `trim` out of the loop, lengthen `idle_release`, or `reserve` the working set."
    } else {
        "Take `empty_cache()` out of the loop. If there is none, PyTorch is emptying its cache because the device is nearly full: use less memory, or set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
    }
    .into();
    Some(finding)
}
