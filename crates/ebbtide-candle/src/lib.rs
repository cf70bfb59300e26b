//! ebbtide's collectives and allocator for [candle](candle_core).
//!
//! - [`Collectives`] runs all-reduce and all-gather on tensors, on the CPU or on CUDA.
//! - [`global_allocator!`] puts every CUDA tensor of a binary on ebbtide's allocator.
//!
//! CUDA needs the `cuda` feature.

/// Evaluates `$body` with `$T` naming the Rust type of a candle dtype that collectives accept.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!(
            $dtype, $T => $body;
            U8 u8, U32 u32, I32 i32, I64 i64, F16 ebbtide::f16, BF16 ebbtide::bf16, F32 f32, F64 f64
        )
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $rust;
                $body
            })*
            other => crate::error::invalid(format!("collectives do not take {other:?} tensors")),
        }
    };
}

#[cfg(feature = "cuda")]
pub mod allocator;
mod collectives;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
#[cfg(any(feature = "cuda", test))]
mod tracked;

pub use collectives::{Collectives, PendingTensor};
pub use error::{Error, Result};

/// Puts every CUDA tensor of this binary on ebbtide's allocator. Write it once, in the crate that
/// has `main`. Without the `cuda` feature it does nothing.
///
/// candle allocates through the driver's `cuMemAllocAsync` and `cuMemFreeAsync`. This macro
/// defines both, so the linker sends those calls here, as it does for a `malloc` replacement. The
/// `allocator` module says what is left to the driver, and gives access to the statistics.
///
/// ```no_run
/// ebbtide_candle::global_allocator!();
///
/// fn main() -> candle_core::Result<()> {
///     let device = candle_core::Device::new_cuda(0)?;
///     let ones = candle_core::Tensor::ones(1024, candle_core::DType::F32, &device)?;
///     println!("{}", ones.sum_all()?);
///     Ok(())
/// }
/// ```
#[macro_export]
macro_rules! global_allocator {
    () => {
        $crate::__define_driver_symbols!();
    };
}

#[cfg(not(feature = "cuda"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __define_driver_symbols {
    () => {};
}
