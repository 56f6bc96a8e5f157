//! The GGUF metadata that only some families have.

use serde_json::{Value, json};

use super::Tensors;
use crate::Result;
use crate::api::require;
use crate::checkpoint::family::{Family, FeedForwards, OtherMixers, Windows};
use crate::checkpoint::fields::{Fields, missing};

pub(super) struct Settings<'a> {
    pub metadata: &'a Fields,
    pub architecture: &'a str,
    pub tensors: &'a Tensors,
    pub depth: usize,
}

impl Settings<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn count(&self, name: &str) -> Result<Option<usize>> {
        self.metadata.count(&self.key(name))
    }

    fn size(&self, name: &str) -> Result<usize> {
        self.metadata.required_size(&self.key(name))
    }

    /// A number that is stated for each layer, or once for all. A flag counts as zero or one.
    fn by_layer(&self, name: &str) -> Result<Option<Vec<u64>>> {
        let (key, depth) = (self.key(name), self.depth);
        if !self.metadata.get(&key).is_some_and(Value::is_array) {
            // No model is deeper, and a damaged count must not size the list.
            return Ok(self.count(name)?.map(|all| vec![all as u64; depth.min(1 << 16)]));
        }
        let number = |value: &Value| value.as_u64().or(value.as_bool().map(u64::from));
        let listed = self.metadata.list(&key, "whole numbers", number)?.unwrap_or_default();
        require!(
            listed.len() >= depth,
            Load,
            "{key} must have an entry for each of {depth} layers"
        );
        Ok(Some(listed[..depth].to_vec()))
    }

    /// A size that all layers agree on, but for those that `may_lack` it.
    fn in_all_layers(&self, name: &str, may_lack: bool) -> Result<Option<u64>> {
        let Some(listed) = self.by_layer(name)? else { return Ok(None) };
        let size = listed.iter().copied().max();
        let agree = listed.iter().all(|&own| (may_lack && own == 0) || Some(own) == size);
        require!(agree, Load, "{} differs between layers, which is not supported", self.key(name));
        Ok(size)
    }

    fn any_layer_has(&self, part: &str) -> bool {
        self.tensors.keys().any(|name| name.ends_with(part))
    }
}

const KV_HEADS: &str = "attention.head_count_kv";
const WIDTH: &str = "feed_forward_length";

pub(super) fn add(family: &Family, file: &Settings, config: &mut Value) -> Result<()> {
    if matches!(family.windows, Windows::Alternating | Windows::Periodic) {
        let name = "attention.sliding_window_pattern";
        if file.metadata.get(&file.key(name)).is_some_and(Value::is_array) {
            config["layer_types"] =
                layer_types(file.by_layer(name)?, "full_attention", "sliding_attention");
        } else if let Some(period) = file.metadata.size(&file.key(name))? {
            config["sliding_window_pattern"] = period.into();
        }
    }
    if family.heads_by_layer {
        return add_gemma4(file, config);
    }
    let is_hybrid = family.other_mixers == OtherMixers::ShortConv;
    config["num_key_value_heads"] = file.in_all_layers(KV_HEADS, is_hybrid)?.into();
    if family.feed_forwards != FeedForwards::ScoredSharedAndExperts {
        let width = file.in_all_layers(WIDTH, false)?.ok_or_else(|| missing(&file.key(WIDTH)))?;
        config["intermediate_size"] = width.into();
    }
    add_experts(family, file, config)?;
    match family.other_mixers {
        OtherMixers::ShortConv => add_short_conv(file, config)?,
        OtherMixers::DeltaNet => add_delta_net(file, config)?,
        OtherMixers::None | OtherMixers::Mamba => {}
    }
    if family.multipliers {
        add_granite(file, config)?;
    }
    if file.architecture == "gemma3" {
        // The file does not say. Only the 27B model, known by its depth, differs from its head size.
        config["query_pre_attn_scalar"] = match file.depth {
            62 => (file.size("embedding_length")? / file.size("attention.head_count")?).into(),
            _ => config["head_dim"].clone(),
        };
    }
    if file.architecture == "gpt-oss" && config["rope_scaling"]["rope_type"] == "yarn" {
        // The first files do not say, but the models were trained so.
        let truncate = &mut config["rope_scaling"]["truncate"];
        *truncate = truncate.as_bool().unwrap_or(false).into();
    }
    Ok(())
}

fn layer_types(numbers: Option<Vec<u64>>, if_zero: &str, otherwise: &str) -> Value {
    let name = |number| if number == 0 { if_zero } else { otherwise };
    numbers.map(|numbers| numbers.into_iter().map(name).collect::<Vec<_>>()).into()
}

fn add_experts(family: &Family, file: &Settings, config: &mut Value) -> Result<()> {
    match family.feed_forwards {
        FeedForwards::Dense | FeedForwards::AdjustedDense => return Ok(()),
        FeedForwards::Experts | FeedForwards::SharedAndExperts | FeedForwards::ClampedExperts => {}
        _ => config["moe_intermediate_size"] = file.size("expert_feed_forward_length")?.into(),
    }
    config["num_local_experts"] = file.size("expert_count")?.into();
    config["num_experts_per_tok"] = file.size("expert_used_count")?.into();
    // The file does not say, and llama.cpp always does.
    config["norm_topk_prob"] = true.into();
    if family.feed_forwards == FeedForwards::ScoredSharedAndExperts {
        let size = file.size("expert_shared_feed_forward_length")?;
        config["shared_expert_intermediate_size"] = size.into();
    }
    if family.feed_forwards == FeedForwards::SigmoidExperts {
        const SIGMOID: usize = 2;
        let is_sigmoid = file.count("expert_gating_func")? == Some(SIGMOID);
        require!(is_sigmoid, Load, "{} must be the sigmoid", file.key("expert_gating_func"));
        config["num_dense_layers"] = file.count("leading_dense_block_count")?.unwrap_or(0).into();
        config["use_expert_bias"] = file.any_layer_has("exp_probs_b.bias").into();
        let scale = file.metadata.positive(&file.key("expert_weights_scale"))?;
        config["routed_scaling_factor"] = scale.unwrap_or(1.0).into();
    }
    Ok(())
}

fn add_short_conv(file: &Settings, config: &mut Value) -> Result<()> {
    let window = file.key("attention.sliding_window");
    require!(config["sliding_window"].is_null(), Load, "{window} is set, which is not supported");
    config["layer_types"] = layer_types(file.by_layer(KV_HEADS)?, "conv", "full_attention");
    config["conv_L_cache"] = file.size("shortconv.l_cache")?.into();
    config["conv_bias"] = file.any_layer_has("shortconv.conv.bias").into();
    config["block_auto_adjust_ff_dim"] = false.into();
    Ok(())
}

fn add_delta_net(file: &Settings, config: &mut Value) -> Result<()> {
    let recurrent = file.by_layer("attention.recurrent_layers")?;
    config["layer_types"] = layer_types(recurrent, "full_attention", "linear_attention");
    config["full_attention_interval"] = file.count("full_attention_interval")?.unwrap_or(4).into();
    let value_heads = file.size("ssm.time_step_rank")?;
    config["linear_num_value_heads"] = value_heads.into();
    config["linear_value_head_dim"] = (file.size("ssm.inner_size")? / value_heads).into();
    config["linear_num_key_heads"] = file.size("ssm.group_count")?.into();
    config["linear_key_head_dim"] = file.size("ssm.state_size")?.into();
    config["linear_conv_kernel_dim"] = file.size("ssm.conv_kernel")?.into();
    config["attention_bias"] = file.any_layer_has("attn_q.bias").into();
    Ok(())
}

fn add_gemma4(file: &Settings, config: &mut Value) -> Result<()> {
    config["global_head_dim"] = config["head_dim"].take();
    config["head_dim"] = file.size("attention.key_length_swa")?.into();
    let is_whole =
        file.count("rope.dimension_count_swa")?.is_none_or(|dim| config["head_dim"] == dim);
    require!(is_whole, Load, "{} must be the head size", file.key("rope.dimension_count_swa"));
    let kv_heads = file.by_layer(KV_HEADS)?.ok_or_else(|| missing(&file.key(KV_HEADS)))?;
    let own =
        |(layer, heads): (usize, _)| (layer.to_string(), json!({"num_key_value_heads": heads}));
    config["per_layer_config"] = Value::Object(kv_heads.into_iter().enumerate().map(own).collect());

    let borrowers = file.count("attention.shared_kv_layers")?.unwrap_or(0);
    config["num_kv_shared_layers"] = borrowers.into();
    let has = |layer: usize, part| file.tensors.contains_key(&format!("blk.{layer}.{part}.weight"));
    let mut owners = 0..file.depth.saturating_sub(borrowers).min(file.tensors.len());
    config["attention_k_eq_v"] = owners.any(|n| has(n, "attn_k") && !has(n, "attn_v")).into();

    let widths = file.by_layer(WIDTH)?.ok_or_else(|| missing(&file.key(WIDTH)))?;
    config["intermediate_size"] = widths[0].into();
    config["use_double_wide_mlp"] = (widths.last() != widths.first()).into();
    config["hidden_size_per_layer_input"] = file.count("embedding_length_per_layer_input")?.into();
    config["vocab_size_per_layer_input"] = config["vocab_size"].clone();
    if let Some(count @ 1..) = file.count("expert_count")? {
        config["enable_moe_block"] = true.into();
        config["num_local_experts"] = count.into();
        config["num_experts_per_tok"] = file.size("expert_used_count")?.into();
        config["moe_intermediate_size"] = file.size("expert_feed_forward_length")?.into();
    }
    Ok(())
}

fn add_granite(file: &Settings, config: &mut Value) -> Result<()> {
    let head_dim = config["head_dim"].as_f64().unwrap_or(1.0);
    for (name, setting, default) in [
        ("attention.scale", "attention_multiplier", head_dim.max(1.0).sqrt().recip()),
        ("embedding_scale", "embedding_multiplier", 1.0),
        ("residual_scale", "residual_multiplier", 1.0),
        ("logit_scale", "logits_scaling", 1.0),
    ] {
        config[setting] = file.metadata.positive(&file.key(name))?.unwrap_or(default).into();
    }
    // llama.cpp uses this flag to switch Granite's RoPE off, for the models with Mamba layers.
    let has_rope = file.key("rope.scaling.finetuned");
    require!(
        file.metadata.flag(&has_rope)? != Some(false),
        Load,
        "{has_rope} is false, which is not supported"
    );
    if let Some(size @ 1..) = file.count("expert_shared_feed_forward_length")? {
        config["model_type"] = "granitemoehybrid".into();
        config["shared_intermediate_size"] = size.into();
        config["num_local_experts"] = file.count("expert_count")?.into();
        config["position_embedding_type"] = "rope".into();
        // None of them is Mamba's.
        config["layer_types"] = json!([]);
    }
    Ok(())
}
