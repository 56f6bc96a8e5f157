"""Says when a program takes from `tensorrt_llm.scaffolding` a name that only we have."""

import ast
import inspect
import linecache
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

UPSTREAM_NAMES = frozenset(
    """
    AssistantMessage BestOfNController ChatTask ChatTokenCounter ChatWithMCPController Controller
    DropKVCacheTask DropKVCacheWorkerTag ExecutionScope GenerationTask GenerationTokenCounter
    MCPCallTask MCPWorker MajorityVoteController NativeChatController NativeGenerationController
    NativeRewardController OpenAIToolDescription OpenaiWorker PRMController ParallelProcess
    QueryCollector RewardTask RoleMessage ScaffoldingBenchRequest ScaffoldingLlm ScaffoldingOutput
    ScaffoldingResult StreamGenerationTask SystemMessage TRTLLMWorker TRTOpenaiWorker Task
    TaskCollection TaskMetricsCollector TaskStatus TaskTimer TokenizeTask ToolDescription
    ToolMessage UserMessage Worker async_scaffolding_benchmark current_scope drop_kv_cache_scope
    extract_answer_from_boxed extract_answer_with_regex get_digit_majority_vote_result
    get_majority_result sub_request_node system_prompt with_task_collection
    """.split()  # noqa: SIM905
)
_PORTABLE = {
    "CpuWorker": "TRTLLMWorker",
    "RayWorker": "TRTLLMWorker",
    "fork": "ParallelProcess(controllers, tasks_list, kwargs_list)",
    "chat_prompt": "the tokenizer's apply_chat_template",
    "extract_answer": "extract_answer_from_boxed",
    "note": "task.customized_result_fields",
    "DeepConfController": "the controllers of contrib.DeepConf",
    "DynasorController": "the controller of contrib.Dynasor",
    "TreeSearchController": "contrib.TreeInference.MCTSController",
}


class OwnNames:
    """A module's `__getattr__`, which serves those of `names` that upstream lacks."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names
        self._said: set[str] = set()
        self._star_import: tuple[Any, int] | None = None

    def __call__(self, name: str) -> Any:
        frame: Any = inspect.currentframe()
        while frame.f_globals.get("__name__", "").startswith(
            (__name__, "importlib", "_frozen_importlib")
        ):
            frame = frame.f_back
        if name == "__all__":
            # `import *` takes every name, so only the source can tell which are used.
            self._star_import = frame.f_code, frame.f_lasti
            with suppress(SyntaxError):  # A notebook's cell need not be Python.
                self._say_those_used(frame.f_code.co_filename)
            return list(self._names)
        if name not in self._names:
            raise AttributeError(f"module 'tensorrt_llm.scaffolding' has no attribute {name!r}")
        if self._star_import != (frame.f_code, frame.f_lasti):
            self._say(name, frame.f_code.co_filename, frame.f_lineno)
        return self._names[name]

    def _say_those_used(self, file: str) -> None:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
        names = [each for each in nodes if isinstance(each, ast.Name)]
        own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        own |= {getattr(each, "name", None) or getattr(each, "arg", "") for each in nodes}
        for each in sorted(names, key=lambda each: each.lineno):
            if each.id in self._names.keys() - UPSTREAM_NAMES - own:
                self._say(each.id, file, each.lineno)

    def _say(self, name: str, file: str, line: int) -> None:
        if name not in self._said:
            self._said.add(name)
            way = f": use {_PORTABLE[name]}" if name in _PORTABLE else ""
            message = f"TensorRT-LLM has no {name}, so this line will fail on a GPU install{way}"
            warnings.warn_explicit(message, UserWarning, file, line)
