//! The angles of rotary position embeddings.

use std::f64::consts::TAU;

use crate::checkpoint::{RopeScaling, RopeSpec};

pub(super) struct Rope {
    /// Radians per position, for each pair of dimensions.
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
}

impl Rope {
    /// Scaling that depends on length is settled here, by `max_seq_len`. Were it to follow each
    /// sequence's own length, cached keys would go stale as the sequence grew.
    pub fn new(spec: &RopeSpec, max_seq_len: usize) -> Self {
        let frequency = |pair: usize| {
            let plain = libm::pow(spec.base, -(pair as f64) / spec.pairs as f64);
            // Moves from the plain frequency to the one slowed by `factor`, as `share` goes 0 to 1.
            let slowed =
                |factor: f64, share: f64| plain + (plain / factor - plain) * share.clamp(0.0, 1.0);
            match spec.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear { factor } => plain / factor,
                RopeScaling::Proportional { turning, .. } if pair >= turning => 0.0,
                RopeScaling::Proportional { factor, .. } => plain / factor,
                RopeScaling::Llama3 { factor, original_len, low_turns, high_turns } => {
                    let turns = original_len * plain / TAU;
                    slowed(factor, (high_turns - turns) / (high_turns - low_turns).max(1e-9))
                }
                RopeScaling::Yarn { factor, original_len, fast_turns, slow_turns, truncate } => {
                    let pair_with = |turns: f64| {
                        spec.pairs as f64 * libm::log(original_len / (turns * TAU))
                            / libm::log(spec.base)
                    };
                    let (mut low, mut high) = (pair_with(fast_turns), pair_with(slow_turns));
                    if truncate {
                        (low, high) = (low.floor(), high.ceil());
                    }
                    let (low, high) = (low.max(0.0), high.min(2.0 * spec.pairs as f64 - 1.0));
                    slowed(
                        factor,
                        (pair as f64 - low) / if high == low { 0.001 } else { high - low },
                    )
                }
                RopeScaling::PerPair { ref short, ref long, original_len } => {
                    plain / if max_seq_len as f64 > original_len { long[pair] } else { short[pair] }
                }
            }
        };
        let frequencies = (0..spec.pairs).map(|pair| frequency(pair) as f32).collect();
        Self { frequencies, magnitude: spec.magnitude as f32 }
    }

    /// For each position, its cosines and then its sines.
    pub fn angles(&self, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let mut table = Vec::new();
        for position in positions {
            // The product is rounded to f32, as it was when the model was trained.
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles.clone().map(|angle| libm::cosf(angle) * self.magnitude));
            table.extend(angles.map(|angle| libm::sinf(angle) * self.magnitude));
        }
        table
    }
}
