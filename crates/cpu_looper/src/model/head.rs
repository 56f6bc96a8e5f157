//! What comes before the layers and after them. The two are often one matrix.

use candle_core::Tensor;
use cpu_kernels::{Activation, Cpu, Matrix, Norm, Product};

use super::context::Context;
use super::loader::Loader;
use super::ops::{Linear, look_up, map_each, map_rows, normalize};
use crate::Result;
use crate::api::require;
use crate::checkpoint::{Checkpoint, HeadKind, Positions, Sensitivity};

pub(super) struct EmbeddingsAndHead {
    embeddings: Matrix,
    embedding_scale: Option<f64>,
    positions: Option<Matrix>,
    norm: Norm,
    head: Head,
    cap: Option<Activation>,
}

enum Head {
    Tied,
    Vocabulary(Linear),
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
        let head = match spec.head {
            HeadKind::Vocabulary if spec.tied && !checkpoint.has(names.lm_head) => Head::Tied,
            HeadKind::Vocabulary => match table(names.lm_head, spec.vocab_size)? {
                copy if copy.tensor.bytes() == embeddings.tensor.bytes() => Head::Tied,
                own => Head::Vocabulary(loader.linear(&[own.with(Sensitivity::High)])?),
            },
            _ => Head::Reward(reward_layers(loader)?),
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
            embeddings: loader.matrix(&[embeddings.with(Sensitivity::High)])?,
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
        let mut x = look_up(context.cpu, &self.embeddings, &context.tokens)?;
        if let Some(scale) = self.embedding_scale {
            x = (x * scale)?;
        }
        if let Some(table) = &self.positions {
            let positions: Vec<usize> = context.places.iter().map(|place| place.position).collect();
            x = (x + look_up(context.cpu, table, &positions)?)?;
        }
        Ok(x)
    }

    pub fn logits(&self, cpu: &Cpu, hidden: &Tensor) -> Result<Tensor> {
        let x = normalize(cpu, &self.norm, hidden)?;
        let apply = |linear: &Linear, x: &Tensor| linear.forward(cpu, None, x, None);
        let logits = match &self.head {
            Head::Tied => map_rows(&x, |x| Product::of(&self.embeddings).compute(&cpu.pool, x)),
            Head::Vocabulary(linear) => apply(linear, &x),
            Head::Reward(layers) => {
                let first = apply(&layers[0], &x)?;
                layers[1..].iter().try_fold(first, |x, layer| apply(layer, &x.relu()?))
            }
        }?;
        self.cap.map_or(Ok(logits.clone()), |cap| map_each(cpu, cap, &logits))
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
