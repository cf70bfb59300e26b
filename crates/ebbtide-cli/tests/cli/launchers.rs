//! A launcher that cannot be served is an error, never a silent world of one.

use std::process::Command;

use crate::{TINY, assert_nccl_used, column, ebbtide, json, refused, succeeds, transports};

#[test]
fn torchrun_is_refused() {
    refused(
        ebbtide(TINY).envs([("RANK", "0"), ("WORLD_SIZE", "2")]),
        "torchrun started 2 processes",
    );
}

#[test]
fn a_launcher_of_another_mpi_or_a_build_without_mpi_is_refused() {
    let cause = if cfg!(feature = "mpi") { "but MPI sees 1" } else { "--features mpi" };
    refused(ebbtide(TINY).envs([("PMI_RANK", "1"), ("PMI_SIZE", "2")]), cause);
}

#[test]
fn a_single_task_may_start_its_own_ranks() {
    let task = [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "1")];
    assert_eq!(json(ebbtide(TINY).envs(task))["ranks"], 1);
    assert_eq!(json(ebbtide(TINY).args(["--ranks", "4"]).envs(task))["ranks"], 4);
}

#[test]
fn a_stray_rank_variable_is_refused() {
    refused(ebbtide(TINY).env("EBBTIDE_RANK", "0/2"), "unset it");
}

#[test]
fn a_transport_is_only_for_ranks_that_share_a_gpu() {
    for transport in ["p2p", "sockets"] {
        refused(ebbtide(TINY).args(["--transport", transport]), "needs --share-gpu");
    }
    refused(ebbtide(TINY).args(["--transport", "nvlink"]), "use auto, p2p or sockets");
    for arguments in [TINY, "all-reduce --backend host -b 8 -e 8"] {
        let report = json(ebbtide(arguments).args(["--share-gpu", "--transport", "p2p"]));
        assert_eq!(report.get("transport"), Some(&serde_json::Value::Null));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn self_started_ranks_share_a_gpu_only_when_asked() {
    let mut command = ebbtide("compare --backend cuda --ranks 2 --layers 1 --tokens 64");
    refused(command.env("CUDA_VISIBLE_DEVICES", "0"), "--share-gpu");
    let report = json(command.arg("--share-gpu"));
    assert_eq!(column(&report["modes"], "wrong"), [0; 10]);
    assert_eq!(report["transport"], transports()[0]);
}

#[test]
#[ignore = "needs a GPU"]
fn each_transport_is_the_one_that_nccl_uses_and_the_output_names() {
    for transport in transports() {
        let run = |arguments: &str| {
            let launch = "--backend cuda --ranks 2 --share-gpu --transport";
            let mut command = ebbtide(&format!("{arguments} {launch} {transport}"));
            command.env("CUDA_VISIBLE_DEVICES", "0");
            command
        };
        assert_nccl_used(transport, &mut run("all-reduce -b 1M -e 1M -n 2"));
        let table = succeeds(&mut run("compare --layers 1 --tokens 64 --modes overlap --graph"));
        assert!(table.contains(&format!("NCCL's {transport} transport")), "{table}");
        let survey = succeeds(&mut run("doctor"));
        assert!(survey.contains(&format!("transport: {transport}")), "{survey}");
    }
    if !transports().contains(&"p2p") {
        let mut command = ebbtide("doctor --ranks 2 --share-gpu --transport p2p");
        refused(&mut command, "needs NCCL 2.30.3");
    }
}

#[test]
fn a_broken_driver_is_an_error_and_no_reason_to_use_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libcuda.so.1"), "not a library").unwrap();
    let mut command = ebbtide("all-reduce -b 8 -e 8");
    let output = command.env("EBBTIDE_LIBRARY_PATH", folder.path()).output().unwrap();
    assert!(!output.status.success() && crate::stderr(&output).contains("libcuda.so.1"));
    succeeds(command.args(["--backend", "host"]));
}

#[test]
fn the_script_sends_other_nodes_what_finds_libraries_and_tunes_the_network() {
    let folder = tempfile::tempdir().unwrap();
    let mpirun = folder.path().join("mpirun");
    // Prints its arguments, after the words that the script looks for in its version.
    let write = r#"printf '#!/bin/sh\necho Open MPI "$@"\n' >"$0" && chmod +x "$0""#;
    succeeds(Command::new("sh").args(["-c", write]).arg(&mpirun));
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let sent = "NCCL_DEBUG CUDA_HOME CUDA_PATH CUDA_VISIBLE_DEVICES FI_PROVIDER UCX_TLS PYTHONPATH \
        VIRTUAL_ENV CONDA_PREFIX";
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../launch/mpirun.sh"));
    script.args(["2", "doctor"]).env("EBBTIDE", crate::BINARY).env("PATH", path);
    let arguments = succeeds(script.envs(sent.split(' ').chain(["OTHER"]).map(|name| (name, "1"))));
    for name in sent.split(' ').chain(["PATH"]) {
        assert!(arguments.contains(&format!("-x {name} ")), "{name}: {arguments}");
    }
    assert!(!arguments.contains("OTHER"), "{arguments}");
}
