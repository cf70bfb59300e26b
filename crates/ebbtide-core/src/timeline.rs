//! Which stream is ordered after which, and what the host has seen finish.
//!
//! Device calls happen between two calls here, with no lock held, so knowledge is only ever
//! claimed on the safe side of one. A fence takes its number and its clock *before* its event is
//! recorded, and covers at least that. A clock is merged only *after* the wait has been queued.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::clock::{Clock, Stamp, StreamId};

/// A claim on a fence's event, which is not recorded again until the claim is handed back.
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    slot: usize,
    /// The work that the fence covers.
    pub stamp: Stamp,
    /// The backend's event.
    pub event: u64,
}

struct EventSlot {
    event: u64,
    /// Tickets, plus one while the fence is listed on its stream.
    claims: u32,
    clock: Clock,
}

#[derive(Default)]
struct Line {
    /// The number of the next fence. It keeps counting when the index is reused.
    epoch: u64,
    /// What it follows. Work that the host has seen may be left out.
    clock: Clock,
    /// Epoch and event slot of the fences that the host has not seen finish, oldest first.
    fences: VecDeque<(u64, usize)>,
    capturing: bool,
    /// Its epoch stands at that of its last fence, until its capture ends.
    paused: bool,
    /// The last epoch in which it was given an access or a wait.
    last_given: u64,
    /// Fences and waits that threads are now giving to the device.
    calls: usize,
    /// Its fences wait for every stream, even those that the timeline does not know.
    fences_device: bool,
    /// Accesses that have begun and not ended.
    accesses: usize,
    /// It gets no more work, so each further fence covers all of it.
    ended: bool,
    /// It has ended and the host has seen all its work, so its index is free.
    drained: bool,
    serial: u64,
    name: String,
}

/// The clocks of all streams and of the host, and the pool of events behind their fences.
#[derive(Default)]
pub struct Timeline {
    lines: Vec<Line>,
    /// By stream index: the last epoch that the host has seen finish.
    host: Vec<u64>,
    /// The streams that have ended and not drained, by serial.
    ended: BTreeSet<(u64, StreamId)>,
    vacant: Vec<StreamId>,
    /// Epochs of the sends and receives that the host has not seen finish.
    transfers: BTreeMap<StreamId, VecDeque<u64>>,
    slots: Vec<EventSlot>,
    spare: Vec<usize>,
    streams_made: u64,
    fences_made: u64,
}

impl Timeline {
    /// Adds a stream that is ordered after nothing.
    pub fn add_stream(&mut self) -> StreamId {
        let stream = self.vacant.pop().unwrap_or_else(|| {
            self.lines.push(Line::default());
            self.host.push(0);
            StreamId(self.lines.len() as u32 - 1)
        });
        self.streams_made += 1;
        let line = &mut self.lines[stream.index()];
        // A second thread may still be recording the old stream's last fence.
        let (epoch, calls) = (line.epoch + 1, line.calls);
        *line = Line { epoch, calls, serial: self.streams_made, ..Line::default() };
        stream
    }

    /// The stream gets no more work. Returns all that it was given.
    pub fn end_stream(&mut self, stream: StreamId) -> Stamp {
        self.lines[stream.index()].ended = true;
        self.ended.insert((self.serial(stream), stream));
        self.now(stream)
    }

    /// All the work of each stream that has ended, but whose index is not yet free. Oldest first.
    pub fn ended(&self) -> impl DoubleEndedIterator<Item = Stamp> + '_ {
        self.ended.iter().map(|&(_, stream)| self.now(stream))
    }

    /// The streams in use.
    pub fn streams(&self) -> impl Iterator<Item = StreamId> + '_ {
        (0..).map(StreamId).zip(&self.lines).filter(|(_, line)| !line.drained).map(|(id, _)| id)
    }

    /// A number that no other stream has had.
    pub fn serial(&self, stream: StreamId) -> u64 {
        self.lines[stream.index()].serial
    }

    /// The stream's name in snapshots.
    pub fn name(&self, stream: StreamId) -> &str {
        &self.lines[stream.index()].name
    }

    /// Names the stream in snapshots.
    pub fn set_name(&mut self, stream: StreamId, name: &str) {
        name.clone_into(&mut self.lines[stream.index()].name);
    }

    /// Says whether the stream is capturing, during which it cannot take a fence.
    pub fn set_capturing(&mut self, stream: StreamId, capturing: bool) {
        let line = &mut self.lines[stream.index()];
        line.capturing = capturing;
        line.epoch += u64::from(std::mem::take(&mut line.paused));
    }

    /// Nothing runs on a capturing stream. So if nothing has been given to it since the fence
    /// behind `fenced`, that fence covers it until the capture ends. One that stands for the whole
    /// device goes on, as the other streams do.
    pub fn pause(&mut self, fenced: Stamp) {
        let line = &mut self.lines[fenced.stream.index()];
        if line.epoch == fenced.epoch + 1 && line.last_given <= fenced.epoch && !line.fences_device
        {
            (line.epoch, line.paused) = (fenced.epoch, true);
        }
    }

    /// Says that the stream's fences cover the whole device.
    pub fn fence_whole_device(&mut self, stream: StreamId) {
        self.lines[stream.index()].fences_device = true;
    }

    pub(crate) fn fences_device(&self, stream: StreamId) -> bool {
        self.lines[stream.index()].fences_device
    }

    /// Whether work is about to be queued on the stream.
    pub fn has_open_access(&self, stream: StreamId) -> bool {
        self.lines[stream.index()].accesses > 0
    }

    /// Counts the threads that are about to queue work on the stream.
    #[inline]
    pub fn open_accesses(&mut self, stream: StreamId) -> &mut usize {
        let line = &mut self.lines[stream.index()];
        line.last_given = line.epoch;
        &mut line.accesses
    }

    /// Whether a fence or a wait has begun on the stream and not ended. A capture would take it in.
    pub fn has_open_call(&self, stream: StreamId) -> bool {
        self.lines[stream.index()].calls > 0
    }

    /// Whether the stream was last known to be capturing.
    #[inline]
    pub fn is_capturing(&self, stream: StreamId) -> bool {
        self.lines[stream.index()].capturing
    }

    /// Everything that the stream has been given so far.
    #[inline]
    pub fn now(&self, stream: StreamId) -> Stamp {
        Stamp { stream, epoch: self.lines[stream.index()].epoch }
    }

    /// Everything that each stream has been given so far.
    pub fn all_work(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.streams().map(|stream| self.now(stream))
    }

    /// Gives the stream's work from here on stamps of its own, with no fence.
    pub fn start_epoch(&mut self, stream: StreamId) -> Stamp {
        let line = &mut self.lines[stream.index()];
        line.epoch += u64::from(!line.ended);
        self.now(stream)
    }

    /// The first epoch of the work that follows the stream's capture, or that it is given now.
    pub(crate) fn after_capture(&self, stream: StreamId) -> u64 {
        self.now(stream).epoch + u64::from(self.lines[stream.index()].paused)
    }

    /// All the work that the stream was given outside a capture of ours.
    pub(crate) fn before_capture(&self, stream: StreamId) -> Stamp {
        let line = &self.lines[stream.index()];
        Stamp { stream, epoch: line.epoch - u64::from(line.capturing && !line.paused) }
    }

    /// The first of the stream's work that the host has not seen finish.
    pub fn first_unseen(&self, stream: StreamId) -> Stamp {
        Stamp { stream, epoch: self.host[stream.index()] + 1 }
    }

    /// The first of the stream's work that may follow `work`, which the host has not seen finish.
    pub fn first_after(&self, stream: StreamId, work: Stamp) -> Option<Stamp> {
        if stream == work.stream {
            return Some(work);
        }
        let line = &self.lines[stream.index()];
        let before = line.fences.partition_point(|fence| !self.slots[fence.1].clock.covers(work));
        let last_before = before.checked_sub(1).map(|last| line.fences[last].0);
        let last_before = last_before.unwrap_or(self.host[stream.index()]);
        line.clock.covers(work).then_some(Stamp { stream, epoch: last_before + 1 })
    }

    /// Whether the host has seen the work finish.
    #[inline]
    pub fn seen(&self, stamp: Stamp) -> bool {
        self.host[stamp.stream.index()] >= stamp.epoch
    }

    /// For each stream, the last of this work that the host has not seen finish.
    pub(crate) fn unseen(&self, work: impl IntoIterator<Item = Stamp>) -> Vec<Stamp> {
        let mut latest = Clock::default();
        latest.extend(work.into_iter().filter(|&stamp| !self.seen(stamp)));
        latest.stamps().collect()
    }

    /// The last epoch of `other` that work queued on `stream` from now on comes after. With no
    /// stream: the last for which that holds on every stream.
    #[inline]
    pub(crate) fn passed(&self, stream: Option<StreamId>, other: StreamId) -> u64 {
        let followed = match stream {
            Some(stream) if stream == other => u64::MAX,
            Some(stream) => self.lines[stream.index()].clock.get(other),
            None => 0,
        };
        followed.max(self.host[other.index()])
    }

    /// Whether work queued on `stream` from now on follows `stamp`; with no stream, on every stream.
    #[inline]
    pub fn ordered(&self, stream: Option<StreamId>, stamp: Stamp) -> bool {
        self.passed(stream, stamp.stream) >= stamp.epoch
    }

    /// Notes that the stream's latest work is a send or a receive, or may have to wait for one.
    pub fn note_transfer(&mut self, stream: StreamId) {
        let epoch = self.now(stream).epoch;
        self.transfers.entry(stream).or_default().push_back(epoch);
    }

    /// Whether the allocator may make `stream` wait for `stamp` on its own account. It may not if
    /// that adds a wait for a send or receive, whose peer could be waiting for this very stream.
    /// A fence over the whole device may cover any number of those.
    pub(crate) fn may_insert_wait(&self, stream: StreamId, stamp: Stamp) -> bool {
        let line = &self.lines[stamp.stream.index()];
        let has_fence = !line.capturing || self.first_fence_covering(stamp).is_some();
        has_fence && !line.fences_device && !self.is_behind_transfer(Some(stream), stamp)
    }

    /// Whether waiting for `stamp` would put `waiter`, or else the host, behind one more send or
    /// receive.
    pub fn is_behind_transfer(&self, waiter: Option<StreamId>, stamp: Stamp) -> bool {
        let so_far = self.lines[stamp.stream.index()].clock.stamps();
        match self.first_fence_covering(stamp) {
            Some((_, slot)) => self.adds_transfer(waiter, self.slots[slot].clock.stamps()),
            None => self.adds_transfer(waiter, so_far.chain([self.now(stamp.stream)])),
        }
    }

    /// Whether a wait for the ticket would put `stream` behind one more send or receive.
    #[inline]
    pub fn leads_to_transfer(&self, stream: StreamId, ticket: &Ticket) -> bool {
        !self.transfers.is_empty()
            && self.adds_transfer(Some(stream), self.slots[ticket.slot].clock.stamps())
    }

    fn adds_transfer(
        &self,
        waiter: Option<StreamId>,
        mut work: impl Iterator<Item = Stamp>,
    ) -> bool {
        work.any(|reach| {
            self.transfers.get(&reach.stream).is_some_and(|epochs| {
                let reached = epochs.partition_point(|&epoch| epoch <= reach.epoch);
                reached > 0 && epochs[reached - 1] > self.passed(waiter, reach.stream)
            })
        })
    }

    /// Adds a new event to the pool.
    pub fn add_event(&mut self, event: u64) {
        self.spare.push(self.slots.len());
        self.slots.push(EventSlot { event, claims: 0, clock: Clock::default() });
    }

    /// Every event that the pool was given.
    pub fn events(&self) -> impl ExactSizeIterator<Item = u64> + '_ {
        self.slots.iter().map(|slot| slot.event)
    }

    /// The events that no fence is using.
    pub fn spare_events(&self) -> usize {
        self.spare.len()
    }

    pub(crate) fn fences_made(&self) -> u64 {
        self.fences_made
    }

    /// Starts a fence, or returns `None` if the pool has no event. The caller records the event,
    /// then calls [`Timeline::end_fence`].
    #[inline]
    pub fn begin_fence(&mut self, stream: StreamId) -> Option<Ticket> {
        let index = self.spare.pop()?;
        let stamp = self.now(stream);
        let (line, slot) = (&mut self.lines[stream.index()], &mut self.slots[index]);
        line.epoch += u64::from(!line.ended);
        line.calls += 1;
        slot.claims = 1;
        line.clock.retain(|work| self.host[work.stream.index()] < work.epoch);
        slot.clock.copy_from(&line.clock);
        slot.clock.advance(stamp);
        Some(Ticket { slot: index, stamp, event: slot.event })
    }

    /// Ends a fence, and lists it if its event was `recorded`.
    #[inline]
    pub fn end_fence(&mut self, ticket: &Ticket, recorded: bool) {
        let line = &mut self.lines[ticket.stamp.stream.index()];
        line.calls -= 1;
        self.fences_made += u64::from(recorded);
        if !recorded || self.seen(ticket.stamp) {
            return;
        }
        self.slots[ticket.slot].claims += 1;
        // Threads that fence one stream can arrive here out of order.
        let fences = &mut self.lines[ticket.stamp.stream.index()].fences;
        let later = fences.iter().rev().take_while(|fence| fence.0 >= ticket.stamp.epoch).count();
        match later {
            0 => fences.push_back((ticket.stamp.epoch, ticket.slot)),
            _ => fences.insert(fences.len() - later, (ticket.stamp.epoch, ticket.slot)),
        }
    }

    /// The earliest listed fence that covers the work.
    #[inline]
    pub fn claim(&mut self, stamp: Stamp) -> Option<Ticket> {
        let (epoch, slot) = self.first_fence_covering(stamp)?;
        self.slots[slot].claims += 1;
        Some(Ticket { slot, stamp: Stamp { epoch, ..stamp }, event: self.slots[slot].event })
    }

    /// The stream's oldest fence that the host has not seen finish.
    pub fn claim_oldest(&mut self, stream: StreamId) -> Option<Ticket> {
        self.claim(Stamp { stream, epoch: 0 })
    }

    /// The stream's newest fence that the host has not seen finish.
    pub fn claim_newest(&mut self, stream: StreamId) -> Option<Ticket> {
        let &(epoch, _) = self.lines[stream.index()].fences.back()?;
        self.claim(Stamp { stream, epoch })
    }

    /// Starts a wait on `stream`, unless it is capturing. [`Timeline::end_wait`] must follow.
    #[inline]
    pub fn begin_wait(&mut self, stream: StreamId) -> bool {
        let line = &mut self.lines[stream.index()];
        line.calls += usize::from(!line.capturing);
        line.last_given = line.epoch;
        !line.capturing
    }

    /// Ends a wait for the ticket's event, which orders `stream` if it was `queued`.
    #[inline]
    pub fn end_wait(&mut self, stream: StreamId, ticket: Ticket, queued: bool) {
        let Line { clock, calls, .. } = &mut self.lines[stream.index()];
        *calls -= 1;
        clock.extend(self.slots[ticket.slot].clock.stamps().filter(|_| queued));
        clock.retain(|work| self.host[work.stream.index()] < work.epoch);
        self.hand_back(ticket);
    }

    /// The host has seen the ticket's event finish.
    pub fn observed(&mut self, ticket: Ticket) {
        let clock = std::mem::take(&mut self.slots[ticket.slot].clock);
        clock.stamps().for_each(|work| self.see(work));
        self.slots[ticket.slot].clock = clock;
        self.hand_back(ticket);
    }

    /// Ends a claim from which nothing was learnt.
    #[inline]
    pub fn hand_back(&mut self, ticket: Ticket) {
        Self::unclaim(&mut self.slots, &mut self.spare, ticket.slot);
    }

    #[inline]
    fn first_fence_covering(&self, stamp: Stamp) -> Option<(u64, usize)> {
        let fences = &self.lines[stamp.stream.index()].fences;
        fences.back().filter(|newest| newest.0 >= stamp.epoch)?;
        fences.get(fences.partition_point(|&(epoch, _)| epoch < stamp.epoch)).copied()
    }

    fn see(&mut self, work: Stamp) {
        if self.seen(work) {
            return;
        }
        let Stamp { stream, epoch } = work;
        self.host[stream.index()] = epoch;
        let line = &mut self.lines[stream.index()];
        while let Some(&(_, slot)) = line.fences.front().filter(|fence| fence.0 <= epoch) {
            line.fences.pop_front();
            Self::unclaim(&mut self.slots, &mut self.spare, slot);
        }
        if let Some(transfers) = self.transfers.get_mut(&stream) {
            transfers.drain(..transfers.partition_point(|&transfer| transfer <= epoch));
        }
        if line.ended && epoch >= line.epoch {
            line.drained = true;
            self.ended.remove(&(line.serial, stream));
            self.vacant.push(stream);
        }
    }

    #[inline]
    fn unclaim(slots: &mut [EventSlot], spare: &mut Vec<usize>, slot: usize) {
        slots[slot].claims -= 1;
        if slots[slot].claims == 0 {
            spare.push(slot);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn with_streams<const N: usize>() -> (Timeline, [StreamId; N]) {
        let mut timeline = Timeline::default();
        (0..64).for_each(|event| timeline.add_event(event));
        let streams = std::array::from_fn(|_| timeline.add_stream());
        (timeline, streams)
    }

    fn fence(timeline: &mut Timeline, stream: StreamId) -> Ticket {
        let ticket = timeline.begin_fence(stream).unwrap();
        timeline.end_fence(&ticket, true);
        ticket
    }

    /// The host waits for all of the stream's work.
    pub fn finish(timeline: &mut Timeline, stream: StreamId) {
        let ticket = fence(timeline, stream);
        timeline.observed(ticket);
    }

    pub fn wait_for(timeline: &mut Timeline, stream: StreamId, other: StreamId) {
        let ticket = fence(timeline, other);
        assert!(timeline.begin_wait(stream));
        timeline.end_wait(stream, ticket, true);
    }

    #[test]
    fn order_is_transitive_and_stops_at_the_fence() {
        let (mut timeline, [a, b, c]) = with_streams();
        let before = timeline.now(a);
        wait_for(&mut timeline, b, a);
        wait_for(&mut timeline, c, b);
        assert!(timeline.ordered(Some(c), before));
        assert!(!timeline.ordered(Some(c), timeline.now(a)));
        assert!(!timeline.ordered(None, before));
    }

    #[test]
    fn a_fence_does_not_cover_a_wait_queued_while_it_was_being_recorded() {
        let (mut timeline, [a, b, c]) = with_streams();
        let work = timeline.now(a);
        let ticket = timeline.begin_fence(b).unwrap();
        wait_for(&mut timeline, b, a);
        timeline.end_fence(&ticket, true);
        assert!(timeline.begin_wait(c));
        timeline.end_wait(c, ticket, true);
        assert!(!timeline.ordered(Some(c), work));
    }

    #[test]
    fn work_behind_an_earlier_fence_does_not_follow_a_later_wait() {
        let (mut timeline, [a, b, c]) = with_streams();
        let (work, before) = (timeline.now(a), fence(&mut timeline, b).stamp);
        wait_for(&mut timeline, b, a);
        let after = fence(&mut timeline, b).stamp;
        assert!(before.epoch < after.epoch && after != timeline.now(b));
        assert_eq!(timeline.first_after(b, work), Some(after));
        assert_eq!(timeline.first_after(c, work), None);
    }

    #[test]
    fn a_capture_keeps_waits_out_and_knows_of_those_under_way() {
        let (mut timeline, [a, b]) = with_streams();
        let ticket = fence(&mut timeline, b);
        assert!(timeline.begin_wait(a));
        timeline.set_capturing(a, true);
        assert!(timeline.has_open_call(a) && !timeline.begin_wait(a));
        timeline.end_wait(a, ticket, true);
        assert!(!timeline.has_open_call(a));
    }

    #[test]
    fn a_claimed_event_is_not_recorded_again() {
        let mut timeline = Timeline::default();
        timeline.add_event(7);
        let a = timeline.add_stream();
        let ticket = fence(&mut timeline, a);
        let claim = timeline.claim(ticket.stamp).unwrap();
        timeline.observed(ticket);
        assert!(timeline.begin_fence(a).is_none());
        timeline.hand_back(claim);
        assert!(timeline.begin_fence(a).is_some());
    }

    #[test]
    fn a_reused_index_inherits_no_order() {
        let (mut timeline, [a, b]) = with_streams();
        let work = timeline.now(a);
        wait_for(&mut timeline, b, a);
        wait_for(&mut timeline, a, b);
        timeline.end_stream(b);
        assert_ne!(timeline.add_stream(), b);
        let last = fence(&mut timeline, b);
        let after = timeline.now(a);
        timeline.observed(last);
        let successor = timeline.add_stream();
        assert_eq!(successor, b);
        assert!(!timeline.lines[successor.index()].clock.covers(work));
        assert!(!timeline.ordered(Some(successor), after));
        assert!(!timeline.ordered(Some(a), timeline.now(successor)));
    }

    #[test]
    fn no_wait_is_inserted_behind_a_receive_even_indirectly() {
        let (mut timeline, [a, b, comm]) = with_streams();
        timeline.note_transfer(comm);
        let receive = timeline.now(comm);
        wait_for(&mut timeline, b, comm);
        assert!(!timeline.may_insert_wait(a, receive));
        assert!(!timeline.may_insert_wait(a, timeline.now(b)));
        let ticket = timeline.claim(receive).unwrap();
        timeline.observed(ticket);
        assert!(timeline.may_insert_wait(a, timeline.now(b)));
    }
}
