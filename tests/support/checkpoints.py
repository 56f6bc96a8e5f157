"""Tiny random Llama checkpoints, written with numpy alone."""

import json
import struct

import numpy as np

from support.vocabularies import BOS, CHAT_TEMPLATE, EOS, byte_level

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # Wider than the tokenizers, as the output layers of real models often are.
    "vocab_size": 320,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def tiny_config(**changes):
    """`TINY_CONFIG` with some changes. `...` removes a key."""
    return {key: value for key, value in {**TINY_CONFIG, **changes}.items() if value is not ...}


def random_weights(config=TINY_CONFIG, seed=0):
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim

    def matrix(rows, columns):
        return random.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)

    def norm():
        return random.uniform(0.5, 1.5, hidden).astype(np.float32)

    weights = {"model.embed_tokens.weight": matrix(config["vocab_size"], hidden)}
    for layer in range(config["num_hidden_layers"]):
        tensors = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(queries, hidden),
            "self_attn.k_proj": matrix(keys, hidden),
            "self_attn.v_proj": matrix(keys, hidden),
            "self_attn.o_proj": matrix(hidden, queries),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": t for name, t in tensors.items()}
    weights["model.norm.weight"] = norm()
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = matrix(config["vocab_size"], hidden)
    return weights


def scripted_weights(chain, config=TINY_CONFIG):
    """Weights under which each token of `chain` is followed by the next, whatever came before."""
    assert len(set(chain[:-1])) == len(chain) - 1, "a token can have only one successor"
    weights = random_weights(config)
    for name, tensor in weights.items():
        tensor[:] = 1 if "norm" in name else 0
    for axis, (token, successor) in enumerate(zip(chain, chain[1:], strict=False)):
        weights["model.embed_tokens.weight"][token, axis] = 1
        weights["lm_head.weight"][successor, axis] = 4
    return weights


def write_checkpoint(folder, *, config=TINY_CONFIG, weights=None, tokenizer=None, dtype="F32"):
    """Write a whole model into `folder` and return the folder. By default a token is a byte."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer or byte_level())
    write_json(
        folder / "tokenizer_config.json",
        {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE},
    )
    write_safetensors(folder / "model.safetensors", weights or random_weights(config), dtype)
    return folder


def split_into_shards(folder, weights):
    """Replace the folder's weights file by two shards and an index. Returns the shards."""
    (folder / "model.safetensors").unlink()
    shards = [folder / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {name: shards[position % 2].name for position, name in enumerate(weights)}
    for shard in shards:
        write_safetensors(shard, {n: t for n, t in weights.items() if weight_map[n] == shard.name})
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    return shards


def write_json(file, content):
    file.write_text(json.dumps(content), encoding="utf-8")


def write_safetensors(file, tensors, dtype="F32"):
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        start = len(data)
        data += _encode(tensor, dtype)
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def _encode(tensor, dtype):
    if dtype == "BF16":
        return (tensor.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return tensor.astype({"F32": "<f4", "F16": "<f2"}[dtype]).tobytes()
