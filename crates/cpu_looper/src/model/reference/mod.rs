//! The whole forward pass in plain candle operations: one sequence, no cache and none of our kernels.
//!
//! It shares with the decoder only the checkpoint, its description and RoPE's frequencies.

mod feed_forwards;
mod mixers;

use candle_core::{D, Device, Tensor};
use candle_nn::ops::{layer_norm, rms_norm, sigmoid};
use cpu_kernels::Activation;

use crate::Result;
use crate::checkpoint::{
    Checkpoint, FeedForwardSpec, LayerInputsSpec, MixerSpec, NormKind, Positions,
};

pub(super) struct Reference<'a>(pub &'a Checkpoint);

impl Reference<'_> {
    /// The logits, or a reward model's scores, after each of `tokens`.
    pub fn forward(&self, tokens: &[u32]) -> Result<Tensor> {
        let Checkpoint { spec, names, .. } = self.0;
        let embedded = self.embed(tokens)?;
        let (mut x, mut mixer_inputs) = (embedded.clone(), Vec::new());
        for (index, layer) in spec.layers.iter().enumerate() {
            let at = |part| self.0.in_layer(index, part);
            mixer_inputs.push(self.norm(&at(names.attention_norm), &x)?);
            let update = match layer.mixer {
                MixerSpec::Attention(spec) => self.attention(index, spec, &mixer_inputs),
                MixerSpec::ShortConv(spec) => self.short_conv(index, spec, &mixer_inputs[index]),
                MixerSpec::DeltaNet(shape) => self.delta_net(index, shape, &mixer_inputs[index]),
            };
            x = self.add(&x, &at(names.post_attention_norm), update?)?;

            let input = self.norm(&at(names.mlp_norm), &x)?;
            let update = match layer.feed_forward {
                FeedForwardSpec::Dense(spec) => self.dense(index, spec, &names.mlp, &input),
                FeedForwardSpec::Experts(spec) => self.mixture(index, spec, &input),
                FeedForwardSpec::Branches(dense, experts) => self.branches(
                    index,
                    experts,
                    &x,
                    &self.dense(index, dense, &names.mlp, &input)?,
                ),
            };
            x = self.add(&x, &at(names.post_mlp_norm), update?)?;

            if let Some(inputs) = spec.layer_inputs {
                let update = self.layer_input(index, inputs, (tokens, &embedded), &x)?;
                x = self.add(&x, &at(names.layer_inputs.post_norm), update)?;
            }
            if spec.family.layer_scales {
                x = x.broadcast_mul(&self.stored(&at(names.layer_scale))?)?;
            }
        }
        let logits = (self.head(&self.norm(names.final_norm, &x)?)? / spec.logit_divisor)?;
        let cap = |limit: f64| activate(Activation::Cap { limit: limit as f32 }, &logits);
        spec.logit_cap.map_or(Ok(logits.clone()), cap)
    }

    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let Checkpoint { spec, names, .. } = self.0;
        let table = self.tensor(self.either(names.embeddings, names.lm_head), "weight")?;
        let x = table.embedding(&Tensor::new(tokens, &Device::Cpu)?)?;
        let x = (x * spec.embedding_scale.unwrap_or(1.0))?;
        if spec.family.positions != Positions::Learned {
            return Ok(x);
        }
        Ok((x + self.tensor(names.positions, "weight")?.narrow(0, 0, tokens.len())?)?)
    }

    fn add(&self, x: &Tensor, post_norm: &str, mut update: Tensor) -> Result<Tensor> {
        if self.0.spec.family.post_norms {
            update = self.norm(post_norm, &update)?;
        }
        Ok((x + update * self.0.spec.residual_scale)?)
    }

    fn layer_input(
        &self,
        layer: usize,
        LayerInputsSpec { size, activation, .. }: LayerInputsSpec,
        (tokens, embedded): (&[u32], &Tensor),
        x: &Tensor,
    ) -> Result<Tensor> {
        let names = &self.0.names.layer_inputs;
        let own = |all: Tensor| all.narrow(1, layer * size, size)?.contiguous();
        let listed =
            self.tensor(names.table, "weight")?.embedding(&Tensor::new(tokens, &Device::Cpu)?)?;
        let projected =
            (self.linear(names.projection, false, false, embedded)? / (x.dim(1)? as f64).sqrt())?;
        let input =
            (self.norm(names.norm, &own(projected)?)? + own(listed)? * (size as f64).sqrt())?;
        let gate = activate(activation, &self.layer_linear(layer, names.gate, false, x)?)?;
        self.layer_linear(layer, names.out, false, &((gate * input)? / 2f64.sqrt())?)
    }

    fn head(&self, x: &Tensor) -> Result<Tensor> {
        let Some((first, rest)) = self.0.reward_layers().split_first() else {
            let name = self.either(self.0.names.lm_head, self.0.names.embeddings);
            return self.linear(name, false, false, x);
        };
        let linear =
            |name, x: &Tensor| self.linear(name, false, self.0.is_reward_layer_biased(name), x);
        rest.iter().try_fold(linear(first, x)?, |x, name| linear(name, &x.relu()?))
    }

    /// `x` through each of `parts`, which are (name, outputs), or through the layer that fuses them.
    fn projections(
        &self,
        layer: usize,
        fused: &str,
        parts: &[(&str, usize)],
        biased: bool,
        x: &Tensor,
    ) -> Result<Vec<Tensor>> {
        if self.0.has(&self.0.in_layer(layer, parts[0].0)) {
            return parts
                .iter()
                .map(|(name, _)| self.layer_linear(layer, name, biased, x))
                .collect();
        }
        let (all, mut end) = (self.layer_linear(layer, fused, biased, x)?, 0);
        let columns = |&(_, size): &(&str, usize)| {
            end += size;
            Ok(all.narrow(1, end - size, size)?)
        };
        parts.iter().map(columns).collect()
    }

    fn layer_linear(&self, layer: usize, part: &str, biased: bool, x: &Tensor) -> Result<Tensor> {
        self.linear(&self.0.in_layer(layer, part), self.0.names.transposed, biased, x)
    }

    fn linear(&self, name: &str, transposed: bool, biased: bool, x: &Tensor) -> Result<Tensor> {
        let weight = self.tensor(name, "weight")?;
        let y = x.contiguous()?.matmul(&if transposed { weight } else { weight.t()? })?;
        Ok(if biased { y.broadcast_add(&self.tensor(name, "bias")?)? } else { y })
    }

    fn norm(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        let weight = (self.tensor(name, "weight")? + f64::from(self.0.norm_offset))?;
        let epsilon = self.0.spec.norm_epsilon as f32;
        Ok(match self.0.spec.family.norm {
            NormKind::Layer => layer_norm(x, &weight, &self.tensor(name, "bias")?, epsilon)?,
            NormKind::Rms | NormKind::RmsAroundOne => rms_norm(x, &weight, epsilon)?,
        })
    }

    /// Of two tied tensors, a file may keep just one.
    fn either<'a>(&self, name: &'a str, twin: &'a str) -> &'a str {
        if self.0.has(name) { name } else { twin }
    }

    /// The RMS norm with no weights.
    fn rms(&self, x: &Tensor) -> Result<Tensor> {
        let mean_square = x.sqr()?.mean_keepdim(D::Minus1)?;
        Ok(x.broadcast_div(&(mean_square + self.0.spec.norm_epsilon)?.sqrt()?)?)
    }

    fn tensor(&self, layer: &str, part: &str) -> Result<Tensor> {
        self.stored(&format!("{layer}.{part}"))
    }

    fn stored(&self, name: &str) -> Result<Tensor> {
        let stored = self.0.tensor(name)?;
        Ok(Tensor::from_vec(stored.to_floats(), stored.shape.clone(), &Device::Cpu)?)
    }
}

fn activate(activation: Activation, x: &Tensor) -> Result<Tensor> {
    Ok(match activation {
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu_erf(),
        Activation::GeluTanh => x.gelu(),
        Activation::Relu => x.relu(),
        Activation::Sigmoid => sigmoid(x),
        Activation::Cap { limit } => (x / f64::from(limit))?.tanh()? * f64::from(limit),
        Activation::Clamped { limit } => {
            let x = x.minimum(limit)?;
            sigmoid(&(&x * 1.702)?)? * x
        }
    }?)
}
