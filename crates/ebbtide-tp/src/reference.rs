//! The right answer, computed in f32 on the CPU with none of the runtime's or the device's help.

use rayon::prelude::*;

use crate::kernels::multiply;
use crate::shape::{Feed, Shard};
use crate::values::{INPUT_PERIOD, Matrix};

/// Weight rows made at a time, so that a model of any size takes little memory.
const BLOCK_ROWS: usize = 16;

/// The output rows of a pass over `shard` alone, with no collective. For an unsharded model that
/// is what all the ranks should get together.
pub(crate) fn output(shard: Shard<'_>) -> Vec<f32> {
    let hidden = shard.model.hidden;
    let mut residual = generate(&Matrix::input(INPUT_PERIOD, hidden), 0..INPUT_PERIOD);
    let mut normed = residual.clone();
    for index in 0..shard.sublayer_count() {
        let sublayer = shard.sublayer(index);
        let fed = match sublayer.feed {
            Feed::Input => {
                let rows = normed.chunks(hidden);
                rows.flat_map(|row| &row[shard.part_of(hidden)]).copied().collect()
            }
            Feed::Queries => linear(&normed, &sublayer.column_parallel[0]),
            Feed::SwiGlu => {
                let [gate, up] =
                    [0, 1].map(|half| linear(&normed, &sublayer.column_parallel[half]));
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
            }
        };
        let projected = linear(&fed, &sublayer.row_parallel);
        residual.iter_mut().zip(projected).for_each(|(sum, term)| *sum += term);
        let gain = generate(&sublayer.gain, 0..1);
        normed.clear();
        for row in residual.chunks(hidden) {
            let mean_square = row.iter().map(|x| f64::from(x * x)).sum::<f64>() / hidden as f64;
            let rms = (mean_square as f32 + shard.model.norm_epsilon).sqrt();
            normed.extend(row.iter().zip(&gain).map(|(x, gain)| x / rms * gain));
        }
    }
    normed
}

fn generate(matrix: &Matrix, rows: std::ops::Range<usize>) -> Vec<f32> {
    let columns = matrix.columns as usize;
    let mut values = vec![0.0; rows.len() * columns];
    rows.zip(values.chunks_mut(columns)).for_each(|(row, out)| matrix.write_row(row, out));
    values
}

fn linear(input: &[f32], weight: &Matrix) -> Vec<f32> {
    let outputs = weight.rows as usize;
    let mut transposed = vec![0.0; outputs * INPUT_PERIOD];
    transposed.par_chunks_mut(BLOCK_ROWS * INPUT_PERIOD).enumerate().for_each(|(block, out)| {
        let first = block * BLOCK_ROWS;
        let rows = generate(weight, first..first + out.len() / INPUT_PERIOD);
        multiply(&rows, input, weight.columns as usize, out);
    });
    let column = |token| transposed.iter().skip(token).step_by(INPUT_PERIOD).copied();
    (0..INPUT_PERIOD).flat_map(column).collect()
}
