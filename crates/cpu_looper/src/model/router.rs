//! Which experts each token goes through, and with what weights.

use candle_core::Tensor;
use cpu_kernels::Cpu;

use super::loader::Loader;
use super::ops::{Linear, with_values};
use crate::Result;
use crate::checkpoint::{ExpertsSpec, Routing, Sensitivity};

pub(super) struct Router {
    spec: ExpertsSpec,
    scores: Linear,
    /// For each expert, what is added to its sigmoid for the choice alone.
    steering: Vec<f32>,
}

/// Those of each token in turn, its best expert first.
pub(super) struct Choices {
    pub experts: Vec<usize>,
    pub weights: Vec<f32>,
}

impl Router {
    pub fn load(loader: &mut Loader, layer: usize, spec: ExpertsSpec) -> Result<Self> {
        let checkpoint = loader.checkpoint;
        let (names, shape) = (checkpoint.names, (spec.count, checkpoint.spec.hidden_size));
        let scores =
            checkpoint.matrix(&checkpoint.in_layer(layer, names.router), shape, spec.bias)?;
        // An expert with no score would never be chosen, and nothing would show it.
        scores.check_finite()?;
        let steering = match spec.routing {
            Routing::Sigmoid { steered: true, .. } => {
                checkpoint.vector(&checkpoint.in_layer(layer, names.steering), spec.count)?
            }
            _ => vec![0.0; spec.count],
        };
        // Rounding here would change which experts run, not just what they give.
        Ok(Self { spec, scores: loader.linear(&[scores.with(Sensitivity::Exact)])?, steering })
    }

    pub fn choose(&self, cpu: &Cpu, x: &Tensor) -> Result<Choices> {
        let ExpertsSpec { count, chosen, .. } = self.spec;
        let mut routes = vec![(0, 0.0); x.dim(0)? * chosen];
        with_values(&self.scores.forward(cpu, None, x, None)?, |scores| {
            cpu.pool.for_each_chunk(&mut routes, chosen, |token, best| {
                self.weigh(&scores[token * count..][..count], best)
            })
        })?;
        let (experts, weights) = routes.into_iter().unzip();
        Ok(Choices { experts, weights })
    }

    /// Fills `best` with one token's experts and their weights.
    fn weigh(&self, scores: &[f32], best: &mut [(usize, f32)]) {
        let sum = |best: &[(usize, f32)]| best.iter().map(|(_, weight)| weight).sum::<f32>();
        let total = match self.spec.routing {
            Routing::Softmax { normalized } => {
                rank(scores.iter().copied(), best);
                let peak = best[0].1;
                best.iter_mut().for_each(|(_, score)| *score = libm::expf(*score - peak));
                if normalized {
                    sum(best)
                } else {
                    scores.iter().map(|score| libm::expf(score - peak)).sum()
                }
            }
            Routing::Sigmoid { normalized, scale, .. } => {
                let sigmoid = |expert: usize| (1.0 + libm::expf(-scores[expert])).recip();
                rank((0..scores.len()).map(|expert| sigmoid(expert) + self.steering[expert]), best);
                best.iter_mut().for_each(|(expert, weight)| *weight = sigmoid(*expert));
                (if normalized { sum(best) + 1e-6 } else { 1.0 }) / scale
            }
        };
        best.iter_mut().for_each(|(_, weight)| *weight /= total);
    }
}

/// Fills `best` with the highest `scores` and their indices, highest first. Of equal scores the
/// lower index comes first.
fn rank(scores: impl Iterator<Item = f32>, best: &mut [(usize, f32)]) {
    for (expert, score) in scores.enumerate() {
        let filled = expert.min(best.len());
        let rank = best[..filled].iter().take_while(|(_, other)| *other >= score).count();
        if rank < best.len() {
            best.copy_within(rank..best.len() - 1, rank + 1);
            best[rank] = (expert, score);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::rank;

    #[test]
    fn ties_go_to_the_lower_index() {
        let mut best = [(0, 0.0); 4];
        rank([-1.0, -0.0, 0.0, -1.0, 0.0, -0.0, 0.0].into_iter(), &mut best);
        assert_eq!(best, [(1, 0.0), (2, 0.0), (4, 0.0), (5, 0.0)]);
        rank([1.0, 1.0, 3.0, 1.0, 2.0, 3.0].into_iter(), &mut best);
        assert_eq!(best.map(|(expert, _)| expert), [2, 5, 4, 0]);
    }
}
