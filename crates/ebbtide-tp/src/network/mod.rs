//! One rank's weights and activations, and the computation between two collectives.

mod experts;

use std::ops::Range;

use ebbtide::{Buffer, Readable, Stream, Writable};

use crate::Result;
use crate::branch::{BranchWeights, Operands, stack};
use crate::kernels::{Kernel, Kernels, bytes};
use crate::shape::Shard;
use crate::values::{Float, Matrix};

struct Weights<T: Float> {
    /// Those of which every rank has a part.
    branches: Vec<BranchWeights<T>>,
    whole_experts: Option<BranchWeights<T>>,
    gain: Buffer<T>,
}

/// Some token rows of one sublayer: the work that one collective completes.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub sublayer: usize,
    pub rows: Range<usize>,
}

/// Everything that is resident during a pass.
pub(crate) struct Network<'a, T: Float> {
    pub shard: Shard<'a>,
    pub stream: &'a Stream,
    kernels: &'a Kernels<T>,
    weights: Vec<Weights<T>>,
    workspace: Buffer<u8>,
    residual: Buffer<T>,
    /// Each sublayer's input, and after the last, the pass's output.
    pub normed: Buffer<T>,
}

impl<'a, T: Float> Network<'a, T> {
    /// Has room for `tokens`, rounded up so that the ranks divide them.
    pub fn new(kernels: &'a Kernels<T>, shard: Shard<'a>, tokens: usize) -> Result<Self> {
        let stream = &kernels.stream;
        let weights = (0..shard.sublayer_count()).map(|index| {
            let sublayer = shard.sublayer(index);
            let branches = sublayer.branches.iter().map(|it| BranchWeights::new(kernels, it));
            let mut branches = branches.collect::<Result<Vec<_>>>()?;
            let whole_experts = branches.pop_if(|branch| shard.holds_whole(branch.routing));
            Ok(Weights { branches, whole_experts, gain: stack(kernels, &[sublayer.gain])? })
        });
        let weights = weights.collect::<Result<_>>()?;
        let _tag = ebbtide::tag("resident activations");
        let len = tokens.next_multiple_of(shard.world) * shard.model.hidden;
        let (residual, normed) = (stream.alloc(len)?, stream.alloc(len)?);
        let _tag = ebbtide::tag("GEMM workspace");
        let workspace = stream.alloc(kernels.workspace_bytes())?;
        Ok(Self { shard, stream, kernels, weights, workspace, residual, normed })
    }

    /// Puts the input in place for a pass.
    pub fn load_input(&mut self, tokens: usize) -> Result<()> {
        let rows = tokens.next_multiple_of(self.shard.world);
        let input = Matrix::input(rows, self.shard.model.hidden, self.shard.period());
        self.kernels.fill(&mut self.residual, &[input])?;
        self.kernels.fill(&mut self.normed, &[input])
    }

    /// The elements in `rows` tokens.
    pub fn elements(&self, rows: usize) -> usize {
        rows * self.shard.model.hidden
    }

    /// An uninitialised buffer for a collective on `rows` tokens.
    #[track_caller]
    pub fn collective_buffer(&self, rows: usize) -> Result<Buffer<T>> {
        let _tag = ebbtide::tag("all-reduce buffer");
        Ok(self.stream.alloc(self.elements(rows))?)
    }

    /// This rank's term of the piece's result, in a new buffer.
    #[track_caller]
    pub fn partial_sum(&mut self, piece: &Piece) -> Result<Buffer<T>> {
        let mut sum = self.collective_buffer(piece.rows.len())?;
        self.partial_sum_into(piece, &mut sum)?;
        Ok(sum)
    }

    pub fn partial_sum_into(
        &mut self,
        piece: &Piece,
        sum: &mut impl Writable<Element = T>,
    ) -> Result<()> {
        let (stream, mut sum) = (self.stream, sum.view_mut());
        assert_eq!(sum.len(), self.elements(piece.rows.len()));
        let out = sum.write_on(stream)?;
        // SAFETY: the buffer has the piece's size, and its guard is held.
        unsafe { self.partial_sum_at(piece, out.address()) }
    }

    /// # Safety
    /// `out` must have room for the piece, and be writable in the stream's order.
    pub unsafe fn partial_sum_at(&mut self, piece: &Piece, out: u64) -> Result<()> {
        assert!(self.elements(piece.rows.end) <= self.normed.len());
        let offset = bytes::<T>(self.elements(piece.rows.start));
        let normed = self.normed.read_on(self.stream)?;
        let workspace = self.workspace.write_on(self.stream)?;
        let (input, workspace) = (normed.address() + offset, workspace.address());
        for (index, branch) in self.weights[piece.sublayer].branches.iter().enumerate() {
            let (batches, step) = (&branch.routing.batches(&piece.rows), branch.routing.period);
            let on = Operands { batches, step, input, out, adds: index > 0, workspace };
            // SAFETY: the caller vouches for `out`, and the other two guards are held.
            unsafe { branch.run(self.kernels, self.shard, &on) }?;
        }
        Ok(())
    }

    /// Adds the piece's result to the residual, and norms that for the next sublayer.
    pub fn add_norm(&mut self, piece: &Piece, sum: &impl Readable<Element = T>) -> Result<()> {
        let (stream, sum) = (self.stream, sum.view());
        assert_eq!(sum.len(), self.elements(piece.rows.len()));
        let sum = sum.read_on(stream)?;
        // SAFETY: the buffer has the piece's size, and its guard is held.
        unsafe { self.add_norm_at(piece, sum.address(), false) }
    }

    /// As [`Self::add_norm`], but the normed rows replace `sum`.
    pub fn add_norm_in_place(&mut self, piece: &Piece, sum: &mut Buffer<T>) -> Result<()> {
        assert_eq!(sum.len(), self.elements(piece.rows.len()));
        let stream = self.stream;
        let sum = sum.write_on(stream)?;
        // SAFETY: the buffer has the piece's size, and its guard is held.
        unsafe { self.add_norm_at(piece, sum.address(), true) }
    }

    /// # Safety
    /// `term` must hold the piece, and be readable (`in_place`: writable) in the stream's order.
    pub unsafe fn add_norm_at(&mut self, piece: &Piece, term: u64, in_place: bool) -> Result<()> {
        assert!(self.elements(piece.rows.end) <= self.residual.len());
        let offset = bytes::<T>(self.elements(piece.rows.start));
        let gain = self.weights[piece.sublayer].gain.read_on(self.stream)?;
        let residual = self.residual.write_on(self.stream)?;
        let normed = self.normed.write_on(self.stream)?;
        let kernel = Kernel::AddNorm {
            term,
            residual: residual.address() + offset,
            gain: gain.address(),
            out: if in_place { term } else { normed.address() + offset },
            rows: piece.rows.len(),
        };
        // SAFETY: the rows are within the resident buffers, whose guards are held.
        unsafe { self.kernels.launch(kernel) }
    }
}
