"""The tiny checkpoints, and the configurations of them that are compared with transformers."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
EXPECTED = HERE / "expected.npz"

VOCAB_SIZE = 288
CONTEXT = 256
# Scaled RoPE counts as trained up to here, so every case runs well past it.
ORIGINAL_CONTEXT = 48
STATES_EVERY = 66
GREEDY_TOKENS = 32
# Every logit depends on the whole hidden state, so a few of them for each position are enough.
KEPT_LOGITS = 16

ABSENT = object()

_DECODER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "hidden_act": "silu",
    # Far from the usual values, so that a default taken by mistake shows.
    "rms_norm_eps": 1e-3,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def changed(config, changes):
    return {name: value for name, value in (config | changes).items() if value is not ABSENT}


def _config(architecture, model_type, **changes):
    return changed({"architectures": [architecture], "model_type": model_type} | _DECODER, changes)


_LLAMA = _config("LlamaForCausalLM", "llama")
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.8,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", _GLOBAL, "conv"],
    "conv_L_cache": 3,
    "norm_eps": 1e-3,
    "rms_norm_eps": ABSENT,
    "hidden_act": ABSENT,
    "tie_word_embeddings": ABSENT,
}
# More value heads than key heads, or their order would not show.
_QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _GLOBAL, "linear_attention"],
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {
        "rope_type": "default",
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [_LOCAL, _GLOBAL] * 2,
    "intermediate_size": 32,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 8,
    "final_logit_softcapping": 3.0,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "rope_parameters": {
        _LOCAL: {"rope_type": "default", "rope_theta": 20.0},
        _GLOBAL: {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_theta": ABSENT,
    "hidden_act": ABSENT,
    "tie_word_embeddings": True,
}
_GENERATORS = {
    "llama": _LLAMA,
    "mistral": _config("MistralForCausalLM", "mistral", sliding_window=8),
    "qwen2": _config(
        "Qwen2ForCausalLM",
        "qwen2",
        tie_word_embeddings=True,
        use_sliding_window=False,
        sliding_window=8,
        max_window_layers=1,
    ),
    "qwen3": _config("Qwen3ForCausalLM", "qwen3", head_dim=16, tie_word_embeddings=True),
    "phi3": _config(
        "Phi3ForCausalLM",
        "phi3",
        num_attention_heads=2,
        num_key_value_heads=1,
        original_max_position_embeddings=CONTEXT,
    ),
    # Gemma's configs leave out that the embeddings are tied, and that each sixth layer is global.
    "gemma3": _config(
        "Gemma3ForCausalLM",
        "gemma3_text",
        num_hidden_layers=6,
        intermediate_size=32,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        query_pre_attn_scalar=16,
        sliding_window=8,
        rope_local_base_freq=20.0,
        hidden_activation="gelu_pytorch_tanh",
        hidden_act=ABSENT,
        tie_word_embeddings=ABSENT,
    ),
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": VOCAB_SIZE,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_ctx": CONTEXT,
        "n_positions": CONTEXT,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-3,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    # By default the embeddings are tied, and each fourth layer has no RoPE.
    "smollm3": _config(
        "SmolLM3ForCausalLM",
        "smollm3",
        num_hidden_layers=4,
        intermediate_size=32,
        tie_word_embeddings=ABSENT,
    ),
    "granite": _config("GraniteForCausalLM", "granite", **_MULTIPLIERS),
    "granitemoe": _config(
        "GraniteMoeForCausalLM",
        "granitemoe",
        intermediate_size=32,
        tie_word_embeddings=True,
        **_MULTIPLIERS,
        **_EXPERTS,
    ),
    "granitemoehybrid": _config(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        intermediate_size=32,
        shared_intermediate_size=96,
        num_local_experts=0,
        num_experts_per_tok=0,
        tie_word_embeddings=True,
        # No layer uses these, but transformers and llama.cpp's converter check them.
        mamba_n_heads=4,
        mamba_d_head=16,
        mamba_d_state=16,
        mamba_d_conv=4,
        mamba_expand=2,
        mamba_n_groups=1,
        **_MULTIPLIERS,
    ),
    "qwen3_moe": _config(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        head_dim=16,
        moe_intermediate_size=32,
        num_experts=6,
        num_experts_per_tok=3,
        norm_topk_prob=True,
    ),
    # These settings make the feed-forward 64 wide.
    "lfm2": _config(
        "Lfm2ForCausalLM",
        "lfm2",
        intermediate_size=ABSENT,
        block_ff_dim=60,
        block_auto_adjust_ff_dim=True,
        block_ffn_dim_multiplier=1.5,
        block_multiple_of=32,
        **_LFM2,
    ),
    "lfm2_moe": _config(
        "Lfm2MoeForCausalLM",
        "lfm2_moe",
        num_dense_layers=1,
        moe_intermediate_size=32,
        num_experts=6,
        num_experts_per_tok=3,
        **_LFM2,
    ),
    "qwen3_5": _config("Qwen3_5ForCausalLM", "qwen3_5_text", tie_word_embeddings=True, **_QWEN35),
    "qwen3_5_moe": _config(
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe_text",
        intermediate_size=ABSENT,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=64,
        num_experts=6,
        num_experts_per_tok=3,
        **_QWEN35,
    ),
    "gemma4": _config("Gemma4ForCausalLM", "gemma4_text", **_GEMMA4),
    "gpt_oss": _config(
        "GptOssForCausalLM",
        "gpt_oss",
        intermediate_size=32,
        head_dim=16,
        sliding_window=8,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "truncate": False,
        },
        **_EXPERTS,
    ),
}
FAMILIES = list(_GENERATORS)


def _classifier(family, prefix, labels):
    return _GENERATORS[family] | {
        "architectures": [f"{prefix}ForSequenceClassification"],
        "id2label": {str(label): f"LABEL_{label}" for label in range(labels)},
        "n_layer" if family == "gpt2" else "num_hidden_layers": 1,
    }


def _multimodal(architecture, model_type, text_config, **parts):
    text_config = changed(text_config, {"architectures": ABSENT})
    outer = {"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": True}
    return outer | {"text_config": text_config, **parts}


REWARD_MODELS = {
    "qwen2_prm": _GENERATORS["qwen2"] | {"architectures": ["Qwen2ForProcessRewardModel"]},
    "qwen2_value": _classifier("qwen2", "Qwen2", 1) | {"architectures": ["Qwen2ForRewardModel"]},
    "qwen2_token_classifier": _classifier("qwen2", "Qwen2", 2)
    | {"architectures": ["Qwen2ForTokenClassification"]},
    "llama_classifier": _classifier("llama", "Llama", 1),
    "mistral_classifier": _classifier("mistral", "Mistral", 1),
    "qwen2_classifier": _classifier("qwen2", "Qwen2", 1),
    "qwen3_classifier": _classifier("qwen3", "Qwen3", 2),
    "phi3_classifier": _classifier("phi3", "Phi3", 3),
    "gemma3_classifier": _classifier("gemma3", "Gemma3Text", 1),
    "gpt2_classifier": _classifier("gpt2", "GPT2", 2),
}

_LARGE_GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_ONE_BIASED_LAYER = _LLAMA | {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}
CHECKPOINTS = {
    **_GENERATORS,
    **REWARD_MODELS,
    "llama_biases": _LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama_head_dim": _LLAMA | {"head_dim": 24, "tie_word_embeddings": True},
    "llama_odd_sizes": _LLAMA
    | {
        "vocab_size": VOCAB_SIZE + 3,
        "hidden_size": 42,
        "intermediate_size": 37,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    },
    "granite_shared_expert": _GENERATORS["granitemoehybrid"] | _EXPERTS,
    # Only the second layer has experts, and they are no whole number of any kernel's tiles.
    "qwen3_moe_dense_layers": _GENERATORS["qwen3_moe"]
    | {
        "num_hidden_layers": 4,
        "intermediate_size": 32,
        "moe_intermediate_size": 21,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "tie_word_embeddings": True,
    },
    # Two bands of channels, the second one short.
    "lfm2_biases": _GENERATORS["lfm2"]
    | {
        "hidden_size": 136,
        "num_hidden_layers": 1,
        "layer_types": ["conv"],
        "conv_bias": True,
        "conv_L_cache": 7,
    },
    # Values that take more than one strip of a state, and a layer that guesses ahead.
    "qwen3_5_multimodal": _multimodal(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        _GENERATORS["qwen3_5"]
        | {
            "linear_key_head_dim": 72,
            "linear_value_head_dim": 72,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 3,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", _GLOBAL],
            "mtp_num_hidden_layers": 1,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 2,
            "out_hidden_size": 32,
            "num_position_embeddings": 4,
            "patch_size": 2,
        },
    ),
    # Laid out as the larger models are. This one can be split over ranks.
    "gemma4_multimodal": _multimodal(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        _GENERATORS["gemma4"]
        | _LARGE_GEMMA4
        | {
            "num_hidden_layers": 3,
            "layer_types": [_LOCAL, _GLOBAL, _GLOBAL],
            "num_kv_shared_layers": 1,
        },
    ),
    "gemma4_experts": _GENERATORS["gemma4"]
    | _LARGE_GEMMA4
    | {
        "num_hidden_layers": 2,
        "layer_types": [_LOCAL, _GLOBAL],
        "enable_moe_block": True,
        "moe_intermediate_size": 32,
        "num_experts": 6,
        "top_k_experts": 3,
    },
    "gpt_oss_mxfp4": _GENERATORS["gpt_oss"]
    | {"intermediate_size": 64, "quantization_config": {"quant_method": "mxfp4"}},
    # `weights.py` plants extreme values in these two.
    "llama_outlier": _ONE_BIASED_LAYER | {"intermediate_size": 256},
    "llama_overflow": _ONE_BIASED_LAYER
    | {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1},
}

WITH_EXPERTS = [
    *("granitemoe", "qwen3_moe", "granite_shared_expert", "qwen3_moe_dense_layers"),
    *("lfm2_moe", "qwen3_5_moe", "gemma4_experts", "gpt_oss", "gpt_oss_mxfp4"),
]
ONE_RANK_ONLY = [*WITH_EXPERTS, "lfm2", "qwen3_5", "qwen3_5_multimodal", "gemma4"]


@dataclass(frozen=True)
class Case:
    checkpoint: str
    changes: dict = field(default_factory=dict)
    # Another case that means the same, and whose expected values serve for this one.
    same_as: str | None = None
    max_seq_len: int | None = None

    def write(self, folder):
        """Copy the checkpoint to `folder`, with this case's config."""
        shutil.copytree(HERE / self.checkpoint, folder, dirs_exist_ok=True)
        config = changed(CHECKPOINTS[self.checkpoint], self.changes)
        (folder / "config.json").write_text(json.dumps(config))
        return folder


_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def _rope_cases(kind, parameters):
    """One scaling, in each of the three ways that configs spell it."""
    name = f"llama_rope_{kind}"
    new_layout = {"rope_type": kind, "rope_theta": 100.0, **parameters}
    return {
        name: Case("llama", {"rope_scaling": {"rope_type": kind, **parameters}}),
        f"{name}_by_type": Case("llama", {"rope_scaling": {"type": kind, **parameters}}, name),
        f"{name}_new_layout": Case(
            "llama", {"rope_theta": ABSENT, "rope_parameters": new_layout}, name
        ),
    }


def _yarn(**parameters):
    return Case("llama", {"rope_scaling": {"rope_type": "yarn", **_YARN, **parameters}})


def _longrope(pairs):
    return {
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }


_LONGROPE = {
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
    "rope_scaling": {"type": "longrope", **_longrope(8)},
}
_PARTIAL_LONGROPE = _LONGROPE | {
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", **_longrope(6)},
}
_LINEAR = {"rope_type": "linear", "factor": 8.0}

GENERATOR_CASES = {
    **{name: Case(name) for name in FAMILIES},
    **{name: Case(name) for name in ("llama_biases", "llama_head_dim", "llama_odd_sizes")},
    "llama_new_layout": Case(
        "llama",
        {"rope_theta": ABSENT, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        "llama",
    ),
    "llama_null_settings": Case("llama", {"rope_scaling": None, "head_dim": None}, "llama"),
    "llama_default_rope_base": Case("llama", {"rope_theta": ABSENT}),
    **_rope_cases("linear", {"factor": 4.0}),
    **_rope_cases("llama3", _LLAMA3),
    **_rope_cases("yarn", _YARN),
    "llama_yarn_betas": _yarn(beta_fast=2.0, beta_slow=0.25),
    "llama_yarn_untruncated": _yarn(truncate=False),
    "llama_yarn_attention_factor": _yarn(attention_factor=0.8),
    "llama_yarn_mscale": _yarn(mscale=3.0, mscale_all_dim=0.5),
    "mistral_null_window": Case("mistral", {"sliding_window": None}),
    # Wider than a page of the cache, and no multiple of one.
    "mistral_wide_window": Case("mistral", {"sliding_window": 75}),
    "qwen2_window": Case("qwen2", {"use_sliding_window": True}),
    "qwen2_window_everywhere": Case("qwen2", {"use_sliding_window": True, "max_window_layers": 0}),
    "qwen2_window_by_layer_types": Case(
        "qwen2",
        {"use_sliding_window": True, "max_window_layers": 2, "layer_types": [_GLOBAL, _LOCAL]},
        "qwen2_window",
    ),
    "qwen3_yarn": Case("qwen3", {"rope_scaling": {"rope_type": "yarn", **_YARN}}),
    "phi3_window": Case("phi3", {"sliding_window": 8}),
    "phi3_partial_rotary": Case("phi3", {"partial_rotary_factor": 0.5}),
    "phi3_longrope_long": Case("phi3", _LONGROPE),
    "phi3_longrope_short": Case("phi3", _LONGROPE, max_seq_len=ORIGINAL_CONTEXT),
    "phi3_longrope_partial": Case("phi3", _PARTIAL_LONGROPE),
    "phi3_longrope_new_layout": Case(
        "phi3",
        {
            "rope_theta": ABSENT,
            "original_max_position_embeddings": ORIGINAL_CONTEXT,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.75,
                "original_max_position_embeddings": ORIGINAL_CONTEXT,
                **_longrope(6),
            },
        },
        "phi3_longrope_partial",
    ),
    "gpt2_unscaled_attention": Case("gpt2", {"scale_attn_weights": False}),
    "gpt2_attention_scaled_by_layer": Case("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma3_query_scale": Case("gemma3", {"query_pre_attn_scalar": 24}),
    "gemma3_scaled": Case("gemma3", {"rope_scaling": _LINEAR}),
    "gemma3_pattern": Case("gemma3", {"rope_scaling": _LINEAR, "sliding_window_pattern": 2}),
    "gemma3_new_layout": Case(
        "gemma3",
        {
            "rope_theta": ABSENT,
            "rope_local_base_freq": ABSENT,
            "layer_types": [_LOCAL, _GLOBAL] * 3,
            "rope_parameters": {
                _GLOBAL: {**_LINEAR, "rope_theta": 100.0},
                _LOCAL: {"rope_type": "default", "rope_theta": 20.0},
            },
        },
        "gemma3_pattern",
    ),
    "smollm3_listed_rope": Case("smollm3", {"no_rope_layers": [1, 1, 1, 0]}, "smollm3"),
    "smollm3_other_rope": Case("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
    "smollm3_rope_interval": Case("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3_default_rope_base": Case("smollm3", {"rope_theta": ABSENT}),
    "smollm3_window": Case("smollm3", {"use_sliding_window": True, "sliding_window": 8}),
    "smollm3_yarn": Case("smollm3", {"rope_scaling": {"rope_type": "yarn", **_YARN}}),
    "granite_default_multipliers": Case("granite", dict.fromkeys(_MULTIPLIERS, ABSENT)),
    # Large enough to show beside the residual, whose scale the engine changes.
    "granite_large_epsilon": Case("granite", {"rms_norm_eps": 0.3}),
    "granitemoe_one_expert": Case("granitemoe", {"num_experts_per_tok": 1}),
    "granitemoe_all_experts": Case("granitemoe", {"num_experts_per_tok": 6}),
    "granitemoehybrid_no_rope": Case("granitemoehybrid", {"position_embedding_type": "nope"}),
    "granite_shared_expert": Case("granite_shared_expert"),
    "qwen3_moe_new_layout": Case(
        "qwen3_moe", {"num_experts": ABSENT, "num_local_experts": 6}, "qwen3_moe"
    ),
    "qwen3_moe_unnormalised": Case("qwen3_moe", {"norm_topk_prob": ABSENT}),
    "qwen3_moe_window": Case(
        "qwen3_moe", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
    ),
    "qwen3_moe_dense_layers": Case("qwen3_moe_dense_layers"),
    "lfm2_old_layout": Case("lfm2", {"layer_types": ABSENT, "full_attn_idxs": [1]}, "lfm2"),
    "lfm2_biases": Case("lfm2_biases"),
    "lfm2_moe_unsteered": Case("lfm2_moe", {"use_expert_bias": False}),
    "lfm2_moe_scaled": Case("lfm2_moe", {"norm_topk_prob": False, "routed_scaling_factor": 0.7}),
    "qwen3_5_by_interval": Case(
        "qwen3_5", {"layer_types": ABSENT, "full_attention_interval": 2}, "qwen3_5"
    ),
    "qwen3_5_default_rotary": Case("qwen3_5", {"partial_rotary_factor": ABSENT}),
    "qwen3_5_multimodal": Case("qwen3_5_multimodal"),
    "gemma4_default_rope": Case("gemma4", {"rope_parameters": ABSENT}),
    "gemma4_wide_window": Case("gemma4", {"sliding_window": 75, "final_logit_softcapping": None}),
    "gemma4_multimodal": Case("gemma4_multimodal"),
    "gemma4_experts": Case("gemma4_experts"),
    "gpt_oss_default_rope": Case("gpt_oss", {"rope_scaling": ABSENT}),
    "gpt_oss_mxfp4": Case("gpt_oss_mxfp4"),
}
CASES = {
    **GENERATOR_CASES,
    **{name: Case(name) for name in (*REWARD_MODELS, "llama_outlier")},
}

REAL_GPT2 = "openai-community/gpt2"


def kept_logits(logits):
    """The columns, spread over the vocabulary, that the expected values hold."""
    return logits[:, :: max(1, logits.shape[1] // KEPT_LOGITS)]
