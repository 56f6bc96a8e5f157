//! A cheaper output head for `q4` and `q5`, in which it would be a fifth to a half of the bytes read.
//!
//! Every logit is estimated with 4-bit weights, and the best are computed again with 8-bit ones.
//! Any other that comes to matter is computed again then: see [`Logits`](crate::sampling::Logits).

use candle_core::Tensor;
use cpu_kernels::{Cpu, Matrix, Precision, Product, Table};

use super::loader::Loader;
use super::ops::map_rows;
use crate::Result;
use crate::checkpoint::{Packing, Slice, pack};
use crate::sampling::{best_tokens, make_exact};

pub(super) struct Screened {
    rough: Matrix,
    pub exact: Table,
}

impl Screened {
    pub fn load(loader: &mut Loader, weights: Slice) -> Result<Self> {
        let Loader { cpu, arena, .. } = loader;
        let exact = weights.to_table(cpu, arena)?;
        Ok(Self { rough: pack(cpu, arena, Packing::FromFloats(Precision::Q4), &[weights])?, exact })
    }

    pub fn forward(&self, cpu: &Cpu, x: &Tensor) -> Result<Tensor> {
        let (outputs, width) = (self.rough.outputs(), self.rough.inputs());
        map_rows(x, |x| {
            let mut logits = Product::of(&self.rough).compute(&cpu.pool, x);
            cpu.pool.for_each_chunk(&mut logits, outputs, |row, logits| {
                let best = best_tokens(logits);
                make_exact(logits, &best, self.exact.products(&x[row * width..][..width], &best));
            });
            logits
        })
    }
}
