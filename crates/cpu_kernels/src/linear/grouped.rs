//! A product in which each token goes through a few matrices of its own choice.

use super::Matrix;
use super::inputs::Inputs;
use super::part::side_by_side;
use super::tiling::Run;
use crate::{Pool, RowOp};

/// Each token's choices, laid out as one row for each, with the rows of a matrix together.
pub struct Routes {
    per_token: usize,
    /// For each token's choices, in the given order, their rows. Each row occurs once.
    rows: Vec<usize>,
    runs: Vec<Run>,
}

impl Routes {
    /// `choices` has `per_token` indices of matrices for each token.
    pub fn new(choices: &[usize], per_token: usize) -> Self {
        assert!(per_token > 0 && choices.len().is_multiple_of(per_token));
        // A counting sort: first each matrix's count, and then its next free row.
        let mut next = vec![0; choices.iter().max().map_or(0, |last| last + 1)];
        choices.iter().for_each(|&matrix| next[matrix] += 1);
        let (mut runs, mut end) = (Vec::new(), 0);
        for (matrix, count) in next.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            let rows = end..end + *count;
            (*count, end) = (rows.start, rows.end);
            runs.push(Run { matrix, rows });
        }
        let take_row = |&matrix: &usize| {
            next[matrix] += 1;
            next[matrix] - 1
        };
        Self { per_token, rows: choices.iter().map(take_row).collect(), runs }
    }

    /// Adds to each row of `routed` the bias of the matrix that it chose.
    pub fn add_biases(&self, pool: &Pool, routed: &mut [f32], biases: &[Vec<f32>]) {
        pool.for_each_chunk(routed, routed.len() / self.rows.len(), |row, sums| {
            let run = &self.runs[self.runs.partition_point(|run| run.rows.end <= row)];
            sums.iter_mut().zip(&biases[run.matrix]).for_each(|(sum, bias)| *sum += bias);
        });
    }

    /// For each token, its `residual` plus its rows of `routed` times their `weights`, which are in
    /// the order of the choices. They are added in that order.
    pub fn mix(
        &self,
        pool: &Pool,
        routed: &[f32],
        weights: &[f32],
        residual: Option<&[f32]>,
    ) -> Vec<f32> {
        let width = routed.len() / self.rows.len();
        let len = routed.len() / self.per_token;
        assert!(weights.len() == self.rows.len() && residual.is_none_or(|all| all.len() == len));
        let mut mixed = residual.map_or_else(|| vec![0.0; len], <[f32]>::to_vec);
        pool.for_each_chunk(&mut mixed, width, |token, sums| {
            for choice in token * self.per_token..(token + 1) * self.per_token {
                let (row, weight) =
                    (&routed[self.rows[choice] * width..][..width], weights[choice]);
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            }
        });
        mixed
    }
}

/// `before(input) × matrixᵀ` for each row of the `routes`, with the matrix that the row chose.
///
/// A row gets the bits that a [`Product`](super::Product) with its matrix would give it.
#[derive(Clone, Copy)]
pub struct GroupedProduct<'a> {
    pub before: Option<RowOp<'a>>,
    /// Each stack has a matrix for every choice, all of one shape and format. The stacks read the
    /// same input, and their outputs lie side by side.
    pub stacks: &'a [Vec<Matrix>],
    pub routes: &'a Routes,
}

impl GroupedProduct<'_> {
    /// `input` has a row for each token.
    pub fn of_tokens(self, pool: &Pool, input: &[f32]) -> Vec<f32> {
        let Routes { rows, per_token, .. } = self.routes;
        let mut tokens = vec![0; rows.len()];
        rows.iter().enumerate().for_each(|(choice, &row)| tokens[row] = choice / per_token);
        let mut inputs = self.inputs(input);
        assert_eq!(inputs.rows() * per_token, rows.len());
        inputs.sources = Some(&tokens);
        self.compute(pool, inputs)
    }

    /// `input` has the rows of the routes, as another grouped product gave them.
    pub fn of_routed(self, pool: &Pool, input: &[f32]) -> Vec<f32> {
        self.compute(pool, self.inputs(input))
    }

    fn inputs<'a>(&'a self, input: &'a [f32]) -> Inputs<'a> {
        Inputs::new(&self.stacks[0][0], input, self.before)
    }

    fn compute(self, pool: &Pool, inputs: Inputs) -> Vec<f32> {
        let stacks = self.stacks.iter().map(Vec::as_slice);
        side_by_side(pool, inputs, stacks, &self.routes.runs, [None; 2])
    }
}
