//! Each layer's feed-forward, and the inputs that some families mix in after it.

use cpu_kernels::Activation;
use serde_json::Value;

use super::family::{Family, FeedForwards};
use super::fields::{Fields, missing};
use super::spec::{DenseSpec, ExpertsSpec, FeedForwardSpec, LayerInputsSpec, Routing, SharedSpec};
use crate::Result;
use crate::api::{fail, require};

pub(super) fn read(
    family: &Family,
    settings: &Fields,
    layer: usize,
    depth: usize,
) -> Result<FeedForwardSpec> {
    use FeedForwardSpec::{Branches, Dense, Experts};
    let (activation, bias) = (activation(settings)?, family.biases[2].is_present(settings)?);
    let is_on = |name| settings.flag(name).map(|flag| flag == Some(true));
    let of_size = |size| DenseSpec { size, activation, gated: family.gated, bias };
    let dense = |name: &str| match settings.size(name)? {
        None if family.gated => Err(missing(name)),
        None => Ok(of_size(4 * settings.required_size("hidden_size")?)),
        Some(size) => Ok(of_size(size)),
    };
    let experts = |size: &str| {
        let count = settings.required_size("num_local_experts")?;
        let chosen = settings.required_size("num_experts_per_tok")?;
        require!(chosen <= count, Load, "num_experts_per_tok is {chosen}, of only {count} experts");
        let (size, routing) =
            (settings.required_size(size)?, Routing::Softmax { normalized: true });
        Ok(ExpertsSpec { count, chosen, size, activation, bias, routing, shared: None })
    };
    let has_experts = || settings.count("num_local_experts").map(|count| count > Some(0));
    Ok(match family.feed_forwards {
        FeedForwards::Experts => Experts(experts("intermediate_size")?),
        FeedForwards::SharedAndExperts => match dense("shared_intermediate_size")? {
            dense if has_experts()? => {
                let shared = Some(SharedSpec { dense, scored: false });
                Experts(ExpertsSpec { shared, ..experts("intermediate_size")? })
            }
            alone => Dense(alone),
        },
        FeedForwards::ScoredSharedAndExperts => {
            let dense = dense("shared_expert_intermediate_size")?;
            let shared = Some(SharedSpec { dense, scored: true });
            Experts(ExpertsSpec { shared, ..experts("moe_intermediate_size")? })
        }
        FeedForwards::ExpertsInSomeLayers if has_experts()? && is_sparse(settings, layer)? => {
            let routing = Routing::Softmax { normalized: is_on("norm_topk_prob")? };
            Experts(ExpertsSpec { routing, ..experts("moe_intermediate_size")? })
        }
        FeedForwards::SigmoidExperts if Some(layer) >= settings.count("num_dense_layers")? => {
            let routing = Routing::Sigmoid {
                normalized: is_on("norm_topk_prob")?,
                steered: is_on("use_expert_bias")?,
                scale: settings.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32,
            };
            Experts(ExpertsSpec { routing, ..experts("moe_intermediate_size")? })
        }
        FeedForwards::ClampedExperts => {
            let limit = settings.required_positive("swiglu_limit")? as f32;
            let activation = Activation::Clamped { limit };
            Experts(ExpertsSpec { activation, ..experts("intermediate_size")? })
        }
        FeedForwards::DenseOrBranches => {
            let borrows = layer + settings.count("num_kv_shared_layers")?.unwrap_or(0) >= depth;
            let factor = if borrows && is_on("use_double_wide_mlp")? { 2 } else { 1 };
            let dense = of_size(factor * settings.required_size("intermediate_size")?);
            match is_on("enable_moe_block")? {
                true => Branches(dense, experts("moe_intermediate_size")?),
                false => Dense(dense),
            }
        }
        FeedForwards::AdjustedDense if is_on("block_auto_adjust_ff_dim")? => {
            Dense(of_size(adjusted_size(settings)?))
        }
        FeedForwards::Dense
        | FeedForwards::AdjustedDense
        | FeedForwards::ExpertsInSomeLayers
        | FeedForwards::SigmoidExperts => Dense(dense("intermediate_size")?),
    })
}

pub(super) fn layer_inputs(family: &Family, settings: &Fields) -> Result<Option<LayerInputsSpec>> {
    let size = settings.count("hidden_size_per_layer_input")?.filter(|_| family.layer_inputs);
    let Some(size @ 1..) = size else { return Ok(None) };
    let table_rows = settings.required_size("vocab_size_per_layer_input")?;
    let covers_all = table_rows >= settings.required_size("vocab_size")?;
    require!(covers_all, Load, "vocab_size_per_layer_input is less than vocab_size");
    Ok(Some(LayerInputsSpec { size, table_rows, activation: activation(settings)? }))
}

fn is_sparse(settings: &Fields, layer: usize) -> Result<bool> {
    let period = settings.required_size("decoder_sparse_step")?;
    let exempt = settings.list("mlp_only_layers", "layer numbers", Value::as_u64)?;
    Ok((layer + 1).is_multiple_of(period) && !exempt.unwrap_or_default().contains(&(layer as u64)))
}

/// Two thirds of the stated width, as a gated feed-forward has three matrices for two.
fn adjusted_size(settings: &Fields) -> Result<usize> {
    let mut size = 2 * settings.required_size("intermediate_size")? / 3;
    if let Some(factor) = settings.positive("block_ffn_dim_multiplier")? {
        let unit = settings.required_size("block_multiple_of")?;
        size = ((factor * size as f64) as u32 as usize).next_multiple_of(unit);
    }
    require!(size > 0, Load, "the block_* settings leave the feed-forward no width");
    Ok(size)
}

fn activation(settings: &Fields) -> Result<Activation> {
    Ok(match settings.text("hidden_act")?.unwrap_or("silu") {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        name => fail!(Load, "the activation (hidden_act) {name:?} is not supported"),
    })
}
