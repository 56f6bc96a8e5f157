//! The innermost loop of a quantised linear layer.

use super::inputs::InputGroup;
use super::layout::{Coding, ROTATED_GROUP, STRIPE, STRIPE_INPUTS};
use super::unpack::{Codes, load_factors};
use crate::simd::Simd;
use crate::simd::ops::*;
use crate::tile::{Prefetcher, Sums, Tile, add_narrow};

/// A loop of at most four turns, written out where it is too long for the compiler to do that.
macro_rules! each_of_four {
    ($turn:ident < $turns:expr, unrolled if $unrolled:expr, $body:block) => {
        if const { $unrolled } {
            each_of_four!(@ $turn, $turns, $body, 0 1 2 3);
        } else {
            for $turn in 0..$turns $body
        }
    };
    (@ $turn:ident, $turns:expr, $body:block, $($number:literal)+) => {
        $(if $number < $turns {
            let $turn = $number;
            $body
        })+
    };
}

/// Multiplies `ROWS` rows of inputs by one panel. Each group is summed exactly, in integers, and
/// then scaled and added in f32, in order.
///
/// Meanwhile it prefetches `upcoming`, evenly, so that memory works while the multipliers do.
#[inline(always)]
pub(super) fn int_tile<
    S: Simd,
    const BITS: usize,
    const LEVELS: bool,
    const GROUP: usize,
    const RUN: usize,
    const ROWS: usize,
>(
    simd: S,
    coding: Coding,
    panel: &[u8],
    inputs: &[[InputGroup<GROUP>; ROWS]],
    upcoming: (*const u8, usize),
) -> Tile<S, ROWS> {
    if const { ROWS > S::INT_ROWS } {
        unreachable!("a tile too tall for the registers");
    }
    if const { if S::NARROW_SUMS { RUN == 0 && BITS * GROUP != 8 * ROTATED_GROUP } else { RUN > 0 } }
    {
        unreachable!("sums of a width that this instruction set does not use");
    }
    let format = coding.constant::<BITS, GROUP>();
    let (f, i, codes) = (simd.f32(), simd.i32(), Codes::<S, BITS, LEVELS>::new(simd, coding));
    let stay_packed = Codes::<S, BITS, LEVELS>::STAY_PACKED;
    let block_groups = format.block() / GROUP;
    assert!(panel.len() * block_groups == inputs.len() * format.block_bytes() * S::WIDTH);
    assert!(inputs.len() & (block_groups - 1) == 0);
    let turns = GROUP / STRIPE_INPUTS / stripes_per_turn(BITS, LEVELS, GROUP, RUN);
    let mut prefetcher = Prefetcher::new(upcoming, inputs.len() * turns);

    let mut tile = [[f.zero(); 2]; ROWS];
    let (mut header, mut words) = (panel.as_ptr(), panel.as_ptr());
    for (index, group) in inputs.iter().enumerate() {
        let in_block = index & (block_groups - 1);
        if in_block == 0 {
            (header, words) = (words, words.wrapping_add(format.header_bytes() * S::WIDTH));
        }
        let mut sums = [[i.zero(); 2]; ROWS];
        if GROUP != ROTATED_GROUP || RUN == 0 {
            for row in 0..ROWS {
                let starts = &group[row].starts;
                sums[row] = [i.splat(starts[0]), i.splat(starts[usize::from(stay_packed)])];
            }
        }
        if S::PAIRS_ROWS {
            for _ in 0..turns {
                prefetcher.advance(simd);
            }
            // SAFETY: the assertions above put whole blocks in the panel for all the groups.
            sums = unsafe { add_in_pairs(simd, codes, sums, words.cast(), group) };
        } else {
            each_of_four!(turn < turns, unrolled if RUN > 0, {
                prefetcher.advance(simd);
                // SAFETY: likewise.
                sums = unsafe {
                    add_turn::<S, BITS, LEVELS, GROUP, RUN, ROWS>(simd, codes, sums, words.cast(), group, turn)
                };
            });
        }
        words = words.wrapping_add(GROUP * BITS / 8 * S::WIDTH);
        // SAFETY: likewise.
        let mut scales = unsafe { load_factors(simd, format, header, (in_block, 0)) };
        if stay_packed {
            scales[1] = f.mul(scales[1], f.splat(1.0 / 16.0));
            sums.iter_mut().for_each(|[lower, both]| *both = i.sub(*both, *lower));
        }
        for row in 0..ROWS {
            for half in 0..2 {
                let scale = f.mul(scales[half], f.splat(group[row].scale));
                tile[row][half] = f.mul_add(i.to_float(sums[row][half]), scale, tile[row][half]);
            }
        }
        if format.has_offsets {
            // SAFETY: likewise.
            let offsets = unsafe { load_factors(simd, format, header, (in_block, 1)) };
            for row in 0..ROWS {
                for half in 0..2 {
                    let sum = f.splat(group[row].sum);
                    tile[row][half] = f.mul_add(sum, offsets[half], tile[row][half]);
                }
            }
        }
    }
    tile
}

/// A run, or few enough for the compiler to unroll. Two stripes of nibbles are as long as one of bytes.
#[inline(always)]
const fn stripes_per_turn(bits: usize, has_levels: bool, group: usize, run: usize) -> usize {
    match run {
        0 if bits == 4 && !has_levels && group > STRIPE_INPUTS => 2,
        ..STRIPE => 1,
        _ => run / STRIPE,
    }
}

/// # Safety
/// `words` must hold one group of codes, and `turn` must lie within it.
#[inline(always)]
unsafe fn add_turn<
    S: Simd,
    const BITS: usize,
    const LEVELS: bool,
    const GROUP: usize,
    const RUN: usize,
    const ROWS: usize,
>(
    simd: S,
    codes: Codes<S, BITS, LEVELS>,
    mut sums: Sums<S, ROWS>,
    words: *const i32,
    group: &[InputGroup<GROUP>; ROWS],
    turn: usize,
) -> Sums<S, ROWS> {
    let (i, stripes) = (simd.i32(), stripes_per_turn(BITS, LEVELS, GROUP, RUN));
    let zeros = [[i.zero(); 2]; ROWS];
    let mut narrow = zeros;
    if GROUP == ROTATED_GROUP && RUN > 0 {
        for row in 0..ROWS {
            narrow[row] = [i.splat(group[row].starts[turn % 4]); 2];
        }
    }
    for stripe in turn * stripes..(turn + 1) * stripes {
        for step in 0..STRIPE {
            if RUN == 2 && step == 2 {
                (sums, narrow) = (add_narrow(simd, sums, narrow), zeros);
            }
            // SAFETY: the caller's promise.
            let weights = unsafe {
                codes.load(words.add(stripe * Codes::<S, BITS, LEVELS>::STRIPE_WORDS), step)
            };
            for row in 0..ROWS {
                // SAFETY: the caller's promise. A bounds check here would make the compiler load
                // a whole stripe's inputs first, and spill them.
                let inputs = unsafe {
                    simd.load_inputs(group[row].codes.as_ptr().add(stripe * STRIPE_INPUTS), step)
                };
                for half in 0..2 {
                    let (sum, narrow, weights) =
                        (&mut sums[row][half], &mut narrow[row][half], weights[half]);
                    match RUN {
                        0 => *sum = simd.dot_bytes(*sum, weights, inputs, step),
                        1 => {
                            *sum = simd.add_narrow(*sum, simd.dot_narrow(i.zero(), weights, inputs))
                        }
                        _ => *narrow = simd.dot_narrow(*narrow, weights, inputs),
                    }
                }
            }
        }
    }
    if RUN > 1 { add_narrow(simd, sums, narrow) } else { sums }
}

/// A whole group, two rows at a time. An odd last row is paired with itself.
///
/// # Safety
/// `words` must hold one group of [`paired`](super::layout::paired) codes.
#[inline(always)]
unsafe fn add_in_pairs<
    S: Simd,
    const BITS: usize,
    const LEVELS: bool,
    const GROUP: usize,
    const ROWS: usize,
>(
    simd: S,
    codes: Codes<S, BITS, LEVELS>,
    mut sums: Sums<S, ROWS>,
    words: *const i32,
    group: &[InputGroup<GROUP>; ROWS],
) -> Sums<S, ROWS> {
    // By the first row of a pair, the half of the outputs, and the two outputs in that half.
    let mut blocks = [[[simd.i32().zero(); 2]; 2]; ROWS];
    for stripe in 0..GROUP / STRIPE_INPUTS {
        for step in 0..STRIPE {
            // SAFETY: the caller's promise.
            let weights = unsafe {
                codes.load(words.add(stripe * Codes::<S, BITS, LEVELS>::STRIPE_WORDS), step)
            };
            for pair in 0..ROWS.div_ceil(2) {
                let (rows, at) = ([2 * pair, (2 * pair + 1).min(ROWS - 1)], stripe * STRIPE_INPUTS);
                // SAFETY: the stripe lies within the group.
                let inputs = simd.transpose_halves(unsafe {
                    [
                        simd.load_inputs(group[rows[0]].codes.as_ptr().add(at), 0),
                        simd.load_inputs(group[rows[1]].codes.as_ptr().add(at), 0),
                    ]
                });
                for half in 0..2 {
                    let block = &mut blocks[2 * pair][half][step % 2];
                    *block = simd.dot_two_by_two(*block, inputs[step / 2], weights[half]);
                }
            }
        }
    }
    for row in 0..ROWS {
        for half in 0..2 {
            let products = simd.transpose_halves(blocks[row / 2 * 2][half])[row % 2];
            sums[row][half] = simd.i32().add(sums[row][half], products);
        }
    }
    sums
}
