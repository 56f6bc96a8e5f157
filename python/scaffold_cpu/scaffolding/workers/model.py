"""What the workers that serve a language model share, wherever the model runs."""

import copy
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any, cast

from scaffold_cpu import EngineStats, Logprob, RequestError, SamplingParams
from scaffold_cpu.records import stop_strings
from scaffold_cpu.text import Split

from ..runtime.branches import current_scope, derive_seed
from ..runtime.tracing.snapshots import TOTALS
from ..runtime.worker import Worker, counterpart
from ..tasks.messages import AssistantMessage, as_dict
from ..tasks.settings import known_settings, require_one_sample, sampling_settings
from ..tasks.task import (
    ChatTask,
    GenerationTask,
    ScaffoldingOutput,
    StreamGenerationTask,
    TaskStatus,
)


class ModelWorker(Worker, ABC):
    """All that methods and commands need of a model, so that none of them needs a local engine."""

    tokenizer: Any
    """None if the model is a server's, and no tokenizer was given."""
    head = "vocabulary"
    """As in `ModelInfo`."""
    sums_logprobs = True
    """Whether a task gets its `cumulative_logprob` without asking for logprobs."""
    reads_conversations = False
    """Whether it takes a prompt's messages, so that a chat needs no tokenizer here."""
    end_strings: Sequence[str] = ()
    """These end any sample as an end token would, whatever stop strings its task has."""

    def __init__(self, sampling_params: SamplingParams | Mapping[str, Any] | None) -> None:
        if not isinstance(sampling_params, SamplingParams):
            sampling_params = SamplingParams(
                **known_settings(sampling_params or {}, "sampling_params")
            )
        self.sampling_params = sampling_params
        """What applies where a task has set nothing."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Plain facts about what computes the answers."""

    @abstractmethod
    def stats(self) -> EngineStats:
        """The totals so far."""

    @abstractmethod
    async def _start(self, task: GenerationTask) -> "Generation": ...

    @abstractmethod
    async def _start_chat(self, task: ChatTask) -> "Generation": ...

    def _settings_for(self, task: GenerationTask) -> dict[str, Any]:
        """The task's fields of `SamplingParams`, which are to be laid over the worker's."""
        settings, own = sampling_settings(task), self.sampling_params
        if "seed" not in settings and own.seed is not None and (scope := current_scope.get()):
            # A controller that forks cannot see this seed, so it is varied for it here.
            settings["seed"] = derive_seed(own.seed, scope.branch_path)
        if self.end_strings:
            settings["stop"] = [*stop_strings(settings.get("stop", own.stop)), *self.end_strings]
        require_one_sample(settings.get("n", own.n))
        task.used_seed = settings.get("seed", own.seed)
        return settings

    async def _generate(self, task: GenerationTask) -> TaskStatus:
        await (await self._start(task)).finish(task)
        return TaskStatus.SUCCESS

    async def _step_stream(self, task: StreamGenerationTask) -> TaskStatus:
        if task.end_flag:
            return TaskStatus.SUCCESS
        if task.cancel_flag:
            task.end_flag = True
            if task.request_handle is not None:
                await task.request_handle.cancel(task)
            return TaskStatus.SUCCESS
        if not isinstance(task.streaming_step, int) or task.streaming_step < 0:
            raise RequestError(f"streaming_step must be 0 or more, not {task.streaming_step!r}")
        if task.request_handle is None:
            task.request_handle = await self._start(task)
        try:
            await task.request_handle.advance(task, task.streaming_step)
        finally:
            task.end_flag = task.request_handle.finished
        return TaskStatus.SUCCESS

    async def _chat(self, task: ChatTask) -> TaskStatus:
        await (reply := await self._start_chat(task)).finish(task)
        # The text is the reply alone, so it is empty if the thinking never ended.
        task.began_thinking = bool(reply.reasoning) and not (reply.text or reply.tool_calls)
        reasoning, message_class = (
            reply.reasoning or None,
            counterpart(task, AssistantMessage),
        )
        task.messages.append(
            message_class(reply.text, reasoning, reasoning, reply.tool_calls or None)
        )
        task.messages[-1].finish_reason = task.finish_reason
        task.prompt_tokens_num = reply.prompt_tokens or 0
        task.completion_tokens_num = reply.totals["generated_tokens"]
        task.reasoning_tokens_num = reply.reasoning_tokens
        return TaskStatus.SUCCESS

    task_handlers = {GenerationTask: _generate, StreamGenerationTask: _step_stream, ChatTask: _chat}


class Generation(ABC):
    """One request under way. It adds up what arrives, and puts that on its task."""

    def __init__(self, end_strings: Sequence[str] = ()) -> None:
        self.text = self.reasoning = ""
        self.token_ids: list[int] | None = None
        self.logprobs: list[dict[Any, Logprob]] | None = None
        self.cumulative_logprob: float | None = None
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.tool_calls: list[Any] = []
        self.reasoning_tokens = 0
        self.request_id: str | None = None
        self.prompt_tokens: int | None = None
        self.totals = dict.fromkeys(TOTALS, 0)
        self._counted = dict(self.totals)
        self._end_strings = end_strings
        self._started = time.perf_counter()
        self._first_token_seconds: float | None = None

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    async def _receive(self, num_tokens: int) -> None:
        """Take in exactly that many, or fewer at the end. 0 takes what there is, at once."""

    @abstractmethod
    async def _abort(self) -> None:
        """Stop, and bring `totals` up to date."""

    async def advance(self, task: GenerationTask, num_tokens: int) -> None:
        """Show that many more, however far ahead the model is, so that timing decides nothing."""
        is_streamed = getattr(task, "streaming_output_flag", False)
        if not num_tokens:
            await self._receive(0)
        while num_tokens and not self.finished:
            count = 1 if is_streamed or self._first_token_seconds is None else num_tokens
            await self._receive(count)
            num_tokens -= count
            has_begun = self.text or self.reasoning or self.tool_calls or self.token_ids
            if self._first_token_seconds is None and has_begun:
                self._first_token_seconds = time.perf_counter() - self._started
            if is_streamed and not self.finish_reason:
                task.streaming_output_list.append(self._snapshot(task))
        self._count(task)
        self._fill(task)

    async def cancel(self, task: GenerationTask) -> None:
        """Stop, and count what was generated. The task's outputs stay as they are."""
        await self._abort()
        self._count(task)

    async def finish(self, task: GenerationTask) -> None:
        """Run to the end. If the wait is cancelled, so is the generation."""
        try:
            await self.advance(task, sys.maxsize)
        finally:
            await self.cancel(task)

    def __reduce__(self) -> tuple[Any, ...]:
        # A generation has one reader, so the copy of a task in flight gets no handle.
        return type(None), ()

    def _split(self) -> Split | None:
        """Where the reply begins, if the model's side says so."""
        return None

    def _snapshot(self, task: GenerationTask) -> ScaffoldingOutput:
        if (kind := counterpart(task, ScaffoldingOutput)) is ScaffoldingOutput:
            return _Snapshot(self, self._split())
        return cast(ScaffoldingOutput, kind(self.text, list(self.token_ids or ())))

    def _count(self, task: GenerationTask) -> None:
        for name, total in self.totals.items():
            setattr(task, name, getattr(task, name, 0) + total - self._counted[name])
        self._counted = dict(self.totals)

    def _fill(self, task: GenerationTask) -> None:
        task.output_str, task.thinking_split = self.text, self._split()
        # Copies, since a controller that has kept the last step's lists must not see them grow.
        task.output_tokens, task.logprobs = copy.copy(self.token_ids), copy.copy(self.logprobs)
        task.cumulative_logprob = self.cumulative_logprob
        task.finish_reason = self.finish_reason
        task.stop_reason = None if self.stop_reason in self._end_strings else self.stop_reason
        task.request_id, task.usage_prompt_tokens = self.request_id, self.prompt_tokens
        has_usage = self.prompt_tokens is not None
        task.usage_completion_tokens = self.totals["generated_tokens"] if has_usage else None
        task.ttft_s, task.latency_s = self._first_token_seconds, time.perf_counter() - self._started


class _Snapshot(ScaffoldingOutput):
    """The output so far. It is copied only when it is read, and most never are."""

    def __init__(self, source: Generation, split: Split | None) -> None:
        self._source, self._split = source, split[1:] if split else None
        self._characters, self._tokens = len(source.text), len(source.token_ids or ())

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        return self._source.text[: self._characters]

    @cached_property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        return (self._source.token_ids or [])[: self._tokens]

    @cached_property
    def thinking_split(self) -> Split | None:  # type: ignore[override]
        return Split(self.text, *self._split) if self._split else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScaffoldingOutput) and astuple(self)[:4] == astuple(other)[:4]

    def __reduce__(self) -> tuple[Any, ...]:
        return ScaffoldingOutput, astuple(self)[:4], {"thinking_split": self.thinking_split}


def tool_options(task: ChatTask) -> dict[str, Any]:
    """Those of `tools` and `tool_choice` that the task sets, as OpenAI's chat route takes them."""
    options = {
        "tools": [as_dict(tool) for tool in task.tools] if task.tools else None,
        # Upstream's class has no such field.
        "tool_choice": getattr(task, "tool_choice", None),
    }
    return {name: value for name, value in options.items() if value is not None}
