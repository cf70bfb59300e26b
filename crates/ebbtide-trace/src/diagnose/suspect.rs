//! Blocks that outlive the history, grouped by where they came from and by step.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::case::Case;
use super::frames::Phase;
use super::sites::{Site, Sites};
use super::steps::{Sign, Steps};
use crate::ledger::{Life, Moment, NEVER};
use crate::names::Stack;

/// The blocks of one site, or with no stack to go by, of one size.
pub(super) struct Suspect<'a> {
    pub site: Site,
    /// That of the last kept block.
    pub phase: Phase,
    pub all: Vec<&'a Life>,
    /// Born within the history and never dropped, oldest first. There is at least one.
    pub kept: Vec<&'a Life>,
    /// The kept blocks, step by step.
    pub rounds: Vec<Round>,
    /// The weakest sign that parted two rounds.
    pub sign: Sign,
    /// The kept blocks that are older than any like them was when it was dropped.
    pub overdue: usize,
}

/// What one step left behind.
pub(super) struct Round {
    pub began: Moment,
    pub bytes: u64,
    pub overdue: bool,
}

impl<'a> Suspect<'a> {
    pub fn first(&self) -> &'a Life {
        self.kept[0]
    }

    pub fn last(&self) -> &'a Life {
        self.kept[self.kept.len() - 1]
    }

    pub fn kept_bytes(&self) -> u64 {
        self.rounds.iter().map(|round| round.bytes).sum()
    }

    /// The most rounds in a row that left the same number of bytes.
    pub fn equal_rounds(&self) -> usize {
        self.rounds.chunk_by(|a, b| a.bytes == b.bytes).map(<[_]>::len).max().unwrap_or(0)
    }

    pub fn overdue_rounds(&self) -> usize {
        self.rounds.iter().filter(|round| round.overdue).count()
    }

    /// What it still holds. Older blocks count if their stack shows that they are the site's.
    pub fn held(&self) -> impl Iterator<Item = &'a Life> {
        let ours = |life: &&Life| life.dropped == NEVER && (life.born > 0 || self.site.is_known());
        self.all.iter().copied().filter(ours)
    }

    pub fn held_bytes(&self) -> u64 {
        self.held().map(|life| life.size).sum()
    }

    /// Whether the history ends before the next of `count` evenly spaced blocks is long overdue.
    pub fn keeps_pace(&self, count: usize, end: Moment) -> bool {
        let usual_pause = (self.last().born - self.first().born).div_ceil(count.max(2) as u32 - 1);
        (end - self.last().born) / 3 <= usual_pause
    }
}

/// Finds the suspects of one device.
pub(super) struct Lineup<'a> {
    pub case: &'a Case<'a>,
    pub steps: Steps,
    /// The longest that a block of each [`Self::kind`] lived before it was dropped.
    longest_lives: HashMap<(Stack, u64), Moment>,
}

impl<'a> Lineup<'a> {
    pub fn new(case: &'a Case<'a>, sites: &mut Sites<'_>) -> Self {
        let steps = Steps::new(&case.ledger, sites);
        let mut lineup = Self { case, steps, longest_lives: HashMap::default() };
        for life in case.ledger.lives.iter().filter(|life| life.dropped != NEVER) {
            let longest = lineup.longest_lives.entry(lineup.kind(life)).or_default();
            *longest = (life.dropped - life.born).max(*longest);
        }
        lineup
    }

    /// Blocks are alike if they have the same stack, or without one, the same size.
    fn kind(&self, life: &Life) -> (Stack, u64) {
        match self.steps.has_stacks && !life.origin.stack.is_empty() {
            true => (life.origin.stack, 0),
            false => (Stack::default(), life.size),
        }
    }

    fn is_overdue(&self, life: &Life) -> bool {
        let age = self.case.ledger.end() - life.born;
        self.longest_lives.get(&self.kind(life)).is_none_or(|&longest| age > longest)
    }

    fn may_leak(&self, life: &Life, sites: &mut Sites<'_>) -> bool {
        sites.phase(life.origin) != Phase::Lasting && !self.case.in_private_pool(life.address)
    }

    /// Those that hold the most come first.
    pub fn suspects(&self, sites: &mut Sites<'_>) -> Vec<Suspect<'a>> {
        let mut groups = HashMap::<(Site, u64, bool), Vec<&Life>>::default();
        for life in &self.case.ledger.lives {
            if self.may_leak(life, sites) {
                let site = sites.of(life.origin);
                let size = if site.is_known() { 0 } else { life.size };
                // Under a framework, one line of the program both loads the weights and trains.
                let is_weight = sites.phase(life.origin) == Phase::Loading;
                groups.entry((site, size, is_weight)).or_default().push(life);
            }
        }
        let suspect = |((site, _, _), all)| self.suspect(site, all, sites);
        let mut suspects: Vec<_> = groups.into_iter().filter_map(suspect).collect();
        suspects
            .sort_by_cached_key(|suspect| (Reverse(suspect.held_bytes()), suspect.first().born));
        suspects
    }

    /// Every block with no site, since sizes that vary leave no group to suspect. What came
    /// before the first free is taken for set-up.
    pub fn nameless(&self, sites: &mut Sites<'_>) -> Option<Suspect<'a>> {
        let all = self.case.ledger.lives.iter().filter(|life| {
            !sites.of(life.origin).is_known()
                && self.may_leak(life, sites)
                && self.steps.traffic(0, life.born).1 > 0
        });
        self.suspect(Site::default(), all.collect(), sites)
    }

    fn suspect(
        &self,
        site: Site,
        all: Vec<&'a Life>,
        sites: &mut Sites<'_>,
    ) -> Option<Suspect<'a>> {
        let kept: Vec<_> =
            all.iter().copied().filter(|life| life.born > 0 && life.dropped == NEVER).collect();
        let phase = sites.phase(kept.last()?.origin);
        let by_collective = self.piles_up_by_collective(&kept, phase);
        let (mut rounds, mut sign, mut overdue) = (Vec::<Round>::new(), Sign::Pass, 0);
        for (at, life) in kept.iter().enumerate() {
            let parted = match at {
                0 => Some(Sign::Pass),
                _ if by_collective => Some(Sign::Pass),
                _ => self.steps.between(kept[at - 1], life, sites.phase(life.origin)),
            };
            if let Some(parted) = parted {
                sign = sign.min(parted);
                rounds.push(Round { began: life.born, bytes: 0, overdue: false });
            }
            let (round, is_overdue) = (rounds.last_mut()?, self.is_overdue(life));
            round.bytes += life.size;
            round.overdue |= is_overdue;
            overdue += usize::from(is_overdue);
        }
        Some(Suspect { site, phase, all, kept, rounds, sign, overdue })
    }

    /// Whether each block is a collective's buffer with no reason to stay, so that each collective
    /// counts as a step.
    fn piles_up_by_collective(&self, kept: &[&Life], phase: Phase) -> bool {
        let (first, last) = (kept[0], kept[kept.len() - 1]);
        let no_reason = match phase {
            Phase::Other | Phase::Unknown => true,
            // Activations that are saved for a backward pass pile up beside many others.
            Phase::Forward | Phase::Layer => {
                let (allocated, dropped) = self.steps.traffic(first.born, last.born);
                allocated.saturating_sub(dropped) / 2 < kept[1..].iter().map(|life| life.size).sum()
            }
            Phase::Backward | Phase::Constructor | Phase::Loading | Phase::Lasting => false,
        };
        no_reason && self.case.usual_collective(kept).is_some()
    }
}
