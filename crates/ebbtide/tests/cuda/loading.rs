//! Finding libraries and reading the environment, each in a process of its own.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;

use ebbtide::cuda::{self, Library};
use ebbtide::cudarc::nccl;
use ebbtide::{BackendKind, Error, Reduce, Runtime, SettingSource, Settings};

use crate::processes::in_processes;
use crate::{Outcome, on_gpu};

/// The files mapped into this process whose names contain `part`.
fn mapped(part: &str) -> Outcome<BTreeSet<String>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    Ok(files.filter(|file| file.contains(part)).map(str::to_owned).collect())
}

#[test]
fn a_broken_or_wrong_library_is_an_error_that_names_it() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("libcuda.so.1"), "not a library")?;
    let some_library = mapped("/libc.so")?.pop_first().ok_or("no libc")?;
    std::os::unix::fs::symlink(some_library, folder.path().join("libnccl.so.2"))?;

    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", folder.path().as_ref())], |_| {
        let refusal = cuda::load(Library::Nccl).unwrap_err().to_string();
        assert!(refusal.contains("libnccl.so.2") && refusal.contains("some other library"));
        assert!(matches!(cuda::device_count(), Err(Error::MissingLibrary { .. })));
        assert!(matches!(on_gpu().open(), Err(Error::MissingLibrary { .. })));
        assert!(matches!(Runtime::builder().open(), Err(Error::MissingLibrary { .. })));
        Ok(())
    })
}

#[test]
fn a_library_from_a_guessed_folder_is_warned_of_and_one_from_a_named_folder_is_not() -> Outcome {
    let (guessed, named) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let some_library = mapped("/libc.so")?.pop_first().ok_or("no libc")?;
    for (prefix, file) in [(&guessed, "libnccl.so.2"), (&named, "libnvidia-ml.so.1")] {
        fs::create_dir(prefix.path().join("lib"))?;
        std::os::unix::fs::symlink(&some_library, prefix.path().join("lib").join(file))?;
    }
    let bin = guessed.path().join("bin");

    in_processes(1, &[("PATH", bin.as_ref()), ("CUDA_HOME", named.path().as_ref())], |process| {
        let log = process.folder.join("log");
        tracing_subscriber::fmt().with_writer(fs::File::create(&log)?).init();
        let [nccl, _] = [Library::Nccl, Library::Nvml].map(cuda::load);
        let log = fs::read_to_string(log)?;
        // A real NCCL, where the machine has one, is found before any guess.
        assert_eq!(log.contains("lib/libnccl.so.2 from a guessed folder"), nccl.is_err(), "{log}");
        assert!(!log.contains("libnvidia-ml"), "{log}");
        Ok(())
    })
}

#[test]
fn an_operator_overrides_the_program_and_is_warned_of_a_misspelt_variable() -> Outcome {
    let variables = [("EBBTIDE_CONF", "limit:64M"), ("EBBTIDE_CONFIG", "limit:1G")];
    in_processes(1, &variables.map(|(k, v)| (k, OsStr::new(v))), |_| {
        let runtime = Runtime::builder().backend(BackendKind::Host).limit("1GiB").open()?;
        let refused = runtime.stream()?.alloc::<u8>(65 << 20);
        assert!(matches!(refused, Err(Error::OutOfMemory(_))));
        assert_eq!(runtime.settings().entries()[0].source, SettingSource::Environment);
        assert!(Settings::misspelt_variables().concat().contains("\"EBBTIDE_CONFIG\" is ignored"));
        Ok(())
    })
}

/// Point `EBBTIDE_LIBRARY_PATH` at a wheel's `nvidia/nccl/lib`, which has no `libnccl.so`.
#[test]
#[ignore = "needs a GPU"]
fn nccl_loads_only_when_needed_and_cudarc_uses_the_copy_that_was_found() -> Outcome {
    in_processes(1, &[], |process| {
        let runtime = on_gpu().open()?;
        let stream = runtime.stream()?;
        let x = stream.upload(&[3i32; 8])?;
        assert_eq!(mapped("libnccl.so")?, BTreeSet::new());

        let comm = process.join(&runtime, "id")?;
        let y = comm.all_reduce_into(&stream, &x, stream.alloc(8)?, Reduce::Sum)?;
        assert_eq!(stream.read(&y.synchronize()?)?, [3; 8]);

        let found = cuda::load(Library::Nccl)?;
        eprintln!("{found:?}");
        assert_eq!(mapped("libnccl.so")?, [found.path.display().to_string()].into());
        let code = nccl::result::get_nccl_version().map_err(|_| "no version")?;
        assert_eq!(found.version, format!("2.{}.{}", code / 100 % 100, code % 100));
        Ok(())
    })
}
