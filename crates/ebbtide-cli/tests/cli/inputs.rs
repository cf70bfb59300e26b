//! Model configs and request logs, from the file to the report.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::{ebbtide, json, refused, succeeds};

const SIZES: &str = r#""hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 16,
    "num_key_value_heads": 4"#;

/// A comparison of a folder whose config has [`SIZES`] and `keys`.
fn compare(keys: &str, arguments: &str) -> (Command, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), format!("{{{SIZES}, {keys}}}")).unwrap();
    let mut command =
        ebbtide(&format!("compare --backend sim --modes inplace --model . {arguments}"));
    command.current_dir(&folder);
    (command, folder)
}

#[test]
fn only_block_runs_the_experts_and_projection_says_so() {
    let keys = r#""intermediate_size": 2048, "num_local_experts": 16, "num_experts_per_tok": 2"#;
    let block = json(&mut compare(keys, "--workload block --tokens 64").0);
    assert_eq!(block["modes"][0]["resident_bytes"].as_u64().unwrap() >> 20, 820);
    assert_eq!(json!([block["model"]["experts"]["count"], block["warnings"]]), json!([16, []]));
    let projection = json(&mut compare(keys, "").0);
    assert!(projection["warnings"][0].as_str().unwrap().contains("num_local_experts"));
}

#[test]
fn only_the_workloads_own_keys_are_required() {
    let report = json(&mut compare(r#""limit": Infinity"#, "").0);
    assert_eq!([&report["model"]["hidden"], &report["model"]["layers"]], [1024, 8]);
    refused(
        &mut compare(r#""limit": 1"#, "--workload block").0,
        "\"intermediate_size\" is missing",
    );
}

#[test]
fn warnings_reach_the_text_the_page_and_the_json() {
    let keys = r#""quantization_config": {"bits": 4}, "torch_dtype": "float32", "<b>experts": 2"#;
    let (mut command, folder) = compare(keys, "--requests log.csv --json a.json --html a.html");
    fs::write(folder.path().join("log.csv"), "Request tokens\n610\n0\n305\n").unwrap();
    let text = succeeds(&mut command);
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let report: serde_json::Value = serde_json::from_str(&read("a.json")).unwrap();
    assert_eq!(report["tokens"], json!([610, 305]));
    for output in [text, read("a.html"), report["warnings"].to_string()] {
        for words in ["quantization_config", "32-bit weights", "skipped 1 row"] {
            assert!(output.contains(words), "{words}: {output}");
        }
    }
    assert!(read("a.html").contains("&lt;b&gt;experts"));
}

#[test]
fn a_config_is_bounded_and_never_overwritten() {
    let (mut command, folder) = compare(r#""a": 1"#, "--json config.json");
    refused(&mut command, "already an input");
    fs::write(folder.path().join("config.json"), " ".repeat((16 << 20) + 1)).unwrap();
    refused(&mut command, "over the limit of 16 MiB");
}
