//! What the library does to a process by being in it.

use std::env;

use crate::harness::{BUILT, files_in, library, on_stand_in, preloaded, succeeds};

#[test]
fn a_process_that_never_uses_cuda_is_unaffected_with_or_without_a_driver() {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("snapshots:{}", folder.path().display());
    let bystander = BUILT.join("bystander");
    for mut program in [preloaded(&bystander, &settings), on_stand_in(&bystander, &settings)] {
        let under_the_library = succeeds(&mut program);
        assert!(under_the_library.0.contains("driver loaded: 0"));
        assert_eq!(under_the_library, succeeds(program.env_remove("LD_PRELOAD")));
    }
    assert_eq!(files_in(folder.path()).len(), 0);
}

#[test]
fn it_works_before_and_after_a_library_that_wraps_malloc_and_the_driver() {
    let (ours, theirs) = (library(), BUILT.join("wrapper.so"));
    for (order, is_wrapped) in [([&ours, &theirs], false), ([&theirs, &ours], true)] {
        let mut program = on_stand_in("linked", "");
        program.arg("trimming").env("LD_PRELOAD", env::join_paths(order).unwrap());
        assert_eq!(succeeds(&mut program).0.contains("wrapped"), is_wrapped);
    }
}

#[test]
fn a_toolkits_stub_does_not_take_the_place_of_the_driver_that_the_program_links() {
    let stubs = tempfile::tempdir().unwrap();
    std::fs::copy(BUILT.join("wrapper.so"), stubs.path().join("libcuda.so")).unwrap();
    let path = env::join_paths([stubs.path(), &BUILT]).unwrap();
    succeeds(on_stand_in("linked", "").arg("trimming").env("LD_LIBRARY_PATH", path));
}
