//! State that threads can wait on. Nothing here panics while locked, so poison is ignored.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::lock;

#[derive(Default)]
pub(crate) struct Monitor<T> {
    state: Mutex<T>,
    changed: Condvar,
}

impl<T> Monitor<T> {
    pub fn new(state: T) -> Self {
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.state)
    }

    pub fn notify(&self) {
        self.changed.notify_all();
    }

    /// Changes the state and wakes whoever waits on it.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.notify();
        result
    }

    pub fn wait(&self, mut ready: impl FnMut(&T) -> bool) -> MutexGuard<'_, T> {
        self.changed
            .wait_while(self.lock(), |state| !ready(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns after `timeout` even if the state is not ready.
    pub fn wait_for(
        &self,
        timeout: Duration,
        mut ready: impl FnMut(&T) -> bool,
    ) -> MutexGuard<'_, T> {
        if timeout.is_zero() {
            return self.lock();
        }
        self.changed
            .wait_timeout_while(self.lock(), timeout, |state| !ready(state))
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
}
