//! Building a [`Decoder`] from a checkpoint: which rows of which tensors go into each matrix.

use std::ops::Range;

use cpu_kernels::{Arena, CacheShape, Cpu, Matrix, Norm, RowOp};

use super::decoder::{Block, Decoder, Ends, Head, Layer, LayerKind};
use super::ops::Linear;
use super::rope::Rope;
use crate::checkpoint::{Checkpoint, HeadKind, NormKind, Sensitivity, Slice, pack};
use crate::error::require;
use crate::ranks::Ranks;
use crate::{Options, Quantization, Result};

/// Ranks split the MLP between groups of quantised weights, never inside one.
const MLP_UNIT: usize = 64;

impl Decoder {
    pub fn load(
        cpu: &Cpu,
        checkpoint: &Checkpoint,
        options: &Options,
        max_seq_len: usize,
        ranks: &Ranks,
    ) -> Result<Self> {
        let (spec, quantization) = (&checkpoint.spec, options.quantization);
        let mut loader = Loader { cpu, checkpoint, quantization, ranks, arena: Arena::default() };
        let layers = (0..spec.layer_kinds.len()).map(|index| {
            let is_interrupted = options.is_interrupted.as_ref().is_some_and(|ask| ask());
            require!(!is_interrupted, Load, "loading was interrupted");
            loader.layer(index)
        });
        let layers = layers.collect::<Result<_>>()?;
        let ends = ranks.is_leader().then(|| loader.ends()).transpose()?;
        if ranks.size() == 1 {
            checkpoint.check_all_read()?;
        }
        let kinds = spec.kinds.iter().map(|kind| LayerKind {
            window: kind.window,
            rope: Rope::new(&kind.rope, max_seq_len),
        });
        let kv_heads = ranks.share(spec.kv_heads, 1).len();
        Ok(Self {
            cache_shape: CacheShape {
                layers: spec.layer_kinds.len(),
                query_heads: kv_heads * (spec.query_heads / spec.kv_heads),
                kv_heads,
                head_dim: spec.head_dim,
                compact: quantization != Quantization::None,
            },
            weight_bytes: loader.arena.allocated_bytes(),
            hidden_size: spec.hidden_size,
            activation: match spec.family.gated {
                true => RowOp::Gate(spec.activation),
                false => RowOp::Activate(spec.activation),
            },
            kinds: kinds.collect(),
            layers,
            ends,
        })
    }
}

struct Loader<'a> {
    cpu: &'a Cpu,
    checkpoint: &'a Checkpoint,
    quantization: Quantization,
    ranks: &'a Ranks,
    arena: Arena,
}

impl<'a> Loader<'a> {
    fn layer(&mut self, index: usize) -> Result<Layer> {
        let Checkpoint { spec, names, .. } = self.checkpoint;
        let at = |part: &str| format!("{}.{index}.{part}", names.layers);
        let hidden = spec.hidden_size;
        let post_norm = |loader: &Self, name: &str| {
            spec.family.post_norms.then(|| loader.norm(&at(name), hidden)).transpose()
        };
        // Nothing after the last MLP can make up for its errors.
        let is_last = index + 1 == spec.layer_kinds.len();
        let mlp_sensitivity = if is_last { Sensitivity::High } else { Sensitivity::Ordinary };
        let attention = Block {
            norm: self.norm(&at(names.attention_norm), hidden)?,
            linears: self.attention(&at)?,
            post_norm: post_norm(self, names.post_attention_norm)?,
        };
        let mlp = Block {
            norm: self.norm(&at(names.mlp_norm), hidden)?,
            linears: self.mlp(&at, mlp_sensitivity)?,
            post_norm: post_norm(self, names.post_mlp_norm)?,
        };
        let head_norms = match spec.family.head_norms {
            true => Some([
                self.norm(&at(names.query_norm), spec.head_dim)?,
                self.norm(&at(names.key_norm), spec.head_dim)?,
            ]),
            false => None,
        };
        let divisor = if spec.scale_by_layer { index + 1 } else { 1 };
        let attention_scale = (spec.attention_scale / divisor as f64) as f32;
        Ok(Layer { kind: spec.layer_kinds[index], attention, attention_scale, head_norms, mlp })
    }

    fn attention(&mut self, at: &impl Fn(&str) -> String) -> Result<Option<(Linear, Linear)>> {
        let Checkpoint { spec, names, .. } = self.checkpoint;
        let heads = self.ranks.share(spec.kv_heads, 1);
        if heads.is_empty() {
            return Ok(None);
        }
        // A KV head stays with its group of query heads.
        let group_dim = spec.query_heads / spec.kv_heads * spec.head_dim;
        let part = |dim: usize| (spec.kv_heads * dim, heads.start * dim..heads.end * dim);
        let (queries, keys) = (part(group_dim), part(spec.head_dim));
        let parts =
            [(names.query, queries.clone()), (names.key, keys.clone()), (names.value, keys)];
        let mut slices = self.fused_or_separate(at, names.qkv, &parts, spec.qkv_bias)?;
        if self.checkpoint.interleaved_rope {
            slices[..2].iter_mut().for_each(|slice| slice.interleaved_heads = Some(spec.head_dim));
        }
        // Damage elsewhere shows in the logits, but the KV cache drops what is not finite.
        slices[1..].iter().try_for_each(Slice::check_finite)?;
        // Values always repay more bits. So do keys, once a group of heads shares them.
        let first_sensitive = if spec.kv_heads < spec.query_heads { 1 } else { 2 };
        slices[first_sensitive..]
            .iter_mut()
            .for_each(|slice| slice.sensitivity = Sensitivity::High);
        let out = self.narrowing(&at(names.attention_out), queries, spec.out_bias)?;
        Ok(Some((self.linear(&slices)?, self.linear(&[out])?)))
    }

    fn mlp(
        &mut self,
        at: &impl Fn(&str) -> String,
        sensitivity: Sensitivity,
    ) -> Result<Option<(Linear, Linear)>> {
        let Checkpoint { spec, names, .. } = self.checkpoint;
        let share = (spec.mlp_size, self.ranks.share(spec.mlp_size, MLP_UNIT));
        if share.1.is_empty() {
            return Ok(None);
        }
        let parts = [(names.gate, share.clone()), (names.up, share.clone())];
        let parts = &parts[usize::from(!spec.family.gated)..];
        let up = self.fused_or_separate(at, names.gate_up, parts, spec.mlp_bias)?;
        let up: Vec<_> = up.into_iter().map(|slice| slice.with(sensitivity)).collect();
        let down = self.narrowing(&at(names.down), share, spec.mlp_bias)?.with(sensitivity);
        Ok(Some((self.linear(&up)?, self.linear(&[down])?)))
    }

    /// This rank's rows of each of `parts`, which are (name, (all rows, this rank's)). The file
    /// has either a tensor for each or one, named `fused`, with all of them.
    fn fused_or_separate(
        &self,
        at: &impl Fn(&str) -> String,
        fused: &str,
        parts: &[(&str, (usize, Range<usize>))],
        biased: bool,
    ) -> Result<Vec<Slice<'a>>> {
        let (checkpoint, hidden) = (self.checkpoint, self.checkpoint.spec.hidden_size);
        let is_fused = !checkpoint.has(&at(parts[0].0)) && checkpoint.has(&at(fused));
        let total = parts.iter().map(|(_, (all, _))| all).sum();
        let (mut slices, mut start) = (Vec::new(), 0);
        for (name, (all, mine)) in parts {
            let (name, rows, offset) =
                if is_fused { (fused, total, start) } else { (*name, *all, 0) };
            let whole = checkpoint.layer_matrix(&at(name), (rows, hidden), biased)?;
            slices.push(Slice { rows: offset + mine.start..offset + mine.end, ..whole });
            start += all;
        }
        Ok(slices)
    }

    /// A layer back to the hidden size, of which this rank has some columns.
    fn narrowing(
        &self,
        name: &str,
        (all, mine): (usize, Range<usize>),
        biased: bool,
    ) -> Result<Slice<'a>> {
        let hidden = self.checkpoint.spec.hidden_size;
        // The ranks' outputs are added, so only one of them may add the bias.
        let whole = self.checkpoint.layer_matrix(name, (hidden, all), biased && mine.start == 0)?;
        Ok(Slice { columns: mine, ..whole })
    }

    fn linear(&mut self, slices: &[Slice]) -> Result<Linear> {
        let quantization = self.quantization;
        let runs = slices.chunk_by(|a, b| a.packing(quantization) == b.packing(quantization));
        let matrices = runs.map(|run| self.matrix(run)).collect::<Result<_>>()?;
        let biases: Option<Vec<Vec<f32>>> = slices.iter().map(Slice::bias_values).collect();
        Ok(Linear { matrices, bias: biases.map(|biases| biases.concat()) })
    }

    fn matrix(&mut self, slices: &[Slice]) -> Result<Matrix> {
        pack(self.cpu, &mut self.arena, slices[0].packing(self.quantization), slices)
    }

    fn norm(&self, name: &str, len: usize) -> Result<Norm> {
        let Checkpoint { spec, norm_offset, .. } = self.checkpoint;
        let centered = spec.family.norm == NormKind::Layer;
        let mut weight = self.checkpoint.vector(&format!("{name}.weight"), len)?;
        weight.iter_mut().for_each(|weight| *weight += norm_offset);
        let bias =
            centered.then(|| self.checkpoint.vector(&format!("{name}.bias"), len)).transpose()?;
        Ok(Norm { weight, bias, centered, epsilon: spec.norm_epsilon as f32 })
    }

    fn ends(&mut self) -> Result<Ends> {
        let checkpoint = self.checkpoint;
        let Checkpoint { spec, names, .. } = checkpoint;
        let table = |name: &str, rows| checkpoint.matrix(name, (rows, spec.hidden_size), false);
        // Of two tied tensors, a file may keep either one or both.
        let only_head =
            spec.tied && !checkpoint.has(names.embeddings) && checkpoint.has(names.lm_head);
        let embeddings =
            table(if only_head { names.lm_head } else { names.embeddings }, spec.vocab_size)?;
        let head = match spec.head {
            HeadKind::Vocabulary if spec.tied && !checkpoint.has(names.lm_head) => Head::Tied,
            HeadKind::Vocabulary => match table(names.lm_head, spec.vocab_size)? {
                copy if copy.tensor.bytes() == embeddings.tensor.bytes() => Head::Tied,
                own => Head::Vocabulary(self.linear(&[own.with(Sensitivity::High)])?),
            },
            HeadKind::Classifier => Head::Reward(vec![self.reward_layer("score", false)?]),
            HeadKind::ProcessReward => {
                let layers =
                    vec![self.reward_layer("score.0", true)?, self.reward_layer("score.2", true)?];
                require!(
                    layers[0].outputs() == spec.hidden_size,
                    Load,
                    "score.0.weight is not square"
                );
                Head::Reward(layers)
            }
        };
        let mut positions = None;
        if spec.family.learned_positions {
            let rows = table(names.positions, spec.max_positions)?;
            positions = Some(self.matrix(&[rows.with(Sensitivity::Exact)])?);
        }
        Ok(Ends {
            embeddings: self.matrix(&[embeddings.with(Sensitivity::High)])?,
            embedding_scale: spec
                .family
                .scaled_embeddings
                .then(|| (spec.hidden_size as f64).sqrt()),
            positions,
            norm: self.norm(names.final_norm, spec.hidden_size)?,
            head,
        })
    }

    fn reward_layer(&mut self, name: &str, biased: bool) -> Result<Linear> {
        let checkpoint = self.checkpoint;
        let outputs =
            checkpoint.tensor(&format!("{name}.weight"))?.shape.first().map_or(1, |&n| n.max(1));
        let whole = checkpoint.matrix(name, (outputs, checkpoint.spec.hidden_size), biased)?;
        self.linear(&[whole.with(Sensitivity::Exact)])
    }
}
