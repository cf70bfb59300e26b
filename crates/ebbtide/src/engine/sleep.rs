//! A pool's sleep and wake: its memory goes back to the driver, and its addresses stay.

use ebbtide_core::Refusal;

use super::State;
use super::mapping::Mapped;
use super::pools::OpenPool;
use super::pressure::Squeeze;
use crate::{Error, Result, lock};

impl OpenPool {
    /// What `exclude` returns is held while the pool stops taking work.
    pub fn sleep<G>(&self, offload: bool, exclude: impl FnOnce() -> Result<G>) -> Result<()> {
        let (engine, id, mut saved) = (&self.engine, self.id, lock(&self.saved));
        if self.stats().asleep {
            return match offload && saved.is_none() {
                true => Err(Error::Unavailable(
                    "the pool is asleep already, and its contents were discarded".into(),
                )),
                false => Ok(()),
            };
        }
        engine.unmap(engine.with_heap(|heap, timeline| heap.take_idle(timeline, id, 0)))?;
        let (work, mut pages) = {
            let _excluded = exclude()?;
            let State { heap, timeline, tracker, .. } = &mut *engine.state();
            heap.begin_sleep(timeline, tracker, id)?
        };
        let mut save_and_unmap = || {
            work.iter().try_for_each(|&stamp| engine.wait_on_host(stamp, "a pool's work"))?;
            let homes: Vec<_> = pages.iter().map(|page| (page.addresses[0], page.bytes)).collect();
            let contents =
                offload.then(|| engine.backend.offload(&homes, engine.settings.deadline));
            let contents = contents.transpose()?;
            engine.unmap_all(&mut pages).map(|()| contents)
        };
        *saved = save_and_unmap().inspect_err(|_| engine.state().heap.cancel_sleep(id))?;
        // A page that the driver refuses is offered again at the next trim.
        let _ =
            engine.unmap(engine.with_heap(|heap, timeline| heap.finish_sleep(timeline, id, pages)));
        Ok(())
    }

    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        let (engine, mut squeeze) = (&self.engine, Squeeze::default());
        // An earlier wake that failed may have left some of the addresses mapped.
        engine.retry_refused()?;
        while !self.try_wake()? {
            let bytes = engine.state().heap.pages_of(self.id).iter().map(|page| page.1).sum();
            let request = engine.request_for_pool(self.id, bytes);
            if !engine.make_room_at_driver(&request, &mut squeeze)? {
                return Err(engine.out_of_memory(&request));
            }
        }
        Ok(())
    }

    /// Returns false if there is no room.
    fn try_wake(&self) -> Result<bool> {
        let (engine, id, mut saved) = (&self.engine, self.id, lock(&self.saved));
        let begun = engine.state().heap.begin_wake(id);
        let mut pages = match begun {
            Ok(Some(pages)) => pages,
            Ok(None) => return Ok(true),
            Err(Refusal::OverLimit(_)) => return Ok(false),
            Err(refusal) => return Err(refusal.into()),
        };
        let outcome = engine.map_pages(&mut pages, false).and_then(|mapped| {
            let Mapped::Whole(()) = mapped else { return Ok(false) };
            let restore = |contents| engine.backend.restore(contents, engine.settings.deadline);
            saved.as_ref().map_or(Ok(()), restore).map(|()| true)
        });
        if let Ok(true) = outcome {
            engine.state().heap.finish_wake(id, &pages);
            *saved = None;
        } else {
            let undoing = engine.state().heap.cancel_wake(id, pages);
            let _ = engine.unmap(undoing);
        }
        outcome
    }
}
