//! Making one block of several holes, through a view.
//!
//! A view shows whole pages. So such a block is the free *tail* of one page, then wholly free
//! pages, then the free *head* of another.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Planner, Step, VIEWS_SEARCHED};
use crate::blocks::NodeId;
use crate::heap::Part;
use crate::pages::{Pages, Piece, View, ViewId};

/// The largest holes of a list that are looked at, until memory is short.
const HOLES_SEARCHED: usize = 256;
/// A smaller hole than this share of the smallest page saves too little to be an end of a block.
const ENDS_PER_PAGE: u64 = 16;

/// Holes that the request's stream can use, in address order.
pub(super) struct Holes(pub Vec<Part>);

/// What a new view could use.
#[derive(Default)]
pub(super) struct Usable {
    tail: Option<Part>,
    whole: Vec<Part>,
    head: Option<Part>,
}

/// The edges of pages that lie in or beside a hole, and some others that share their place in the
/// table. It rules most views out with no search among the holes.
struct FreeEdges {
    table: [bool; 1024],
    shift: u32,
}

impl FreeEdges {
    fn of(holes: &Holes, granularity: u64) -> Self {
        let (mut table, shift) = ([false; _], granularity.trailing_zeros());
        for (_, hole) in &holes.0 {
            let edges = hole.start.div_ceil(1 << shift)..(hole.end >> shift) + 1;
            edges.take(table.len()).for_each(|edge| table[edge as usize % table.len()] = true);
        }
        Self { table, shift }
    }

    /// False if no free run can cross from one of the view's pieces into the next.
    fn may_join(&self, view: &View) -> bool {
        let has = |edge: u64| self.table[(edge >> self.shift) as usize % self.table.len()];
        let seams = view.pieces.windows(2).map(|two| has(two[0].at_home().end) & has(two[1].home));
        // Which seam it is cannot be predicted, so this takes no branch.
        seams.fold(false, |any, seam| any | seam)
    }
}

pub(super) fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Holes {
    fn containing(&self, address: u64) -> Option<&Part> {
        let hole = self.0.get(self.0.partition_point(|(_, hole)| hole.end <= address));
        hole.filter(|(_, hole)| hole.start <= address)
    }

    /// The free run of a view that begins in the first of these pieces and reaches its end.
    fn free_run<'a>(&'a self, pieces: &'a [Piece]) -> impl Iterator<Item = Part> + 'a {
        let mut reached = None;
        pieces.iter().map_while(move |piece| {
            let home = piece.at_home();
            if reached.is_some_and(|address| address != piece.address) {
                return None;
            }
            let (id, hole) =
                self.containing(if reached.is_some() { home.start } else { home.end - 1 })?;
            let part = hole.start.max(home.start)..hole.end.min(home.end);
            reached =
                Some(if part.end == home.end { piece.address + piece.bytes } else { u64::MAX });
            Some((*id, part))
        })
    }

    /// A view's pieces, from the first in which a free run of `bytes` begins.
    fn run_for<'a>(&self, view: &'a View, bytes: u64) -> Option<&'a [Piece]> {
        let end = view.pieces.last().map(|last| last.address + last.bytes)?;
        let rests = (0..view.pieces.len()).map(|first| &view.pieces[first..]);
        let mut rests = rests.take_while(|pieces| end - pieces[0].address >= bytes);
        rests.find(|pieces| self.free_run(pieces).map(|part| length(&part.1)).sum::<u64>() >= bytes)
    }

    pub fn usable(&self, pages: &Pages) -> Usable {
        let mut usable = Usable::default();
        let (mut tails, mut heads) = (Vec::new(), Vec::new());
        for (id, hole) in &self.0 {
            let Some(whole) = pages.whole_part(hole.clone()) else { continue };
            tails.push((*id, hole.start..whole.start));
            heads.push((*id, whole.end..hole.end));
            usable.whole.extend((!whole.is_empty()).then_some((*id, whole)));
        }
        let longest = |parts: Vec<Part>| {
            parts
                .into_iter()
                .filter(|part| !part.1.is_empty())
                .rev()
                .max_by_key(|part| length(&part.1))
        };
        usable.tail = longest(tails);
        // A view shows a page once.
        let taken = usable.tail.as_ref().and_then(|(_, tail)| pages.at(tail.start));
        heads.retain(|(_, head)| taken.as_ref().is_none_or(|(page, _)| page.start != head.start));
        usable.head = longest(heads);
        usable
    }
}

impl Usable {
    pub fn bytes(&self) -> u64 {
        self.tail.iter().chain(&self.whole).chain(&self.head).map(|part| length(&part.1)).sum()
    }

    /// The tail, whole pages until the head can hold the rest, and the head.
    pub fn parts(mut self, pages: &Pages, bytes: u64) -> Vec<Part> {
        // The longest runs are the likeliest to be free again, and the view with them.
        self.whole.sort_by_key(|(_, run)| Reverse(length(run)));
        let head = self.head.as_ref().map_or(0, |part| length(&part.1));
        let mut wanted =
            bytes.saturating_sub(head + self.tail.as_ref().map_or(0, |part| length(&part.1)));
        let whole = self.whole.into_iter().map_while(|(id, run)| {
            let last = (run.start + wanted.checked_sub(1)?).min(run.end - 1);
            let run = run.start..pages.at(last)?.0.end;
            wanted = wanted.saturating_sub(length(&run));
            Some((id, run))
        });
        first_bytes(self.tail.into_iter().chain(whole).chain(self.head), bytes)
    }
}

fn first_bytes(parts: impl Iterator<Item = (NodeId, Range<u64>)>, mut bytes: u64) -> Vec<Part> {
    let parts = parts.map_while(|(id, part)| {
        let taken = length(&part).min(bytes);
        bytes -= taken;
        (taken > 0).then_some((id, part.start..part.start + taken))
    });
    parts.collect()
}

impl Planner<'_> {
    /// A small block is not stitched unless the sizes may mix.
    pub(super) fn holes(&self) -> Holes {
        let (blocks, is_usual) = (&self.heap.blocks, !self.attempt.mixes_sizes);
        let lists = self
            .list
            .both()
            .into_iter()
            .filter(|list| !(is_usual && (list.is_small() || self.list.is_small())));
        let lists =
            lists.flat_map(|list| [Some(list), self.stream.map(|_| blocks.list(list).ready)]);
        let most = self.window().max(HOLES_SEARCHED);
        let least = self.heap.policy.granularity / ENDS_PER_PAGE;
        let ids = lists.flatten().flat_map(|list| blocks.down_to(list, least).take(most));
        let mut holes: Vec<_> = ids.map(|id| (id, blocks[id].range())).collect();
        holes.sort_unstable_by_key(|(_, hole)| hole.start);
        Holes(holes)
    }

    /// Serves the request from the first-made recent view with a free run that holds it. A new view
    /// then changes no earlier choice, so a job that repeats needs no more of them.
    pub(super) fn reuse_view(&mut self) -> Option<Step> {
        let (views, bytes) = (&self.heap.pages.views, self.request.bytes);
        if views.is_empty() {
            return None;
        }
        let holes = self.holes();
        if holes.0.iter().map(|part| length(&part.1)).sum::<u64>() < bytes {
            return None;
        }
        let edges = FreeEdges::of(&holes, self.heap.policy.granularity);
        let one_will_do = holes.0.iter().any(|part| length(&part.1) >= bytes);
        let mut found: Option<(ViewId, &[Piece])> = None;
        for views in views.recent(VIEWS_SEARCHED) {
            let earlier = views.take_while(|view| found.is_none_or(|found| view.0 < found.0));
            let mut likely = earlier.filter(|(_, view)| {
                let is_likely = one_will_do || edges.may_join(view);
                debug_assert!(is_likely || holes.run_for(view, bytes).is_none());
                is_likely
            });
            found = likely.find_map(|(id, view)| Some((id, holes.run_for(view, bytes)?))).or(found);
        }
        let (view, pieces) = found?;
        let parts = first_bytes(holes.free_run(pieces), bytes);
        let address = pieces[0].address + (parts[0].1.start - pieces[0].home);
        let extents = self.heap.carve_all(&parts);
        let (block, address) =
            self.heap.stitch(self.timeline, (view, address), &extents, self.request);
        Some(Step::Done(block, address))
    }
}
