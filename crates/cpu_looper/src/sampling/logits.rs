//! One position's logits, of which all but the best may be estimates.

use std::borrow::Cow;

use cpu_kernels::{Isa, scaled_exp};

use super::scores::largest;

/// How many of a screened head's best logits are exact.
const SCREENED: usize = 256;

/// The most probability that stays estimated where logprobs are reported.
const UNSETTLED: f32 = 0.002;

/// Gives the exact logits of some tokens, of which there is at least one.
type Refine<'a> = dyn Fn(&[u32]) -> Vec<f32> + Sync + 'a;

/// Estimates serve only in the tail of a distribution. A logit that is reported is exact, and so are
/// the best of those that a request's settings leave.
#[derive(Clone, Copy)]
pub(crate) struct Logits<'a> {
    pub values: &'a [f32],
    refine: Option<&'a Refine<'a>>,
}

impl<'a> Logits<'a> {
    pub fn exact(values: &'a [f32]) -> Self {
        Self { values, refine: None }
    }

    pub fn screened(values: &'a [f32], refine: &'a Refine<'a>) -> Self {
        Self { values, refine: Some(refine) }
    }

    /// Those of `tokens`, exactly.
    pub fn of(self, tokens: &[u32]) -> Vec<f32> {
        match self.refine.filter(|_| !tokens.is_empty()) {
            Some(refine) => refine(tokens),
            None => tokens.iter().map(|&token| self.values[token as usize]).collect(),
        }
    }

    /// All of them, exactly.
    pub fn all(self) -> Cow<'a, [f32]> {
        let every_token = || (0..self.values.len() as u32).collect::<Vec<_>>();
        self.refine.map_or(self.values.into(), |refine| refine(&every_token()).into())
    }

    /// Its values, with exact ones for nearly all of the probability.
    pub fn settled(self, isa: Isa) -> Cow<'a, [f32]> {
        if self.refine.is_none() {
            return self.values.into();
        }
        let mut weights = self.values.to_vec();
        let allowed = UNSETTLED * scaled_exp(isa, &mut weights, 1.0);
        // From a hundredth of that down, in steps of three.
        let mut least = allowed / 100.0;
        while weights.iter().filter(|&&weight| weight < least).sum::<f32>() > allowed {
            least /= 3.0;
        }
        let tokens: Vec<u32> =
            (0..).zip(weights).filter(|it| it.1 >= least).map(|it| it.0).collect();
        let mut values = self.values.to_vec();
        make_exact(&mut values, &tokens, self.of(&tokens));
        values.into()
    }

    /// The `count` tokens with the highest logits, highest first, and those logits.
    pub fn best(self, count: usize) -> Vec<(u32, f32)> {
        // Twice as many, since estimates put them out of order.
        let wanted = if self.refine.is_some() { 2 * count } else { count };
        let tokens: Vec<u32> = largest(self.values, wanted).iter().map(|best| best.0).collect();
        let best = largest(&self.of(&tokens), count).into_iter();
        best.map(|(at, logit)| (tokens[at as usize], logit)).collect()
    }

    /// The logits after `adjust`, which may change any of them.
    pub fn adjusted(self, adjust: impl Fn(&mut [f32])) -> Vec<f32> {
        let mut adjusted = self.values.to_vec();
        adjust(&mut adjusted);
        if self.refine.is_some() {
            let best = best_tokens(&adjusted);
            adjusted.copy_from_slice(self.values);
            make_exact(&mut adjusted, &best, self.of(&best));
            adjust(&mut adjusted);
        }
        adjusted
    }
}

pub(crate) fn best_tokens(logits: &[f32]) -> Vec<u32> {
    largest(logits, SCREENED).into_iter().map(|(token, _)| token).collect()
}

pub(crate) fn make_exact(logits: &mut [f32], tokens: &[u32], exact: Vec<f32>) {
    tokens.iter().zip(exact).for_each(|(&token, exact)| logits[token as usize] = exact);
}
