"""scaffold_cpu, through its public Python API."""

import time

import numpy as np
from scaffold_cpu import LLM, SamplingParams

from .. import layout
from ..workloads import TEMPERATURE, TOP_K, TOP_P, Tokens
from . import GGUF_TYPES


class Runner:
    def __init__(self, model: str, weights: str, threads: int, settings: dict) -> None:
        if weights in GGUF_TYPES:
            path, quantization = layout.gguf_file(model, weights), "auto"
        else:
            path, quantization = layout.checkpoint(model), weights
        start = time.perf_counter()
        self._llm = LLM(path, quantization=quantization, num_threads=threads, **settings)
        self._load_seconds = time.perf_counter() - start

    def describe(self) -> dict[str, object]:
        return {
            "isa": self._llm.stats().isa,
            "load_seconds": self._load_seconds,
            "weight_bytes": self._llm.model_info.weight_bytes,
        }

    def generate(self, prompts: list[Tokens], samples: int, new_tokens: int) -> list[list[Tokens]]:
        params = SamplingParams(
            max_tokens=new_tokens,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            top_p=TOP_P,
            ignore_eos=True,
        )
        # Siblings go in one by one, as scaffolding sends them: the engine has to find what they
        # share.
        groups = [[self._llm.generate_async(p, params) for _ in range(samples)] for p in prompts]
        return [[list(r.result().outputs[0].token_ids) for r in group] for group in groups]

    def logits(self, token_ids: Tokens) -> np.ndarray:
        params = SamplingParams(max_tokens=1, return_context_logits=True)
        return self._llm.generate(token_ids, params).context_logits

    def close(self) -> None:
        self._llm.shutdown()
