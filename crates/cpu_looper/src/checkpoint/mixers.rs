//! Each layer's mixer: its kind, and for attention its heads, window and RoPE.

use cpu_kernels::DeltaShape;
use serde_json::Value;

use super::family::{Family, OtherMixers, Positions, Windows};
use super::fields::Fields;
use super::rope::RopeSpec;
use super::spec::{AttentionSpec, KvSource, MixerSpec, ShortConvSpec};
use crate::Result;
use crate::api::{fail, require};

const MAX_HEAD_DIM: usize = 4096;

/// The mixers, and the RoPEs that they name.
pub(super) fn read(
    family: &Family,
    settings: &Fields,
    depth: usize,
) -> Result<(Vec<MixerSpec>, Vec<RopeSpec>)> {
    let others = other_mixers(family, settings, depth)?;
    let rotated = rotated(family, settings, depth)?;
    let windows = windows(family, settings, &rotated)?;
    let scale_by_layer = settings.flag("scale_attn_by_inverse_layer_idx")? == Some(true);
    let first_borrower = depth - borrowers(family, settings, depth)?;

    let (mut mixers, mut ropes, mut rope_keys) = (Vec::new(), Vec::new(), Vec::new());
    for (index, &window) in windows.iter().enumerate() {
        if let Some(other) = others[index] {
            mixers.push(other);
            continue;
        }
        let mut spec = attention(family, settings, index, window)?;
        if scale_by_layer {
            spec.scale /= (index + 1) as f64;
        }
        if rotated[index] {
            let is_local = window.is_some() && family.windows == Windows::Alternating;
            if !rope_keys.contains(&(spec.head_dim, is_local)) {
                rope_keys.push((spec.head_dim, is_local));
                ropes.push(RopeSpec::from_config(family, settings, spec.head_dim, is_local)?);
            }
            spec.rope = rope_keys.iter().position(|&key| key == (spec.head_dim, is_local));
        }
        if index >= first_borrower {
            let shape = |spec: &AttentionSpec| (spec.window, spec.kv_heads, spec.head_dim);
            let is_alike = |other: &_| matches!(other, MixerSpec::Attention(other) if shape(other) == shape(&spec));
            let Some(lender) = mixers[..first_borrower].iter().rposition(is_alike) else {
                fail!(
                    Load,
                    "num_kv_shared_layers leaves layer {index} no layer of its kind to read"
                );
            };
            spec.source = KvSource::Layer(lender);
        }
        mixers.push(MixerSpec::Attention(spec));
    }
    Ok((mixers, ropes))
}

/// How many of the last layers have no keys and values of their own.
fn borrowers(family: &Family, settings: &Fields, depth: usize) -> Result<usize> {
    let count = settings.count("num_kv_shared_layers")?.filter(|_| family.shared_kv).unwrap_or(0);
    require!(count < depth, Load, "num_kv_shared_layers is {count}, of only {depth} layers");
    Ok(count)
}

fn attention(
    family: &Family,
    settings: &Fields,
    layer: usize,
    window: Option<usize>,
) -> Result<AttentionSpec> {
    let query_heads = settings.required_size("num_attention_heads")?;
    let mut kv_heads = settings.size("num_key_value_heads")?.unwrap_or(query_heads);
    let mut head_dim =
        settings.size("head_dim")?.unwrap_or(settings.required_size("hidden_size")? / query_heads);
    let mut source = KvSource::Own;
    if family.heads_by_layer && window.is_none() {
        head_dim = settings.size("global_head_dim")?.unwrap_or(head_dim);
        if settings.flag("attention_k_eq_v")? == Some(true) {
            kv_heads = settings.size("num_global_key_value_heads")?.unwrap_or(kv_heads);
            source = KvSource::KeysOnly;
        }
    }
    if let Some(all) = settings.object("per_layer_config")?.filter(|_| family.heads_by_layer) {
        // The keys may have leading zeros.
        for key in all.0.keys().filter(|key| key.parse() == Ok(layer)) {
            let mut own = all.object(key)?.unwrap_or_default();
            head_dim = own.size("head_dim")?.unwrap_or(head_dim);
            kv_heads = own.size("num_key_value_heads")?.unwrap_or(kv_heads);
            own.0.retain(|name, _| name != "head_dim" && name != "num_key_value_heads");
            if let Some(name) = own.0.keys().next() {
                fail!(Load, "{name} in per_layer_config is not supported");
            }
        }
    }
    require!(
        query_heads.is_multiple_of(kv_heads),
        Load,
        "num_attention_heads ({query_heads}) is no multiple of num_key_value_heads ({kv_heads})"
    );
    require!((1..=MAX_HEAD_DIM).contains(&head_dim), Load, "head_dim cannot be {head_dim}");
    let is_ungated = family.gated_attention && settings.flag("attn_output_gate")? == Some(false);
    require!(!is_ungated, Load, "attn_output_gate must be true");
    let scale = match settings.flag("scale_attn_weights")? {
        _ if family.multipliers => settings.positive("attention_multiplier")?.unwrap_or(1.0),
        _ if family.unscaled_scores => 1.0,
        Some(false) => 1.0,
        _ => settings.positive("query_pre_attn_scalar")?.unwrap_or(head_dim as f64).sqrt().recip(),
    };
    Ok(AttentionSpec {
        query_heads,
        kv_heads,
        head_dim,
        source,
        window,
        rope: None,
        scale,
        qkv_bias: family.biases[0].is_present(settings)?,
        out_bias: family.biases[1].is_present(settings)?,
    })
}

/// As `layer_types` spells the family's layers that do not attend.
fn other_layer_type(family: &Family) -> Option<&'static str> {
    match family.other_mixers {
        OtherMixers::ShortConv => Some("conv"),
        OtherMixers::DeltaNet => Some("linear_attention"),
        OtherMixers::None | OtherMixers::Mamba => None,
    }
}

/// Each layer's mixer, unless it is attention.
fn other_mixers(
    family: &Family,
    settings: &Fields,
    depth: usize,
) -> Result<Vec<Option<MixerSpec>>> {
    let (mixer, unless_listed): (_, Vec<bool>) = match family.other_mixers {
        OtherMixers::None => return Ok(vec![None; depth]),
        OtherMixers::Mamba => return refuse_mamba(settings).map(|()| vec![None; depth]),
        OtherMixers::ShortConv => {
            let taps = settings.required_size("conv_L_cache")?;
            let bias = settings.flag("conv_bias")? == Some(true);
            let attending = settings.list("full_attn_idxs", "layer numbers", Value::as_u64)?;
            let is_other = |layer| attending.as_ref().is_some_and(|all| !all.contains(&layer));
            let spec = MixerSpec::ShortConv(ShortConvSpec { taps, bias });
            (spec, (0..depth as u64).map(is_other).collect())
        }
        OtherMixers::DeltaNet => {
            let period = settings.required_size("full_attention_interval")?;
            let spec = MixerSpec::DeltaNet(delta_shape(settings)?);
            (spec, (1..=depth).map(|number| number % period != 0).collect())
        }
    };
    let is_other = |kind: &Value| Some(Some(kind.as_str()?) == other_layer_type(family));
    let listed = settings.list("layer_types", "strings", is_other)?.unwrap_or(unless_listed);
    require!(
        listed.len() == depth,
        Load,
        "layer_types must have an entry for each of {depth} layers"
    );
    Ok(listed.into_iter().map(|is_other| is_other.then_some(mixer)).collect())
}

fn delta_shape(settings: &Fields) -> Result<DeltaShape> {
    let key_heads = settings.required_size("linear_num_key_heads")?;
    let value_heads = settings.required_size("linear_num_value_heads")?;
    require!(
        value_heads.is_multiple_of(key_heads),
        Load,
        "linear_num_value_heads ({value_heads}) is no multiple of linear_num_key_heads ({key_heads})"
    );
    let activation = settings.text("hidden_act")?.unwrap_or("silu");
    require!(activation == "silu", Load, "hidden_act must be silu in linear attention");
    Ok(DeltaShape {
        key_heads,
        value_heads,
        key_dim: settings.required_size("linear_key_head_dim")?,
        value_dim: settings.required_size("linear_value_head_dim")?,
        taps: settings.required_size("linear_conv_kernel_dim")?,
    })
}

/// Whether each layer has RoPE.
fn rotated(family: &Family, settings: &Fields, layers: usize) -> Result<Vec<bool>> {
    Ok(match family.positions {
        Positions::Rope => vec![true; layers],
        Positions::Learned => vec![false; layers],
        Positions::RopeIfNamed => match settings.text("position_embedding_type")? {
            Some("rope") => vec![true; layers],
            None | Some("nope") => vec![false; layers],
            Some(other) => fail!(Load, "the position_embedding_type {other:?} is not supported"),
        },
        Positions::RopeInSomeLayers => {
            // Despite the name, 1 means that the layer has it.
            let flag = |flag: &Value| flag.as_bool().or(flag.as_u64().map(|flag| flag != 0));
            let Some(listed) = settings.list("no_rope_layers", "zeros and ones", flag)? else {
                let period = settings.required_size("no_rope_layer_interval")?;
                return Ok((1..=layers).map(|number| number % period != 0).collect());
            };
            require!(
                listed.len() >= layers,
                Load,
                "no_rope_layers must have an entry for each of {layers} layers"
            );
            listed[..layers].to_vec()
        }
    })
}

/// Each layer's sliding window.
fn windows(family: &Family, settings: &Fields, rotated: &[bool]) -> Result<Vec<Option<usize>>> {
    let layers = rotated.len();
    let window = match family.windows {
        Windows::Never => None,
        Windows::Upper | Windows::AllIfUsed | Windows::Unrotated
            if settings.flag("use_sliding_window")? != Some(true) =>
        {
            None
        }
        _ => settings.size("sliding_window")?,
    };
    let listed = settings.list("layer_types", "full_attention or sliding_attention", |kind| {
        match kind.as_str()? {
            "attention" | "full_attention" => Some(false),
            "sliding_attention" => Some(true),
            other => (Some(other) == other_layer_type(family)).then_some(false),
        }
    })?;
    let first = settings.count("max_window_layers")?.unwrap_or(0);
    let period = settings.size("sliding_window_pattern")?.unwrap_or(1);
    let mut slides: Vec<bool> = match (family.windows, listed) {
        _ if window.is_none() => vec![false; layers],
        (_, Some(listed)) => listed,
        (Windows::Never | Windows::All | Windows::AllIfUsed, None) => vec![true; layers],
        (Windows::Upper, None) => (0..layers).map(|layer| layer >= first).collect(),
        (Windows::Alternating | Windows::Periodic, None) => {
            (1..=layers).map(|n| n % period != 0).collect()
        }
        (Windows::Unrotated, None) => rotated.iter().map(|rotated| !rotated).collect(),
    };
    require!(
        slides.len() == layers,
        Load,
        "layer_types must have an entry for each of {layers} layers"
    );
    // transformers overrules the config here.
    slides[layers - 1] &= !family.global_last_layer;
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

fn refuse_mamba(settings: &Fields) -> Result<()> {
    let Some(kinds) = settings.list("layer_types", "strings", Value::as_str)? else {
        fail!(
            Load,
            "without layer_types every layer is a Mamba layer, and those are not supported"
        );
    };
    let count = kinds.iter().filter(|kind| ["mamba", "linear_attention"].contains(kind)).count();
    require!(
        count == 0,
        Load,
        "Mamba layers are not supported, and layer_types has {count}; use a model of this family \
         that has only attention layers"
    );
    Ok(())
}
