//! The kernels on the CPU. They run on a stream's thread and spread over rayon's.

use rayon::prelude::*;

use super::{Gemm, Kernel};
use crate::values::{Float, mix};

const GEMM_BLOCK_ROWS: usize = 256;
/// Keeps a task much longer than the cost of handing it out.
const TASK_ROWS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Device {
    pub hidden: usize,
    pub epsilon: f32,
}

impl Device {
    /// # Safety
    /// As for [`super::Kernels::launch`].
    pub unsafe fn run<T: Float>(self, kernel: Kernel) {
        let hidden = self.hidden;
        // SAFETY: the lengths are those in each kernel's description, and the only operands that
        // may be the same memory never get two slices.
        unsafe {
            match kernel {
                Kernel::Fill { out, matrix } => {
                    let rows =
                        slice_mut::<T>(out, matrix.len()).par_chunks_mut(matrix.columns as usize);
                    let rows = rows.enumerate().with_min_len(TASK_ROWS);
                    rows.for_each(|(row, out)| matrix.write_row(row, out));
                }
                Kernel::Gemm(call) => gemm::<T>(
                    call,
                    slice(call.input, (call.rows - 1) * call.input_stride + call.inner),
                    slice(call.weight, call.columns * call.inner),
                    slice_mut(call.out, (call.rows - 1) * call.out_stride + call.columns),
                ),
                Kernel::SwiGlu { input, out, rows, width } => {
                    swiglu::<T>(slice(input, 2 * rows * width), slice_mut(out, rows * width), width)
                }
                Kernel::MoveRows { input, out, steps, rows, adds } => {
                    let [from, to] = steps.map(|step| ((rows - 1) * step + 1) * hidden);
                    self.move_rows::<T>(slice(input, from), slice_mut(out, to), steps, adds)
                }
                Kernel::AddNorm { term, residual, gain, out, rows } => self.add_norm::<T>(
                    (term != out).then(|| slice(term, rows * hidden)),
                    slice_mut(residual, rows * hidden),
                    slice(gain, hidden),
                    slice_mut(out, rows * hidden),
                ),
                Kernel::Verify { values, expected, tally, rows, period, tolerance } => {
                    let expected = slice(expected, period * hidden);
                    let found = self.verify::<T>(slice(values, rows * hidden), expected, tolerance);
                    let tally = slice_mut::<u64>(tally, 2);
                    tally.iter_mut().zip(found).for_each(|(sum, n)| *sum = sum.wrapping_add(n));
                }
            }
        }
    }

    fn move_rows<T: Float>(self, input: &[T], out: &mut [T], steps: [usize; 2], adds: bool) {
        let [from, to] = steps.map(|step| step * self.hidden);
        let rows = out.par_chunks_mut(to).zip(input.par_chunks(from));
        rows.with_min_len(TASK_ROWS).for_each(|(out, input)| {
            for (out, &value) in out.iter_mut().zip(&input[..self.hidden]) {
                *out = if adds { T::narrow(out.widen() + value.widen()) } else { value };
            }
        });
    }

    /// With no `term`, `out` holds it.
    fn add_norm<T: Float>(self, term: Option<&[T]>, residual: &mut [T], gain: &[T], out: &mut [T]) {
        let hidden = self.hidden;
        let rows = residual.par_chunks_mut(hidden).zip(out.par_chunks_mut(hidden));
        rows.enumerate().with_min_len(TASK_ROWS).for_each(|(row, (residual, out))| {
            let term = term.map_or(&*out, |term| &term[row * hidden..][..hidden]);
            for (sum, term) in residual.iter_mut().zip(term) {
                *sum = T::narrow(sum.widen() + term.widen());
            }
            // Separate running sums let the compiler use vector instructions.
            let mut squares = [0.0; 16];
            for part in residual.chunks(squares.len()) {
                squares.iter_mut().zip(part).for_each(|(sum, x)| *sum += x.widen() * x.widen());
            }
            let scale = (squares.iter().sum::<f32>() / hidden as f32 + self.epsilon).sqrt().recip();
            for ((out, sum), gain) in out.iter_mut().zip(&*residual).zip(gain) {
                *out = T::narrow(sum.widen() * scale * gain.widen());
            }
        });
    }

    fn verify<T: Float>(self, values: &[T], expected: &[f32], tolerance: f32) -> [u64; 2] {
        let tally_row = |(row, values): (usize, &[T])| {
            let expected = &expected[row * self.hidden % expected.len()..];
            let (mut right, mut checksum) = (0, 0u64);
            for (column, (value, expected)) in values.iter().zip(expected).enumerate() {
                let value = value.widen();
                let is_close = (value - expected).abs() <= tolerance * expected.abs().max(1.0);
                let place = mix((row * self.hidden + column) as u32);
                right += u64::from(is_close);
                checksum += u64::from(mix(place ^ value.to_bits()));
            }
            [right, checksum]
        };
        let rows = values.par_chunks(self.hidden).enumerate().with_min_len(TASK_ROWS);
        rows.map(tally_row).reduce(|| [0; 2], |a, b| [a[0] + b[0], a[1].wrapping_add(b[1])])
    }
}

fn gemm<T: Float>(call: Gemm, input: &[T], weight: &[T], out: &mut [T]) {
    let weight: Vec<f32> = weight.iter().map(|value| value.widen()).collect();
    let inputs = input.par_chunks(GEMM_BLOCK_ROWS * call.input_stride);
    let blocks = out.par_chunks_mut(GEMM_BLOCK_ROWS * call.out_stride).zip(inputs);
    blocks.for_each_init(<(Vec<f32>, Vec<f32>)>::default, |(wide, product), (out, input)| {
        wide.clear();
        for row in input.chunks(call.input_stride) {
            wide.extend(row[..call.inner].iter().map(|value| value.widen()));
        }
        product.resize(wide.len() / call.inner * call.columns, 0.0);
        multiply(wide, &weight, call.inner, product);
        for (out, product) in out.chunks_mut(call.out_stride).zip(product.chunks(call.columns)) {
            let row = out.iter_mut().zip(product);
            match call.adds {
                true => row.for_each(|(out, value)| *out = T::narrow(out.widen() + value)),
                false => row.for_each(|(out, value)| *out = T::narrow(*value)),
            }
        }
    });
}

/// `out = a × bᵀ`, where the rows of both are `inner` long.
pub(crate) fn multiply(a: &[f32], b: &[f32], inner: usize, out: &mut [f32]) {
    let (rows, columns) = (a.len() / inner, b.len() / inner);
    assert_eq!(out.len(), rows * columns);
    let (a, b, out) = (a.as_ptr(), b.as_ptr(), out.as_mut_ptr());
    let (stride, out_stride) = (inner as isize, columns as isize);
    // SAFETY: the sizes and strides come from the slices' own lengths.
    unsafe {
        matrixmultiply::sgemm(
            rows, inner, columns, 1.0, a, stride, 1, b, 1, stride, 0.0, out, out_stride, 1,
        );
    }
}

fn swiglu<T: Float>(input: &[T], out: &mut [T], width: usize) {
    let rows = out.par_chunks_mut(width).zip(input.par_chunks(2 * width));
    rows.with_min_len(TASK_ROWS).for_each(|(out, input)| {
        for ((out, gate), up) in out.iter_mut().zip(input).zip(&input[width..]) {
            let gate = gate.widen();
            *out = T::narrow(gate / (1.0 + (-gate).exp()) * up.widen());
        }
    });
}

unsafe fn slice<'a, T>(address: u64, len: usize) -> &'a [T] {
    // SAFETY: on the host backend an address is a pointer, and the caller vouches for it.
    unsafe { std::slice::from_raw_parts(address as *const T, len) }
}

unsafe fn slice_mut<'a, T>(address: u64, len: usize) -> &'a mut [T] {
    // SAFETY: as in `slice`.
    unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) }
}
