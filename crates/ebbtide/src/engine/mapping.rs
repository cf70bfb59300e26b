//! Every call that creates, maps, unmaps or releases a page: for growth, views, trims, sleep,
//! wake and the end of a runtime. Each op notes how far it got, so any failure can be undone.

use std::ops::Range;

use ebbtide_core::{Mapping, PageOp};

use super::Engine;
use crate::Result;
use crate::backend::Backend;

/// Growth from this size up asks the device first, so that a request which cannot fit does not
/// take all that is left before it fails.
const ASK_FIRST_BYTES: u64 = 1 << 30;

pub(super) enum Mapped<T> {
    Whole(T),
    /// The device has at most this much room.
    DeviceFull(u64),
}

impl Engine {
    /// Maps all of the pages, or abandons the mapping.
    pub(super) fn map(&self, mut mapping: Mapping) -> Result<Mapped<Mapping>> {
        let outcome = self.map_pages(&mut mapping.ops, mapping.exportable);
        if let Ok(Mapped::Whole(())) = outcome {
            return Ok(Mapped::Whole(mapping));
        }
        let undoing = self.state().heap.abandon(mapping);
        // Whatever cannot be undone now stays listed, and the next sweep tries again.
        let _ = self.unmap(undoing);
        let room = if let Mapped::DeviceFull(room) = outcome? { room } else { 0 };
        Ok(Mapped::DeviceFull(room.min(self.backend.free_bytes()?)))
    }

    /// Creates the pages that have no memory, and maps each at the addresses that it still lacks.
    pub(super) fn map_pages(&self, ops: &mut [PageOp], exportable: bool) -> Result<Mapped<()>> {
        let bytes_of =
            |new| ops.iter().filter(|op| op.handle.is_none() == new).map(|op| op.bytes).sum();
        let (new_bytes, moved_bytes): (u64, u64) = (bytes_of(true), bytes_of(false));
        let _span = tracing::debug_span!("grow", new_bytes, moved_bytes).entered();
        if new_bytes >= ASK_FIRST_BYTES && self.backend.free_bytes()? < new_bytes {
            return Ok(Mapped::DeviceFull(new_bytes - 1));
        }
        let (mut created, mut mapped) = (0, Vec::new());
        for op in ops {
            if op.handle.is_none() {
                op.handle = self.backend.create_page(op.bytes, exportable)?;
                created += op.bytes;
            }
            let Some(handle) = op.handle else { return Ok(Mapped::DeviceFull(created - 1)) };
            while let Some(&address) = op.addresses.get(op.mapped) {
                self.backend.map(address, op.bytes, handle)?;
                op.mapped += 1;
                mapped.push(address..address + op.bytes);
            }
        }
        mapped.sort_unstable_by_key(|range| range.start);
        for run in mapped.chunk_by(|below, above| below.end == above.start) {
            self.backend.grant_access(run[0].start, run[run.len() - 1].end - run[0].start)?;
        }
        Ok(Mapped::Whole(()))
    }

    /// Carries out every op, and returns the bytes released or the first error.
    pub(super) fn unmap(&self, ops: Vec<PageOp>) -> Result<u64> {
        let (mut released, mut outcome) = (0, Ok(()));
        for mut op in ops {
            released += if op.owns_memory && op.handle.is_some() { op.bytes } else { 0 };
            outcome = outcome.and(give_back(&*self.backend, &mut op));
            self.state().heap.finish_unmap(op);
        }
        outcome.map(|()| released)
    }

    /// Unmaps every page and keeps its memory, or else leaves them all mapped.
    pub(super) fn unmap_all(&self, ops: &mut [PageOp]) -> Result<()> {
        let outcome = ops.iter_mut().try_for_each(|op| unmap_addresses(&*self.backend, op));
        if outcome.is_err() {
            self.map_pages(ops, false)?;
        }
        outcome
    }
}

fn unmap_addresses(backend: &dyn Backend, op: &mut PageOp) -> Result<()> {
    while let Some(last) = op.mapped.checked_sub(1) {
        backend.unmap(op.addresses[last], op.bytes)?;
        op.mapped = last;
    }
    Ok(())
}

fn give_back(backend: &dyn Backend, op: &mut PageOp) -> Result<()> {
    unmap_addresses(backend, op)?;
    if let Some(handle) = op.handle.filter(|_| op.owns_memory) {
        backend.release_page(handle)?;
        op.handle = None;
    }
    Ok(())
}

/// Returns all pages and addresses of an engine whose work has finished.
pub(super) fn give_back_all(backend: &dyn Backend, ops: Vec<PageOp>, addresses: Range<u64>) {
    // There is no later chance, so each step gets a second one now.
    let insist = |step: &mut dyn FnMut() -> Result<()>| {
        if let Err(error) = step().or_else(|_| step()) {
            tracing::warn!(%error, "could not give a closing runtime's memory back");
        }
    };
    ops.into_iter().for_each(|mut op| insist(&mut || give_back(backend, &mut op)));
    insist(&mut || backend.free_addresses(addresses.start, addresses.end - addresses.start));
}
