"""The base class of workers, which carry out tasks.

A task may be of one of upstream's own classes. Upstream is never imported: its classes are
recognised by name, and answered in kind.
"""

import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar, cast

from ..tasks.task import Task, TaskStatus

Handler = Callable[[Any, Any], Awaitable[Any]]
_WorkerT = TypeVar("_WorkerT", bound="Worker")


class TaskError(RuntimeError):
    """A task had no worker, or its worker gave a status other than success."""


class Worker:
    """Runs tasks through `task_handlers`, a map from task class to `async (worker, task)`.

    A handler writes its results into the task and returns a `TaskStatus`, or raises. Handlers
    share one event loop with every other request, so they must not block.
    """

    task_handlers: ClassVar[dict[type, Handler]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A copy, so that registering a handler on one class leaves its parent alone.
        cls.task_handlers = dict(cls.task_handlers)

    @classmethod
    def register_task_handler(cls, task_cls: type, handler: Handler) -> None:
        cls.task_handlers[task_cls] = handler

    async def run_task(self, task: Task) -> TaskStatus:
        """Run the handler of the task's exact class. A subclass needs a handler of its own."""
        handlers = self.task_handlers
        handler = handlers.get(type(task)) or handlers.get(_matching_class(task, handlers))
        status = TaskStatus.WORKER_NOT_SUPPORTED if handler is None else await handler(self, task)
        return cast(TaskStatus, _status_for(task, status))

    async def send_kv_cache_truncate_tokens(
        self, prefixes: Sequence[Sequence[int]], num_tokens_to_keep: Sequence[int]
    ) -> None:
        """A hint that only the first tokens of each prefix will be used again."""
        if len(prefixes) != len(num_tokens_to_keep):
            raise ValueError("num_tokens_to_keep needs one number for each of the prefixes")

    async def on_scope_end(self, scope_id: str) -> None:
        """Called when a request, or one of its parallel branches, has ended."""

    async def async_shutdown(self) -> None:
        """Release what is tied to the event loop of a `ScaffoldingLlm` that is shutting down."""

    def shutdown(self) -> None:
        """Release everything. May be called more than once."""

    def __deepcopy__(self: _WorkerT, memo: dict[int, Any]) -> _WorkerT:
        return self  # So that the clones of a controller share it.

    def __enter__(self: _WorkerT) -> _WorkerT:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()


def _matching_class(task: object, ours: Iterable[type]) -> type:
    """The class among `ours` that stands for the task's class; otherwise the task's own."""
    if not isinstance(task, Task):
        for cls in ours:
            if cls.__name__ == type(task).__name__:
                return cls
    return type(task)


def counterpart(task: object, ours: type) -> Any:
    """The class that has the name of `ours` in the task's own library."""
    if isinstance(task, Task):
        return ours
    modules = (sys.modules.get(cls.__module__) for cls in type(task).__mro__)
    theirs = (getattr(module, ours.__name__, None) for module in modules)
    return next((cls for cls in theirs if cls is not None), ours)


def _status_for(task: object, status: Any) -> Any:
    return counterpart(task, TaskStatus)(status.value) if isinstance(status, TaskStatus) else status


def logits_for(task: object, logits: Any) -> Any:
    """Upstream's controllers need a torch tensor, and have imported torch by then."""
    torch = sys.modules.get("torch")
    if logits is None or torch is None or isinstance(task, Task):
        return logits
    return torch.as_tensor(logits)
