//! One sample's sampling state: its random stream, its history and its grammar.

use std::collections::HashMap;

use cpu_kernels::Isa;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::choose::choose;
use super::{Guide, Logits, SamplingParams};

pub(crate) struct Sampler {
    random: ChaCha8Rng,
    /// How often each token was generated; a token seen only in the prompt has zero. Kept only
    /// if a penalty needs it.
    seen: Option<HashMap<u32, u32>>,
    guide: Option<Guide>,
}

impl Sampler {
    pub fn new(
        params: &SamplingParams,
        prompt: &[u32],
        (seed, index): (u64, usize),
        guide: Option<Guide>,
    ) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(index as u64);
        let penalties =
            [params.repetition_penalty, params.frequency_penalty, params.presence_penalty];
        let seen = (penalties != [1.0, 0.0, 0.0]).then(|| prompt.iter().map(|&t| (t, 0)).collect());
        Self { random, seen, guide }
    }

    /// Picks the token for `position`. `endings` are the tokens that would end the sample, which
    /// they do only if it `may_end`.
    pub fn next(
        &mut self,
        isa: Isa,
        params: &SamplingParams,
        (logits, position): (Logits, usize),
        (endings, may_end): (&[u32], bool),
    ) -> Result<u32, String> {
        let allowed = self.guide.as_mut().map(|guide| guide.allowed(logits.values.len(), endings));
        let (allowed, uniform) = (allowed.transpose()?, self.uniform(position));
        let (seen, barred) = (self.seen.as_ref(), if may_end { &[] } else { endings });
        let adjust = |logits: &mut [f32]| {
            for (&token, &count) in seen.into_iter().flatten() {
                logits[token as usize] = penalize(logits[token as usize], count, params);
            }
            for &(token, bias) in &params.logit_bias {
                logits[token as usize] += bias as f32;
            }
            barred.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
            if let Some(allowed) = &allowed {
                let others = (0..).zip(logits).filter(|(token, _)| !allowed.is_allowed(*token));
                others.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
            }
        };
        let is_plain = seen.is_none()
            && allowed.is_none()
            && barred.is_empty()
            && params.logit_bias.is_empty();
        let adjusted = (!is_plain).then(|| logits.adjusted(adjust));
        choose(isa, adjusted.as_deref().unwrap_or(logits.values), params, uniform)
            .ok_or("logit_bias, min_tokens and guided_decoding leave no token to choose".into())
    }

    /// Addressed by position, so that no history of the engine's can shift the stream.
    fn uniform(&mut self, position: usize) -> f64 {
        self.random.set_word_pos(2 * position as u128);
        self.random.random()
    }

    /// How far down the ranking the draw at `position` will reach, from 0 to 1. It is unknown if
    /// the draw goes through the tokens unsorted.
    pub fn reach(&mut self, params: &SamplingParams, position: usize) -> Option<f64> {
        if params.is_greedy() {
            return Some(0.0);
        }
        let is_sorted =
            params.top_k.is_some_and(|k| k > 0) || params.top_p.is_some_and(|p| p < 1.0);
        is_sorted.then(|| self.uniform(position))
    }

    /// One spelling of the text that a grammar forces next.
    pub fn forced_tokens(&mut self) -> Vec<u32> {
        self.guide.as_mut().map(Guide::forced_tokens).unwrap_or_default()
    }

    /// Notes the sample's next token, whether it was picked here or given.
    pub fn accept(&mut self, token: u32, endings: &[u32]) -> Result<(), String> {
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
        let guide = self.guide.as_mut().filter(|_| !endings.contains(&token));
        guide.map_or(Ok(()), |guide| guide.accept(token))
    }

    /// Whether `tokens` may come next.
    pub fn allows(&mut self, tokens: &[u32]) -> bool {
        self.guide.as_mut().is_none_or(|guide| guide.allows(tokens))
    }

    /// Whether a grammar allows nothing more.
    pub fn is_complete(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::is_complete)
    }
}

fn penalize(logit: f32, generated: u32, params: &SamplingParams) -> f32 {
    let (logit, factor) = (f64::from(logit), params.repetition_penalty);
    let mut logit = if logit > 0.0 { logit / factor } else { logit * factor };
    if generated > 0 {
        logit -= params.presence_penalty + params.frequency_penalty * f64::from(generated);
    }
    logit as f32
}
