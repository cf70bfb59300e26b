//! No command loses a file, or work that it has finished.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{column, ebbtide, refused, stderr, succeeds};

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

/// The JSON of a run that gets SIGINT once its first mode has finished.
fn interrupted(command: &mut Command) -> serde_json::Value {
    // More modes than could finish before the signal.
    let modes = ["inplace"; 10_000].join(",");
    command.args(["--modes", &modes, "--json", "-"]).env("RUST_LOG", "info");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("inplace has finished")));
    succeeds(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    let drained = std::thread::spawn(move || log.count());
    let output = child.wait_with_output().unwrap();
    drained.join().unwrap();
    assert_eq!(output.status.signal(), Some(2), "{}", output.status);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["warnings"][0].as_str().unwrap().contains("cut short"));
    report
}

#[test]
fn ctrl_c_gives_the_modes_that_have_finished_and_replaces_no_file() {
    let folder = folder();
    let report =
        interrupted(&mut in_folder(&folder, "compare --backend sim --html log.csv --svg new"));
    assert_eq!(report["modes"][0]["name"], "inplace");
    assert_eq!(fs::read_to_string(folder.path().join("log.csv")).unwrap(), LOG);
    assert!(folder.path().join("new").exists());
}

#[test]
#[ignore = "needs a GPU"]
fn ctrl_c_reaches_ranks_in_other_processes() {
    let command = "compare --backend cuda --ranks 2 --share-gpu --layers 1 --tokens 64";
    assert_eq!(interrupted(&mut ebbtide(command))["modes"][0]["wrong"], 0);
}

#[test]
fn a_mode_that_fails_does_not_lose_those_before_it() {
    let mut command =
        ebbtide("compare --backend sim --layers 1 --modes overlap,out-of-place --json -");
    let output = command.env("EBBTIDE_CONF", "limit:900MiB").output().unwrap();
    assert!(stderr(&output).contains("out of memory") && output.status.code() == Some(1));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(column(&report["modes"], "name"), ["overlap"]);
}
