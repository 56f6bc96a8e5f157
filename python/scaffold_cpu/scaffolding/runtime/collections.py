"""Task collections, which observe every task that a controller yields, and their decorators."""

import functools
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from enum import Enum
from typing import Any, ClassVar, TypeVar

from ..tasks.task import ChatTask, DropKVCacheTask, Task
from .controller import Controller, ParallelProcess, Step, Steps, resume
from .tracing.snapshots import TokenCount

ControllerType = TypeVar("ControllerType", bound=type[Controller])
_MARKERS_VARIABLE = "ENABLE_SUB_REQUEST_MARKER"
_top_level_ids, _inner_ids = itertools.count(), itertools.count()


class TaskCollection:
    def before_yield(self, tasks: Sequence[Task]) -> None:
        """Called before the tasks go to their workers."""

    def after_yield(self, tasks: Sequence[Task]) -> None:
        """Called once they have all succeeded."""

    def on_parallel_start(self, num_branches: int) -> None:
        """Called before the branches of a `ParallelProcess` start."""

    def on_parallel_end(self, num_branches: int) -> None:
        """Called once they have all succeeded."""

    @staticmethod
    def get_global_info() -> Any:
        """Whatever the class gathers across requests."""


def observe(steps: Iterable[Step], collection: TaskCollection) -> Generator[Step, None, Any]:
    """Pass `steps` on, showing `collection` every task, those of parallel branches too."""
    steps, error = iter(steps), None
    while True:
        try:
            step = resume(steps, error)
        except StopIteration as end:
            return end.value
        try:
            if isinstance(step, ParallelProcess):
                step.sub_gens = [observe(branch, collection) for branch in step.sub_gens]
                collection.on_parallel_start(len(step.sub_gens))
                yield step
                collection.on_parallel_end(len(step.sub_gens))
            else:
                collection.before_yield(step)
                yield step
                collection.after_yield(step)
            error = None
        except Exception as failure:
            error = failure


def with_task_collection(
    name: str, task_collection_cls: type[TaskCollection], **kwargs: Any
) -> Callable[[ControllerType], ControllerType]:
    """A class decorator that gives each controller a collection, as `task_collections[name]`."""

    def decorate(controller_cls: Any) -> Any:
        plain_init, plain_process = controller_cls.__init__, controller_cls.process

        @functools.wraps(plain_init)
        def init(self: Controller, *args: Any, **options: Any) -> None:
            plain_init(self, *args, **options)
            self.task_collections[name] = task_collection_cls(**kwargs)

        @functools.wraps(plain_process)
        def process(self: Controller, *args: Any, **options: Any) -> Any:
            return observe(plain_process(self, *args, **options), self.task_collections[name])

        controller_cls.__init__, controller_cls.process = init, process
        return controller_cls

    return decorate


class GenerationTokenCounter(TaskCollection):
    """Counts generated tokens, whether tasks are fresh, reused, streamed or cancelled."""

    def __init__(self) -> None:
        self.generation_token_count = 0
        # By task, because parallel branches interleave their yields.
        self._before: dict[int, TokenCount] = {}

    def before_yield(self, tasks: Sequence[Task]) -> None:
        self._before.update((id(task), TokenCount(task)) for task in tasks)

    def after_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if before := self._before.pop(id(task), None):
                self.generation_token_count += before.generated()


class ChatTokenCounter(TaskCollection):
    """Gathers (prompt tokens, completion tokens) of each chat turn, across requests."""

    statistics: ClassVar[dict[str, list[tuple[int, int]]]] = {}

    def __init__(self, statistics_name: str) -> None:
        self.statistics_name = statistics_name
        self.statistics.setdefault(statistics_name, [])

    def before_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if isinstance(task, ChatTask):
                task.enable_token_counting = True

    def after_yield(self, tasks: Sequence[Task]) -> None:
        self.statistics.setdefault(self.statistics_name, []).extend(
            (task.prompt_tokens_num, task.completion_tokens_num)
            for task in tasks
            if isinstance(task, ChatTask)
        )

    @staticmethod
    def get_global_info() -> dict[str, list[tuple[int, int]]]:
        return ChatTokenCounter.statistics


class TaskTimer(TaskCollection):
    """Gathers the seconds that each yield of the given task types took, across requests."""

    statistics: ClassVar[dict[str, dict[type, list[float]]]] = {}

    def __init__(self, statistics_name: str, task_types: Iterable[type]) -> None:
        self.statistics_name = statistics_name
        self.task_types = tuple(task_types)
        self._started: dict[int, float] = {}

    def before_yield(self, tasks: Sequence[Task]) -> None:
        timed = (task for task in tasks if type(task) in self.task_types)
        self._started.update((id(task), time.perf_counter()) for task in timed)

    def after_yield(self, tasks: Sequence[Task]) -> None:
        by_type = self.statistics.setdefault(self.statistics_name, {})
        for task in tasks:
            if (started := self._started.pop(id(task), None)) is not None:
                by_type.setdefault(type(task), []).append(time.perf_counter() - started)

    @staticmethod
    def get_global_info() -> dict[str, dict[type, list[float]]]:
        return TaskTimer.statistics


class DropKVCacheWorkerTag(Enum):
    DROP_KV_CACHE = "drop_kv_cache"


def drop_kv_cache_scope() -> Callable[[ControllerType], ControllerType]:
    """When `process` ends, yield a `DropKVCacheTask` for each chat that no inner scope dropped."""

    def decorate(controller_cls: Any) -> Any:
        plain_process = controller_cls.process

        @functools.wraps(plain_process)
        def process(self: Controller, *args: Any, **options: Any) -> Steps:
            seen = _OpenChats()
            yield from observe(plain_process(self, *args, **options), seen)
            if chats := seen.by_id.values():
                yield [DropKVCacheTask(chat, DropKVCacheWorkerTag.DROP_KV_CACHE) for chat in chats]

        controller_cls.process = process
        return controller_cls

    return decorate


class _OpenChats(TaskCollection):
    def __init__(self) -> None:
        self.by_id: dict[int, ChatTask] = {}

    def before_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if isinstance(task, ChatTask):
                self.by_id[id(task)] = task
            elif isinstance(task, DropKVCacheTask):
                self.by_id.pop(id(task.chat_task), None)


def sub_request_node(
    node_name: str, is_top_level: bool = False
) -> Callable[[ControllerType], ControllerType]:
    """Add (`node_name`, a number) to the `sub_request_markers` of the controller's chats.

    As upstream, only if the environment has ENABLE_SUB_REQUEST_MARKER=1.
    """
    return with_task_collection(
        "sub_request_marker", _Marker, node_name=node_name, is_top_level=is_top_level
    )


class _Marker(TaskCollection):
    """A chat's markers run from the chat itself outwards. Each node numbers its children from 0."""

    def __init__(self, node_name: str, is_top_level: bool) -> None:
        self._name, self._is_top_level = node_name, is_top_level
        self._id: int | None = None
        self._children: defaultdict[str, dict[int, int]] = defaultdict(dict)

    def before_yield(self, tasks: Sequence[Task]) -> None:
        if os.environ.get(_MARKERS_VARIABLE) != "1":
            return
        # The id is taken on first use, or every clone would have its prototype's.
        if self._id is None:
            self._id = next(_top_level_ids if self._is_top_level else _inner_ids)
        for chat in (task for task in tasks if isinstance(task, ChatTask)):
            # A turn that failed has left its markers behind.
            if chat.unique_id is None or self._name in dict(chat.sub_request_markers[-1:]):
                chat.unique_id = next(_inner_ids)
                chat.sub_request_markers = [("LeafNode", chat.unique_id)]
            child, child_id = chat.sub_request_markers.pop()
            numbers = self._children[child]
            number = numbers.setdefault(child_id, len(numbers))
            chat.sub_request_markers += [(child, number), (self._name, self._id)]

    def after_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if isinstance(task, ChatTask):
                task.unique_id = None
