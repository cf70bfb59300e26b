//! Growth in the size of blocks and not in their number, as when each step concatenates.

use super::frames::Phase;
use super::leak::REPEATS;
use super::sites::Sites;
use super::steps::{Sign, Steps};
use super::suspect::Suspect;
use crate::ledger::Life;

/// The first block of each size, at a site whose blocks have grown again and again, never shrunk,
/// and been dropped for larger ones.
pub(super) struct Swelling<'a>(Vec<&'a Life>);

impl<'a> Swelling<'a> {
    pub fn of(suspect: &Suspect<'a>) -> Option<Self> {
        let stack = suspect.last().origin.stack;
        let alike = |life: &&Life| life.born > 0 && life.origin.stack == stack;
        let mut blocks: Vec<_> = suspect.all.iter().copied().filter(alike).collect();
        let replaced = blocks.len() > suspect.kept.len() && suspect.rounds.len() < REPEATS;
        blocks.dedup_by_key(|life| life.size);
        (replaced && blocks.len() > REPEATS && blocks.is_sorted_by_key(|life| life.size))
            .then_some(Self(blocks))
    }

    pub fn blocks(&self) -> &[&'a Life] {
        &self.0
    }

    /// Whether it grows once a step, while the steps' other work does not, as it would with a
    /// longer input. Inside a model that is not being trained, it is taken for a KV cache.
    pub fn is_leak(&self, steps: &Steps, sites: &mut Sites<'_>) -> bool {
        let other_work =
            |pair: &[&Life]| steps.traffic(pair[0].born, pair[1].born).0 - pair[1].size;
        let once_a_step =
            |pair: &[&Life]| steps.between(pair[0], pair[1], Phase::Other) == Some(Sign::Pass);
        let (phase, trains) = (sites.phase(self.0[0].origin), |pair: &[&Life]| {
            steps.trains_between(pair[0], pair[1])
        });
        let is_no_cache =
            phase == Phase::Other || (phase.is_forward() && self.0.windows(2).all(trains));
        // The first step also sets things up, so the second is the measure.
        is_no_cache
            && self.0.windows(2).all(once_a_step)
            && other_work(&self.0[self.0.len() - 2..]) <= other_work(&self.0[1..])
    }
}
