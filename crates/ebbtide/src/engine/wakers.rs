//! Waking the tasks that await a stream's work, from a thread that the first of them starts.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use ebbtide_core::{Stamp, StreamId};

use super::Engine;
use crate::background::{self, Teardown};
use crate::{Result, lock};

/// How long one look at all the awaited streams may take.
const TICK: Duration = Duration::from_micros(200);

/// What wakes it, and since when it has waited.
type Task = (Waker, Instant);

#[derive(Default)]
pub(super) struct Wakers {
    /// For each stream, by epoch and then by number.
    waiting: BTreeMap<StreamId, BTreeMap<(u64, u64), Task>>,
    numbers_given: u64,
    /// Tells the thread that there is work again.
    bell: Option<mpsc::Sender<()>>,
}

impl Wakers {
    fn remove(&mut self, work: Stamp, number: u64) -> Option<Waker> {
        let tasks = self.waiting.get_mut(&work.stream)?;
        let task = tasks.remove(&(work.epoch, number));
        if tasks.is_empty() {
            self.waiting.remove(&work.stream);
        }
        task.map(|(waker, _)| waker)
    }
}

/// One task's wait, which ends when this is dropped.
pub(crate) struct Awaited {
    engine: Arc<Engine>,
    work: Stamp,
    number: u64,
    pub since: Instant,
}

impl Awaited {
    pub fn new(engine: &Arc<Engine>, work: Stamp) -> Self {
        let wakers = &mut *lock(&engine.wakers);
        wakers.numbers_given += 1;
        Self { engine: engine.clone(), work, number: wakers.numbers_given, since: Instant::now() }
    }

    /// Wakes the task once the work has finished or failed, or its deadline has passed.
    pub fn wake_later(&self, waker: &Waker) -> Result<()> {
        let (task, mut wakers) = ((waker.clone(), self.since), lock(&self.engine.wakers));
        if wakers.bell.is_none() {
            let (engine, (bell, rung)) = (Arc::downgrade(&self.engine), mpsc::channel());
            background::spawn("waker", move || rung.iter().for_each(|()| while wake(&engine) {}))?;
            wakers.bell = Some(bell);
        }
        if wakers.waiting.is_empty() {
            wakers.bell.iter().for_each(|bell| _ = bell.send(()));
        }
        let tasks = wakers.waiting.entry(self.work.stream).or_default();
        let replaced = tasks.insert((self.work.epoch, self.number), task);
        drop((wakers, replaced));
        Ok(())
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        let waker = lock(&self.engine.wakers).remove(self.work, self.number);
        drop(waker);
    }
}

/// Looks at each stream's first task once, and says whether there were any.
fn wake(engine: &Weak<Engine>) -> bool {
    // This may become the runtime's last handle, whose teardown the exit must wait for.
    let _teardown = Teardown::begin();
    let Some(engine) = engine.upgrade() else { return false };
    let firsts: Vec<_> = (lock(&engine.wakers).waiting.iter())
        .filter_map(|(&stream, tasks)| {
            let (&(epoch, number), &(_, since)) = tasks.first_key_value()?;
            Some((Stamp { stream, epoch }, number, since))
        })
        .collect();
    let timeout = (TICK / firsts.len().max(1) as u32).max(Duration::from_micros(1));
    let due = firsts.iter().filter(|&&(work, _, since)| {
        !matches!(engine.finishes(work, timeout), Ok(false))
            || since.elapsed() > engine.settings.deadline
    });
    let due: Vec<_> =
        due.filter_map(|&(work, number, _)| lock(&engine.wakers).remove(work, number)).collect();
    drop(engine);
    due.into_iter().for_each(Waker::wake);
    !firsts.is_empty()
}
