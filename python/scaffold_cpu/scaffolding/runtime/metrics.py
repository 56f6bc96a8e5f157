"""Measurements across requests: a record of each task, and a timed set of requests."""

import asyncio
import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from scaffold_cpu.llm import Prompt
from scaffold_cpu.records import parsed_arguments, require_positive

from ..tasks.messages import as_dict
from ..tasks.task import ChatTask, MCPCallTask, Task
from .collections import TaskCollection
from .llm import ScaffoldingLlm
from .result import ScaffoldingResult

TaskRecord = dict[str, Any]

_FIGURES = ("duration_ms", "prompt_tokens", "completion_tokens", "reasoning_tokens", "total_tokens")
# The attribute of a task in flight that names the collector which is timing it.
_TIMED_BY = "_timed_by"


class TaskMetricsCollector(TaskCollection):
    """Records each yield of `task_types`, or of any task, under `controller_name`.

    Of nested controllers that have one, the innermost records a task and the others do not.
    """

    statistics: ClassVar[dict[str, list[TaskRecord]]] = {}

    def __init__(
        self,
        controller_name: str,
        task_types: Iterable[type] | None = None,
        enable_print: bool = True,
        capture_messages: bool = False,
    ) -> None:
        self.controller_name = controller_name
        self.task_types = None if task_types is None else tuple(task_types)
        self.enable_print = enable_print
        self.capture_messages = capture_messages
        # When each task in flight began, and how many messages it had.
        self._begun: dict[int, tuple[float, int]] = {}
        self.statistics.setdefault(controller_name, [])

    def before_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            is_wanted = self.task_types is None or type(task) in self.task_types
            if is_wanted and vars(task).setdefault(_TIMED_BY, id(self)) == id(self):
                self._begun[id(task)] = time.perf_counter(), len(getattr(task, "messages", ()))
                if isinstance(task, ChatTask):
                    task.enable_token_counting = True

    def after_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if begun := self._begun.pop(id(task), None):
                vars(task).pop(_TIMED_BY, None)
                record = self._record(task, *begun)
                self.statistics.setdefault(self.controller_name, []).append(record)
                if self.enable_print:
                    figures = (f"{key}={record[key]:.0f}" for key in _FIGURES if key in record)
                    print(f"[{self.controller_name}]", record["task_type"], *figures)

    def _record(self, task: Task, started: float, old_messages: int) -> TaskRecord:
        record: TaskRecord = {
            "controller": self.controller_name,
            "task_type": type(task).__name__,
            "duration_ms": 1000 * (time.perf_counter() - started),
            "timestamp": time.time(),
        }
        if isinstance(task, MCPCallTask):
            names = ("tool_call_id", "tool_name", "result_str")
            record |= {name: getattr(task, name) for name in names}
            record["mcp_args"] = parsed_arguments(task.args)
        elif isinstance(task, ChatTask):
            record |= _chat_fields(task)
            if self.capture_messages:
                messages = [as_dict(message) for message in task.messages]
                record |= {"messages": messages, "new_messages": messages[old_messages:]}
                record |= {"message_count_before": old_messages}
                record |= {"message_count_after": len(messages)}
        return record

    @classmethod
    def get_statistics(cls, controller_name: str | None = None) -> dict[str, list[TaskRecord]]:
        if controller_name is None:
            return cls.statistics
        return {controller_name: cls.statistics.get(controller_name, [])}

    @classmethod
    def get_all_records(cls) -> list[TaskRecord]:
        """Oldest first."""
        records = [record for each in cls.statistics.values() for record in each]
        return sorted(records, key=lambda record: record["timestamp"])

    @classmethod
    def print_summary(cls) -> None:
        groups = defaultdict(list)
        for record in cls.get_all_records():
            groups[record["controller"], record["task_type"]].append(record)
        for (controller, task_type), records in groups.items():
            print(f"{controller}: {len(records)} of {task_type}")
            for name in _FIGURES:
                if values := [record[name] for record in records if name in record]:
                    spread = f"{min(values):.0f} to {max(values):.0f}"
                    median = statistics.median(values)
                    print(f"  {name}: sum {sum(values):.0f}, median {median:.0f}, {spread}")

    @classmethod
    def export_to_json(
        cls, file_path: str | os.PathLike[str], controller_name: str | None = None
    ) -> None:
        """Write the records by controller, or the list of one controller's."""
        found = cls.get_statistics(controller_name)
        data = found if controller_name is None else found[controller_name]
        Path(file_path).write_text(json.dumps(data, indent=2, default=str), encoding="utf-8")

    @classmethod
    def reset(cls, controller_name: str | None = None) -> None:
        if controller_name is None:
            cls.statistics.clear()
        elif controller_name in cls.statistics:
            cls.statistics[controller_name] = []

    @staticmethod
    def get_global_info() -> dict[str, list[TaskRecord]]:
        return TaskMetricsCollector.statistics


def _chat_fields(task: ChatTask) -> TaskRecord:
    return {
        "prompt_tokens": task.prompt_tokens_num,
        "completion_tokens": task.completion_tokens_num,
        "reasoning_tokens": task.reasoning_tokens_num,
        "total_tokens": task.prompt_tokens_num + task.completion_tokens_num,
        "finish_reason": task.finish_reason,
        "unique_id": task.unique_id,
        "sub_request_markers": list(task.sub_request_markers),
    }


@dataclass
class ScaffoldingBenchRequest:
    prompt: Prompt


async def async_scaffolding_benchmark(
    scaffolding_llm: ScaffoldingLlm,
    task_collection_types: Mapping[str, type[TaskCollection]],
    requests: Iterable[ScaffoldingBenchRequest],
    concurrency: int,
) -> tuple[list[ScaffoldingResult], list[float], float]:
    """Give the results and each one's seconds, in request order, and the total seconds.

    Each result's `task_collections` has a fresh collection of each of the given types.
    """
    require_positive(concurrency=concurrency)
    slots = asyncio.Semaphore(concurrency)

    async def timed(request: ScaffoldingBenchRequest) -> tuple[ScaffoldingResult, float]:
        async with slots:
            collections = {name: cls() for name, cls in task_collection_types.items()}
            started = time.perf_counter()
            result = await scaffolding_llm.submit(request.prompt, collections=collections)
            return result, time.perf_counter() - started

    started = time.perf_counter()
    jobs = [asyncio.create_task(timed(request)) for request in requests]
    try:
        outcomes = await asyncio.gather(*jobs)
    finally:
        for job in jobs:
            job.cancel()
    total = time.perf_counter() - started
    return [result for result, _ in outcomes], [seconds for _, seconds in outcomes], total
