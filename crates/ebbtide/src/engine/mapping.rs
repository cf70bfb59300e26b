//! Every call that creates, maps, unmaps or releases a page, and what undoes it after a failure.

use std::ops::Range;

use ebbtide_core::{Growth, PageHandle, Release};

use super::{Engine, State};
use crate::Result;
use crate::backend::{Backend, Opaque};

/// Its address, its bytes and its memory.
pub(super) type Page = (u64, u64, PageHandle);

/// Growth from this size up asks the device first, so that a request which cannot fit does not
/// take all that is left before it fails.
const ASK_FIRST_BYTES: u64 = 1 << 30;

pub(super) enum Mapped {
    Whole(Growth),
    /// The growth was abandoned; the device has at most this much room.
    DeviceFull(u64),
}

impl Engine {
    /// Maps all of a growth's pages, or abandons it.
    pub(super) fn map(&self, mut growth: Growth) -> Result<Mapped> {
        let (bytes, new_bytes) = (growth.bytes(), growth.new_bytes());
        let _span =
            tracing::debug_span!("grow", new_bytes, moved_bytes = bytes - new_bytes).entered();
        let mut mapped = 0;
        let outcome = self.map_pages(&mut growth, &mut mapped);
        if let Ok(None) = outcome {
            return Ok(Mapped::Whole(growth));
        }
        let created = growth.pages.iter().filter(|page| page.is_new());
        let created: Vec<_> = created.filter_map(|page| page.handle).collect();
        self.state().heap.abandon(growth, mapped);
        // Whatever cannot be undone now stays listed, and the next trim tries again.
        let _ = self.unmap_retired();
        for page in created {
            let _ = self.release_page(page);
        }
        let room = outcome?.unwrap_or(0);
        Ok(Mapped::DeviceFull(room.min(self.backend.free_bytes()?)))
    }

    /// Returns a bound on the device's room if it is full.
    fn map_pages(&self, growth: &mut Growth, mapped: &mut usize) -> Result<Option<u64>> {
        let new_bytes = growth.new_bytes();
        if new_bytes >= ASK_FIRST_BYTES && self.backend.free_bytes()? < new_bytes {
            return Ok(Some(new_bytes - 1));
        }
        let mut created = 0;
        for page in &mut growth.pages {
            if page.is_new() {
                page.handle = self.backend.create_page(page.bytes, growth.exportable)?;
                created += page.bytes;
            }
            let Some(handle) = page.handle else { return Ok(Some(created - 1)) };
            self.backend.map(page.address, page.bytes, handle)?;
            *mapped += 1;
        }
        self.backend.grant_access(growth.pages[0].address, growth.bytes()).map(|()| None)
    }

    /// Carries out every order, and returns the bytes released or the first error.
    pub(super) fn release(&self, orders: Vec<Release>) -> Result<u64> {
        let (mut released, mut outcome) = (0, Ok(()));
        for order in orders {
            let mut step = self.backend.unmap(order.address, order.bytes);
            let unmapped = step.is_ok();
            if let Some(page) = order.handle.filter(|_| unmapped) {
                step = self.release_page(page);
                released += order.bytes;
            }
            self.state().heap.finish_release(order, unmapped);
            outcome = outcome.and(step);
        }
        outcome.map(|()| released)
    }

    pub(super) fn release_page(&self, page: PageHandle) -> Result<()> {
        self.backend.release_page(page).inspect_err(|_| self.state().orphans.push(page))
    }

    /// Saves and unmaps every page, or leaves them all mapped.
    pub(super) fn unmap_all(&self, pages: &[Page], offload: bool) -> Result<Option<Opaque>> {
        let (backend, deadline) = (&self.backend, self.settings.deadline);
        // A moved page's memory returns only once its old address is unmapped too.
        self.unmap_retired()?;
        let ranges: Vec<_> = pages.iter().map(|&(address, bytes, _)| (address, bytes)).collect();
        let saved = offload.then(|| backend.offload(&ranges, deadline));
        let saved = saved.transpose()?;
        for (done, &(address, bytes, _)) in pages.iter().enumerate() {
            if let Err(error) = backend.unmap(address, bytes) {
                for &(address, bytes, page) in &pages[..done] {
                    backend.map(address, bytes, page)?;
                    backend.grant_access(address, bytes)?;
                }
                return Err(error);
            }
        }
        Ok(saved)
    }

    /// Puts new memory at the pages' addresses and restores what was saved, or leaves them all
    /// unmapped. Returns `None` if the device is full.
    pub(super) fn map_all(
        &self,
        pages: &[Page],
        saved: Option<&Opaque>,
    ) -> Result<Option<Vec<PageHandle>>> {
        let (mut handles, mut mapped) = (Vec::new(), 0);
        let mut map_all = || {
            for &(address, bytes, _) in pages {
                let Some(page) = self.backend.create_page(bytes, false)? else {
                    return Ok(false);
                };
                handles.push(page);
                self.backend.map(address, bytes, page)?;
                mapped += 1;
                self.backend.grant_access(address, bytes)?;
            }
            if let Some(contents) = saved {
                self.backend.restore(contents, self.settings.deadline)?;
            }
            Ok(true)
        };
        let outcome = map_all();
        if !matches!(outcome, Ok(true)) {
            pages[..mapped]
                .iter()
                .for_each(|&(address, bytes, _)| _ = self.backend.unmap(address, bytes));
            handles.iter().for_each(|&page| _ = self.release_page(page));
        }
        outcome.map(|whole| whole.then_some(handles))
    }
}

/// Returns all pages and addresses of an engine whose work has finished.
pub(super) fn give_back_all(backend: &dyn Backend, state: &mut State, addresses: Range<u64>) {
    // There is no later chance, so each step gets a second one now.
    let insist = |step: &dyn Fn() -> Result<()>| {
        if let Err(error) = step().or_else(|_| step()) {
            tracing::warn!(%error, "could not give a closing runtime's memory back");
        }
    };
    for (address, bytes, page) in state.heap.all_mappings() {
        insist(&|| backend.unmap(address, bytes));
        state.orphans.extend(page);
    }
    for &page in &state.orphans {
        insist(&|| backend.release_page(page));
    }
    insist(&|| backend.free_addresses(addresses.start, addresses.end - addresses.start));
}
