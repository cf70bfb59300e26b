//! What a report says about the limits of its snapshot.

use std::fmt::Display;

use ebbtide::{BackendKind, Runtime};
use ebbtide_trace::Replay;
use serde::Serialize;
use serde_json::{Value, json};

use crate::job::{Job, read};
use crate::{MIB, fixture};

fn replay(snapshot: &Value, device: Option<u32>) -> Replay {
    let runtime = Runtime::builder().backend(BackendKind::Sim).open().unwrap();
    read(snapshot).replay(&runtime, device).unwrap()
}

/// The one warning has `words`, and stands before `mark` in the text and before the page's charts.
fn assert_warns(report: &(impl Display + Serialize), page: &str, words: &str, mark: &str) {
    let json = serde_json::to_value(report).unwrap();
    let [warning] = &json["warnings"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!(warning.as_str().unwrap().contains(words), "{warning}");
    let text = report.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.split_once(mark).unwrap().0.contains(words), "{text}");
    assert!(page.split_once("<svg").unwrap().0.contains(words));
}

/// A job that keeps 100 MiB, and left 900 MiB in the cache before its history began.
fn with_a_warm_cache() -> Job {
    let mut job = Job::default();
    job.alloc("build", 100 * MIB);
    job.temporary("load", 900 * MIB);
    job.events.clear();
    job
}

#[test]
fn a_snapshot_with_no_history_says_so() {
    let mut snapshot = with_a_warm_cache().snapshot();
    let last_event = json!({"action": "alloc", "addr": 1u64 << 36, "size": 100 * MIB});
    for history in
        [json!([]), json!([[]]), json!([[{"action": "snapshot"}]]), json!([[last_event]])]
    {
        snapshot["device_traces"] = history;
        let (replay, inspection) = (replay(&snapshot, None), read(&snapshot).inspect());
        assert_warns(&replay, &replay.html(""), "figures do not compare", "█");
        assert_warns(&inspection, &inspection.html(""), "No history was recorded", "No findings");
    }
}

#[test]
fn a_replay_says_when_the_recorded_peak_was_cached_before_the_history() {
    let mut job = with_a_warm_cache();
    job.temporary("forward", 10 * MIB);
    let late = replay(&job.snapshot(), None);
    assert_warns(&late, &late.html(""), "890 MiB", "█");

    job.temporary("forward", 900 * MIB);
    let json = serde_json::to_value(replay(&job.snapshot(), None)).unwrap();
    assert_eq!(json["warnings"], json!([]), "the history needs all of that cache");
}

#[test]
fn a_replay_names_the_devices_that_it_left_out() {
    let mut job = Job::default();
    job.temporary("forward", 10 * MIB);
    let snapshot = json!({"device_traces": [job.events, [], job.events, job.events]});
    for (device, words) in [(None, "left out: 2, 3."), (Some(2), "left out: 0, 3.")] {
        let replay = replay(&snapshot, device);
        assert_warns(&replay, &replay.html(""), words, "█");
    }
}

#[test]
fn a_whole_history_of_one_device_needs_no_warning() {
    let (recording, runtime) = (fixture("healthy"), Runtime::builder().backend(BackendKind::Sim));
    let replay = recording.replay(&runtime.open().unwrap(), None).unwrap();
    assert_eq!(serde_json::to_value(replay).unwrap()["warnings"], json!([]));
    assert_eq!(crate::json_of(&recording)["warnings"], json!([]));
}
