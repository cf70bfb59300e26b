//! Sites that keep allocating blocks and never free them.
//!
//! Healthy programs also end with many blocks from one site: weights, optimizer state, a cache,
//! the activations of the step in progress. What sets a leak apart is when its blocks were made.
//! Either they were left behind all through the run, or they are still being made at its end, in
//! numbers that the site never reached before. Time is counted in allocations, so that idle
//! stretches and missing timestamps change nothing.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::case::Case;
use super::sites::{Setup, Site, Sites};
use super::{Finding, FindingKind};
use crate::ledger::{Life, Moment, NEVER};
use crate::units::{Bytes, Count, counted};

/// Fewer repetitions than this are no trend.
const REPEATS: usize = 4;
const MOST_FINDINGS: usize = 10;

/// When every block of the history was born and dropped, each sorted.
struct Clock {
    births: Vec<Moment>,
    drops: Vec<Moment>,
}

impl Clock {
    fn new<'a>(lives: impl Iterator<Item = &'a Life>) -> Self {
        let (mut births, mut drops): (Vec<_>, Vec<_>) =
            lives.map(|life| (life.born, life.dropped)).unzip();
        births.sort_unstable();
        drops.sort_unstable();
        Self { births, drops }
    }

    fn born_by(&self, moment: Moment) -> usize {
        self.births.partition_point(|&born| born <= moment)
    }

    fn dropped_by(&self, moment: Moment) -> usize {
        self.drops.partition_point(|&dropped| dropped <= moment)
    }

    fn alive_at(&self, moment: Moment) -> usize {
        self.born_by(moment) - self.dropped_by(moment)
    }

    /// The fewest blocks alive at any time from `from` to `to`.
    fn floor(&self, from: Moment, to: Moment) -> usize {
        let drops = &self.drops[self.dropped_by(from)..self.dropped_by(to)];
        drops
            .iter()
            .map(|&moment| self.alive_at(moment))
            .fold(self.alive_at(from), usize::min)
    }

    /// The most blocks alive at any time up to `to`.
    fn ceiling(&self, to: Moment) -> usize {
        self.births[..self.born_by(to)]
            .iter()
            .map(|&moment| self.alive_at(moment))
            .max()
            .unwrap_or(0)
    }
}

/// The blocks of one site, or with no stack to go by, of one size.
struct Suspect<'a> {
    site: Site,
    all: Vec<&'a Life>,
    /// Born within the history and never dropped, oldest first.
    kept: Vec<&'a Life>,
}

impl<'a> Suspect<'a> {
    fn new(site: Site, all: Vec<&'a Life>) -> Self {
        let kept = all
            .iter()
            .copied()
            .filter(|life| life.born > 0 && life.dropped == NEVER)
            .collect();
        Self { site, all, kept }
    }

    /// What it still holds. Older blocks count if their stack shows that they are the site's.
    fn held(&self) -> Vec<&'a Life> {
        let ours = |life: &&Life| life.dropped == NEVER && (life.born > 0 || self.site.is_known());
        self.all.iter().copied().filter(ours).collect()
    }

    fn is_leaking(&self, case: &Case<'_>, sites: &mut Sites<'_>, run: &Clock) -> bool {
        let (count, own) = (self.kept.len(), Clock::new(self.all.iter().copied()));
        let (first, last) = (
            run.born_by(self.kept[0].born),
            run.born_by(self.kept[count - 1].born),
        );
        let span = last - first;
        let spans_the_run = 2 * span >= run.births.len() - run.born_by(0);
        let separate =
            |pair: &&[&Life]| run.dropped_by(pair[0].born) < run.dropped_by(pair[1].born);
        let amid_other_work = 1 + self.kept.windows(2).filter(separate).count() >= REPEATS;

        let quarter = |n: usize| run.births[first - 1 + span * n / 4];
        let floors = [0, 1, 2, 3].map(|n| own.floor(quarter(n), quarter(n + 1)));
        let floor_rises =
            floors.windows(2).all(|pair| pair[1] >= pair[0] + count / 8) && floors[3] > floors[1];
        if spans_the_run && amid_other_work && floor_rises {
            return true;
        }

        let collective = case.usual_collective(&self.kept).is_some();
        let constructing = !amid_other_work && sites.setup(self.kept[0].origin) == Setup::Perhaps;
        let usual_gap = span.div_ceil(count - 1);
        let allowed_pause = (3 * usual_gap + 1).max(if collective { count / 2 } else { 0 });
        let still_growing = run.births.len() - last <= allowed_pause;
        let earlier_most = own.ceiling(self.kept[(count - 1) / 2].born);
        let higher_than_ever = own.alive_at(NEVER - 1) >= earlier_most + count.div_ceil(3);
        (count >= 2 * REPEATS || collective || amid_other_work)
            && (self.site.is_known() || spans_the_run)
            && !constructing
            && still_growing
            && higher_than_ever
    }
}

pub(super) fn find(case: &Case<'_>, sites: &mut Sites<'_>) -> Vec<Finding> {
    let mut groups = HashMap::<(Site, u64), Vec<&Life>>::default();
    let mut nameless = Vec::new();
    for life in &case.ledger.lives {
        if sites.setup(life.origin) != Setup::Yes && !case.in_private_pool(life.address) {
            let site = sites.of(life.origin);
            nameless.extend((!site.is_known()).then_some(life));
            groups
                .entry((site, if site.is_known() { 0 } else { life.size }))
                .or_default()
                .push(life);
        }
    }
    let run = Clock::new(case.ledger.lives.iter());
    let significant = case.significance(100, 16 << 20);
    let mut confirm = |((site, _), all)| {
        let suspect = Suspect::new(site, all);
        let bytes = suspect.held().iter().map(|life| life.size).sum();
        (suspect.kept.len() >= REPEATS
            && significant(bytes)
            && suspect.is_leaking(case, sites, &run))
        .then_some((bytes, suspect))
    };
    let mut leaks: Vec<_> = groups.into_iter().filter_map(&mut confirm).collect();
    if leaks.iter().all(|(_, suspect)| suspect.site.is_known()) {
        // Sizes that vary leave no group to suspect. Take all that came after the first free.
        nameless.retain(|life| run.dropped_by(life.born) > 0);
        leaks.extend(confirm(((Site::default(), 0), nameless)));
    }
    leaks.sort_by_key(|(bytes, suspect)| (Reverse(*bytes), suspect.kept[0].born));
    leaks.truncate(MOST_FINDINGS);
    leaks
        .iter()
        .map(|(bytes, suspect)| describe(case, sites, suspect, *bytes))
        .collect()
}

fn describe(case: &Case<'_>, sites: &mut Sites<'_>, suspect: &Suspect<'_>, bytes: u64) -> Finding {
    let (first, last) = (suspect.kept[0], suspect.kept[suspect.kept.len() - 1]);
    let mut finding = case.finding(sites, FindingKind::Leak, bytes, last.origin);
    let held = suspect.held();
    let freed = suspect
        .all
        .iter()
        .filter(|life| life.dropped != NEVER)
        .count();
    finding.evidence.push(format!(
        "{} are still in use, and {} freed.",
        super::describe_blocks(&held),
        if freed == 0 {
            "none was".into()
        } else {
            format!("{} got", counted(freed, "other"))
        },
    ));
    finding.evidence.push(format!(
        "They piled up from event {} to event {} of {}.",
        Count(first.born.into()),
        Count(last.born.into()),
        Count(case.ledger.end().into()),
    ));
    if let Some((operation, count)) = case.usual_collective(&suspect.kept) {
        finding.summary = format!(
            "{} of {operation} buffers piled up and was never freed.",
            Bytes(bytes)
        );
        finding
            .evidence
            .push(super::describe_collective(case, operation, count));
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
        finding.cure = "Find what keeps these blocks: a list or cache that only grows, or a stored result that keeps its autograd graph. If they are a cache still filling or the activations of a first step, record a few more steps to tell.".into();
    }
    finding
}
