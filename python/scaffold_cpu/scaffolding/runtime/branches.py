"""A request's parallel branches: how they are forked, and each one's scope and seeds.

A request's seed gives one to each branch, and that gives one to each of its tasks.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from scaffold_cpu import RequestError

from ..tasks.task import GenerationTask, Task, is_open_stream
from .collections import TaskCollection, observe
from .controller import Controller, ParallelProcess

# Path elements that no branch has, which keep these seeds apart from those of branches.
_TASKS, _CONTROLLERS = -1, -2


@dataclass(frozen=True)
class ExecutionScope:
    request_id: str
    branch_path: tuple[int, ...] = ()
    seed: int | None = None
    """This branch's own, for a controller that needs random numbers. None if unseeded."""

    @property
    def scope_id(self) -> str:
        path = ".".join(map(str, self.branch_path))
        return f"{self.request_id}:{path}" if path else self.request_id

    @property
    def branch_path_list(self) -> list[int]:
        return list(self.branch_path)

    def with_branch_path(self, branch_path: Iterable[int]) -> "ExecutionScope":
        return replace(self, branch_path=tuple(branch_path))

    def child(self, *indices: int) -> "ExecutionScope":
        return replace(self, branch_path=(*self.branch_path, *indices))


current_scope: ContextVar[ExecutionScope | None] = ContextVar("current_scope", default=None)


class StrategySeed(int):
    """The seed in a strategy's `sampling_params`. It seeds the request, not each task alike."""


def check_seed(seed: object) -> None:
    if seed is not None and not _is_seed(seed):
        raise RequestError(f"the seed must be a whole number of 64 bits, not {seed!r}")


def set_default_seed(controller: object, seed: int | None) -> None:
    """Have a controller bring the seed of its requests, where its runtime is given none."""
    if seed is not None:
        vars(controller)["_default_seed"] = int(seed)


def default_seed(controller: object) -> int | None:
    return getattr(controller, "_default_seed", None)


def derive_seed(seed: Any, path: Iterable[int]) -> Any:
    """The seed at `path` below `seed`. None stays None, and a bad one is the worker's to refuse."""
    if not _is_seed(seed) or isinstance(seed, StrategySeed):
        return seed
    for branch in path:
        # A hash, because with `seed + branch` the votes for seeds 0 and 1 would share samples.
        digest = hashlib.blake2b(f"{int(seed) % 2**64}/{branch}".encode(), digest_size=8).digest()
        # 63 bits, which is what OpenAI-style servers take.
        seed = int.from_bytes(digest, "little") >> 1
    return seed


def _reseed(task: Task, branch: int) -> None:
    """Vary the seed that a task has of its own, as it leaves a branch."""
    if isinstance(task, GenerationTask):
        task.seed = derive_seed(task.seed, [branch])
        if "seed" in (custom := task.custom_sampling_params or {}):
            task.custom_sampling_params = {**custom, "seed": derive_seed(custom["seed"], [branch])}


class RequestSeeds:
    """Gives each branch of one request a fresh seed, and each task that has none of its own."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._entered: Counter[tuple[int, ...]] = Counter()
        # Branches interleave in any order, but each one starts its own tasks in a fixed one.
        self._started: Counter[tuple[int, ...]] = Counter()

    def for_controller(self, branch: tuple[int, ...]) -> Any:
        """Two forks in a row give their branches the same paths, but not the same seeds."""
        self._entered[branch] += 1
        return derive_seed(self._seed, [*branch, _CONTROLLERS, self._entered[branch]])

    @contextmanager
    def lent(self, task: Task, branch: tuple[int, ...]) -> Iterator[None]:
        """The seed is taken back, or a controller that reuses the task would repeat its sample."""
        starts = not (is_open_stream(task) or getattr(task, "end_flag", False))
        if not starts or not isinstance(task, GenerationTask):
            yield
            return
        seed, custom = task.seed, task.custom_sampling_params
        stand_ins = [s for s in (seed, (custom or {}).get("seed")) if isinstance(s, StrategySeed)]
        root = int(stand_ins[0]) if self._seed is None and stand_ins else self._seed
        if root is not None and (seed is None or isinstance(seed, StrategySeed)):
            task.seed = derive_seed(root, [*branch, _TASKS, self._started[branch]])
            self._started[branch] += 1
        if custom and isinstance(custom.get("seed"), StrategySeed):
            task.custom_sampling_params = {**custom, "seed": task.seed}
        try:
            yield
        finally:
            task.seed, task.custom_sampling_params = seed, custom


def _is_seed(seed: Any) -> bool:
    # OpenAI's clients send signed seeds.
    return hasattr(seed, "__index__") and not isinstance(seed, bool) and -(2**63) <= seed < 2**64


def fork(
    controller: Controller,
    tasks_list: Sequence[Sequence[Task]],
    *,
    kwargs: dict[str, Any] | None = None,
    first_branch: int = 0,
) -> ParallelProcess:
    """Run a clone of `controller` on each list of tasks, giving each branch seeds of its own.

    A branch's seeds depend on its number. To fork the same prompt twice and get new samples,
    start the second fork's numbers after the first's, with `first_branch`.
    """
    numbers = range(first_branch, first_branch + len(tasks_list))
    branches = [
        observe(controller.clone().process(tasks, **kwargs or {}), _BranchSeeds(number))
        for number, tasks in zip(numbers, tasks_list, strict=True)
    ]
    return ParallelProcess.from_generators(branches, [(number,) for number in numbers])


class _BranchSeeds(TaskCollection):
    """Reseeds tasks as they leave a branch: until then, an inner controller may set the seed."""

    def __init__(self, branch: int) -> None:
        self._branch = branch

    def before_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            _reseed(task, self._branch)
