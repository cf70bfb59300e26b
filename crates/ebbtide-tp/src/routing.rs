//! Which tokens go to which expert.
//!
//! A token's position decides, in place of a trained router. The load is then even, the host knows
//! each GEMM's size without waiting for the device, and tokens that share an expert are evenly
//! spaced, so a GEMM's strides gather and scatter them.

use std::ops::Range;

use crate::Experts;
use crate::values::INPUT_PERIOD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Routing {
    pub experts: usize,
    pub per_token: usize,
    /// Tokens this far apart go to the same experts.
    pub period: usize,
}

/// Tokens a period apart, on their way through one expert.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batch {
    pub expert: usize,
    /// Whether it is the first of these tokens' experts.
    pub is_first: bool,
    /// Counted from the start of the rows that were routed.
    pub first_row: usize,
    pub rows: usize,
    /// Where its activations start, in a buffer with `per_token` rows for each token.
    pub first_activation: usize,
}

/// One rank's part in taking tokens to the ranks that hold their experts. Rows travel in the order
/// of their experts, and come back by the same way.
pub(crate) struct Dispatch {
    /// This rank's tokens. An activation is a row of what it sends.
    pub outgoing: Vec<Batch>,
    /// From one token of those batches to the next.
    pub period: usize,
    /// Runs of neighbouring rows in what it receives, with its own experts counted from 0.
    pub incoming: Vec<Batch>,
    /// Rows, for each rank.
    pub sends: Vec<usize>,
    pub receives: Vec<usize>,
}

impl Routing {
    /// Every token through the same weights.
    pub const DENSE: Self = Self { experts: 1, per_token: 1, period: 1 };

    /// The period is long enough to reach every expert, and odd, as the input's must be.
    pub fn among(&Experts { count, per_token, .. }: &Experts) -> Self {
        let period = count.div_ceil(per_token).max(INPUT_PERIOD) | 1;
        Self { experts: count, per_token, period }
    }

    pub fn experts_of(self, token: usize) -> impl Iterator<Item = usize> {
        let first = token % self.period * self.per_token;
        (first..first + self.per_token).map(move |expert| expert % self.experts)
    }

    pub fn batches(self, tokens: &Range<usize>) -> Vec<Batch> {
        let (mut batches, mut first_activation) = (Vec::new(), 0);
        for first_row in 0..self.period.min(tokens.len()) {
            let rows = (tokens.len() - first_row).div_ceil(self.period);
            for (turn, expert) in self.experts_of(tokens.start + first_row).enumerate() {
                let is_first = turn == 0;
                batches.push(Batch { expert, is_first, first_row, rows, first_activation });
                first_activation += rows;
            }
        }
        batches
    }

    /// The experts that a rank holds, if each is whole on one rank.
    pub fn held_by(self, rank: usize, world: usize) -> Range<usize> {
        rank * self.experts / world..(rank + 1) * self.experts / world
    }

    /// Each rank has `tokens` of its own, in rank order.
    pub fn dispatch(self, rank: usize, world: usize, tokens: usize) -> Dispatch {
        let batches_of = |rank: usize| self.batches(&(rank * tokens..(rank + 1) * tokens));
        let rows_by_expert = |rank| {
            let mut rows = vec![0; self.experts];
            batches_of(rank).iter().for_each(|batch| rows[batch.expert] += batch.rows);
            rows
        };
        let (mut outgoing, ours) = (batches_of(rank), rows_by_expert(rank));
        let starts =
            ours.iter().scan(0, |total, rows| Some(std::mem::replace(total, *total + rows)));
        let mut next: Vec<usize> = starts.collect();
        for batch in &mut outgoing {
            batch.first_activation = next[batch.expert];
            next[batch.expert] += batch.rows;
        }
        let sends = (0..world).map(|to| ours[self.held_by(to, world)].iter().sum()).collect();

        let (mut incoming, mut receives, mut first_row) = (Vec::new(), Vec::new(), 0);
        for from in 0..world {
            let theirs = &rows_by_expert(from)[self.held_by(rank, world)];
            for (expert, &rows) in theirs.iter().enumerate().filter(|(_, rows)| **rows > 0) {
                let first_activation = first_row;
                incoming.push(Batch { expert, is_first: true, first_row, rows, first_activation });
                first_row += rows;
            }
            receives.push(theirs.iter().sum());
        }
        Dispatch { outgoing, period: self.period, incoming, sends, receives }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Model;

    #[test]
    fn each_token_reaches_its_share_of_the_experts_and_none_is_idle() {
        for name in ["mixtral-8x7b", "deepseek-v3"] {
            let routing = Routing::among(&Model::preset(name).unwrap().experts.unwrap());
            let mut reached = vec![BTreeSet::new(); 100];
            for batch in routing.batches(&(16..116)) {
                for row in 0..batch.rows {
                    assert!(reached[batch.first_row + row * routing.period].insert(batch.expert));
                }
            }
            assert!(reached.iter().all(|experts| experts.len() == routing.per_token));
            assert_eq!(BTreeSet::from_iter(reached.iter().flatten()).len(), routing.experts);
        }
    }
}
