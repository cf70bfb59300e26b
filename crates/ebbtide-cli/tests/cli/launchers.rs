//! A launcher that cannot be served is an error, never a silent world of one.

use crate::{TINY, ebbtide, json, refused};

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
#[ignore = "needs a GPU"]
fn self_started_ranks_share_a_gpu_only_when_asked() {
    let mut command = ebbtide("compare --backend cuda --ranks 2 --layers 1 --tokens 64");
    refused(command.env("CUDA_VISIBLE_DEVICES", "0"), "--share-gpu");
    let report = json(command.arg("--share-gpu"));
    assert_eq!(crate::column(&report["modes"], "wrong"), [0; 10]);
}
