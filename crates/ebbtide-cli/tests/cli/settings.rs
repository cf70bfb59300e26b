use crate::{TINY, ebbtide, refused, stderr, succeeds};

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
