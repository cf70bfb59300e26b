//! Each rule, on jobs that should and should not set it off.

use std::collections::VecDeque;

use serde_json::json;

use crate::MIB;
use crate::job::{Job, read};

const NOTHING: [&str; 0] = [];

/// Weights, and optimizer state that is made in the first step.
fn training(steps: usize, mut after_step: impl FnMut(&mut Job, usize)) -> Job {
    let mut job = Job::default();
    job.alloc_many("build", 24, 16 * MIB);
    for step in 0..steps {
        for activation in forward(&mut job) {
            job.free(activation);
        }
        if step == 0 {
            job.alloc_many("_init_group/step", 48, 16 * MIB);
        }
        after_step(&mut job, step);
    }
    job
}

fn forward(job: &mut Job) -> Vec<u64> {
    let layer = |_| {
        job.temporary("scratch", MIB);
        job.alloc("forward", 8 * MIB)
    };
    (0..12).map(layer).collect()
}

#[test]
fn training_is_healthy_whenever_the_snapshot_is_taken() {
    for steps in [1, 2, 20] {
        let mut job = training(steps, |_, _| {});
        assert_eq!(job.findings(), NOTHING);
        forward(&mut job);
        assert_eq!(job.findings(), NOTHING, "with a step's activations alive");
    }
}

#[test]
fn a_model_that_was_only_built_is_no_leak() {
    let mut job = Job::default();
    job.alloc_many("__init__/main", 50, 16 * MIB);
    assert_eq!(job.findings(), NOTHING);
}

#[test]
fn a_bounded_cache_and_a_list_of_losses_are_no_leak() {
    let mut cache = VecDeque::new();
    let job = training(60, |job, _| {
        job.alloc("loss", 4);
        cache.push_back(job.alloc("cache", 32 * MIB));
        if cache.len() > 10 {
            job.free(cache.pop_front().unwrap());
        }
    });
    assert_eq!(job.findings(), NOTHING);
}

#[test]
fn a_leak_is_found_whether_it_starts_late_or_has_stopped() {
    for leaking in [0..30, 22..30, 0..20] {
        let job = training(30, |job, step| {
            drop(job.alloc_many("log", leaking.contains(&step).into(), 4 * MIB))
        });
        assert_eq!(job.findings(), [format!("leak log {}", 4 * leaking.len())]);
    }
}

#[test]
fn a_leak_is_found_at_a_site_that_frees_most_of_its_blocks() {
    let job = training(30, |job, _| drop(job.alloc_many("forward", 1, 8 * MIB)));
    assert_eq!(job.findings(), ["leak forward 240"]);
}

#[test]
fn a_leak_is_found_without_stacks_whatever_its_sizes() {
    let job = training(30, |job, _| drop(job.alloc_many("", 1, 3 * MIB)));
    assert_eq!(job.findings(), ["leak (no stack) 90"]);
    let job = training(30, |job, step| drop(job.alloc_many("", 1, 9 * MIB + step as u64)));
    assert_eq!(job.findings(), ["leak (no stack) 270"]);
}

#[test]
fn a_history_that_wrapped_still_counts_the_whole_leak_and_the_whole_peak() {
    let mut job = training(30, |job, _| drop(job.alloc_many("log", 1, 4 * MIB)));
    let peak = job.inspect().peak_live_bytes;
    for _ in 0..5 {
        job.events.drain(..301);
        assert_eq!(job.findings(), ["leak log 120"]);
        assert_eq!(job.inspect().peak_live_bytes, peak);
        assert_eq!(read(&job.snapshot()).trace(None).unwrap().peak_live_bytes, peak);
    }
}

#[test]
fn blocks_in_a_graph_pool_are_meant_to_stay() {
    let job = training(30, |job, _| drop(job.alloc_many("capture", 1, 4 * MIB)));
    let mut snapshot = job.snapshot();
    for segment in snapshot["segments"].as_array_mut().unwrap() {
        segment["segment_pool_id"] = json!([1, 0]);
    }
    assert_eq!((job.findings().len(), read(&snapshot).inspect().findings.len()), (1, 0));
}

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
