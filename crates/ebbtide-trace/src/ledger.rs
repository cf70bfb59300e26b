//! Pairs a device's events up into the lives of its blocks.
//!
//! A history is a ring buffer that may have been switched on late, so a block can be freed
//! without having been allocated, or show only in the final segments. Both count from the start.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::names::{Name, Stack};
use crate::ranges::Ranges;
use crate::recording::{Action, Device, Event, Holder, Origin};

/// A point in the history: how many events have happened.
pub(crate) type Moment = u32;
/// The moment of something that has not happened by the end of the history.
pub(crate) const NEVER: Moment = Moment::MAX;

/// A block is in use from `born` to `dropped`, and withheld from then until `ended`.
pub(crate) struct Life {
    pub address: u64,
    pub size: u64,
    pub origin: Origin,
    pub born: Moment,
    pub dropped: Moment,
    pub ended: Moment,
    /// The last collective that used it.
    pub collective: Name,
}

impl Life {
    pub fn in_use_at(&self, moment: Moment) -> bool {
        (self.born..self.dropped).contains(&moment)
    }

    pub fn withheld_at(&self, moment: Moment) -> bool {
        (self.dropped..self.ended).contains(&moment)
    }

    pub fn occupies_at(&self, moment: Moment) -> bool {
        (self.born..self.ended).contains(&moment)
    }
}

/// The totals at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Level {
    pub moment: Moment,
    pub in_use: u64,
    pub withheld: u64,
    pub reserved: u64,
}

impl Level {
    pub fn occupied(&self) -> u64 {
        self.in_use + self.withheld
    }

    pub fn free(&self) -> u64 {
        self.reserved - self.occupied()
    }
}

pub(crate) struct Ledger<'a> {
    pub device: &'a Device,
    /// Those born within the history are in order of birth.
    pub lives: Vec<Life>,
    /// By index into `lives`.
    pub holders: HashMap<usize, Holder>,
    /// What each moment adds to the bytes in use and to the bytes withheld.
    changes: Vec<(i64, i64)>,
}

impl<'a> Ledger<'a> {
    pub fn new(device: &'a Device) -> Self {
        let mut pairing = Pairing {
            records_requests: device
                .events
                .iter()
                .any(|event| event.action == Action::FreeRequested),
            frees_name_allocation: device.frees_name_allocation,
            ..Pairing::default()
        };
        let mut collectives = device.collectives.iter().peekable();
        for position in 0..=device.events.len() {
            while let Some(collective) = collectives.next_if(|next| next.position <= position) {
                pairing.collective(
                    collective.operation,
                    collective.call.as_ref().map(|call| call.address),
                );
            }
            if let Some(event) = device.events.get(position) {
                pairing.event(event, position as Moment + 1);
            }
        }
        pairing.add_final_blocks(device);

        let mut changes = vec![(0, 0); device.events.len() + 1];
        for life in &pairing.lives {
            let size = life.size as i64;
            for (moment, in_use, withheld) in
                [(life.born, size, 0), (life.dropped, -size, size), (life.ended, 0, -size)]
            {
                if let Some(change) = changes.get_mut(moment as usize) {
                    *change = (change.0 + in_use, change.1 + withheld);
                }
            }
        }
        Self { device, lives: pairing.lives, holders: pairing.holders, changes }
    }

    /// The moment of the snapshot itself.
    pub fn end(&self) -> Moment {
        self.device.events.len() as Moment
    }

    /// The level at every moment, each with the event that led to it. The first has no event.
    pub fn levels(&self) -> impl Iterator<Item = (Level, Option<&'a Event>)> {
        let mut ranges = Ranges::at_start(self.device);
        let mut level = Level::default();
        let events = std::iter::once(None).chain(self.device.events.iter().map(Some));
        events.zip(&self.changes).zip(0..).map(move |((event, &(in_use, withheld)), moment)| {
            if let Some(event) = event {
                ranges.apply(event);
            }
            level.moment = moment;
            level.in_use = level.in_use.saturating_add_signed(in_use);
            level.withheld = level.withheld.saturating_add_signed(withheld);
            // A history can leave segment events out.
            level.reserved = ranges.bytes().max(level.occupied());
            (level, event)
        })
    }
}

#[derive(Default)]
struct Pairing {
    lives: Vec<Life>,
    holders: HashMap<usize, Holder>,
    /// Blocks not yet ended, by address.
    open: BTreeMap<u64, usize>,
    newest: Option<usize>,
    /// PyTorch can be told to skip `free_requested`.
    records_requests: bool,
    frees_name_allocation: bool,
}

impl Pairing {
    fn add(&mut self, address: u64, size: u64, origin: Origin, born: Moment) -> usize {
        self.lives.push(Life {
            address,
            size,
            origin,
            born,
            dropped: NEVER,
            ended: NEVER,
            collective: Name::default(),
        });
        self.lives.len() - 1
    }

    /// Adds a block that is known only from its free.
    fn add_older(&mut self, event: &Event) -> usize {
        let mut origin = event.origin;
        if !self.frees_name_allocation || origin.stack.is_empty() {
            origin.stack = Stack::BEFORE_HISTORY;
        }
        self.add(event.address, event.size, origin, 0)
    }

    fn event(&mut self, event: &Event, now: Moment) {
        match event.action {
            Action::Allocate => {
                let index = self.add(event.address, event.size, event.origin, now);
                self.newest = Some(index);
                // The address is in use again, so its last block ended without an event.
                if let Some(earlier) = self.open.insert(event.address, index) {
                    let earlier = &mut self.lives[earlier];
                    earlier.dropped = earlier.dropped.min(now);
                    earlier.ended = earlier.dropped;
                }
            }
            Action::FreeRequested => {
                let known = self.open.get(&event.address).copied();
                let index = known.unwrap_or_else(|| self.add_older(event));
                if known.is_none() {
                    self.open.insert(event.address, index);
                }
                self.lives[index].dropped = self.lives[index].dropped.min(now);
                self.hold(index, event.holder.as_deref());
            }
            Action::FreeCompleted => {
                let known = self.open.remove(&event.address);
                let index = known.unwrap_or_else(|| self.add_older(event));
                let life = &mut self.lives[index];
                let dropped_earlier = known.is_none() && self.records_requests;
                // A request that completes at once withheld nothing.
                let waited = life.dropped < now - 1 || self.holders.contains_key(&index);
                life.dropped = match (dropped_earlier, waited) {
                    (true, _) => 0,
                    (_, true) => life.dropped,
                    _ => now,
                };
                life.ended = now;
            }
            _ => {}
        }
    }

    fn hold(&mut self, index: usize, holder: Option<&Holder>) {
        if let Some(&holder) = holder {
            self.holders.insert(index, holder);
            if !holder.collective.is_empty() {
                self.lives[index].collective = holder.collective;
            }
        }
    }

    /// Without an address, the operand is taken to be the newest block, if that is still in use.
    fn collective(&mut self, operation: Name, address: Option<u64>) {
        let operand = match address {
            Some(address) => (self.open.range(..=address).next_back())
                .filter(|&(start, &index)| address - start < self.lives[index].size)
                .map(|(_, &index)| index),
            None => self.newest.take(),
        };
        if let Some(index) = operand.filter(|&index| self.lives[index].dropped == NEVER) {
            self.lives[index].collective = operation;
        }
    }

    fn add_final_blocks(&mut self, device: &Device) {
        for block in device.segments.iter().flat_map(|segment| &segment.blocks) {
            let index = self.open.get(&block.address).copied().unwrap_or_else(|| {
                let index = self.add(block.address, block.requested, block.origin, 0);
                self.lives[index].dropped = if block.pending { 0 } else { NEVER };
                if block.origin.stack.is_empty() && device.has_history() {
                    self.lives[index].origin.stack = Stack::BEFORE_HISTORY;
                }
                index
            });
            // `context="state"` keeps stacks on blocks and none on events.
            if self.lives[index].origin.stack.is_empty() && !block.origin.stack.is_empty() {
                self.lives[index].origin.stack = block.origin.stack;
            }
            self.hold(index, block.holder.as_deref());
        }
    }
}
