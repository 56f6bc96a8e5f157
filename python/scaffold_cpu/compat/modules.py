"""The contents of the stand-in modules, with the helpers that only upstream has."""

import json
import logging
import re
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from scaffold_cpu import CompletionOutput, Logprob, RequestError, scaffolding
from scaffold_cpu.records import parsed_arguments
from scaffold_cpu.scaffolding import MCPCallTask, Task, TaskCollection, removed_result

from .llm import LLM, Config, GenerationResult, SamplingParams
from .portability import UPSTREAM_NAMES, OwnNames
from .task_result import RESULT

Modules = dict[str, dict[str, Any]]

# The files of upstream's scaffolding package, which code also imports from directly.
_SCAFFOLDING_FILES = (
    "benchmark",
    "controller",
    "execution_scope",
    "math_utils",
    "result",
    "scaffolding_llm",
    "task",
    "task_collection",
    "utils",
    "worker",
)


class GenerationExecutor:
    """Upstream's scaffolding imports this name and never uses it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("scaffold_cpu has no GenerationExecutor: use LLM")


class _Logger(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Upstream's logger joins its arguments as `print` does, where Python's formats them."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        self.logger.log(level, "%s", " ".join(map(str, (msg, *args))), **kwargs)

    def set_level(self, name: str) -> None:
        self.setLevel({"verbose": "debug", "trace": "debug"}.get(name, name).upper())
        if not self.hasHandlers():
            self.logger.addHandler(logging.StreamHandler())


@cache
def _config_class(name: str) -> type[Config]:
    """Upstream gains a `SomethingConfig` with most releases, so any such name is served."""
    if not name.endswith("Config"):
        raise AttributeError(f"scaffold_cpu has no stand-in for {name}")
    return type(name, (Config,), {})


def _version(package: Path | None) -> str:
    """The checkout's, read and not run. Otherwise the first release with today's scaffolding."""
    if package is not None and (file := package / "version.py").is_file():
        source = file.read_text(encoding="utf-8", errors="replace")
        if found := re.search(r"""^__version__\s*=\s*["']([^"']+)""", source, re.MULTILINE):
            return found[1]
    return "1.2.0+scaffold.cpu"


def runtime_modules(package: Path | None) -> Modules:
    """What upstream's scaffolding imports from the rest of TensorRT-LLM."""
    configs = {"__getattr__": _config_class}
    llm_api = {"LLM": LLM, "SamplingParams": SamplingParams}
    outputs = {"CompletionOutput": CompletionOutput, "RequestOutput": GenerationResult}
    results = {
        "CompletionOutput": CompletionOutput,
        "GenerationResult": GenerationResult,
        "Logprob": Logprob,
        "TokenLogprobs": list[dict[int, Logprob]],
    }
    executor = {"GenerationExecutor": GenerationExecutor, "RequestError": RequestError}
    logger = {"logger": _Logger(logging.getLogger("tensorrt_llm"))}
    return {
        "tensorrt_llm": llm_api | logger | {"__version__": _version(package)},
        "tensorrt_llm._torch": {},
        "tensorrt_llm._torch.pyexecutor": {},
        "tensorrt_llm._torch.pyexecutor.config": configs,
        "tensorrt_llm.executor": executor | results,
        "tensorrt_llm.executor.result": results,
        "tensorrt_llm.llmapi": llm_api | outputs | configs,
        "tensorrt_llm.llmapi.llm": llm_api | outputs,
        "tensorrt_llm.llmapi.llm_args": configs,
        "tensorrt_llm.logger": logger,
        "tensorrt_llm.sampling_params": {"SamplingParams": SamplingParams},
    }


def scaffolding_modules() -> Modules:
    """`scaffold_cpu.scaffolding` under upstream's names."""
    removed_result.stand_in = RESULT
    names = {name: getattr(scaffolding, name) for name in scaffolding.__all__}
    names["TRTLLMWorker"] = scaffolding.CpuWorker
    names |= {"QueryCollector": QueryCollector, "system_prompt": system_prompt}
    names = {name: names[name] for name in UPSTREAM_NAMES} | {"__getattr__": OwnNames(names)}
    files = {f"tensorrt_llm.scaffolding.{file}": names for file in _SCAFFOLDING_FILES}
    return {"tensorrt_llm.scaffolding": names, **files}


class _NamedPrompt(str):
    system_prompt_id: str

    def format(self, *args: Any, **kwargs: Any) -> "_NamedPrompt":
        return _named(super().format(*args, **kwargs), self.system_prompt_id)

    def format_map(self, mapping: Any) -> "_NamedPrompt":
        return _named(super().format_map(mapping), self.system_prompt_id)


def system_prompt(content: str, *, name: str) -> str:
    """The text, with a `system_prompt_id` that depends on `name` and survives formatting."""
    return _named(content, str(uuid.uuid5(uuid.NAMESPACE_OID, name)))


def _named(text: str, prompt_id: str) -> _NamedPrompt:
    prompt = _NamedPrompt(text)
    prompt.system_prompt_id = prompt_id
    return prompt


class QueryCollector(TaskCollection):
    """Gathers the result of each tool call that has a `query` argument, across requests."""

    file_name = "query_result.json"
    query_dict: ClassVar[dict[str, str | None]] = {}

    def after_yield(self, tasks: Sequence[Task]) -> None:
        for call in (task for task in tasks if isinstance(task, MCPCallTask)):
            match parsed_arguments(call.args):
                case {"query": str(query)}:
                    self.query_dict[query] = call.result_str

    @staticmethod
    def get_global_info() -> None:
        """Write them to `file_name`."""
        text = json.dumps(QueryCollector.query_dict, indent=2)
        Path(QueryCollector.file_name).write_text(text, encoding="utf-8")
