//! The gated delta rule of Qwen3.5: each head keeps a matrix that maps keys to values.
//!
//! Prompts too go through it token by token. The faster form, in chunks, adds in another order, and
//! a state would then depend on where its steps were cut.

use std::ops::Range;

use crate::isa::dispatch;
use crate::memory::Scatter;
use crate::pages::SharedPages;
use crate::rows::activate_row;
use crate::simd::ops::*;
use crate::simd::{MAX_LANES, Simd, load_or, store_clipped};
use crate::{Activation, Area, Cpu, Norm, Pages};

/// Vectors in a strip. A matrix is `[strip][key dimension][column]`: its columns never meet, and a
/// strip stays in the first cache for all of a prompt's tokens.
const STRIP: usize = 4;

#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The width of the convolution that queries, keys and values go through first.
    pub taps: usize,
}

impl DeltaShape {
    /// The length of `[queries | keys | values]`.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The sizes of a state's areas: for each key head, the convolution's last inputs and then the
    /// matrix of each of its value heads.
    pub fn area_words(self) -> impl Iterator<Item = usize> {
        let matrix = self.key_dim * self.value_dim.next_multiple_of(STRIP * MAX_LANES);
        let history = (self.taps - 1) * self.own_channels();
        (0..self.key_heads).flat_map(move |_| {
            std::iter::once(history).chain(std::iter::repeat_n(matrix, self.group()))
        })
    }

    fn group(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Those of one key head and its value heads.
    fn own_channels(self) -> usize {
        2 * self.key_dim + self.group() * self.value_dim
    }

    fn row_len(self) -> usize {
        self.channels() + self.value_heads * (self.value_dim + 2)
    }
}

/// From rows of `[queries | keys | values | gates | b | a]` to the gated outputs of the value heads.
/// A head's `b` says how strongly the token is written, and its `a` how much is forgotten.
pub struct DeltaRule {
    pub shape: DeltaShape,
    /// Whether value head `j` belongs to key head `j % key_heads`, rather than to `j / group`.
    pub tiled: bool,
    /// `[tap][channel]`. The last tap is for the token itself.
    pub convolution: Vec<f32>,
    /// For each value head, a state decays by `exp(rate × softplus(a + bias))`.
    pub decay_rates: Vec<f32>,
    pub decay_biases: Vec<f32>,
    pub norm: Norm,
}

/// The consecutive tokens of one sequence.
pub struct Scan {
    pub rows: Range<usize>,
    /// The bundle with its state.
    pub state: u32,
    /// Whether these are its first tokens, so that the bundle holds nothing yet.
    pub is_new: bool,
    /// In order: a row, and a bundle that gets the state as it stands before that row.
    pub snapshots: Vec<(usize, u32)>,
}

impl Scan {
    /// All that it writes to.
    pub fn bundles(&self) -> impl Iterator<Item = u32> {
        self.snapshots.iter().map(|&(_, bundle)| bundle).chain([self.state])
    }
}

impl DeltaRule {
    /// No two `scans` may share a row or a bundle.
    pub fn apply(
        &self,
        cpu: &Cpu,
        (pages, areas): (&mut Pages, &[Area]),
        scans: &[Scan],
        rows: &[f32],
    ) -> Vec<f32> {
        let shape = self.shape;
        let mut bundles: Vec<u32> = scans.iter().flat_map(Scan::bundles).collect();
        bundles.sort_unstable();
        assert!(bundles.windows(2).all(|pair| pair[0] < pair[1]));
        assert!(scans.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));

        let mut output =
            vec![0.0; rows.len() / shape.row_len() * shape.value_heads * shape.value_dim];
        let (pages, out) = (&pages.share(bundles), &Scatter::new(&mut output));
        cpu.pool.for_each(scans.len() * shape.key_heads, |item| {
            let (scan, head) = (&scans[item / shape.key_heads], item % shape.key_heads);
            let areas = &areas[head * (1 + shape.group())..][..1 + shape.group()];
            let job = Job { rule: self, head, rows, pages, areas, out };
            dispatch!(cpu.isa, |simd| job.run(simd, scan))
        });
        output
    }
}

/// One key head of one sequence, with its value heads.
struct Job<'a> {
    rule: &'a DeltaRule,
    head: usize,
    rows: &'a [f32],
    pages: &'a SharedPages<'a>,
    areas: &'a [Area],
    out: &'a Scatter<'a, f32>,
}

/// What one token does to one value head.
struct Update<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    strength: f32,
}

impl Job<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, scan: &Scan) {
        // SAFETY: these areas of the scan's bundles belong to this job alone.
        let area = |bundle, area: &Area| unsafe { self.pages.area::<f32>(bundle, *area) };
        let mut state: Vec<_> = self.areas.iter().map(|own| area(scan.state, own)).collect();
        if scan.is_new {
            state.iter_mut().for_each(|values| values.fill(0.0));
        }
        let mut start = scan.rows.start;
        let stops = scan.snapshots.iter().map(|&(row, bundle)| (row, Some(bundle)));
        for (end, snapshot) in stops.chain([(scan.rows.end, None)]) {
            assert!(end <= scan.rows.end);
            let inputs = self.convolve(simd, start..end, state[0]);
            for member in 0..self.rule.shape.group() {
                self.advance(simd, member, start..end, &inputs, state[1 + member]);
            }
            if let Some(bundle) = snapshot {
                for (own, values) in self.areas.iter().zip(&state) {
                    area(bundle, own).copy_from_slice(values);
                }
            }
            start = end;
        }
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        let len = self.rule.shape.row_len();
        &self.rows[index * len..][..len]
    }

    #[inline(always)]
    fn value_head(&self, member: usize) -> usize {
        let shape = self.rule.shape;
        match self.rule.tiled {
            true => member * shape.key_heads + self.head,
            false => self.head * shape.group() + member,
        }
    }

    /// For each of `rows`, its query, its key and its values. `history` is `[token][channel]`.
    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, rows: Range<usize>, history: &mut [f32]) -> Vec<f32> {
        let shape @ DeltaShape { key_heads, key_dim, value_dim, .. } = self.rule.shape;
        let mut spans =
            vec![(self.head * key_dim, key_dim), ((key_heads + self.head) * key_dim, key_dim)];
        for member in 0..shape.group() {
            spans.push((2 * key_heads * key_dim + self.value_head(member) * value_dim, value_dim));
        }
        let width = shape.own_channels();
        let mut raw = Vec::with_capacity(history.len() + rows.len() * width);
        raw.extend_from_slice(history);
        for row in rows.clone() {
            for &(first, len) in &spans {
                raw.extend_from_slice(&self.row(row)[first..][..len]);
            }
        }
        history.copy_from_slice(&raw[rows.len() * width..]);

        let (mut sums, mut all) = (vec![0.0; width], vec![0.0; rows.len() * width]);
        for (token, out) in all.chunks_mut(width).enumerate() {
            sums.fill(0.0);
            for (tap, weights) in self.rule.convolution.chunks(shape.channels()).enumerate() {
                let (inputs, mut done) = (&raw[(token + tap) * width..], 0);
                for &(first, len) in &spans {
                    let (sums, inputs) = (&mut sums[done..][..len], &inputs[done..][..len]);
                    let weights = &weights[first..][..len];
                    for at in 0..len {
                        sums[at] += weights[at] * inputs[at];
                    }
                    done += len;
                }
            }
            activate_row(simd, Activation::Silu, &sums, out);
            scale_to_length(simd, &mut out[..key_dim], (key_dim as f32).sqrt().recip());
            scale_to_length(simd, &mut out[key_dim..2 * key_dim], 1.0);
        }
        all
    }

    /// Takes one value head's matrix through `rows`, and writes their outputs.
    #[inline(always)]
    fn advance<S: Simd>(
        &self,
        simd: S,
        member: usize,
        rows: Range<usize>,
        inputs: &[f32],
        matrix: &mut [f32],
    ) {
        let (rule, head) = (self.rule, self.value_head(member));
        let shape @ DeltaShape { value_heads, key_dim, value_dim, .. } = rule.shape;
        let mut updates = Vec::with_capacity(rows.len());
        for (row, own) in rows.clone().zip(inputs.chunks(shape.own_channels())) {
            let scalars = &self.row(row)[shape.row_len() - 2 * value_heads + head..];
            let (b, a) = (scalars[0], scalars[value_heads] + rule.decay_biases[head]);
            let softplus = a.max(0.0) + libm::log1pf(libm::expf(-a.abs()));
            let decay = libm::expf(rule.decay_rates[head] * softplus);
            updates.push(Update {
                query: &own[..key_dim],
                key: &own[key_dim..2 * key_dim],
                value: &own[2 * key_dim + member * value_dim..][..value_dim],
                // Smaller ones leave subnormal numbers, which some CPUs multiply very slowly.
                decay: if decay < 1e-20 { 0.0 } else { decay },
                strength: (1.0 + libm::expf(-b)).recip(),
            });
        }

        let mut recalled = vec![0.0; rows.len() * value_dim];
        let columns = (0..value_dim).step_by(STRIP * S::LANES);
        for (column, strip) in columns.zip(matrix.chunks_mut(key_dim * STRIP * S::LANES)) {
            for (update, out) in updates.iter().zip(recalled.chunks_mut(value_dim)) {
                update.apply(simd, strip, column, out);
            }
        }

        let mut gated = vec![0.0; 2 * value_dim];
        for (row, recalled) in rows.zip(recalled.chunks(value_dim)) {
            let (gate, normalized) = gated.split_at_mut(value_dim);
            gate.copy_from_slice(
                &self.row(row)[shape.channels() + head * value_dim..][..value_dim],
            );
            rule.norm.apply_to_row(simd, recalled, normalized);
            let start = self.out.at((row * value_heads + head) * value_dim, value_dim);
            // SAFETY: this head's outputs for this sequence belong to this job alone.
            let out = unsafe { std::slice::from_raw_parts_mut(start, value_dim) };
            activate_row(simd, Activation::Silu, &gated, out);
        }
    }
}

impl Update<'_> {
    /// Corrects what one strip recalls for the key towards the value, and reads it with the query.
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, strip: &mut [f32], column: usize, out: &mut [f32]) {
        let (f, width) = (simd.f32(), STRIP * S::LANES);
        let mut errors = [f.zero(); STRIP];
        for (line, &key) in strip.chunks_exact(width).zip(self.key) {
            for v in 0..STRIP {
                errors[v] = f.mul_add(f.load(&line[v * S::LANES..]), f.splat(key), errors[v]);
            }
        }
        let decay = f.splat(self.decay);
        for v in 0..STRIP {
            let value = load_or(simd, self.value.get(column + v * S::LANES..).unwrap_or(&[]), 0.0);
            errors[v] = f.mul(f.sub(value, f.mul(errors[v], decay)), f.splat(self.strength));
        }
        let mut sums = [f.zero(); STRIP];
        for ((line, &key), &query) in strip.chunks_exact_mut(width).zip(self.key).zip(self.query) {
            for v in 0..STRIP {
                let entries = &mut line[v * S::LANES..];
                let updated = f.mul_add(errors[v], f.splat(key), f.mul(f.load(entries), decay));
                f.store(updated, entries);
                sums[v] = f.mul_add(updated, f.splat(query), sums[v]);
            }
        }
        for (sum, out) in sums.into_iter().zip(out[column..].chunks_mut(S::LANES)) {
            store_clipped(simd, sum, out);
        }
    }
}

#[inline(always)]
fn scale_to_length<S: Simd>(simd: S, vector: &mut [f32], length: f32) {
    let (f, mut squares) = (simd.f32(), simd.f32().zero());
    for chunk in vector.chunks(S::LANES) {
        let x = load_or(simd, chunk, 0.0);
        squares = f.mul_add(x, x, squares);
    }
    let factor = length / (f.sum(squares) + 1e-6).sqrt();
    for value in vector {
        *value *= factor;
    }
}
