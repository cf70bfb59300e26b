//! Machines that we do not have: each test builds small libraries that answer as theirs would.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebbtide::cuda::{self, Library};
use ebbtide::{BackendKind, Error, Runtime};
use tempfile::TempDir;

use crate::Outcome;
use crate::processes::in_processes;

const NO_DEVICE: i32 = 100;
const STUB_LIBRARY: i32 = 34;
const INVALID_DEVICE: i32 = 101;

fn build(library: &Path, source: &str) -> Outcome {
    let file = library.with_extension("c");
    fs::create_dir_all(library.parent().ok_or("no folder")?)?;
    fs::write(&file, source)?;
    let status =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, &file]).status();
    Ok(status?.success().then_some(()).ok_or("cc failed")?)
}

/// A folder with a driver for this version of CUDA, whose `cuInit` returns `status`.
fn driver(version: i32, status: i32) -> Outcome<TempDir> {
    let source = format!(
        "int cuInit(unsigned flags) {{ return {status}; }}
         int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}
         int cuGetErrorString(int code, const char **text) {{ *text = \"a fault\"; return 0; }}
         void cuMemCreate(void) {{}}
         void cuStreamGetCaptureInfo_v3(void) {{}}
         void cuStreamWaitValue32_v2(void) {{}}
         #if {version} >= 12080
         void cuEventElapsedTime_v2(void) {{}}
         #endif\n"
    );
    let folder = tempfile::tempdir()?;
    build(&folder.path().join("libcuda.so.1"), &source)?;
    Ok(folder)
}

fn assert_auto_is_the_host(reason: &str) -> Outcome {
    let runtime = Runtime::builder().open()?;
    assert_eq!(runtime.device().backend, BackendKind::Host);
    assert!(runtime.backend_reason().contains(reason), "{}", runtime.backend_reason());
    Ok(())
}

#[test]
fn auto_is_the_host_when_the_driver_sees_no_device() -> Outcome {
    let folder = driver(13000, NO_DEVICE)?;
    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", folder.path().as_ref())], |_| {
        assert_auto_is_the_host("sees no GPU")
    })
}

#[test]
fn auto_is_the_host_with_the_stub_of_any_toolkit() -> Outcome {
    let folder = driver(12040, STUB_LIBRARY)?;
    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", folder.path().as_ref())], |_| {
        assert_auto_is_the_host("stub")
    })
}

#[test]
fn auto_fails_with_a_driver_that_cannot_start() -> Outcome {
    let folder = driver(13000, INVALID_DEVICE)?;
    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", folder.path().as_ref())], |_| {
        let error = Runtime::builder().open().unwrap_err();
        assert!(matches!(error, Error::Driver { code: INVALID_DEVICE, .. }), "{error}");
        Ok(())
    })
}

#[test]
fn auto_fails_with_a_driver_that_is_too_old() -> Outcome {
    let folder = driver(12040, 0)?;
    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", folder.path().as_ref())], |_| {
        let error = Runtime::builder().open().unwrap_err().to_string();
        assert!(error.contains("CUDA 12.8 or later"), "{error}");
        Ok(())
    })
}

#[test]
fn a_library_of_the_drivers_major_version_comes_before_a_newer_one() -> Outcome {
    let folder = driver(12080, 0)?;
    // As pip lays them out, where the newer one's folder sorts first.
    for (wheel, major) in [("cu13", 13), ("cuda_nvrtc", 12)] {
        let source = format!(
            "int nvrtcVersion(int *major, int *minor) {{ *major = {major}; *minor = 0; return 0; }}
             void nvrtcCompileProgram(void) {{}}
             void nvrtcGetCUBIN(void) {{}}\n"
        );
        build(&folder.path().join(format!("nvidia/{wheel}/lib/libnvrtc.so.{major}")), &source)?;
    }
    let path = folder.path().as_os_str();
    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", path), ("PYTHONPATH", path)], |_| {
        let found = cuda::load(Library::Nvrtc)?;
        assert!(found.version.starts_with("12."), "{found:?}");
        Ok(())
    })
}
