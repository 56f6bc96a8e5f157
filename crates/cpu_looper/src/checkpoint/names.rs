//! What each format calls the parts of a decoder.

/// Names of layers, without `.weight` or `.bias` and without any `model.` in front.
pub(crate) struct TensorNames {
    pub embeddings: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    pub lm_head: &'static str,
    /// The parts below are at `{layers}.{index}.{part}`.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    /// All three in one tensor.
    pub qkv: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub attention_out: &'static str,
    pub post_attention_norm: &'static str,
    pub mlp_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    /// Both in one tensor.
    pub gate_up: &'static str,
    pub down: &'static str,
    pub post_mlp_norm: &'static str,
    /// Whether the matrices inside a layer are stored as `[input][output]`.
    pub transposed: bool,
}

pub(super) const LLAMA: TensorNames = TensorNames {
    embeddings: "embed_tokens",
    positions: "",
    final_norm: "norm",
    lm_head: "lm_head",
    layers: "layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    qkv: "self_attn.qkv_proj",
    query_norm: "self_attn.q_norm",
    key_norm: "self_attn.k_norm",
    attention_out: "self_attn.o_proj",
    post_attention_norm: "",
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    gate_up: "mlp.gate_up_proj",
    down: "mlp.down_proj",
    post_mlp_norm: "",
    transposed: false,
};

pub(super) const GEMMA: TensorNames = TensorNames {
    post_attention_norm: "post_attention_layernorm",
    mlp_norm: "pre_feedforward_layernorm",
    post_mlp_norm: "post_feedforward_layernorm",
    ..LLAMA
};

pub(super) const GPT2: TensorNames = TensorNames {
    embeddings: "wte",
    positions: "wpe",
    final_norm: "ln_f",
    layers: "h",
    attention_norm: "ln_1",
    qkv: "attn.c_attn",
    attention_out: "attn.c_proj",
    mlp_norm: "ln_2",
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    transposed: true,
    ..LLAMA
};

/// GGUF uses these for every family.
pub(super) const GGUF: TensorNames = TensorNames {
    embeddings: "token_embd",
    positions: "position_embd",
    final_norm: "output_norm",
    lm_head: "output",
    layers: "blk",
    attention_norm: "attn_norm",
    query: "attn_q",
    key: "attn_k",
    value: "attn_v",
    qkv: "attn_qkv",
    query_norm: "attn_q_norm",
    key_norm: "attn_k_norm",
    attention_out: "attn_output",
    post_attention_norm: "post_attention_norm",
    mlp_norm: "ffn_norm",
    gate: "ffn_gate",
    up: "ffn_up",
    gate_up: "ffn_up",
    down: "ffn_down",
    post_mlp_norm: "post_ffw_norm",
    transposed: false,
};
