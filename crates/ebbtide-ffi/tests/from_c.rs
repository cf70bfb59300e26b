//! Compiles a C program against the header and the shared library, and runs it.

use std::env;
use std::process::Command;

use ebbtide_trace::Recording;

fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_c_program_uses_every_function() {
    let test = env::current_exe().unwrap();
    let libraries = test.parent().unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("from_c");
    succeed(
        Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .args([
                "-std=c99",
                "-pedantic",
                "-Wall",
                "-Wextra",
                "-Werror",
                "-pthread",
                "-Iinclude",
                "tests/from_c.c",
            ])
            .arg("-L")
            .arg(libraries)
            .args(["-lebbtide_ffi", "-o"])
            .arg(&program),
    );
    succeed(
        Command::new(&program)
            .arg(scratch.path())
            .env("LD_LIBRARY_PATH", libraries)
            .env_remove("EBBTIDE_CONF"),
    );

    let trace =
        Recording::open(scratch.path().join("snapshot.pickle")).unwrap().trace(None).unwrap();
    assert_eq!((trace.allocations, trace.peak_live_bytes), (2, 3000));
}
