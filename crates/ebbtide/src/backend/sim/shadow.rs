//! The latest accesses to each byte of an address space, kept by range.

use std::collections::BTreeMap;
use std::ops::Range;

use super::timeline::{Clock, Tick};
use crate::backend::AccessKind;

#[derive(Clone, Copy, Debug)]
pub(super) struct Use {
    pub tick: Tick,
    pub kind: AccessKind,
    pub what: &'static str,
}

impl Use {
    pub fn conflicts_with(&self, kind: AccessKind) -> bool {
        self.kind == AccessKind::Write || kind == AccessKind::Write
    }
}

#[derive(Clone)]
struct Stretch {
    end: u64,
    /// The last write, and each lane's last read since.
    uses: Vec<Use>,
}

#[derive(Default)]
pub(super) struct Shadow {
    stretches: BTreeMap<u64, Stretch>,
    kept_by_last_sweep: usize,
}

impl Shadow {
    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.stretches.len()
    }

    pub fn find(&self, range: Range<u64>, wanted: impl Fn(&Use) -> bool) -> Option<Use> {
        let before_end = self.stretches.range(..range.end).rev();
        before_end
            .take_while(|(_, stretch)| stretch.end > range.start)
            .find_map(|(_, stretch)| stretch.uses.iter().copied().find(&wanted))
    }

    fn cut(&mut self, at: u64) {
        let before = self.stretches.range_mut(..at).next_back();
        if let Some((_, stretch)) = before.filter(|(_, stretch)| stretch.end > at) {
            let tail = stretch.clone();
            stretch.end = at;
            self.stretches.insert(at, tail);
        }
    }

    pub fn forget(&mut self, range: Range<u64>) {
        self.cut(range.start);
        self.cut(range.end);
        while let Some((&start, _)) = self.stretches.range(range.clone()).next() {
            self.stretches.remove(&start);
        }
    }

    /// A write replaces earlier uses: either it is ordered after them, or that has been reported.
    pub fn note(&mut self, range: Range<u64>, new: Use, seen: &Clock) {
        if self.stretches.len() > 2 * self.kept_by_last_sweep + 256 {
            self.sweep(seen);
        }
        if new.kind == AccessKind::Write {
            self.forget(range.clone());
        } else {
            self.cut(range.start);
            self.cut(range.end);
        }
        let mut at = range.start;
        while at < range.end {
            at = match self.stretches.range_mut(at..range.end).next() {
                Some((&start, stretch)) if start == at => {
                    let uses = &mut stretch.uses;
                    uses.retain(|old| old.kind != new.kind || old.tick.lane != new.tick.lane);
                    uses.push(new);
                    stretch.end
                }
                next => {
                    let end = next.map_or(range.end, |(&start, _)| start);
                    let uses = vec![new];
                    self.stretches.insert(at, Stretch { end, uses });
                    end
                }
            };
        }
    }

    /// What the host has seen finish can race with nothing.
    fn sweep(&mut self, seen: &Clock) {
        self.stretches.retain(|_, stretch| {
            stretch.uses.retain(|old| !seen.includes(old.tick));
            !stretch.uses.is_empty()
        });
        self.kept_by_last_sweep = self.stretches.len();
    }
}
