//! Generated models, and a server process to talk to. Shared by the tests and the benchmark.

// Each of them uses a part.
#![allow(dead_code)]

mod model;
mod server;

pub use model::Shape;
pub use server::*;

/// The largest difference between two tables of logits, over the largest logit in the first.
pub fn relative_difference(expected: &[Vec<f32>], found: &[Vec<f32>]) -> f32 {
    let (expected, found) = (expected.concat(), found.concat());
    assert_eq!(expected.len(), found.len());
    let largest =
        |values: Vec<f32>| values.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap();
    largest(expected.iter().zip(found).map(|(a, b)| a - b).collect()) / largest(expected)
}
