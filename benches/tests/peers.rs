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
    let (output, report) = report(&["--workloads", "traces,streams,threads", TRACE]);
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
fn a_workload_that_does_not_fit_fails_the_run_but_not_the_other_workloads() {
    let (output, report) =
        report(&["--workloads", "traces,streams", "traces/llama8b_serve.pickle.gz"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(
        report["workloads"][0]["results"]["ebbtide"]["error"].as_str().unwrap().contains("memory")
    );
    assert!(report["allocators"][0]["traces"].is_null());
    assert_eq!(report["workloads"][1]["results"]["ebbtide"]["warm_passes"], 3);
}

#[test]
fn bad_input_is_named() {
    for (arguments, cause) in [
        (&["--allocators", "ebbtide", "Cargo.toml"][..], "Cargo.toml"),
        (&["--allocators", "ebbtide", "src"], "no .pickle"),
        (&["--allocators", "ebbtide", "--json", "absent/report.json"], "absent/report.json"),
        (&["--allocators", "rmm-pool"], "needs the cuda backend"),
    ] {
        let output = peers(arguments);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
