//! Weights and inputs as a function of their position, so that any shard of them can be made
//! anywhere, on the device or for the reference, without storing the whole.

use std::ops::Range;

use ebbtide::{Element, bf16, f16};

/// Input rows repeat with this period, or a longer one if routing needs it. Rows never mix, so a
/// reference for one period checks every element of the output. It is odd, so that a misplaced
/// chunk does not line up.
pub(crate) const INPUT_PERIOD: usize = 7;

/// A type that the workloads compute in.
pub(crate) trait Float: Element {
    /// The most that one projection's rounding adds, relative to the value.
    const ROUNDING: f32;
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

macro_rules! floats {
    ($($type:ty: $bits:expr, $narrow:expr, $widen:expr;)*) => {$(
        impl Float for $type {
            const ROUNDING: f32 = 1.0 / (1 << $bits) as f32;
            #[inline]
            fn narrow(value: f32) -> Self { $narrow(value) }
            #[inline]
            fn widen(self) -> f32 { $widen(self) }
        }
    )*};
}

floats! {
    // A bf16 is the top half of an f32; shifting needs no branch, so loops vectorise.
    bf16: 8, bf16::from_f32, |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
    f16: 11, f16::from_f32, f16::to_f32;
    // Sums of thousands of terms in another order lose more than one f32 rounding does.
    f32: 18, f32::from, f32::from;
}

/// A window on an endless matrix of pseudo-random values, each exact in every [`Float`].
///
/// The CUDA kernels declare the same layout.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Matrix {
    pub seed: u32,
    pub first_row: u32,
    pub rows: u32,
    pub first_column: u32,
    pub columns: u32,
    pub row_period: u32,
    /// Values are `offset + step * n`, for whole `n` from `-spread` to `spread`.
    pub spread: u32,
    pub step: f32,
    pub offset: f32,
}

impl Matrix {
    /// Values around zero whose root mean square is near `rms`.
    pub fn new(seed: u32, rows: Range<usize>, columns: Range<usize>, rms: f32) -> Self {
        Self {
            seed: mix(seed),
            first_row: rows.start as u32,
            rows: rows.len() as u32,
            first_column: columns.start as u32,
            columns: columns.len() as u32,
            row_period: u32::MAX,
            spread: 111, // a root mean square of 64
            step: (rms / 64.0).log2().round().max(-24.0).exp2(),
            offset: 0.0,
        }
    }

    pub fn input(tokens: usize, hidden: usize, period: usize) -> Self {
        Self { row_period: period as u32, ..Self::new(1, 0..tokens, 0..hidden, 1.0) }
    }

    /// RMSNorm's weights, near one.
    pub fn gain(seed: u32, hidden: usize) -> Self {
        Self { spread: 16, step: 1.0 / 128.0, offset: 1.0, ..Self::new(seed, 0..1, 0..hidden, 1.0) }
    }

    pub fn len(&self) -> usize {
        self.rows as usize * self.columns as usize
    }

    pub fn write_row<T: Float>(&self, row: usize, out: &mut [T]) {
        let key = mix(self.seed ^ ((self.first_row + row as u32) % self.row_period));
        let key = key.wrapping_add(self.first_column);
        for (column, value) in out.iter_mut().enumerate() {
            let hash = mix(key.wrapping_add(column as u32));
            let n = (((hash >> 16) * (2 * self.spread + 1)) >> 16) as i32 - self.spread as i32;
            *value = T::narrow(self.offset + self.step * n as f32);
        }
    }
}

/// MurmurHash3's finaliser.
#[inline]
pub(crate) fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}
