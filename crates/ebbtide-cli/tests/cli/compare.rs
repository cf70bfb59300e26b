use std::fs;

use serde_json::json;

use crate::{TINY, column, ebbtide, has_windows, json, refused, stderr, succeeds};

#[test]
fn the_json_has_its_version_and_every_promised_field() {
    let report = json(ebbtide(TINY).args(["--modes", "overlap,leaky-inplace"]));
    let head =
        ["version", "backend", "ranks", "buffer_bytes", "collectives"].map(|key| &report[key]);
    assert_eq!(json!(head), json!([1, "host", 2, 20 * 128 * 2, 2]));
    assert_eq!(column(&report["modes"], "name"), ["overlap", "leaky-inplace"]);
    assert_eq!(column(&report["modes"], "wrong"), [0, 0]);
    let leaky = &report["modes"][1];
    let bytes = |key: &str| leaky[key].as_u64().unwrap();
    assert_eq!(bytes("peak_live_bytes") - bytes("resident_bytes"), 2 * 20 * 128 * 2);
    assert!(bytes("peak_reserved_bytes") >= bytes("peak_live_bytes") && leaky["step_ms"].is_f64());
}

#[test]
fn the_table_labels_imitations_and_simulations() {
    let table =
        succeeds(&mut ebbtide("compare --backend sim --model llama-3.1-405b --ranks 8 --layers 2"));
    for words in
        ["llama-3.1-405b, 8 ranks, 32,768 tokens", "█", "record-stream: imitates", "Simulated"]
    {
        assert!(table.contains(words), "{words}: {table}");
    }
}

#[test]
fn a_config_and_a_log_saved_on_windows_shape_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let config = "\u{feff}{\"hidden_size\": 16, \"intermediate_size\": 32,\r\n\
        \"num_hidden_layers\": 3, \"num_attention_heads\": 2}\r\n";
    fs::write(folder.path().join("config.json"), config).unwrap();
    fs::write(
        folder.path().join("log.csv"),
        "\u{feff}Monday\r\n\r\nid;Prompt Tokens\r\n1;9\r\n2;33\r\n",
    )
    .unwrap();
    let mut command = ebbtide(
        "compare --backend host --model config.json --requests log.csv --modes reduce-scatter",
    );
    let report = json(command.current_dir(&folder));
    assert_eq!(
        json!([report["tokens"], report["collectives"], report["buffer_bytes"]]),
        json!([[9, 33], 6, 33 * 16 * 2])
    );
    refused(command.args(["--steps", "3"]), "holds only 2 requests");
}

fn check_modes_on_request(backend: &str, modes: &[&str]) {
    let config = tempfile::NamedTempFile::new().unwrap();
    let mixture = r#"{"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_local_experts": 6, "num_experts_per_tok": 2}"#;
    fs::write(&config, mixture).unwrap();
    for flags in ["--ranks 2", "--ranks 4", "--ranks 2 --graph"] {
        let names = modes.join(",");
        let line =
            format!("compare {backend} {flags} --workload block --tokens 37 --modes {names}");
        let report = json(ebbtide(&line).arg("--model").arg(config.path()));
        assert_eq!(column(&report["modes"], "name"), modes);
        assert_eq!(column(&report["modes"], "wrong"), vec![0; modes.len()]);
    }
}

#[test]
fn windows_and_expert_parallelism_run_when_named() {
    check_modes_on_request("--backend host", &["window", "expert-parallel"]);
}

#[test]
#[ignore = "needs a GPU"]
fn windows_and_expert_parallelism_run_when_named_on_a_gpu() {
    let backend = "--backend cuda --share-gpu";
    if has_windows() {
        return check_modes_on_request(backend, &["window", "expert-parallel"]);
    }
    check_modes_on_request(backend, &["expert-parallel"]);
    refused(&mut ebbtide(&format!("compare {backend} --model small --modes window")), "2.29.7");
}

#[test]
fn bad_arguments_exit_2_and_name_the_cause() {
    for (arguments, cause) in [
        ("--ranks 3", "3 ranks do not divide the hidden size"),
        ("--ranks 16 --workload block", "do not divide the attention heads"),
        ("--ranks 0", "--ranks must be from 1"),
        ("--tokens 0", "tokens, not 0"),
        ("--tokens 18446744073709551615", "tokens, not 18446744073709551615"),
        ("--layers 0", "the number of layers"),
        ("--steps 0", "--steps"),
        ("--modes inplace,fast", "unknown mode \"fast\"; choose from inplace"),
        ("--modes driver-pool", "needs the cuda backend"),
        ("--modes same-stream --graph", "do not run in a graph"),
        ("--modes expert-parallel --workload block", "a layer with routed experts"),
        ("--modes expert-parallel --model mixtral-8x7b", "needs the block workload"),
        ("--dtype f64", "unknown type"),
        ("--model llama", "llama-3.1-8b"),
        ("--model Cargo.toml", "Cargo.toml: not JSON"),
        ("--requests absent.csv", "absent.csv: No such file"),
        ("--json absent/out.json", "cannot write absent/out.json"),
        ("--html src", "cannot write src"),
    ] {
        refused(&mut ebbtide(&format!("compare --backend host {arguments}")), cause);
    }
}

#[test]
fn a_failed_run_leaves_the_old_file_and_says_why() {
    let old = tempfile::NamedTempFile::new().unwrap();
    fs::write(&old, "old").unwrap();
    let mut command = ebbtide("compare --backend sim --json");
    let output = command.arg(old.path()).env("EBBTIDE_CONF", "limit:1G").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("out of memory"), "{}", stderr(&output));
    assert_eq!(fs::read_to_string(&old).unwrap(), "old");
}

#[test]
fn a_closed_pipe_is_no_error() {
    for arguments in [TINY, "config", "all-reduce --backend host -b 8 -e 8"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = ebbtide(arguments).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), stderr(&output)), (Some(0), String::new()));
    }
}

#[test]
fn the_page_names_each_mode_and_keeps_a_files_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 2}"#;
    fs::write(folder.path().join("<blink>.json"), config).unwrap();
    let mut command = ebbtide("compare --backend sim --model <blink>.json --html -");
    let page = succeeds(command.current_dir(&folder));
    assert!(page.contains("record-stream") && page.contains("&lt;blink"));
    assert!(!page.contains("<blink>"));
}
