//! Living beside an application's contexts, default streams and captures.

use std::thread;

use ebbtide::cudarc::driver::CudaContext;
use ebbtide::cudarc::driver::result::ctx;
use ebbtide::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ebbtide::{Error, Runtime};

use crate::processes::in_processes;
use crate::{Outcome, on_gpu};

/// Makes pages, events and staging memory, asks about events, and gives pages back.
fn round_trip(runtime: &Runtime) -> ebbtide::Result<()> {
    let stream = runtime.stream()?;
    let values: Vec<u32> = (0..2_500_003).collect();
    assert!(stream.read(&stream.upload(&values)?)? == values);
    stream.synchronize()?;
    runtime.trim()?;
    runtime.account().map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn another_thread_works_during_a_global_capture_and_is_left_with_no_context() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let theirs = runtime.cuda_context()?.new_stream()?;
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        let worker = thread::spawn(move || {
            round_trip(&runtime).map(|()| ctx::get_current().map(|c| c.is_none()))
        });
        assert!(worker.join().map_err(|_| "the worker panicked")???);
        assert!(theirs.end_capture(CUgraphInstantiate_flags(0))?.is_some());
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_runtime_can_open_while_another_is_capturing() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let stream = runtime.stream()?;
        let mut x = stream.alloc::<u32>(4)?;
        let (graph, other) = stream.capture(&runtime.graph_pool(), || {
            let opening = thread::spawn(|| on_gpu().open()?.stream());
            let other = opening.join().expect("opening does not panic")?;
            stream.fill(&mut x, 7).map(|()| other)
        })?;
        assert!(other.runtime().cuda_context()?.is_event_tracking());
        graph.launch(&stream)?;
        assert_eq!(stream.read(&x)?, [7; 4]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_legacy_stream_works_and_the_per_thread_stream_cannot_be_attached() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let per_thread = runtime.cuda_context()?.per_thread_stream();
        let refusal = runtime.attach(&per_thread);
        assert!(matches!(refusal, Err(Error::InvalidArgument(why)) if why.contains("per-thread")));

        // SAFETY: the legacy stream lasts as long as its context.
        let legacy = unsafe { runtime.attach_raw(std::ptr::null_mut()) }?;
        let other = runtime.stream()?;
        let mut wide = legacy.alloc::<u64>(1001)?;
        legacy.fill(&mut wide, 5 << 32 | 5)?;
        let gate = legacy.hold()?;
        legacy.fill(&mut wide.slice_mut(1..1000)?, 1 << 40 | 3)?;
        assert_eq!(other.read(&other.upload(&[1u8, 2])?)?, [1, 2], "a hold stops one stream");
        assert!(!legacy.fence()?.is_finished()?);
        drop(gate);

        let mut expected = [5 << 32 | 5; 1001];
        expected[1..1000].fill(1 << 40 | 3);
        assert_eq!(other.read(&wide)?, expected);
        assert_eq!(per_thread.clone_dtoh(&wide)?, expected, "it still works, by waiting");
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn streams_are_ordered_while_another_context_is_current() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        // SAFETY: the legacy stream lasts as long as its context.
        let legacy = unsafe { runtime.attach_raw(std::ptr::null_mut()) }?;
        let (own, theirs) = (runtime.stream()?, CudaContext::new_non_primary(0, 0)?);
        theirs.bind_to_thread()?;
        for (writer, reader) in [(&own, &legacy), (&legacy, &own), (&own, &runtime.stream()?)] {
            let mut x = writer.upload(&[1u32; 4])?;
            writer.fill(&mut x, 2)?;
            let gate = writer.hold()?;
            writer.fill(&mut x, 3)?;
            drop(x.read_on(reader)?);
            let behind = reader.fence()?;
            thread::sleep(std::time::Duration::from_millis(50));
            assert!(!behind.is_finished()?);
            drop(gate);
            assert_eq!(reader.read(&x)?, [3; 4]);
        }
        assert_eq!(ctx::get_current()?, Some(theirs.cu_ctx()));
        Ok(())
    })
}
