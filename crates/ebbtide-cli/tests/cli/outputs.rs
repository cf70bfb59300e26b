//! No command loses a file, or work that it has finished.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use crate::{ebbtide, refused, stderr, succeeds};

const COMPARE: &str = "compare --backend sim --layers 1 --modes inplace";
const LOG: &str = "prompt_tokens\n5\n";

fn in_folder(folder: &TempDir, arguments: &str) -> Command {
    let mut command = ebbtide(arguments);
    command.current_dir(folder);
    command
}

/// Holds `log.csv`, `inplace.pickle`, and `here`, which is a link to the folder itself.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("log.csv"), LOG).unwrap();
    symlink(".", folder.path().join("here")).unwrap();
    succeeds(&mut in_folder(&folder, &format!("{COMPARE} --snapshot .")));
    folder
}

#[test]
fn no_output_replaces_an_input_or_another_output_under_any_name() {
    let folder = folder();
    for arguments in [
        format!("{COMPARE} --requests log.csv --json log.csv"),
        format!("{COMPARE} --requests log.csv --svg here/log.csv"),
        format!("{COMPARE} --json new --html here/new"),
        format!("{COMPARE} --json - --html /dev/stdout"),
        format!("{COMPARE} --snapshot made --json made/../made/inplace.pickle"),
        "inspect inplace.pickle --json new --perfetto here/new".into(),
        "replay - --json inplace.pickle".into(),
    ] {
        let snapshot = File::open(folder.path().join("inplace.pickle")).unwrap();
        refused(in_folder(&folder, &arguments).stdin(snapshot), "an input or another output");
    }
    assert_eq!(fs::read_to_string(folder.path().join("log.csv")).unwrap(), LOG);
    succeeds(&mut in_folder(&folder, &format!("{COMPARE} --json /dev/null --html /dev/null")));
}

#[test]
fn an_unwritable_path_is_refused_before_the_run() {
    let folder = folder();
    // Not even root can make a file in /proc.
    for (arguments, path) in [
        (format!("{COMPARE} --json /proc/a.json"), "/proc/a.json"),
        (format!("{COMPARE} --snapshot /proc"), "/proc/inplace.pickle"),
        (format!("{COMPARE} --html absent/"), "absent/"),
        ("all-reduce --backend host -b 8 -e 8 --json /proc/a.json".into(), "/proc/a.json"),
        ("inspect inplace.pickle --html /proc/a.html".into(), "/proc/a.html"),
    ] {
        let output = in_folder(&folder, &arguments).output().unwrap();
        let message = stderr(&output);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{arguments}");
        assert!(message.contains(path) && !message.contains(".ebbtide-"), "{message}");
    }
}

#[test]
fn one_failed_output_loses_no_other() {
    for arguments in [
        &format!("{COMPARE} --json /dev/full --html kept"),
        "inspect inplace.pickle --perfetto /dev/full --json kept",
        "replay inplace.pickle --json /dev/full --html kept",
    ] {
        let folder = folder();
        let output = in_folder(&folder, arguments).output().unwrap();
        assert!(stderr(&output).contains("cannot write /dev/full"), "{}", stderr(&output));
        assert!(!output.stdout.is_empty() && folder.path().join("kept").exists(), "{arguments}");
    }
    let output = ebbtide("all-reduce --backend host -b 8 -e 8 --json /dev/full").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stdout).contains("# Out of bounds values"));
}
