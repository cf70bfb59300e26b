//! Under a real `mpirun`, through the project's own script.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use crate::{BINARY, TINY, assert_nccl_used, column, ebbtide, json, refused, stderr, transports};

fn mpirun(ranks: usize, arguments: &str) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../launch/mpirun.sh"));
    command.arg(ranks.to_string()).args(arguments.split_whitespace());
    command.env("EBBTIDE", BINARY).env_remove("EBBTIDE_CONF").env_remove("HOSTS");
    command
}

#[test]
fn two_jobs_at_once_give_the_same_bits_as_threads() {
    std::thread::scope(|scope| {
        for ranks in [2, 4] {
            scope.spawn(move || {
                let over_mpi = json(&mut mpirun(ranks, TINY));
                let threads = json(&mut ebbtide(&format!("{TINY} --ranks {ranks}")));
                assert_eq!(column(&over_mpi["modes"], "wrong"), [0; 9]);
                assert_eq!(
                    column(&over_mpi["modes"], "checksum"),
                    column(&threads["modes"], "checksum")
                );
                let mut processes = column(&over_mpi["placements"], "pid");
                processes.dedup();
                assert_eq!(processes.len(), ranks);
            });
        }
    });
}

#[test]
fn messages_too_large_to_send_at_once_arrive() {
    let report = json(&mut mpirun(3, "all-reduce --backend host -b 9M -e 9M -n 1 -w 0 -d int64"));
    assert_eq!(report["rows"][0]["in_place"]["wrong"], 0);
}

#[test]
fn ranks_that_contradict_the_launcher_are_refused() {
    refused(
        &mut mpirun(2, "compare --backend host --ranks 4"),
        "started 2 processes, but --ranks says 4",
    );
}

#[test]
fn one_ranks_failure_ends_the_job() {
    refused(
        &mut mpirun(2, &format!("{TINY} --json absent/out.json")),
        "cannot write absent/out.json",
    );
}

/// Sends rank 1 a signal in the middle of a benchmark that would run for hours.
fn signal_rank_one(signal: &str, launch: &str, settings: &str) -> Output {
    let mut command = mpirun(2, &format!("all-reduce {launch} -b 1M -e 1M -n 1000000 -w 1000000"));
    let mut job = command
        .env("EBBTIDE_CONF", settings)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.contains("Rank  1")).expect("the ranks start");
    std::thread::sleep(std::time::Duration::from_secs(1));
    let pid = line.rsplit(' ').next().unwrap();
    assert!(
        Command::new("sh").args(["-c", "kill -s $0 $1", signal, pid]).status().unwrap().success()
    );
    job.wait_with_output().unwrap()
}

#[track_caller]
fn assert_names_the_collective(output: &Output) {
    let message = stderr(output);
    assert!(!output.status.success() && message.contains("rank 0 of 2: all-reduce #"), "{message}");
}

#[test]
fn killing_one_rank_ends_the_other_with_the_collectives_name() {
    assert_names_the_collective(&signal_rank_one("KILL", "--backend host", ""));
}

#[test]
fn a_frozen_rank_ends_the_other_at_the_deadline() {
    assert_names_the_collective(&signal_rank_one("STOP", "--backend host", "deadline:3s"));
}

#[test]
#[ignore = "needs a GPU"]
fn killing_one_nccl_rank_ends_the_other_with_the_collectives_name() {
    for transport in transports() {
        let launch = format!("--backend cuda --share-gpu --transport {transport}");
        assert_names_the_collective(&signal_rank_one("KILL", &launch, ""));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_share_a_gpu_use_the_transport_asked_for() {
    for transport in transports() {
        let arguments = "all-reduce -b 1M -e 1M -n 2 --backend cuda --share-gpu --transport";
        let mut command = mpirun(2, &format!("{arguments} {transport}"));
        assert_nccl_used(transport, command.env("CUDA_VISIBLE_DEVICES", "0"));
    }
}
