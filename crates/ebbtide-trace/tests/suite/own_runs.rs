//! Snapshots of ebbtide's own allocator, and replay through it.

use std::process::Command;

use ebbtide::sim::{CallKind, Sim};
use ebbtide::{BackendKind, Buffer, CommId, Communicator, HistoryOptions, Reduce, Runtime};
use ebbtide_trace::{FindingKind, Recording};

use crate::{MIB, fixture, json_of};

fn simulated() -> ebbtide::Builder {
    Runtime::builder().backend(BackendKind::Sim)
}

fn recording_runtime(events: usize) -> Runtime {
    simulated().history(HistoryOptions::new(events)).open().unwrap()
}

/// By way of a file, as a user would have it.
fn saved(runtime: &Runtime) -> Recording {
    let (direct, mut pickle) = (Recording::from(&runtime.snapshot()), Vec::new());
    direct.write(&mut pickle).unwrap();
    let read = Recording::read(&pickle[..]).unwrap();
    assert_eq!(json_of(&read), json_of(&direct));
    read
}

/// Twelve all-reduces of 64 MiB whose handles are dropped unwaited.
fn detach_all_reduces(runtime: &Runtime) -> impl Sized + use<> {
    let comm = Communicator::join(runtime, CommId::new(runtime).unwrap(), 0, 1).unwrap();
    let (stream, _tag) = (runtime.stream().unwrap(), ebbtide::tag("partial sums"));
    for _ in 0..12 {
        let buffer = stream.alloc::<f32>(16 << 20).unwrap();
        drop(comm.all_reduce(&stream, buffer, Reduce::Sum).unwrap());
    }
    (stream, comm)
}

/// Leaves holes that a larger block can use only if their pages move.
fn move_pages(runtime: &Runtime) -> Vec<Buffer<u8>> {
    let stream = runtime.stream().unwrap();
    let mut blocks = Vec::new();
    for round in 1..8 {
        blocks.extend((0..6).map(|_| stream.alloc::<u8>((round * 40) << 20).unwrap()));
        blocks = blocks.into_iter().step_by(2).collect();
    }
    assert!(runtime.stats().pages_moved > 0);
    blocks
}

#[test]
fn pending_blocks_keep_their_stream_and_collective_with_or_without_history() {
    for runtime in [recording_runtime(10_000), simulated().open().unwrap()] {
        runtime.set_pending_budget(None);
        let _alive = detach_all_reduces(&runtime);
        let snapshot = runtime.snapshot();
        let holder = snapshot
            .segments
            .iter()
            .flat_map(|s| &s.blocks)
            .find_map(|block| block.holders.first())
            .unwrap();
        let inspection = saved(&runtime).inspect();
        let [finding] = &inspection.findings[..] else { panic!("{inspection}") };
        assert_eq!(finding.kind, FindingKind::WithheldFrees);
        assert!(
            finding.summary.contains(&format!("the all-reduce on stream {}", holder.stream)),
            "{finding:?}"
        );
        assert!(finding.site.starts_with(&format!("partial sums: {}:", file!())), "{finding:?}");
    }
}

#[test]
fn blocks_pending_within_the_budget_are_no_finding() {
    let runtime = recording_runtime(10_000);
    runtime.set_pending_budget(Some(400 * MIB));
    let _alive = detach_all_reduces(&runtime);
    let inspection = saved(&runtime).inspect();
    assert!(
        inspection.peak_withheld_bytes > 256 * MIB && inspection.findings.is_empty(),
        "{inspection}"
    );
}

#[test]
fn page_moves_keep_the_totals_right_and_are_not_churn() {
    for events in [100_000, 50] {
        let runtime = recording_runtime(events);
        let _blocks = move_pages(&runtime);
        let (inspection, stats) = (saved(&runtime).inspect(), runtime.stats());
        assert_eq!(inspection.peak_reserved_bytes, stats.peak_reserved_bytes);
        assert_eq!(inspection.peak_live_bytes, stats.peak_requested_bytes);
        assert!(
            inspection.findings.iter().all(|finding| finding.kind == FindingKind::Leak),
            "{inspection}"
        );
    }
}

#[test]
fn out_of_memory_writes_a_snapshot_that_says_why() {
    let folder = tempfile::tempdir().unwrap();
    let runtime = simulated()
        .limit("1GiB")
        .history(HistoryOptions::new(10_000).backtraces(true))
        .open()
        .unwrap();
    ebbtide_trace::save_on_out_of_memory(&runtime, folder.path().join("oom.pickle.gz"));
    let stream = runtime.stream().unwrap();
    let mut kept = Vec::new();
    while let Ok(block) = stream.alloc::<u8>(96 << 20) {
        kept.push(block);
        drop(stream.alloc::<u8>(1024).unwrap());
    }
    let inspection = Recording::open(folder.path().join("oom.pickle.gz")).unwrap().inspect();
    let [leak, oom] = &inspection.findings[..] else { panic!("{inspection}") };
    assert_eq!(
        (leak.kind, leak.bytes, oom.kind, oom.bytes),
        (FindingKind::Leak, 960 * MIB, FindingKind::Oom, 96 * MIB)
    );
    assert!(leak.site.contains("out_of_memory_writes_a_snapshot"), "{leak:?}");
    assert_eq!(oom.site, leak.site);
    assert!(oom.summary.contains("limit"), "{oom:?}");
}

#[test]
fn replay_drives_the_real_allocator_and_counts_older_blocks() {
    let runtime = simulated().open().unwrap();
    let replay = fixture("with_stacks").replay(&runtime, None).unwrap();
    assert_eq!(
        (replay.allocations, replay.older_blocks, replay.peak_live_bytes),
        (982, 2, 626_911_615)
    );
    assert_eq!(
        (runtime.stats().allocations, runtime.stats().peak_requested_bytes),
        (2 * 982, 626_911_615)
    );
    assert!(
        (replay.peak_live_bytes..replay.recorded_peak_reserved_bytes)
            .contains(&replay.peak_reserved_bytes)
    );
    assert_eq!(runtime.stats().live_bytes, 0);
    assert!(replay.html("job").contains("class=\"line\""));
}

#[test]
fn a_replay_counts_the_pages_that_the_device_mapped_in_the_last_pass() {
    let play = |passes: u32| {
        let sim = Sim::default();
        let runtime = Runtime::builder().sim(sim.clone()).open().unwrap();
        let replay =
            fixture("with_stacks").replay_passes(&runtime, None, passes.try_into().unwrap());
        let replay = replay.unwrap();
        assert_eq!(runtime.stats().allocations, u64::from(passes) * replay.allocations);
        assert_eq!(replay.settled_peak_reserved_bytes, sim.peak_physical_bytes());
        (replay.last_pass_driver_calls, sim.calls().of(CallKind::Map))
    };
    let mut maps_before = 0;
    for passes in 1..=3 {
        let (calls, maps) = play(passes);
        assert_eq!(calls, maps - maps_before, "pass {passes}");
        maps_before = maps;
    }
}

#[test]
fn a_replay_that_does_not_fit_says_so() {
    let error = fixture("record_stream")
        .replay(&simulated().limit("1GiB").open().unwrap(), None)
        .unwrap_err();
    assert!(
        matches!(error, ebbtide_trace::Error::Replay(ebbtide::Error::OutOfMemory(_))),
        "{error}"
    );
}

/// `MEMORY_VIZ` is the path of PyTorch's `torch/cuda/_memory_viz.py`, which runs without torch.
#[test]
#[ignore = "needs PyTorch's _memory_viz.py"]
fn pytorchs_own_tools_accept_our_snapshots() {
    let tool = std::env::var("MEMORY_VIZ").expect("set MEMORY_VIZ");
    let runtime = recording_runtime(100_000);
    let _blocks = move_pages(&runtime);
    runtime.trim().unwrap();
    runtime.set_pending_budget(None);
    let _alive = detach_all_reduces(&runtime);
    let folder = tempfile::tempdir().unwrap();
    Recording::from(&runtime.snapshot()).save(folder.path().join("ours.pickle")).unwrap();
    for (arguments, expected) in [
        (&["stats"][..], "total_reserved"),
        (&["trace"], "\ndel "),
        (&["trace_plot", "-o", "plot.html"], ""),
        (&["segment_plot", "-o", "plot.html"], ""),
    ] {
        let output = Command::new("python3")
            .arg(&tool)
            .args(arguments)
            .arg("ours.pickle")
            .current_dir(&folder)
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && printed.contains(expected), "{arguments:?}: {output:?}");
    }
}
