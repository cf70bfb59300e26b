//! What is ordered after what, and what has finished.
//!
//! Each piece of work is a tick on its stream's lane. These clocks are built from the backend
//! calls alone and share no code with the allocator's, so a mistake there cannot hide itself.

use super::Schedule;

/// How many ticks of each lane come before some point.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<u64>);

impl Clock {
    fn get(&self, lane: usize) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    fn widen(&mut self, lanes: usize) {
        if self.0.len() < lanes {
            self.0.resize(lanes, 0);
        }
    }

    pub fn includes(&self, tick: Tick) -> bool {
        tick.number <= self.get(tick.lane)
    }

    fn includes_all(&self, other: &Self) -> bool {
        (other.0.iter().enumerate()).all(|(lane, &number)| number <= self.get(lane))
    }

    pub fn merge(&mut self, other: &Self) {
        self.widen(other.0.len());
        for (ours, &theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = theirs.max(*ours);
        }
    }
}

/// One piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tick {
    pub lane: usize,
    pub number: u64,
}

/// Why a tick cannot finish.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    Gate(Tick),
    Link { link: u64, transfers: bool },
}

pub(super) struct Timeline {
    schedule: Schedule,
    random: u64,
    /// What each lane's next tick is ordered after.
    lanes: Vec<Clock>,
    /// Lanes whose streams have been destroyed.
    retired: Vec<usize>,
    obstacles: Vec<(Tick, Obstacle)>,
    /// What the host has seen finish. Work that nobody has asked about might as well be running,
    /// so this is also all that has finished.
    seen: Clock,
}

impl Timeline {
    pub fn new(schedule: Schedule) -> Self {
        Self {
            schedule,
            random: 0,
            lanes: Vec::new(),
            retired: Vec::new(),
            obstacles: Vec::new(),
            seen: Clock::default(),
        }
    }

    pub fn seen(&self) -> &Clock {
        &self.seen
    }

    pub fn clock(&self, lane: usize) -> &Clock {
        &self.lanes[lane]
    }

    /// The point after all the work so far.
    pub fn everything(&self) -> Clock {
        Clock(self.lanes.iter().enumerate().map(|(lane, clock)| clock.get(lane)).collect())
    }

    /// A new stream must inherit no ordering, so it takes over only a lane that has drained.
    pub fn open_lane(&mut self) -> usize {
        let drained = |&lane: &usize| self.seen.includes_all(&self.lanes[lane]);
        if let Some(index) = self.retired.iter().position(drained) {
            return self.retired.swap_remove(index);
        }
        self.lanes.push(Clock::default());
        self.lanes.len() - 1
    }

    pub fn retire(&mut self, lane: usize) {
        self.retired.push(lane);
    }

    pub fn tick(&mut self, lane: usize) -> Tick {
        let clock = &mut self.lanes[lane];
        clock.widen(lane + 1);
        clock.0[lane] += 1;
        let number = clock.0[lane];
        Tick { lane, number }
    }

    pub fn wait(&mut self, lane: usize, point: &Clock) {
        self.lanes[lane].merge(point);
    }

    pub fn obstruct(&mut self, tick: Tick, obstacle: Obstacle) {
        let known = |&(first, o): &(Tick, Obstacle)| o == obstacle && first.lane == tick.lane;
        if !self.obstacles.iter().any(known) {
            self.obstacles.push((tick, obstacle));
        }
    }

    pub fn clear(&mut self, obstacle: Obstacle) {
        self.obstacles.retain(|&(_, other)| other != obstacle);
    }

    pub fn clear_link(&mut self, link: u64) {
        [false, true]
            .into_iter()
            .for_each(|transfers| self.clear(Obstacle::Link { link, transfers }));
    }

    pub fn is_obstructed(&self, point: &Clock) -> bool {
        self.obstacles.iter().any(|&(tick, _)| point.includes(tick))
    }

    pub fn has_stuck_transfer(&self) -> bool {
        self.obstacles.iter().any(|(_, it)| matches!(it, Obstacle::Link { transfers: true, .. }))
    }

    /// Whether the work before `point` has finished, which it does if the host is `waiting`.
    pub fn finished(&mut self, point: &Clock, waiting: bool) -> bool {
        if self.seen.includes_all(point) {
            return true;
        }
        let finished = !self.is_obstructed(point) && (waiting || self.finishes_unasked());
        if finished {
            self.seen.merge(point);
        }
        finished
    }

    fn finishes_unasked(&mut self) -> bool {
        match self.schedule {
            Schedule::HostAhead => false,
            Schedule::Eager => true,
            Schedule::Seeded(seed) => {
                self.random += 1;
                // The seed also sets the device's pace: from one answer in 2 to one in 16.
                let one_in = 2 << (scramble(seed) % 4);
                scramble(scramble(seed).wrapping_add(self.random)).is_multiple_of(one_in)
            }
        }
    }
}

/// SplitMix64's output function.
fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
