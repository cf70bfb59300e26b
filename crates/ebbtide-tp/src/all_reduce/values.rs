//! Inputs whose reduction is exact in every type and in any order.

use ebbtide::{Element, Reduce, bf16, f16};

use crate::values::mix;

/// Data repeats with this period, a prime, so that large sizes are quick to make and check.
const PERIOD: usize = 4093;
/// Every type holds the whole numbers up to this.
const MOST: u32 = 127;

pub(super) trait Number: Element {
    /// The gap between neighbouring values, relative to them; zero for integers.
    const SPACING: f64;
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $spacing:expr),*) => {$(
        numbers!($type: $spacing, |value| value as $type, |value| value as f64);
    )*};
    ($type:ty: $spacing:expr, $from:expr, $to:expr) => {
        impl Number for $type {
            const SPACING: f64 = $spacing;
            fn from_f64(value: f64) -> Self { $from(value) }
            fn to_f64(self) -> f64 { $to(self) }
        }
    };
}

numbers!(i8: 0.0, u8: 0.0, i32: 0.0, u32: 0.0, i64: 0.0, u64: 0.0);
numbers!(f32: f32::EPSILON as f64, f64: f64::EPSILON);
numbers!(f16: f16::EPSILON.to_f64_const(), f16::from_f64, f16::to_f64);
numbers!(bf16: bf16::EPSILON.to_f64_const(), bf16::from_f64, bf16::to_f64);

/// One call's data on all the ranks.
#[derive(Clone, Copy)]
pub(super) struct Data {
    pub op: Reduce,
    pub world: usize,
    pub round: usize,
}

impl Data {
    fn value(self, rank: usize, index: usize) -> f64 {
        let place = mix((self.round * PERIOD + index) as u32);
        let own = mix(place ^ (rank as u32 + 1));
        // Ranks take turns to contribute, so that no world is too large for the narrowest type.
        let turn = (rank + place as usize) % self.world;
        f64::from(match self.op {
            Reduce::Min | Reduce::Max => own % (MOST + 1),
            Reduce::Product if turn < 4 => 1 + own % 3,
            Reduce::Product => 1,
            _ if turn < 16 => 1 + own % (MOST / self.world.min(16) as u32),
            _ => 0,
        })
    }

    pub fn input<T: Number>(self, rank: usize, count: usize) -> Vec<T> {
        let period = (0..PERIOD.min(count)).map(|index| T::from_f64(self.value(rank, index)));
        period.collect::<Vec<_>>().into_iter().cycle().take(count).collect()
    }

    pub fn count_wrong<T: Number>(self, result: &[T]) -> u64 {
        let reduce = |index| {
            let terms = (0..self.world).map(|rank| self.value(rank, index));
            let exact = match self.op {
                Reduce::Min => terms.fold(f64::MAX, f64::min),
                Reduce::Max => terms.fold(f64::MIN, f64::max),
                Reduce::Product => terms.product(),
                Reduce::Average => terms.sum::<f64>() / self.world as f64,
                _ => terms.sum(),
            };
            T::from_f64(exact).to_f64()
        };
        let expected: Vec<f64> = (0..PERIOD.min(result.len())).map(reduce).collect();
        // NCCL scales each term of an average first, which is exact only for a power of two.
        let rounds = self.op == Reduce::Average && !self.world.is_power_of_two();
        let tolerance = if rounds { T::SPACING * self.world.min(16) as f64 } else { 0.0 };
        let is_right = |(got, want): &(&T, &f64)| (got.to_f64() - *want).abs() <= tolerance * *want;
        (result.len() - result.iter().zip(expected.iter().cycle()).filter(is_right).count()) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_all_reduce_that_does_nothing_is_caught() {
        for (_, op) in super::super::OPS {
            let data = Data { op, world: 3, round: 0 };
            assert!(data.count_wrong(&data.input::<bf16>(0, 10_000)) > 5000, "{op:?}");
        }
    }
}
