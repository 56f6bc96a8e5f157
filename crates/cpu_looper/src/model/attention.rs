//! The attention mixer, over the paged cache. Ranks share it out by KV head.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use candle_core::Tensor;
use cpu_kernels::{
    Activation, EntryType, HeadRotation, HeadShape, Norm, RowOp, Scoring, to_divisors,
};

use super::block::{Operator, Share};
use super::context::Context;
use super::layout::CacheSpec;
use super::loader::Loader;
use super::ops::{Linear, map_rows};
use crate::checkpoint::{
    AttentionSpec, Checkpoint, KvSource, MixerSpec, Sensitivity, Slice, WideCache,
};
use crate::scheduler::Role;
use crate::{Quantization, Result};

struct Attention {
    spec: AttentionSpec,
    layer: usize,
    /// This rank's heads.
    shape: HeadShape,
    /// Only the queries, if another layer has the keys and values.
    qkv: Linear,
    /// For query, key and value heads, as far as they have one.
    head_norms: Vec<Norm>,
    /// See [`CachedHeads::sizes`](cpu_kernels::CachedHeads::sizes).
    sizes: Vec<f32>,
    sinks: Option<Vec<f32>>,
    gate: Option<Linear>,
    out: Linear,
}

pub(super) fn load(
    loader: &mut Loader,
    layer: usize,
    spec: AttentionSpec,
) -> Result<(Share, CacheSpec)> {
    let checkpoint = loader.checkpoint;
    let Checkpoint { spec: model, names, .. } = checkpoint;
    let at = |part| checkpoint.in_layer(layer, part);
    // A KV head stays with its group of query heads.
    let (heads, group) = (loader.ranks.share(spec.kv_heads, 1), spec.query_heads / spec.kv_heads);
    let query_heads = heads.start * group..heads.end * group;
    let (keys, values) = entry_types(loader, spec);
    let shape = HeadShape {
        query_heads: query_heads.len(),
        kv_heads: heads.len(),
        head_dim: spec.head_dim,
        keys,
        values,
    };
    let (qkv, gate) = projections(loader, layer, spec, heads.clone())?;
    // Damage elsewhere shows in the logits, but the KV cache drops what is not finite.
    let own_entries = if matches!(spec.source, KvSource::Layer(_)) { 0 } else { 2 };
    qkv.iter().rev().take(own_entries).try_for_each(Slice::check_finite)?;
    // Only now, when the tensors have borne out the number of heads.
    let cache_spec = cache_spec(loader, spec, shape);
    if query_heads.is_empty() {
        return Ok((Share::Absent, cache_spec));
    }

    let mut head_norms = Vec::new();
    if model.family.head_norms {
        head_norms.push(loader.norm(&at(names.query_norm), spec.head_dim)?);
        if !matches!(spec.source, KvSource::Layer(_)) {
            head_norms.push(loader.norm(&at(names.key_norm), spec.head_dim)?);
            let unweighted = || loader.plain_norm(vec![1.0; spec.head_dim]);
            head_norms.extend(model.family.value_norms.then(unweighted));
        }
    }
    let sinks = || checkpoint.vector(&at(names.sinks), spec.query_heads);
    let sinks = model.family.sinks.then(sinks).transpose()?;
    let own_columns = query_heads.start * spec.head_dim..query_heads.end * spec.head_dim;
    let columns = (spec.query_heads * spec.head_dim, own_columns);
    let out = loader.narrowing(&at(names.attention_out), columns, spec.out_bias)?;
    let attention = Attention {
        spec,
        layer,
        shape,
        qkv: loader.linear(&qkv)?,
        head_norms,
        sizes: match keys {
            EntryType::F32 => vec![1.0; 2 * heads.len() * spec.head_dim],
            _ => channel_sizes(loader, layer, heads)?,
        },
        sinks: sinks.map(|all| all[query_heads].to_vec()),
        gate: (!gate.is_empty()).then(|| loader.linear(&gate)).transpose()?,
        out: loader.linear(&[out])?,
    };
    Ok((Share::Present(Box::new(attention)), cache_spec))
}

/// Those of the keys and of the values.
fn entry_types(loader: &Loader, spec: AttentionSpec) -> (EntryType, EntryType) {
    use EntryType::{F32, I8, I16};
    // Beside coarser weights, the cache's error does not show.
    let wide_cache = match loader.quantization {
        Quantization::Q4 | Quantization::Q5 => WideCache::Nothing,
        _ => loader.checkpoint.spec.family.wide_cache,
    };
    match (loader.kv_cache_bits, wide_cache) {
        (None, _) if loader.quantization == Quantization::None => (F32, F32),
        (Some(16), _) | (None, WideCache::All) => (I16, I16),
        (None, WideCache::Keys) => (I16, I8),
        // A bias can be hundreds of times as large as what tells one key from another.
        (None, _) if spec.qkv_bias => (I16, I8),
        _ => (I8, I8),
    }
}

/// How large each channel of the keys and values that `layer` reads would be, given random inputs.
fn channel_sizes(loader: &Loader, layer: usize, heads: Range<usize>) -> Result<Vec<f32>> {
    /// A channel that is all but dead gains nothing by growing.
    const LEAST: f32 = 1e-6;
    let checkpoint @ Checkpoint { spec: model, names, .. } = loader.checkpoint;
    let MixerSpec::Attention(spec) = model.layers[layer].mixer else {
        unreachable!("only attention lends keys")
    };
    if let KvSource::Layer(lender) = spec.source {
        return channel_sizes(loader, lender, heads);
    }
    let gains = |part, len| loader.norm(&checkpoint.in_layer(layer, part), len).map(|n| n.weight);
    let inputs = gains(names.attention_norm, model.hidden_size)?;
    let (qkv, _) = projections(loader, layer, spec, heads)?;
    let [.., keys, values] = &qkv[..] else { unreachable!("its own keys and values") };
    let [mut keys, values] = [keys, values].map(|slice| slice.output_sizes(loader.cpu, &inputs));
    if model.family.head_norms {
        let gains = gains(names.key_norm, spec.head_dim)?;
        keys.iter_mut().zip(gains.iter().cycle()).for_each(|(size, gain)| *size *= gain.abs());
    }
    let pairs = spec.rope.map_or(0, |rope| model.ropes[rope].pairs);
    for head in keys.chunks_mut(spec.head_dim) {
        // RoPE turns each channel of a pair into the other.
        for first in 0..pairs {
            let size = libm::hypotf(head[first], head[first + pairs]) * FRAC_1_SQRT_2;
            (head[first], head[first + pairs]) = (size, size);
        }
    }
    let mut sizes = [keys, values].concat();
    for head in sizes.chunks_mut(spec.head_dim) {
        to_divisors(head);
        head.iter_mut().for_each(|size| *size = size.max(LEAST));
    }
    Ok(sizes)
}

fn cache_spec(loader: &Loader, spec: AttentionSpec, own: HeadShape) -> CacheSpec {
    let window = spec.window.filter(|&window| window < loader.max_seq_len);
    let most = match spec.source {
        KvSource::Layer(_) => 0,
        KvSource::Own | KvSource::KeysOnly => spec.kv_heads.div_ceil(loader.ranks.size()),
    };
    CacheSpec {
        role: if window.is_some() { Role::Window } else { Role::Whole },
        lookback: window.map_or(0, |window| window - 1),
        areas: vec![own.head_words(); most],
        own: own.kv_heads,
    }
}

/// The rows of `[queries | keys | values]` for some KV heads, and those of their gates.
fn projections<'a>(
    loader: &Loader<'a>,
    layer: usize,
    spec: AttentionSpec,
    heads: Range<usize>,
) -> Result<(Vec<Slice<'a>>, Vec<Slice<'a>>)> {
    let checkpoint = loader.checkpoint;
    let (names, is_gated) = (checkpoint.names, checkpoint.spec.family.gated_attention);
    let (group, dim) = (spec.query_heads / spec.kv_heads, spec.head_dim);
    let part =
        |name, size: usize| (name, (spec.kv_heads * size, heads.start * size..heads.end * size));
    let mut parts = vec![part(names.query, group * dim * if is_gated { 2 } else { 1 })];
    match spec.source {
        KvSource::Own => parts.extend([part(names.key, dim), part(names.value, dim)]),
        KvSource::KeysOnly => parts.extend([part(names.key, dim), part(names.key, dim)]),
        KvSource::Layer(_) => {
            for unused in [names.key, names.value, names.key_norm] {
                checkpoint.ignore(&checkpoint.in_layer(layer, unused));
            }
        }
    }
    let mut qkv = loader.fused_or_separate(layer, names.qkv, &parts, spec.qkv_bias)?;
    if checkpoint.interleaved_rope {
        qkv.iter_mut().take(2).for_each(|slice| slice.interleaved = Some(dim));
    }
    // Values always repay more bits. So do keys, once a group of heads shares them.
    let first_sensitive = if group > 1 { 1 } else { 2 };
    qkv.iter_mut().skip(first_sensitive).for_each(|slice| slice.sensitivity = Sensitivity::High);
    if !is_gated {
        return Ok((qkv, Vec::new()));
    }
    let both = qkv.remove(0);
    let head = |start| Slice { rows: start..start + dim, ..both.clone() };
    let every_other = |skipped| both.rows.clone().skip(skipped).step_by(2 * dim).map(head);
    Ok((every_other(0).chain(qkv).collect(), every_other(dim).collect()))
}

impl Operator for Attention {
    fn forward(
        &self,
        context: &mut Context,
        norm: &Norm,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (cpu, normalize) = (context.cpu, Some(RowOp::Normalize(norm)));
        let qkv = self.rotate(context, &self.qkv.forward(cpu, normalize, x, None)?)?;
        let source = match self.spec.source {
            KvSource::Layer(lender) => lender,
            KvSource::Own | KvSource::KeysOnly => {
                context.store(self.layer, (self.shape, &self.sizes), &qkv)?;
                self.layer
            }
        };
        let (qkv, x) = (context.wanted(&qkv)?, context.wanted(x)?);
        if x.dim(0)? == 0 {
            return Ok(x);
        }
        let scoring = Scoring { scale: self.spec.scale as f32, sinks: self.sinks.as_deref() };
        let mixed =
            context.attend(source, (self.shape, &self.sizes), self.spec.window, scoring, &qkv)?;
        let Some(gate) = &self.gate else { return self.out.forward(cpu, None, &mixed, residual) };
        let both = Tensor::cat(&[gate.forward(cpu, normalize, &x, None)?, mixed], 1)?;
        self.out.forward(cpu, Some(RowOp::Gate(Activation::Sigmoid)), &both, residual)
    }
}

impl Attention {
    fn rotate(&self, context: &Context, qkv: &Tensor) -> Result<Tensor> {
        let (HeadShape { query_heads, head_dim, .. }, (rows, width)) = (self.shape, qkv.dims2()?);
        let kv_heads = (width / head_dim - query_heads) / 2;
        let angles = &self.spec.rope.map(|rope| context.angles(rope, rows)).unwrap_or_default();
        let (pairs, norms) = (angles.len() / (2 * rows), &self.head_norms);
        let rotation = HeadRotation { query_heads, kv_heads, head_dim, norms, angles, pairs };
        map_rows(qkv, |qkv| rotation.apply(context.cpu, qkv))
    }
}
