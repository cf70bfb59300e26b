//! Growth that the history ends too soon to explain. It gets a warning, not a finding.

use super::frames::Phase;
use super::leak::REPEATS;
use super::sites::Sites;
use super::suspect::{Lineup, Suspect};
use super::swelling::Swelling;
use crate::units::{Bytes, counted};

/// What was seen among `suspects`, none of which is known to leak, and what to record next.
pub(super) fn warnings(
    lineup: &Lineup<'_>,
    suspects: &[Suspect<'_>],
    sites: &mut Sites<'_>,
) -> Vec<String> {
    let (significant, device) = (lineup.case.significance(10, 256 << 20), lineup.case.ordinal);
    let (mut piling, mut swelling) = (Vec::new(), Vec::new());
    for suspect in suspects {
        if matches!(suspect.phase, Phase::Constructor | Phase::Loading) {
            continue;
        } else if is_piling_up(lineup, suspect) {
            piling.push(suspect);
        } else if Swelling::of(suspect, &lineup.steps).is_some() {
            swelling.push(suspect);
        }
    }
    let describe = |suspects: &[&Suspect<'_>]| {
        let bytes = suspects.iter().map(|suspect| suspect.kept_bytes()).sum();
        let blocks = counted(suspects.iter().map(|suspect| suspect.kept.len()).sum(), "block");
        let largest = suspects.iter().max_by_key(|suspect| suspect.kept_bytes())?;
        let site = sites.label(largest.site);
        significant(bytes).then(|| format!("{} in {blocks}, the most at {site},", Bytes(bytes)))
    };
    let piled = describe(&piling).map(|what| {
        format!(
            "On device {device}, {what} piled up and is still in use, but the history does not show that repeating from step to step. Activations, gradients and optimizer state look the same. To tell, record {} whole steps or more, or inspect two snapshots from the same point of different steps.",
            REPEATS + 1,
        )
    });
    let swelled = describe(&swelling).map(|what| {
        format!(
            "On device {device}, {what} took the place of ever smaller blocks. A KV cache or a longer input does that, and so does a tensor that is concatenated onto for ever. To tell, record until it should have started afresh."
        )
    });
    piled.into_iter().chain(swelled).collect()
}

/// Still adding blocks when the history ends, more than the site ever had, and not in exchange
/// for others.
fn is_piling_up(lineup: &Lineup<'_>, suspect: &Suspect<'_>) -> bool {
    let end = lineup.case.ledger.end();
    let (allocated, dropped) = lineup.steps.traffic(suspect.first().born - 1, end);
    let recent = (lineup.steps.in_last_pass(suspect.last().born))
        .unwrap_or_else(|| suspect.keeps_pace(suspect.kept.len(), end));
    (suspect.overdue >= REPEATS || suspect.overdue_rounds() > 1)
        && recent
        && allocated.saturating_sub(dropped) >= suspect.kept_bytes() / 2
}
