//! Leaving events alone while the application says that it may be capturing.
//!
//! Asking each known stream is not enough for a fence over the whole device: the capture may be on
//! a stream that the runtime has not met, or begin just after the question.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::Engine;

#[derive(Default)]
pub(super) struct Pauses {
    open: AtomicUsize,
    /// Calls that found no pause open, and have not yet returned.
    calls: AtomicUsize,
}

impl Pauses {
    pub fn any(&self) -> bool {
        self.open.load(SeqCst) > 0
    }

    /// Makes a short call, unless a pause is open. None opens meanwhile.
    pub fn unless_any<R>(&self, call: impl FnOnce() -> R) -> Option<R> {
        self.calls.fetch_add(1, SeqCst);
        let result = (!self.any()).then(call);
        self.calls.fetch_sub(1, SeqCst);
        result
    }
}

/// While one exists, the runtime records no event and asks about none. Its streams all count as
/// being captured, so blocks that other streams have used stay pending. Upkeep unmaps nothing.
pub struct Pause(Arc<Engine>);

impl Pause {
    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        engine.pauses.open.fetch_add(1, SeqCst);
        while engine.pauses.calls.load(SeqCst) > 0 {
            std::thread::yield_now();
        }
        Self(engine.clone())
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.pauses.open.fetch_sub(1, SeqCst);
    }
}
