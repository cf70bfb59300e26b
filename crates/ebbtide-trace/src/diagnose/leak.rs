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
use crate::units::{Bytes, Count};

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
        drops.iter().map(|&moment| self.alive_at(moment)).fold(self.alive_at(from), usize::min)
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
        let kept =
            all.iter().copied().filter(|life| life.born > 0 && life.dropped == NEVER).collect();
        Self { site, all, kept }
    }

    /// What it still holds. Older blocks count if their stack shows that they are the site's.
    fn held(&self) -> Vec<&'a Life> {
        let ours = |life: &&Life| life.dropped == NEVER && (life.born > 0 || self.site.is_known());
        self.all.iter().copied().filter(ours).collect()
    }

    fn is_leaking(&self, case: &Case<'_>, sites: &mut Sites<'_>, run: &Clock) -> bool {
        let own = Clock::new(self.all.iter().copied());
        let times: Vec<_> = self.kept.iter().map(|life| run.born_by(life.born)).collect();
        let span = times[times.len() - 1] - times[0];
        let separate =
            |pair: &&[&Life]| run.dropped_by(pair[0].born) < run.dropped_by(pair[1].born);
        let pattern = Pattern {
            spans_the_run: 2 * span >= run.births.len() - run.born_by(0),
            amid_other_work: 1 + self.kept.windows(2).filter(separate).count() >= REPEATS,
            own,
            times,
            span,
        };
        self.grew_throughout(run, &pattern) || self.is_still_growing(case, sites, run, &pattern)
    }

    /// Step after step left blocks behind, so that even the site's low points rose.
    fn grew_throughout(&self, run: &Clock, pattern: &Pattern) -> bool {
        let (count, first) = (self.kept.len(), pattern.times[0]);
        let quarter = |n: usize| run.births[first - 1 + pattern.span * n / 4];
        let floors = [0, 1, 2, 3].map(|n| pattern.own.floor(quarter(n), quarter(n + 1)));
        let floor_rises =
            floors.windows(2).all(|pair| pair[1] >= pair[0] + count / 8) && floors[3] > floors[1];
        // Without a stack, weights, gradients and optimizer state look like one site with bursts.
        let longest_pause =
            pattern.times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        let steady = self.site.is_known()
            || longest_pause <= (pattern.span / 8).max(2 * pattern.span / count);
        pattern.spans_the_run && pattern.amid_other_work && floor_rises && steady
    }

    /// The history ends in the middle of a run of like blocks that the site never had before.
    fn is_still_growing(
        &self,
        case: &Case<'_>,
        sites: &mut Sites<'_>,
        run: &Clock,
        pattern: &Pattern,
    ) -> bool {
        let (count, middle) = (self.kept.len(), self.kept[(self.kept.len() - 1) / 2]);
        let collective = case.usual_collective(&self.kept).is_some();
        let mostly = |alike: &dyn Fn(&Life) -> bool| {
            2 * self.kept.iter().filter(|life| alike(life)).count() > count
        };
        let one_size = mostly(&|life| life.size == middle.size);
        let one_path =
            self.site.is_known() && mostly(&|life| life.origin.stack == middle.origin.stack);
        let repeats = if pattern.amid_other_work {
            one_size || one_path
        } else {
            one_size && count >= 2 * REPEATS && sites.setup(middle.origin) == Setup::No
        };

        let usual_pause = pattern.span.div_ceil(count - 1);
        let allowed_pause = (3 * usual_pause + 1).max(if collective { count / 2 } else { 0 });
        let recent = run.births.len() - pattern.times[count - 1] <= allowed_pause;
        let higher_than_ever =
            pattern.own.alive_at(NEVER - 1) >= pattern.own.ceiling(middle.born) + count.div_ceil(3);
        (collective || repeats)
            && (self.site.is_known() || pattern.spans_the_run)
            && recent
            && higher_than_ever
    }
}

/// When a suspect's kept blocks were made.
struct Pattern {
    /// All of the suspect's blocks, kept or not.
    own: Clock,
    /// For each kept block, the allocations up to it.
    times: Vec<usize>,
    /// The allocations from the first kept block to the last.
    span: usize,
    spans_the_run: bool,
    /// Whether other blocks were freed in between, as in a loop and unlike in set-up.
    amid_other_work: bool,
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
    leaks.iter().map(|(bytes, suspect)| describe(case, sites, suspect, *bytes)).collect()
}

fn describe(case: &Case<'_>, sites: &mut Sites<'_>, suspect: &Suspect<'_>, bytes: u64) -> Finding {
    let (first, last) = (suspect.kept[0], suspect.kept[suspect.kept.len() - 1]);
    let mut finding = case.finding(sites, FindingKind::Leak, bytes, last.origin);
    let held = suspect.held();
    let freed = suspect.all.iter().filter(|life| life.dropped != NEVER).count();
    finding.evidence.push(format!(
        "{} are still in use, out of {} allocated.",
        super::describe_blocks(&held),
        Count((held.len() + freed) as u64),
    ));
    finding.evidence.push(format!(
        "They piled up from event {} to event {} of {}.",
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
        finding.cure = "Find what keeps these blocks: a list or cache that only grows, or a stored result that refers to them, as an autograd graph does. If they are a cache still filling or the activations of a first step, record a few more steps to tell.".into();
    }
    finding
}
