"""The controllers that sample once, on which the others are built, and how to step one."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

from scaffold_cpu import RequestError

from ..runtime.controller import Controller, Steps, only_task
from ..runtime.tracing.notes import mark_samples
from ..tasks.settings import SAMPLING_FIELDS, apply_settings
from ..tasks.task import (
    SETTING_FIELDS,
    ChatTask,
    GenerationTask,
    StreamGenerationTask,
    adopt_output,
    is_open_stream,
    is_set,
)


class NativeGenerationController(Controller):
    """Generates once for each task.

    `sampling_params` may name fields of `GenerationTask` and of `SamplingParams`. They apply
    wherever the task has set none. With `streaming`, the caller sees the text grow.
    """

    class WorkerTag(Enum):
        GENERATION = "generation"

    def __init__(
        self, sampling_params: Mapping[str, Any] | None = None, streaming: bool = False
    ) -> None:
        super().__init__()
        self.sampling_params: dict[str, Any] = {}
        self.streaming = streaming
        for name, value in (sampling_params or {}).items():
            if name in SETTING_FIELDS | SAMPLING_FIELDS:
                self.sampling_params["num_logprobs" if name == "logprobs" else name] = value
            else:
                warnings.warn(f"{name!r} is no sampling parameter and is left out", stacklevel=2)

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps:
        for task in tasks:
            self._prepare(task)
        yield tasks
        if len(tasks) == 1:
            mark_samples(self, tasks[0], tasks[0])

    def _prepare(self, task: GenerationTask) -> None:
        task.worker_tag = self.WorkerTag.GENERATION
        task.streaming_output_flag = self.streaming
        apply_settings(task, self.sampling_params)


class NativeChatController(NativeGenerationController):
    """Sends each task's text as a user's message, and leaves the reply on the task."""

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps:
        chats = [task if isinstance(task, ChatTask) else _as_chat(task) for task in tasks]
        yield from super().process(chats, **kwargs)
        for task, chat in zip(tasks, chats, strict=True):
            adopt_output(task, chat)
            if task.output_str is None and not task.skip_detokenizer:
                task.output_str = chat.last_assistant_content()
        if len(tasks) == 1:
            mark_samples(self, tasks[0], chats[0])


def _as_chat(task: GenerationTask) -> ChatTask:
    if task.input_str is None:
        raise RequestError("NativeChatController needs the prompt as text, not as token ids")
    chat = ChatTask.create_from_prompt(task.input_str)
    vars(chat).update({name: getattr(task, name) for name in SETTING_FIELDS if is_set(task, name)})
    return chat


def as_streams(candidates: Iterable[Sequence[Any]], step: int) -> list[StreamGenerationTask]:
    """A stream task for each one-task candidate."""
    tasks = [only_task(tasks) for tasks in candidates]
    if any(isinstance(task, ChatTask) for task in tasks):
        raise ValueError("a ChatTask cannot be stepped: render its messages as a prompt")
    return [StreamGenerationTask.create_from_generation_task(task, step) for task in tasks]


def require_started(streams: Iterable[StreamGenerationTask], sampler: Controller) -> None:
    """A sampler that yields copies of a stream leaves just one step, which would pass for all."""
    for stream in streams:
        if not (is_open_stream(stream) or stream.end_flag or stream.finish_reason):
            raise ValueError(
                f"{type(sampler).__name__} cannot be stepped: "
                "it must yield the task that it is given, as NativeGenerationController does"
            )


def cancel_streams(streams: Iterable[StreamGenerationTask]) -> Steps:
    """Stop those of the streams that are still running."""
    if running := [stream for stream in streams if is_open_stream(stream)]:
        for stream in running:
            stream.cancel_flag = True
        yield running
