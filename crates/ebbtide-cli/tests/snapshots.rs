//! `inspect` and `replay`, as a user runs them.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn fixture(name: &str) -> String {
    format!("{}/../ebbtide-trace/tests/snapshots/{name}.pickle.gz", env!("CARGO_MANIFEST_DIR"))
}

fn ebbtide(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
    command.args(arguments).current_dir(folder).env_remove("EBBTIDE_CONF");
    command
}

fn printed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn json(folder: &Path, arguments: &[&str]) -> Value {
    serde_json::from_str(&printed(ebbtide(folder, arguments).args(["--json", "-"]))).unwrap()
}

#[test]
fn inspect_prints_its_findings_and_writes_every_format() {
    let folder = tempfile::tempdir().unwrap();
    let outputs = ["--json", "a.json", "--html", "a.html", "--perfetto", "timeline.json"];
    let text =
        printed(ebbtide(folder.path(), &["inspect", &fixture("record_stream")]).args(outputs));
    assert!(
        text.contains("withheld-frees at row_parallel_linear") && text.contains("Cure:"),
        "{text}"
    );
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let report: Value = serde_json::from_str(&read("a.json")).unwrap();
    assert_eq!((&report["version"], &report["peak_live_bytes"]), (&1.into(), &721_420_288.into()));
    assert_eq!(report["findings"][0]["kind"], "withheld-frees");
    assert_eq!(report["findings"][0]["bytes"], report["peak_withheld_bytes"]);
    assert!(read("a.html").contains("<h1>record_stream.pickle.gz</h1>"));
    assert!(
        serde_json::from_str::<Value>(&read("timeline.json")).unwrap()["traceEvents"].is_array()
    );
}

#[test]
fn inspect_shows_what_grew_between_two_files_and_reads_standard_input() {
    let mut command =
        ebbtide(Path::new("."), &["inspect", "-", &fixture("never_waited"), "--json", "-"]);
    let report = printed(command.stdin(std::fs::File::open(fixture("healthy")).unwrap()));
    assert_eq!(
        serde_json::from_str::<Value>(&report).unwrap()["growth"]["sites"][0]["bytes"],
        24 * 24_576_000
    );
}

#[test]
fn inspect_names_the_all_reduce_in_the_baselines_and_finds_nothing_in_our_modes() {
    for shape in [
        "--model llama-3.1-8b --tokens 32768",
        "--model small --tokens 64 --layers 2 --steps 3",
        "--model small --workload block",
    ] {
        let folder = tempfile::tempdir().unwrap();
        let compare = ["compare", "--backend", "sim", "--ranks", "2", "--snapshot", "."];
        printed(ebbtide(folder.path(), &compare).args(shape.split(' ')));
        let findings =
            |mode| json(folder.path(), &["inspect", &format!("{mode}.pickle")])["findings"].take();
        for (mode, kind) in [("leaky-inplace", "leak"), ("record-stream", "withheld-frees")] {
            let findings = findings(mode);
            let [finding] = &findings.as_array().unwrap()[..] else {
                panic!("{shape}, {mode}: {findings:#}")
            };
            assert_eq!(
                (&finding["kind"], &finding["collective"]),
                (&kind.into(), &"all-reduce".into()),
                "{shape}"
            );
            assert!(finding["site"].as_str().unwrap().contains("all-reduce"));
        }
        for mode in ["inplace", "out-of-place", "overlap", "reduce-scatter", "detached"] {
            assert_eq!(findings(mode), Value::Array(Vec::new()), "{shape}, {mode}");
        }
    }
}

#[test]
fn replay_reports_both_allocators_and_follows_the_settings() {
    let (folder, file) = (tempfile::tempdir().unwrap(), fixture("healthy"));
    let report = json(folder.path(), &["replay", &file, "--html", "replay.html"]);
    assert_eq!((&report["backend"], &report["allocations"]), (&"sim".into(), &30.into()));
    assert_eq!(
        (&report["peak_live_bytes"], &report["recorded_peak_reserved_bytes"]),
        (&111_771_648.into(), &115_343_360.into())
    );
    assert!(
        report["peak_reserved_bytes"].as_u64() >= Some(111_771_648)
            && report["pages_moved"].is_u64()
    );
    assert!(report["ns_per_op"].as_f64() > Some(0.0) && folder.path().join("replay.html").exists());
    let text =
        printed(ebbtide(folder.path(), &["replay", &file]).env("EBBTIDE_CONF", "reserve:1GiB"));
    assert!(
        text.lines().any(|line| line.contains("ebbtide reserves") && line.contains("1 GiB")),
        "{text}"
    );
}

#[test]
fn replay_makes_the_passes_asked_for() {
    let (folder, file) = (tempfile::tempdir().unwrap(), fixture("healthy"));
    let replay = |passes| json(folder.path(), &["replay", &file, "--passes", passes]);
    let (once, often) = (replay("1"), replay("5"));
    assert_eq!((&once["passes"], &often["passes"]), (&1.into(), &5.into()));
    assert_eq!(once["settled_peak_reserved_bytes"], often["peak_reserved_bytes"]);
    assert!(once["last_pass_driver_calls"].as_u64() > Some(0));
    assert_eq!(often["last_pass_driver_calls"], 0);

    let none = ebbtide(folder.path(), &["replay", &file, "--passes", "0"]).output().unwrap();
    assert_eq!(none.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&none.stderr).contains("--passes"));
}

#[test]
fn a_warning_reaches_the_text_the_json_and_the_page() {
    for subcommand in ["inspect", "replay"] {
        let (folder, file) = (tempfile::tempdir().unwrap(), fixture("runs/state_only"));
        let arguments = [subcommand, &file, "--json", "a.json", "--html", "a.html"];
        let text = printed(&mut ebbtide(folder.path(), &arguments));
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
        let report: Value = serde_json::from_str(&read("a.json")).unwrap();
        assert!(report["warnings"][0].as_str().unwrap().starts_with("No history"), "{report}");
        assert!(text.contains("Warning: No history"), "{text}");
        assert!(read("a.html").contains("<b>Warning.</b> No history"));
    }
}

#[test]
fn bad_files_and_paths_exit_with_status_2_name_the_cause_and_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let whole = std::fs::read(fixture("healthy")).unwrap();
    for (name, contents) in [
        ("good", &whole[..]),
        ("cut", &whole[..900]),
        ("text", b"hello"),
        ("code", b"\x80\x02cbuiltins\nprint\n)R."),
    ] {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }
    for (arguments, cause) in [
        (&["cut", "--json", "good"][..], "cut off"),
        (&["text"], "not a memory snapshot"),
        (&["code"], "would run code"),
        (&["absent"], "No such file"),
        (&["good", "--html", "good"], "already an input"),
        (&["good", "--json", "-", "--html", "-"], "another output"),
        (&["good", "--json", "absent/a.json"], "cannot write"),
    ] {
        for subcommand in ["inspect", "replay"] {
            let output = ebbtide(folder.path(), &[subcommand]).args(arguments).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(2) && message.contains(cause),
                "{subcommand} {arguments:?}: {message}"
            );
        }
    }
    assert_eq!(std::fs::read(folder.path().join("good")).unwrap(), whole);
}

#[test]
fn a_file_too_large_for_the_address_space_exits_with_status_2() {
    // A pickle of strings of 127 bytes, with no end.
    let script = r#"ulimit -v 200000
        (printf '\200\004'; yes "$(printf '\214\177%0126d' 0)") | "$0" inspect -"#;
    let output =
        Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_ebbtide")]).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains("ulimit -v"), "{message}");
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command =
        ebbtide(Path::new("."), &["inspect", &fixture("with_stacks"), "--perfetto", "-"]);
    printed(command.stdout(Stdio::from(writer)));
}
