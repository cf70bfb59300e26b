//! Many copies in one call of the driver's, which leaves no gaps between them on the link.

use std::sync::LazyLock;

use cudarc::driver::sys::{CUresult, CUstream};

use super::context::{check, driver};
use super::loader;
use super::public::Library;
use crate::Result;
use crate::backend::{Move, RawStream};

/// `CUmemcpyAttributes`, which only some versions of cudarc's bindings have.
#[repr(C)]
struct Attributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

const IN_STREAM_ORDER: u32 = 1;
/// Without it the driver may copy with a kernel, which takes cores from other streams.
const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

type CopyBatch = unsafe extern "C" fn(
    to: *const u64,
    from: *const u64,
    bytes: *const usize,
    count: usize,
    attributes: &Attributes,
    first_with_attributes: &usize,
    attributes_count: usize,
    failed: &mut usize,
    stream: CUstream,
) -> CUresult;

/// CUDA 12.8's form. Later drivers keep it, but cudarc's bindings for them do not.
static COPY_BATCH: LazyLock<Option<CopyBatch>> = LazyLock::new(|| {
    // SAFETY: that is the function's type in CUDA 12.8's header.
    unsafe { loader::load(Library::Driver).ok()?.handle.function(c"cuMemcpyBatchAsync") }
});

/// The context must be current, and each range mapped or pinned until its copy has finished.
pub(super) fn copy(stream: RawStream, moves: &[Move]) -> Result<()> {
    // A batch cannot go on the legacy stream, which is 0 or 1.
    let Some(copy_batch) = COPY_BATCH.filter(|_| moves.len() > 1 && stream.0 > 1) else {
        return moves.iter().try_for_each(|&Move { from, to, bytes }| {
            // SAFETY: the caller's promise.
            unsafe { driver!(cuMemcpyAsync(to, from, bytes as usize, stream.cuda())) }
        });
    };
    let (to, from, bytes): (Vec<_>, Vec<_>, Vec<_>) =
        moves.iter().map(|copy| (copy.to, copy.from, copy.bytes as usize)).collect();
    let attributes = Attributes {
        source_order: IN_STREAM_ORDER,
        location_hints: [0; 4],
        flags: PREFER_OVERLAP_WITH_COMPUTE,
    };
    let (to, from, bytes, count) = (to.as_ptr(), from.as_ptr(), bytes.as_ptr(), moves.len());
    // SAFETY: the caller's promise, and each list has `count` entries.
    let code =
        unsafe { copy_batch(to, from, bytes, count, &attributes, &0, 1, &mut 0, stream.cuda()) };
    check("cuMemcpyBatchAsync", code)
}
