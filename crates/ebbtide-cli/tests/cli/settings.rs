use std::process::Command;

use crate::{BINARY, TINY, ebbtide, refused, stderr, succeeds};

#[test]
fn config_shows_each_value_and_its_source() {
    let table = succeeds(ebbtide("config").env("EBBTIDE_CONF", "limit:2G"));
    let line = |key| table.lines().find(|line| line.starts_with(key)).unwrap();
    assert!(line("limit").contains("2GiB") && line("limit").contains("EBBTIDE_CONF"), "{table}");
    assert!(line("deadline").contains("default"), "{table}");
}

#[test]
fn a_misspelt_key_exits_2_with_the_right_one() {
    for arguments in ["config", "doctor", TINY] {
        refused(ebbtide(arguments).env("EBBTIDE_CONF", "limt:2G"), "`limit`");
    }
}

#[test]
fn a_misspelt_variable_gets_one_warning() {
    for arguments in ["config", TINY] {
        let warnings =
            stderr(&ebbtide(arguments).env("EBBTIDE_CONFIG", "limit:2G").output().unwrap());
        assert_eq!(warnings.matches("EBBTIDE_CONFIG").count(), 1, "{warnings}");
    }
}

#[test]
fn a_key_of_pytorch_exits_2_and_says_whose_it_is() {
    refused(ebbtide("config").env("EBBTIDE_CONF", "expandable_segments:True"), "PyTorch's");
}

#[test]
fn a_size_with_no_unit_gets_a_warning_in_the_table_and_in_the_log() {
    for arguments in ["config", "doctor --backend host"] {
        let report = succeeds(ebbtide(arguments).env("EBBTIDE_CONF", "headroom:512"));
        assert_eq!(report.matches("add a unit").count(), 1, "{report}");
    }
    let mut opening = ebbtide(TINY);
    opening.env("EBBTIDE_CONF", "headroom:512").env("RUST_LOG", "warn");
    let log = stderr(&opening.output().unwrap());
    assert!(log.contains("add a unit"), "{log}");
}

#[test]
fn doctor_without_a_gpu_says_what_is_missing_and_succeeds() {
    let report = succeeds(ebbtide("doctor").env("CUDA_VISIBLE_DEVICES", ""));
    for words in [
        "GPUs\n  none: ",
        "NCCL",
        "none older than 2.28",
        "launcher: none",
        "pending_budget",
        "passed",
        "backend: host",
        "cached",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
}

/// `ebbtide doctor` on the host, in a shell that limits address space to `kib`.
fn doctor_within(kib: u64, ranks: usize) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit -v {kib} && exec \"$@\""), "sh", BINARY, "doctor"]);
    shell.args(["--backend", "host", "--ranks", &ranks.to_string()]).env_remove("EBBTIDE_CONF");
    shell
}

#[test]
fn ranks_share_a_limited_address_space() {
    for (kib, ranks) in [(16_000_000, 2), (16_000_000, 4), (2_000_000, 1)] {
        let report = succeeds(&mut doctor_within(kib, ranks));
        assert!(report.contains("passed"), "{report}");
    }
}

#[test]
fn too_little_address_space_names_the_limit() {
    let output = doctor_within(250_000, 1).output().unwrap();
    let message = stderr(&output);
    assert!(output.status.code() == Some(1) && message.contains("ulimit -v"), "{message}");
}
