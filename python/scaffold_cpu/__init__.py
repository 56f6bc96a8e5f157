"""A CPU engine for language models, with the names of TensorRT-LLM's `LLM` API."""

from scaffold_cpu._native import EngineError, ModelLoadError, RequestError, __version__
from scaffold_cpu.guided_decoding import GuidedDecodingParams
from scaffold_cpu.llm import LLM
from scaffold_cpu.looper import EngineStats, Looper, ModelInfo
from scaffold_cpu.outputs import CompletionOutput, GenerationStep, Logprob
from scaffold_cpu.result import GenerationResult
from scaffold_cpu.sampling_params import SamplingParams
from scaffold_cpu.tokenizer import Tokenizer
from scaffold_cpu.tool_calls import ToolCall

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
