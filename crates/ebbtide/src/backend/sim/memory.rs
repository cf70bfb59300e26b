//! Simulated virtual memory, and the check of every access to it.
//!
//! Pages lie end to end in a physical address space that is never reused. Races are looked for
//! there, so that two addresses of one page conflict. An unmap concerns only the work that went
//! through that mapping, so accesses are also kept by virtual address.

use std::collections::BTreeMap;
use std::ops::Range;

use super::shadow::{Shadow, Use};
use super::timeline::Clock;
use super::{Violation, ViolationKind};
use crate::backend::{AccessKind, PageHandle};

type Checked<T = ()> = Result<T, Violation>;

struct Page {
    bytes: u64,
    exportable: bool,
    released: bool,
    mappings: usize,
}

struct Mapping {
    bytes: u64,
    page: u64,
    usable: bool,
    registrations: usize,
}

/// Usable mappings that are adjacent in both address spaces. Most buffers lie in one.
#[derive(Clone, Copy)]
struct Run {
    end: u64,
    physical: u64,
}

#[derive(Default)]
pub(super) struct Memory {
    capacity: u64,
    granularity: u64,
    pub used_bytes: u64,
    pub peak_bytes: u64,
    next_physical: u64,
    next_virtual: u64,
    /// By physical address, which is also the handle.
    pages: BTreeMap<u64, Page>,
    reservations: BTreeMap<u64, u64>,
    mappings: BTreeMap<u64, Mapping>,
    runs: BTreeMap<u64, Run>,
    by_physical: Shadow,
    by_virtual: Shadow,
}

fn violation(kind: ViolationKind, what: &str, range: &Range<u64>, problem: &str) -> Violation {
    let (address, bytes) = (range.start, range.end - range.start);
    let message = format!("{what} of {bytes} bytes at {address:#x} {problem}");
    Violation { kind, message }
}

fn misuse<T>(what: &str, range: &Range<u64>, problem: &str) -> Checked<T> {
    Err(violation(ViolationKind::Misuse, what, range, problem))
}

fn describe(earlier: Use) -> String {
    let Use { tick, kind, what } = earlier;
    format!("{what} ({kind:?}, step {} of stream {})", tick.number, tick.lane)
}

pub(super) fn race(what: &str, range: &Range<u64>, kind: AccessKind, earlier: Use) -> Violation {
    let problem = format!("({kind:?}) is not ordered after {}", describe(earlier));
    violation(ViolationKind::Race, what, range, &problem)
}

impl Memory {
    pub fn new(capacity: u64, granularity: u64) -> Self {
        Self { capacity, granularity, next_virtual: granularity.max(1 << 40), ..Self::default() }
    }

    pub fn free_bytes(&self) -> u64 {
        self.capacity - self.used_bytes
    }

    /// Reservations, pages and mappings.
    pub fn counts(&self) -> [usize; 3] {
        [self.reservations.len(), self.pages.len(), self.mappings.len()]
    }

    #[cfg(test)]
    pub fn remembered_ranges(&self) -> usize {
        self.by_physical.len() + self.by_virtual.len()
    }

    fn check_granular(&self, what: &str, range: &Range<u64>) -> Checked {
        match range.is_empty() || !(range.start | range.end).is_multiple_of(self.granularity) {
            true => misuse(what, range, "is not in whole granules"),
            false => Ok(()),
        }
    }

    /// `None` if the addresses have run out.
    pub fn reserve(&mut self, bytes: u64) -> Checked<Option<u64>> {
        self.check_granular("a reservation", &(0..bytes))?;
        let address = self.next_virtual;
        Ok(address.checked_add(bytes).map(|end| {
            self.next_virtual = end;
            self.reservations.insert(address, end);
            address
        }))
    }

    pub fn unreserve(&mut self, range: Range<u64>) -> Checked {
        if self.reservations.get(&range.start) != Some(&range.end) {
            return misuse("a free", &range, "is not of a reservation");
        }
        if self.mappings.range(range.clone()).next().is_some() {
            return misuse("a free", &range, "comes while part of it is mapped");
        }
        self.reservations.remove(&range.start);
        Ok(())
    }

    pub fn create_page(&mut self, bytes: u64, exportable: bool) -> Checked<Option<PageHandle>> {
        self.check_granular("a page", &(0..bytes))?;
        let physical = self.next_physical;
        let Some(end) = physical.checked_add(bytes).filter(|_| bytes <= self.free_bytes()) else {
            return Ok(None);
        };
        self.next_physical = end;
        self.used_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        let page = Page { bytes, exportable, released: false, mappings: 0 };
        self.pages.insert(physical, page);
        Ok(Some(PageHandle(physical)))
    }

    fn page(&mut self, PageHandle(physical): PageHandle) -> Checked<&mut Page> {
        let page = self.pages.get_mut(&physical).filter(|page| !page.released);
        page.ok_or_else(|| Violation::misuse(format!("page {physical:#x} does not exist")))
    }

    pub fn release_page(&mut self, page: PageHandle) -> Checked {
        self.page(page)?.released = true;
        self.free_if_unused(page.0);
        Ok(())
    }

    fn free_if_unused(&mut self, physical: u64) {
        let unused = |page: &&Page| page.released && page.mappings == 0;
        if let Some(&Page { bytes, .. }) = self.pages.get(&physical).filter(unused) {
            self.pages.remove(&physical);
            self.used_bytes -= bytes;
            self.by_physical.forget(physical..physical + bytes);
        }
    }

    pub fn map(&mut self, range: Range<u64>, handle: PageHandle) -> Checked {
        self.check_granular("a map", &range)?;
        let reservation = self.reservations.range(..=range.start).next_back();
        if reservation.is_none_or(|(_, &end)| end < range.end) {
            return misuse("a map", &range, "is outside every reservation");
        }
        let below = self.mappings.range(..range.end).next_back();
        if below.is_some_and(|(start, mapping)| start + mapping.bytes > range.start) {
            return misuse("a map", &range, "overlaps another");
        }
        let (bytes, page) = (range.end - range.start, self.page(handle)?);
        if page.bytes != bytes {
            return misuse("a map", &range, "is not of one whole page");
        }
        page.mappings += 1;
        let mapping = Mapping { bytes, page: handle.0, usable: false, registrations: 0 };
        self.mappings.insert(range.start, mapping);
        Ok(())
    }

    pub fn grant_access(&mut self, range: Range<u64>) -> Checked {
        let mut at = range.start;
        while let Some(mapping) = self.mappings.get_mut(&at).filter(|_| at < range.end) {
            let (end, physical) = (at + mapping.bytes, mapping.page);
            if !std::mem::replace(&mut mapping.usable, true) {
                self.add_run(at, Run { end, physical });
            }
            at = end;
        }
        match at == range.end {
            true => Ok(()),
            false => misuse("a grant", &range, "is not of whole, adjacent mappings"),
        }
    }

    fn add_run(&mut self, start: u64, run: Run) {
        match self.runs.range_mut(..start).next_back() {
            Some((&from, last))
                if last.end == start && last.physical + (start - from) == run.physical =>
            {
                last.end = run.end;
            }
            _ => _ = self.runs.insert(start, run),
        }
    }

    fn run_at(&self, address: u64) -> Option<(u64, Run)> {
        let (&start, &run) = self.runs.range(..=address).next_back()?;
        (address < run.end).then_some((start, run))
    }

    fn remove_from_runs(&mut self, range: &Range<u64>) {
        let Some((start, run)) = self.run_at(range.start) else {
            return;
        };
        self.runs.remove(&start);
        if start < range.start {
            let end = range.start;
            self.runs.insert(start, Run { end, ..run });
        }
        if range.end < run.end {
            let physical = run.physical + (range.end - start);
            self.runs.insert(range.end, Run { physical, ..run });
        }
    }

    fn mapping(&mut self, what: &str, range: &Range<u64>) -> Checked<&mut Mapping> {
        match self.mappings.get_mut(&range.start) {
            Some(mapping) if mapping.bytes == range.end - range.start => Ok(mapping),
            _ => misuse(what, range, "is not of one whole mapping"),
        }
    }

    /// Like a driver, it unmaps even when that is too early.
    pub fn unmap(&mut self, range: Range<u64>, seen: &Clock) -> Checked {
        let &mut Mapping { page, registrations, .. } = self.mapping("an unmap", &range)?;
        let running = self.by_virtual.find(range.clone(), |u| !seen.includes(u.tick));
        self.by_virtual.forget(range.clone());
        self.remove_from_runs(&range);
        self.mappings.remove(&range.start);
        self.pages.entry(page).and_modify(|page| page.mappings -= 1);
        self.free_if_unused(page);
        let problem = match running {
            Some(earlier) => format!("comes before the host saw {} finish", describe(earlier)),
            None if registrations > 0 => "comes while it is registered".into(),
            None => return Ok(()),
        };
        Err(violation(ViolationKind::EarlyUnmap, "an unmap", &range, &problem))
    }

    pub fn register(&mut self, range: Range<u64>) -> Checked {
        let page = self.mapping("a registration", &range)?.page;
        if !self.pages.get(&page).is_some_and(|page| page.exportable) {
            return misuse("a registration", &range, "is of a page that is not exportable");
        }
        self.mapping("a registration", &range)?.registrations += 1;
        Ok(())
    }

    pub fn deregister(&mut self, address: u64) {
        if let Some(mapping) = self.mappings.get_mut(&address) {
            mapping.registrations = mapping.registrations.saturating_sub(1);
        }
    }

    /// The physical range under the first part of `rest`, which is advanced past it.
    fn translate(&self, what: &str, rest: &mut Range<u64>) -> Checked<Range<u64>> {
        let Some((start, run)) = self.run_at(rest.start) else {
            return Err(violation(ViolationKind::Unmapped, what, rest, "reaches unmapped memory"));
        };
        let end = run.end.min(rest.end);
        let physical = run.physical + (rest.start - start)..run.physical + (end - start);
        rest.start = end;
        Ok(physical)
    }

    /// Checks that the range is mapped, and that every conflicting use is `ordered` earlier.
    pub fn check(
        &self,
        what: &str,
        range: Range<u64>,
        kind: AccessKind,
        ordered: impl Fn(&Use) -> bool,
    ) -> Checked {
        let mut rest = range.clone();
        while !rest.is_empty() {
            let physical = self.translate(what, &mut rest)?;
            let racing = |earlier: &Use| earlier.conflicts_with(kind) && !ordered(earlier);
            if let Some(earlier) = self.by_physical.find(physical, racing) {
                return Err(race(what, &range, kind, earlier));
            }
        }
        Ok(())
    }

    pub fn note(&mut self, range: Range<u64>, new: Use, seen: &Clock) {
        let mut rest = range.clone();
        while !rest.is_empty()
            && let Ok(physical) = self.translate(new.what, &mut rest)
        {
            self.by_physical.note(physical, new, seen);
        }
        if range.start < rest.start {
            self.by_virtual.note(range.start..rest.start, new, seen);
        }
    }
}
