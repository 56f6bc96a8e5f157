"""Llama's forward pass in plain float64 numpy, to check the engine on random checkpoints."""

import numpy as np


def reference_logits(config, weights, token_ids):
    """One row of logits for each token."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    count, half = len(token_ids), head_dim // 2
    angles = np.outer(np.arange(count), config["rope_theta"] ** (-np.arange(half) / half))
    cos, sin = np.cos(angles), np.sin(angles)
    future = np.triu(np.full((count, count), -np.inf), 1)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def by_head(x):
        x = x.reshape(count, -1, head_dim).swapaxes(0, 1)
        return x if len(x) == heads else x.repeat(heads // kv_heads, axis=0)

    def rotate(x):
        low, high = x[..., :half], x[..., half:]
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    x = weights["model.embed_tokens.weight"][token_ids].astype(np.float64)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(linear(h, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
        scores = rotate(q) @ rotate(k).swapaxes(1, 2) / head_dim**0.5 + future
        mixed = (np.exp(log_softmax(scores)) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(norm(x, "model.norm"), head)


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
