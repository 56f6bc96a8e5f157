//! Evening out a matrix's columns before it is rounded.
//!
//! A group's rounding error grows with the length of its weights times that of its inputs. A model
//! is free to give a channel huge inputs and tiny weights, as with a large gain in a norm, and that
//! channel's noise would drown its group. So each column is divided by about its size, and its input
//! is multiplied by that. The product stays as it was, however the model split the scale.

use crate::Pool;
use crate::tile::EvenSplit;

/// A fixed share of work, so that the sums do not depend on the number of threads.
const ROWS_AT_ONCE: usize = 128;

/// What each column of a matrix is divided by.
pub(super) struct Balance(Vec<f32>);

impl Balance {
    /// A column's size is its mean magnitude. The root mean square would follow the one huge weight that
    /// a trained model has where its inputs are hugest, and make those larger still.
    pub fn of(
        pool: &Pool,
        (outputs, inputs): (usize, usize),
        read_row: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Self {
        let parts = EvenSplit::new(outputs, ROWS_AT_ONCE);
        let sums = pool.map(parts.parts, |part| {
            let (mut row, mut sums) = (vec![0.0; inputs], vec![0.0; inputs]);
            for output in parts.range(part) {
                read_row(output, &mut row);
                // Each row has scales of its own, so a large one must count no more than the rest.
                let factor = inputs as f32 / sum_of_magnitudes(&row);
                if factor.is_normal() {
                    sums.iter_mut()
                        .zip(&row)
                        .for_each(|(sum, weight)| *sum += weight.abs() * factor);
                }
            }
            sums
        });
        let mean = |input| sums.iter().map(|part| part[input]).sum::<f32>() / outputs as f32;
        let mut sizes: Vec<f32> = (0..inputs).map(mean).collect();
        to_divisors(&mut sizes);
        Self(sizes)
    }

    pub fn divide(&self, weights: &mut [f32]) {
        for (weight, &size) in weights.iter_mut().zip(&self.0) {
            *weight /= if size > 0.0 { size } else { 1.0 };
        }
    }

    #[inline(always)]
    pub fn multiply(&self, values: &mut [f32]) {
        values.iter_mut().zip(&self.0).for_each(|(value, size)| *value *= size);
    }
}

/// Turns the sizes of some channels into what they are to be divided by. The median becomes one.
///
/// If the other operand's channels are alike, the error is least when each takes the root of a size.
/// That measures best on real models. A size far from the rest is more likely made up for by the other
/// operand, so all but a factor of three of it is removed.
pub fn to_divisors(sizes: &mut [f32]) {
    let mut alive: Vec<f32> = sizes.iter().copied().filter(|size| size.is_normal()).collect();
    alive.sort_unstable_by(f32::total_cmp);
    let median = alive.get(alive.len() / 2).copied().unwrap_or(1.0);
    for size in sizes {
        *size /= median;
        *size /= size.sqrt().clamp(1.0 / 3.0, 3.0);
    }
}

/// In several sums side by side, so that it vectorises.
fn sum_of_magnitudes(row: &[f32]) -> f32 {
    let ((chunks, rest), mut sums) = (row.as_chunks::<16>(), [0.0; 16]);
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, weight)| *sum += weight.abs());
    }
    sums.iter().chain(rest).map(|value| value.abs()).sum()
}
