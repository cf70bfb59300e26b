//! The rules of locking, which debug builds assert and release builds pay nothing for.
//!
//! A thread takes the engine's locks in the order of their [`Rank`]s, so they cannot deadlock. And
//! it never calls a backend with the state lock held, so nobody spins behind a device.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The engine's locks, outermost first. A drop takes none before `Roster`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rank {
    /// Held while a pool falls asleep or wakes.
    Sleep,
    /// Held while a named pool replaces its memory.
    Pool,
    /// Held during the launch of any graph of a pool.
    Launch,
    /// Held during a call on a link. A launch takes several, by their communicators' numbers.
    Turn,
    /// A stream's capture.
    Session,
    /// What a capture has gathered.
    Capture,
    /// A runtime's open communicators.
    Roster,
    /// One communicator's calls.
    Watch,
    /// The allocator's state.
    State,
    /// Nothing is taken under it.
    Leaf,
}

#[cfg(debug_assertions)]
thread_local! {
    /// One bit for each rank.
    static HELD: std::cell::Cell<u16> = const { std::cell::Cell::new(0) };
}

/// Says that this thread holds a lock, or is waiting for it.
pub(crate) struct Holding {
    #[cfg(debug_assertions)]
    bit: u16,
}

impl Holding {
    #[cfg(debug_assertions)]
    #[track_caller]
    pub fn new(rank: Rank) -> Self {
        let (held, bit) = (HELD.get(), 1 << rank as u16);
        let others = if rank == Rank::Turn { held & !bit } else { held };
        assert!(
            others < bit || std::thread::panicking(),
            "the {rank:?} lock was taken under one that does not rank before it"
        );
        HELD.set(held | bit);
        Self { bit: bit & !held }
    }

    #[cfg(not(debug_assertions))]
    #[inline(always)]
    pub fn new(_: Rank) -> Self {
        Self {}
    }
}

#[cfg(debug_assertions)]
impl Drop for Holding {
    fn drop(&mut self) {
        HELD.set(HELD.get() & !self.bit);
    }
}

/// Until it is dropped, this thread counts as holding none of the locks that it held before.
#[cfg(test)]
pub(crate) struct SetAside {
    #[cfg(debug_assertions)]
    held: u16,
}

#[cfg(test)]
pub(crate) fn set_aside() -> SetAside {
    SetAside {
        #[cfg(debug_assertions)]
        held: HELD.replace(0),
    }
}

#[cfg(all(test, debug_assertions))]
impl Drop for SetAside {
    fn drop(&mut self) {
        HELD.set(self.held);
    }
}

/// A backend or a link, each use of which asserts that this thread does not hold the state lock.
pub(crate) struct Unlocked<T: ?Sized>(Arc<T>);

impl<T: ?Sized> Unlocked<T> {
    pub fn new(device: Arc<T>) -> Self {
        Self(device)
    }
}

impl<T: ?Sized> Clone for Unlocked<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Deref for Unlocked<T> {
    type Target = T;

    #[inline]
    #[cfg_attr(debug_assertions, track_caller)]
    fn deref(&self) -> &T {
        #[cfg(debug_assertions)]
        assert!(
            HELD.get() & (1 << Rank::State as u16) == 0 || std::thread::panicking(),
            "a backend was called with the state lock held"
        );
        &self.0
    }
}

/// A mutex of the engine's.
pub(crate) struct Ranked<T> {
    mutex: Mutex<T>,
    #[cfg(debug_assertions)]
    rank: Rank,
}

impl<T> Ranked<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        let _ = rank;
        Self {
            mutex: Mutex::new(value),
            #[cfg(debug_assertions)]
            rank,
        }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// It cannot block, so it may come in any order.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.mutex.try_lock().ok()
    }
}

pub(crate) struct Guard<'a, T> {
    guard: MutexGuard<'a, T>,
    holding: Holding,
}

impl<T> Guard<'_, T> {
    /// Lets go of the lock until `changed` is notified or `timeout` has passed.
    pub fn wait(self, changed: &Condvar, timeout: Duration) -> Self {
        let waited = changed.wait_timeout(self.guard, timeout);
        Self { guard: waited.unwrap_or_else(PoisonError::into_inner).0, holding: self.holding }
    }

    /// As [`Guard::wait`], for as long as `unmet` holds.
    pub fn wait_while(
        self,
        changed: &Condvar,
        timeout: Duration,
        unmet: fn(&mut T) -> bool,
    ) -> Self {
        let waited = changed.wait_timeout_while(self.guard, timeout, unmet);
        Self { guard: waited.unwrap_or_else(PoisonError::into_inner).0, holding: self.holding }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// A plain mutex, as the layers below the engine have, or a ranked one.
pub(crate) trait Lock<'a> {
    type Guard;

    fn acquire(&'a self) -> Self::Guard;
}

impl<'a, T: 'a> Lock<'a> for Mutex<T> {
    type Guard = MutexGuard<'a, T>;

    #[inline]
    fn acquire(&'a self) -> Self::Guard {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<'a, L: Lock<'a>> Lock<'a> for Arc<L> {
    type Guard = L::Guard;

    fn acquire(&'a self) -> Self::Guard {
        L::acquire(self)
    }
}

impl<'a, T: 'a> Lock<'a> for Ranked<T> {
    type Guard = Guard<'a, T>;

    #[inline]
    #[cfg_attr(debug_assertions, track_caller)]
    fn acquire(&'a self) -> Self::Guard {
        #[cfg(debug_assertions)]
        let holding = Holding::new(self.rank);
        #[cfg(not(debug_assertions))]
        let holding = Holding {};
        Guard { guard: self.mutex.acquire(), holding }
    }
}

/// Locks a mutex whose holders never leave it half updated, so that a panic elsewhere cannot make
/// a drop panic too.
#[inline]
#[cfg_attr(debug_assertions, track_caller)]
pub(crate) fn lock<'a, L: Lock<'a>>(mutex: &'a L) -> L::Guard {
    mutex.acquire()
}
