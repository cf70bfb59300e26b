//! Memory over a history, thinned to what a chart can show.

use serde::Serialize;

use crate::Recording;
use crate::ledger::Ledger;
use crate::recording::Action;

/// About one for each pixel of a chart's width.
const MOST_SAMPLES: usize = 600;

/// How memory stood at one point of a run. The three parts add up to the bytes reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sample {
    /// The point on the horizontal axis. From a [`Recording`], the number of allocations so far.
    pub at: f64,
    /// Bytes in use.
    pub live_bytes: u64,
    /// Bytes dropped, but not yet reusable.
    pub pending_bytes: u64,
    /// The rest of what is reserved.
    pub cached_bytes: u64,
}

impl Sample {
    pub(crate) fn occupied_bytes(&self) -> u64 {
        self.live_bytes.saturating_add(self.pending_bytes)
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.occupied_bytes().saturating_add(self.cached_bytes)
    }
}

impl Recording {
    /// The busiest device's memory over its history, in at most 600 samples that keep the peaks.
    pub fn timeline(&self) -> Vec<Sample> {
        self.device(None).map_or(Vec::new(), |(_, device)| of_ledger(&Ledger::new(device)))
    }
}

/// Sampled at the start, after each allocation, and at the end. The dips between a free and the
/// next allocation would only stripe the chart.
pub(crate) fn of_ledger(ledger: &Ledger<'_>) -> Vec<Sample> {
    let levels = ledger.levels().filter(|(level, event)| {
        level.moment == ledger.end() || event.is_none_or(|event| event.action == Action::Allocate)
    });
    let samples = levels.zip(0u32..).map(|((level, _), at)| Sample {
        at: at.into(),
        live_bytes: level.in_use,
        pending_bytes: level.withheld,
        cached_bytes: level.free(),
    });
    thin(&samples.collect::<Vec<_>>(), MOST_SAMPLES)
}

/// Each sample kept is the fullest of its stretch, under the most reserved in that stretch.
pub(crate) fn thin(samples: &[Sample], most: usize) -> Vec<Sample> {
    let merge = |stretch: &[Sample]| {
        let fullest = stretch.iter().max_by_key(|sample| sample.occupied_bytes())?;
        let reserved = stretch.iter().map(Sample::reserved_bytes).max()?;
        Some(Sample {
            at: stretch[0].at,
            cached_bytes: reserved - fullest.occupied_bytes(),
            ..*fullest
        })
    };
    samples.chunks(samples.len().div_ceil(most).max(1)).filter_map(merge).collect()
}
