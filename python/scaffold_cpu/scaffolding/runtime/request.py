"""Drives one request's controller, handing its tasks to workers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from ..tasks.task import ScaffoldingOutput, Task, TaskStatus, is_open_stream
from .branches import ExecutionScope, RequestSeeds, current_scope
from .controller import InThread, ParallelProcess, Step, resume
from .tracing.recorder import Recorder
from .worker import TaskError, Worker

_log = logging.getLogger(__name__)


class RequestRunner:
    def __init__(
        self,
        workers: Mapping[Hashable, Worker],
        publish: Callable[[ScaffoldingOutput], None],
        recorder: Recorder,
    ) -> None:
        self._recorder = recorder
        self._workers = workers
        self._publish = publish
        self._seeds = RequestSeeds(recorder.seed)
        self._open_streams: dict[int, Any] = {}

    async def run(self, steps: Iterable[Step], scope: ExecutionScope) -> Any:
        """Run a controller to its end and give what it returned. No work outlives this call."""
        try:
            return await self._run_branch(steps, scope)
        finally:
            await self._cancel_open_streams()

    async def _run_branch(self, steps: Iterable[Step], scope: ExecutionScope) -> Any:
        # Each branch is an asyncio task, and so has a context of its own.
        current_scope.set(replace(scope, seed=self._seeds.for_controller(scope.branch_path)))
        with self._recorder.branch(scope.branch_path):
            return await self._run_steps(steps, scope)

    async def _run_steps(self, steps: Iterable[Step], scope: ExecutionScope) -> Any:
        steps, error = iter(steps), None
        try:
            while True:
                try:
                    step = resume(steps, error)
                except StopIteration as end:
                    return end.value
                try:
                    await self._run_step(step, scope)
                    error = None
                except Exception as failure:
                    error = failure
        finally:
            for worker in distinct(self._workers):
                if hasattr(worker, "on_scope_end"):
                    await worker.on_scope_end(scope.scope_id)

    async def _run_step(self, step: Step, scope: ExecutionScope) -> None:
        if isinstance(step, InThread):
            # A thread of its own, since a few slow programs would fill the loop's pool.
            pool = ThreadPoolExecutor(1)
            work = pool.submit(copy_context().run, step.work)
            pool.shutdown(wait=False)
            await asyncio.wrap_future(work)
        elif isinstance(step, ParallelProcess):
            paths = step.branch_paths or [(index,) for index in range(len(step.sub_gens))]
            branches = zip(step.sub_gens, paths, strict=True)
            await _all(self._run_branch(steps, scope.child(*path)) for steps, path in branches)
        elif isinstance(step, Sequence) and not isinstance(step, str):
            await _all(self._run_task(task, scope.branch_path) for task in step)
        else:
            raise TypeError(
                "a controller must yield a list of tasks or a ParallelProcess, "
                f"not {type(step).__name__}"
            )

    async def _run_task(self, task: Task, branch: tuple[int, ...] = ()) -> None:
        with self._seeds.lent(task, branch), self._recorder.task(task) as span:
            worker = self._worker_for(task)
            if span is not None:
                span.tokenizer = getattr(worker, "tokenizer", None)
            await self._hand_over(task, worker)

    async def _hand_over(self, task: Task, worker: Worker) -> None:
        streaming = getattr(task, "streaming_output_flag", False)
        if streaming:
            task.streaming_output_list = _Forwarder(self._publish)
        try:
            status = await worker.run_task(task)
        finally:
            if streaming:
                task.streaming_output_list = []
            if is_open_stream(task):
                self._open_streams[id(task)] = task
            else:
                self._open_streams.pop(id(task), None)
        # Statuses compare by value, as upstream has its own enum. None counts as success.
        if getattr(status, "value", status) not in (TaskStatus.SUCCESS.value, None):
            raise TaskError(f"{type(worker).__name__} gave {status} for a {type(task).__name__}")

    def _worker_for(self, task: Task) -> Worker:
        try:
            return self._workers[task.worker_tag]
        except KeyError:
            raise TaskError(
                f"no worker has the tag {task.worker_tag!r} of a {type(task).__name__}; "
                f"the tags are {list(self._workers)}"
            ) from None

    async def _cancel_open_streams(self) -> None:
        streams = list(self._open_streams.values())
        for stream in streams:
            stream.cancel_flag = True
        for outcome in await asyncio.gather(*map(self._run_task, streams), return_exceptions=True):
            # The request already has its answer or its error, and this must not replace either.
            if outcome is not None:
                _log.warning("could not cancel an abandoned stream: %r", outcome)


def distinct(workers: Mapping[Hashable, Worker]) -> list[Worker]:
    """Each worker once, however many tags it has."""
    return list({id(worker): worker for worker in workers.values()}.values())


class _Forwarder(list[ScaffoldingOutput]):
    """Stands in for `streaming_output_list`, so that any worker's output streams at once."""

    def __init__(self, publish: Callable[[ScaffoldingOutput], None]) -> None:
        self._publish = publish

    def append(self, output: ScaffoldingOutput) -> None:
        self._publish(output)


async def _all(jobs: Iterable[Awaitable[Any]]) -> None:
    """Run jobs side by side. The first failure cancels the rest, and is raised once they stop."""
    running = [asyncio.ensure_future(job) for job in jobs]
    if not running:
        # Even an empty step gives other requests, and an abort, their turn.
        return await asyncio.sleep(0)
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for job in running:
            job.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    for job in running:
        if job in done:
            job.result()
