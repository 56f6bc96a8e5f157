//! The forward pass, over one flat, unpadded batch of tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use cpu_kernels::{Arena, Cpu, Pages};

use super::block::Block;
use super::context::Context;
use super::head::{EmbeddingsAndHead, LogitRows};
use super::layer_inputs::LayerInputs;
use super::layout::{CacheSpec, Layout};
use super::loader::Loader;
use super::rope::Rope;
use super::{attention, branches, delta_net, experts, feed_forward, short_conv};
use crate::api::require;
use crate::checkpoint::{Checkpoint, FeedForwardSpec, LayerSpec, MixerSpec};
use crate::host::Ranks;
use crate::scheduler::Batch;
use crate::{Error, Options, Result};

/// For some numbers of layers, the residual stream after that many, at each of a batch's outputs.
pub(crate) type HiddenStates = BTreeMap<usize, Vec<Vec<f32>>>;

/// One rank's weights.
pub(crate) struct Decoder {
    pub layout: Layout,
    pub weight_bytes: usize,
    pub hidden_size: usize,
    /// See [`Loader::residual_norm`].
    residual_scale: f64,
    ropes: Vec<Rope>,
    layers: Vec<Layer>,
    /// The last layer that keeps anything of a token.
    last_keeper: usize,
    layer_inputs: Option<LayerInputs>,
    /// Only the leading rank has these.
    ends: Option<Arc<EmbeddingsAndHead>>,
}

struct Layer {
    mixer: Block,
    feed_forward: Block,
    /// A factor on all of the residual.
    scale: Option<f64>,
}

impl Layer {
    fn load(loader: &mut Loader, index: usize, spec: &LayerSpec) -> Result<(Self, CacheSpec)> {
        let (mixer, cache_spec) = match spec.mixer {
            MixerSpec::Attention(spec) => attention::load(loader, index, spec)?,
            MixerSpec::ShortConv(spec) => short_conv::load(loader, index, spec)?,
            MixerSpec::DeltaNet(shape) => delta_net::load(loader, index, shape)?,
        };
        let feed_forward = match spec.feed_forward {
            FeedForwardSpec::Dense(spec) => feed_forward::load(loader, index, spec)?,
            FeedForwardSpec::Experts(spec) => experts::load(loader, index, spec)?,
            FeedForwardSpec::Branches(dense, spec) => branches::load(loader, index, dense, spec)?,
        };
        let checkpoint @ Checkpoint { names, .. } = loader.checkpoint;
        let block = |norms, share| Block::load(loader, index, norms, share);
        let scale = || checkpoint.vector(&checkpoint.in_layer(index, names.layer_scale), 1);
        let layer = Self {
            mixer: block([names.attention_norm, names.post_attention_norm], mixer)?,
            feed_forward: block([names.mlp_norm, names.post_mlp_norm], feed_forward)?,
            scale: checkpoint
                .spec
                .family
                .layer_scales
                .then(scale)
                .transpose()?
                .map(|s| s[0].into()),
        };
        Ok((layer, cache_spec))
    }
}

impl Decoder {
    pub fn load(
        cpu: &Cpu,
        checkpoint: &Checkpoint,
        options: &Options,
        max_seq_len: usize,
        ranks: &Ranks,
    ) -> Result<Self> {
        let (spec, arena) = (&checkpoint.spec, Arena::default());
        let Options { quantization, kv_cache_bits, .. } = *options;
        let mut loader =
            Loader { cpu, checkpoint, quantization, kv_cache_bits, max_seq_len, ranks, arena };
        let layer_inputs =
            spec.layer_inputs.map(|spec| LayerInputs::load(&mut loader, spec)).transpose()?;
        let (mut layers, mut cache_specs) = (Vec::new(), Vec::new());
        for (index, layer) in spec.layers.iter().enumerate() {
            let is_interrupted = options.is_interrupted.as_ref().is_some_and(|ask| ask());
            require!(!is_interrupted, Load, "loading was interrupted");
            let (layer, cache_spec) = Layer::load(&mut loader, index, layer)?;
            layers.push(layer);
            cache_specs.push(cache_spec);
        }
        let ends = ranks.is_leader().then(|| EmbeddingsAndHead::load(&mut loader)).transpose()?;
        if ranks.size() == 1 {
            checkpoint.check_all_read()?;
        }
        Ok(Self {
            layout: Layout::new(&cache_specs),
            weight_bytes: loader.arena.allocated_bytes(),
            hidden_size: spec.hidden_size,
            residual_scale: spec.residual_scale,
            ropes: spec.ropes.iter().map(|rope| Rope::new(rope, max_seq_len)).collect(),
            layers,
            last_keeper: cache_specs
                .iter()
                .rposition(|cache_spec| !cache_spec.areas.is_empty())
                .unwrap_or(0),
            layer_inputs,
            ends: ends.map(Arc::new),
        })
    }

    pub fn num_labels(&self) -> Option<usize> {
        self.ends.as_ref()?.num_labels()
    }

    pub fn num_layers(&self) -> usize {
        self.layers.len()
    }

    fn forward(&self, context: &mut Context, states: &mut HiddenStates) -> Result<Tensor> {
        let mut keep = |context: &Context, depth, x: &Tensor| -> Result<()> {
            if let Some(rows) = states.get_mut(&depth) {
                *rows = (context.outputs_in(x)? * self.residual_scale)?.to_vec2()?;
            }
            Ok(())
        };
        let embedded = match &self.ends {
            Some(ends) => ends.embed(context)?,
            None => {
                Tensor::zeros((context.tokens.len(), self.hidden_size), DType::F32, &Device::Cpu)?
            }
        };
        let mut x = context.sum_over_ranks(embedded)?;
        keep(context, 0, &x)?;
        let inputs = self.layer_inputs.as_ref().map(|all| all.embed(context, &x)).transpose()?;
        for (index, layer) in self.layers.iter().enumerate() {
            if index == self.last_keeper {
                // No later mixer will read the other rows.
                context.want_only_outputs();
            }
            x = layer.mixer.forward(context, &x)?;
            if x.dim(0)? == 0 {
                break;
            }
            x = layer.feed_forward.forward(context, &x)?;
            if let Some((all, inputs)) = self.layer_inputs.as_ref().zip(inputs.as_ref()) {
                x = all.mix_in(context, index, inputs, &x)?;
            }
            if let Some(scale) = layer.scale {
                x = (x * scale)?;
            }
            keep(context, index + 1, &x)?;
        }
        Ok(x)
    }
}

/// A decoder with its KV cache.
pub(crate) struct Model {
    cpu: Arc<Cpu>,
    decoder: Decoder,
    cache: Pages,
    ranks: Ranks,
}

impl Model {
    pub fn new(cpu: Arc<Cpu>, decoder: Decoder, pages: usize, ranks: Ranks) -> Result<Self> {
        let cache = Pages::new(decoder.layout.page_words, pages).map_err(|error| {
            Error::Load(format!("cannot reserve the KV cache ({error}); lower kv_cache_bytes"))
        })?;
        Ok(Self { cpu, decoder, cache, ranks })
    }

    pub fn layout(&self) -> &Layout {
        &self.decoder.layout
    }

    pub fn dismiss_ranks(&self) -> Result<()> {
        self.ranks.send::<Batch>(None)
    }

    /// Computes `batch` into the cache, and returns the last hidden state of each of its outputs.
    pub fn forward(&mut self, batch: &Batch) -> Result<Tensor> {
        self.forward_keeping(batch, &mut HiddenStates::new())
    }

    /// Also fills each entry that `states` has.
    pub fn forward_keeping(&mut self, batch: &Batch, states: &mut HiddenStates) -> Result<Tensor> {
        let Self { cpu, decoder, cache, ranks } = self;
        if ranks.is_leader() {
            ranks.send(Some(batch))?;
        }
        let cache = (cache, &decoder.layout);
        decoder.forward(&mut Context::new(cpu, ranks, cache, &decoder.ropes, batch), states)
    }

    /// Logits, or a reward model's scores, for rows that `forward` returned.
    pub fn logits(&self, hidden: &Tensor) -> Result<LogitRows> {
        self.decoder.ends.as_ref().expect("the leading rank").logits(&self.cpu, hidden)
    }
}
