"""The work behind a request, as a series of updates to its choices, and the bounds on it."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from scaffold_cpu import LLM, CompletionOutput, GenerationStep, SamplingParams
from scaffold_cpu.llm import extend_output
from scaffold_cpu.text import ReplyParser

from .settings import ServerSettings
from .wire import RETRY, ApiError

T = TypeVar("T")

# Enough threads that a few slow grammars delay nobody. Each takes much address space.
_COUNT = 4
# Tokenising this much takes a tenth of a second, and cannot be stopped when its client leaves.
_LARGE_BODY_BYTES = 128 << 10
# An exact count of cached tokens would let a client guess another's prompt, a token at a time.
_CACHE_GRAIN = 32


@dataclass
class Update(CompletionOutput):
    """What is new in one choice. Without streaming, that is all of it.

    Only a choice's first update has `prompt_logprobs`.
    """

    metadata: dict[str, Any] | None = None


@dataclass(kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Job(Protocol):
    is_incremental: bool
    """Whether a choice may have more than one update."""

    def updates(self) -> AsyncGenerator[Update, None]:
        """Each choice's last update, and no other, has a finish reason."""

    def usage(self) -> Usage:
        """The totals so far."""

    def backlog(self) -> int:
        """How many tokens have been generated, but not yet taken as updates."""

    def abort(self) -> None: ...


class EngineJob:
    """One request to the engine for each prompt. Choices are numbered by prompt, then by sample."""

    def __init__(
        self,
        llm: LLM,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        *,
        streaming: bool,
        new_parser: Callable[[], ReplyParser] | None = None,
    ) -> None:
        self.is_incremental = streaming
        self._mailboxes = llm.router.submit(
            [(each, params) for each in prompts], streaming=streaming
        )
        self.prompt_ids = [mailbox.request.prompt for mailbox in self._mailboxes]
        self._params, self._new_parser = params, new_parser
        # Of the requests and the choices that have begun.
        self._first_steps: dict[int, GenerationStep] = {}
        self._parsers: dict[int, ReplyParser | None] = {}
        self._completion_tokens = 0

    async def updates(self) -> AsyncGenerator[Update, None]:
        count = 1 if self.is_incremental else math.inf
        async with aclosing(self._arrivals(count)) as arrivals:
            async for number in arrivals:
                by_choice = defaultdict(list)
                for step in self._mailboxes[number].take(count):
                    self._first_steps.setdefault(number, step)
                    self._completion_tokens += step.token_id is not None
                    by_choice[number * self._params.n + step.index].append(step)
                self._mailboxes[number].raise_if_failed()
                for index, steps in by_choice.items():
                    yield self._update(index, steps)

    def usage(self) -> Usage:
        cached = (step.cached_tokens or 0 for step in self._first_steps.values())
        return Usage(
            prompt_tokens=sum(map(len, self.prompt_ids)),
            cached_tokens=sum(count - count % _CACHE_GRAIN for count in cached),
            completion_tokens=self._completion_tokens,
            reasoning_tokens=sum(each.reasoning_tokens for each in self._parsers.values() if each),
        )

    def backlog(self) -> int:
        return sum(mailbox.backlog for mailbox in self._mailboxes)

    def abort(self) -> None:
        for mailbox in self._mailboxes:
            mailbox.cancel()

    def _update(self, index: int, steps: list[GenerationStep]) -> Update:
        update = Update(index, logprobs=None if self._params.logprobs is None else [])
        if index not in self._parsers:
            self._parsers[index] = self._new_parser() if self._new_parser else None
            update.prompt_logprobs = self._first_steps[index // self._params.n].prompt_logprobs
        extend_output(update, steps, self._parsers[index])
        return update

    async def _arrivals(self, count: float) -> AsyncGenerator[int, None]:
        """The number of a mailbox, whenever it has `count` steps or its last ones."""
        if len(self._mailboxes) == 1:
            # The usual stream is spared a task for each token, on cores that the engine needs.
            while not self._mailboxes[0].exhausted:
                await self._mailboxes[0].wait_async(count)
                yield 0
            return
        waits = {
            asyncio.create_task(box.wait_async(count)): n for n, box in enumerate(self._mailboxes)
        }
        try:
            while waits:
                for wait in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[0]:
                    yield (number := waits.pop(wait))
                    if not (mailbox := self._mailboxes[number]).exhausted:
                        waits[asyncio.create_task(mailbox.wait_async(count))] = number
        finally:
            for wait in waits:
                wait.cancel()


class Admission:
    """Counts choices, since one request can ask for many. Used on the event loop only."""

    def __init__(self, settings: ServerSettings) -> None:
        self.choices = 0
        self._capacity = settings.max_queue
        # A request that could never be admitted must not be told to try again.
        self._most_at_once = min(settings.max_n, settings.max_queue)

    def check_size(self, choices: int, samples: int) -> None:
        if (size := choices * samples) > self._most_at_once:
            param = "samples" if samples > 1 else "n"
            factor = "samples" if samples > 1 else "the number of prompts"
            message = f"n times {factor} is {size}; the limit is {self._most_at_once}"
            raise ApiError(400, message, param=param)

    @contextmanager
    def admit(self, choices: int, samples: int = 1) -> Iterator[None]:
        """A choice that is the outcome of several `samples` counts as that many."""
        self.check_size(choices, samples)
        choices *= samples
        if self.choices + choices > self._capacity:
            raise ApiError(
                429,
                f"the queue is full: it holds {self.choices} of {self._capacity} choices",
                code="queue_full",
                headers=RETRY,
            )
        self.choices += choices
        try:
            yield
        finally:
            self.choices -= choices


class Threads(ThreadPoolExecutor):
    """A fixed number. `Admission` bounds what may wait for them."""

    def __init__(self) -> None:
        super().__init__(_COUNT, "scaffold_cpu-server")
        self._for_large = ThreadPoolExecutor(1, "scaffold_cpu-server-large")
        # Start every thread now: under load, there may be no memory left to start one.
        everyone = threading.Barrier(_COUNT + 2)
        try:
            for pool in [self] * _COUNT + [self._for_large]:
                pool.submit(everyone.wait)
            everyone.wait()
        except BaseException:
            everyone.abort()
            raise

    def submit_for(self, body: bytes, work: Callable[[], T]) -> Future[T]:
        """Large bodies take turns on a thread of their own, so they delay only each other."""
        return (self._for_large if len(body) > _LARGE_BODY_BYTES else self).submit(work)

    async def if_large(self, body: bytes, work: Callable[[bytes], T]) -> T:
        """Work on a large body must not hold the event loop. That on a small one saves the trip."""
        if len(body) <= _LARGE_BODY_BYTES:
            return work(body)
        return await asyncio.wrap_future(self._for_large.submit(work, body))

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(work))
