//! Real PyTorch recordings, against figures worked out from them in Python.

use ebbtide_trace::{FindingKind, Op, Recording};

use crate::{MIB, fixture, json_of};

#[test]
fn record_stream_shows_withheld_frees_at_the_all_reduce() {
    let inspection = fixture("record_stream").inspect();
    assert_eq!(
        (inspection.peak_live_bytes, inspection.peak_withheld_bytes),
        (721_420_288, 16_911_433_728)
    );
    assert_eq!(inspection.devices[0].peak.withheld_bytes, 63 * 256 * MIB);
    assert_eq!(inspection.devices[0].sites[0].blocks_at_peak, 64);
    let [finding] = &inspection.findings[..] else { panic!("{inspection}") };
    assert_eq!((finding.kind, finding.bytes), (FindingKind::WithheldFrees, 63 * 256 * MIB));
    assert_eq!(finding.site, "row_parallel_linear (record_leaks.py:15)");
    assert_eq!(finding.collective.as_deref(), Some("all-reduce"));
}

#[test]
fn never_waited_shows_a_leak_at_the_all_reduce() {
    let inspection = fixture("never_waited").inspect();
    assert_eq!((inspection.peak_live_bytes, inspection.peak_withheld_bytes), (677_019_650, 0));
    let [finding] = &inspection.findings[..] else { panic!("{inspection}") };
    assert_eq!((finding.kind, finding.bytes), (FindingKind::Leak, 24 * 24_576_000));
    assert_eq!(finding.site, "row_parallel_linear (record_leaks.py:15)");
    assert_eq!(finding.collective.as_deref(), Some("all-reduce"));
}

#[test]
fn healthy_runs_get_no_finding() {
    for (name, reserved) in [("healthy", 115_343_360), ("expandable", 127_926_272)] {
        let inspection = fixture(name).inspect();
        assert!(inspection.findings.is_empty(), "{inspection}");
        assert_eq!((inspection.peak_live_bytes, inspection.peak_withheld_bytes), (111_771_648, 0));
        assert_eq!(inspection.peak_reserved_bytes, reserved);
    }
}

#[test]
fn a_late_recording_of_training_shows_only_its_out_of_memory() {
    let inspection = fixture("with_stacks").inspect();
    assert_eq!(
        (inspection.peak_withheld_bytes, inspection.devices[0].older_blocks),
        (117_440_512, 2)
    );
    let [finding] = &inspection.findings[..] else { panic!("{inspection}") };
    assert_eq!((finding.kind, finding.bytes), (FindingKind::Oom, 1 << 40));
    assert!(
        inspection.devices[0].sites.iter().all(|usage| !usage.site.contains("(torch")),
        "{inspection}"
    );
}

#[test]
fn two_snapshots_show_which_site_grew() {
    let growth = fixture("never_waited").inspect_since(&fixture("healthy")).growth.unwrap();
    let site = &growth.sites[0];
    assert_eq!((site.bytes, site.after_blocks - site.before_blocks), (24 * 24_576_000, 24));
    assert!(site.site.starts_with("row_parallel_linear"));
    assert!(
        fixture("healthy").inspect_since(&fixture("never_waited")).growth.unwrap().sites.is_empty()
    );
}

#[test]
fn saving_and_reading_again_changes_no_answer() {
    let folder = tempfile::tempdir().unwrap();
    for (name, file) in
        [("record_stream", "a.pickle"), ("expandable", "b.pickle"), ("with_stacks", "c.pickle.gz")]
    {
        let (recording, path) = (fixture(name), folder.path().join(file));
        recording.save(&path).unwrap();
        assert_eq!(json_of(&Recording::open(&path).unwrap()), json_of(&recording));
        assert_eq!(std::fs::read(&path).unwrap()[0] == 0x1f, file.ends_with(".gz"));
    }
}

#[test]
fn the_perfetto_timeline_has_stream_tracks_counters_and_withheld_slices() {
    let mut out = Vec::new();
    fixture("with_stacks").write_perfetto(&mut out).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&out).unwrap();
    let phase = |phase| {
        trace["traceEvents"].as_array().unwrap().iter().filter(move |entry| entry["ph"] == phase)
    };
    let tracks =
        phase("M").filter(|entry| entry["args"]["name"].as_str().unwrap().starts_with("stream"));
    assert_eq!(tracks.count(), 2);
    assert_eq!(
        phase("C").filter_map(|entry| entry["args"]["reserved"].as_u64()).max(),
        Some(901_775_360)
    );
    assert_eq!(phase("b").count(), 8);
    assert_eq!(phase("e").count(), 8);
}

/// Three of these jobs reserve nearly twice what they use, which expandable segments cure.
#[test]
fn the_benchmark_traces_have_their_known_peaks_and_no_false_finding() {
    for (name, live, reserved, fragmented) in [
        ("llama8b_serve", 22_432_202_380, 24_092_082_176, false),
        ("moe_serve", 7_806_886_300, 14_195_621_888, true),
        ("kv_churn", 5_649_734_436, 6_203_375_616, false),
        ("resnet50_batches", 8_273_539_508, 11_236_540_416, false),
        ("rl_episode", 5_501_117_296, 6_436_159_488, false),
        ("dynamic_batching", 7_768_598_120, 14_694_744_064, true),
        ("gpt2_checkpointing", 9_917_200_860, 19_690_160_128, true),
    ] {
        let path = format!("{}/../../benches/traces/{name}.pickle.gz", env!("CARGO_MANIFEST_DIR"));
        let recording = Recording::open(path).unwrap();
        let trace = recording.trace(None).unwrap();
        assert_eq!(
            (trace.peak_live_bytes, trace.recorded_peak_reserved_bytes),
            (live, reserved),
            "{name}"
        );
        let mut full = vec![false; trace.slots];
        for &op in &trace.ops {
            let (Op::Allocate { slot, .. } | Op::Free { slot }) = op;
            full[slot as usize] ^= true;
            assert_eq!(full[slot as usize], matches!(op, Op::Allocate { .. }));
        }
        let kinds: Vec<_> =
            recording.inspect().findings.iter().map(|finding| finding.kind).collect();
        assert_eq!(
            kinds,
            Vec::from_iter(fragmented.then_some(FindingKind::Fragmentation)),
            "{name}"
        );
        let fullest = recording
            .timeline()
            .iter()
            .map(|sample| sample.live_bytes + sample.pending_bytes)
            .max();
        assert_eq!(fullest, Some(live), "{name}");
    }
}
