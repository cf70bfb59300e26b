//! The scenarios in `program/`, on the stand-in driver, for each kind of linking.

use ebbtide_trace::Recording;

use crate::harness::{KINDS, files_in, on_stand_in, succeeds};

/// Each passes under its settings, and prints these words, or else nothing.
macro_rules! scenarios {
    ($($name:ident: $settings:literal, $words:literal;)*) => {$(
        #[test]
        fn $name() {
            passes(stringify!($name), $settings, $words);
        }
    )*};
}

scenarios! {
    reuse_on_one_stream: "", "";
    handing_over_under_a_limit: "limit:64M", "";
    a_free_on_another_stream: "", "";
    a_stuck_stream: "", "";
    a_handle_that_comes_back: "", "";
    random_steps: "", "";
    random_steps_in_threads: "idle_release:5ms", "";
    random_steps_in_threads_within_160_mib: "limit:160M,idle_release:5ms", "";
    a_capture: "", "freed during a capture";
    two_gpus: "", "";

    a_limit_of_64_mib: "limit:64M", "ebbtide: out of memory: 26.00 MiB asked";
    idle_pages_count_as_free: "", "";
    trimming: "", "";
    idle_pages_give_way_to_the_driver: "", "";
    a_full_gpu_is_left_its_headroom: "", "";
    the_drivers_own_memory: "", "own pool is left to the driver";
    contexts_of_its_own: "limit:64M", "";
    a_fault_on_the_gpu: "", "the stand-in refused";

    threads_on_the_per_thread_stream: "", "";
    a_thread_for_each_request: "", "is not the start of a live allocation";
    a_reset: "", "the program has reset it";
    exiting_from_another_folder: "", "";
}

fn passes(scenario: &str, settings: &str, words: &str) {
    for kind in KINDS {
        let (_, log) = succeeds(on_stand_in(kind, settings).arg(scenario));
        assert!(log.contains(words) && log.is_empty() == words.is_empty(), "{kind}: {log}");
        assert!(!log.contains("panicked") && !log.contains(".rs:"), "{kind}: {log}");
    }
}

#[test]
fn random_steps_with_waits_between_streams() {
    passes("random_steps", "limit:80M", "");
    passes("random_steps_in_threads", "pending_budget:1M", "");
}

#[test]
fn the_stand_in_catches_a_program_that_is_wrong() {
    for (scenario, fault) in [
        ("a_race", "does not follow its last use"),
        ("an_unmap_in_use", "memory in use was unmapped"),
        ("a_deadlock", "deadlock"),
    ] {
        let output = on_stand_in("linked", "").arg(scenario).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(fault), "{scenario}: {log}");
    }
}

#[test]
fn settings_that_cannot_be_met_are_an_error() {
    passes("a_refused_allocation", "limt:1G", "did you mean `limit`?");
    passes("a_refused_allocation", "snapshots:/dev/null/a", "cannot write in /dev/null/a");
}

#[test]
fn a_misspelt_variable_gets_one_warning() {
    let mut program = on_stand_in("linked", "");
    let (_, log) = succeeds(program.arg("trimming").env("EBBTIDE_LIMIT", "1G"));
    assert_eq!(log.matches("is ignored").count(), 1, "{log}");
}

#[test]
fn a_gpu_that_ebbtide_cannot_use_is_left_to_the_driver() {
    for kind in KINDS {
        let mut program = on_stand_in(kind, "");
        program.arg("everything_on_the_driver").env("MODEL_NO_VIRTUAL_MEMORY", "1");
        let (_, log) = succeeds(&mut program);
        assert!(log.contains("left to the driver") && log.lines().count() == 1, "{log}");
    }
}

#[test]
fn a_forked_child_gets_the_drivers_answers_and_writes_no_snapshot() {
    for kind in KINDS {
        let folder = tempfile::tempdir().unwrap();
        succeeds(on_stand_in(kind, "snapshots:.").arg("forking").current_dir(&folder));
        assert_eq!(files_in(folder.path()).len(), 1);
    }
}

#[test]
fn the_last_snapshot_needs_neither_the_driver_nor_the_first_working_folder() {
    for kind in KINDS {
        let folder = tempfile::tempdir().unwrap();
        let mut program = on_stand_in(kind, "snapshots:new/folder");
        let (_, log) = succeeds(program.arg("exiting_from_another_folder").current_dir(&folder));
        let [file] = &files_in(&folder.path().join("new/folder"))[..] else { panic!("{log}") };
        assert!(log.contains(file.to_str().unwrap()), "{log}");
        assert_eq!(Recording::open(file).unwrap().inspect().peak_live_bytes, 6 << 20);
    }
}
