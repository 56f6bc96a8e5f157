//! The forward pass, over one flat, unpadded batch of tokens.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use cpu_kernels::{
    AttentionPlan, CacheShape, Cpu, HeadRotation, KvCache, Matrix, Norm, Place, Product, RowOp,
};

use super::ops::{Linear, look_up, map_rows, normalize, with_values};
use super::rope::Rope;
use crate::ranks::Ranks;
use crate::scheduler::Batch;
use crate::{Error, Result};

/// One rank's weights.
pub(crate) struct Decoder {
    pub cache_shape: CacheShape,
    pub weight_bytes: usize,
    pub(super) hidden_size: usize,
    pub(super) activation: RowOp<'static>,
    /// Layers of one kind see the same positions in the same way.
    pub(super) kinds: Vec<LayerKind>,
    pub(super) layers: Vec<Layer>,
    /// Only the leading rank has these.
    pub(super) ends: Option<Ends>,
}

pub(super) struct LayerKind {
    pub window: Option<usize>,
    pub rope: Rope,
}

pub(super) struct Layer {
    pub kind: usize,
    pub attention: Block,
    pub attention_scale: f32,
    pub head_norms: Option<[Norm; 2]>,
    pub mlp: Block,
}

/// Attention and the MLP have one outline: norm, widen, their own work, narrow, add to the input.
pub(super) struct Block {
    pub norm: Norm,
    /// QKV and output, or gate with up and down. None on a rank that has no share of them.
    pub linears: Option<(Linear, Linear)>,
    pub post_norm: Option<Norm>,
}

/// What comes before the layers and after them.
pub(super) struct Ends {
    pub embeddings: Matrix,
    pub embedding_scale: Option<f64>,
    pub positions: Option<Matrix>,
    pub norm: Norm,
    pub head: Head,
}

pub(super) enum Head {
    Tied,
    Vocabulary(Linear),
    /// A reward model's layers, with a ReLU between each two.
    Reward(Vec<Linear>),
}

impl Decoder {
    pub fn num_labels(&self) -> Option<usize> {
        match &self.ends.as_ref()?.head {
            Head::Reward(layers) => layers.last().map(Linear::outputs),
            _ => None,
        }
    }
}

/// A decoder with its KV cache.
pub(crate) struct Model {
    cpu: Arc<Cpu>,
    decoder: Decoder,
    cache: KvCache,
    ranks: Ranks,
}

impl Model {
    pub fn new(cpu: Arc<Cpu>, decoder: Decoder, pages: usize, ranks: Ranks) -> Result<Self> {
        let cache = KvCache::new(decoder.cache_shape, pages).map_err(|error| {
            Error::Load(format!("cannot reserve the KV cache ({error}); lower kv_cache_bytes"))
        })?;
        Ok(Self { cpu, decoder, cache, ranks })
    }

    pub fn dismiss_ranks(&self) -> Result<()> {
        self.ranks.send(None)
    }

    /// Computes `batch` into the cache, and returns the last hidden state of each of its outputs.
    pub fn forward(&mut self, batch: &Batch) -> Result<Tensor> {
        if self.ranks.is_leader() {
            self.ranks.send(Some(batch))?;
        }
        let Rows { tokens, places, outputs } = Rows::of(batch);
        self.cache.fault_in(&self.cpu, &places);
        batch.copies.iter().for_each(|&(from, to)| self.cache.copy_page(from, to));
        let mut x = self.embed(&tokens, &places)?;

        let Self { cpu, decoder, cache, ranks } = self;
        let shape = decoder.cache_shape;
        let plan_for =
            |kind: &LayerKind, places: &[Place]| AttentionPlan::new(shape, places, kind.window);
        let mut plans: Vec<_> = decoder.kinds.iter().map(|kind| plan_for(kind, &places)).collect();
        let positions = || places.iter().map(|place| place.position);
        let angles: Vec<_> =
            decoder.kinds.iter().map(|kind| kind.rope.angles(positions())).collect();

        for (index, layer) in decoder.layers.iter().enumerate() {
            let kind = &decoder.kinds[layer.kind];
            let rotation = HeadRotation {
                query_heads: shape.query_heads,
                kv_heads: shape.kv_heads,
                head_dim: shape.head_dim,
                norms: layer.head_norms.as_ref(),
                angles: &angles[layer.kind],
                pairs: kind.rope.pairs(),
            };
            let mut qkv = layer.attention.widen(cpu, &x)?;
            if let Some(qkv) = &mut qkv {
                *qkv = map_rows(qkv, |qkv| rotation.apply(cpu, qkv))?;
                with_values(qkv, |qkv| cache.store(cpu, index, &places, qkv))?;
            }

            // Once the last keys and values are stored, only rows that give logits matter.
            if index + 1 == decoder.layers.len() && outputs.len() < tokens.len() {
                if outputs.is_empty() {
                    return Ok(x.narrow(0, 0, 0)?);
                }
                let kept: Vec<Place> = outputs.iter().map(|&row| places[row as usize]).collect();
                plans[layer.kind] = plan_for(kind, &kept);
                let rows = Tensor::new(outputs.as_slice(), &Device::Cpu)?;
                x = x.index_select(&rows, 0)?;
                qkv = qkv.map(|qkv| qkv.index_select(&rows, 0)).transpose()?;
            }

            let attend = |qkv: &[f32]| {
                cache.attend(cpu, index, &plans[layer.kind], qkv, layer.attention_scale)
            };
            let attended = qkv.map(|qkv| map_rows(&qkv, attend)).transpose()?;
            x = layer.attention.narrow_onto(cpu, ranks, None, attended, &x)?;

            let wide = layer.mlp.widen(cpu, &x)?;
            x = layer.mlp.narrow_onto(cpu, ranks, Some(decoder.activation), wide, &x)?;
        }
        Ok(x)
    }

    /// Logits, or a reward model's scores, for rows that `forward` returned.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let (cpu, ends) = (&self.cpu, self.decoder.ends.as_ref().expect("the leading rank"));
        let x = normalize(cpu, &ends.norm, hidden)?;
        match &ends.head {
            Head::Tied => map_rows(&x, |x| Product::of(&ends.embeddings).compute(&cpu.pool, x)),
            Head::Vocabulary(linear) => linear.forward(cpu, None, &x),
            Head::Reward(layers) => {
                let first = layers[0].forward(cpu, None, &x)?;
                layers[1..].iter().try_fold(first, |x, layer| layer.forward(cpu, None, &x.relu()?))
            }
        }
    }

    fn embed(&self, tokens: &[usize], places: &[Place]) -> Result<Tensor> {
        let Some(ends) = &self.decoder.ends else {
            let shape = (tokens.len(), self.decoder.hidden_size);
            return self.ranks.sum(Tensor::zeros(shape, DType::F32, &Device::Cpu)?);
        };
        let mut x = look_up(&self.cpu, &ends.embeddings, tokens)?;
        if let Some(scale) = ends.embedding_scale {
            x = (x * scale)?;
        }
        if let Some(table) = &ends.positions {
            let positions: Vec<usize> = places.iter().map(|place| place.position).collect();
            x = (x + look_up(&self.cpu, table, &positions)?)?;
        }
        self.ranks.sum(x)
    }
}

impl Block {
    fn widen(&self, cpu: &Cpu, x: &Tensor) -> Result<Option<Tensor>> {
        let Some((widen, _)) = &self.linears else { return Ok(None) };
        widen.forward(cpu, Some(RowOp::Normalize(&self.norm)), x).map(Some)
    }

    /// Projects `activation(wide)` back to the hidden size, sums it over the ranks and adds it to `x`.
    fn narrow_onto(
        &self,
        cpu: &Cpu,
        ranks: &Ranks,
        activation: Option<RowOp>,
        wide: Option<Tensor>,
        x: &Tensor,
    ) -> Result<Tensor> {
        let partial = match self.linears.as_ref().zip(wide) {
            Some(((_, narrow), wide)) if ranks.size() == 1 && self.post_norm.is_none() => {
                return narrow.forward_onto(cpu, activation, &wide, x);
            }
            Some(((_, narrow), wide)) => narrow.forward(cpu, activation, &wide)?,
            None => x.zeros_like()?,
        };
        let mut update = ranks.sum(partial)?;
        if let Some(norm) = &self.post_norm {
            update = normalize(cpu, norm, &update)?;
        }
        Ok((x + update)?)
    }
}

/// A batch, flattened to one row per token.
#[derive(Default)]
struct Rows<'a> {
    tokens: Vec<usize>,
    places: Vec<Place<'a>>,
    /// The rows whose logits are wanted.
    outputs: Vec<u32>,
}

impl<'a> Rows<'a> {
    fn of(batch: &'a Batch) -> Self {
        let mut rows = Self::default();
        for chunk in &batch.chunks {
            for (&token, position) in chunk.tokens.iter().zip(chunk.start..) {
                if chunk.outputs.contains(&position) {
                    rows.outputs.push(rows.tokens.len() as u32);
                }
                rows.tokens.push(token as usize);
                rows.places.push(Place { pages: &chunk.pages, position });
            }
        }
        rows
    }
}
