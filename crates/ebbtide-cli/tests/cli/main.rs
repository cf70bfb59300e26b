//! The `ebbtide` command, run as a user would.

mod all_reduce;
mod compare;
mod inputs;
mod launchers;
#[cfg(feature = "mpi")]
mod mpirun;
mod outputs;
mod settings;

use std::process::{Command, Output};

use ebbtide::cuda::{self, Library};
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_ebbtide");
/// A comparison that is quick in a debug build.
const TINY: &str = "compare --backend host --tokens 20 --layers 1";

/// `arguments` are split at spaces.
fn ebbtide(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split_whitespace()).env_remove("EBBTIDE_CONF");
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command.args(["--json", "-"]))).unwrap()
}

/// Checks for status 2 and a message that holds `cause`.
#[track_caller]
fn refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = stderr(&output);
    assert!(
        output.status.code() == Some(2) && message.contains(cause),
        "{command:?}: {}: {message}",
        output.status
    );
}

/// One field of each element of an array.
fn column(rows: &Value, field: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

fn has_nccl(least: [u32; 3]) -> bool {
    let version = cuda::load(Library::Nccl).unwrap().version;
    version.split('.').map(|part| part.parse::<u32>().unwrap()).ge(least)
}

fn has_windows() -> bool {
    has_nccl([2, 29, 7])
}

/// What ranks that share a GPU can talk over with the NCCL at hand, the default first.
fn transports() -> &'static [&'static str] {
    if has_nccl([2, 30, 3]) { &["p2p", "sockets"] } else { &["sockets"] }
}

/// Runs an `all-reduce`, and checks that both it and NCCL's own log name `transport`.
#[track_caller]
fn assert_nccl_used(transport: &str, command: &mut Command) {
    let log = succeeds(command.env("NCCL_DEBUG", "INFO").env_remove("NCCL_DEBUG_FILE"));
    assert!(log.contains(&format!("NCCL's {transport} transport")), "{log}");
    let used = ["via P2P", "via NET/Socket"].map(|route| log.contains(route));
    assert_eq!(used, [transport == "p2p", transport == "sockets"], "{log}");
}
