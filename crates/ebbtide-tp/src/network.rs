//! One rank's weights and activations, and the computation between two collectives.

use std::ops::Range;

use ebbtide::{Buffer, Stream};

use crate::Result;
use crate::kernels::{Gemm, Kernel, Kernels};
use crate::shape::{Feed, Shard};
use crate::values::{Float, Matrix};

struct Weights<T: Float> {
    feed: Feed,
    /// `None` if the sublayer has no column-parallel GEMM.
    column_parallel: Option<Buffer<T>>,
    row_parallel: Buffer<T>,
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
        let stack = |matrices: &[Matrix]| -> Result<Buffer<T>> {
            let _tag = ebbtide::tag("weights");
            let mut buffer = stream.alloc(matrices.iter().map(Matrix::len).sum())?;
            fill(kernels, &mut buffer, matrices)?;
            Ok(buffer)
        };
        let weights = (0..shard.sublayer_count()).map(|index| {
            let sublayer = shard.sublayer(index);
            let widens = sublayer.feed != Feed::Input;
            Ok(Weights {
                feed: sublayer.feed,
                column_parallel: widens.then(|| stack(&sublayer.column_parallel)).transpose()?,
                row_parallel: stack(&[sublayer.row_parallel])?,
                gain: stack(&[sublayer.gain])?,
            })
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
        let input =
            Matrix::input(tokens.next_multiple_of(self.shard.world), self.shard.model.hidden);
        fill(self.kernels, &mut self.residual, &[input])?;
        fill(self.kernels, &mut self.normed, &[input])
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
        let stream = self.stream;
        let out = sum.write_on(stream)?;
        // SAFETY: the buffer has the piece's size, and its guard is held.
        unsafe { self.partial_sum_at(piece, out.address()) }?;
        drop(out);
        Ok(sum)
    }

    /// # Safety
    /// `out` must have room for the piece, and be writable in the stream's order.
    pub unsafe fn partial_sum_at(&mut self, piece: &Piece, out: u64) -> Result<()> {
        let (stream, kernels, weights) = (self.stream, self.kernels, &self.weights[piece.sublayer]);
        let (hidden, rows) = (self.shard.model.hidden, piece.rows.len());
        let inner = weights.row_parallel.len() / hidden;
        let normed = self.normed.read_on(stream)?;
        let input = normed.address() + bytes::<T>(piece.rows.start * hidden);
        let workspace = self.workspace.write_on(stream)?;
        let linear = |input, input_stride, weight: &Buffer<T>, inner, out| -> Result<()> {
            let (columns, workspace) = (weight.len() / inner, workspace.address());
            let guard = weight.read_on(stream)?;
            let weight = guard.address();
            let gemm = Gemm { input, input_stride, weight, out, workspace, rows, inner, columns };
            // SAFETY: each call below holds guards for operands of these sizes.
            unsafe { kernels.launch(Kernel::Gemm(gemm)) }
        };
        let Some(column_parallel) = &weights.column_parallel else {
            let own_columns = input + bytes::<T>(self.shard.part_of(hidden).start);
            return linear(own_columns, hidden, &weights.row_parallel, inner, out);
        };

        let _tag = ebbtide::tag("activations");
        let width = column_parallel.len() / hidden;
        let mut wide = stream.alloc::<T>(rows * width)?;
        let wide = wide.write_on(stream)?;
        linear(input, hidden, column_parallel, hidden, wide.address())?;
        if weights.feed == Feed::Queries {
            return linear(wide.address(), width, &weights.row_parallel, inner, out);
        }
        let mut gated = stream.alloc::<T>(rows * inner)?;
        let gated = gated.write_on(stream)?;
        let swiglu =
            Kernel::SwiGlu { input: wide.address(), out: gated.address(), rows, width: inner };
        // SAFETY: the weight stacks two halves of `inner` rows, and both guards are held.
        unsafe { kernels.launch(swiglu) }?;
        linear(gated.address(), inner, &weights.row_parallel, inner, out)
    }

    /// Adds the piece's result to the residual, and norms that for the next sublayer.
    pub fn add_norm(&mut self, piece: &Piece, sum: &Buffer<T>) -> Result<()> {
        assert_eq!(sum.len(), self.elements(piece.rows.len()));
        let stream = self.stream;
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

/// Writes the matrices one after another.
fn fill<T: Float>(kernels: &Kernels<T>, buffer: &mut Buffer<T>, matrices: &[Matrix]) -> Result<()> {
    assert!(matrices.iter().map(Matrix::len).sum::<usize>() <= buffer.len());
    let guard = buffer.write_on(&kernels.stream)?;
    let mut out = guard.address();
    for &matrix in matrices {
        // SAFETY: they fit, as checked above, and the guard is held.
        unsafe { kernels.launch(Kernel::Fill { out, matrix }) }?;
        out += bytes::<T>(matrix.len());
    }
    Ok(())
}

fn bytes<T>(elements: usize) -> u64 {
    (elements * size_of::<T>()) as u64
}
