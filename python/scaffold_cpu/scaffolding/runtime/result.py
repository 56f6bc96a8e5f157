"""The caller's view of a request to `ScaffoldingLlm`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from scaffold_cpu.view import notebook_frame, page_html

from ..tasks.task import ScaffoldingOutput, split_output
from .loops import wait_for
from .tracing.snapshots import TOTALS
from .tracing.trace import Trace, samples_in, total_in
from .worker import TaskError


class AbortedError(RuntimeError):
    """The request was aborted, or its `ScaffoldingLlm` shut down, before it had an answer."""


class ScaffoldingResult:
    """A request in flight, and then its answer. Usable from any thread and any event loop.

    Iterating, with `for` or `async for`, gives the result itself each time it has changed.
    A caller that stops waiting (Ctrl-C, a cancelled asyncio task, a dropped iterator) aborts
    the request; a timeout does not.
    """

    def __init__(self, request_id: str, abort: Callable[[], None]) -> None:
        self.id = request_id
        self.outputs = [ScaffoldingOutput("", [])]
        self.task_collections: dict[str, Any] | None = None
        # Every token generated for this request, those of losing and cancelled samples too.
        self.generated_tokens = 0
        # What the request did, even if it failed.
        self.trace = Trace.empty()
        self._abort: Callable[[], None] | None = abort
        self._thread: threading.Thread | None = None
        self._end = _signal()
        self._change = _signal()
        self._error: BaseException | None = None

    @property
    def finished(self) -> bool:
        return self._end.done()

    @property
    def metadata(self) -> dict[str, Any]:
        """What the controller reported beside the text, such as a vote's tally."""
        return getattr(self.outputs[0], "metadata", None) or {}

    def abort(self) -> None:
        """Stop the work. Waiters get an `AbortedError`, unless the answer came first."""
        if (abort := self._abort) is not None:
            abort()

    def result(self, timeout: float | None = None) -> "ScaffoldingResult":
        """Wait for the answer. Raises whatever made the request fail."""
        self._block_on(self._end, timeout)
        return self._checked()

    async def aresult(self) -> "ScaffoldingResult":
        with self._abort_if_abandoned():
            await asyncio.wrap_future(self._end)
        return self._checked()

    def __await__(self) -> Generator[Any, None, "ScaffoldingResult"]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator["ScaffoldingResult"]:
        with self._abort_if_abandoned():
            change = self._change
            while True:
                self._block_on(change, None)
                change = self._change
                if self.finished:
                    break
                yield self
        yield self._checked()

    async def __aiter__(self) -> AsyncIterator["ScaffoldingResult"]:
        with self._abort_if_abandoned():
            change = self._change
            while True:
                await asyncio.wrap_future(change)
                change = self._change
                if self.finished:
                    break
                yield self
        yield self._checked()

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        return notebook_frame(result_page(self))

    def __getstate__(self) -> dict[str, Any]:
        if not self.finished:
            raise TypeError("only a finished ScaffoldingResult can be pickled or copied")
        live = ("_abort", "_thread", "_end", "_change")
        return {name: value for name, value in vars(self).items() if name not in live}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases kept no trace.
        self.trace = Trace.empty()
        vars(self).update(state, _thread=None, _end=_signal(), _change=_signal())
        self._finish(self._error)

    def _publish(self, output: ScaffoldingOutput) -> None:
        self.outputs = [output]
        change, self._change = self._change, _signal()
        change.set_result(None)

    def _finish(self, error: BaseException | None) -> None:
        self._error = error
        # A result that is kept must not keep its runtime alive.
        self._abort = None
        self._end.set_result(None)
        self._change.set_result(None)

    def _checked(self) -> "ScaffoldingResult":
        if self._error is not None:
            raise self._error
        return self

    def _block_on(self, signal: "Future[None]", timeout: float | None) -> None:
        if self._thread is threading.current_thread() and not signal.done():
            raise RuntimeError("blocking on ScaffoldingLlm's own loop would never end: use await")
        with self._abort_if_abandoned():
            wait_for(signal, timeout)
        if not signal.done():
            raise TimeoutError(f"the request did not finish within {timeout} seconds")

    @contextmanager
    def _abort_if_abandoned(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise


def answer_in(result: ScaffoldingResult) -> ScaffoldingOutput:
    """The output of a finished request. A model's empty reply is one; no reply at all is not."""
    output = result.outputs[0]
    if not (output.text or output.token_ids or output.finish_reason or "answer" in result.metadata):
        raise TaskError("the controller left no answer: process() must set tasks[0].output_str")
    return output


def result_page(result: ScaffoldingResult, question: str = "") -> str:
    """The HTML of a request, whether it succeeded or not."""
    trace, split = result.trace.to_dict(), split_output(result.outputs[0])
    metadata = trace["metadata"] if isinstance(trace.get("metadata"), dict) else {}
    shown = {
        "index": 0,
        "question": question,
        "text": split.text,
        "thinking": split.reply_start,
        "answer": metadata.get("answer"),
        "metadata": metadata,
        "samples": [each for each in samples_in(trace) if "answer" in each],
        "trace": trace,
    }
    for name, count in zip(("tokens", "prefill_tokens", "cached_tokens"), TOTALS, strict=True):
        shown[name] = total_in(trace, count) if trace["tasks"] else None
    controller = trace["branches"][0].get("controller") if trace["branches"] else None
    return page_html([{"name": controller or "Request", "results": [shown]}])


def _signal() -> "Future[None]":
    """An event that both threads and event loops can wait for."""
    signal: Future[None] = Future()
    # A running future cannot be cancelled, so one waiter who leaves does not affect the others.
    signal.set_running_or_notify_cancel()
    return signal
