//! The right answer, computed in f32 on the CPU with none of the runtime's or the device's help.

use rayon::prelude::*;

use crate::kernels::multiply;
use crate::shape::{Branch, Feed, Shard};
use crate::values::Matrix;

/// Weight rows made at a time, so that a model of any size takes little memory.
const BLOCK_ROWS: usize = 16;

/// The output rows of a pass over `shard` alone, with no collective. For an unsharded model that
/// is what all the ranks should get together.
pub(crate) fn output(shard: Shard<'_>) -> Vec<f32> {
    let (hidden, period) = (shard.model.hidden, shard.period());
    let mut residual = generate(&Matrix::input(period, hidden, period), 0..period);
    let mut normed = residual.clone();
    for index in 0..shard.sublayer_count() {
        let sublayer = shard.sublayer(index);
        for branch in &sublayer.branches {
            add_branch(shard, branch, &normed, &mut residual);
        }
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

/// Takes each expert in turn, with the tokens that go to it.
fn add_branch(shard: Shard<'_>, branch: &Branch, normed: &[f32], residual: &mut [f32]) {
    let hidden = shard.model.hidden;
    for (index, expert) in branch.experts.iter().enumerate() {
        let goes_here = |token: &usize| branch.routing.experts_of(*token).any(|to| to == index);
        let tokens: Vec<_> = (0..shard.period()).filter(goes_here).collect();
        let columns = if branch.feed == Feed::Input { shard.part_of(hidden) } else { 0..hidden };
        let rows = tokens.iter().flat_map(|token| &normed[token * hidden..][columns.clone()]);
        let input: Vec<f32> = rows.copied().collect();
        let fed = match branch.feed {
            Feed::Input => input,
            Feed::FirstColumns => linear(&input, &expert.column_parallel[0]),
            Feed::SwiGlu => {
                let [gate, up] = [0, 1].map(|half| linear(&input, &expert.column_parallel[half]));
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
            }
        };
        for (token, terms) in tokens.iter().zip(linear(&fed, &expert.row_parallel).chunks(hidden)) {
            residual[token * hidden..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
}

fn generate(matrix: &Matrix, rows: std::ops::Range<usize>) -> Vec<f32> {
    let columns = matrix.columns as usize;
    let mut values = vec![0.0; rows.len() * columns];
    rows.zip(values.chunks_mut(columns)).for_each(|(row, out)| matrix.write_row(row, out));
    values
}

fn linear(input: &[f32], weight: &Matrix) -> Vec<f32> {
    let (tokens, outputs) = (input.len() / weight.columns as usize, weight.rows as usize);
    let mut transposed = vec![0.0; outputs * tokens];
    transposed.par_chunks_mut(BLOCK_ROWS * tokens).enumerate().for_each(|(block, out)| {
        let first = block * BLOCK_ROWS;
        let rows = generate(weight, first..first + out.len() / tokens);
        multiply(&rows, input, weight.columns as usize, out);
    });
    let column = |token| transposed.iter().skip(token).step_by(tokens).copied();
    (0..tokens).flat_map(column).collect()
}
