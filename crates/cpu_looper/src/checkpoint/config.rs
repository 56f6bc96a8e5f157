//! From the settings of a `config.json` to the shape and arithmetic of a model.

use serde_json::{Map, Value};

use super::family::{FAMILIES, Family};
use super::fields::{Fields, missing};
use super::rope::RopeSpec;
use super::spec::{HeadKind, LayerSpec, ModelSpec};
use super::{feed_forwards, mixers};
use crate::api::require;
use crate::{Error, Result};

const MAX_LAYERS: usize = 1024;

/// Settings that change the arithmetic in a way that the decoder does not implement.
const UNSUPPORTED: [&str; 8] = [
    "quantization_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "add_cross_attention",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "attention_chunk_size",
];

/// Settings for which a null would otherwise pass, in silence, for the default.
const NEVER_NULL: [&str; 9] = [
    "rms_norm_eps",
    "rope_theta",
    "hidden_act",
    "query_pre_attn_scalar",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "routed_scaling_factor",
];

impl ModelSpec {
    pub(super) fn from_config(config: &Fields) -> Result<Self> {
        let (family, text_config) = find_family(config)?;
        let head = find_head(config)?;
        let settings = with_defaults(family, text_config)?;
        for name in UNSUPPORTED {
            let is_refused = |fields: &Fields| {
                fields.get(name).is_some_and(|value| !allows(family, name, value))
            };
            require!(
                !is_refused(&settings) && !is_refused(config),
                Load,
                "{name} is set, which is not supported"
            );
        }
        require!(settings.flag("is_causal")? != Some(false), Load, "is_causal must be true");

        let hidden_size = settings.required_size("hidden_size")?;
        let depth = settings.required_size("num_hidden_layers")?;
        require!(depth <= MAX_LAYERS, Load, "num_hidden_layers cannot be {depth}");
        let (mixers, ropes) = mixers::read(family, &settings, depth)?;
        let layers = mixers.into_iter().enumerate().map(|(index, mixer)| {
            let feed_forward = feed_forwards::read(family, &settings, index, depth)?;
            Ok(LayerSpec { mixer, feed_forward })
        });
        let multiplier = |name| if family.multipliers { settings.positive(name) } else { Ok(None) };
        let max_positions = settings.required_size("max_position_embeddings")?;
        let tied = config.flag("tie_word_embeddings")?.or(settings.flag("tie_word_embeddings")?);
        Ok(Self {
            family,
            head,
            tied: tied.unwrap_or(false),
            vocab_size: settings.required_size("vocab_size")?,
            max_positions,
            stretched_positions: ropes.iter().map(RopeSpec::reach).fold(max_positions, usize::max),
            hidden_size,
            embedding_scale: match family.scaled_embeddings {
                true => Some((hidden_size as f64).sqrt()),
                false => multiplier("embedding_multiplier")?,
            },
            residual_scale: multiplier("residual_multiplier")?.unwrap_or(1.0),
            logit_divisor: multiplier("logits_scaling")?.unwrap_or(1.0),
            norm_epsilon: settings.positive("rms_norm_eps")?.unwrap_or(1e-6),
            logit_cap: settings.positive("final_logit_softcapping")?,
            layer_inputs: feed_forwards::layer_inputs(family, &settings)?,
            ropes,
            layers: layers.collect::<Result<_>>()?,
        })
    }
}

/// Whether the family can run with this value of a setting in [`UNSUPPORTED`].
fn allows(family: &Family, name: &str, value: &Value) -> bool {
    match name {
        _ if *value == false => true,
        "quantization_config" => {
            family.names.interleaved_experts && value["quant_method"] == "mxfp4"
        }
        "final_logit_softcapping" => family.capped_logits,
        "use_bidirectional_attention" => *value == "vision",
        _ => false,
    }
}

/// The family, and the part of the config that describes its text model.
fn find_family(config: &Fields) -> Result<(&'static Family, Fields)> {
    let model_type = config.text("model_type")?.ok_or_else(|| missing("model_type"))?;
    if let Some(family) = FAMILIES.into_iter().find(|family| family.wrappers.contains(&model_type))
    {
        return Ok((family, config.object("text_config")?.ok_or_else(|| missing("text_config"))?));
    }
    // A text-only save of Gemma 4 12B has a name of its own for the same layout.
    let model_type = if model_type == "gemma4_unified_text" { "gemma4_text" } else { model_type };
    let family =
        FAMILIES.into_iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let supported = FAMILIES.map(|family| family.model_type).join(", ");
            let classes =
                config.get("architectures").map(|names| format!(" ({names})")).unwrap_or_default();
            Error::Load(format!(
                "the model_type {model_type:?}{classes} is not supported; these are: {supported}"
            ))
        })?;
    Ok((family, config.clone()))
}

fn find_head(config: &Fields) -> Result<HeadKind> {
    const HEADS: [(&str, HeadKind); 7] = [
        ("ForCausalLM", HeadKind::Vocabulary),
        ("LMHeadModel", HeadKind::Vocabulary),
        ("ForConditionalGeneration", HeadKind::Vocabulary),
        ("ForSequenceClassification", HeadKind::SequenceClassifier),
        ("ForTokenClassification", HeadKind::TokenClassifier),
        ("ForRewardModel", HeadKind::Value),
        ("ForProcessRewardModel", HeadKind::ProcessReward),
    ];
    let classes = config.list("architectures", "strings", Value::as_str)?.unwrap_or_default();
    let Some(class) = classes.first() else { return Ok(HeadKind::Vocabulary) };
    HEADS.into_iter().find(|(suffix, _)| class.ends_with(suffix)).map(|(_, kind)| kind).ok_or_else(
        || {
            let supported = HEADS.map(|(suffix, _)| format!("*{suffix}")).join(", ");
            Error::Load(format!(
                "the architecture {class} is not supported; these are: {supported}"
            ))
        },
    )
}

/// A stated null overrides a default, as it does in transformers.
fn with_defaults(family: &Family, Fields(mut stated): Fields) -> Result<Fields> {
    stated.retain(|name, value| name != "rope_parameters" || !value.is_null());
    for (name, _) in stated.iter().filter(|(_, value)| value.is_null()) {
        let usual =
            family.aliases.iter().find(|(own, _)| own == name).map_or(&**name, |pair| pair.1);
        let is_replaced = usual == "rope_theta" && stated.contains_key("rope_parameters");
        require!(is_replaced || !NEVER_NULL.contains(&usual), Load, "{name} cannot be null");
    }
    for &(own_name, usual_name) in family.aliases {
        if let Some(value) = stated.remove(own_name) {
            stated.insert(usual_name.into(), value);
        }
    }
    let mut settings: Map<_, _> = serde_json::from_str(family.defaults).expect("valid defaults");
    if stated.get("rope_scaling").is_some_and(|scaling| !scaling.is_null()) {
        settings.remove("rope_parameters");
    }
    settings.extend(stated);
    Ok(Fields(settings))
}
