"""What every engine offers. Whatever adds to an engine wraps it in another."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from scaffold_cpu._native import EngineError, Request, RequestError
from scaffold_cpu.records import EngineStats, GenerationStep, ModelInfo

_SLICE_SECONDS = 0.25


class Engine(Protocol):
    """The methods of `_native.Engine`, which documents them."""

    def model_info(self) -> ModelInfo: ...

    def submit(self, requests: Sequence[Request]) -> None: ...

    def want(self, request_id: int, steps: float) -> None: ...

    def pull_tokens(self, timeout: float | None) -> list[GenerationStep]: ...

    def cancel(self, request_id: int) -> None: ...

    def stats(self) -> EngineStats: ...

    def shutdown(self) -> None: ...


class Outbox:
    """Where a wrapper's steps wait for `pull_tokens`."""

    def __init__(self) -> None:
        self._steps: list[GenerationStep] = []
        self._cause: str | None = None
        self._changed = threading.Condition()

    def put(self, steps: list[GenerationStep]) -> None:
        if steps:
            with self._changed:
                self._steps += steps
                self._changed.notify_all()

    def close(self, cause: str) -> None:
        """Once the steps are taken, `take` raises this."""
        with self._changed:
            self._cause = cause
            self._changed.notify_all()

    def take(self, timeout: float | None) -> list[GenerationStep]:
        if timeout is not None and not timeout >= 0:
            raise RequestError(f"timeout cannot be {timeout}")
        wait = partial(self._changed.wait_for, lambda: self._steps or self._cause is not None)
        with self._changed:
            wait_in_slices(wait, timeout)
            if not self._steps and self._cause is not None:
                raise EngineError(self._cause)
            steps, self._steps = self._steps, []
            return steps


def wait_in_slices(wait: Callable[[float], object], timeout: float | None = None) -> bool:
    """Until `wait(seconds)` gives something true. On Windows, Ctrl-C cannot end one long wait."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not wait(max(0.0, min(deadline - time.monotonic(), _SLICE_SECONDS))):
        if not time.monotonic() < deadline:
            return False
    return True


def final_step(request_id: int, index: int, error: Exception | None = None) -> GenerationStep:
    """The end of a sample that failed with `error`, or else was cancelled."""
    step = GenerationStep(request_id=request_id, index=index, is_final=True)
    if error is None:
        return replace(step, finish_reason="cancelled")
    step = replace(step, finish_reason="error", error=str(error), error_kind="engine")
    if isinstance(error, RequestError):
        return replace(step, error_kind="request", error_code=error.code)
    return step
