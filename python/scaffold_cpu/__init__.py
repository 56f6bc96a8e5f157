"""A CPU engine for language models, with the names of TensorRT-LLM's `LLM` API."""

from scaffold_cpu._native import EngineError, ModelLoadError, RequestError, __version__
from scaffold_cpu._pickles import find_former_modules, publish
from scaffold_cpu.engine import Looper
from scaffold_cpu.llm import LLM, GenerationResult
from scaffold_cpu.records import (
    CompletionOutput,
    EngineStats,
    GenerationStep,
    GuidedDecodingParams,
    Logprob,
    ModelInfo,
    SamplingParams,
    ToolCall,
)
from scaffold_cpu.text import Tokenizer

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "EngineStats",
    "GenerationResult",
    "GenerationStep",
    "GuidedDecodingParams",
    "Logprob",
    "Looper",
    "ModelInfo",
    "ModelLoadError",
    "RequestError",
    "SamplingParams",
    "Tokenizer",
    "ToolCall",
    "__version__",
]

publish(globals())
find_former_modules()
