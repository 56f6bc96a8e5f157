"""The stand-in `LLM`: ours, plus upstream's GPU options, further names and torch tensors."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import scaffold_cpu
from scaffold_cpu.llm import is_batch

from .hooks import name_the_extra

_log = logging.getLogger("scaffold_cpu.compat")

# These, and every option that ends in "_config". Any other name goes to the engine, which
# refuses what it does not know, so that a misspelling is still caught.
_GPU_OPTIONS = frozenset(
    {
        "allreduce_strategy",
        "attn_backend",
        "backend",
        "context_parallel_size",
        "disable_overlap_scheduler",
        "dtype",
        "enable_attention_dp",
        "enable_autotuner",
        "enable_chunked_prefill",
        "enable_iter_perf_stats",
        "enable_mixed_sampler",
        "enable_overlap_scheduler",
        "enable_trtllm_sampler",
        "gather_generation_logits",
        "gpus_per_node",
        "kv_cache_dtype",
        "mixed_decoder",
        "mixed_sampler",
        "moe_expert_parallel_size",
        "moe_tensor_parallel_size",
        "num_postprocess_workers",
        "pipeline_parallel_size",
        "print_iter_log",
        "sampler_type",
        "tensor_parallel_size",
        "trust_remote_code",
        "use_cuda_graph",
    }
)


class Config(SimpleNamespace):
    """One of upstream's `...Config` classes. It holds whatever keywords it is given."""


@dataclass(kw_only=True)
class SamplingParams(scaffold_cpu.SamplingParams):
    # Upstream's default. Ours is the rest of the context.
    max_tokens: int | None = 32
    # Upstream's fields that we have only at their defaults.
    add_special_tokens: bool = True
    detokenize: bool = True
    include_stop_str_in_output: bool = False
    best_of: int | None = None
    bad: Any = None
    truncate_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        for name in SamplingParams.__annotations__.keys() - {"max_tokens"}:
            allowed = (getattr(SamplingParams, name), *([self.n] if name == "best_of" else []))
            if getattr(self, name) not in allowed:
                raise scaffold_cpu.RequestError(f"{name}={getattr(self, name)!r} is not supported")
        # Two spellings that upstream allows.
        if isinstance(self.logprobs, bool):
            self.logprobs = 1 if self.logprobs else None
        if self.top_p == 0:
            self.top_p, self.top_k = None, 1


def _as_tensor(array: Any) -> Any:
    """A torch tensor over the memory of a numpy array."""
    try:
        torch = import_module("torch")
    except ModuleNotFoundError as error:
        name_the_extra(error)
        raise
    return torch.as_tensor(array)


class GenerationResult(scaffold_cpu.GenerationResult):
    prompt: str | None = None
    streaming = False

    @property
    def context_logits(self) -> Any:
        logits = super().context_logits
        return None if logits is None else _as_tensor(logits)

    @property
    def _done(self) -> bool:
        return self.finished

    async def _aresult_step(self) -> None:
        await (self.advance(1) if self.streaming else self.aresult())


class LLM(scaffold_cpu.LLM):
    """`tokenizer` may be a transformers tokenizer, which then encodes the prompts."""

    result_class = GenerationResult

    def __init__(
        self, model: str | os.PathLike[str], tokenizer: Any = None, **options: Any
    ) -> None:
        gpu_options = {
            name: options.pop(name)
            for name in list(options)
            if name in _GPU_OPTIONS or name.endswith("_config")
        }
        if gpu_options:
            _log.warning("ignoring GPU options: %s", ", ".join(gpu_options))
        if isinstance(tokenizer, str | os.PathLike):
            options["tokenizer"], tokenizer = tokenizer, None
        super().__init__(model, **options)
        # A reward controller pairs the rows of `context_logits` with this tokenizer's own ids.
        self._prompt_tokenizer = self.tokenizer if tokenizer is None else tokenizer

    def generate(self, prompts: Any, sampling_params: Any = None) -> Any:
        if not is_batch(prompts):
            return super().generate(prompts, sampling_params)
        results: Any = super().generate(list(map(self._plain, prompts)), sampling_params)
        for prompt, result in zip(prompts, results, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        return results

    def generate_async(
        self, prompt: Any, sampling_params: Any = None, streaming: bool = False
    ) -> Any:
        result: Any = super().generate_async(self._plain(prompt), sampling_params, streaming)
        result.prompt, result.streaming = prompt if isinstance(prompt, str) else None, streaming
        return result

    def _plain(self, prompt: Any) -> Any:
        if isinstance(prompt, Mapping):
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt", prompt))
        return self._prompt_tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
