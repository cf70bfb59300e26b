//! One rank's weights for a branch of a sublayer, and the GEMMs that use them.

use ebbtide::Buffer;

use crate::Result;
use crate::kernels::{Gemm, Kernel, Kernels, bytes};
use crate::routing::{Batch, Routing};
use crate::shape::{Branch, Feed, Shard};
use crate::values::{Float, Matrix};

/// Each buffer holds one expert's weight after another.
pub(crate) struct BranchWeights<T: Float> {
    feed: Feed,
    pub routing: Routing,
    /// How many this rank has weights for.
    experts: usize,
    /// `None` if the branch has no column-parallel GEMM.
    column_parallel: Option<Buffer<T>>,
    row_parallel: Buffer<T>,
}

/// Where a branch reads and writes. `out` may be `input` if the branch widens.
pub(crate) struct Operands<'a> {
    pub batches: &'a [Batch],
    /// From one row of a batch to the next, in rows.
    pub step: usize,
    pub input: u64,
    pub out: u64,
    /// Whether `out` holds another branch's result, to be added to.
    pub adds: bool,
    pub workspace: u64,
}

impl<T: Float> BranchWeights<T> {
    pub fn new(kernels: &Kernels<T>, branch: &Branch) -> Result<Self> {
        let experts = || branch.experts.iter();
        let widening: Vec<_> = experts().flat_map(|it| it.column_parallel.clone()).collect();
        let narrowing: Vec<_> = experts().map(|expert| expert.row_parallel).collect();
        Ok(Self {
            feed: branch.feed,
            routing: branch.routing,
            experts: branch.experts.len(),
            column_parallel: (!widening.is_empty())
                .then(|| stack(kernels, &widening))
                .transpose()?,
            row_parallel: stack(kernels, &narrowing)?,
        })
    }

    /// # Safety
    /// `input` and `out` must hold the batches, and `workspace` its bytes. In the stream's order, the
    /// first must be readable and the others writable.
    pub unsafe fn run(
        &self,
        kernels: &Kernels<T>,
        shard: Shard<'_>,
        on: &Operands<'_>,
    ) -> Result<()> {
        let (stream, hidden, batches) = (&kernels.stream, shard.model.hidden, on.batches);
        if batches.is_empty() {
            return Ok(());
        }
        let (token_stride, workspace) = (on.step * hidden, on.workspace);
        let inner = self.row_parallel.len() / self.experts / hidden;
        let row_parallel = self.row_parallel.read_on(stream)?;
        let narrow = |input: u64, input_stride: usize| {
            batches.iter().try_for_each(|batch| {
                let gemm = Gemm {
                    input: input + bytes::<T>(batch.first_activation * input_stride),
                    input_stride,
                    weight: row_parallel.address() + bytes::<T>(batch.expert * hidden * inner),
                    out: on.out + bytes::<T>(batch.first_row * hidden),
                    out_stride: token_stride,
                    adds: on.adds || !batch.is_first,
                    workspace,
                    rows: batch.rows,
                    inner,
                    columns: hidden,
                };
                // SAFETY: each call below holds a guard for an input with a row for each of the
                // batches' rows. Those lie within the caller's, and the weight's guard is held.
                unsafe { kernels.launch(Kernel::Gemm(gemm)) }
            })
        };
        let Some(column_parallel) = &self.column_parallel else {
            return narrow(on.input + bytes::<T>(shard.part_of(hidden).start), hidden);
        };

        let _tag = ebbtide::tag("activations");
        let rows = batches.iter().map(|batch| batch.rows).sum::<usize>();
        let width = column_parallel.len() / self.experts / hidden;
        let column_parallel = column_parallel.read_on(stream)?;
        let mut wide = stream.alloc::<T>(rows * width)?;
        let wide = wide.write_on(stream)?;
        for &Batch { expert, first_row, rows, first_activation, .. } in batches {
            let gemm = Gemm {
                input: on.input + bytes::<T>(first_row * hidden),
                input_stride: token_stride,
                weight: column_parallel.address() + bytes::<T>(expert * width * hidden),
                out: wide.address() + bytes::<T>(first_activation * width),
                out_stride: width,
                adds: false,
                workspace,
                rows,
                inner: hidden,
                columns: width,
            };
            // SAFETY: the batches lie within the caller's rows and `wide`, and the guards are held.
            unsafe { kernels.launch(Kernel::Gemm(gemm)) }?;
        }
        if self.feed == Feed::FirstColumns {
            return narrow(wide.address(), width);
        }
        let mut gated = stream.alloc::<T>(rows * inner)?;
        let gated = gated.write_on(stream)?;
        let swiglu =
            Kernel::SwiGlu { input: wide.address(), out: gated.address(), rows, width: inner };
        // SAFETY: each weight stacks two halves of `inner` rows, and both guards are held.
        unsafe { kernels.launch(swiglu) }?;
        narrow(gated.address(), inner)
    }
}

/// A new buffer of weights, with the matrices one after another.
pub(crate) fn stack<T: Float>(kernels: &Kernels<T>, matrices: &[Matrix]) -> Result<Buffer<T>> {
    let _tag = ebbtide::tag("weights");
    let mut buffer = kernels.stream.alloc(matrices.iter().map(Matrix::len).sum())?;
    kernels.fill(&mut buffer, matrices)?;
    Ok(buffer)
}
