//! The model families, each a description of how it differs from Llama.

use super::fields::Fields;
use super::gguf_names;
use super::names::{self, TensorNames};
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NormKind {
    Rms,
    /// RMS norm whose weights are stored less one.
    RmsAroundOne,
    Layer,
}

#[derive(Clone, Copy)]
pub(super) enum Bias {
    Never,
    Always,
    /// As this setting says.
    If(&'static str),
}

impl Bias {
    pub fn is_present(self, settings: &Fields) -> Result<bool> {
        match self {
            Self::Never => Ok(false),
            Self::Always => Ok(true),
            Self::If(name) => Ok(settings.flag(name)? == Some(true)),
        }
    }
}

/// Which layers have a sliding window, unless `layer_types` lists them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Windows {
    Never,
    All,
    /// Those from `max_window_layers` on, if `use_sliding_window`.
    Upper,
    /// All but every `sliding_window_pattern`-th. They have a RoPE of their own.
    Alternating,
    /// The same, with the RoPE of the rest.
    Periodic,
    /// All, if `use_sliding_window`.
    AllIfUsed,
    /// Those without RoPE, if `use_sliding_window`.
    Unrotated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Positions {
    Rope,
    /// As `no_rope_layers` lists them, or in all but every `no_rope_layer_interval`-th.
    RopeInSomeLayers,
    /// RoPE if `position_embedding_type` says so, and otherwise nothing.
    RopeIfNamed,
    /// A table that is added to the embeddings.
    Learned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FeedForwards {
    Dense,
    Experts,
    /// A dense one of `shared_intermediate_size`, and beside it experts, if there are any.
    SharedAndExperts,
    /// Experts in every `decoder_sparse_step`-th layer, but for the `mlp_only_layers`.
    ExpertsInSomeLayers,
    /// A dense one, whose width follows from the `block_*` settings.
    AdjustedDense,
    /// After the first `num_dense_layers`, experts that are scored by sigmoids.
    SigmoidExperts,
    /// Experts, and a shared one that has a score of its own.
    ScoredSharedAndExperts,
    /// Experts with biases and a clamped gate.
    ClampedExperts,
    /// A dense one, and beside it experts if `enable_moe_block`.
    DenseOrBranches,
}

/// What the layers are that do not attend.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OtherMixers {
    None,
    /// These are refused. All layers are, unless `layer_types` says otherwise.
    Mamba,
    ShortConv,
    DeltaNet,
}

/// What of the cache keeps 16 bits, for `q8` on a real model to be about as accurate as llama.cpp's Q8_0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WideCache {
    Nothing,
    Keys,
    All,
}

pub(crate) struct Family {
    /// As `model_type` spells it.
    pub model_type: &'static str,
    /// The `model_type` of multimodal models that have it as their `text_config`.
    pub(super) wrappers: &'static [&'static str],
    /// As `general.architecture` spells it.
    pub(super) gguf_name: Option<&'static str>,
    pub(super) gguf_names: &'static TensorNames,
    pub(super) names: &'static TensorNames,
    /// What transformers assumes for settings that a config leaves out, as JSON.
    pub(super) defaults: &'static str,
    /// Settings that this family names differently, as (its name, the usual name).
    pub(super) aliases: &'static [(&'static str, &'static str)],
    /// On QKV, on attention's output, and in the MLP.
    pub(super) biases: [Bias; 3],
    pub(super) windows: Windows,
    pub(super) partial_rotary: bool,
    pub norm: NormKind,
    /// A norm on each query and key head.
    pub head_norms: bool,
    /// A norm on the outputs of attention and the MLP.
    pub post_norms: bool,
    pub(super) gated: bool,
    /// Embeddings are multiplied by the root of the hidden size.
    pub(super) scaled_embeddings: bool,
    /// Whether the config has factors for embeddings, attention scores, residuals and logits.
    pub(super) multipliers: bool,
    pub positions: Positions,
    pub(super) feed_forwards: FeedForwards,
    pub(super) other_mixers: OtherMixers,
    /// Each query head is followed by a gate for its output.
    pub gated_attention: bool,
    pub sinks: bool,
    pub wide_cache: WideCache,
    /// Whether the config may give a layer, or all global layers, heads of their own shape.
    pub(super) heads_by_layer: bool,
    /// Attention scores are not divided by the root of the head size.
    pub(super) unscaled_scores: bool,
    /// A norm without weights on each value head.
    pub value_norms: bool,
    /// Whether the last layers may read the keys and values of earlier ones.
    pub(super) shared_kv: bool,
    /// The last layer attends to the whole past, whatever the config says.
    pub(super) global_last_layer: bool,
    /// Whether each layer may have embeddings of its own.
    pub(super) layer_inputs: bool,
    /// A learnt factor on each layer's output.
    pub layer_scales: bool,
    pub(super) capped_logits: bool,
}

const ATTENTION_BIAS: Bias = Bias::If("attention_bias");

const LLAMA: Family = Family {
    model_type: "llama",
    wrappers: &[],
    gguf_name: Some("llama"),
    gguf_names: &gguf_names::USUAL,
    names: &names::LLAMA,
    defaults: r#"{"max_position_embeddings": 2048}"#,
    aliases: &[],
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::If("mlp_bias")],
    windows: Windows::Never,
    partial_rotary: false,
    norm: NormKind::Rms,
    head_norms: false,
    post_norms: false,
    gated: true,
    scaled_embeddings: false,
    multipliers: false,
    positions: Positions::Rope,
    feed_forwards: FeedForwards::Dense,
    other_mixers: OtherMixers::None,
    gated_attention: false,
    sinks: false,
    wide_cache: WideCache::Nothing,
    heads_by_layer: false,
    unscaled_scores: false,
    value_norms: false,
    shared_kv: false,
    global_last_layer: false,
    layer_inputs: false,
    layer_scales: false,
    capped_logits: false,
};

const GRANITE: Family = Family {
    model_type: "granite",
    gguf_name: Some("granite"),
    multipliers: true,
    wide_cache: WideCache::Keys,
    ..LLAMA
};

const GRANITE_MOE: Family = Family {
    model_type: "granitemoe",
    gguf_name: Some("granitemoe"),
    names: &names::GRANITE_MOE,
    defaults: r#"{"max_position_embeddings": 2048, "num_local_experts": 8,
        "num_experts_per_tok": 2}"#,
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
    feed_forwards: FeedForwards::Experts,
    ..GRANITE
};

const LFM2: Family = Family {
    model_type: "lfm2",
    gguf_name: Some("lfm2"),
    gguf_names: &gguf_names::LFM2,
    names: &names::LFM2,
    defaults: r#"{"max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}"#,
    aliases: &[
        ("norm_eps", "rms_norm_eps"),
        ("tie_embedding", "tie_word_embeddings"),
        ("block_ff_dim", "intermediate_size"),
    ],
    biases: [Bias::Never; 3],
    head_norms: true,
    feed_forwards: FeedForwards::AdjustedDense,
    other_mixers: OtherMixers::ShortConv,
    ..LLAMA
};

const QWEN35: Family = Family {
    model_type: "qwen3_5_text",
    wrappers: &["qwen3_5"],
    gguf_name: Some("qwen35"),
    gguf_names: &gguf_names::WITHOUT_POST_NORMS,
    defaults: r#"{"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32}"#,
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
    partial_rotary: true,
    norm: NormKind::RmsAroundOne,
    head_norms: true,
    other_mixers: OtherMixers::DeltaNet,
    gated_attention: true,
    ..LLAMA
};

pub(crate) const FAMILIES: [&Family; 18] = [
    &LLAMA,
    &Family {
        model_type: "mistral",
        gguf_name: None,
        defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8,
            "sliding_window": 4096}"#,
        biases: [Bias::Never; 3],
        windows: Windows::All,
        ..LLAMA
    },
    &Family {
        model_type: "qwen2",
        gguf_name: Some("qwen2"),
        defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28}"#,
        biases: [Bias::Always, Bias::Never, Bias::Never],
        windows: Windows::Upper,
        ..LLAMA
    },
    &Family {
        model_type: "qwen3",
        gguf_name: Some("qwen3"),
        defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28, "head_dim": 128}"#,
        biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
        windows: Windows::Upper,
        head_norms: true,
        ..LLAMA
    },
    &Family {
        model_type: "phi3",
        gguf_name: Some("phi3"),
        defaults: r#"{"max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 4096}"#,
        biases: [Bias::Never; 3],
        windows: Windows::All,
        partial_rotary: true,
        ..LLAMA
    },
    &Family {
        model_type: "gemma3_text",
        wrappers: &["gemma3"],
        gguf_name: Some("gemma3"),
        names: &names::GEMMA,
        defaults: r#"{"max_position_embeddings": 131072, "vocab_size": 262208, "head_dim": 256,
            "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
            "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true, "rope_theta": 1e6,
            "sliding_window": 4096, "sliding_window_pattern": 6}"#,
        aliases: &[("hidden_activation", "hidden_act")],
        biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
        windows: Windows::Alternating,
        norm: NormKind::RmsAroundOne,
        head_norms: true,
        post_norms: true,
        scaled_embeddings: true,
        ..LLAMA
    },
    &Family {
        model_type: "gpt2",
        gguf_name: Some("gpt2"),
        names: &names::GPT2,
        defaults: r#"{"max_position_embeddings": 1024, "rms_norm_eps": 1e-5,
            "hidden_act": "gelu_new", "tie_word_embeddings": true}"#,
        aliases: &[
            ("n_embd", "hidden_size"),
            ("n_layer", "num_hidden_layers"),
            ("n_head", "num_attention_heads"),
            ("n_inner", "intermediate_size"),
            ("n_positions", "max_position_embeddings"),
            ("activation_function", "hidden_act"),
            ("layer_norm_epsilon", "rms_norm_eps"),
        ],
        biases: [Bias::Always; 3],
        norm: NormKind::Layer,
        gated: false,
        positions: Positions::Learned,
        ..LLAMA
    },
    &Family {
        model_type: "smollm3",
        wide_cache: WideCache::All,
        gguf_name: Some("smollm3"),
        defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4,
            "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true}"#,
        windows: Windows::Unrotated,
        positions: Positions::RopeInSomeLayers,
        ..LLAMA
    },
    &GRANITE,
    &GRANITE_MOE,
    &Family {
        model_type: "granitemoehybrid",
        // Without Mamba layers, it is converted to one of the two above.
        gguf_name: None,
        defaults: r#"{"max_position_embeddings": 2048, "num_local_experts": 8,
            "num_experts_per_tok": 2, "shared_intermediate_size": 1024}"#,
        aliases: &[("layers_block_type", "layer_types")],
        positions: Positions::RopeIfNamed,
        feed_forwards: FeedForwards::SharedAndExperts,
        other_mixers: OtherMixers::Mamba,
        wide_cache: WideCache::Nothing,
        ..GRANITE_MOE
    },
    &Family {
        model_type: "qwen3_moe",
        gguf_name: Some("qwen3moe"),
        defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4,
            "sliding_window": 4096, "num_local_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "decoder_sparse_step": 1}"#,
        aliases: &[("num_experts", "num_local_experts")],
        biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
        windows: Windows::AllIfUsed,
        head_norms: true,
        feed_forwards: FeedForwards::ExpertsInSomeLayers,
        ..LLAMA
    },
    &LFM2,
    &Family {
        model_type: "lfm2_moe",
        gguf_name: Some("lfm2moe"),
        defaults: r#"{"max_position_embeddings": 128000, "num_key_value_heads": 8,
            "rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "conv_L_cache": 3,
            "num_dense_layers": 2, "num_local_experts": 32, "num_experts_per_tok": 4,
            "use_expert_bias": true, "norm_topk_prob": true}"#,
        aliases: &[
            ("norm_eps", "rms_norm_eps"),
            ("tie_embedding", "tie_word_embeddings"),
            ("num_experts", "num_local_experts"),
        ],
        feed_forwards: FeedForwards::SigmoidExperts,
        ..LFM2
    },
    &QWEN35,
    &Family {
        model_type: "qwen3_5_moe_text",
        wrappers: &["qwen3_5_moe"],
        gguf_name: Some("qwen35moe"),
        aliases: &[("num_experts", "num_local_experts")],
        feed_forwards: FeedForwards::ScoredSharedAndExperts,
        ..QWEN35
    },
    &Family {
        model_type: "gemma4_text",
        wrappers: &["gemma4", "gemma4_unified"],
        gguf_name: Some("gemma4"),
        names: &names::GEMMA4,
        defaults: r#"{"max_position_embeddings": 131072, "vocab_size": 262144, "head_dim": 256,
            "num_attention_heads": 8, "num_key_value_heads": 4, "global_head_dim": 512,
            "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 512,
            "sliding_window_pattern": 6, "vocab_size_per_layer_input": 262144,
            "rope_parameters": {"sliding_attention": {}, "full_attention":
                {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
        aliases: &[
            ("hidden_activation", "hidden_act"),
            ("num_experts", "num_local_experts"),
            ("top_k_experts", "num_experts_per_tok"),
            ("expert_intermediate_size", "moe_intermediate_size"),
        ],
        biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
        windows: Windows::Alternating,
        head_norms: true,
        post_norms: true,
        scaled_embeddings: true,
        feed_forwards: FeedForwards::DenseOrBranches,
        heads_by_layer: true,
        unscaled_scores: true,
        value_norms: true,
        shared_kv: true,
        global_last_layer: true,
        layer_inputs: true,
        layer_scales: true,
        capped_logits: true,
        ..LLAMA
    },
    &Family {
        model_type: "gpt_oss",
        gguf_name: Some("gpt-oss"),
        gguf_names: &gguf_names::WITHOUT_POST_NORMS,
        names: &names::GPT_OSS,
        defaults: r#"{"max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5, "sliding_window": 128, "sliding_window_pattern": 2,
            "attention_bias": true, "num_experts_per_tok": 4, "swiglu_limit": 7,
            "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn", "factor": 32,
                "truncate": false, "original_max_position_embeddings": 4096}}"#,
        biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Always],
        windows: Windows::Periodic,
        feed_forwards: FeedForwards::ClampedExperts,
        sinks: true,
        ..LLAMA
    },
];
