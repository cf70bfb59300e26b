//! The lock around the allocator's state.
//!
//! The fast path holds it for tens of nanoseconds, and nothing holds it across a device call. A
//! sleeping mutex needs an atomic exchange to unlock, which is a fifth of an allocation's cost, and
//! under contention its hand-overs cost more than the work. This one unlocks with a plain store,
//! and waiters back off.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::locks::{Holding, Rank};

pub(crate) struct StateGuard<'a, T> {
    guard: SpinMutexGuard<'a, T>,
    _holding: Holding,
    #[cfg(test)]
    _after_release: super::model_check::Switch,
}

impl<T> Deref for StateGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for StateGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// Rounds of waiting, each twice as long as the last, before the thread gives up its core.
const SPINS: u32 = 8;
/// Rounds after which the holder is taken to be descheduled, or to be making a snapshot.
const YIELDS: u32 = 64;

pub(super) struct StateLock<T>(SpinMutex<T>);

impl<T> StateLock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> StateGuard<'_, T> {
        #[cfg(test)]
        drop(super::model_check::Switch);
        StateGuard {
            _holding: Holding::new(Rank::State),
            guard: self.0.try_lock().unwrap_or_else(|| self.wait()),
            #[cfg(test)]
            _after_release: super::model_check::Switch,
        }
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, T> {
        let mut round = 0;
        loop {
            match round {
                ..SPINS => (0..4 << round).for_each(|_| std::hint::spin_loop()),
                SPINS..YIELDS => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            round = (round + 1).min(YIELDS);
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}
