//! The address ranges that an allocator holds from the driver.

use std::collections::BTreeMap;

use crate::recording::{Action, Device, Event};

#[derive(Clone, Copy)]
pub(crate) struct Range {
    pub end: u64,
    pub paged: bool,
}

/// Disjoint ranges by start address. Overlapping or missing input does no harm.
#[derive(Default)]
pub(crate) struct Ranges {
    by_start: BTreeMap<u64, Range>,
    bytes: u64,
}

impl Ranges {
    /// What was held when the history began: the final segments, with every event undone.
    pub fn at_start(device: &Device) -> Self {
        let mut ranges = Self::default();
        for segment in &device.segments {
            ranges.insert(segment.address, segment.size, segment.paged);
        }
        for event in device.events.iter().rev() {
            if event.action.adds_range() {
                ranges.remove(event.address, event.size);
            } else if event.action.removes_range() {
                ranges.insert(event.address, event.size, event.action != Action::SegmentFree);
            }
        }
        ranges
    }

    pub fn apply(&mut self, event: &Event) {
        if event.action.adds_range() {
            self.insert(event.address, event.size, event.action != Action::SegmentAllocate);
        } else if event.action.removes_range() {
            self.remove(event.address, event.size);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, Range)> {
        self.by_start.iter().map(|(&start, &range)| (start, range))
    }

    fn insert(&mut self, start: u64, size: u64, paged: bool) {
        self.remove(start, size);
        self.put(start, Range { end: start.saturating_add(size), paged });
    }

    fn remove(&mut self, start: u64, size: u64) {
        let end = start.saturating_add(size);
        while start < end
            && let Some((&from, &range)) = self.by_start.range(..end).next_back()
            && range.end > start
        {
            self.by_start.remove(&from);
            self.bytes -= range.end - from;
            self.put(from, Range { end: start, ..range });
            self.put(end, range);
        }
    }

    fn put(&mut self, start: u64, range: Range) {
        if start < range.end {
            self.by_start.insert(start, range);
            self.bytes += range.end - start;
        }
    }
}
