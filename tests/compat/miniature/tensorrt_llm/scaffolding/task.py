from dataclasses import dataclass, field
from enum import Enum

from tensorrt_llm.executor.result import TokenLogprobs


class TaskStatus(Enum):
    SUCCESS = "success"


@dataclass
class Task:
    worker_tag: object = None


@dataclass
class GenerationTask(Task):
    input_str: str | None = None
    skip_detokenizer: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    num_logprobs: int | None = None
    ignore_eos: bool = False
    return_context_logits: bool = False

    output_str: str | None = None
    output_tokens: list[int] | None = None
    finish_reason: str | None = None
    logprobs: TokenLogprobs | None = None
    context_logits: object = None


@dataclass
class StreamGenerationTask(GenerationTask):
    streaming_step: int = 1
    cancel_flag: bool = False
    request_handle: object = None
    end_flag: bool = False
