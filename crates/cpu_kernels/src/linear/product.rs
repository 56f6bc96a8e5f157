//! A matrix product in which every token goes through the same weights.

use super::Matrix;
use super::inputs::Inputs;
use super::part::side_by_side;
use super::tiling::Run;
use crate::{Pool, RowOp};

/// `before(input) × matricesᵀ + bias + residual`, with one row of `input` and `residual` per token.
#[derive(Clone, Copy, Default)]
pub struct Product<'a> {
    pub before: Option<RowOp<'a>>,
    /// They read the same input, in any formats, and their outputs lie side by side.
    pub matrices: &'a [Matrix],
    pub bias: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
}

impl<'a> Product<'a> {
    /// One matrix and nothing else.
    pub fn of(matrix: &'a Matrix) -> Self {
        Self { matrices: std::slice::from_ref(matrix), ..Self::default() }
    }

    pub fn compute(self, pool: &Pool, input: &[f32]) -> Vec<f32> {
        let inputs = Inputs::new(&self.matrices[0], input, self.before);
        let run = Run { matrix: 0, rows: 0..inputs.rows() };
        side_by_side(pool, inputs, self.matrices.chunks(1), &[run], [self.bias, self.residual])
    }
}
