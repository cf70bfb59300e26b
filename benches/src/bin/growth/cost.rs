//! A time or an amount of memory, and the clock.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

const ENOUGH: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub struct Cost {
    pub amount: f64,
    unit: &'static str,
}

impl Cost {
    pub fn of_memory(bytes: u64) -> Self {
        Self { amount: bytes as f64 / f64::from(1 << 20), unit: "MiB" }
    }

    /// The mean time of `call`, so that work put off to one call in many still counts. A call that
    /// adds to the state needs a low `most_calls`, or the small state would not stay small.
    pub fn of_call(most_calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<Self> {
        let (start, mut calls) = (thread_time()?, 0);
        loop {
            // Reading this clock is a system call, so it is done only at each doubling.
            let target = (2 * calls + 1).min(most_calls);
            (calls..target).try_for_each(|_| call())?;
            calls = target;
            let spent = thread_time()? - start;
            if calls == most_calls || spent >= ENOUGH {
                return Ok(Self { amount: spent.as_nanos() as f64 / calls as f64, unit: "ns" });
            }
        }
    }

    pub fn for_each_of(self, count: usize) -> Self {
        Self { amount: self.amount / count as f64, ..self }
    }

    pub fn min(self, other: Self) -> Self {
        Self { amount: self.amount.min(other.amount), ..self }
    }
}

impl Display for Cost {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:.0} {}", self.amount, self.unit))
    }
}

/// Unlike the wall clock, this stands still while other programs have the core.
fn thread_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}
