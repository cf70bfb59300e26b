//! A snapshot that ebbtide 0.1.0 wrote. It stands for users' files, so it is never made again.
//!
//! The job ran on `sim`. It tagged 96 MiB in a pool, moved pages, trimmed, ran out of memory once,
//! and left twelve all-reduces of 64 MiB pending. The figures are that runtime's own counters.

use crate::{MIB, fixture, json_of};

const NAME: &str = "ebbtide_0.1.0";

#[test]
fn a_snapshot_from_the_first_release_has_all_its_history() {
    let recording = fixture(NAME);
    let trace = recording.trace(None).unwrap();
    // 30 were dropped, and 12 of those are still pending.
    assert_eq!((trace.allocations, trace.older_blocks, trace.ops.len()), (37, 0, 37 + 30 - 12));
    assert_eq!([trace.peak_live_bytes, trace.recorded_peak_reserved_bytes], [1616 * MIB; 2]);

    let inspection = json_of(&recording);
    assert_eq!(inspection["producer"], "ebbtide");
    assert_eq!(inspection["devices"][0]["events"], 243);
    let sites = inspection["devices"][0]["sites"].as_array().unwrap();
    for (site, allocations, bytes_at_end) in [
        ("src/main.rs:11", 24, 720 * MIB),
        ("weights: src/main.rs:8", 1, 96 * MIB),
        ("partial sums: src/main.rs:20", 12, 0),
    ] {
        let found = sites.iter().find(|found| found["site"] == site).expect(site);
        assert!(found["allocations"] == allocations && found["bytes_at_end"] == bytes_at_end);
    }
    let findings = inspection["findings"].as_array().unwrap();
    assert!(findings.iter().any(|found| found["kind"] == "oom" && found["bytes"] == 1u64 << 50));
}

#[test]
fn a_snapshot_from_the_first_release_keeps_its_streams_and_collectives() {
    let mut timeline = Vec::new();
    fixture(NAME).write_perfetto(&mut timeline).unwrap();
    let timeline = String::from_utf8(timeline).unwrap();
    for words in ["compute", "all-reduce #1", "all-reduce #12"] {
        assert!(timeline.contains(words), "{words}: {timeline}");
    }
}
