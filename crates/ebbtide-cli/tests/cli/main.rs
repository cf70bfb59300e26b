//! The `ebbtide` command, run as a user would.

mod all_reduce;
mod compare;
mod launchers;
#[cfg(feature = "mpi")]
mod mpirun;
mod settings;

use std::process::{Command, Output};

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
