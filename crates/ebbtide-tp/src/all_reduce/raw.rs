//! The bare NCCL call, on the same communicator, to show what ebbtide adds to it.

use ebbtide::cudarc::driver::result::{event, stream};
use ebbtide::cudarc::driver::sys::CUevent_wait_flags;
use ebbtide::cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t as Op, ncclResult_t};
use ebbtide::{Buffer, Communicator, DType, Element, Reduce, Stream};

use crate::error::During;
use crate::{Error, Result};

/// A function that queues an in-place all-reduce of `buffer` on `stream`.
///
/// # Safety
/// Until its calls have finished, nothing else may use the buffer or the communicator, and the
/// communicator must not be aborted during one.
pub(super) unsafe fn all_reduce<T: Element>(
    comm: &Communicator,
    stream: &Stream,
    buffer: &Buffer<T>,
    op: Reduce,
) -> Result<impl FnMut() -> Result<()> + use<T>> {
    let dtype = match T::DTYPE {
        DType::I8 => Type::ncclInt8,
        DType::U8 => Type::ncclUint8,
        DType::I32 => Type::ncclInt32,
        DType::U32 => Type::ncclUint32,
        DType::I64 => Type::ncclInt64,
        DType::U64 => Type::ncclUint64,
        DType::F16 => Type::ncclFloat16,
        DType::BF16 => Type::ncclBfloat16,
        DType::F32 => Type::ncclFloat32,
        _ => Type::ncclFloat64,
    };
    let op = match op {
        Reduce::Product => Op::ncclProd,
        Reduce::Min => Op::ncclMin,
        Reduce::Max => Op::ncclMax,
        Reduce::Average => Op::ncclAvg,
        _ => Op::ncclSum,
    };
    comm.check()?;
    let ended = || ebbtide::Error::Unavailable("the communicator has ended".into());
    let (handle, stream) = (comm.nccl_handle().ok_or_else(ended)?, stream.cuda_stream()?);
    stream.context().bind_to_thread().during("binding the context")?;
    let (data, count, stream) =
        (buffer.address() as *mut _, buffer.len(), stream.cu_stream().cast());
    // SAFETY: the count and type are the buffer's own, and the caller vouches for the rest.
    Ok(move || match unsafe { sys::ncclAllReduce(data, data, count, dtype, op, handle, stream) } {
        ncclResult_t::ncclSuccess => Ok(()),
        code => Err(Error::Cuda { call: "ncclAllReduce", message: format!("{code:?}") }),
    })
}

/// Adds to `call`, which runs on `own`, the least ordering that a program would write by hand: an
/// event to mark its end, and if `own` is not the caller's stream, a wait each way.
pub(super) fn with_events(
    caller: &Stream,
    own: &Stream,
    mut call: impl FnMut() -> Result<()>,
) -> Result<impl FnMut() -> Result<()>> {
    let context = caller.runtime().cuda_context()?;
    let new_event = || context.new_event(None).during("cuEventCreate");
    let (ready, done) = (new_event()?, new_event()?);
    let (caller, own) = (caller.cuda_stream()?, own.cuda_stream()?);
    Ok(move || {
        let (caller, own) = (caller.cu_stream(), own.cu_stream());
        let order = |mark, from, to| {
            // SAFETY: the closure keeps the events and the streams alive.
            unsafe {
                event::record(mark, from).during("cuEventRecord")?;
                if from == to {
                    return Ok(());
                }
                stream::wait_event(to, mark, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
                    .during("cuStreamWaitEvent")
            }
        };
        if caller != own {
            order(ready.cu_event(), caller, own)?;
        }
        call()?;
        order(done.cu_event(), own, caller)
    })
}
