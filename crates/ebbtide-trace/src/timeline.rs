//! Memory over a history, thinned to what a chart can show.

use serde::Serialize;

use crate::Recording;
use crate::ledger::{Ledger, Level};

/// About one for each pixel of a chart's width.
const MOST_SAMPLES: usize = 600;

/// How memory stood at one point of a run. The three parts add up to the bytes reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Sample {
    /// The point on the horizontal axis. From a [`Recording`], the number of events so far.
    pub at: f64,
    /// Bytes in use.
    pub live_bytes: u64,
    /// Bytes dropped, but not yet reusable.
    pub pending_bytes: u64,
    /// The rest of what is reserved.
    pub cached_bytes: u64,
}

impl Sample {
    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.live_bytes.saturating_add(self.pending_bytes).saturating_add(self.cached_bytes)
    }
}

impl Recording {
    /// The busiest device's memory over its history, in at most 600 samples that keep the peaks.
    pub fn timeline(&self) -> Vec<Sample> {
        self.device(None).map_or(Vec::new(), |(_, device)| of_ledger(&Ledger::new(device)))
    }
}

pub(crate) fn of_ledger(ledger: &Ledger<'_>) -> Vec<Sample> {
    thin(ledger.levels().map(|(level, _)| level), ledger.end())
}

/// How many consecutive moments one sample stands for.
pub(crate) fn stride(end: u32) -> u32 {
    (end + 1).div_ceil(MOST_SAMPLES as u32)
}

/// Each sample has the fullest moment of its stretch, under the most reserved in that stretch.
pub(crate) fn thin(levels: impl Iterator<Item = Level>, end: u32) -> Vec<Sample> {
    let stride = stride(end);
    let mut kept: Vec<Level> = Vec::new();
    for level in levels {
        match kept.last_mut().filter(|last| last.moment / stride == level.moment / stride) {
            Some(last) => {
                let reserved = last.reserved.max(level.reserved);
                if level.occupied() > last.occupied() {
                    *last = level;
                }
                last.reserved = reserved;
            }
            None => kept.push(level),
        }
    }
    let sample = |level: Level| Sample {
        at: (level.moment / stride * stride).into(),
        live_bytes: level.in_use,
        pending_bytes: level.withheld,
        cached_bytes: level.free(),
    };
    kept.into_iter().map(sample).collect()
}
