//! The planner on a heap of 4 MiB pages, with the test as the device. Figures are in MiB.

use std::panic::Location;

use super::*;
use crate::pages::tests::{map, unmapped};
use crate::timeline::tests::{finish, wait_for, with_streams};
use crate::{Origin, Policy, PoolSpec, Tracker};

const MIB: u64 = 1 << 20;
const ADDRESSES: u64 = 4096;

/// What a request had the device do.
#[derive(Debug, PartialEq)]
enum Call {
    Poll,
    Wait(StreamId),
    Create(Vec<u64>),
    /// The homes of the pages that a new view shows.
    View(Vec<u64>),
    Sweep,
}
use Call::*;

struct Scene {
    heap: Heap,
    timeline: Timeline,
    tracker: Tracker,
    pool: PoolId,
    calls: Vec<Call>,
}

#[derive(Clone, Copy)]
struct Held {
    block: BlockId,
    stream: StreamId,
    at: u64,
}

fn scene(limit: u64, pending_budget: u64) -> (Scene, [StreamId; 2]) {
    let (limit, pending_budget) = (limit * MIB, pending_budget * MIB);
    let policy = Policy { granularity: 2 * MIB, page_size: Some(4 * MIB), limit, pending_budget };
    let (heap, (timeline, streams)) = (Heap::new(0..ADDRESSES * MIB, policy), with_streams());
    let (tracker, pool) = (Tracker::default(), PoolId::DEFAULT);
    (Scene { heap, timeline, tracker, pool, calls: Vec::new() }, streams)
}

impl Scene {
    fn try_alloc(&mut self, stream: StreamId, mib: u64) -> Option<Held> {
        let Self { heap, timeline, calls, .. } = self;
        let (list, origin) =
            (heap.list(self.pool, Some(stream)), Origin::new(Location::caller(), "", None));
        let request = Request { list, bytes: mib * MIB, requested: mib * MIB, origin };
        let (mut served, mut attempt) = (heap.allocate(timeline, &request), Attempt::default());
        calls.clear();
        while served.is_none() {
            match heap.next_step(timeline, &request, &mut attempt).unwrap() {
                Step::Done(block, address) => served = Some((block, address)),
                Step::Poll(_) => calls.push(Poll),
                Step::Wait(work) => {
                    wait_for(timeline, stream, work.stream);
                    calls.push(Wait(work.stream));
                }
                Step::Map(mut mapping) => {
                    map(&mut mapping.ops);
                    let homes = mapping.ops.iter().map(|op| op.handle.unwrap().0 / MIB).collect();
                    calls.push(if mapping.ops[0].owns_memory {
                        Create(homes)
                    } else {
                        View(homes)
                    });
                    served = heap.commit(timeline, mapping, &request);
                }
                Step::Sweep => calls.push(Sweep),
                Step::Evict => break,
                other => panic!("{other:?}"),
            }
        }
        heap.check().unwrap();
        served.map(|(block, address)| Held { block, stream, at: address / MIB })
    }

    fn alloc(&mut self, stream: StreamId, mib: u64) -> Held {
        self.try_alloc(stream, mib).unwrap()
    }

    fn free(&mut self, held: Held) {
        self.heap.free(&self.timeline, &mut self.tracker, held.block, held.stream);
    }

    fn free_after_use_on(&mut self, held: Held, user: StreamId) {
        self.heap.track(&mut self.tracker, held.block).unwrap();
        self.tracker.keep_until_drop(crate::Slice::whole(held.block), user);
        self.free(held);
    }

    /// Holes at 0 and 16, of 8 each, and live blocks after them.
    fn make_holes(&mut self, stream: StreamId) -> [Held; 2] {
        let [first, wall, second, top] = [8; 4].map(|mib| self.alloc(stream, mib));
        [first, second].into_iter().for_each(|held| self.free(held));
        [wall, top]
    }

    /// Returns the addresses that are unmapped.
    fn trim(&mut self) -> Vec<Vec<u64>> {
        let ops = self.heap.take_idle_up_to(&self.timeline, u64::MAX);
        let addresses = ops.iter().map(|op| op.addresses.iter().map(|at| at / MIB).collect());
        let addresses = addresses.collect();
        ops.into_iter().for_each(|op| self.heap.finish_unmap(unmapped(op)));
        addresses
    }
}

#[test]
fn a_growth_extends_the_hole_at_the_top() {
    let (mut s, [a, _]) = scene(1024, 32);
    assert_eq!((s.alloc(a, 6).at, &s.calls), (0, &vec![Create(vec![0, 4])]));
    assert_eq!((s.alloc(a, 6).at, &s.calls), (6, &vec![Create(vec![8])]));
}

#[test]
fn a_block_that_fits_no_hole_gets_a_view_which_serves_again() {
    let (mut s, [a, _]) = scene(1024, 32);
    s.make_holes(a);
    let stitched = s.alloc(a, 16);
    assert_eq!((stitched.at, &s.calls), (ADDRESSES - 16, &vec![View(vec![0, 4, 16, 20])]));
    s.free(stitched);
    assert_eq!((s.alloc(a, 12).at, &s.calls), (ADDRESSES - 16, &vec![]));
    assert_eq!(s.alloc(a, 4).at, 20);
}

#[test]
fn a_view_begins_in_the_tail_of_a_page_and_ends_in_the_head_of_another() {
    let (mut s, [a, _]) = scene(1024, 32);
    let [_, tail, _, head, _] = [5, 7, 8, 6, 6].map(|mib| s.alloc(a, mib));
    [tail, head].into_iter().for_each(|held| s.free(held));
    assert_eq!((s.alloc(a, 13).at, &s.calls), (ADDRESSES - 15, &vec![View(vec![4, 8, 20, 24])]));
}

#[test]
fn the_pages_that_a_view_lacks_go_where_all_of_them_fit() {
    let (mut s, [a, _]) = scene(32, 32);
    let [hole, gap, _] = [8, 4, 16].map(|mib| s.alloc(a, mib));
    s.free(gap);
    finish(&mut s.timeline, a);
    assert_eq!(s.trim(), [[8]]);
    s.free(hole);
    s.alloc(a, 16);
    assert_eq!(s.calls, [Create(vec![28, 32]), View(vec![0, 4, 28, 32])]);
}

#[test]
fn a_reservation_does_not_run_from_a_short_gap_into_the_pages_above() {
    let (mut s, [a, _]) = scene(1024, 32);
    let [hole, gap, _] = [8, 8, 4].map(|mib| s.alloc(a, mib));
    s.free(gap);
    finish(&mut s.timeline, a);
    s.trim();
    s.free(hole);
    let last_growth = s.alloc(a, 12);
    s.free(last_growth);
    finish(&mut s.timeline, a);
    s.heap.level(&s.timeline);
    let (list, origin) = (s.heap.list(s.pool, None), Origin::new(Location::caller(), "", None));
    let request = Request { list, bytes: 24 * MIB, requested: 24 * MIB, origin };
    let Some(Step::Map(mapping)) = s.heap.next_step_to_reserve(&s.timeline, &request) else {
        panic!("there is room");
    };
    let homes: Vec<_> = mapping.ops.iter().map(|op| op.addresses[0] / MIB).collect();
    assert!(!homes.contains(&16), "{homes:?}");
}

#[test]
fn the_heap_is_one_hole_again_once_it_is_empty() {
    let (mut s, [a, _]) = scene(1024, 32);
    let [wall, top] = s.make_holes(a);
    [s.alloc(a, 16), wall, top].into_iter().for_each(|held| s.free(held));
    assert_eq!((s.alloc(a, 32).at, &s.calls), (0, &vec![]));
}

#[test]
fn a_page_leaves_its_view_too_but_only_once_the_host_has_seen_its_work() {
    let (mut s, [a, _]) = scene(1024, 32);
    s.make_holes(a);
    let stitched = s.alloc(a, 16);
    s.free(stitched);
    assert_eq!(s.trim().len(), 0);
    finish(&mut s.timeline, a);
    assert_eq!(s.trim(), [[20, 4092], [16, 4088], [4, 4084], [0, 4080]]);
}

#[test]
fn another_stream_gets_a_hole_only_once_it_follows_the_last_use() {
    let (mut s, [a, b]) = scene(1024, 32);
    s.make_holes(a);
    assert_eq!((s.alloc(b, 8).at, &s.calls), (32, &vec![Poll, Create(vec![32, 36])]));
    wait_for(&mut s.timeline, b, a);
    let mut places = [s.alloc(b, 8).at, s.alloc(b, 8).at];
    places.sort_unstable();
    assert_eq!((places, &s.calls), ([0, 16], &vec![]));
}

#[test]
fn pending_blocks_are_waited_for_only_over_the_budget() {
    let (mut s, [a, b]) = scene(1024, 8);
    let first = s.alloc(a, 8);
    s.free_after_use_on(first, b);
    let second = s.alloc(a, 8);
    assert_eq!((second.at, &s.calls), (8, &vec![Poll, Create(vec![8, 12])]));
    s.free_after_use_on(second, b);
    assert_eq!((s.alloc(a, 8).at, &s.calls), (0, &vec![Poll, Wait(b)]));
}

#[test]
fn at_the_limit_a_wait_comes_before_a_refusal_but_never_behind_a_receive() {
    let (mut s, [a, b]) = scene(8, 1024);
    let first = s.alloc(a, 8);
    s.free_after_use_on(first, b);
    let second = s.alloc(a, 8);
    assert_eq!((second.at, &s.calls), (0, &vec![Poll, Wait(b)]));
    s.timeline.note_transfer(b);
    s.free_after_use_on(second, b);
    assert!(s.try_alloc(a, 8).is_none());
    assert!(s.calls.contains(&Sweep) && !s.calls.contains(&Wait(b)), "{:?}", s.calls);
}

#[test]
fn small_blocks_keep_out_of_the_large_ones_pages() {
    let (mut s, [a, _]) = scene(1024, 32);
    let places = [6, 1, 6, 1].map(|mib| s.alloc(a, mib).at);
    assert_eq!(places, [0, 3074, 6, 3075]);
}

#[test]
fn a_small_block_joins_the_large_ones_once_small_holes_are_no_use() {
    let (mut s, [a, _]) = scene(1024, 32);
    s.alloc(a, 8);
    let blocks = [1; 36].map(|mib| s.alloc(a, mib));
    blocks[..32].iter().step_by(2).for_each(|&held| s.free(held));
    assert_eq!([2, 2].map(|mib| s.alloc(a, mib).at), [3110, 3112]);
    s.free(blocks[32]);
    assert_eq!([2, 1].map(|mib| s.alloc(a, mib).at), [8, 3106]);
}

#[test]
fn a_request_keeps_its_size_class_when_it_takes_a_page_from_the_small_blocks() {
    let (mut s, [a, _]) = scene(1024, 32);
    s.heap.policy.page_size = Some(2 * MIB);
    s.alloc(a, 8);
    let blocks = [1; 52].map(|mib| s.alloc(a, mib));
    (0..=44).step_by(2).for_each(|place| s.free(blocks[place]));
    s.alloc(a, 32);
    blocks[48..50].iter().for_each(|&held| s.free(held));
    let before = s.heap.stats.reserved_bytes;
    s.alloc(a, 3);
    assert_eq!(s.heap.stats.reserved_bytes - before, 2 * MIB);
}

#[test]
fn a_closed_pool_s_pages_change_pool_where_they_are() {
    let (mut s, [a, _]) = scene(1024, 32);
    s.pool = s.heap.add_pool(&s.timeline, PoolSpec { cap: u64::MAX, ..PoolSpec::default() });
    let old = s.alloc(a, 8);
    s.free(old);
    s.heap.close_pool(std::mem::replace(&mut s.pool, PoolId::DEFAULT));
    assert_eq!((s.alloc(a, 8).at, &s.calls), (old.at, &vec![]));
}
