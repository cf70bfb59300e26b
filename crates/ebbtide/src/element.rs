//! The types a buffer can hold, and the ways a collective can combine them.

pub use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A number type that buffers hold and collectives move. [`Reduce`] says which can be reduced.
pub trait Element: sealed::Sealed + bytemuck::Pod + Send + Sync {
    /// The same type as a run-time value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident $rust:ident),*) => {
        /// An [`Element`] type as a run-time value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
        }

        impl DType {
            /// Bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$rust>(),)* }
            }

            /// The Rust type's name.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($rust),)* }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements!(
    I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, BF16 bf16, F32 f32, F64 f64,
    I16 i16, U16 u16, F8E4M3 F8E4M3, F8E5M2 F8E5M2
);

impl DType {
    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }
}

/// How a reduction combines the ranks' elements. Integers wrap, and fp8 saturates.
///
/// Every backend refuses what NCCL lacks: any reduction of `i16` or `u16`, and an average of fp8.
/// On CUDA, reducing fp8 needs NCCL 2.24 and GPUs of compute capability 9.0. A refusal is
/// [`Error::Unsupported`](crate::Error::Unsupported), and the communicator goes on working.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum divided by the number of ranks; integers round toward zero.
    Average,
}

impl Reduce {
    /// Why no backend reduces this type in this way, if that is so.
    pub(crate) fn obstacle(self, dtype: DType) -> Option<&'static str> {
        match (dtype, self) {
            (DType::I16 | DType::U16, _) => Some(
                "NCCL has no 16-bit integers, so they can only be moved; widen them to 32 bits",
            ),
            (_, Self::Average) if dtype.is_fp8() => {
                Some("NCCL has no usable average of fp8; sum it, and divide in a wider type")
            }
            _ => None,
        }
    }
}
