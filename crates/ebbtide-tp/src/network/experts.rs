//! The computation of expert parallelism, around its two all-to-alls. Each step takes the
//! [`Dispatch`] of the sublayer's routing for the rank's own tokens.

use ebbtide::Buffer;

use super::{Network, Piece};
use crate::Result;
use crate::branch::Operands;
use crate::kernels::{Kernel, bytes};
use crate::routing::{Dispatch, Routing};
use crate::values::Float;

impl<T: Float> Network<'_, T> {
    /// Whether [`Self::partial_sum`] has anything to compute.
    pub fn has_partial_sum(&self, sublayer: usize) -> bool {
        !self.weights[sublayer].branches.is_empty()
    }

    /// `None` unless the sublayer has experts that are each whole on one rank.
    pub fn routing(&self, sublayer: usize) -> Option<Routing> {
        self.weights[sublayer].whole_experts.as_ref().map(|experts| experts.routing)
    }

    /// An uninitialised buffer for the rows of an all-to-all.
    #[track_caller]
    pub fn routed_buffer(&self, rows: &[usize]) -> Result<Buffer<T>> {
        let _tag = ebbtide::tag("all-to-all buffer");
        Ok(self.stream.alloc(self.elements(rows.iter().sum()))?)
    }

    /// A copy of each of the rank's `own` tokens for each of its experts.
    pub fn pack(&self, own: &Piece, dispatch: &Dispatch) -> Result<Buffer<T>> {
        let mut packed = self.routed_buffer(&dispatch.sends)?;
        let tokens =
            self.normed.slice(self.elements(own.rows.start)..self.elements(own.rows.end))?;
        let (input, out) = (tokens.read_on(self.stream)?, packed.write_on(self.stream)?);
        for batch in &dispatch.outgoing {
            let kernel = Kernel::MoveRows {
                input: self.row(input.address(), batch.first_row),
                out: self.row(out.address(), batch.first_activation),
                steps: [dispatch.period, 1],
                rows: batch.rows,
                adds: false,
            };
            // SAFETY: the batches lie within the tokens and what is sent, and the guards are held.
            unsafe { self.kernels.launch(kernel) }?;
        }
        drop(out);
        Ok(packed)
    }

    /// Replaces each row that has `arrived` with its expert's result.
    pub fn run_experts(
        &mut self,
        own: &Piece,
        dispatch: &Dispatch,
        arrived: &mut Buffer<T>,
    ) -> Result<()> {
        assert_eq!(arrived.len(), self.elements(dispatch.receives.iter().sum()));
        let (rows, workspace) =
            (arrived.write_on(self.stream)?, self.workspace.write_on(self.stream)?);
        let (input, out, workspace) = (rows.address(), rows.address(), workspace.address());
        let on =
            Operands { batches: &dispatch.incoming, step: 1, input, out, adds: false, workspace };
        let mut experts = self.weights[own.sublayer].whole_experts.iter();
        // SAFETY: the batches lie within what arrived, and both guards are held.
        experts.try_for_each(|experts| unsafe { experts.run(self.kernels, self.shard, &on) })
    }

    /// Adds the `results` of each of the rank's `own` tokens to its row of `sum`, or of a new one.
    pub fn combine(
        &self,
        own: &Piece,
        dispatch: &Dispatch,
        results: &Buffer<T>,
        sum: Option<Buffer<T>>,
    ) -> Result<Buffer<T>> {
        let adds = sum.is_some();
        let mut sum = sum.map_or_else(|| self.collective_buffer(own.rows.len()), Ok)?;
        assert_eq!(sum.len(), self.elements(own.rows.len()));
        assert_eq!(results.len(), self.elements(dispatch.sends.iter().sum()));
        let (input, out) = (results.read_on(self.stream)?, sum.write_on(self.stream)?);
        for batch in &dispatch.outgoing {
            let kernel = Kernel::MoveRows {
                input: self.row(input.address(), batch.first_activation),
                out: self.row(out.address(), batch.first_row),
                steps: [1, dispatch.period],
                rows: batch.rows,
                adds: adds || !batch.is_first,
            };
            // SAFETY: the batches lie within both, whose sizes were checked and guards are held.
            unsafe { self.kernels.launch(kernel) }?;
        }
        drop(out);
        Ok(sum)
    }

    fn row(&self, first: u64, row: usize) -> u64 {
        first + bytes::<T>(self.elements(row))
    }
}
