//! Pools through the C functions, driven as PyTorch drives them: the runtime is told of no kernel
//! and no launch. The simulator sees both, and reports races and early unmaps.

mod random;

use std::ffi::CStr;
use std::mem::MaybeUninit;

use ebbtide::sim::{CallKind, ForeignGraph, Schedule, Sim};

use super::checkpoint::*;
use super::*;
use crate::blocks::*;
use crate::runtime::{ebbtide_synchronize, ebbtide_trim};
use crate::status::ebbtide_last_error;
use crate::stream::{ebbtide_stream_create, ebbtide_stream_for_untracked_use};

const MIB: usize = 1 << 20;
const POOL: PoolId = PoolId(1, 0);

#[track_caller]
fn ok(status: Status) {
    // SAFETY: the message lasts until this thread's next failure.
    assert_eq!(status, Status::Ok, "{:?}", unsafe { CStr::from_ptr(ebbtide_last_error()) });
}

#[track_caller]
fn result<T>(call: impl FnOnce(Out<T>) -> Status) -> T {
    let mut out = MaybeUninit::uninit();
    ok(call(Some(&mut out)));
    // SAFETY: a call that succeeds writes its result.
    unsafe { out.assume_init() }
}

/// A runtime with three streams, each wrapped as the plug-in wraps it.
struct Program {
    handle: RuntimeHandle,
    recording: [Box<StreamHandle>; 3],
    allocating: [Box<StreamHandle>; 3],
    /// Unused on the host backend.
    sim: Sim,
}

impl Program {
    fn new(runtime: Runtime, sim: Sim) -> Self {
        let handle = RuntimeHandle::new(runtime);
        let recording = [(); 3].map(|()| result(|out| ebbtide_stream_create(Some(&handle), out)));
        let untracked =
            |first: &StreamHandle| result(|out| ebbtide_stream_for_untracked_use(Some(first), out));
        let allocating = recording.each_ref().map(|first| untracked(first));
        Self { handle, recording, allocating, sim }
    }

    fn simulated(mebibytes: u64, schedule: Schedule) -> Self {
        let sim = Sim::builder().capacity(mebibytes << 20).schedule(schedule).build();
        Self::new(Runtime::builder().sim(sim.clone()).open().unwrap(), sim)
    }

    fn c(&self) -> Option<&RuntimeHandle> {
        Some(&self.handle)
    }

    fn runtime(&self) -> &Runtime {
        self.stream(0).runtime()
    }

    fn stream(&self, on: usize) -> &Stream {
        &self.recording[on].stream
    }

    /// Allocates, and writes the block.
    #[track_caller]
    fn alloc(&self, on: usize, pool: Option<PoolId>, bytes: usize) -> u64 {
        let stream = Some(&*self.allocating[on]);
        let block = result(|out| match pool {
            Some(pool) => ebbtide_pool_alloc(stream, pool, bytes, out),
            None => ebbtide_alloc(stream, bytes, out),
        });
        plug_in::write_unseen(self.stream(on), block as u64, bytes as u64);
        block as u64
    }

    fn try_alloc(&self, on: usize, bytes: usize) -> Status {
        ebbtide_alloc(Some(&self.allocating[on]), bytes, Some(&mut MaybeUninit::uninit()))
    }

    #[track_caller]
    fn free(&self, block: u64) {
        ok(ebbtide_free(self.c(), block as _));
    }

    fn record(&self, on: usize, block: u64) {
        ok(ebbtide_record_stream(Some(&self.recording[on]), block as _));
    }

    /// Leaves the pool with one more reference, and checks that no event was touched meanwhile.
    fn capture<R>(&self, on: usize, pool: PoolId, work: impl FnOnce() -> R) -> (ForeignGraph, R) {
        let kinds = [CallKind::Record, CallKind::Query, CallKind::Synchronize, CallKind::Wait];
        let calls = || kinds.map(|kind| self.sim.calls().of(kind));
        ok(ebbtide_pool_begin(self.c(), pool));
        let before = calls();
        let captured = self.sim.foreign_capture(self.stream(on), work).unwrap();
        assert_eq!(calls(), before, "{kinds:?} during a capture");
        ok(ebbtide_pool_end(self.c(), pool));
        captured
    }

    fn checkpoint(&self, pool: PoolId) -> Box<Checkpoint> {
        result(|out| ebbtide_checkpoint_take(self.c(), pool, out))
    }

    fn live(&self, pool: PoolId) -> Vec<u64> {
        let mut live = self.checkpoint(pool).addresses;
        live.sort_unstable();
        live
    }

    /// Returns the mebibytes that stay reserved.
    fn empty_cache(&self) -> u64 {
        ok(ebbtide_synchronize(self.c()));
        ok(ebbtide_trim(self.c()));
        self.runtime().stats().reserved_bytes >> 20
    }

    #[track_caller]
    fn check(&self) {
        assert_eq!(self.sim.violations(), []);
        self.runtime().check_invariants().unwrap();
    }
}

fn program() -> Program {
    Program::simulated(1024, Schedule::Eager)
}

#[test]
fn a_graph_s_scratch_stays_in_place_and_serves_nothing_else() {
    let p = program();
    let (graph, ()) = p.capture(0, POOL, || p.free(p.alloc(0, Some(POOL), 600 * MIB)));
    assert_eq!(p.empty_cache(), 600);
    assert_eq!(p.try_alloc(0, 600 * MIB), Status::OutOfMemory);
    graph.launch(p.stream(1)).unwrap();
    ok(ebbtide_pool_release(p.c(), POOL));
    assert_eq!(p.empty_cache(), 0);
    p.check();
}

#[test]
fn a_pool_s_block_goes_only_to_the_stream_that_freed_it() {
    let p = program();
    ok(ebbtide_pool_retain(p.c(), POOL));
    let first = p.alloc(0, Some(POOL), 64 * MIB);
    p.free(first);
    p.empty_cache();
    assert_ne!(p.alloc(1, Some(POOL), 64 * MIB), first);
    assert_eq!(p.alloc(0, Some(POOL), 64 * MIB), first);
}

#[test]
fn a_released_pool_s_memory_waits_for_a_launch_on_any_stream() {
    let p = program();
    // The last block is stitched, so its view must wait too.
    let (graph, ()) = p.capture(0, POOL, || {
        let [first, second, third] = [40, 20, 40].map(|size| p.alloc(0, Some(POOL), size * MIB));
        [first, third].into_iter().for_each(|block| p.free(block));
        p.free(p.alloc(0, Some(POOL), 80 * MIB));
        p.free(second);
    });
    // The free has been seen to finish, which says nothing of the launch that follows.
    p.empty_cache();
    let gate = p.stream(1).hold().unwrap();
    graph.launch(p.stream(1)).unwrap();
    ok(ebbtide_pool_release(p.c(), POOL));
    ok(ebbtide_trim(p.c()));
    let block = p.alloc(0, None, 100 * MIB);
    assert_eq!(p.runtime().stats().reserved_bytes >> 20, 200);
    drop(gate);
    p.free(block);
    assert_eq!(p.empty_cache(), 0);
    p.check();
}

#[test]
fn an_output_that_outlives_its_pool_keeps_only_its_own_pages() {
    let p = program();
    let (_graph, output) = p.capture(0, POOL, || {
        let output = p.alloc(0, Some(POOL), 1000);
        p.free(p.alloc(0, Some(POOL), 500 * MIB));
        output
    });
    ok(ebbtide_pool_release(p.c(), POOL));
    assert_eq!(p.empty_cache(), 2);
    plug_in::write_unseen(p.stream(0), output, 1000);
    p.free(output);
    assert_eq!(p.empty_cache(), 0);
    p.check();
}

#[test]
fn a_block_recorded_on_another_stream_is_held_back_until_the_capture_ends() {
    let p = program();
    let outside = p.alloc(2, None, 64 * MIB);
    p.record(1, outside);
    let (_graph, (recorded, next)) = p.capture(0, POOL, || {
        p.free(outside);
        assert_ne!(p.alloc(2, None, 64 * MIB), outside);
        let recorded = p.alloc(0, Some(POOL), 64 * MIB);
        p.record(1, recorded);
        p.free(recorded);
        (recorded, p.alloc(0, Some(POOL), 64 * MIB))
    });
    assert_ne!(next, recorded);
    assert_eq!(p.alloc(0, Some(POOL), 64 * MIB), recorded);
    assert_eq!(p.alloc(2, None, 64 * MIB), outside);
    p.check();
}

#[test]
fn no_fence_is_recorded_between_a_begin_and_the_capture_s_first_request() {
    let p = program();
    p.free(p.alloc(1, None, 64 * MIB));
    ok(ebbtide_pool_begin(p.c(), POOL));
    let fences = p.runtime().stats().fences;
    p.alloc(2, None, 64 * MIB);
    assert_eq!(ebbtide_synchronize(p.c()), Status::Unsupported);
    ok(ebbtide_trim(p.c()));
    assert_eq!(p.runtime().stats().fences, fences);
    // A capture that fails may be released without having been ended.
    ok(ebbtide_pool_release(p.c(), POOL));
    assert_eq!(p.empty_cache(), 64);
}

#[test]
fn a_pool_that_is_begun_for_no_capture_can_take_the_cache_s_pages() {
    let p = program();
    p.free(p.alloc(1, None, 800 * MIB));
    ok(ebbtide_pool_begin(p.c(), POOL));
    p.alloc(0, Some(POOL), 800 * MIB);
    p.check();
}

#[test]
fn a_request_that_does_not_fit_leaves_the_capture_and_the_pool_usable() {
    let p = program();
    p.capture(0, POOL, || {
        let (stream, out) = (Some(&*p.allocating[0]), &mut MaybeUninit::uninit());
        assert_eq!(ebbtide_pool_alloc(stream, POOL, 2000 * MIB, Some(out)), Status::OutOfMemory);
        p.alloc(0, Some(POOL), 1000 * MIB);
    });
    p.check();
}

#[test]
fn a_pool_lends_its_free_blocks_only_when_asked_to() {
    let p = program();
    ok(ebbtide_pool_retain(p.c(), POOL));
    let block = p.alloc(0, Some(POOL), 800 * MIB);
    p.free(block);
    assert_eq!(p.try_alloc(0, 400 * MIB), Status::OutOfMemory);
    ok(ebbtide_pool_lend(p.c(), POOL, true));
    assert_eq!(p.try_alloc(1, 400 * MIB), Status::OutOfMemory);
    assert_eq!(p.alloc(0, None, 400 * MIB), block);
}

#[test]
fn a_stitched_block_returns_to_its_address_and_the_pool_stays_small() {
    let p = program();
    let (graph, stitched) = p.capture(0, POOL, || {
        let blocks = [(); 4].map(|()| p.alloc(0, Some(POOL), 100 * MIB));
        [blocks[0], blocks[2]].into_iter().for_each(|block| p.free(block));
        p.alloc(0, Some(POOL), 200 * MIB)
    });
    assert!(p.runtime().stats().pages_moved > 0);
    let (saved, live) = (p.checkpoint(POOL), p.live(POOL));
    live.iter().for_each(|&block| p.free(block));
    assert_eq!(p.empty_cache(), 400);
    p.alloc(0, Some(POOL), 150 * MIB);

    ok(ebbtide_checkpoint_restore(p.c(), Some(&saved)));
    assert!(p.live(POOL) == live && live.contains(&stitched));
    assert_eq!(p.runtime().stats().live_bytes >> 20, 400);
    graph.launch(p.stream(0)).unwrap();
    p.check();
}

#[test]
fn a_restore_that_cannot_wait_for_another_stream_changes_nothing() {
    let p = program();
    ok(ebbtide_pool_retain(p.c(), POOL));
    let (empty, block) = (p.checkpoint(POOL), p.alloc(0, Some(POOL), MIB));
    p.record(1, block);
    let gate = p.stream(1).hold().unwrap();
    assert_eq!(ebbtide_checkpoint_restore(p.c(), Some(&empty)), Status::Timeout);
    assert_eq!(p.live(POOL), [block]);
    drop(gate);
    ok(ebbtide_checkpoint_restore(p.c(), Some(&empty)));
    assert!(p.live(POOL).is_empty());
}

#[test]
fn another_gpu_s_stream_holds_a_block_until_it_has_passed_the_free() {
    let (p, other) = (Program::simulated(1024, Schedule::HostAhead), program());
    let block = p.alloc(0, None, 600 * MIB);
    let gate = other.stream(0).hold().unwrap();
    ok(ebbtide_record_peer_stream(p.c(), Some(&other.recording[0]), block as _));
    p.free(block);
    assert_eq!(p.try_alloc(0, 600 * MIB), Status::OutOfMemory);
    drop(gate);
    assert_eq!(p.alloc(0, None, 600 * MIB), block);

    // Polling never sees this stream finish, so only a wait at the limit can.
    let slow = Program::simulated(1024, Schedule::HostAhead);
    ok(ebbtide_record_peer_stream(p.c(), Some(&slow.recording[0]), block as _));
    plug_in::write_unseen(slow.stream(0), slow.alloc(0, None, 256), 256);
    p.free(block);
    assert_eq!(p.alloc(0, None, 600 * MIB), block);
}
