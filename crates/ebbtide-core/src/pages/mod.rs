//! The page table, and the set-aside, commit and undo of every map and unmap.
//!
//! A page keeps one *home* address for life, so the heap is one hole again when it empties. It can
//! also show in [views](views). The driver is called with no lock held, so each change is handed
//! out as [`PageOp`]s, and counts against the limit until they come back.

mod gaps;
mod views;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(crate) use gaps::Gaps;
use views::Views;
pub(crate) use views::{Piece, View, ViewId};

use crate::pools::PoolId;

/// The backend's own name for a piece of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageHandle(pub u64);

/// One page to map at some addresses, or to unmap from them. The caller notes its progress here.
#[derive(Debug)]
#[must_use]
pub struct PageOp {
    /// Its home first, if that is among them.
    pub addresses: Vec<u64>,
    /// How many of the addresses, from the first, are mapped.
    pub mapped: usize,
    /// The page's size.
    pub bytes: u64,
    /// The memory, while it exists.
    pub handle: Option<PageHandle>,
    /// Whether the memory is created before the mapping, and released after the unmapping.
    pub owns_memory: bool,
    /// The addresses stay taken, for a pool that sleeps.
    keeps_addresses: bool,
    /// In an unmap: the memory that it began with.
    leaving: Option<PageHandle>,
}

impl PageOp {
    fn new(address: u64, bytes: u64, handle: Option<PageHandle>) -> Self {
        let (addresses, owns_memory) = (vec![address], handle.is_none());
        Self {
            addresses,
            mapped: 0,
            bytes,
            handle,
            owns_memory,
            keeps_addresses: false,
            leaving: None,
        }
    }

    pub(crate) fn owned_bytes(&self) -> u64 {
        u64::from(self.owns_memory) * self.bytes
    }
}

pub(crate) struct Page {
    pub bytes: u64,
    /// `None` while its pool sleeps.
    handle: Option<PageHandle>,
    pub pool: PoolId,
    /// Its addresses in views. They outlast a view that goes while the page sleeps.
    aliases: Vec<(u64, ViewId)>,
    /// Open unmaps of its sleep or of a failed wake, which may still have its addresses mapped.
    open_unmaps: u32,
}

impl Page {
    fn op(&self, home: u64, keeps_addresses: bool) -> PageOp {
        let addresses: Vec<_> =
            [home].into_iter().chain(self.aliases.iter().map(|a| a.0)).collect();
        let mapped = if self.handle.is_some() { addresses.len() } else { 0 };
        let (bytes, handle) = (self.bytes, self.handle);
        PageOp {
            addresses,
            mapped,
            bytes,
            handle,
            owns_memory: true,
            keeps_addresses,
            leaving: None,
        }
    }
}

pub(crate) struct Pages {
    /// By home address.
    table: BTreeMap<u64, Page>,
    by_pool: BTreeSet<(PoolId, u64)>,
    pub gaps: Gaps,
    /// By its first address: the end of each growable buffer, and the gaps that only it may fill.
    regions: BTreeMap<u64, (u64, Gaps)>,
    pub views: Views,
    pub address_bytes: u64,
    /// The addresses that views take.
    pub alias_bytes: u64,
    /// Memory that threads are creating.
    incoming_bytes: u64,
    /// Memory on its way out.
    leaving_bytes: u64,
    /// Each page's open unmaps, and its part of `leaving_bytes`. The driver frees a page only with
    /// its last address, so it counts until none of them is left.
    leaving: BTreeMap<PageHandle, (usize, u64)>,
    open_maps: usize,
    open_unmaps: usize,
    /// Unmaps that the driver refused, to be tried again.
    refused: Vec<PageOp>,
}

impl Pages {
    pub fn new(addresses: Range<u64>) -> Self {
        Self {
            table: BTreeMap::new(),
            by_pool: BTreeSet::new(),
            address_bytes: addresses.end - addresses.start,
            gaps: Gaps::new(addresses),
            regions: BTreeMap::new(),
            views: Views::default(),
            alias_bytes: 0,
            incoming_bytes: 0,
            leaving_bytes: 0,
            leaving: BTreeMap::new(),
            open_maps: 0,
            open_unmaps: 0,
            refused: Vec::new(),
        }
    }

    /// The page whose home has this address.
    pub fn at(&self, address: u64) -> Option<(Range<u64>, &Page)> {
        let (&start, page) = self.table.range(..=address).next_back()?;
        (address < start + page.bytes).then_some((start..start + page.bytes, page))
    }

    /// The homes of the pages that lie wholly inside a range.
    pub fn within(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = Range<u64>> {
        let end = range.end;
        let homes = self.table.range(range).map(|(&start, page)| start..start + page.bytes);
        homes.filter(move |home| home.end <= end)
    }

    /// The part of a mapped range that whole pages cover; it may be empty. `None` if the range
    /// lies inside a page and touches neither of its ends.
    pub fn whole_part(&self, range: Range<u64>) -> Option<Range<u64>> {
        let (first, last) = (self.at(range.start)?.0, self.at(range.end - 1)?.0);
        let start = if first.start == range.start { first.start } else { first.end };
        let end = if last.end == range.end { last.end } else { last.start };
        (start <= end).then_some(start..end)
    }

    pub fn homes_in(&self, pool: PoolId) -> impl Iterator<Item = u64> {
        self.by_pool.range((pool, 0)..=(pool, u64::MAX)).map(|&(_, home)| home)
    }

    /// Memory that no pool counts, but that the device may hold for us.
    pub fn in_transit(&self) -> u64 {
        self.incoming_bytes + self.leaving_bytes
    }

    /// Whether some thread is calling the driver.
    pub fn are_changing(&self) -> bool {
        self.open_maps + self.open_unmaps > self.refused.len()
    }

    /// Whether the driver has let go of all of a sleeping pool's pages.
    pub fn are_unmapped(&self, pool: PoolId) -> bool {
        self.homes_in(pool).all(|home| self.table[&home].open_unmaps == 0)
    }

    /// Keeps vacant addresses for one growable buffer.
    pub fn add_region(&mut self, bytes: u64) -> Option<Range<u64>> {
        let end = self.gaps.smallest_with(bytes)?.end;
        self.gaps.take(end - bytes..end);
        self.regions.insert(end - bytes, (end, Gaps::new(end - bytes..end)));
        Some(end - bytes..end)
    }

    pub fn remove_region(&mut self, start: u64) {
        let (_, gaps) = self.regions.remove(&start).unzip();
        gaps.iter().flat_map(Gaps::iter).for_each(|gap| self.gaps.give_back(gap));
    }

    /// The gaps that an address is among while it is vacant.
    pub fn gaps_at(&mut self, address: u64) -> &mut Gaps {
        match self.regions.range_mut(..=address).next_back() {
            Some((_, (end, gaps))) if address < *end => gaps,
            _ => &mut self.gaps,
        }
    }

    /// Sets aside vacant addresses from `address` on, and room, for new pages.
    pub fn begin_growth(&mut self, mut address: u64, sizes: &[u64]) -> Vec<PageOp> {
        self.gaps_at(address).take(address..address + sizes.iter().sum::<u64>());
        let ops = sizes.iter().map(|&bytes| {
            address += bytes;
            PageOp::new(address - bytes, bytes, None)
        });
        self.begin_maps(ops.collect())
    }

    pub fn commit_growth(&mut self, pool: PoolId, ops: &[PageOp]) {
        self.end_maps(ops);
        for &PageOp { ref addresses, bytes, handle, .. } in ops {
            let page = Page { bytes, handle, pool, aliases: Vec::new(), open_unmaps: 0 };
            self.table.insert(addresses[0], page);
            self.by_pool.insert((pool, addresses[0]));
        }
    }

    /// Lays out a view of these runs of whole pages, if there are addresses for it. Views are
    /// packed from the top down, away from the homes; one alone in its GiB is slower to map.
    pub fn place_view(&self, runs: &[Range<u64>]) -> Option<Vec<Piece>> {
        let bytes = runs.iter().map(|run| run.end - run.start).sum();
        let mut address = self.gaps.smallest_with(bytes)?.end - bytes;
        let pieces = runs.iter().map(|run| {
            let piece = Piece { home: run.start, address, bytes: run.end - run.start };
            address += piece.bytes;
            piece
        });
        Some(pieces.collect())
    }

    pub fn begin_view(&mut self, pieces: &[Piece]) -> Vec<PageOp> {
        let mut ops = Vec::new();
        for piece in pieces {
            self.gaps.take(piece.address..piece.address + piece.bytes);
            ops.extend(self.table.range(piece.at_home()).map(|(home, page)| {
                PageOp::new(piece.address + (home - piece.home), page.bytes, page.handle)
            }));
        }
        self.begin_maps(ops)
    }

    pub fn commit_view(&mut self, pieces: Vec<Piece>, ops: &[PageOp]) -> ViewId {
        self.end_maps(ops);
        let id = self.views.add(pieces.clone());
        for piece in pieces {
            self.alias_bytes += piece.bytes;
            for (home, page) in self.table.range_mut(piece.at_home()) {
                page.aliases.push((piece.address + (home - piece.home), id));
            }
        }
        id
    }

    /// Turns maps that failed into the unmaps that undo them.
    pub fn abandon(&mut self, ops: Vec<PageOp>) -> Vec<PageOp> {
        self.end_maps(&ops);
        ops.into_iter().map(|op| self.begin_unmap(op)).collect()
    }

    /// Gives a page to another pool where it is, which takes no call to the driver.
    pub fn transfer(&mut self, home: u64, pool: PoolId) {
        if let Some(page) = self.table.get_mut(&home) {
            self.by_pool.remove(&(std::mem::replace(&mut page.pool, pool), home));
            self.by_pool.insert((pool, home));
        }
    }

    /// Takes out a page whose work the host has seen finish, at all its addresses.
    pub fn remove(&mut self, home: u64) -> Option<PageOp> {
        let page = self.table.remove(&home)?;
        self.by_pool.remove(&(page.pool, home));
        for &(address, view) in &page.aliases {
            self.views.cut(view, address, page.bytes);
            self.alias_bytes -= page.bytes;
        }
        Some(self.begin_unmap(page.op(home, false)))
    }

    /// Takes out an idle view whose work the host has seen finish. Pages that are not `awake` keep
    /// their address in it, since their sleep or wake has that in hand.
    pub fn remove_view(&mut self, id: ViewId, awake: impl Fn(PoolId) -> bool) -> Vec<PageOp> {
        let mut ops = Vec::new();
        for piece in self.views.remove(id).into_iter().flat_map(|view| view.pieces) {
            for (_, page) in self.table.range_mut(piece.at_home()).filter(|(_, p)| awake(p.pool)) {
                let gone = page.aliases.extract_if(.., |alias| alias.1 == id);
                let op =
                    |address| PageOp { mapped: 1, ..PageOp::new(address, page.bytes, page.handle) };
                ops.extend(gone.map(|(address, _)| op(address)));
            }
        }
        self.alias_bytes -= ops.iter().map(|op| op.bytes).sum::<u64>();
        ops.into_iter().map(|op| self.begin_unmap(op)).collect()
    }

    /// Makes idle views of the addresses that [`Pages::remove_view`] had to leave to a pool.
    pub fn revive_views(&mut self, pool: PoolId) {
        let mut orphans: BTreeMap<ViewId, Vec<Piece>> = BTreeMap::new();
        for home in self.homes_in(pool) {
            let &Page { bytes, ref aliases, .. } = &self.table[&home];
            for &(address, id) in aliases.iter().filter(|alias| !self.views.contains(alias.1)) {
                orphans.entry(id).or_default().push(Piece { home, address, bytes });
            }
        }
        for (old, mut pieces) in orphans {
            pieces.sort_unstable_by_key(|piece| piece.address);
            let new = self.views.add(pieces.clone());
            for piece in pieces {
                let pages = self.table.range_mut(piece.at_home());
                let aliases = pages.flat_map(|(_, page)| &mut page.aliases);
                aliases.filter(|alias| alias.1 == old).for_each(|alias| alias.1 = new);
            }
        }
    }

    /// A pool's pages as they are, for its sleep or wake.
    pub fn ops_for(&self, pool: PoolId) -> Vec<PageOp> {
        self.homes_in(pool).map(|home| self.table[&home].op(home, true)).collect()
    }

    /// Takes the memory from pages that have been unmapped, and returns the ops that release it.
    pub fn commit_sleep(&mut self, ops: Vec<PageOp>) -> Vec<PageOp> {
        ops.iter().for_each(|op| self.set_handle(op.addresses[0], None));
        ops.into_iter().map(|op| self.begin_unmap(op)).collect()
    }

    pub fn begin_wake(&mut self, pool: PoolId) -> Vec<PageOp> {
        self.begin_maps(self.ops_for(pool))
    }

    pub fn commit_wake(&mut self, ops: &[PageOp]) {
        self.end_maps(ops);
        ops.iter().for_each(|op| self.set_handle(op.addresses[0], op.handle));
    }

    pub fn finish_unmap(&mut self, op: PageOp) {
        if op.mapped > 0 || (op.owns_memory && op.handle.is_some()) {
            return self.refused.push(op);
        }
        for &address in op.addresses.iter().filter(|_| !op.keeps_addresses) {
            self.gaps_at(address).give_back(address..address + op.bytes);
        }
        self.open_unmaps -= 1;
        self.kept_by(&op).into_iter().for_each(|page| page.open_unmaps -= 1);
        if let Some(Entry::Occupied(mut page)) = op.leaving.map(|page| self.leaving.entry(page)) {
            page.get_mut().0 -= 1;
            if page.get().0 == 0 {
                self.leaving_bytes -= page.remove().1;
            }
        }
    }

    pub fn take_refused(&mut self) -> Vec<PageOp> {
        std::mem::take(&mut self.refused)
    }

    /// Everything that is mapped, for a heap that is closing.
    pub fn take_all(&mut self) -> Vec<PageOp> {
        let pages = std::mem::take(&mut self.table).into_iter();
        self.take_refused()
            .into_iter()
            .chain(pages.map(|(home, page)| page.op(home, false)))
            .collect()
    }

    /// Whether every address is a gap, a home or an alias. Changes under way hold some too.
    pub fn addresses_add_up(&self) -> bool {
        let pages = self.table.values();
        let (homes, aliases) = pages.fold((0, 0), |(homes, aliases), page| {
            (homes + page.bytes, aliases + page.bytes * page.aliases.len() as u64)
        });
        let is_settled = self.open_maps + self.open_unmaps == 0;
        let kept: u64 = self.regions.values().map(|(_, gaps)| gaps.bytes()).sum();
        aliases == self.alias_bytes
            && (!is_settled || self.gaps.bytes() + kept + homes + aliases == self.address_bytes)
    }

    fn set_handle(&mut self, home: u64, handle: Option<PageHandle>) {
        self.table.entry(home).and_modify(|page| page.handle = handle);
    }

    fn begin_maps(&mut self, ops: Vec<PageOp>) -> Vec<PageOp> {
        self.incoming_bytes += ops.iter().map(PageOp::owned_bytes).sum::<u64>();
        self.open_maps += 1;
        ops
    }

    fn end_maps(&mut self, ops: &[PageOp]) {
        self.incoming_bytes -= ops.iter().map(PageOp::owned_bytes).sum::<u64>();
        self.open_maps -= 1;
    }

    fn begin_unmap(&mut self, op: PageOp) -> PageOp {
        if let Some(page) = op.handle {
            let (unmaps, bytes) = self.leaving.entry(page).or_default();
            (*unmaps, *bytes) = (*unmaps + 1, *bytes + op.owned_bytes());
            self.leaving_bytes += op.owned_bytes();
        }
        self.open_unmaps += 1;
        self.kept_by(&op).into_iter().for_each(|page| page.open_unmaps += 1);
        PageOp { leaving: op.handle, ..op }
    }

    /// The page that stays in the table during this unmap, if one does.
    fn kept_by(&mut self, op: &PageOp) -> Option<&mut Page> {
        op.keeps_addresses.then(|| self.table.get_mut(&op.addresses[0]))?
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Does what the driver would.
    pub fn map(ops: &mut [PageOp]) {
        for op in ops {
            op.handle = op.handle.or(Some(PageHandle(op.addresses[0])));
            op.mapped = op.addresses.len();
        }
    }

    pub fn unmapped(op: PageOp) -> PageOp {
        PageOp { mapped: 0, handle: None, ..op }
    }

    /// Pages at 0, 10 and 20, and a view of the last and the first at 80.
    fn with_view() -> (Pages, ViewId) {
        let mut pages = Pages::new(0..100);
        let mut ops = pages.begin_growth(0, &[10; 3]);
        assert_eq!(pages.in_transit(), 30);
        map(&mut ops);
        pages.commit_growth(PoolId::DEFAULT, &ops);
        let pieces = pages.place_view(&[20..30, 0..10]).unwrap();
        let ops = pages.begin_view(&pieces);
        let maps: Vec<_> = ops.iter().map(|op| (op.addresses[0], op.handle.unwrap().0)).collect();
        assert_eq!((maps, pages.in_transit()), (vec![(80, 20), (90, 0)], 0));
        let view = pages.commit_view(pieces, &ops);
        (pages, view)
    }

    #[test]
    fn a_page_is_released_at_all_its_addresses() {
        let (mut pages, _) = with_view();
        let op = pages.remove(0).unwrap();
        assert_eq!((&op.addresses[..], pages.in_transit()), (&[0, 90][..], 10));
        pages.finish_unmap(unmapped(op));
        assert_eq!((pages.gaps.containing(95), pages.in_transit()), (Some(90..100), 0));
        assert!(pages.addresses_add_up());
    }

    #[test]
    fn a_page_counts_until_another_thread_has_unmapped_its_view() {
        let (mut pages, view) = with_view();
        let aliases = pages.remove_view(view, |_| true);
        let op = pages.remove(0).unwrap();
        pages.finish_unmap(unmapped(op));
        // The driver refuses these at first.
        aliases.into_iter().for_each(|op| pages.finish_unmap(op));
        assert_eq!((pages.in_transit(), pages.are_changing()), (10, false));
        pages.take_refused().into_iter().for_each(|op| pages.finish_unmap(unmapped(op)));
        assert_eq!((pages.in_transit(), pages.gaps.largest()), (0, Some(30..100)));
    }

    #[test]
    fn a_slow_unmap_keeps_no_other_page_counted() {
        let (mut pages, _) = with_view();
        let [_slow, quick] = [0, 10].map(|home| pages.remove(home).unwrap());
        pages.finish_unmap(unmapped(quick));
        assert_eq!(pages.in_transit(), 10);
    }

    #[test]
    fn a_range_s_whole_pages_leave_out_its_ends() {
        let (pages, _) = with_view();
        let parts = [5..25, 5..15, 10..30, 12..18].map(|range| pages.whole_part(range));
        assert_eq!(parts, [Some(10..20), Some(10..10), Some(10..30), None]);
    }
}
