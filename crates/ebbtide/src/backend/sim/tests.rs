//! The checker, driven through the backend's calls with no allocator in between.

use super::public::Resources;
use super::*;
use crate::backend::Link;
use crate::backend::{Call, Operation};
use crate::{DType, Reduce};
use ViolationKind::{EarlyUnmap, Misuse, Race, Unmapped};

const PAGE: u64 = 2 << 20;
const WAIT: Duration = Duration::from_secs(3600);

/// Two streams, and one page mapped at `base`.
struct Bench {
    sim: Sim,
    device: SimBackend,
    a: RawStream,
    b: RawStream,
    base: u64,
    page: PageHandle,
}

impl Bench {
    fn under(schedule: Schedule) -> Self {
        let sim = Sim::builder().schedule(schedule).build();
        let device = SimBackend::open(sim.clone()).unwrap();
        let bench = Self {
            a: device.create_stream(false).unwrap(),
            b: device.create_stream(false).unwrap(),
            base: device.reserve_addresses(16 * PAGE).unwrap(),
            page: device.create_page(PAGE, false).unwrap().unwrap(),
            sim,
            device,
        };
        bench.map_at(0, bench.page);
        bench
    }

    fn new() -> Self {
        Self::under(Schedule::HostAhead)
    }

    fn map_at(&self, offset: u64, page: PageHandle) {
        self.device.map(self.base + offset, PAGE, page).unwrap();
        self.device.grant_access(self.base + offset, PAGE).unwrap();
    }

    fn touch(&self, stream: RawStream, offset: u64, bytes: u64, kind: AccessKind) {
        self.device.announce(stream, self.base + offset, bytes, kind);
    }

    fn fence(&self, stream: RawStream) -> RawEvent {
        let event = self.device.create_event().unwrap();
        self.device.record(event, stream).unwrap();
        event
    }

    fn drain(&self, stream: RawStream) -> bool {
        let event = self.fence(stream);
        let finished = self.device.finished(event, WAIT).unwrap();
        self.device.destroy_event(event);
        finished
    }

    fn all_reduce(&self, link: &dyn Link, stream: RawStream) {
        let call = Call {
            operation: Operation::AllReduce(Reduce::Sum),
            dtype: DType::F32,
            count: 64,
            input: self.base,
            output: self.base,
            deadline: WAIT,
        };
        link.submit(stream, &[call], false).unwrap();
    }

    fn join(&self) -> Arc<dyn Link> {
        let id = self.device.new_comm_id().unwrap();
        self.device.join(&id, 3, 8, WAIT).unwrap().link
    }

    fn found(&self) -> Vec<ViolationKind> {
        self.sim.violations().iter().map(|v| v.kind).collect()
    }
}

#[test]
fn an_allocator_that_ignores_ordering_is_caught_under_every_schedule() {
    for schedule in [Schedule::HostAhead, Schedule::Eager, Schedule::Seeded(1)] {
        for waits_before_reuse in [true, false] {
            let t = Bench::under(schedule);
            t.touch(t.a, 0, 256, Write);
            t.device.wait(t.b, t.fence(t.a)).unwrap();
            t.all_reduce(&*t.join(), t.b);
            // The block is dropped here, and handed straight back to the first stream.
            if waits_before_reuse {
                t.device.wait(t.a, t.fence(t.b)).unwrap();
            }
            t.touch(t.a, 0, 256, Write);
            assert_eq!(t.found().contains(&Race), !waits_before_reuse);
        }
    }
}

#[test]
fn only_overlapping_accesses_with_a_write_conflict() {
    for (first, second, offset, races) in [
        (Read, Read, 0, false),
        (Read, Write, 255, true),
        (Write, Read, 255, true),
        (Write, Write, 255, true),
        (Write, Write, 256, false),
    ] {
        let t = Bench::new();
        t.touch(t.a, 0, 256, first);
        t.touch(t.b, offset, 256, second);
        assert_eq!(t.found() == [Race], races, "{first:?} {second:?} {offset}");
    }
}

#[test]
fn a_later_read_or_a_partial_write_hides_no_earlier_use() {
    let t = Bench::new();
    t.touch(t.a, 0, 1024, Read);
    t.touch(t.b, 0, 1024, Read);
    t.touch(t.b, 512, 1, Write);
    t.touch(t.b, 0, 1, Write);
    t.touch(t.b, 1023, 1, Write);
    assert_eq!(t.found(), [Race; 3]);
}

#[test]
fn order_is_transitive_and_a_wait_covers_only_earlier_work() {
    let t = Bench::new();
    let c = t.device.create_stream(false).unwrap();
    t.touch(t.a, 0, 256, Write);
    let event = t.fence(t.a);
    t.touch(t.a, 256, 256, Write);
    t.device.wait(t.b, event).unwrap();
    t.device.record(event, t.a).unwrap();
    t.device.wait(c, t.fence(t.b)).unwrap();
    t.touch(c, 0, 256, Write);
    assert_eq!(t.found(), []);
    t.touch(c, 256, 256, Write);
    assert_eq!(t.found(), [Race]);
}

#[test]
fn two_addresses_of_one_page_race_but_unmap_separately() {
    let t = Bench::new();
    t.map_at(PAGE, t.page);
    t.touch(t.a, 0, 256, Write);
    assert!(t.drain(t.a));
    t.touch(t.b, PAGE, 256, Write);
    t.device.unmap(t.base, PAGE).unwrap();
    assert_eq!(t.found(), []);

    t.map_at(2 * PAGE, t.page);
    t.touch(t.a, 2 * PAGE, 256, Write);
    t.device.unmap(t.base + 2 * PAGE, PAGE).unwrap();
    assert_eq!(t.found(), [Race, EarlyUnmap]);
}

#[test]
fn memory_is_usable_only_between_its_grant_and_its_unmap() {
    let t = Bench::new();
    for offset in [PAGE, 2 * PAGE] {
        let page = t.device.create_page(PAGE, false).unwrap().unwrap();
        t.device.map(t.base + offset, PAGE, page).unwrap();
    }
    t.touch(t.a, 0, PAGE + 1, Read);
    assert_eq!(t.found(), [Unmapped]);

    t.device.grant_access(t.base + PAGE, 2 * PAGE).unwrap();
    t.touch(t.a, 0, 3 * PAGE, Write);
    assert!(t.drain(t.a));
    t.device.unmap(t.base + PAGE, PAGE).unwrap();
    t.touch(t.a, 0, PAGE, Read);
    t.touch(t.a, 2 * PAGE, PAGE, Read);
    assert_eq!(t.found(), [Unmapped]);
    t.touch(t.a, PAGE, 1, Read);
    assert_eq!(t.found(), [Unmapped; 2]);
}

#[test]
fn a_new_stream_with_an_old_handle_inherits_no_order() {
    let t = Bench::new();
    t.touch(t.a, 0, 256, Write);
    t.device.destroy_stream(t.a);
    assert_eq!(t.device.create_stream(false).unwrap(), t.a);
    t.touch(t.a, 0, 256, Write);
    assert_eq!(t.found(), [Race]);
}

#[test]
fn work_finishes_when_the_schedule_says_and_never_behind_a_gate() {
    for (schedule, unasked) in [(Schedule::HostAhead, false), (Schedule::Eager, true)] {
        let t = Bench::under(schedule);
        let ask = |stream| t.device.finished(t.fence(stream), Duration::ZERO).unwrap();
        assert!(ask(t.a));
        t.touch(t.a, 0, 256, Write);
        assert_eq!(ask(t.a), unasked);

        let gate = t.device.hold(t.a).unwrap();
        t.device.wait(t.b, t.fence(t.a)).unwrap();
        assert!(!t.drain(t.b));
        drop(gate);
        assert!(t.drain(t.b) && ask(t.a));
    }
}

#[test]
fn a_graph_is_checked_at_launch_and_keeps_its_token_until_that_ends() {
    let t = Bench::new();
    let token = Arc::new(());
    t.device.begin_capture(t.a).unwrap();
    t.touch(t.a, 0, 256, Write);
    t.device.tie_to_capture(t.a, Box::new(token.clone())).unwrap();
    let graph = t.device.end_capture(t.a).unwrap();
    t.touch(t.b, 0, 256, Read);
    assert_eq!(t.found(), []);

    t.device.launch(graph, t.a).unwrap();
    assert_eq!(t.found(), [Race]);
    t.device.destroy_graph(graph);
    assert_eq!(Arc::strong_count(&token), 2);
    assert!(t.drain(t.a));
    assert_eq!(Arc::strong_count(&token), 1);
}

#[test]
fn a_dead_peer_hangs_the_stream_until_the_abort() {
    let t = Bench::new();
    let link = t.join();
    t.sim.kill_peer();
    t.all_reduce(&*link, t.a);
    assert!(!t.drain(t.a) && link.fault().is_some());
    link.abort();
    assert!(t.drain(t.a));
}

#[test]
fn calls_that_a_driver_would_refuse_fail_and_are_reported() {
    let t = Bench::new();
    assert!(t.device.map(t.base, PAGE, t.page).is_err());
    assert!(t.device.unmap(t.base, 2 * PAGE).is_err());
    assert!(t.device.free_addresses(t.base, 16 * PAGE).is_err());
    t.device.begin_capture(t.a).unwrap();
    let event = t.fence(t.b);
    assert!(t.device.wait(t.a, event).is_err());
    t.device.record(event, t.a).unwrap();
    assert!(t.device.finished(event, Duration::ZERO).is_err());
    t.device.wait(t.b, event).unwrap();
    t.device.fill(t.b, t.base, &[0], 1).unwrap();
    assert!(t.device.end_capture(t.a).is_err());
    assert_eq!(t.found(), [Misuse; 6]);
}

#[test]
fn an_injected_failure_hits_one_call_and_changes_nothing() {
    let t = Bench::new();
    t.sim.fail_call(Some(2));
    t.device.release_page(t.page).unwrap();
    assert!(t.device.unmap(t.base, PAGE).is_err());
    assert_eq!(t.sim.failed_call(), Some(CallKind::Unmap));
    assert_eq!(t.sim.physical_bytes(), PAGE);

    t.device.unmap(t.base, PAGE).unwrap();
    t.device.free_addresses(t.base, 16 * PAGE).unwrap();
    t.device.destroy_stream(t.a);
    t.device.destroy_stream(t.b);
    assert_eq!(t.sim.calls().of(CallKind::Unmap), 2);
    assert_eq!(t.sim.resources(), Resources::default());
}

#[test]
fn finished_accesses_are_forgotten() {
    let t = Bench::new();
    for offset in 0..20_000 {
        t.touch(t.a, 2 * offset, 1, Write);
        assert!(t.drain(t.a));
    }
    assert!(t.sim.machine.state.lock().memory.remembered_ranges() < 1000);
}
