//! The account and the budget.

use ebbtide::cuda::{self, Library};
use ebbtide::cudarc::cublas::CudaBlas;
use ebbtide::cudarc::nvrtc;
use ebbtide::{Account, AccountBasis, BackendKind, Reduce, Runtime};

use crate::interop::square_gemm;
use crate::processes::in_processes;
use crate::{MIB, Outcome, nvml, on_gpu};

/// `measured` is NVML's figure for this process at the same moment.
fn assert_adds_up(account: &Account, measured: u64) {
    let sum: u64 = account.lines.iter().map(|line| line.bytes).sum();
    assert_eq!([sum, account.process_bytes], [measured; 2], "\n{account}");
}

#[test]
fn without_a_gpu_the_account_is_the_allocators_three_exact_lines() -> Outcome {
    for backend in [BackendKind::Host, BackendKind::Sim] {
        let runtime = Runtime::builder().backend(backend).open()?;
        let (first, second) = (runtime.stream()?, runtime.stream()?);
        let _live = first.alloc::<u8>(3 << 20)?;
        let mut pending = first.alloc::<u8>(5 << 20)?;
        let _gate = second.hold()?;
        second.fill(&mut pending, 1)?;
        drop(pending);

        let account = runtime.charge("a library", || runtime.account())?;
        assert_eq!(account.basis, AccountBasis::Allocator);
        assert_eq!((account.bytes("live"), account.bytes("pending")), (3 * MIB, 5 * MIB));
        assert_eq!(account.process_bytes, runtime.stats().reserved_bytes);
        assert!(account.lines.len() == 3 && account.lines.iter().all(|line| line.exact));
    }
    Ok(())
}

#[test]
fn a_cache_of_the_budgets_size_leaves_room_for_the_largest_batch_and_no_more() -> Outcome {
    for limit in ["256MiB", "257MiB"] {
        let builder = Runtime::builder().backend(BackendKind::Sim);
        let runtime = builder.limit(limit).open()?;
        let stream = runtime.stream()?;
        let _weights = stream.alloc::<u8>(96 << 20)?;
        runtime.reset_peaks();
        drop(stream.alloc::<u8>(32 << 20)?);

        let budget = runtime.budget()?;
        assert_eq!((budget.bytes, budget.transient_bytes), (128 * MIB, 32 * MIB));
        let _cache = stream.alloc::<u8>(budget.bytes as usize)?;
        let _batch = stream.alloc::<u8>(32 << 20)?;
        assert_eq!(runtime.budget()?.available_bytes, 0);
    }
    Ok(())
}

#[test]
fn the_budget_leaves_the_headroom_free() -> Outcome {
    let builder = Runtime::builder().backend(BackendKind::Sim);
    let headroom = builder.clone().open()?.account()?.device_free_bytes - 512 * MIB;
    let runtime = builder.set("headroom", &headroom.to_string()).open()?;
    let _cache = runtime.stream()?.alloc::<u8>(runtime.budget()?.bytes as usize)?;
    assert_eq!(runtime.account()?.device_free_bytes, headroom);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn under_two_percent_is_unattributed_and_a_neighbour_moves_no_line() -> Outcome {
    const SIDE: usize = 1024;
    const MODULE: &str = "__device__ char table[32 << 20];
        extern \"C\" __global__ void look_up(int *i) { *i = ++table[*i]; }";

    in_processes(2, &[], |process| {
        cuda::load(Library::Cublas)?;
        cuda::load(Library::Nvrtc)?;
        let runtime = on_gpu().open()?;
        let stream = runtime.stream()?;
        let (context, module) = (runtime.cuda_context()?, nvrtc::compile_ptx(MODULE)?);
        let _kernel = runtime
            .charge("loaded modules", || context.load_module(module)?.load_function("look_up"))?;
        let (x, mut y) = (stream.upload(&vec![1.0; SIDE * SIDE])?, stream.alloc(SIDE * SIDE)?);
        let _blas = runtime.charge("cuBLAS", || -> Outcome<_> {
            let blas = CudaBlas::new(stream.cuda_stream()?.clone())?;
            square_gemm(&blas, SIDE, &x, &x, &mut y)?;
            Ok(blas)
        })?;
        let _pooled = stream.cuda_stream()?.alloc_zeros::<u8>(1 << 20)?;

        // No warm-up: NCCL takes much of its memory in the first collective.
        let comm = process.join(&runtime, "id")?;
        comm.all_reduce(&stream, &mut y, Reduce::Sum)?.wait(&stream)?;
        let gathered = stream.alloc(2 * x.len())?;
        comm.all_gather(&stream, &x, gathered)?.wait(&stream)?;
        let (graph, ()) = stream.capture(&runtime.graph_pool(), || {
            comm.all_reduce(&stream, &mut y, Reduce::Sum)?.wait(&stream).map(drop)
        })?;
        graph.launch(&stream)?;
        assert_eq!(stream.read(&y)?[0], 4.0 * SIDE as f32);

        process.meet("ready")?;
        let (before, measured_before) = (runtime.account()?, nvml::own_bytes()?);
        eprintln!("{before}");
        process.meet("measured")?;
        let _taken = (process.rank == 1).then(|| stream.alloc::<u8>(2 << 30)).transpose()?;
        process.meet("taken")?;
        let (after, measured_after) = (runtime.account()?, nvml::own_bytes()?);
        process.meet("measured again")?;

        assert_eq!(before.basis, AccountBasis::PerProcess);
        assert_adds_up(&before, measured_before);
        assert_adds_up(&after, measured_after);
        for name in ["live", "CUDA context", "loaded modules", "cuBLAS", "NCCL", "driver's pool"] {
            assert!(before.bytes(name) > 0, "nothing is charged to {name}");
        }
        assert!(before.bytes("unattributed") * 50 < before.process_bytes);
        assert!(after.bytes("unattributed") * 50 < before.process_bytes, "\n{after}");
        if process.rank == 0 {
            assert_eq!(after.lines, before.lines);
            // Other tests come and go on this GPU, so only the neighbour's share is certain.
            assert!(after.others_bytes >= before.process_bytes + 2048 * MIB, "\n{after}");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn without_nvml_the_account_says_that_it_is_device_wide() -> Outcome {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("libnvidia-ml.so.1"), "not a library")?;
    in_processes(1, &[("EBBTIDE_LIBRARY_PATH", folder.path().as_ref())], |_| {
        let (runtime, second) = (on_gpu().open()?, on_gpu().open()?);
        let _ours = runtime.stream()?.alloc::<u8>(64 << 20)?;
        let _theirs = second.stream()?.alloc::<u8>(128 << 20)?;
        let account = runtime.account()?;
        assert!(matches!(account.basis, AccountBasis::DeviceWide(_)), "\n{account}");
        assert_eq!(account.bytes("live"), 64 * MIB);
        assert_eq!(account.bytes("other runtimes"), second.stats().reserved_bytes);
        Ok(())
    })
}
