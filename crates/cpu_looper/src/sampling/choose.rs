//! Temperature, the filters, and the draw itself.

use cpu_kernels::{Isa, max_logit, scaled_exp};

use super::SamplingParams;
use super::scores::largest;

/// The token that `uniform`, from 0 to 1, selects. `None` if every logit is -∞.
pub(super) fn choose(
    isa: Isa,
    logits: &[f32],
    params: &SamplingParams,
    uniform: f64,
) -> Option<u32> {
    if params.is_greedy() {
        return largest(logits, 1).first().map(|&(token, _)| token);
    }
    let sharpness = params.temperature.unwrap_or(1.0).recip() as f32;
    let sharpness = sharpness.clamp(f32::MIN_POSITIVE, f32::MAX);
    let (top_p, min_p) = (params.top_p.unwrap_or(1.0), params.min_p.unwrap_or(0.0) as f32);

    // Weights are relative to the likeliest token's, which is 1.
    let (mut candidates, total) = match params.top_k.filter(|&k| k > 0 && k < logits.len()) {
        Some(k) => {
            let (tokens, mut weights): (Vec<u32>, Vec<f32>) =
                largest(logits, k).into_iter().unzip();
            let total = scaled_exp(isa, &mut weights, sharpness);
            (tokens.into_iter().zip(weights).collect(), f64::from(total))
        }
        None if max_logit(isa, logits) == f32::NEG_INFINITY => return None,
        None => {
            let mut weights = logits.to_vec();
            let total = f64::from(scaled_exp(isa, &mut weights, sharpness));
            if top_p >= 1.0 {
                return draw((0..).zip(weights.iter().copied()), min_p, uniform);
            }
            (heaviest(&weights, top_p * total), total)
        }
    };
    if top_p < 1.0 {
        let mut before = 0.0;
        candidates.retain(|&(_, weight)| {
            let needed = before < top_p * total;
            before += f64::from(weight);
            needed
        });
    }
    draw(candidates.into_iter(), min_p, uniform)
}

/// Enough of the heaviest tokens to weigh `mass`, heaviest first. A few usually are.
fn heaviest(weights: &[f32], mass: f64) -> Vec<(u32, f32)> {
    let mut count = 64;
    loop {
        let best = largest(weights, count);
        if count >= weights.len() || best.iter().map(|&(_, w)| f64::from(w)).sum::<f64>() >= mass {
            return best;
        }
        count *= 8;
    }
}

fn draw(
    candidates: impl Iterator<Item = (u32, f32)> + Clone,
    min_p: f32,
    uniform: f64,
) -> Option<u32> {
    let candidates = candidates.filter(|&(_, weight)| weight > 0.0 && weight >= min_p);
    let mut left = uniform * candidates.clone().map(|(_, weight)| f64::from(weight)).sum::<f64>();
    let mut chosen = None;
    for (token, weight) in candidates {
        chosen = Some(token);
        left -= f64::from(weight);
        if left < 0.0 {
            break;
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each token is chosen, per thousand, as the random number sweeps its range.
    fn shares(params: SamplingParams) -> [usize; 5] {
        let logits = [0.1, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 5];
        for step in 0..1000 {
            let uniform = (f64::from(step) + 0.5) / 1000.0;
            counts[choose(Isa::available()[0], &logits, &params, uniform).unwrap() as usize] += 1;
        }
        counts
    }

    fn with(temperature: f64, top_k: usize, top_p: f64, min_p: f64) -> SamplingParams {
        let (temperature, top_k) = (Some(temperature), Some(top_k));
        SamplingParams {
            temperature,
            top_k,
            top_p: Some(top_p),
            min_p: Some(min_p),
            ..Default::default()
        }
    }

    #[test]
    fn each_filter_leaves_the_distribution_that_it_should() {
        assert_eq!(shares(with(1.0, 0, 1.0, 0.0)), [100, 400, 0, 200, 300]);
        assert_eq!(shares(with(0.5, 99, 1.0, 0.0)), [33, 534, 0, 133, 300]);
        assert_eq!(shares(with(1.0, 2, 1.0, 0.0)), [0, 571, 0, 0, 429]);
        assert_eq!(shares(with(1.0, 0, 0.75, 0.0)), [0, 444, 0, 222, 334]);
        assert_eq!(shares(with(1.0, 0, 1.0, 0.6)), [0, 571, 0, 0, 429]);
        // Top-p counts shares of what top-k left: 0.7 of 0.9 is already past 0.75.
        assert_eq!(shares(with(1.0, 3, 0.75, 0.0)), [0, 571, 0, 0, 429]);
    }

    #[test]
    fn extreme_settings_stay_valid() {
        for params in
            [SamplingParams::default(), with(1e-300, 0, 1.0, 0.0), with(1.0, 0, 1e-9, 0.0)]
        {
            assert_eq!(shares(params), [0, 1000, 0, 0, 0]);
        }
        assert_eq!(shares(with(1e300, 0, 1.0, 0.0)), [250, 250, 0, 250, 250]);
    }

    #[test]
    fn nothing_is_chosen_when_everything_is_barred() {
        for params in [SamplingParams::default(), with(1.0, 2, 0.5, 0.0), with(1.0, 0, 0.5, 0.0)] {
            assert_eq!(choose(Isa::available()[0], &[f32::NEG_INFINITY; 4], &params, 0.5), None);
        }
    }
}
