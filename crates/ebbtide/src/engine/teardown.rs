//! The end of a runtime: once its streams have drained, everything goes back to the driver.

use std::ops::Range;
use std::time::{Duration, Instant};

use ebbtide_core::Heap;

use super::mapping::give_back_all;
use super::reclaim::GRACE;
use super::{Engine, State};
use crate::backend::{Backend, RawEvent};
use crate::locks::Unlocked;
use crate::{Result, background};

struct Remains {
    backend: Unlocked<dyn Backend>,
    state: State,
    addresses: Range<u64>,
    /// The last fence of each stream; `None` if one could not be had.
    last_fences: Option<Vec<RawEvent>>,
    deadline: Duration,
}

impl Drop for Engine {
    fn drop(&mut self) {
        let work: Vec<_> = self.state().timeline.ended().collect();
        let fences: Result<Vec<_>> = work.into_iter().map(|stamp| self.fence(stamp)).collect();
        let mut state = self.state();
        let empty = State::new(Heap::new(0..0, state.heap.policy), None);
        let remains = Remains {
            backend: self.backend.clone(),
            state: std::mem::replace(&mut *state, empty),
            addresses: self.addresses.clone(),
            last_fences: fences.ok().map(|fences| {
                fences.into_iter().flatten().map(|ticket| RawEvent(ticket.event)).collect()
            }),
            deadline: self.settings.deadline,
        };
        drop(state);
        if remains.drains(GRACE) {
            return remains.release();
        }
        background::tear_down(remains, |remains| {
            if remains.drains(remains.deadline) {
                return remains.release();
            }
            tracing::warn!("a runtime's work never finished, so its memory stays mapped");
            std::mem::forget(remains);
        });
    }
}

impl Remains {
    fn drains(&self, timeout: Duration) -> bool {
        let began = Instant::now();
        let finished = |&event: &RawEvent| {
            let left = timeout.saturating_sub(began.elapsed());
            matches!(self.backend.finished(event, left), Ok(true))
        };
        self.last_fences.as_ref().is_some_and(|fences| fences.iter().all(finished))
    }

    fn release(mut self) {
        let backend = &*self.backend;
        give_back_all(backend, self.state.heap.take_all(), self.addresses);
        self.state.timeline.events().for_each(|event| backend.destroy_event(RawEvent(event)));
    }
}
