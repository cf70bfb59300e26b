//! The global allocator and the collectives on a GPU. The tests share one runtime, so they take
//! turns.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use candle_core::cuda::WrapErr;
use candle_core::{DType, Device, Tensor};
use ebbtide::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ebbtide::cudarc::driver::{CudaContext, CudaStream, result};
use ebbtide::{CommId, Communicator, Reduce, Runtime};
use ebbtide_candle::{Collectives, Error, Result, allocator};

ebbtide_candle::global_allocator!();

const LEN: usize = 4 << 20;

fn take_turn() -> Result<(MutexGuard<'static, ()>, Device, Runtime)> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // NCCL frees the last test's communicator only on an idle GPU, and this one may hold a stream.
    ebbtide::await_teardowns(Duration::from_secs(10));
    let device = Device::new_cuda_with_stream(0)?;
    let runtime = allocator::runtime(&device)?;
    Ok((turn, device, runtime))
}

fn filled(value: f32, device: &Device) -> Result<Tensor> {
    Ok(Tensor::zeros(LEN, DType::F32, device)?.affine(0., value.into())?)
}

fn assert_all(tensor: &Tensor, value: f32) -> Result<()> {
    let values = tensor.to_vec1::<f32>()?;
    assert_eq!(values.iter().find(|&&found| found != value), None, "expected {value}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn tensors_are_counted_and_their_memory_returns() -> Result<()> {
    let (_turn, kept, runtime) = take_turn()?;
    for device in [kept, Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
        let before = runtime.stats().live_bytes;
        let tensor = filled(3., &device)?;
        assert_eq!(runtime.stats().live_bytes - before, 4 * LEN as u64);
        assert_all(&tensor, 3.)?;
        // On a thread that has never used CUDA.
        std::thread::spawn(|| drop(tensor)).join().unwrap();
        assert_eq!(runtime.stats().live_bytes, before);
        runtime.synchronize()?;
        let reserved = runtime.stats().reserved_bytes;
        runtime.trim()?;
        assert!(runtime.stats().reserved_bytes + 4 * LEN as u64 <= reserved);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn threads_on_the_per_thread_stream_never_see_each_others_data() -> Result<()> {
    let (_turn, _, runtime) = take_turn()?;
    let device = Device::new_cuda(0)?;
    let count_from = |first: f32| {
        let mut tensor = filled(first, &device)?;
        for _ in 0..200 {
            tensor = (tensor + 1.)?;
        }
        assert_all(&tensor, first + 200.)
    };
    // Enough threads that some take over the stand-in streams of others.
    std::thread::scope(|scope| {
        for thread in 0..20u8 {
            scope.spawn(move || count_from(1000. * f32::from(thread)).unwrap());
        }
    });
    runtime.check_invariants().unwrap();
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_tensor_is_not_reused_while_a_held_stream_still_reads_it() -> Result<()> {
    let (_turn, other, runtime) = take_turn()?;
    let (kept, unknown) = (Device::new_cuda_with_stream(0)?, Device::new_cuda_with_stream(0)?);
    allocator::runtime(&kept)?;
    // Loading a kernel can wait for the whole GPU, so each device loads it before the hold.
    assert_all(&filled(0., &other)?, 0.)?;
    for device in [kept, unknown] {
        let source = filled(1., &device)?;
        let held = runtime.attach(&device.as_cuda_device()?.cuda_stream())?;
        let gate = held.hold()?;
        let copy = (source + 1.)?;
        let scribbles = (0..8).map(|_| filled(9., &other)).collect::<Result<Vec<_>>>()?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        drop(gate);
        assert_all(&copy, 2.)?;
        scribbles.iter().try_for_each(|scribble| assert_all(scribble, 9.))?;
    }
    Ok(())
}

/// The primary context, without the events by which cudarc orders and rebinds at each drop.
fn untracked_context() -> Result<Arc<CudaContext>> {
    let context = CudaContext::new(0).w()?;
    // SAFETY: no test reads a slice of this context, and each waits before it drops a shared one.
    unsafe { context.disable_event_tracking() };
    Ok(context)
}

fn drains_within(stream: &CudaStream, patience: Duration) -> Result<bool> {
    let (done, began) = (stream.record_event(None).w()?, Instant::now());
    while !done.is_complete() && began.elapsed() < patience {
        std::thread::yield_now();
    }
    Ok(done.is_complete())
}

/// Uses and frees some memory, and says whether the stream got through that work.
fn gets_through(stream: &Arc<CudaStream>) -> Result<bool> {
    drop(stream.alloc_zeros::<f32>(LEN).w()?);
    drains_within(stream, Duration::from_secs(20))
}

/// A hold stands for a receive, whose sender may be waiting for any of the other streams.
#[test]
#[ignore = "needs a GPU"]
fn a_stream_that_is_stuck_holds_up_no_other_however_much_it_frees() -> Result<()> {
    let (_turn, kept, runtime) = take_turn()?;
    let (context, kept) = (untracked_context()?, kept.as_cuda_device()?.cuda_stream());
    let stuck = context.new_stream().w()?;
    assert!(gets_through(&stuck)? && gets_through(&kept)?);
    runtime.synchronize()?;
    runtime.trim()?;
    let waits = runtime.stats().inserted_waits;

    // Over the default `pending_budget`, beyond which a stream of ebbtide's own would wait.
    let mut large = stuck.alloc_zeros::<u8>(256 << 20).w()?;
    let mut scratch = stuck.alloc_zeros::<f32>(1).w()?;
    stuck.synchronize().w()?;
    let gate = runtime.attach(&stuck)?.hold()?;
    stuck.memset_zeros(&mut large).w()?;
    drop(large);
    assert!(gets_through(&kept)?, "the kept stream is held up");
    let mut tried = 0;
    for index in 0..40 {
        // One that shares a hardware queue with the stuck stream is held up on any allocator.
        let other = context.new_stream().w()?;
        other.memset_zeros(&mut scratch).w()?;
        if drains_within(&other, Duration::from_millis(200))? {
            assert!(gets_through(&other)?, "stream {index} is held up");
            tried += 1;
        }
    }
    assert!(tried >= 20, "only {tried} streams could run at all");
    assert_eq!(runtime.stats().inserted_waits, waits);
    drop(gate);
    Ok(context.synchronize().w()?)
}

#[test]
#[ignore = "needs a GPU"]
fn streams_that_come_and_go_do_not_each_leave_a_stand_in() -> Result<()> {
    let (_turn, _, runtime) = take_turn()?;
    let context = untracked_context()?;
    let stand_ins = || {
        let streams = runtime.snapshot().streams;
        streams.iter().filter(|stream| stream.name == "stand-in").count()
    };
    let before = stand_ins();
    for _ in 0..100 {
        assert!(gets_through(&context.new_stream().w()?)?);
    }
    assert!((16..=before.max(16)).contains(&stand_ins()), "{before}, then {}", stand_ins());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_free_under_another_context_returns_the_memory_and_leaves_that_context_current() -> Result<()> {
    let (_turn, _, runtime) = take_turn()?;
    let stream = untracked_context()?.per_thread_stream();
    let before = runtime.stats().live_bytes;
    let slice = stream.alloc_zeros::<f32>(LEN).w()?;
    assert_eq!(runtime.stats().live_bytes - before, 4 * LEN as u64);

    let other = CudaContext::new_non_primary(0, 0).w()?;
    drop(slice);
    assert_eq!(result::ctx::get_current().w()?, Some(other.cu_ctx()));
    assert_eq!(runtime.stats().live_bytes, before, "{:?}", allocator::take_last_failure());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn running_out_of_memory_is_explained_and_the_next_tensor_fits() -> Result<()> {
    let (_turn, device, runtime) = take_turn()?;
    let too_many = runtime.device().total_bytes as usize + 1;
    let error = Tensor::zeros(too_many, DType::U8, &device).unwrap_err();
    assert!(error.to_string().contains("OUT_OF_MEMORY"), "{error}");
    let cause = allocator::take_last_failure();
    assert!(matches!(cause, Some(Error::Runtime(ebbtide::Error::OutOfMemory(_)))), "{cause:?}");
    assert_all(&filled(5., &device)?, 5.)
}

#[test]
#[ignore = "needs a GPU"]
fn the_drivers_own_memory_goes_back_to_the_driver() -> Result<()> {
    let (_turn, device, runtime) = take_turn()?;
    let before = runtime.stats();
    allocator::bypass(true);
    let foreign = filled(7., &device);
    allocator::bypass(false);
    assert_all(&foreign?, 7.)?;
    device.synchronize()?;
    let after = runtime.stats();
    assert_eq!((after.allocations, after.frees), (before.allocations, before.frees));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_that_the_application_captures_gets_the_drivers_memory() -> Result<()> {
    let (_turn, device, runtime) = take_turn()?;
    let gpu = device.as_cuda_device()?;
    // SAFETY: the device has one stream.
    unsafe { gpu.disable_event_tracking() };
    let (stream, total) = (gpu.cuda_stream(), filled(0., &device)?);
    let before = runtime.stats().allocations;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
    total.slice_set(&(&total + 1.)?, 0, 0)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).w()?.unwrap();
    assert_eq!(runtime.stats().allocations, before);
    for _ in 0..3 {
        graph.launch().w()?;
    }
    assert_all(&total, 3.)
}

#[test]
#[ignore = "needs a GPU"]
fn an_overlapped_collective_keeps_its_input_until_it_has_run() -> Result<()> {
    let (_turn, device, runtime) = take_turn()?;
    let communicator = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
    let collectives = Collectives::new(&runtime, &communicator, &device)?;
    assert_all(&collectives.all_gather(&filled(1., &device)?, 0)?, 1.)?;
    let before = runtime.stats().live_bytes;

    let gate = communicator.stream().hold()?;
    let waited = collectives.start_all_reduce(&filled(2., &device)?, Reduce::Sum)?;
    drop(collectives.start_all_gather(&filled(3., &device)?, 0)?);
    let later = (0..4).map(|_| filled(4., &device)).collect::<Result<Vec<_>>>()?;
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(gate);

    assert_all(&waited.wait()?, 2.)?;
    collectives.synchronize()?;
    later.into_iter().try_for_each(|tensor| assert_all(&tensor, 4.))?;
    assert_eq!(runtime.stats().live_bytes, before);

    let refused = Collectives::new(&runtime, &communicator, &Device::new_cuda(0)?).unwrap_err();
    assert!(refused.to_string().contains("new_cuda_with_stream"), "{refused}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_collectives_input_is_tracked_on_ebbtide_and_kept_on_the_drivers_pool() -> Result<()> {
    let (_turn, device, runtime) = take_turn()?;
    let communicator = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
    let collectives = Collectives::new(&runtime, &communicator, &device)?;
    assert_all(&collectives.all_gather(&filled(1., &device)?, 0)?, 1.)?;
    for (bypassed, pending) in [(false, 4 * LEN as u64), (true, 0)] {
        runtime.synchronize()?;
        allocator::bypass(bypassed);
        let input = filled(2., &device);
        allocator::bypass(false);
        let gate = communicator.stream().hold()?;
        // The second half of the tensor, which is dropped at once.
        let running = collectives.start_all_gather(&input?.narrow(0, LEN / 2, LEN / 2)?, 0)?;
        assert_eq!(runtime.stats().pending_bytes, pending);
        let scribble = filled(9., &device)?;
        drop(gate);
        let result = running.wait()?;
        collectives.all_reduce(&result, Reduce::Sum)?;
        assert_all(&result, 2.)?;
        assert_all(&scribble, 9.)?;
        assert_eq!(runtime.stats().pending_bytes, 0);
    }
    Ok(())
}
