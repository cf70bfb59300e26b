//! Growth that is a leak, growth that is not, and growth that a history leaves open.

use std::collections::VecDeque;

use ebbtide_trace::FindingKind;
use serde_json::json;

use crate::MIB;
use crate::job::{Job, NOTHING, forward, read, training};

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

/// It has no finding, and one warning, which has `words`.
fn assert_left_open(job: &Job, words: &str) {
    let inspection = job.inspect();
    assert!(inspection.findings.iter().all(|f| f.kind != FindingKind::Leak), "{inspection}");
    let [warning] = &inspection.warnings[..] else { panic!("{inspection}") };
    assert!(warning.contains(words) && warning.contains("record"), "{warning}");
}

fn assert_healthy(job: &Job) {
    assert_eq!((job.findings(), job.inspect().warnings), (vec![], vec![]));
}

/// Twenty times: a temporary block, and one that stays.
fn keep_one_each(job: &mut Job, stack: &str, temporary_mib: u64) {
    for _ in 0..20 {
        let temporary = job.alloc(&format!("scratch/{stack}"), temporary_mib * MIB);
        job.alloc(stack, 24 * MIB);
        job.free(temporary);
    }
}

#[test]
fn what_one_pass_leaves_behind_is_left_open() {
    for (stack, temporary_mib) in [
        ("forward/main", 24),
        ("update_cache/forward/forward/main", 240),
        ("attend/_call_impl/main", 240),
        ("backward/main", 240),
    ] {
        let mut job = Job::default();
        keep_one_each(&mut job, stack, temporary_mib);
        assert_left_open(&job, "480 MiB in 20 blocks");
    }
}

#[test]
fn a_first_forward_pass_without_stacks_is_left_open() {
    let mut job = Job::default();
    for _ in 0..10 {
        job.alloc("", 24 * MIB);
        job.temporary("", 80 * MIB);
        job.alloc("", 24 * MIB);
    }
    assert_left_open(&job, "480 MiB");
}

#[test]
fn state_that_is_made_once_is_left_open_until_another_step_has_run() {
    for model in ["forward", "predict"] {
        let mut job = Job::default();
        let pass = |job: &mut Job| (0..8).for_each(|_| job.temporary(model, 48 * MIB));
        pass(&mut job);
        keep_one_each(&mut job, "step", 48);
        assert_left_open(&job, "the most at step");
        for _ in 0..2 {
            pass(&mut job);
            (0..20).for_each(|_| job.temporary("scratch/step", 48 * MIB));
        }
        assert_healthy(&job);
    }
}

#[test]
fn state_that_replaces_older_state_is_healthy() {
    for recorded_late in [true, false] {
        let mut job = Job::default();
        let old = job.alloc_many("zeros", 20, 24 * MIB);
        if recorded_late {
            job.events.clear();
        }
        for block in old {
            let temporary = job.alloc("scale/step", 24 * MIB);
            job.alloc("step", 24 * MIB);
            job.free(temporary);
            job.free(block);
        }
        assert_healthy(&job);
    }
}

#[test]
fn a_cache_is_healthy_from_its_first_eviction_and_a_list_once_it_has_been_emptied() {
    let mut cache = VecDeque::new();
    assert_healthy(&training(11, |job, _| {
        cache.push_back(job.alloc("cache", 32 * MIB));
        if cache.len() > 10 {
            job.free(cache.pop_front().unwrap());
        }
    }));
    let mut outputs = Vec::new();
    assert_healthy(&training(19, |job, step| {
        outputs.push(job.alloc("collect", 32 * MIB));
        if step == 9 {
            outputs.drain(..).for_each(|block| job.free(block));
        }
    }));
}

#[test]
fn three_steps_of_growth_are_left_open_and_four_are_a_leak() {
    let leaking = |steps| training(steps, |job, _| drop(job.alloc_many("log", 1, 100 * MIB)));
    assert_left_open(&leaking(3), "300 MiB in 3 blocks, the most at log");
    assert_eq!(leaking(4).findings(), ["leak log 400"]);
    assert!(leaking(4).inspect().warnings.is_empty());
}

#[test]
fn one_large_step_among_tiny_ones_is_no_leak() {
    let size = |step| if step == 0 { 500 * MIB } else { 4 };
    assert_eq!(
        training(9, |job, step| drop(job.alloc_many("to", 1, size(step)))).findings(),
        NOTHING
    );
}

#[test]
fn a_leak_is_found_in_a_program_that_has_no_model_or_nothing_else() {
    for (stack, temporary_mib, site) in [("serve", 1, "serve"), ("forward", 240, "forward")] {
        let mut job = Job::default();
        keep_one_each(&mut job, stack, temporary_mib);
        assert_eq!(job.findings(), [format!("leak {site} 480")]);
    }
}

#[test]
fn a_leak_is_not_hidden_by_a_cache_that_is_cleared_once() {
    let mut cache = Vec::new();
    let job = training(12, |job, step| {
        match step {
            0 => cache = job.alloc_many("fill", 6, 16 * MIB),
            6 => cache.drain(..).for_each(|block| job.free(block)),
            _ => {}
        }
        job.alloc("log", 4 * MIB);
    });
    assert_eq!(job.findings(), ["leak log 48"]);
}

#[test]
fn a_copy_of_the_weights_from_every_step_is_a_leak() {
    let job = training(6, |job, _| drop(job.alloc_many("__deepcopy__/save", 3, 16 * MIB)));
    assert_eq!(job.findings(), ["leak __deepcopy__ 288"]);
}

#[test]
fn weights_leak_only_when_the_same_model_is_loaded_between_steps_again_and_again() {
    let loading = |mib: fn(u64) -> u64| {
        training(6, |job, step| drop(job.alloc_many("_apply/load", 3, mib(step as u64) * MIB)))
    };
    assert_eq!(loading(|_| 16).findings(), ["leak _apply 288"]);
    assert_healthy(&loading(|step| 16 + 8 * step));

    let mut job = Job::default();
    keep_one_each(&mut job, "load_weights/main", 240);
    assert_healthy(&job);
}

#[test]
fn optimizer_state_may_grow_with_each_step_as_layers_are_unfrozen() {
    assert_healthy(&training(8, |job, _| drop(job.alloc_many("_init_group/step", 2, 16 * MIB))));
}

#[test]
fn a_block_that_grows_inside_the_model_leaks_if_the_model_is_being_trained() {
    for (is_input, leaks) in [(false, &["leak cat 300"][..]), (true, &[])] {
        let mut held = None;
        let job = training(8, |job, step| {
            let size = (230 + 10 * step as u64) * MIB;
            held.replace(job.alloc("cat/forward", size)).into_iter().for_each(|old| job.free(old));
            job.temporary("backward", if is_input { size } else { MIB });
        });
        assert_eq!(job.leaks(), leaks);
    }
}

/// Eight steps, each of which replaces a block for each stack with one of `mib(place, step)`.
fn replacing(stacks: &[&str], mib: impl Fn(u64, u64) -> u64) -> Job {
    let mut held = vec![None; stacks.len()];
    training(8, |job, step| {
        for ((stack, held), place) in stacks.iter().zip(&mut held).zip(0..) {
            let block = job.alloc(stack, mib(place, step as u64) * MIB);
            held.replace(block).into_iter().for_each(|old| job.free(old));
        }
    })
}

#[test]
fn blocks_that_grow_side_by_side_all_leak() {
    let mib = |place, step| (2 - place) * (100 + 10 * step);
    assert_eq!(replacing(&["cat", "cat"], mib).leaks(), ["leak cat 510"]);
    assert_eq!(
        replacing(&["scores", "labels"], mib).leaks(),
        ["leak scores 340", "leak labels 170"]
    );
}

#[test]
fn a_block_that_has_stopped_growing_is_healthy() {
    let job = replacing(&["cat"], |_, step| 230 + 10 * step.min(6));
    assert_eq!((job.leaks(), job.inspect().warnings), (vec![], vec![]));
}

#[test]
fn a_block_that_grows_with_each_step_leaks_unless_it_is_the_models_or_its_input() {
    for (stack, is_input, leaks) in
        [("cat", false, true), ("cat/forward", false, false), ("cat", true, false)]
    {
        let mut held = None;
        let job = training(8, |job, step| {
            let size = (230 + 10 * step as u64) * MIB;
            held.replace(job.alloc(stack, size)).into_iter().for_each(|block| job.free(block));
            job.temporary("forward", if is_input { size } else { MIB });
        });
        assert_eq!(job.findings().contains(&"leak cat 300".into()), leaks);
        let warned =
            job.inspect().warnings.concat().contains("300 MiB in 1 block, the most at cat");
        assert_eq!(warned, !leaks);
    }
}

#[test]
fn a_collectives_buffers_leak_within_one_pass_unless_activations_pile_up_beside_them() {
    for (activations, leaks) in [(0, 1), (3, 0)] {
        let (mut job, mut collectives) = (Job::default(), Vec::new());
        for _ in 0..12 {
            job.alloc_many("attend/_call_impl", activations, 8 * MIB);
            job.alloc("project/_call_impl", 8 * MIB);
            let position = job.events.len();
            collectives
                .push(json!({"stage": "START", "name": "nccl:all_reduce", "position": position}));
        }
        let mut snapshot = job.snapshot();
        snapshot["external_annotations"] = collectives.into();
        assert_eq!(read(&snapshot).inspect().findings.len(), leaks);
    }
}
