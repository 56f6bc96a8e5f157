"""Hands an engine's steps to the mailboxes of their requests, on any thread or event loop."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from scaffold_cpu._native import EngineError, Request, RequestError, refuse_forked_child
from scaffold_cpu.engine import Engine, LoadedModel, final_step, make_request, wait_in_slices
from scaffold_cpu.records import GenerationStep, SamplingParams, error_of
from scaffold_cpu.text import encode_prompt

# A reader with a backlog never has to wait, and would keep its event loop from everything else.
_WAITS_IN_ONE_TURN = 16
_JOIN_SECONDS = 5.0


class Router:
    """Keeps an engine running for as long as an `LLM` or an unfinished result refers to it."""

    def __init__(self, model: LoadedModel) -> None:
        refuse_forked_child()
        self.engine, self.tokenizer, self.options, _ = model
        self.info = self.engine.model_info()
        # Weak, so that a request is cancelled when its reader drops the mailbox.
        self._mailboxes: WeakValueDictionary[int, Mailbox] = WeakValueDictionary()
        # The thread never refers to the router, or the router could not be collected.
        thread = threading.Thread(
            target=_route,
            args=(self.engine, self._mailboxes),
            name="scaffold_cpu-reader",
            daemon=True,
        )
        thread.start()
        self.shutdown = partial(_stop, self.engine, thread)
        # Also runs at exit, so that a forgotten engine does not compute through finalisation.
        weakref.finalize(self, self.shutdown)

    def encode(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if isinstance(prompt, str):
            return encode_prompt(self.tokenizer, prompt, self.info.max_seq_len)
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            raise RequestError(
                f"a prompt must be a string or a list of token ids, not {type(prompt).__name__}"
            )
        return prompt

    def submit(
        self, prompts: Iterable[tuple[str | Sequence[int], SamplingParams]], *, streaming: bool
    ) -> list["Mailbox"]:
        """Start all or none. A stream may be given up, so a store serves it only as it is read."""
        # Before any lock is taken: a child inherits locks, but not the threads holding them.
        refuse_forked_child()
        requests = [
            make_request(
                self.tokenizer, self.info, self.encode(prompt), params, on_demand=streaming
            )
            for prompt, params in prompts
        ]
        mailboxes = [Mailbox(self.engine, request) for request in requests]
        self._mailboxes.update((mailbox.request.id, mailbox) for mailbox in mailboxes)
        try:
            self.engine.submit(requests)
        except BaseException:
            # Ctrl-C may have come just after they were queued.
            for mailbox in mailboxes:
                mailbox.cancel()
            raise
        return mailboxes

    def echo(self, mailbox: "Mailbox", params: SamplingParams) -> str:
        """The text that is to stand before the request's output."""
        if params.exclude_input_from_output:
            return ""
        skip = params.skip_special_tokens is not False
        return self.tokenizer.decode(mailbox.request.prompt, skip_special_tokens=skip)


class Mailbox:
    """One request's steps. Waiting takes nothing out, so a wait that is cancelled loses nothing.

    A waiter says how many steps it wants (`math.inf` for all) and is woken only then.
    """

    def __init__(self, engine: Engine, request: Request) -> None:
        self.request = request
        self.cancel = weakref.finalize(self, _cancel, engine, request.id)
        # At exit a waiter must get the shutdown's error, not a short answer.
        self.cancel.atexit = False
        self.closed = False
        """No more steps will come."""
        self.failure: GenerationStep | None = None
        self._engine = engine
        self._unfinished = request.n
        self._taken = self._needless_waits = 0
        self._steps: deque[GenerationStep] = deque()
        self._waiters: dict[Callable[[], None], float] = {}
        self._lock = threading.Lock()

    @property
    def exhausted(self) -> bool:
        return self.closed and not self._steps

    @property
    def backlog(self) -> int:
        return len(self._steps)

    def deliver(self, step: GenerationStep) -> None:
        with self._lock:
            if self.closed:
                return
            self._steps.append(step)
            self._unfinished -= step.is_final
            # One failed sample fails the request.
            self.failure = None if step.error is None else step
            self.closed = self._unfinished == 0 or self.failure is not None
            self._wake_satisfied()
        if self.failure is not None:
            self.cancel()
        elif self.closed:
            self.cancel.detach()

    def raise_if_failed(self) -> None:
        """Once every step has been taken."""
        if self.exhausted and (step := self.failure):
            raise error_of(step.error or "", step.error_kind, step.error_code)

    def take(self, limit: float) -> list[GenerationStep]:
        # A reader that polls never calls `wait`, so the store must be asked here too.
        self._ask_for(limit)
        with self._lock:
            count = int(min(limit, len(self._steps)))
            self._taken += count
            return [self._steps.popleft() for _ in range(count)]

    def wait(self, count: float, timeout: float) -> bool:
        """Block until `count` steps are queued or no more will come. False on timeout."""
        ready = threading.Event()
        with self._waking(ready.set, count):
            return self._has(count) or wait_in_slices(ready.wait, timeout)

    async def wait_async(self, count: float) -> None:
        if self._has(count):
            self._needless_waits += 1
            if self._needless_waits % _WAITS_IN_ONE_TURN == 0:
                await asyncio.sleep(0)
            return
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, and its waiter went with it.
                loop.call_soon_threadsafe(ready.set)

        with self._waking(wake, count):
            if not self._has(count):
                await ready.wait()

    def _has(self, count: float) -> bool:
        return self.closed or len(self._steps) >= count

    def _ask_for(self, count: float) -> None:
        if not self._has(count):
            self._engine.want(self.request.id, self._taken + count)

    @contextmanager
    def _waking(self, wake: Callable[[], None], count: float) -> Iterator[None]:
        # No lock here: the garbage collector can end an abandoned wait on a thread that holds it.
        self._waiters[wake] = count
        try:
            self._ask_for(count)
            yield
        finally:
            self._waiters.pop(wake, None)

    def _wake_satisfied(self) -> None:
        for wake, count in self._waiters.copy().items():
            if self._has(count):
                self._waiters.pop(wake, None)
                wake()


def _route(engine: Engine, mailboxes: "WeakValueDictionary[int, Mailbox]") -> None:
    try:
        while True:
            _deliver(engine.pull_tokens(None), mailboxes)
    except EngineError as error:
        cause = str(error)
    except BaseException as error:
        # Without this thread the engine is useless, and nobody may be left waiting.
        engine.shutdown()
        cause = f"the thread that reads the engine failed: {error!r}"
    with suppress(KeyError):
        while True:
            request_id, mailbox = mailboxes.popitem()
            mailbox.deliver(final_step(request_id, 0, EngineError(cause)))


def _deliver(steps: list[GenerationStep], mailboxes: "WeakValueDictionary[int, Mailbox]") -> None:
    # A function of its own, so that no mailbox stays referred to while the thread waits.
    for step in steps:
        if (mailbox := mailboxes.get(step.request_id)) is not None:
            mailbox.deliver(step)


def _cancel(engine: Engine, request_id: int) -> None:
    with suppress(EngineError):  # An engine that is gone has nothing left to cancel.
        engine.cancel(request_id)


def _stop(engine: Engine, thread: threading.Thread) -> None:
    engine.shutdown()
    if threading.current_thread() is not thread:
        thread.join(_JOIN_SECONDS)
