//! Our calls and errors in NCCL's terms.

use cudarc::nccl::result::{self, NcclError, NcclStatus};
use cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t as Op};

use crate::backend::cuda::loader::text;
use crate::backend::{Call, Operation, RawStream};
use crate::{DType, Error, Reduce, Result};

/// A call that NCCL accepted. Under `NCCL_COMM_BLOCKING=0` it may still be at work.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(super) enum Progress {
    Done,
    Working,
}

#[inline]
pub(super) fn check(
    call: &'static str,
    outcome: Result<NcclStatus, NcclError>,
) -> Result<Progress> {
    match outcome {
        Ok(NcclStatus::Success) => Ok(Progress::Done),
        Ok(NcclStatus::InProgress) => Ok(Progress::Working),
        // Older bindings read a newer library's last error code as this.
        Ok(NcclStatus::NumResults) => Err(failure(call, sys::ncclResult_t::ncclNumResults)),
        Err(NcclError(code)) => Err(failure(call, code)),
    }
}

#[cold]
pub(super) fn failure(call: &'static str, code: sys::ncclResult_t) -> Error {
    // SAFETY: both return static C strings, and the second ignores its argument.
    let (kind, detail) = unsafe {
        (text(sys::ncclGetErrorString(code)), text(sys::ncclGetLastError(std::ptr::null_mut())))
    };
    Error::Driver {
        call,
        code: code as i32,
        message: match detail.trim() {
            "" => kind,
            detail => format!("{kind}; NCCL's last warning: {detail}"),
        },
    }
}

/// Runs `calls` in a group, which is ended even if they fail.
pub(super) fn grouped(calls: impl FnOnce() -> Result<()>) -> Result<Progress> {
    _ = check("ncclGroupStart", result::group_start())?;
    let queued = calls();
    let ended = check("ncclGroupEnd", result::group_end());
    queued.and(ended)
}

/// # Safety
///
/// The communicator must be alive and used by no other thread, and the call's ranges mapped.
#[inline]
pub(super) unsafe fn issue(
    comm: sys::ncclComm_t,
    stream: RawStream,
    call: &Call,
) -> Result<Progress> {
    let (input, output, stream) = (call.input as _, call.output as _, stream.0 as _);
    let (count, dtype) = elements(call);
    // SAFETY: the caller's promise.
    unsafe {
        match call.operation {
            Operation::AllReduce(how) => check(
                "ncclAllReduce",
                result::all_reduce(input, output, count, dtype, reduction(how), comm, stream),
            ),
            Operation::ReduceScatter(how) => check(
                "ncclReduceScatter",
                result::reduce_scatter(input, output, count, dtype, reduction(how), comm, stream),
            ),
            Operation::AllGather => check(
                "ncclAllGather",
                result::all_gather(input, output, count, dtype, comm, stream),
            ),
            Operation::Broadcast { root } => check(
                "ncclBroadcast",
                result::broadcast(input, output, count, dtype, root as _, comm, stream),
            ),
            Operation::Send { to } | Operation::AllToAllSend { to } => {
                check("ncclSend", result::send(input, count, dtype, to as _, comm, stream))
            }
            Operation::Receive { from } | Operation::AllToAllReceive { from } => {
                check("ncclRecv", result::recv(output, count, dtype, from as _, comm, stream))
            }
        }
    }
}

/// A call's count and type. What NCCL lacks, or has only on some GPUs, is moved as bytes.
fn elements(call: &Call) -> (usize, Type) {
    let reduces = call.operation.reduction().is_some();
    let dtype = match call.dtype {
        DType::I8 => Type::ncclInt8,
        DType::U8 => Type::ncclUint8,
        DType::I32 => Type::ncclInt32,
        DType::U32 => Type::ncclUint32,
        DType::I64 => Type::ncclInt64,
        DType::U64 => Type::ncclUint64,
        DType::F16 => Type::ncclFloat16,
        DType::BF16 => Type::ncclBfloat16,
        DType::F32 => Type::ncclFloat32,
        DType::F64 => Type::ncclFloat64,
        DType::F8E4M3 if reduces => Type::ncclFloat8e4m3,
        DType::F8E5M2 if reduces => Type::ncclFloat8e5m2,
        DType::F8E4M3 | DType::F8E5M2 | DType::I16 | DType::U16 => {
            return (call.count * call.dtype.size(), Type::ncclUint8);
        }
    };
    (call.count, dtype)
}

fn reduction(how: Reduce) -> Op {
    match how {
        Reduce::Sum => Op::ncclSum,
        Reduce::Product => Op::ncclProd,
        Reduce::Min => Op::ncclMin,
        Reduce::Max => Op::ncclMax,
        Reduce::Average => Op::ncclAvg,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reduction_tells_nccl_of_fp8_and_nothing_of_16_bit_integers() {
        let given = |operation, dtype| {
            let deadline = std::time::Duration::MAX;
            elements(&Call { operation, dtype, count: 3, input: 0, output: 0, deadline })
        };
        let (sum, send) = (Operation::AllReduce(Reduce::Sum), Operation::Send { to: 0 });
        assert_eq!(given(sum, DType::F8E4M3), (3, Type::ncclFloat8e4m3));
        assert_eq!(given(sum, DType::F8E5M2), (3, Type::ncclFloat8e5m2));
        assert_eq!(given(Operation::AllGather, DType::F8E5M2), (3, Type::ncclUint8));
        assert_eq!(given(send, DType::I16), (6, Type::ncclUint8));
        assert_eq!(given(send, DType::F16), (3, Type::ncclFloat16));
    }
}
