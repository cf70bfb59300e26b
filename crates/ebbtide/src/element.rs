//! The types a buffer can hold, and the ways a collective can combine them.

use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A number type that buffers hold and collectives reduce.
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

elements!(I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, BF16 bf16, F32 f32, F64 f64);

/// How a reduction combines the ranks' elements. Integers wrap.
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
