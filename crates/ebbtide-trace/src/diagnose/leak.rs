//! Sites whose memory grows from step to step.
//!
//! Healthy programs also end with many blocks from one site: weights, optimizer state, a cache,
//! the activations of the step in progress. Those come from one step, or are younger than others
//! like them were when they were dropped, or take the place of older ones. A leak is what is left.

use std::cmp::Reverse;

use foldhash::HashSet;

use super::case::Case;
use super::frames::Phase;
use super::sites::Sites;
use super::steps::Sign;
use super::suspect::{Lineup, Suspect};
use super::swelling::{self, Swelling};
use super::{Finding, FindingKind, doubt};
use crate::ledger::{Life, NEVER};
use crate::units::{Bytes, Count, counted};

/// Fewer repetitions than this are no trend.
pub(super) const REPEATS: usize = 4;
const MOST_FINDINGS: usize = 10;
/// The last checks each read the whole history, so only this many suspects get them.
const MOST_EXAMINED: usize = 4 * MOST_FINDINGS;

/// The leaks, or if there are none, warnings about growth that may or may not be one.
pub(super) fn find(case: &Case<'_>, sites: &mut Sites<'_>) -> (Vec<Finding>, Vec<String>) {
    let lineup = Lineup::new(case, sites);
    let (suspects, nameless) = (lineup.suspects(sites), lineup.nameless(sites));
    let significant = case.significance(100, 16 << 20);
    let repeats =
        |suspect: &&Suspect<'_>| significant(repeated_bytes(suspect)) && is_trend(&lineup, suspect);
    let confirmed = |suspect: &&Suspect<'_>| {
        !replaces_older_blocks(case, suspect)
            && (suspect.sign == Sign::Pass || is_in_main_loop(case, suspect))
    };
    let mut leaks: Vec<_> =
        suspects.iter().filter(repeats).take(MOST_EXAMINED).filter(confirmed).collect();
    if leaks.iter().all(|suspect| suspect.site.is_known()) {
        leaks.extend(nameless.iter().filter(repeats).filter(confirmed));
    }
    let leaks = leaks.iter().map(|suspect| describe(case, sites, suspect));
    let mut findings: Vec<_> = leaks.collect();
    for swelling in swelling::leaks(&suspects, &lineup.steps, sites) {
        if significant(swelling.last().size - swelling.first().size) {
            findings.push(describe_swelling(case, sites, &swelling));
        }
    }
    if findings.is_empty() {
        return (findings, doubt::warnings(&lineup, &suspects, sites));
    }
    findings.sort_by_key(|finding| Reverse(finding.bytes));
    findings.truncate(MOST_FINDINGS);
    (findings, Vec::new())
}

/// What the suspect would hold if every step had left what the median one did. One large step,
/// such as the one that makes the gradients, then counts for nothing.
fn repeated_bytes(suspect: &Suspect<'_>) -> u64 {
    let mut bytes: Vec<_> = suspect.rounds.iter().map(|round| round.bytes).collect();
    bytes.sort_unstable();
    let older = suspect.held_bytes() - suspect.kept_bytes();
    older + bytes[(bytes.len() - 1) / 2] * bytes.len() as u64
}

/// Enough steps left blocks behind, through half of the history or up to its end.
fn is_trend(lineup: &Lineup<'_>, suspect: &Suspect<'_>) -> bool {
    let (rounds, end) = (&suspect.rounds, lineup.case.ledger.end());
    // The last step's blocks cannot be overdue yet.
    if rounds.len() < REPEATS || suspect.overdue_rounds() < REPEATS - 1 {
        return false;
    }
    // A pipeline loads one model after another, but not the same one.
    if suspect.phase == Phase::Loading && suspect.equal_rounds() < REPEATS {
        return false;
    }
    let span = suspect.last().born - suspect.first().born;
    if suspect.site.is_known() && lineup.steps.has_stacks {
        return span >= end / 2 || suspect.keeps_pace(rounds.len(), end);
    }
    // Without stacks, weights, gradients and optimizer state look like one site with bursts.
    let usual_pause = span / (rounds.len() as u32 - 1);
    let steady = rounds.windows(2).all(|pair| {
        let pause = pair[1].began - pair[0].began;
        pause <= span / 8 || pause / 2 < usual_pause
    });
    // Nor can layers be told from steps by name, so more is asked of them.
    let whole_steps = suspect.sign == Sign::Pass
        || (rounds.len() >= 2 * REPEATS
            && lineup.steps.mostly_dropped(suspect.first().born, suspect.last().born));
    span >= end / 2 && steady && whole_steps
}

/// Whether most steps dropped about as much that predates the suspect as they added to it.
fn replaces_older_blocks(case: &Case<'_>, suspect: &Suspect<'_>) -> bool {
    let (rounds, first) = (&suspect.rounds, suspect.first().born);
    let mut dropped = vec![0; rounds.len()];
    for life in &case.ledger.lives {
        if life.born < first && (first..NEVER).contains(&life.dropped) {
            dropped[rounds.partition_point(|round| round.began <= life.dropped) - 1] += life.size;
        }
    }
    let replacing = rounds.iter().zip(dropped).filter(|(round, dropped)| 2 * dropped > round.bytes);
    2 * replacing.count() > rounds.len()
}

/// Whether nine in ten of the history's temporary blocks come from the loop that the suspect is
/// in. If not, that loop is only a part of a step, such as an optimizer's walk over the weights.
fn is_in_main_loop(case: &Case<'_>, suspect: &Suspect<'_>) -> bool {
    let temporaries =
        case.ledger.lives.iter().filter(|life| life.born > 0 && life.dropped != NEVER);
    let path = |life: &Life| (life.origin.stack, life.origin.tag);
    let span = suspect.first().born..suspect.last().born;
    let in_loop: HashSet<_> =
        temporaries.clone().filter(|life| span.contains(&life.born)).map(path).collect();
    let outside = temporaries.clone().filter(|life| !in_loop.contains(&path(life))).count();
    outside <= temporaries.count().div_ceil(10)
}

fn describe(case: &Case<'_>, sites: &mut Sites<'_>, suspect: &Suspect<'_>) -> Finding {
    let (first, last, bytes) = (suspect.first(), suspect.last(), suspect.held_bytes());
    let mut finding = case.finding(sites, FindingKind::Leak, bytes, last.origin);
    let held: Vec<_> = suspect.held().collect();
    let freed = suspect.all.iter().filter(|life| life.dropped != NEVER).count();
    finding.evidence.push(format!(
        "{} are still in use, out of {} allocated.",
        super::describe_blocks(&held),
        Count((held.len() + freed) as u64),
    ));
    finding.evidence.push(format!(
        "They piled up in {} steps, from event {} to event {} of {}.",
        Count(suspect.rounds.len() as u64),
        Count(first.born.into()),
        Count(last.born.into()),
        Count(case.ledger.end().into()),
    ));
    if let Some((operation, count)) = case.usual_collective(&suspect.kept) {
        finding.summary =
            format!("{} of {operation} buffers piled up and was never freed.", Bytes(bytes));
        finding.evidence.push(super::describe_collective(case, operation, count));
        finding.collective = Some(operation.into());
        finding.cure = if case.is_ours() {
            format!(
                "Something keeps each {operation}'s handle or buffer, such as a list of work in flight that is never emptied. Drop it; that is safe without a wait."
            )
        } else {
            format!(
                "An asynchronous {operation} keeps its tensor until it is waited on. Call `wait()` on every work handle, or `wait_tensor` on the very tensor that the collective returned."
            )
        };
    } else {
        finding.summary = format!("{} piled up at one site and was never freed.", Bytes(bytes));
        finding.cure = "Find what keeps these blocks: a list or cache that only grows, or a stored result that refers to them, as an autograd graph does. If they are a cache that is still filling, record until it should be full.".into();
    }
    finding
}

fn describe_swelling(case: &Case<'_>, sites: &mut Sites<'_>, swelling: &Swelling<'_>) -> Finding {
    let bytes = swelling.held().map(|life| life.size).sum();
    let blocks = counted(swelling.held().count(), "block");
    let mut finding = case.finding(sites, FindingKind::Leak, bytes, swelling.last().origin);
    finding.summary = format!("{blocks} grew with every step, to {}.", Bytes(bytes));
    finding.evidence.push(format!(
        "A block of {} was replaced by a larger one {} times, while the rest of each step did not grow.",
        Bytes(swelling.first().size),
        Count(swelling.stages.len() as u64 - 1),
    ));
    finding.cure = "Find the tensor that each step concatenates onto. Keep only its end, or move the results to the host.".into();
    finding
}
