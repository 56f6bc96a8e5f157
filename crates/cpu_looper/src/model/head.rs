//! What comes before the layers and after them. The two are often one matrix.

use std::sync::Arc;

use candle_core::Tensor;
use cpu_kernels::{Activation, Cpu, Matrix, Norm, RowOp};

use super::context::Context;
use super::loader::Loader;
use super::ops::{Linear, look_up, look_up_with, map_each, normalize, with_values};
use super::screen::Screened;
use crate::Result;
use crate::api::require;
use crate::checkpoint::{Checkpoint, HeadKind, Positions, Sensitivity, is_screened};
use crate::sampling::Logits;

pub(super) struct EmbeddingsAndHead {
    /// Unless they are the head's weights.
    embeddings: Option<Matrix>,
    embedding_scale: Option<f64>,
    positions: Option<Matrix>,
    norm: Norm,
    head: Head,
    cap: Option<Activation>,
}

enum Head {
    Vocabulary(Linear),
    Screened(Screened),
    /// A reward model's layers, with a ReLU between each two.
    Reward(Vec<Linear>),
}

impl EmbeddingsAndHead {
    pub fn load(loader: &mut Loader) -> Result<Self> {
        let checkpoint = loader.checkpoint;
        let Checkpoint { spec, names, .. } = checkpoint;
        let table = |name: &str, rows| checkpoint.matrix(name, (rows, spec.hidden_size), false);
        // Of two tied tensors, a file may keep either one or both.
        let only_head =
            spec.tied && !checkpoint.has(names.embeddings) && checkpoint.has(names.lm_head);
        let embeddings =
            table(if only_head { names.lm_head } else { names.embeddings }, spec.vocab_size)?;
        let outputs = match spec.head {
            HeadKind::Vocabulary if spec.tied && !checkpoint.has(names.lm_head) => {
                Some(embeddings.clone())
            }
            HeadKind::Vocabulary => Some(table(names.lm_head, spec.vocab_size)?),
            _ => None,
        };
        let is_tied = outputs.as_ref().is_some_and(|own| {
            std::ptr::eq(own.tensor, embeddings.tensor)
                || own.tensor.bytes() == embeddings.tensor.bytes()
        });
        let head = match outputs {
            Some(own) if is_screened(loader.quantization, own.rows.len()) => {
                Head::Screened(Screened::load(loader, own)?)
            }
            Some(own) => Head::Vocabulary(loader.linear(&[own.with(Sensitivity::High)])?),
            None => Head::Reward(reward_layers(loader)?),
        };
        let mut positions = None;
        if spec.family.positions == Positions::Learned {
            let rows = table(names.positions, spec.max_positions)?;
            positions = Some(loader.matrix(&[rows.with(Sensitivity::Exact)])?);
        }
        let mut norm = loader.residual_norm(names.final_norm)?;
        // Dividing the head's input divides the logits, and costs nothing.
        norm.weight.iter_mut().for_each(|weight| *weight /= spec.logit_divisor as f32);
        // See `residual_norm`.
        let embedding_scale = spec.embedding_scale.unwrap_or(1.0) / spec.residual_scale;
        Ok(Self {
            embeddings: (!is_tied)
                .then(|| loader.matrix(&[embeddings.with(Sensitivity::High)]))
                .transpose()?,
            embedding_scale: (embedding_scale != 1.0).then_some(embedding_scale),
            positions,
            norm,
            head,
            cap: spec
                .logit_cap
                .filter(|_| spec.head == HeadKind::Vocabulary)
                .map(|limit| Activation::Cap { limit: limit as f32 }),
        })
    }

    pub fn num_labels(&self) -> Option<usize> {
        match &self.head {
            Head::Reward(layers) => layers.last().map(Linear::outputs),
            _ => None,
        }
    }

    pub fn embed(&self, context: &Context) -> Result<Tensor> {
        let read_row = |token, out: &mut [f32]| match (&self.embeddings, &self.head) {
            (Some(own), _) => own.read_row(token, out),
            (None, Head::Vocabulary(head)) => head.matrices[0].read_row(token, out),
            (None, Head::Screened(head)) => head.exact.read_row(token, out),
            (None, Head::Reward(_)) => unreachable!("a reward head is never tied"),
        };
        let mut x = look_up_with(context.cpu, self.norm.weight.len(), &context.tokens, read_row)?;
        if let Some(scale) = self.embedding_scale {
            x = (x * scale)?;
        }
        if let Some(table) = &self.positions {
            let positions: Vec<usize> = context.places.iter().map(|place| place.position).collect();
            x = (x + look_up(context.cpu, table, &positions)?)?;
        }
        Ok(x)
    }

    pub fn logits(self: &Arc<Self>, cpu: &Arc<Cpu>, hidden: &Tensor) -> Result<LogitRows> {
        let x = normalize(cpu, &self.norm, hidden)?;
        let apply = |linear: &Linear, x: &Tensor| linear.forward(cpu, None, x, None);
        let values = match &self.head {
            Head::Vocabulary(linear) => apply(linear, &x),
            Head::Screened(head) => head.forward(cpu, &x),
            Head::Reward(layers) => {
                let first = apply(&layers[0], &x)?;
                layers[1..].iter().try_fold(first, |x, layer| apply(layer, &x.relu()?))
            }
        }?;
        let values = self.cap.map_or(Ok(values.clone()), |cap| map_each(cpu, cap, &values))?;
        Ok(LogitRows { cpu: cpu.clone(), ends: self.clone(), inputs: x, values })
    }
}

/// The head's outputs for some rows.
pub(crate) struct LogitRows {
    cpu: Arc<Cpu>,
    ends: Arc<EmbeddingsAndHead>,
    inputs: Tensor,
    values: Tensor,
}

impl LogitRows {
    pub fn lend<R>(&self, read: impl FnOnce(&[Logits]) -> R) -> Result<R> {
        let (cpu, cap, width) = (&self.cpu, self.ends.cap, self.inputs.dim(1)?);
        let outputs = self.values.dim(1)?;
        let Head::Screened(head) = &self.ends.head else {
            return with_values(&self.values, |values| {
                read(&values.chunks(outputs).map(Logits::exact).collect::<Vec<_>>())
            });
        };
        let refiner = |input| {
            move |tokens: &[u32]| {
                let logits = head.exact.products(input, tokens);
                let capped =
                    |cap| RowOp::Activate(cap).apply(cpu.isa, &cpu.pool, &logits, logits.len());
                cap.map(capped).unwrap_or(logits)
            }
        };
        let inputs = self.inputs.flatten_all()?.to_vec1::<f32>()?;
        let refiners: Vec<_> = inputs.chunks(width).map(refiner).collect();
        with_values(&self.values, |values| {
            let rows = values.chunks(outputs).zip(&refiners);
            read(&rows.map(|(values, refine)| Logits::screened(values, refine)).collect::<Vec<_>>())
        })
    }
}

fn reward_layers(loader: &mut Loader) -> Result<Vec<Linear>> {
    let (checkpoint, mut layers) = (loader.checkpoint, Vec::new());
    let (names, hidden) = (checkpoint.reward_layers(), checkpoint.spec.hidden_size);
    for name in names {
        let shape = &checkpoint.tensor(&format!("{name}.weight"))?.shape;
        let outputs = shape.first().map_or(1, |&outputs| outputs.max(1));
        let is_last = layers.len() + 1 == names.len();
        require!(is_last || outputs == hidden, Load, "{name}.weight is not square");
        let whole =
            checkpoint.matrix(name, (outputs, hidden), checkpoint.is_reward_layer_biased(name))?;
        layers.push(loader.linear(&[whole.with(Sensitivity::Exact)])?);
    }
    Ok(layers)
}
