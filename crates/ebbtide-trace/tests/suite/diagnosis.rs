//! Each rule, on jobs that should and should not set it off.

use std::collections::VecDeque;

use serde_json::json;

use crate::MIB;
use crate::job::{Job, NOTHING, read, training};

fn side_stream_that_lags(by: usize) -> Job {
    let (mut job, mut in_flight) = (Job::default(), VecDeque::new());
    for _ in 0..20 {
        let block = job.alloc("gather", 400 * MIB);
        job.request_free(block);
        in_flight.push_back(block);
        if in_flight.len() > by {
            job.complete_free(in_flight.pop_front().unwrap());
        }
    }
    job
}

#[test]
fn a_pile_of_withheld_blocks_is_a_finding_and_a_short_pipeline_is_not() {
    assert_eq!(side_stream_that_lags(2).findings(), NOTHING);
    let mut job = side_stream_that_lags(10);
    assert_eq!(job.findings(), ["withheld-frees gather 4000"]);
    job.events.clear();
    assert_eq!(job.findings(), ["withheld-frees gather 4000"], "from the segments alone");
}

#[test]
fn rising_sizes_fragment_the_cache_and_falling_ones_do_not() {
    let with_sizes = |sizes: [u64; 5]| {
        let mut job = Job::default();
        sizes.into_iter().for_each(|size| job.temporary("batch", size * MIB));
        job
    };
    assert_eq!(with_sizes([500, 400, 300, 200, 100]).findings(), NOTHING);
    let job = with_sizes([100, 200, 300, 400, 500]);
    assert_eq!(job.findings(), ["fragmentation batch 1000"]);
    assert_eq!(job.inspect().devices[0].peak.cached_bytes, 1000 * MIB);
}

#[test]
fn the_peak_is_split_by_segment_or_by_page() {
    let block = |size, state| json!({"size": size * MIB, "state": state});
    let blocks =
        [block(10, "active_allocated"), block(5, "active_pending_free"), block(85, "inactive")];
    for (expandable, fragmented, cached) in [(false, 85, 40), (true, 5, 120)] {
        let segments = json!([
            {"address": 1 << 30, "total_size": 100 * MIB, "is_expandable": expandable, "blocks": blocks},
            {"address": 0, "total_size": 40 * MIB, "blocks": [block(40, "inactive")]},
        ]);
        let peak = read(&segments).inspect().devices[0].peak;
        let parts =
            [peak.in_use_bytes, peak.withheld_bytes, peak.fragmented_bytes, peak.cached_bytes];
        assert_eq!(parts, [10, 5, fragmented, cached].map(|mib| mib * MIB));
    }
}

#[test]
fn emptying_the_cache_every_step_is_churn_and_doing_it_twice_is_not() {
    let emptied_every = |steps| {
        training(20, |job, step| {
            if step % steps == 0 {
                job.empty_cache()
            }
        })
    };
    assert_eq!(emptied_every(10).findings(), NOTHING);
    assert_eq!(emptied_every(1).findings(), [format!("allocation-churn forward {}", 19 * 97)]);
}

#[test]
fn an_out_of_memory_names_its_cause() {
    for (request, cause) in [
        (5, "had room"),
        (100, "in pieces"),
        (300, "another stream"),
        (600, "too much"),
        (900, "nothing else"),
    ] {
        let mut job = Job::default();
        let [_, withheld, free] = [400, 200, 100].map(|size| job.alloc("model", size * MIB));
        job.request_free(withheld);
        job.free(free);
        job.run_out(request * MIB, 10 * MIB);
        let finding = job.inspect().findings.pop().unwrap();
        assert!(finding.summary.contains(cause) && finding.bytes == request * MIB, "{finding:?}");
    }
}

#[test]
fn each_device_is_judged_by_itself() {
    let (healthy, piled) = (training(3, |_, _| {}), side_stream_that_lags(20));
    let recording =
        read(&json!({"segments": [], "device_traces": [healthy.events, [], piled.events]}));
    let inspection = recording.inspect();
    assert_eq!(inspection.devices.iter().map(|usage| usage.device).collect::<Vec<_>>(), [0, 2]);
    assert_eq!(inspection.findings.iter().map(|finding| finding.device).collect::<Vec<_>>(), [2]);
    assert_eq!(recording.trace(None).unwrap().device, 0);
    assert_eq!(recording.trace(Some(2)).unwrap().peak_live_bytes, 8000 * MIB);
    assert!(recording.trace(Some(1)).unwrap_err().to_string().contains("[0, 2]"));
}

#[test]
fn a_history_without_free_requests_withholds_nothing() {
    let mut job = training(3, |_, _| {});
    let peak = job.inspect().peak_live_bytes;
    job.events.retain(|event| event["action"] != "free_requested");
    job.events.push(json!({"action": "annotate", "pool_id": [0, 0]}));
    assert_eq!((job.inspect().peak_live_bytes, job.inspect().peak_withheld_bytes), (peak, 0));
}
