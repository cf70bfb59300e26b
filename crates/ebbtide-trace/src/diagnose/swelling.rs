//! Growth in the size of blocks and not in their number, as when each step concatenates.

use super::frames::Phase;
use super::leak::REPEATS;
use super::sites::Sites;
use super::steps::Steps;
use super::suspect::Suspect;
use crate::ledger::{Life, Moment, NEVER};

/// Blocks of one stack that have been dropped for larger ones again and again, and still are.
pub(super) struct Swelling<'a> {
    blocks: Vec<&'a Life>,
    /// The first block of each size. Where a step makes several, only its largest counts.
    pub stages: Vec<&'a Life>,
}

impl<'a> Swelling<'a> {
    pub fn of(suspect: &Suspect<'a>, steps: &Steps) -> Option<Self> {
        let stack = suspect.last().origin.stack;
        let alike = |life: &&Life| life.born > 0 && life.origin.stack == stack;
        let blocks: Vec<_> = suspect.all.iter().copied().filter(alike).collect();
        let replaced = blocks.len() > suspect.kept.len() && suspect.rounds.len() < REPEATS;
        if !replaced {
            return None;
        }
        let passes = blocks.chunk_by(|earlier, later| !steps.passes_between(earlier, later));
        let mut stages: Vec<_> =
            passes.filter_map(|pass| pass.iter().copied().max_by_key(|life| life.size)).collect();
        if stages.len() <= REPEATS {
            // The stacks show too few steps to go by.
            stages.clone_from(&blocks);
        } else if stages[stages.len() - 2].size == stages[stages.len() - 1].size {
            return None;
        }
        stages.dedup_by_key(|life| life.size);
        (stages.len() > REPEATS && stages.is_sorted_by_key(|life| life.size))
            .then_some(Self { blocks, stages })
    }

    pub fn first(&self) -> &'a Life {
        self.stages[0]
    }

    pub fn last(&self) -> &'a Life {
        self.stages[self.stages.len() - 1]
    }

    pub fn held(&self) -> impl Iterator<Item = &'a Life> {
        self.blocks.iter().copied().filter(|life| life.dropped == NEVER)
    }

    /// Inside a model that is not being trained, growth is taken for a KV cache's.
    fn grows_by_step(&self, steps: &Steps, sites: &mut Sites<'_>) -> bool {
        let phase = sites.phase(self.first().origin);
        self.stages.windows(2).all(|pair| {
            let trains = || phase.is_forward() && steps.trains_between(pair[0], pair[1]);
            steps.passes_between(pair[0], pair[1]) && (phase == Phase::Other || trains())
        })
    }
}

/// Those that grow from step to step while the other work does not, as it would with longer inputs.
pub(super) fn leaks<'a>(
    suspects: &[Suspect<'a>],
    steps: &Steps,
    sites: &mut Sites<'_>,
) -> Vec<Swelling<'a>> {
    let swellings = suspects.iter().filter_map(|suspect| Swelling::of(suspect, steps));
    let mut growing: Vec<_> = swellings.filter(|it| it.grows_by_step(steps, sites)).collect();

    // What they have allocated between them, up to each of their blocks.
    let blocks = growing.iter().flat_map(|swelling| &swelling.blocks);
    let mut totals: Vec<_> = blocks.map(|life| (life.born, life.size)).chain([(0, 0)]).collect();
    totals.sort_unstable();
    (1..totals.len()).for_each(|at| totals[at].1 += totals[at - 1].1);
    let theirs_by = |moment: Moment| totals[totals.partition_point(|it| it.0 <= moment) - 1].1;

    growing.retain(|Swelling { stages, .. }| {
        let other_work = |stage: usize| {
            let (from, to) = (stages[stage].born, stages[stage + 1].born);
            steps.traffic(from, to).0 - (theirs_by(to) - theirs_by(from))
        };
        // The first step also sets things up, so the second is the measure.
        other_work(stages.len() - 2) <= other_work(1)
    });
    growing
}
