//! The benchmark command, with ebbtide alone on the simulator.

use std::process::{Command, Output};

use serde_json::Value;

const TRACE: &str = "traces/resnet50_batches.pickle.gz";

fn peers(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_peers"));
    command.args(["--backend", "sim", "--first-passes", "1", "--warm-ms", "0"]).args(arguments);
    command.env("EBBTIDE_CONF", "limit:9GiB").output().unwrap()
}

fn report(arguments: &[&str]) -> (Output, Value) {
    let folder = tempfile::tempdir().unwrap();
    let json = folder.path().join("report.json");
    let output = peers(
        &[&["--allocators", "ebbtide", "--json", json.to_str().unwrap()], arguments].concat(),
    );
    let text = std::fs::read(&json).unwrap_or_else(|_| panic!("no report: {output:?}"));
    (output, serde_json::from_slice(&text).unwrap())
}

#[test]
fn a_trace_and_the_generated_workloads_are_reported() {
    let (output, report) =
        report(&["--workloads", "traces,streams,threads", "--passes", "2", TRACE]);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(report["version"], 1);
    let workloads = report["workloads"].as_array().unwrap();
    let names: Vec<_> =
        workloads.iter().map(|workload| workload["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["resnet50_batches", "4_streams", "hand_over", "8_threads"]);

    assert_eq!(workloads[0]["peak_live_bytes"], 8_273_539_508_u64);
    let ratio = workloads[0]["results"]["ebbtide"]["peak_reserved_bytes"].as_f64().unwrap()
        / 8_273_539_508.0;
    assert!(ratio >= 1.0);
    assert!(
        (report["allocators"][0]["traces"]["reserved_over_live_worst"].as_f64().unwrap() - ratio)
            .abs()
            < 1e-9
    );
    assert!(String::from_utf8_lossy(&output.stdout).contains(&format!("{ratio:.3} |")));
}

#[test]
fn the_c_interface_reserves_what_the_rust_one_does() {
    let (output, report) =
        report(&["--allocators", "ebbtide-c", "--workloads", "streams", "--passes", "1"]);
    assert!(output.status.success(), "{output:?}");
    let [turns, hand_over] = [0, 1].map(|index| &report["workloads"][index]);
    for key in ["peak_reserved_bytes", "end_reserved_bytes"] {
        assert!(turns["results"]["ebbtide"][key].as_u64() > turns["peak_live_bytes"].as_u64());
        assert_eq!(turns["results"]["ebbtide-c"][key], turns["results"]["ebbtide"][key]);
    }
    let reserved = hand_over["results"]["ebbtide-c"]["peak_reserved_bytes"].as_u64();
    assert!(reserved > hand_over["peak_live_bytes"].as_u64());
}

#[test]
fn the_settled_peak_is_read_after_the_passes_asked_for_and_heads_the_report() {
    // With no warm time there are four passes, unless more are asked for.
    for (passes, equal_peak) in [(1, "peak_reserved_bytes"), (6, "warm_peak_reserved_bytes")] {
        let (output, report) = report(&[
            "--workloads",
            "streams",
            "--only",
            "hand_over",
            "--passes",
            &passes.to_string(),
        ]);
        let [hand_over] = &report["workloads"].as_array().unwrap()[..] else { panic!("{report}") };
        let figures = &hand_over["results"]["ebbtide"];
        assert_eq!(figures["settled_passes"], passes);
        assert_eq!(figures["settled_peak_reserved_bytes"], figures[equal_peak]);

        let ratio =
            figures[equal_peak].as_f64().unwrap() / hand_over["peak_live_bytes"].as_f64().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let headline = text.lines().find(|line| line.starts_with("| hand_over")).unwrap();
        assert!(headline.ends_with(&format!("{ratio:.3} |")), "{text}");
    }
}

#[test]
fn a_workload_that_does_not_fit_fails_the_run_but_not_the_other_workloads() {
    let (output, report) =
        report(&["--workloads", "traces,streams", "traces/llama8b_serve.pickle.gz"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(
        report["workloads"][0]["results"]["ebbtide"]["error"].as_str().unwrap().contains("memory")
    );
    assert!(report["allocators"][0]["traces"].is_null());
    assert_eq!(report["workloads"][1]["results"]["ebbtide"]["warm_passes"], 9);
}

#[test]
fn bad_input_is_named() {
    for (arguments, cause) in [
        (&["--allocators", "ebbtide", "Cargo.toml"][..], "Cargo.toml"),
        (&["--allocators", "ebbtide", "src"], "no .pickle"),
        (&["--allocators", "ebbtide", "--json", "absent/report.json"], "absent/report.json"),
        (
            &["--allocators", "ebbtide", "--workloads", "streams", "--only", "absent"],
            "named absent",
        ),
        (&["--allocators", "rmm-pool"], "needs the cuda backend"),
    ] {
        let output = peers(arguments);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
