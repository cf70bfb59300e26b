//! The arithmetic of reductions.

use std::borrow::Cow;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{DType, F8E4M3, F8E5M2, Reduce};

trait Reducible: Pod {
    /// The type that partial results are kept in.
    type Wide: Copy;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn sum(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn product(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn least(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn greatest(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    /// What a value adds to the total of an average.
    fn term(value: Self::Wide, ranks: usize) -> Self::Wide;
    /// The average, from the total of its terms.
    fn share(total: Self::Wide, ranks: usize) -> Self::Wide;
}

macro_rules! reducible {
    ($narrow:ty as $wide:ty: $to_narrow:expr, $sum:expr, $product:expr, divide as $quotient:ty, $scale:expr) => {
        impl Reducible for $narrow {
            type Wide = $wide;

            fn widen(self) -> $wide {
                self.into()
            }
            fn narrow(wide: $wide) -> Self {
                $to_narrow(wide)
            }
            fn sum(a: $wide, b: $wide) -> $wide {
                $sum(a, b)
            }
            fn product(a: $wide, b: $wide) -> $wide {
                $product(a, b)
            }
            fn least(a: $wide, b: $wide) -> $wide {
                a.min(b)
            }
            fn greatest(a: $wide, b: $wide) -> $wide {
                a.max(b)
            }
            fn term(value: $wide, ranks: usize) -> $wide {
                value / $scale(ranks) as $wide
            }
            fn share(total: $wide, ranks: usize) -> $wide {
                let rest = ranks as $quotient / $scale(ranks) as $quotient;
                (total as $quotient / rest) as $wide
            }
        }
    };
    // As in NCCL, an average of integers divides their wrapped sum.
    (integers: $($int:ty),*) => {$(
        reducible!($int as $int: <$int>::from, <$int>::wrapping_add, <$int>::wrapping_mul, divide as i128, |_| 1);
    )*};
    // As in NCCL, floats are scaled before they are added, so that the total cannot overflow.
    // Scaling by a power of two adds no rounding.
    (floats: $($narrow:ty as $wide:ty: $to_narrow:expr),*) => {$(
        reducible!($narrow as $wide: $to_narrow, std::ops::Add::add, std::ops::Mul::mul, divide as $wide, usize::next_power_of_two);
    )*};
}

reducible!(integers: i8, u8, i32, u32, i64, u64);
reducible!(floats: f16 as f32: f16::from_f32, bf16 as f32: bf16::from_f32, f32 as f32: f32::from, f64 as f64: f64::from);
reducible!(floats: F8E4M3 as f32: F8E4M3::from_f32, F8E5M2 as f32: F8E5M2::from_f32);

/// A message's bytes need not be aligned.
fn elements<T: Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes).map_or_else(
        |_| {
            let each = bytes.chunks_exact(size_of::<T>());
            each.map(bytemuck::pod_read_unaligned::<T>).collect()
        },
        Cow::Borrowed,
    )
}

fn fold<T: Reducible>(
    parts: &[Vec<u8>],
    prepare: impl Fn(T) -> T::Wide,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) -> Vec<T::Wide> {
    let mut totals: Vec<_> = elements::<T>(&parts[0]).iter().map(|x| prepare(*x)).collect();
    for part in &parts[1..] {
        for (total, x) in totals.iter_mut().zip(elements::<T>(part).iter()) {
            *total = combine(*total, prepare(*x));
        }
    }
    totals
}

fn reduce_as<T: Reducible>(how: Reduce, parts: &[Vec<u8>], out: &mut [u8]) {
    let mut totals = match how {
        Reduce::Sum => fold(parts, T::widen, T::sum),
        Reduce::Average => fold(parts, |x: T| T::term(x.widen(), parts.len()), T::sum),
        Reduce::Product => fold(parts, T::widen, T::product),
        Reduce::Min => fold(parts, T::widen, T::least),
        Reduce::Max => fold(parts, T::widen, T::greatest),
    };
    if how == Reduce::Average {
        for total in &mut totals {
            *total = T::share(*total, parts.len());
        }
    }
    let result: Vec<T> = totals.into_iter().map(T::narrow).collect();
    out.copy_from_slice(bytemuck::cast_slice(&result));
}

/// Combines one part from each rank, in rank order. Each is as long as `out`.
pub(super) fn reduce(dtype: DType, how: Reduce, parts: &[Vec<u8>], out: &mut [u8]) {
    let typed = match dtype {
        DType::I8 => reduce_as::<i8>,
        DType::U8 => reduce_as::<u8>,
        DType::I32 => reduce_as::<i32>,
        DType::U32 => reduce_as::<u32>,
        DType::I64 => reduce_as::<i64>,
        DType::U64 => reduce_as::<u64>,
        DType::F16 => reduce_as::<f16>,
        DType::BF16 => reduce_as::<bf16>,
        DType::F32 => reduce_as::<f32>,
        DType::F64 => reduce_as::<f64>,
        DType::F8E4M3 => reduce_as::<F8E4M3>,
        DType::F8E5M2 => reduce_as::<F8E5M2>,
        DType::I16 | DType::U16 => unreachable!("such a call is refused before it is queued"),
    };
    typed(how, parts, out);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Element;

    fn one<T: Element>(how: Reduce, values: &[T]) -> T {
        let parts: Vec<_> = values.iter().map(|x| bytemuck::bytes_of(x).to_vec()).collect();
        let mut out = T::zeroed();
        reduce(T::DTYPE, how, &parts, bytemuck::bytes_of_mut(&mut out));
        out
    }

    #[test]
    fn halves_are_rounded_once() {
        // In bf16, 256 + 1 is 256.
        let values = [256.0, 1.0, 1.0].map(bf16::from_f32);
        assert_eq!(one(Reduce::Sum, &values).to_f32(), 258.0);
    }

    #[test]
    fn integers_wrap_and_averages_round_toward_zero() {
        assert_eq!(one(Reduce::Sum, &[200u8, 100]), 44);
        assert_eq!(one(Reduce::Product, &[i32::MAX, 2]), -2);
        assert_eq!(one(Reduce::Average, &[-4i8, -3]), -3);
        assert_eq!(one(Reduce::Average, &[200u8, 100]), 22);
        assert_eq!(one(Reduce::Average, &[u64::MAX, 0]), u64::MAX / 2);
    }

    #[test]
    fn an_average_of_the_largest_floats_is_finite() {
        assert_eq!(one(Reduce::Average, &[bf16::MAX; 2]), bf16::MAX);
        assert_eq!(one(Reduce::Average, &[f16::MAX; 3]), f16::MAX);
        assert_eq!(one(Reduce::Average, &[f32::MIN; 3]), f32::MIN);
        assert_eq!(one(Reduce::Average, &[f64::MAX; 2]), f64::MAX);
    }

    #[test]
    fn unaligned_bytes_are_read_correctly() {
        let words = [0x0403_0201u32, 0x0807_0605];
        let bytes = &bytemuck::bytes_of(&words)[1..5];
        let expected = u32::from_ne_bytes(bytes.try_into().unwrap());
        assert_eq!(*elements::<u32>(bytes), [expected]);
    }
}
