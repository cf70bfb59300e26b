//! The allocator behind [`global_allocator!`](crate::global_allocator).
//!
//! It keeps the driver's contract: memory is ready for work queued on the allocating stream after
//! the call, and is reused only behind the work queued on the freeing stream before the free.
//!
//! Each GPU gets a [`Runtime`] at its first allocation, set up by `EBBTIDE_CONF`, unless
//! [`install`] came first. That runtime lasts as long as the process.
//!
//! Left to the driver: allocations during a graph capture, in a context that is not the device's
//! primary one, or of zero bytes; and frees of memory that the driver allocated.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor};
//!
//! ebbtide_candle::global_allocator!();
//!
//! fn main() -> ebbtide_candle::Result<()> {
//!     let device = Device::new_cuda_with_stream(0)?;
//!     let runtime = ebbtide_candle::allocator::runtime(&device)?;
//!     let weights = Tensor::zeros((4096, 4096), DType::BF16, &device)?;
//!     println!("{} bytes in use", runtime.stats().live_bytes);
//!     drop(weights);
//!     runtime.trim()?;
//!     Ok(())
//! }
//! ```

#[doc(hidden)]
pub mod symbols;

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Device;
use ebbtide::Runtime;
use ebbtide_interpose::Gpu;

use crate::error::{Error, Result, from_allocator, invalid};

static BYPASSED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static LAST_FAILURE: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// The runtime that holds the tensors of `device`, for its statistics, snapshots and `trim`.
///
/// For a device from `Device::new_cuda_with_stream`, this also makes allocation faster: the
/// stream is kept alive from here on, so the runtime can use it directly.
///
/// Fails if the binary lacks [`global_allocator!`](crate::global_allocator).
pub fn runtime(device: &Device) -> Result<Runtime> {
    adopt(device, None)
}

/// As [`runtime`], but with a runtime of the caller's. Call it before the GPU's first tensor.
///
/// Set its `pending_budget` to `off` if a stream can wait for another process, as in a receive
/// that does not go through ebbtide. Over the budget, one stream is made to wait for another.
pub fn install(device: &Device, runtime: &Runtime) -> Result<()> {
    adopt(device, Some(runtime)).map(drop)
}

/// Sends new allocations to the driver's pool (`true`) or to ebbtide (`false`, the default), so
/// that one binary can compare them. Each tensor is still freed where it came from.
pub fn bypass(bypassed: bool) {
    BYPASSED.store(bypassed, Ordering::Relaxed);
}

/// Takes the cause of this thread's last failed allocation or free. candle itself sees only a
/// driver error code.
pub fn take_last_failure() -> Option<Error> {
    LAST_FAILURE.take()
}

fn adopt(device: &Device, given: Option<&Runtime>) -> Result<Runtime> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let ordinal = stream.context().ordinal();
    let gpu = Gpu::get_or_open(ordinal, |ordinal| given.cloned().map_or_else(|| open(ordinal), Ok))
        .map_err(from_allocator)?;
    if given.is_some_and(|given| given.address_range() != gpu.runtime().address_range()) {
        return invalid(format!(
            "GPU {ordinal} already has another runtime: install before its first tensor"
        ));
    }
    gpu.keep(&stream, "candle").map_err(from_allocator)?;
    if !symbols::are_linked(&stream) {
        return invalid("the binary must contain `ebbtide_candle::global_allocator!();`");
    }
    Ok(gpu.runtime().clone())
}

fn open(ordinal: usize) -> ebbtide_interpose::Result<Runtime> {
    Ok(Gpu::builder(ordinal).open()?)
}
