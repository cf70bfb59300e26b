//! Compares every element of a result with its reference, on the device.

use ebbtide::Buffer;

use crate::Result;
use crate::kernels::{Kernel, Kernels};
use crate::shape::Shard;
use crate::values::Float;

/// Counts wrong elements, and sums a hash of every element's place and bits.
///
/// The device counts the right ones, so that a kernel that never ran cannot pass.
pub(crate) struct Check<'a, T> {
    kernels: &'a Kernels<T>,
    expected: Buffer<f32>,
    tally: Buffer<u64>,
    elements: u64,
    hidden: usize,
    period: usize,
    tolerance: f32,
}

impl<'a, T: Float> Check<'a, T> {
    /// `expected` holds one period of rows.
    pub fn new(kernels: &'a Kernels<T>, shard: Shard<'_>, expected: &[f32]) -> Result<Self> {
        assert_eq!(expected.len(), shard.period() * shard.model.hidden);
        let _tag = ebbtide::tag("reference");
        // Rounding errors add up like a random walk, over sublayers, ranks and experts.
        let experts = shard.experts().map_or(0, |experts| experts.per_token);
        let roundings = shard.sublayer_count() + shard.world + experts + 4;
        Ok(Self {
            kernels,
            expected: kernels.stream.upload(expected)?,
            tally: kernels.stream.upload(&[0, 0])?,
            elements: 0,
            hidden: shard.model.hidden,
            period: shard.period(),
            tolerance: 4.0 * T::ROUNDING * (roundings as f32).sqrt(),
        })
    }

    /// Adds the first `rows` of `values` to the tally.
    pub fn add(&mut self, values: &Buffer<T>, rows: usize) -> Result<()> {
        assert!(rows * self.hidden <= values.len());
        self.elements += (rows * self.hidden) as u64;
        let stream = &self.kernels.stream;
        let (values, expected) = (values.read_on(stream)?, self.expected.read_on(stream)?);
        let tally = self.tally.write_on(stream)?;
        let kernel = Kernel::Verify {
            values: values.address(),
            expected: expected.address(),
            tally: tally.address(),
            rows,
            period: self.period,
            tolerance: self.tolerance,
        };
        // SAFETY: the sizes were checked here and in `new`, and the guards are held.
        unsafe { self.kernels.launch(kernel) }
    }

    /// From now on, expects exactly `value` everywhere.
    pub fn expect_only(&mut self, value: f32) -> Result<()> {
        self.tolerance = 0.0;
        Ok(self.kernels.stream.fill(&mut self.expected, value)?)
    }

    /// The wrong elements so far, and the checksum.
    pub fn tally(&self) -> Result<(u64, u64)> {
        let tally = self.kernels.stream.read(&self.tally)?;
        Ok((self.elements.abs_diff(tally[0]), tally[1]))
    }
}

#[cfg(test)]
mod tests {
    use ebbtide::{BackendKind, Runtime, bf16};

    use super::*;
    use crate::network::{Network, Piece};
    use crate::{Model, Workload, reference};

    /// The tally of a pass on one rank; a `spoilt` one loses the result of one sublayer.
    fn tally(backend: BackendKind, workload: Workload, spoilt: bool) -> (u64, u64) {
        let model = Model { hidden: 48, layers: 16, ..Model::preset("small").unwrap() };
        let model = Model { intermediate: 24, head_width: 2, ..model };
        let shard = Shard { model: &model, workload, rank: 0, world: 1, whole_experts: false };
        let runtime = Runtime::builder().backend(backend).open().unwrap();
        let kernels = Kernels::<bf16>::load(runtime.stream().unwrap(), &model).unwrap();
        let mut network = Network::new(&kernels, shard, 9).unwrap();
        network.load_input(9).unwrap();
        for sublayer in 0..shard.sublayer_count() {
            let piece = Piece { sublayer, rows: 0..9 };
            let mut sum = network.partial_sum(&piece).unwrap();
            if spoilt && sublayer == 10 {
                kernels.stream.fill(&mut sum, bf16::ZERO).unwrap();
            }
            network.add_norm(&piece, &sum).unwrap();
        }
        let mut check = Check::new(&kernels, shard, &reference::output(shard)).unwrap();
        check.add(&network.normed, 9).unwrap();
        check.tally().unwrap()
    }

    fn one_lost_sublayer_is_caught_on(backend: BackendKind) {
        for workload in [Workload::Projection, Workload::Block] {
            let (right, spoilt) = (tally(backend, workload, false), tally(backend, workload, true));
            assert_eq!(right.0, 0);
            assert!(spoilt.0 > 20 && spoilt.1 != right.1, "{workload}: {spoilt:?}");
        }
    }

    #[test]
    fn one_lost_sublayer_is_caught() {
        one_lost_sublayer_is_caught_on(BackendKind::Host);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn one_lost_sublayer_is_caught_on_a_gpu() {
        one_lost_sublayer_is_caught_on(BackendKind::Cuda);
    }
}
