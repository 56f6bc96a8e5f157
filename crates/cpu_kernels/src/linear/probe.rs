//! Loops that do nothing but read or multiply, for the `roofline` example to time.

use std::hint::black_box;

use super::Matrix;
use crate::Cpu;
use crate::isa::dispatch;
use crate::simd::Simd;
use crate::simd::ops::*;

/// Reads every byte of `matrices` once, on all threads.
pub fn read_weights(cpu: &Cpu, matrices: &[Matrix]) {
    #[inline(always)]
    fn read<S: Simd>(simd: S, words: &[i32]) {
        let mut folded = simd.i32().zero();
        for chunk in words.chunks_exact(S::LANES) {
            simd.prefetch(chunk.as_ptr().wrapping_add(1024).cast());
            folded = simd.i32().xor(folded, simd.i32().load(chunk));
        }
        black_box(folded);
    }
    cpu.pool.for_each(matrices.len(), |index| {
        let words = bytemuck::cast_slice(&matrices[index].panels);
        dispatch!(cpu.isa, |simd| read(simd, words))
    });
}

/// Runs dot products of bytes on all threads, out of the L1 cache and with no unpacking, widening
/// or scaling. Returns the number of multiply-adds.
pub fn multiply(cpu: &Cpu) -> usize {
    const ROWS: usize = 5;
    #[inline(always)]
    fn run<S: Simd>(simd: S, inputs: &[[i32; ROWS]]) -> usize {
        const PASSES: usize = 200;
        let i = simd.i32();
        let weights = black_box([i.splat(1); 2]);
        let mut sums = [[i.zero(); 2]; ROWS];
        for _ in 0..PASSES {
            for words in inputs {
                for row in 0..ROWS {
                    for half in 0..2 {
                        let (sum, input) = (sums[row][half], i.splat(words[row]));
                        sums[row][half] = match S::NARROW_SUMS {
                            true => simd.dot_narrow(sum, weights[half], input),
                            false => simd.dot_bytes(sum, weights[half], input, 0),
                        };
                    }
                }
            }
        }
        black_box(sums);
        PASSES * inputs.len() * ROWS * S::WIDTH * 4
    }
    let inputs = black_box([[1; ROWS]; 500]);
    let counts =
        cpu.pool.map(64 * cpu.pool.threads(), |_| dispatch!(cpu.isa, |simd| run(simd, &inputs)));
    counts.into_iter().sum()
}
