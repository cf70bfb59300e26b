//! The order of work inside one capture, whose streams are its *lanes*.
//!
//! A graph's work runs later and many times, so it has a timeline and a tracker of its own, in which
//! the host never sees anything finish. All memory is one block there, by its pages' home addresses.
//! So reusing a dropped block conflicts with its old uses as any other write would.

use std::ops::Range;

use crate::clock::{Stamp, StreamId};
use crate::timeline::Timeline;
use crate::tracker::{AccessKind, BlockId, Slice, Span, Tracker};

const MEMORY: BlockId = BlockId(0);

/// What each lane of a capture follows, and what it has used.
pub struct CaptureOrder {
    /// Its streams are the lanes.
    pub timeline: Timeline,
    tracker: Tracker,
}

impl Default for CaptureOrder {
    fn default() -> Self {
        let mut tracker = Tracker::default();
        tracker.start(Slice::whole(MEMORY), []);
        Self { timeline: Timeline::default(), tracker }
    }
}

impl CaptureOrder {
    /// A use of these home addresses that `lane` must still be ordered after.
    pub fn conflict(
        &mut self,
        homes: Range<u64>,
        lane: StreamId,
        kind: AccessKind,
    ) -> Option<Stamp> {
        self.tracker.conflict(&self.timeline, Slice::new(MEMORY, homes), lane, kind)
    }

    /// As [`Tracker::begin_access`].
    pub fn begin_access(&mut self, homes: Range<u64>, lane: StreamId, kind: AccessKind) {
        self.tracker.begin_access(Slice::new(MEMORY, homes), self.timeline.now(lane), kind);
    }

    /// As [`Tracker::end_access`].
    pub fn end_access(&mut self, homes: Range<u64>, lane: StreamId, kind: AccessKind, span: Span) {
        let slice = Slice::new(MEMORY, homes);
        self.tracker.end_access(slice, self.timeline.now(lane), kind, span);
        self.tracker.tidy(slice, |_| false, |_| false);
    }

    /// The lane may use these addresses unannounced, until [`CaptureOrder::end_owner`].
    pub fn add_owner(&mut self, homes: Range<u64>, lane: StreamId) {
        self.tracker.keep_until_drop(Slice::new(MEMORY, homes), lane);
    }

    /// Whichever buffer lay at these addresses is gone, or will never give way to another.
    pub fn end_owner(&mut self, homes: Range<u64>) {
        self.tracker.end_uses(&self.timeline, Slice::new(MEMORY, homes), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::tests::{wait_for, with_streams};

    #[test]
    fn reused_memory_follows_what_its_old_owners_lane_was_given() {
        let (timeline, [a, b]) = with_streams();
        let mut order = CaptureOrder { timeline, ..CaptureOrder::default() };
        order.add_owner(100..200, a);
        wait_for(&mut order.timeline, b, a);
        assert_eq!(order.conflict(150..300, b, AccessKind::Write), None);
        order.end_owner(150..300);
        assert_eq!(order.conflict(200..300, b, AccessKind::Write), None);
        assert_eq!(order.conflict(150..300, b, AccessKind::Write), Some(order.timeline.now(a)));
    }

    #[test]
    fn an_open_write_that_is_ended_with_its_owner_still_comes_before_a_read() {
        let (timeline, [a, b]) = with_streams();
        let mut order = CaptureOrder { timeline, ..CaptureOrder::default() };
        order.begin_access(100..200, a, AccessKind::Write);
        order.end_access(100..200, a, AccessKind::Write, Span::Open);
        wait_for(&mut order.timeline, b, a);
        order.end_owner(100..200);
        assert_eq!(order.conflict(100..200, b, AccessKind::Read), Some(order.timeline.now(a)));
    }
}
