//! Frees that pile up because another stream holds the blocks.

use super::case::{Case, heaviest, heaviest_site};
use super::sites::Sites;
use super::{Finding, FindingKind};
use crate::ledger::Life;
use crate::recording::Action;
use crate::units::{Bytes, counted};

/// A pipeline keeps a block or two in flight on purpose.
const PILE: u64 = 3;

pub(super) fn find(case: &Case<'_>, sites: &mut Sites<'_>) -> Option<Finding> {
    let level = case.most_withheld;
    let held =
        || case.ledger.lives.iter().enumerate().filter(|(_, life)| life.withheld_at(level.moment));
    let lives: Vec<&Life> = held().map(|(_, life)| life).collect();
    let largest = lives.iter().map(|life| life.size).max()?;
    let budget = case.recording.ebbtide.as_ref().and_then(|ours| ours.pending_budget);
    let within_budget = budget
        .is_some_and(|budget| most_withheld_at_growth(case) <= budget.saturating_add(largest));
    let added_to_peak = case.peak_occupied - case.peak_in_use;
    if level.withheld < PILE * largest
        || within_budget
        || !case.significance(10, 256 << 20)(added_to_peak)
    {
        return None;
    }

    let (origin, site, _) = heaviest_site(sites, lives.iter().map(|life| (life.origin, life.size)));
    let own: Vec<&Life> =
        lives.iter().copied().filter(|life| sites.of(life.origin) == site).collect();
    let mut finding = case.finding(sites, FindingKind::WithheldFrees, level.withheld, origin);
    let collective = case.usual_collective(&own);
    let holders = held()
        .filter_map(|(index, life)| Some((case.ledger.holders.get(&index)?.stream, life.size)));
    let stream = heaviest(holders).map(|(stream, _)| case.recording.stream_label(stream));
    let holder = match (collective, &stream) {
        (Some((operation, _)), Some(stream)) => format!("the {operation} on {stream}"),
        (None, Some(stream)) => format!("work on {stream}"),
        (_, None) => "another stream".into(),
    };
    finding.summary = format!(
        "{} had been freed but could not be reused, because {holder} still held it.",
        Bytes(level.withheld)
    );
    finding.evidence.push(format!(
        "{} from this site waited at once{}.",
        super::describe_blocks(&own),
        match lives.len() - own.len() {
            0 => String::new(),
            others => format!(", with {}", counted(others, "other")),
        },
    ));
    finding.evidence.push(format!(
        "The program never used more than {}, but with these blocks the peak was {}.",
        Bytes(case.peak_in_use),
        Bytes(case.peak_occupied),
    ));
    if let Some((operation, count)) = collective {
        finding.collective = Some(operation.into());
        finding.evidence.push(super::describe_collective(case, operation, count));
    }
    finding.cure = match (case.is_ours(), budget) {
        (false, _) => "With `record_stream`, a block stays unusable until the host sees the other stream finish, and the host runs far ahead. Make the allocating stream wait for the other one before the tensor is dropped, and remove `record_stream`.",
        (true, None) => "Set `pending_budget`, which is off here, and wait on the work from the allocating stream before dropping the buffer, with no `record_stream`.",
        (true, Some(_)) => "Wait on the work from the allocating stream before dropping the buffer. The pending budget never waits on a send or a receive.",
    }
    .into();
    Some(finding)
}

/// The pending budget applies only when memory would otherwise grow.
fn most_withheld_at_growth(case: &Case<'_>) -> u64 {
    let growths = case
        .ledger
        .levels()
        .filter(|(_, event)| event.is_some_and(|event| event.action == Action::Map));
    growths.map(|(level, _)| level.withheld).max().unwrap_or(0)
}
