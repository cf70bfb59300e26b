//! Our buffers in cudarc's own calls, and our calls in the application's captures.

use std::sync::Arc;

use ebbtide::cuda::{self, Library};
use ebbtide::cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use ebbtide::cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use ebbtide::cudarc::driver::result;
use ebbtide::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ebbtide::cudarc::nccl;
use ebbtide::{Buffer, Reduce, Stream};

use crate::processes::in_processes;
use crate::{Outcome, on_gpu};

pub fn square_gemm(
    blas: &CudaBlas,
    side: usize,
    a: &Buffer<f32>,
    b: &Buffer<f32>,
    product: &mut Buffer<f32>,
) -> Outcome {
    let n = side as i32;
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: n,
        n,
        k: n,
        alpha: 1.0,
        lda: n,
        ldb: n,
        beta: 0.0,
        ldc: n,
    };
    assert!([a, b, product].iter().all(|m| m.len() == side * side));
    // SAFETY: all three matrices have the shape in `config`.
    Ok(unsafe { blas.gemm(config, a, b, product) }?)
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_and_views_work_in_cudarcs_cublas_copy_and_nccl_calls() -> Outcome {
    in_processes(1, &[], |_| {
        cuda::load(Library::Cublas)?;
        cuda::load(Library::Nccl)?;
        let runtime = on_gpu().open()?;
        let stream = runtime.stream()?;
        let theirs = runtime.cuda_context()?.new_stream()?;

        let (mut a, mut product) = (stream.alloc::<f32>(4)?, stream.alloc::<f32>(4)?);
        theirs.memcpy_htod(&[1.0, 2.0, 3.0, 4.0], &mut a)?;
        square_gemm(&CudaBlas::new(theirs.clone())?, 2, &a, &a, &mut product)?;
        assert_eq!(stream.read(&product)?, [7.0, 10.0, 15.0, 22.0]);

        let id = nccl::Id::new().map_err(|_| "no id")?;
        let comm = nccl::Comm::from_rank(theirs.clone(), 0, 1, id).map_err(|_| "cannot join")?;
        let (from, mut to) = (product.slice(2..)?, a.slice_mut(..2)?);
        let reduced = comm.all_reduce(&from, &mut to, &nccl::ReduceOp::Sum);
        reduced.map_err(|_| "cannot reduce")?;
        assert_eq!(stream.read(&a)?, [15.0, 22.0, 3.0, 4.0]);
        assert_eq!(theirs.clone_dtoh(&a.slice(1..3)?)?, [22.0, 3.0]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_swap_on_the_legacy_stream_and_beside_a_global_capture() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let (context, mut host) = (runtime.cuda_context()?, runtime.pinned::<u32>(2)?);
        let mut rotate = |stream: &Stream, cache: &mut Buffer<u32>| {
            stream.download_blocks(cache, &mut host, 1, &[(0, 1), (2, 0)])?;
            stream.upload_blocks(&host, cache, 1, &[(1, 2), (0, 1)])
        };
        let (legacy, own) = (runtime.attach(&context.default_stream())?, runtime.stream()?);
        let mut cache = own.upload(&[1u32, 2, 3])?;
        rotate(&legacy, &mut cache)?;
        assert_eq!(own.read(&cache)?, [1, 3, 1]);

        let theirs = context.new_stream()?;
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        rotate(&own, &mut cache)?;
        theirs.end_capture(
            CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
        )?;
        assert_eq!(own.read(&cache)?, [1, 1, 1]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_that_cudarc_queued_keeps_a_dropped_buffers_contents() -> Outcome {
    const LEN: usize = 1 << 20;
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let stream = runtime.stream()?;
        let theirs = runtime.cuda_context()?.new_stream()?;
        let attached = runtime.attach(&theirs)?;
        let mut copy = theirs.alloc_zeros::<u32>(LEN)?;
        let mut source = stream.alloc::<u32>(LEN)?;
        stream.fill(&mut source, 7)?;
        theirs.memcpy_dtod(&source, &mut copy)?; // loads the copy's kernel before the hold
        stream.fill(&mut source, 8)?;

        let gate = attached.hold()?;
        theirs.memcpy_dtod(&source, &mut copy)?;
        drop(source);
        let mut next = stream.alloc::<u32>(LEN)?;
        stream.fill(&mut next, 9)?;
        stream.synchronize()?;
        drop(gate);
        assert!(theirs.clone_dtoh(&copy)?.iter().all(|&value| value == 8));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn weights_that_cudarc_read_on_a_stream_for_each_request_keep_none_of_them() -> Outcome {
    const LEN: usize = 1024;
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let weights = runtime.stream()?.upload(&[7u32; LEN])?;
        let mut requests = Vec::new();
        for _ in 0..100 {
            let theirs = runtime.cuda_context()?.new_stream()?;
            let attached = runtime.attach(&theirs)?;
            let mut answer = attached.alloc::<u32>(LEN)?;
            theirs.memcpy_dtod(&weights, &mut answer)?;
            assert_eq!(attached.read(&answer)?, [7; LEN]);
            requests.push(Arc::downgrade(&theirs));
        }
        let alive = || requests.iter().filter(|stream| stream.strong_count() > 0).count();
        assert!(alive() <= 8, "{} streams have piled up", alive());

        runtime.synchronize()?;
        runtime.trim()?;
        assert_eq!((alive(), runtime.snapshot().streams.len()), (0, 1));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_recorded_stream_is_covered_after_its_handle_has_gone_while_the_application_has_it() -> Outcome
{
    const LEN: usize = 1 << 20;
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let (stream, held) = (runtime.stream()?, runtime.stream()?);
        let theirs = runtime.cuda_context()?.new_stream()?;
        let (mut source, mut copy) = (stream.alloc::<u32>(LEN)?, stream.alloc::<u32>(LEN)?);
        stream.fill(&mut source, 7)?;
        stream.copy(&source, &mut copy)?; // loads the copy's kernel before the hold
        stream.fill(&mut source, 8)?;
        source.record_stream(&runtime.attach(&theirs)?)?;
        // A runtime that had ended the stream with its handle would now see its last fence pass.
        runtime.synchronize()?;
        runtime.trim()?;

        let (from, gate) = (source.address(), held.hold()?);
        theirs.join(held.cuda_stream()?)?;
        theirs.context().bind_to_thread()?;
        // SAFETY: `source` is recorded on that stream, and `copy` is unused until it finishes.
        unsafe { result::memcpy_dtod_async(copy.address(), from, 4 * LEN, theirs.cu_stream()) }?;
        drop(source);
        let mut next = stream.alloc::<u32>(LEN)?;
        assert_ne!(next.address(), from);
        stream.fill(&mut next, 9)?;
        stream.synchronize()?;
        drop(gate);
        theirs.synchronize()?;
        assert!(stream.read(&copy)?.iter().all(|&value| value == 8));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn allocating_and_reducing_are_safe_inside_a_capture_that_cudarc_began() -> Outcome {
    const LEN: usize = 1 << 20;
    in_processes(2, &[], |process| {
        let runtime = on_gpu().open()?;
        let comm = process.join(&runtime, "id")?;
        comm.warm_up()?;
        let theirs = runtime.cuda_context()?.new_stream()?;
        let stream = runtime.attach(&theirs)?;
        let (mut input, mut output) = (stream.alloc::<i32>(LEN)?, stream.alloc::<i32>(LEN)?);

        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        let mut y = stream.alloc::<i32>(LEN)?;
        theirs.memcpy_dtod(&input, &mut y)?;
        let y = comm.all_reduce(&stream, y, Reduce::Sum)?.wait(&stream)?;
        stream.copy(&y, &mut output)?;
        drop(y);
        let graph = theirs.end_capture(CUgraphInstantiate_flags(0))?.ok_or("no graph")?;

        for round in 1..4 {
            runtime.trim()?;
            let mut bystander = stream.alloc::<i32>(LEN)?;
            stream.fill(&mut bystander, -1)?;
            stream.fill(&mut input, round)?;
            graph.launch()?;
            let sum = round * process.world as i32;
            assert!(stream.read(&output)?.iter().all(|&value| value == sum));
            assert!(stream.read(&bystander)?.iter().all(|&value| value == -1));
        }
        Ok(())
    })
}
