//! Second mappings, each of which shows pages from several places side by side.
//!
//! A view holds no memory and reserves none: whether its bytes are free is known at their home.
//! So it stays mapped when its block is dropped, and a job that repeats finds it again.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::clock::{Clock, Stamp};

/// Later views have greater ones.
pub(crate) type ViewId = u64;

/// Pages that are adjacent both at home and in a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub home: u64,
    pub address: u64,
    pub bytes: u64,
}

impl Piece {
    pub fn at_home(&self) -> Range<u64> {
        self.home..self.home + self.bytes
    }
}

#[derive(Default)]
pub(crate) struct View {
    /// In the view's order. A released page leaves a gap between two.
    pub pieces: Vec<Piece>,
    /// The work of its dropped blocks, which the host must see finish before it is unmapped.
    pub last_uses: Clock,
    users: u32,
    touched: u64,
}

#[derive(Default)]
pub(crate) struct Views {
    /// Those with no block in them, and the others.
    by_use: [BTreeMap<ViewId, Box<View>>; 2],
    /// The idle ones, by when they were last touched.
    by_age: BTreeMap<u64, ViewId>,
    ticks: u64,
}

impl Views {
    pub fn add(&mut self, pieces: Vec<Piece>) -> ViewId {
        let id = self.ticks;
        self.insert(id, Box::new(View { pieces, ..View::default() }));
        id
    }

    pub fn remove(&mut self, id: ViewId) -> Option<Box<View>> {
        let view = self.by_use.iter_mut().find_map(|views| views.remove(&id))?;
        self.by_age.remove(&view.touched);
        Some(view)
    }

    pub fn contains(&self, id: ViewId) -> bool {
        self.by_use.iter().any(|views| views.contains_key(&id))
    }

    pub fn add_user(&mut self, id: ViewId) {
        self.change(id, |view| view.users += 1);
    }

    pub fn remove_user(&mut self, id: ViewId, last_uses: &[Stamp]) {
        self.change(id, |view| {
            view.users -= 1;
            view.last_uses.extend(last_uses.iter().copied());
        });
    }

    /// The views with no block in them, least recently used first.
    pub fn idle(&self) -> impl ExactSizeIterator<Item = (ViewId, &View)> {
        self.by_age.values().map(|id| (*id, &*self.by_use[0][id]))
    }

    /// The `most` newest idle views, and as many of the others. Each are in the order they were made.
    pub fn recent(&self, most: usize) -> [impl Iterator<Item = (ViewId, &View)>; 2] {
        self.by_use.each_ref().map(|views| {
            let too_old = (views.len() > most).then(|| views.keys().nth_back(most)).flatten();
            views.range(too_old.map_or(0, |id| id + 1)..).map(|(&id, view)| (id, &**view))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.by_use.iter().all(BTreeMap::is_empty)
    }

    /// Takes a page out of a view, if that still exists.
    pub fn cut(&mut self, id: ViewId, address: u64, bytes: u64) {
        self.change(id, |View { pieces, .. }| {
            let place = pieces.partition_point(|piece| piece.address <= address) - 1;
            let piece = pieces[place];
            let (before, after) = (address - piece.address, address - piece.address + bytes);
            let above = Piece {
                home: piece.home + after,
                address: address + bytes,
                bytes: piece.bytes - after,
            };
            let parts = [Piece { bytes: before, ..piece }, above];
            pieces.splice(place..=place, parts.into_iter().filter(|part| part.bytes > 0));
        });
    }

    fn change(&mut self, id: ViewId, change: impl FnOnce(&mut View)) {
        let Some(mut view) = self.remove(id) else { return };
        change(&mut view);
        if !view.pieces.is_empty() {
            self.insert(id, view);
        }
    }

    fn insert(&mut self, id: ViewId, mut view: Box<View>) {
        view.touched = self.ticks;
        self.ticks += 1;
        self.by_age.extend((view.users == 0).then_some((view.touched, id)));
        self.by_use[usize::from(view.users > 0)].insert(id, view);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_goes_with_its_last_page() {
        let mut views = Views::default();
        let id = views.add(vec![Piece { home: 0, address: 100, bytes: 30 }]);
        views.cut(id, 110, 10);
        let left = [(0, 100), (20, 120)].map(|(home, address)| Piece { home, address, bytes: 10 });
        assert_eq!(views.idle().next().unwrap().1.pieces, left);
        views.cut(id, 100, 10);
        views.cut(id, 120, 10);
        assert!(views.is_empty());
    }

    #[test]
    fn only_a_view_with_no_block_is_idle() {
        let mut views = Views::default();
        let [first, second] =
            [(); 2].map(|()| views.add(vec![Piece { home: 0, address: 100, bytes: 30 }]));
        views.add_user(first);
        assert!(views.idle().map(|view| view.0).eq([second]));
        views.remove_user(first, &[]);
        assert!(views.idle().map(|view| view.0).eq([second, first]));
        let searched = |most| views.recent(most).into_iter().flatten().map(|view| view.0);
        assert!(searched(2).eq([first, second]) && searched(1).eq([second]));
    }
}
