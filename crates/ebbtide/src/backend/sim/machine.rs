//! The whole state of a simulated device, behind one lock.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::memory::{Memory, race};
use super::shadow::{Shadow, Use};
use super::timeline::{Clock, Obstacle, Tick, Timeline};
use super::{CallKind, Calls, Schedule, Violation, ViolationKind};
use crate::backend::branches::{Branches, Node};
use crate::backend::handles::Handles;
use crate::backend::monitor::Monitor;
use crate::backend::{AccessKind, Opaque, RawEvent, RawGraph, RawStream};
use crate::{Error, Result};

/// One mistake tends to cause many more, which say nothing new.
pub(super) const VIOLATIONS_KEPT: usize = 64;

/// How long a wait behind a gate or a dead peer really lasts, whatever its timeout.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub(super) enum Work {
    Access(&'static str, Range<u64>, AccessKind),
    Pinned(&'static str, Range<u64>, AccessKind),
    Collective { link: u64, transfers: bool },
}

#[derive(Default)]
pub(super) struct Recording {
    work: Branches<Work>,
    pub tokens: Vec<Opaque>,
    nested: Vec<Arc<Recording>>,
}

pub(super) struct SimStream {
    pub lane: usize,
    /// The capture that it is in, and its branch there.
    pub capture: Option<(u64, usize)>,
}

#[derive(Clone)]
pub(super) enum SimEvent {
    After(Clock),
    /// A capture and a point in it.
    Captured(u64, usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Peers {
    Answering,
    Stalled,
    Dead,
    /// Dead, and a collective has run into it.
    Missed,
    /// One has aborted, so collectives finish over garbage.
    Aborted,
}

pub(super) struct State {
    pub memory: Memory,
    /// The uses of pinned host memory.
    pub pinned: Shadow,
    pub timeline: Timeline,
    pub streams: Handles<SimStream>,
    pub events: Handles<SimEvent>,
    /// Those that are open.
    pub captures: HashMap<u64, Recording>,
    pub graphs: Handles<Arc<Recording>>,
    /// The links that are open.
    pub links: HashMap<u64, Peers>,
    pub registrations: usize,
    pub calls: Calls,
    pub violations: Vec<Violation>,
    /// Fallible calls to go until the one that fails, counting it.
    pub failure_in: Option<u64>,
    pub failed_call: Option<CallKind>,
    /// Graphs that are kept alive by a launch.
    launches: Vec<(Tick, Arc<Recording>)>,
    /// Dropped once the lock is released, because a graph's tokens run the runtime's code.
    pub discarded: Vec<Arc<Recording>>,
}

pub(super) struct Machine {
    pub capacity: u64,
    pub granularity: u64,
    pub state: Monitor<State>,
}

pub(super) fn span(address: u64, bytes: u64) -> Range<u64> {
    address..address.saturating_add(bytes)
}

pub(super) fn refusal(call: CallKind, message: impl Into<String>) -> Error {
    Error::Driver { call: call.name(), code: -1, message: message.into() }
}

impl Machine {
    pub fn new(capacity: u64, granularity: u64, schedule: Schedule) -> Self {
        let state = Monitor::new(State {
            memory: Memory::new(capacity, granularity),
            pinned: Shadow::default(),
            timeline: Timeline::new(schedule),
            streams: Handles::new(),
            events: Handles::new(),
            captures: HashMap::new(),
            graphs: Handles::new(),
            links: HashMap::new(),
            registrations: 0,
            calls: Calls::default(),
            violations: Vec::new(),
            failure_in: None,
            failed_call: None,
            launches: Vec::new(),
            discarded: Vec::new(),
        });
        Self { capacity, granularity, state }
    }

    /// Runs something that the device's user does, and reports it if it breaks a rule. Only a
    /// misuse is an error: a real device would not notice the rest.
    pub fn checked<R>(&self, act: impl FnOnce(&mut State) -> Result<R, Violation>) -> Result<R> {
        let mut state = self.state.lock();
        let result = act(&mut state).map_err(|violation| {
            let error = Error::InvalidArgument(violation.to_string());
            state.report(Err(violation));
            error
        });
        let discarded = std::mem::take(&mut state.discarded);
        drop(state);
        drop(discarded);
        result
    }

    /// Counts a call that can fail, and fails it if its turn has come.
    pub fn count(&self, kind: CallKind) -> Result<()> {
        let mut state = self.state.lock();
        state.calls.count(kind);
        state.failure_in = state.failure_in.and_then(|calls| calls.checked_sub(1));
        if state.failure_in == Some(0) {
            state.failure_in = None;
            state.failed_call = Some(kind);
            return Err(refusal(kind, "injected failure"));
        }
        Ok(())
    }

    pub fn call<R>(
        &self,
        kind: CallKind,
        act: impl FnOnce(&mut State) -> Result<R, Violation>,
    ) -> Result<R> {
        self.count(kind)?;
        self.checked(act)
    }

    /// A call that cannot fail. A misuse is still reported.
    pub fn destroy(&self, kind: CallKind, act: impl FnOnce(&mut State) -> Result<(), Violation>) {
        let _ = self.checked(|state| {
            state.calls.count(kind);
            act(state)
        });
    }

    /// Whether the work before `point` finishes.
    pub fn await_point(&self, point: &Clock, timeout: Duration) -> Result<bool> {
        let is_clear = |state: &State| !state.timeline.is_obstructed(point);
        drop(self.state.wait_for(timeout.min(LONGEST_WAIT), is_clear));
        self.checked(|state| {
            let finished = state.timeline.finished(point, !timeout.is_zero());
            if finished {
                state.end_launches();
            }
            Ok(finished)
        })
    }
}

pub(super) fn unknown(kind: &str, handle: u64) -> Violation {
    Violation::misuse(format!("{kind} {handle} does not exist"))
}

impl State {
    pub fn report(&mut self, checked: Result<(), Violation>) {
        if let Err(violation) = checked
            && self.violations.len() < VIOLATIONS_KEPT
        {
            self.violations.push(violation);
        }
    }

    pub fn stream(&mut self, RawStream(handle): RawStream) -> Result<&mut SimStream, Violation> {
        self.streams.get_mut(handle).ok_or_else(|| unknown("stream", handle))
    }

    pub fn event(&mut self, RawEvent(handle): RawEvent) -> Result<&mut SimEvent, Violation> {
        self.events.get_mut(handle).ok_or_else(|| unknown("event", handle))
    }

    /// The recording that the stream's work goes into, and its branch there.
    pub fn recording(
        &mut self,
        stream: RawStream,
    ) -> Result<Option<(&mut Recording, usize)>, Violation> {
        let capture = self.stream(stream)?.capture;
        Ok(capture.and_then(|(id, branch)| Some((self.captures.get_mut(&id)?, branch))))
    }

    pub fn record(&mut self, event: RawEvent, stream: RawStream) -> Result<(), Violation> {
        let &mut SimStream { lane, capture } = self.stream(stream)?;
        *self.event(event)? = match self.recording(stream)?.zip(capture) {
            Some(((recording, branch), (id, _))) => {
                SimEvent::Captured(id, recording.work.record(branch))
            }
            None => SimEvent::After(self.timeline.clock(lane).clone()),
        };
        Ok(())
    }

    pub fn wait(&mut self, stream: RawStream, event: RawEvent) -> Result<(), Violation> {
        let (id, point) = match self.event(event)?.clone() {
            SimEvent::Captured(id, point) => (id, point),
            SimEvent::After(point) => {
                let lane = self.lane_for("running work was awaited", stream)?;
                self.timeline.wait(lane, &point);
                return Ok(());
            }
        };
        let own = self.stream(stream)?.capture;
        let recording = self.captures.get_mut(&id).filter(|_| own.is_none_or(|own| own.0 == id));
        let recording = recording.ok_or_else(|| Violation::misuse("a wait for another capture"))?;
        let branch = own.map_or_else(|| recording.work.fork(), |own| own.1);
        recording.work.wait(branch, point);
        self.stream(stream)?.capture = Some((id, branch));
        Ok(())
    }

    /// The stream's lane, for something that a capture cannot contain.
    pub fn lane_for(&mut self, what: &str, stream: RawStream) -> Result<usize, Violation> {
        match self.stream(stream)? {
            SimStream { lane, capture: None } => Ok(*lane),
            _ => Err(Violation::misuse(format!("{what} on a capturing stream"))),
        }
    }

    /// Runs the work, or records it if the stream is capturing.
    pub fn queue(&mut self, stream: RawStream, work: Work) -> Result<(), Violation> {
        let lane = self.stream(stream)?.lane;
        match self.recording(stream)? {
            Some((recording, branch)) => recording.work.push(branch, work),
            None => self.run(lane, work),
        }
        Ok(())
    }

    pub fn run(&mut self, lane: usize, work: Work) {
        let tick = self.timeline.tick(lane);
        match work {
            Work::Access(what, range, kind) => {
                let (clock, seen) = (self.timeline.clock(lane), self.timeline.seen());
                let ordered = |old: &Use| clock.includes(old.tick) || seen.includes(old.tick);
                let checked = self.memory.check(what, range.clone(), kind, ordered);
                self.memory.note(range, Use { tick, kind, what }, seen);
                self.report(checked);
            }
            Work::Pinned(what, range, kind) => {
                self.check_pinned(what, range.clone(), kind, Some(lane));
                self.pinned.note(range, Use { tick, kind, what }, self.timeline.seen());
            }
            Work::Collective { link, transfers } => match self.links.get_mut(&link) {
                Some(Peers::Answering | Peers::Aborted) => {}
                Some(peers) => {
                    if *peers == Peers::Dead {
                        *peers = Peers::Missed;
                    }
                    self.timeline.obstruct(tick, Obstacle::Link { link, transfers });
                }
                None => self.report(Err(Violation::misuse(
                    "a graph was launched after its communicator was freed",
                ))),
            },
        }
    }

    /// An access by the host itself, which is ordered only after what it has seen finish.
    pub fn host_access(&mut self, what: &str, range: Range<u64>, kind: AccessKind) {
        let seen = self.timeline.seen();
        let checked = self.memory.check(what, range, kind, |old| seen.includes(old.tick));
        self.report(checked);
    }

    /// With no lane, the access is the host's own.
    pub fn check_pinned(
        &mut self,
        what: &str,
        range: Range<u64>,
        kind: AccessKind,
        lane: Option<usize>,
    ) {
        let clocks = [Some(self.timeline.seen()), lane.map(|lane| self.timeline.clock(lane))];
        let ordered = |old: &Use| clocks.iter().flatten().any(|clock| clock.includes(old.tick));
        let racing = |old: &Use| !range.is_empty() && old.conflicts_with(kind) && !ordered(old);
        let earlier = self.pinned.find(range.clone(), racing);
        self.report(earlier.map_or(Ok(()), |earlier| Err(race(what, &range, kind, earlier))));
    }

    pub fn unmap(&mut self, range: Range<u64>) -> Result<(), Violation> {
        match self.memory.unmap(range, self.timeline.seen()) {
            Err(violation) if violation.kind == ViolationKind::Misuse => return Err(violation),
            checked => self.report(checked),
        }
        Ok(())
    }

    pub fn begin_capture(&mut self, stream: RawStream) -> Result<(), Violation> {
        self.lane_for("a capture", stream)?;
        let id = super::unique_id();
        self.stream(stream)?.capture = Some((id, 0));
        self.captures.insert(id, Recording::default());
        Ok(())
    }

    pub fn end_capture(&mut self, stream: RawStream) -> Result<RawGraph, Violation> {
        let capture = self.stream(stream)?.capture.filter(|&(_, branch)| branch == 0);
        let recording = capture.and_then(|(id, _)| self.close_capture(id));
        let recording =
            recording.ok_or_else(|| Violation::misuse("the stream began no capture"))?;
        if !recording.work.are_joined() {
            self.discarded.push(recording);
            return Err(Violation::misuse("a capture ended with work that was not joined to it"));
        }
        Ok(RawGraph(self.graphs.insert(recording)))
    }

    pub fn close_capture(&mut self, id: u64) -> Option<Arc<Recording>> {
        self.streams.values_mut().for_each(|stream| _ = stream.capture.take_if(|own| own.0 == id));
        self.captures.remove(&id).map(Arc::new)
    }

    pub fn launch(&mut self, graph: RawGraph, stream: RawStream) -> Result<(), Violation> {
        let recording = self.graphs.get(graph.0).cloned();
        let recording = recording.ok_or_else(|| unknown("graph", graph.0))?;
        if let Some((outer, branch)) = self.recording(stream)? {
            for (_, node) in &recording.work.nodes {
                if let Node::Work(work) = node {
                    outer.work.push(branch, work.clone());
                }
            }
            outer.nested.push(recording);
            return Ok(());
        }
        let (lane, mut points) = (self.stream(stream)?.lane, Vec::new());
        let mut lanes = vec![lane];
        lanes.extend((1..recording.work.count()).map(|_| self.timeline.open_lane()));
        for (branch, node) in &recording.work.nodes {
            match *node {
                Node::Work(ref work) => self.run(lanes[*branch], work.clone()),
                Node::Record(_) => points.push(self.timeline.clock(lanes[*branch]).clone()),
                Node::Wait(point) => self.timeline.wait(lanes[*branch], &points[point]),
            }
        }
        lanes[1..].iter().for_each(|&lane| self.timeline.retire(lane));
        let earlier =
            |(tick, other): &(Tick, _)| tick.lane == lane && Arc::ptr_eq(other, &recording);
        self.launches.retain(|launch| !earlier(launch));
        self.launches.push((self.timeline.tick(lane), recording));
        Ok(())
    }

    pub fn destroy_graph(&mut self, graph: RawGraph) -> Result<(), Violation> {
        let recording = self.graphs.remove(graph.0);
        self.discarded.push(recording.ok_or_else(|| unknown("graph", graph.0))?);
        Ok(())
    }

    fn end_launches(&mut self) {
        let seen = self.timeline.seen();
        let ended = self.launches.extract_if(.., |(tick, _)| seen.includes(*tick));
        self.discarded.extend(ended.map(|(_, recording)| recording));
    }
}
