//! The reference's mixers.

use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops::{sigmoid, softmax_last_dim};
use candle_nn::rotary_emb::{rope, rope_i};
use cpu_kernels::DeltaShape;

use super::Reference;
use crate::Result;
use crate::checkpoint::{AttentionSpec, Checkpoint, KvSource, MixerSpec, ShortConvSpec};
use crate::model::rope::Rope;

impl Reference<'_> {
    /// `inputs` has those of every mixer up to this one.
    pub(super) fn attention(
        &self,
        layer: usize,
        spec: AttentionSpec,
        inputs: &[Tensor],
    ) -> Result<Tensor> {
        let Checkpoint { spec: model, names, .. } = self.0;
        let tokens = inputs[layer].dim(0)?;
        let mut own = self.heads(layer, spec, &inputs[layer])?;
        if let KvSource::Layer(lender) = spec.source
            && let MixerSpec::Attention(its_spec) = model.layers[lender].mixer
        {
            own.extend(self.heads(lender, its_spec, &inputs[lender])?.split_off(1));
        }
        let group = spec.query_heads / spec.kv_heads;
        let for_each_query = |x: &Tensor| x.unsqueeze(1)?.repeat((1, group, 1, 1))?.flatten_to(1);
        let scores = (own[0].matmul(&for_each_query(&own[1])?.t()?)? * spec.scale)?;
        let mut scores = scores.broadcast_add(&mask(tokens, spec.window)?)?;
        if model.family.sinks {
            let sinks = self.stored(&self.0.in_layer(layer, names.sinks))?.reshape(((), 1, 1))?;
            scores = Tensor::cat(&[scores, sinks.repeat((1, tokens, 1))?], 2)?.contiguous()?;
        }
        let weights = softmax_last_dim(&scores)?.narrow(2, 0, tokens)?.contiguous()?;
        let mut mixed = weights.matmul(&for_each_query(&own[2])?)?;
        if let Some(gates) = own.get(3) {
            mixed = (mixed * sigmoid(gates)?)?;
        }
        let mixed = mixed.transpose(0, 1)?.flatten_from(1)?;
        self.layer_linear(layer, names.attention_out, spec.out_bias, &mixed)
    }

    /// The queries, keys, values and gates that the layer has, each as `[head][token][dimension]`.
    fn heads(&self, layer: usize, spec: AttentionSpec, x: &Tensor) -> Result<Vec<Tensor>> {
        let Checkpoint { spec: model, names, .. } = self.0;
        let (tokens, dim, kv_size) = (x.dim(0)?, spec.head_dim, spec.kv_heads * spec.head_dim);
        let value = if spec.source == KvSource::KeysOnly { names.key } else { names.value };
        let parts = [(names.query, spec.query_heads * dim), (names.key, kv_size), (value, kv_size)];
        let count = if matches!(spec.source, KvSource::Layer(_)) { 1 } else { 3 };
        let mut all = self.projections(layer, names.qkv, &parts[..count], spec.qkv_bias, x)?;
        if model.family.gated_attention {
            let both = all[0].reshape((tokens, (), 2 * dim))?;
            all[0] = both.narrow(2, 0, dim)?;
            all.push(both.narrow(2, dim, dim)?);
        }
        for (index, x) in all.iter_mut().enumerate() {
            *x = x.reshape((tokens, (), dim))?.transpose(0, 1)?.contiguous()?;
            if let Some(norm) = [names.query_norm, names.key_norm].get(index) {
                if model.family.head_norms {
                    *x = self.norm(&self.0.in_layer(layer, norm), x)?;
                }
                *x = spec.rope.map_or(Ok(x.clone()), |rope| self.rotate(rope, x))?;
            } else if model.family.value_norms {
                *x = self.rms(x)?;
            }
        }
        Ok(all)
    }

    /// `x` is `[head][token][dimension]`.
    fn rotate(&self, index: usize, x: &Tensor) -> Result<Tensor> {
        let Rope { frequencies, magnitude } =
            Rope::new(&self.0.spec.ropes[index], self.0.spec.max_positions);
        let ((heads, tokens, _), turning) = (x.dims3()?, 2 * frequencies.len());
        let positions = Tensor::arange(0.0, tokens as f32, &Device::Cpu)?.unsqueeze(1)?;
        let angles = positions.broadcast_mul(&Tensor::new(frequencies, &Device::Cpu)?)?;
        let turn = if self.0.interleaved_rope { rope_i } else { rope };
        let head = x.narrow(2, 0, turning)?.unsqueeze(0)?.contiguous()?;
        let turned =
            (turn(&head, &angles.cos()?, &angles.sin()?)?.squeeze(0)? * f64::from(magnitude))?;
        Ok(x.slice_assign(&[0..heads, 0..tokens, 0..turning], &turned)?)
    }

    pub(super) fn short_conv(
        &self,
        layer: usize,
        spec: ShortConvSpec,
        x: &Tensor,
    ) -> Result<Tensor> {
        let names = &self.0.names.short_conv;
        let parts = self.layer_linear(layer, names.input, spec.bias, x)?.chunk(3, 1)?;
        let mut mixed = self.convolve(layer, names.taps, &(&parts[0] * &parts[2])?)?;
        if spec.bias {
            mixed =
                mixed.broadcast_add(&self.tensor(&self.0.in_layer(layer, names.taps), "bias")?)?;
        }
        self.layer_linear(layer, names.out, spec.bias, &(mixed * &parts[1])?)
    }

    pub(super) fn delta_net(&self, layer: usize, shape: DeltaShape, x: &Tensor) -> Result<Tensor> {
        let DeltaShape { key_heads, value_heads: heads, key_dim, value_dim, .. } = shape;
        let (names, tokens) = (&self.0.names.delta_net, x.dim(0)?);
        let vector = |part| self.stored(&self.0.in_layer(layer, part));
        let parts = [(names.qkv, shape.channels()), (names.gate, heads * value_dim)];
        let wide = self.projections(layer, names.qkv_gate, &parts, false, x)?;
        let scalars =
            self.projections(layer, names.b_a, &[(names.b, heads), (names.a, heads)], false, x)?;

        let qkv = self.convolve(layer, names.taps, &wide[0])?.silu()?;
        let key_head =
            |head| if self.0.is_converted { head % key_heads } else { head * key_heads / heads };
        let key_head =
            Tensor::from_iter((0..heads).map(|head| key_head(head) as u32), &Device::Cpu)?;
        let size = key_heads * key_dim;
        let unit = |start| {
            let x = qkv.narrow(1, start, size)?.reshape((tokens, (), key_dim))?;
            x.broadcast_div(&(x.sqr()?.sum_keepdim(2)? + 1e-6)?.sqrt()?)?.index_select(&key_head, 1)
        };
        let (queries, keys) = ((unit(0)? / (key_dim as f64).sqrt())?, unit(size)?);
        let values = qkv.narrow(1, 2 * size, heads * value_dim)?.reshape((tokens, heads, ()))?;
        let rates = vector(names.decay_rates)?;
        let rates = if self.0.is_converted { rates } else { rates.exp()?.neg()? };
        let steps =
            (scalars[1].broadcast_add(&vector(names.decay_biases)?)?.exp()? + 1.0)?.log()?;
        let (decays, strengths) = (steps.broadcast_mul(&rates)?.exp()?, sigmoid(&scalars[0])?);

        let mut state = Tensor::zeros((heads, key_dim, value_dim), DType::F32, &Device::Cpu)?;
        let mut outputs = Vec::new();
        for token in 0..tokens {
            let row = |all: &Tensor| all.get(token)?.reshape((heads, 1, ()));
            state = state.broadcast_mul(&row(&decays)?)?;
            let error =
                (row(&values)? - row(&keys)?.matmul(&state)?)?.broadcast_mul(&row(&strengths)?)?;
            state = (state + row(&keys)?.t()?.broadcast_mul(&error)?)?;
            outputs.push(row(&queries)?.matmul(&state)?);
        }
        let weight = self.tensor(&self.0.in_layer(layer, names.norm), "weight")?;
        let mixed =
            self.rms(&Tensor::stack(&outputs, 0)?)?.broadcast_mul(&weight)?.flatten_from(1)?;
        self.layer_linear(layer, names.out, false, &(mixed * wide[1].silu()?)?)
    }

    /// Each channel by itself, over a token and those before it.
    fn convolve(&self, layer: usize, part: &str, x: &Tensor) -> Result<Tensor> {
        let weights = self.tensor(&self.0.in_layer(layer, part), "weight")?.flatten_from(1)?.t()?;
        let padded = x.pad_with_zeros(0, weights.dim(0)? - 1, 0)?;
        let mut sum = x.zeros_like()?;
        for tap in 0..weights.dim(0)? {
            sum = (sum + padded.narrow(0, tap, x.dim(0)?)?.broadcast_mul(&weights.get(tap)?)?)?;
        }
        Ok(sum)
    }
}

/// `[query][key]`: zero where the query sees the key, and minus infinity elsewhere.
fn mask(tokens: usize, window: Option<usize>) -> Result<Tensor> {
    let positions = Tensor::arange(0.0, tokens as f32, &Device::Cpu)?;
    let distance = positions.unsqueeze(D::Minus1)?.broadcast_sub(&positions)?;
    let seen = (distance.ge(0.0)? * distance.lt(window.unwrap_or(tokens) as f64)?)?;
    Ok(seen.to_dtype(distance.dtype())?.log()?)
}
