//! What led to a failed request.

use super::case::{Case, heaviest_site};
use super::sites::Sites;
use super::{Finding, FindingKind, driver};
use crate::recording::Action;
use crate::units::{Bytes, counted};

/// Explains the last failure, which is the one that a job dies of.
pub(super) fn find(case: &Case<'_>, sites: &mut Sites<'_>) -> Option<Finding> {
    let failures = case.ledger.levels().filter_map(|(level, event)| {
        event.filter(|event| event.action == Action::OutOfMemory).map(|event| (level, event))
    });
    let (earlier, (level, event)) = failures.enumerate().last()?;
    let (request, device_free) = (event.size, event.address);

    let mut finding = case.finding(sites, FindingKind::Oom, request, event.origin);
    finding.evidence.push(format!(
        "The allocator held {}: {} in use, {} freed but withheld and {} free. The device had {} left.",
        Bytes(level.reserved),
        Bytes(level.in_use),
        Bytes(level.withheld),
        Bytes(level.free()),
        Bytes(device_free),
    ));
    let in_use = case.ledger.lives.iter().filter(|life| life.in_use_at(level.moment));
    let (_, site, bytes) = heaviest_site(sites, in_use.map(|life| (life.origin, life.size)));
    if site.is_known() {
        finding.evidence.push(format!(
            "The largest user was {}, with {}.",
            sites.label(site),
            Bytes(bytes)
        ));
    }
    if earlier > 0 {
        finding.evidence.push(format!("{} failed before this one.", counted(earlier, "request")));
    }

    let fits_with = |bytes: u64| request <= device_free.saturating_add(bytes);
    let (cause, cure) = if fits_with(0) && case.is_ours() {
        (
            "at the runtime's limit or a pool's cap",
            "Raise the `limit` or the cap, or free what the largest users hold. If a leak is reported too, mend that first.",
        )
    } else if fits_with(0) {
        (
            "although the device had room",
            "Look for a cap on the process or the pool, or for another process that took the memory at that moment.",
        )
    } else if fits_with(level.free()) {
        ("because the free memory was in pieces too small for it", driver::fragmentation_cure(case))
    } else if fits_with(level.free() + level.withheld) {
        (
            "because freed blocks were still held by another stream",
            "Make the allocating stream wait for the other one before the blocks are freed.",
        )
    } else if fits_with(level.reserved) {
        (
            "because too much was in use",
            "Free or shrink what the largest users hold, or make the batch smaller. If a leak is reported too, mend that first.",
        )
    } else {
        (
            "and would have failed with nothing else allocated",
            "Check the shape that is computed at this site, and whether other processes fill the device.",
        )
    };
    finding.summary = format!("A request for {} ran out of memory {cause}.", Bytes(request));
    finding.cure = cure.into();
    Some(finding)
}
