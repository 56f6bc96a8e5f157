"""`ScaffoldingLlm`: runs a controller for each prompt, on an event loop of its own."""

import asyncio
import numbers
import threading
import uuid
import weakref
from asyncio import CancelledError
from collections.abc import Callable, Coroutine, Generator, Hashable, Mapping, Sequence
from typing import Any, overload

from scaffold_cpu import RequestError
from scaffold_cpu.llm import Prompt
from scaffold_cpu.records import require_positive

from ..tasks.settings import apply_settings
from ..tasks.task import GenerationTask, ScaffoldingOutput
from .branches import ExecutionScope, check_seed, default_seed
from .collections import TaskCollection, observe
from .controller import Controller, Step
from .loops import call_soon, run_loop, stop_loop
from .request import RequestRunner, distinct
from .result import AbortedError, ScaffoldingResult
from .tracing.recorder import Recorder
from .tracing.trace import Trace
from .worker import Worker


class ScaffoldingLlm:
    """Answers each prompt with a clone of `prototype_controller`.

    With a `seed`, every request repeats exactly: each task that has none is given a fresh one.

    The loop always has its own thread, even if the caller has a loop running. That is what lets
    a blocking `generate` work in a notebook, and a result be awaited from anywhere.
    """

    def __init__(
        self,
        prototype_controller: Controller,
        workers: Mapping[Any, Worker],
        max_parallel_requests: int = 64,
        *,
        seed: int | None = None,
    ) -> None:
        require_positive(max_parallel_requests=max_parallel_requests)
        check_seed(seed)
        self._seed = default_seed(prototype_controller) if seed is None else seed
        self.prototype_controller = prototype_controller
        self.workers: Mapping[Hashable, Worker] = workers
        self.max_parallel_requests = max_parallel_requests
        self.loop = asyncio.new_event_loop()
        self._output_task_collection = False
        self._slots = asyncio.Semaphore(max_parallel_requests)
        # Touched on the loop only.
        self._running: dict[str, asyncio.Task[None]] = {}
        self._aborted: set[str] = set()
        # Orders each submission before or after the shutdown.
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(
            target=run_loop, args=(self.loop,), name="scaffolding", daemon=True
        )
        self._thread.start()
        # Also runs at exit, so that no controller is left half-way through finalisation.
        self._stop_loop = weakref.finalize(self, stop_loop, self.loop, self._thread)

    def generate_async(self, prompt: Prompt, **kwargs: Any) -> ScaffoldingResult:
        """Queue a prompt, as text or token ids. `kwargs` go to the controller."""
        return self.submit(prompt, kwargs)

    def submit(
        self,
        prompt: Prompt,
        kwargs: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        controller: Controller | None = None,
        overrides: Mapping[str, Any] | None = None,
        implied: Mapping[str, Any] | None = None,
        collections: Mapping[str, TaskCollection] | None = None,
    ) -> ScaffoldingResult:
        """Queue a request that has a seed, a controller, settings or observers of its own.

        `overrides` and `implied` are fields of `SamplingParams` for the first task. A controller
        that makes that task itself refuses the former, and does without the latter.
        """
        request_id = uuid.uuid4().hex
        result = ScaffoldingResult(
            request_id, lambda: call_soon(self.loop, self._abort, request_id)
        )
        recorder = Recorder(prompt, self._seed if seed is None else seed)
        result._thread, result.trace = self._thread, Trace(recorder)

        async def answer() -> None:
            async with self._slots:
                clone = recorder.controller = (controller or self.prototype_controller).clone()
                steps = _first_steps(clone, prompt, kwargs or {}, overrides or {}, implied or {})
                for collection in (collections or {}).values():
                    steps = observe(steps, collection)
                runner = RequestRunner(self.workers, result._publish, recorder)
                if (output := await runner.run(steps, ExecutionScope(request_id))) is not None:
                    result.outputs = [output]
                if self._output_task_collection or collections:
                    result.task_collections = {
                        **getattr(clone, "task_collections", {}),
                        **(collections or {}),
                    }

        with self._lock:
            if self._closed:
                raise RuntimeError("this ScaffoldingLlm has been shut down")
            if not self._thread.is_alive():
                raise RuntimeError("a ScaffoldingLlm does not survive fork(): use spawn")
            self.loop.call_soon_threadsafe(self._start, result, recorder, answer)
        return result

    @overload
    def generate(self, prompts: Prompt, **kwargs: Any) -> ScaffoldingResult: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **kwargs: Any) -> list[ScaffoldingResult]: ...
    def generate(self, prompts: Any, **kwargs: Any) -> Any:
        """Answer a prompt, or a list of them in order. One failure aborts the whole list."""
        if not isinstance(prompts, str | list):
            prompts = list(prompts)
        if isinstance(prompts, str) or (prompts and isinstance(prompts[0], numbers.Integral)):
            return self.generate([prompts], **kwargs)[0]
        results: list[ScaffoldingResult] = []
        try:
            results.extend(self.generate_async(prompt, **kwargs) for prompt in prompts)
            return [result.result() for result in results]
        finally:
            for result in results:
                result.abort()

    def enable_output_task_collection(self) -> None:
        """Have each result carry its controller's `task_collections`."""
        self._output_task_collection = True

    def shutdown(self, shutdown_workers: bool = False) -> None:
        """Abort the requests in flight and stop the loop. May be called more than once."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("ScaffoldingLlm cannot be shut down from its own loop")
        with self._lock:
            was_open, self._closed = not self._closed, True
        try:
            if was_open and self._thread.is_alive():
                asyncio.run_coroutine_threadsafe(self._wind_down(), self.loop).result()
        finally:
            if was_open:
                self._stop_loop()
            if shutdown_workers:
                for worker in distinct(self.workers):
                    worker.shutdown()

    def __enter__(self) -> "ScaffoldingLlm":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def _start(
        self,
        result: ScaffoldingResult,
        recorder: Recorder,
        answer: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        # A callback, because a task that is cancelled before it starts runs none of its code.
        def end(job: "asyncio.Task[None]") -> None:
            del self._running[result.id]
            self._aborted.discard(result.id)
            why = "ScaffoldingLlm was shut down" if self._closed else "the request was aborted"
            error = AbortedError(why) if job.cancelled() else job.exception()
            try:
                recorder.finish(result.outputs[0], CancelledError() if job.cancelled() else error)
            finally:
                result.generated_tokens = recorder.total("generated_tokens")
                result._finish(error)

        self._running[result.id] = self.loop.create_task(answer())
        self._running[result.id].add_done_callback(end)

    def _abort(self, request_id: str) -> None:
        # Cancel only once: a second cancel would interrupt the clean-up after the first.
        if request_id in self._running and request_id not in self._aborted:
            self._aborted.add(request_id)
            self._running[request_id].cancel()

    async def _wind_down(self) -> None:
        for request_id in self._running:
            self._abort(request_id)
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        for worker in distinct(self.workers):
            if hasattr(worker, "async_shutdown"):
                await worker.async_shutdown()


def _first_steps(
    controller: Controller,
    prompt: Prompt,
    kwargs: Mapping[str, Any],
    overrides: Mapping[str, Any],
    implied: Mapping[str, Any],
) -> Generator[Step, None, ScaffoldingOutput | None]:
    if type(controller).generate is not Controller.generate or not (overrides or implied):
        if overrides:
            names = ", ".join(overrides)
            raise RequestError(f"this strategy makes its own tasks, so it cannot use {names}")
        return (yield from controller.generate(prompt, **kwargs))
    task, settings = GenerationTask.create_from_prompt(prompt), {**implied, **overrides}
    # In a field, None would mean unset, and so would not lift the worker's limit.
    task.custom_sampling_params = {name: None for name in settings if settings[name] is None}
    apply_settings(task, settings)
    yield from controller.process([task], **kwargs)
    return task.create_scaffolding_output()
