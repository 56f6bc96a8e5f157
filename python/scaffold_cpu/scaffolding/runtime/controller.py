"""The base class of controllers, which decide what to generate next."""

import copy
import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, Union

from scaffold_cpu.llm import Prompt

from ..tasks.task import GenerationTask, ScaffoldingOutput, Task
from .tracing.notes import note_scores, running

Step = Union[Sequence[Task], "ParallelProcess"]
Steps = Generator[Step, None, None]
_ControllerT = TypeVar("_ControllerT", bound="Controller")
_TaskT = TypeVar("_TaskT", bound=Task)


class Controller:
    """An inference-time method, written as a generator.

    `process` yields a list of tasks or a `ParallelProcess`, and resumes once all of it has
    finished. If a task failed, its exception is raised at the `yield`.
    """

    # Attributes that `clone` must not deep-copy: inner controllers, which know how to clone
    # themselves, and read-only helpers such as tokenizers.
    _inner: ClassVar[tuple[str, ...]] = ()
    _shared: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Methods are wrapped here, since the runtime cannot see one controller call another.
        for name in ("process", "generate"):
            method = vars(cls).get(name)
            if inspect.isfunction(method) and not inspect.isgeneratorfunction(method):
                setattr(cls, name, _requiring_steps(method))
        if inspect.isfunction(process := vars(cls).get("process")):
            cls.process = _traced(process)  # type: ignore[method-assign]

    def __init__(self) -> None:
        self.task_collections: dict[str, Any] = {}

    def clone(self: _ControllerT) -> _ControllerT:
        """An independent copy, for one request or one branch."""
        inner = (getattr(self, name) for name in self._inner)
        shared = [getattr(self, name) for name in self._shared]
        # Tokenizers of any library are shared. Workers and models define `__deepcopy__`.
        shared += [item for item in vars(self).values() if hasattr(item, "apply_chat_template")]
        copies = {id(item): item.clone() for item in inner} | {id(item): item for item in shared}
        return copy.deepcopy(self, copies)

    def generate(
        self, prompt: Prompt, **kwargs: Any
    ) -> Generator[Step, None, ScaffoldingOutput | None]:
        task = GenerationTask.create_from_prompt(prompt)
        yield from self.process([task], **kwargs)
        return task.create_scaffolding_output()

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        """Leave the answer on `tasks[0]`."""
        raise NotImplementedError(f"{type(self).__name__} does not define process()")


class ParallelProcess:
    """Runs `controllers[i].process(tasks_list[i], **kwargs_list[i])` side by side.

    It copies nothing and leaves seeds alone; `fork` does both.
    """

    def __init__(
        self,
        controllers: Iterable[Controller],
        tasks_list: Iterable[Sequence[Task]],
        kwargs_list: Iterable[Mapping[str, Any]],
        branch_paths: Iterable[Sequence[int]] | None = None,
    ) -> None:
        branches = zip(controllers, tasks_list, kwargs_list, strict=True)
        self._set([each.process(tasks, **kwargs) for each, tasks, kwargs in branches], branch_paths)

    @classmethod
    def from_generators(
        cls, sub_gens: Iterable[Iterable[Step]], branch_paths: Iterable[Sequence[int]] | None = None
    ) -> "ParallelProcess":
        parallel = cls.__new__(cls)
        parallel._set(sub_gens, branch_paths)
        return parallel

    def _set(
        self, sub_gens: Iterable[Iterable[Step]], branch_paths: Iterable[Sequence[int]] | None
    ) -> None:
        self.sub_gens = list(sub_gens)
        self.branch_paths = None if branch_paths is None else list(map(tuple, branch_paths))
        if self.branch_paths is not None and len(self.branch_paths) != len(self.sub_gens):
            raise ValueError("branch_paths needs one path for each branch")


class InThread(ParallelProcess):
    """Work that would hold up other requests' controllers. To any other runtime it is empty."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._set((), None)
        self.work = work


def resume(steps: Any, error: Exception | None) -> Any:
    """Advance an iterator of steps, raising the last step's `error` inside it if there is one."""
    if error is None:
        return next(steps)
    if not hasattr(steps, "throw"):
        raise error
    return steps.throw(error)


def only_task(tasks: Sequence[_TaskT]) -> _TaskT:
    if len(tasks) != 1:
        raise ValueError(f"this controller takes one task at a time, not {len(tasks)}")
    return tasks[0]


def _traced(process: Callable[..., Any]) -> Callable[..., Any]:
    """The runtime sees only tasks. This shows the trace whose they are, and a scorer's scores."""

    def watched(controller: Controller, tasks: object, steps: Any) -> Any:
        with running(controller):
            value = yield from steps
        note_scores(controller, tasks)
        return value

    @functools.wraps(process)
    def traced(self: Controller, /, *args: Any, **kwargs: Any) -> Any:
        tasks = args[0] if args else kwargs.get("tasks")
        return watched(self, tasks, process(self, *args, **kwargs))

    return traced


def _requiring_steps(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that has no `yield` of its own must return another's steps."""

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        steps = method(*args, **kwargs)
        if isinstance(steps, Iterable) and not isinstance(steps, str):
            return steps
        if inspect.iscoroutine(steps):
            steps.close()  # Closed, so that Python does not warn that it was never awaited.
        raise TypeError(
            f"{method.__qualname__}() must be a generator, but it returned "
            f"{type(steps).__name__}: make it a plain `def` that has `yield tasks` or "
            "`yield from other.process(tasks)`, or `yield from ()` if it needs no worker"
        )

    return checked
