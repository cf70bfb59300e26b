//! Stream capture and graphs. The context must be current for each of these.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstreamCaptureStatus as Status};

use super::context::driver;
use crate::backend::{Opaque, RawGraph, RawStream};
use crate::{Error, Result};

pub(super) struct Capture {
    pub id: u64,
    graph: sys::CUgraph,
}

#[inline]
pub(super) fn capture_of(stream: RawStream) -> Result<Option<Capture>> {
    // The legacy stream cannot capture, and asking it fails while a blocking stream does.
    if stream.0 == 0 {
        return Ok(None);
    }
    let (mut status, mut id, mut graph) = (Status::CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
    // Each allocation asks, and this is the cheaper question.
    // SAFETY: the stream is alive, and the pointer is valid for the call.
    unsafe { driver!(cuStreamIsCapturing(stream.cuda(), &mut status)) }?;
    if status == Status::CU_STREAM_CAPTURE_STATUS_NONE {
        return Ok(None);
    }
    // SAFETY: the stream is alive, and the last three results are optional.
    unsafe {
        driver!(cuStreamGetCaptureInfo_v3(
            stream.cuda(),
            &mut status,
            &mut id,
            &mut graph,
            null_mut(),
            null_mut(),
            null_mut()
        ))
    }?;
    match status {
        Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
        Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph })),
        Status::CU_STREAM_CAPTURE_STATUS_INVALIDATED => Err(Error::Capture(
            "an earlier call broke this stream's capture, which must now be ended".to_owned(),
        )),
    }
}

/// Relaxed, so that other threads carry on, and libraries may set themselves up at first use.
pub(super) fn begin(stream: RawStream) -> Result<()> {
    if stream.0 == 0 {
        let message = "CUDA cannot capture the legacy default stream; use another stream";
        return Err(Error::Capture(message.to_owned()));
    }
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the stream is alive.
    unsafe { driver!(cuStreamBeginCapture_v2(stream.cuda(), mode)) }
}

pub(super) fn end(stream: RawStream) -> Result<RawGraph> {
    let (mut template, mut instance) = (null_mut(), null_mut());
    // SAFETY: the stream is alive. An instance does not need its template, and holds its own
    // references to whatever was tied to the capture.
    unsafe {
        driver!(cuStreamEndCapture(stream.cuda(), &mut template))?;
        let instantiated = driver!(cuGraphInstantiateWithFlags(&mut instance, template, 0));
        sys::cuGraphDestroy(template);
        instantiated?;
        // Takes the graph's device memory now, where the account sees it, not at the first launch.
        driver!(cuGraphUpload(instance, stream.cuda()))
            .inspect_err(|_| _ = sys::cuGraphExecDestroy(instance))?;
    }
    Ok(RawGraph(instance as u64))
}

pub(super) fn launch(graph: RawGraph, stream: RawStream) -> Result<()> {
    // SAFETY: both handles are alive, and the graph keeps its memory mapped.
    unsafe { driver!(cuGraphLaunch(graph.0 as _, stream.cuda())) }
}

pub(super) fn destroy(graph: RawGraph) {
    // SAFETY: the graph is not used again. The driver frees it once its launches have finished.
    unsafe { sys::cuGraphExecDestroy(graph.0 as _) };
}

pub(super) fn tie(stream: RawStream, token: Opaque) -> Result<()> {
    unsafe extern "C" fn release(token: *mut c_void) {
        // SAFETY: the pointer came from `Box::into_raw` below, and the driver calls this once.
        let token = unsafe { Box::from_raw(token.cast::<Opaque>()) };
        _ = panic::catch_unwind(AssertUnwindSafe(|| drop(token)));
    }

    let capture = capture_of(stream)?
        .ok_or_else(|| Error::Capture("the stream is not capturing".to_owned()))?;
    let unsynchronised = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    let token = Box::into_raw(Box::new(token)).cast();
    let mut object = null_mut();
    // SAFETY: the token has one owner at each step: us, then the object, whose one reference
    // moves to the graph.
    unsafe {
        driver!(cuUserObjectCreate(&mut object, token, Some(release), 1, unsynchronised))
            .inspect_err(|_| release(token))?;
        driver!(cuGraphRetainUserObject(capture.graph, object, 1, moved))
            .inspect_err(|_| _ = sys::cuUserObjectRelease(object, 1))
    }
}
