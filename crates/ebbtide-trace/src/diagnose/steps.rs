//! Where one step of the program ends and the next begins.
//!
//! A history does not mark its steps, and a model's layers repeat just as steps do. Stacks tell
//! them apart: a step begins when the program enters its model again. Where they show no such
//! thing, the only sign left is that memory was given back.

use super::frames::Phase;
use super::sites::Sites;
use crate::ledger::{Ledger, Life, Moment};
use crate::recording::Action;

/// What shows that a step ended, from the weakest sign to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    /// Memory was given back, as it is in any loop.
    Frees,
    /// A new pass through the model began, or a collective that counts as one.
    Pass,
}

pub(super) struct Steps {
    pub has_stacks: bool,
    /// When each pass of that kind began.
    forward: Vec<Moment>,
    backward: Vec<Moment>,
    /// The bytes allocated and the bytes dropped, up to each moment.
    totals: Vec<(u64, u64)>,
}

impl Steps {
    pub fn new(ledger: &Ledger<'_>, sites: &mut Sites<'_>) -> Self {
        let events = &ledger.device.events;
        let (mut forward, mut backward) = (Vec::new(), Vec::new());
        let (mut before, mut has_stacks) = (Phase::Unknown, false);
        for (event, moment) in events.iter().zip(1..) {
            match (event.action, sites.phase(event.origin)) {
                (Action::Allocate, phase) => {
                    has_stacks |= phase != Phase::Unknown || !event.origin.tag.is_empty();
                    if phase.is_forward() && !before.is_forward() {
                        forward.push(moment);
                    } else if phase == Phase::Backward && before != phase {
                        backward.push(moment);
                    }
                    before = phase;
                }
                // A loop that allocates nothing itself still drops its last result.
                (Action::FreeRequested, Phase::Other) if !ledger.device.frees_name_allocation => {
                    before = Phase::Other;
                }
                _ => {}
            }
        }

        let mut totals = vec![(0, 0); events.len() + 1];
        for life in &ledger.lives {
            totals[life.born as usize].0 += life.size;
            if let Some(total) = totals.get_mut(life.dropped as usize) {
                total.1 += life.size;
            }
        }
        for at in 1..totals.len() {
            totals[at] = (totals[at].0 + totals[at - 1].0, totals[at].1 + totals[at - 1].1);
        }
        Self { has_stacks, forward, backward, totals }
    }

    /// When each forward pass began or, if the stacks show none, each backward pass.
    fn passes(&self) -> &[Moment] {
        if self.forward.is_empty() { &self.backward } else { &self.forward }
    }

    /// The bytes allocated and the bytes dropped after `from`, up to `to`.
    pub fn traffic(&self, from: Moment, to: Moment) -> (u64, u64) {
        let (from, to) = (self.totals[from as usize], self.totals[to as usize]);
        (to.0 - from.0, to.1 - from.1)
    }

    /// A step keeps little of what it allocates. A layer keeps much, for the backward pass.
    pub fn mostly_dropped(&self, from: Moment, to: Moment) -> bool {
        let (allocated, dropped) = self.traffic(from, to);
        dropped >= allocated - allocated / 4
    }

    /// Whether no pass began after `moment`. `None` if the history shows no passes at all.
    pub fn in_last_pass(&self, moment: Moment) -> Option<bool> {
        self.passes().last().map(|&last| last <= moment)
    }

    pub fn passes_between(&self, earlier: &Life, later: &Life) -> bool {
        any_between(self.passes(), earlier, later)
    }

    pub fn trains_between(&self, earlier: &Life, later: &Life) -> bool {
        any_between(&self.backward, earlier, later)
    }

    /// Why `later`, allocated in `phase`, belongs to another step than `earlier`, if it does.
    pub fn between(&self, earlier: &Life, later: &Life, phase: Phase) -> Option<Sign> {
        if self.passes_between(earlier, later) {
            return Some(Sign::Pass);
        }
        let (_, dropped) = self.traffic(earlier.born, later.born);
        let mostly_dropped = self.mostly_dropped(earlier.born, later.born);
        let ended = match phase {
            _ if !self.has_stacks => mostly_dropped,
            Phase::Forward | Phase::Constructor => self.passes().len() <= 1 && mostly_dropped,
            Phase::Other | Phase::Unknown => self.passes().is_empty() && dropped > 0,
            Phase::Layer | Phase::Backward | Phase::Loading | Phase::Lasting => false,
        };
        ended.then_some(Sign::Frees)
    }
}

fn any_between(moments: &[Moment], earlier: &Life, later: &Life) -> bool {
    let count_by = |life: &Life| moments.partition_point(|&moment| moment <= life.born);
    count_by(earlier) < count_by(later)
}
