//! The model's own logprobs and ranks, found without sorting the vocabulary.

use std::borrow::Cow;

use cpu_kernels::{Isa, log_sum_exp};

use super::Logits;
use crate::{Error, Result, TokenScore};

pub(crate) fn not_finite() -> Error {
    Error::Engine("the model gave NaN or infinite logits; its weights may be damaged".into())
}

/// One row of logits, read as a distribution.
pub(crate) struct Distribution<'a> {
    logits: Logits<'a>,
    values: Cow<'a, [f32]>,
    normaliser: f32,
}

impl<'a> Distribution<'a> {
    /// If it is not `to_report`, a screened head's estimates may move it by a few hundredths.
    pub fn new(isa: Isa, logits: Logits<'a>, to_report: bool) -> Result<Self> {
        let values = if to_report { logits.settled(isa) } else { logits.values.into() };
        let normaliser = log_sum_exp(isa, &values);
        if !normaliser.is_finite() {
            return Err(not_finite());
        }
        Ok(Self { logits, values, normaliser })
    }

    pub fn logprob(&self, token: u32) -> f32 {
        self.logits.of(&[token])[0] - self.normaliser
    }

    pub fn likeliest(&self) -> u32 {
        largest(&self.values, 1)[0].0
    }

    /// The best `count` tokens, then `chosen` if it is not among them. Among estimates, its rank is one too.
    pub fn scores(&self, chosen: u32, count: usize) -> Vec<TokenScore> {
        let score =
            |(token, logit), rank| TokenScore { token, logprob: logit - self.normaliser, rank };
        let best = self.logits.best(count).into_iter().zip(1..);
        let mut scores: Vec<_> = best.map(|(best, rank)| score(best, rank)).collect();
        if scores.iter().all(|score| score.token != chosen) {
            let (before, rest) = self.values.split_at(chosen as usize);
            let own = self.logits.of(&[chosen])[0];
            let ahead = before.iter().filter(|&&logit| logit >= own).count()
                + rest[1..].iter().filter(|&&logit| logit > own).count();
            scores.push(score((chosen, own), ahead.max(count) + 1));
        }
        scores
    }
}

/// The `count` largest values above -∞ with their indices, largest first.
pub(super) fn largest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    const CHUNK: usize = 32;
    if count == 0 {
        return Vec::new();
    }
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let (mut kept, mut bar) = (Vec::new(), f32::NEG_INFINITY);
    for (chunk, first) in values.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
        // Almost no chunk clears the bar, and a test without an early exit vectorises.
        if !chunk.iter().fold(false, |any, &value| any | (value > bar)) {
            continue;
        }
        kept.extend((first..).zip(chunk.iter().copied()).filter(|&(_, value)| value > bar));
        if kept.len() / 2 >= count {
            bar = kept.select_nth_unstable_by(count - 1, order).1.1;
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn ranks_agree_with_a_stable_sort_even_among_ties() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let logits: Vec<f32> = (0..500).map(|_| rng.random_range(0..40) as f32).collect();
        let mut sorted: Vec<u32> = (0..500).collect();
        sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let distribution =
            Distribution::new(Isa::available()[0], Logits::exact(&logits), true).unwrap();
        for count in [0, 1, 7, 100, 500, 501] {
            let scores = distribution.scores(sorted[300], count);
            assert_eq!(scores.len(), if count > 300 { 500 } else { count + 1 });
            assert!(scores.iter().all(|score| sorted[score.rank - 1] == score.token));
        }
    }
}
