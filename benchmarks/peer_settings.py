"""Each peer's fastest settings for each workload, as found on two Zen 5 cores with the 360M model.

Another CPU may prefer others. To check, change one and run `speed` on that peer and workload.
"""

from .engines import Engine

# Tried and no faster: f32 inference, other groups for dynamic quantisation or none, larger steps,
# and the pipeline without continuous batching.
_OPENVINO = {
    "enable_prefix_caching": True,
    "cache_size": 2,
    "max_num_batched_tokens": 256,
    # The default 8-bit cache is slower whenever several sequences are decoded.
    "KV_CACHE_PRECISION": "bf16",
}

_ONE_SLOT = {"parallel": 1, "ctx-size": 1280, "ubatch-size": 128}
_SIXTEEN_SLOTS = {"parallel": 16, "ctx-size": 16 * 768, "kv-unified": True}
_LLAMA_CPP = {
    "single": _ONE_SLOT,
    "prefill": _ONE_SLOT | {"cache-type-k": "f32", "cache-type-v": "f32"},
    "batch": _SIXTEEN_SLOTS,
    "vote": _SIXTEEN_SLOTS,
    "tree": _SIXTEEN_SLOTS,
}


def best_settings(engine: Engine, workload: str) -> dict:
    if engine.program == "openvino":
        return _OPENVINO
    if engine.program == "llama.cpp":
        # Saving idle slots to memory costs more than it brings back, even in `tree`.
        return {"flash-attn": "on", "cache-ram": 0} | _LLAMA_CPP[workload]
    return {}
