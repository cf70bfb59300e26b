//! Damaged snapshots either read or are refused, and what reads can be used in every way.
//! `FUZZ_CASES` sets how many of each kind to try; a failure prints its seed.

use std::panic::catch_unwind;

use ebbtide_trace::Recording;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::job::{Job, pickle};
use crate::{MIB, unzipped};

fn fuzz(damaged: impl Fn(&mut Rng) -> Vec<u8>) {
    let cases = std::env::var("FUZZ_CASES").map_or(400, |cases| cases.parse().unwrap());
    let mut accepted = 0;
    for seed in 0..cases {
        let bytes = damaged(&mut Rng::with_seed(seed));
        let outcome = catch_unwind(|| {
            Recording::read(&bytes[..]).map(|recording| exercise(&recording)).is_ok()
        });
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    println!("{accepted} of {cases} were still snapshots");
    assert!(accepted > 0 && accepted < cases);
}

fn exercise(recording: &Recording) {
    let inspection = recording.inspect_since(recording);
    for device in &inspection.devices {
        assert!(device.peak.reserved_bytes() <= device.peak_reserved_bytes);
        let trace = recording.trace(Some(device.device)).unwrap();
        assert!(
            (device.peak_live_bytes..=device.peak_reserved_bytes).contains(&trace.peak_live_bytes)
        );
    }
    assert!(!inspection.html(&inspection.to_string()).contains("\"NaN"));
    recording.write_perfetto(&mut std::io::sink()).unwrap();
    recording.write(std::io::sink()).unwrap();
}

#[test]
fn damaged_bytes_never_panic() {
    let originals =
        ["never_waited.protocol2", "never_waited.protocol5", "expandable"].map(unzipped);
    fuzz(|rng| {
        let mut bytes = rng.choice(&originals).unwrap().clone();
        for _ in 0..rng.u8(1..5) {
            let (at, from) = (rng.usize(..bytes.len()), rng.usize(..bytes.len()));
            let length = rng.usize(..40).min(bytes.len() - at.max(from));
            match rng.u8(..6) {
                0 => drop(bytes.drain(at..at + length)),
                1 => bytes.copy_within(from..from + length, at),
                2 => bytes.insert(at, rng.u8(..)),
                3 => bytes[at] = rng.u8(..),
                _ => bytes[at] ^= 1 << rng.u8(..8),
            }
        }
        bytes
    });
}

#[test]
fn nonsense_in_a_well_formed_pickle_never_panics() {
    let mut job = Job::default();
    for step in 1..8 {
        job.temporary("batch", step * 100 * MIB);
        job.alloc("log", 20 * MIB);
        let withheld = job.alloc("gather", 90 * MIB);
        job.request_free(withheld);
        job.empty_cache();
    }
    job.run_out(MIB, 0);
    let mut original = job.snapshot();
    original["ebbtide"] = json!({"version": 1, "page_size": 8 * MIB, "pending_budget": 0});
    original["external_annotations"] =
        json!([{"stage": "START", "name": "nccl:send", "position": 9, "sequence": 1, "addr": 0}]);
    let oddities = json!([
        0,
        1,
        255,
        1u64 << 36,
        (2u64 << 36) + 5,
        1u64 << 58,
        u64::MAX,
        u64::MAX - 1,
        -1,
        null,
        true,
        [],
        {},
        "alloc",
        "free_requested",
        "free_completed",
        "segment_map",
        "segment_unmap",
        "segment_free",
        "oom",
        "inactive",
        "active_pending_free",
    ]);
    fuzz(|rng| {
        let mut snapshot = original.clone();
        for _ in 0..rng.u8(1..8) {
            replace_a_part(&mut snapshot, rng, oddities.as_array().unwrap());
        }
        pickle(&snapshot)
    });
}

fn replace_a_part(value: &mut Value, rng: &mut Rng, oddities: &[Value]) {
    match value {
        Value::Array(items) if items.len() > 1 && rng.u8(..4) == 0 => {
            let (to, from) = (rng.usize(..items.len()), rng.usize(..items.len()));
            items[to] = items[from].clone();
        }
        Value::Array(items) if !items.is_empty() => {
            replace_a_part(rng.choice(items).unwrap(), rng, oddities)
        }
        Value::Object(items) if !items.is_empty() => {
            replace_a_part(rng.choice(items.values_mut()).unwrap(), rng, oddities)
        }
        _ => *value = rng.choice(oddities).unwrap().clone(),
    }
}
