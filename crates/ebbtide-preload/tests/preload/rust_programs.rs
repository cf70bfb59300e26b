//! Programs on cudarc itself. Each test runs again in a child process, as the program.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use ebbtide::cudarc::driver::sys::CUresult;
use ebbtide::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DriverError, result};
use ebbtide_interpose::{Current, Gpu};
use ebbtide_trace::{Inspection, Recording};

use crate::harness::{files_in, library, on_stand_in, preloaded, succeeds};

type Outcome = Result<(), Box<dyn std::error::Error>>;

const CHILD: &str = "PRELOAD_TEST_CHILD";
const MIB: usize = 1 << 20;

fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Has `command`, which is this executable, run the present test as the program.
fn run_child(command: &mut Command) {
    let test = thread::current().name().unwrap().to_owned();
    let (report, _) =
        succeeds(command.args(["--exact", "--include-ignored", &test]).env(CHILD, "1"));
    assert!(report.contains("1 passed"), "{report}");
}

fn load_weights(stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>, DriverError> {
    stream.alloc_zeros(40 * MIB)
}

fn grow_cache(stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>, DriverError> {
    stream.alloc_zeros(8 * MIB)
}

/// Needs `limit:64M`.
fn run_out_of_memory() -> Outcome {
    let stream = CudaContext::new(0)?.default_stream();
    let (_weights, mut cache) = (load_weights(&stream)?, Vec::new());
    let error = loop {
        match grow_cache(&stream) {
            Ok(part) => cache.push(part),
            Err(error) => break error,
        }
    };
    assert_eq!((error.0, cache.len()), (CUresult::CUDA_ERROR_OUT_OF_MEMORY, 3));
    Ok(())
}

fn check_snapshots(command: &mut Command, has_lines: bool) -> Outcome {
    let folder = tempfile::tempdir()?;
    run_child(command.env("EBBTIDE_CONF", "limit:64M,snapshots:.").current_dir(&folder));
    let files = files_in(folder.path());
    assert_eq!(files.len(), 2, "{files:?}");
    for (file, (ending, is_held)) in
        files.iter().zip([("exit.pickle", false), ("oom.pickle", true)])
    {
        assert!(file.to_string_lossy().ends_with(ending), "{files:?}");
        let Inspection { devices, .. } = Recording::open(file)?.inspect();
        let sites = &devices[0].sites;
        assert_eq!(sites.len(), 2, "{sites:?}");
        for (site, (function, mib)) in sites.iter().zip([("load_weights", 40), ("grow_cache", 24)])
        {
            assert!(site.site.contains(function), "{sites:?}");
            assert_eq!(site.site.contains("rust_programs.rs:"), has_lines, "{sites:?}");
            assert_eq!(site.bytes_at_peak, mib << 20);
            assert_eq!(site.bytes_at_end, if is_held { mib << 20 } else { 0 });
        }
    }
    Ok(())
}

#[test]
fn snapshots_name_call_sites_by_line_or_else_by_symbol() -> Outcome {
    if is_child() {
        return run_out_of_memory();
    }
    check_snapshots(&mut on_stand_in(env::current_exe()?, ""), true)?;
    let folder = tempfile::tempdir()?;
    let strip = |what: &str, file: PathBuf| {
        let stripped = folder.path().join(file.file_name().unwrap());
        succeeds(Command::new("strip").arg(what).arg(file).arg("-o").arg(&stripped));
        stripped
    };
    let program = strip("--strip-debug", env::current_exe()?);
    check_snapshots(&mut on_stand_in(&program, ""), false)?;
    // Packagers strip libraries, and then none of our own frames has a name.
    let library = strip("--strip-all", library());
    check_snapshots(on_stand_in(program, "").env("LD_PRELOAD", library), false)
}

/// The candle adapter's way in, which the library does not use.
#[test]
fn a_kept_stream_needs_no_event_and_is_ordered_with_the_others() -> Outcome {
    if !is_child() {
        run_child(on_stand_in(env::current_exe()?, "limit:64M").env_remove("LD_PRELOAD"));
        return Ok(());
    }
    let context = CudaContext::new(0)?;
    let (kept, unknown) = (context.new_stream()?, context.new_stream()?);
    let open = |ordinal| Ok(Gpu::builder(ordinal).open()?);
    let gpu = Gpu::get_or_open(0, open)?;
    gpu.keep(&kept, "kept")?;
    let cycle = |stream: &CudaStream| -> Outcome {
        let (current, stream) = (Current::find()?.ok_or("no context")?, stream.cu_stream());
        // SAFETY: the stream is live, and the memory is used between its allocation and its free.
        unsafe {
            let address = current.allocate(48 * MIB, stream, open)?.ok_or("not served")?;
            result::memset_d8_async(address, 0, 48 * MIB, stream)?;
            assert!(gpu.buffer(address).is_some());
            Ok(gpu.free(address, stream)?)
        }
    };
    (0..10).try_for_each(|_| cycle(&kept))?;
    assert_eq!((gpu.runtime().stats().fences, gpu.runtime().snapshot().streams.len()), (0, 1));
    [&unknown, &kept, &unknown].into_iter().try_for_each(|stream| cycle(stream))?;
    assert_eq!(gpu.runtime().stats().inserted_waits, 3);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_limit_gives_an_error_and_a_snapshot() -> Outcome {
    if is_child() {
        return run_out_of_memory();
    }
    check_snapshots(&mut preloaded(env::current_exe()?, ""), true)
}

/// Passes each value along a chain of copies, with the host far ahead of the GPU.
fn relay(stream: &Arc<CudaStream>, first: u32) -> Result<(), DriverError> {
    for value in first..first + 10 {
        let mut data = stream.clone_htod(&vec![value; 2 * MIB])?;
        for _ in 0..200 {
            data = stream.clone_dtod(&data)?;
        }
        let found = stream.clone_dtoh(&data)?;
        stream.synchronize()?;
        assert_eq!(found.iter().find(|&&found| found != value), None, "expected {value}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_threads_on_every_kind_of_stream_keep_their_data() -> Outcome {
    if !is_child() {
        // With no budget, streams are made to wait for each other's blocks.
        for settings in ["limit:1G", "limit:1G,pending_budget:0"] {
            run_child(&mut preloaded(env::current_exe()?, settings));
        }
        return Ok(());
    }
    let context = CudaContext::new(0)?;
    // SAFETY: each slice stays on one stream and one thread.
    unsafe { context.disable_event_tracking() };
    assert_eq!(context.mem_get_info()?.1, 1 << 30);
    let own = [context.default_stream(), context.new_stream()?, context.new_stream()?];
    let streams = own.into_iter().chain((0..20).map(|_| context.per_thread_stream()));
    thread::scope(|scope| {
        for (stream, number) in streams.zip(0..) {
            scope.spawn(move || relay(&stream, 1000 * number).unwrap());
        }
    });
    Ok(())
}
