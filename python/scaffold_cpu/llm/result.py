"""The handle of one request."""

import math
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scaffold_cpu._native import RequestError, refuse_forked_child
from scaffold_cpu.records import (
    CompletionOutput,
    GenerationStep,
    SamplingParams,
    States,
    error_of,
    no_states,
    with_state,
)
from scaffold_cpu.text import ReplyParser

from .router import Mailbox, Router


class GenerationResult:
    """A request in flight, and then its answer. `LLM` makes these.

    Steps queue up behind the handle and enter `outputs` only on the caller's own thread, so
    nothing changes under a reader. A stream takes them in as it is iterated; any other result
    does whenever it is looked at. Dropping an unfinished result aborts its request.
    """

    # These defaults complete a pickle, which is of a finished result.
    request_id = -1
    _mailbox: Mailbox | None = None
    _parsers: list[ReplyParser] | None = None
    _streaming = False
    _context_logits: NDArray[np.float32] | None = None
    _hidden_states: States | None = None
    _cached_tokens = 0
    _error: str | None = None
    _error_kind: str | None = None
    _error_code: str | None = None

    def __init__(
        self,
        router: Router,
        mailbox: Mailbox,
        prompt_token_ids: list[int],
        params: SamplingParams,
        *,
        echoed_text: str,
        streaming: bool,
    ) -> None:
        self.request_id, self.prompt_token_ids = mailbox.request.id, prompt_token_ids
        # The router is held so that the engine lives as long as the request.
        self._router: Router | None = router
        self._mailbox, self._lock = mailbox, threading.Lock()
        self._streaming, self._echoed_text = streaming, echoed_text
        echoed = [] if params.exclude_input_from_output else prompt_token_ids
        self._last_changed: list[int] = []
        self._outputs = [
            CompletionOutput(
                index,
                token_ids=list(echoed),
                logprobs=None if params.logprobs is None else [],
                hidden_states=no_states(mailbox.request.hidden_layers, router.info),
            )
            for index in range(mailbox.request.n)
        ]

    @property
    def outputs(self) -> list[CompletionOutput]:
        """The `n` samples, as far as they have come."""
        self._refresh()
        return self._outputs

    @property
    def context_logits(self) -> NDArray[np.float32] | None:
        """One row per prompt token, if `return_context_logits` was set."""
        self._refresh()
        return self._context_logits

    @property
    def hidden_states(self) -> States | None:
        """The prompt's, if `hidden_layers` was set: (tokens, layers, hidden size)."""
        self._refresh()
        return self._hidden_states

    @property
    def cached_tokens(self) -> int:
        """How many prompt tokens were reused instead of computed."""
        self._refresh()
        return self._cached_tokens

    @property
    def finished(self) -> bool:
        """Whether `outputs` is final."""
        self._refresh()
        return self._mailbox is None

    def result(self, timeout: float | None = None) -> "GenerationResult":
        """Block until the end. A `TimeoutError` leaves the request running; Ctrl-C aborts it."""
        if not self._take_blocking(math.inf, math.inf if timeout is None else timeout):
            raise TimeoutError(f"the request did not finish within {timeout} seconds")
        return self

    async def aresult(self) -> "GenerationResult":
        """Wait until the end, as `await result` does. Cancelling the wait aborts the request."""
        with self._aborting_if_interrupted():
            await self._take_async(math.inf)
        return self

    async def advance(self, num_tokens: int = 1) -> "GenerationResult":
        """Add exactly `num_tokens` tokens to a stream's `outputs`, or fewer if it ends first.

        0 adds whatever has arrived, without waiting. Cancelling this wait loses nothing and
        leaves the request running.
        """
        self._require_stream()
        if num_tokens < 0:
            raise RequestError(f"num_tokens must not be negative, got {num_tokens}")
        if num_tokens == 0:
            self._take(math.inf)
            self._raise_if_failed()
        else:
            await self._take_async(num_tokens)
        return self

    def abort(self) -> None:
        """Stop generating. Unfinished samples keep their tokens and end as `"cancelled"`."""
        if (mailbox := self._mailbox) is not None:
            mailbox.cancel()

    def close(self) -> None:
        """Abort, under the name that `contextlib.closing` calls."""
        self.abort()

    async def aclose(self) -> None:
        """Abort, under the name that `contextlib.aclosing` calls."""
        self.abort()

    def __await__(self) -> Generator[Any, None, "GenerationResult"]:
        return self.aresult().__await__()

    def __iter__(self) -> "GenerationResult":
        self._require_stream()
        return self

    def __aiter__(self) -> "GenerationResult":
        self._require_stream()
        return self

    def __next__(self) -> "GenerationResult":
        if self._stream_is_over():
            raise StopIteration
        self._take_blocking(1, math.inf)
        return self

    async def __anext__(self) -> "GenerationResult":
        if self._stream_is_over():
            raise StopAsyncIteration
        with self._aborting_if_interrupted():
            await self._take_async(1)
        return self

    def __getstate__(self) -> dict[str, Any]:
        if not self.finished:
            raise TypeError("an unfinished result cannot be pickled or copied: wait for it first")
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_parsers", "_router")}

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(request_id={self.request_id}, "
            f"outputs={self._outputs!r}, finished={self._mailbox is None})"
        )

    def _read_as_chat(self, new_parser: Callable[[], ReplyParser]) -> None:
        """Call before anything has looked at the result."""
        self._parsers = [new_parser() for _ in self._outputs]

    def _require_stream(self) -> None:
        if not self._streaming:
            raise TypeError("only a result made with streaming=True can be read step by step")

    def _stream_is_over(self) -> bool:
        self._require_stream()
        self._raise_if_failed()
        return self._mailbox is None

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise error_of(self._error, self._error_kind, self._error_code)

    @contextmanager
    def _aborting_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _live_mailbox(self) -> Mailbox | None:
        if (mailbox := self._mailbox) is not None:
            refuse_forked_child()
        return mailbox

    def _take_blocking(self, count: float, timeout: float) -> bool:
        with self._aborting_if_interrupted():
            if (mailbox := self._live_mailbox()) and not mailbox.wait(count, timeout):
                return False
            self._take(count)
        self._raise_if_failed()
        return True

    async def _take_async(self, count: float) -> None:
        if mailbox := self._live_mailbox():
            await mailbox.wait_async(count)
        self._take(count)
        self._raise_if_failed()

    def _refresh(self) -> None:
        if not self._streaming:
            self._take(math.inf)

    def _take(self, limit: float) -> None:
        """Move up to `limit` queued steps into `outputs`."""
        if (mailbox := self._live_mailbox()) is None:
            return
        with self._lock:
            steps = mailbox.take(limit)
            # Merely looking at a result again must not wipe `text_diff`.
            if steps or self._streaming:
                self._absorb(steps)
            if mailbox.exhausted:
                if step := mailbox.failure:
                    self._error, self._error_kind = step.error, step.error_kind
                    self._error_code = step.error_code
                self._mailbox = self._router = None

    def _absorb(self, steps: list[GenerationStep]) -> None:
        lead, self._echoed_text = self._echoed_text, ""
        # Only samples that have news, or whose `text_diff` is now old: there may be a thousand.
        stale = range(len(self._outputs)) if lead else self._last_changed
        by_sample: dict[int, list[GenerationStep]] = {index: [] for index in stale}
        for step in steps:
            by_sample.setdefault(step.index, []).append(step)
            if step.cached_tokens is not None:
                self._cached_tokens = step.cached_tokens
            if step.context_logits is not None:
                self._context_logits = step.context_logits
            if step.prompt_hidden_states is not None:
                self._hidden_states = step.prompt_hidden_states
            if step.prompt_logprobs is not None:
                for output in self._outputs:
                    output.prompt_logprobs = step.prompt_logprobs
        self._last_changed = [index for index, own in by_sample.items() if own or lead]
        for index, own_steps in by_sample.items():
            parser = self._parsers[index] if self._parsers else None
            extend_output(self._outputs[index], own_steps, parser, lead)


def extend_output(
    output: CompletionOutput,
    steps: list[GenerationStep],
    parser: ReplyParser | None,
    lead: str = "",
) -> None:
    """Take in a sample's next steps, after the text `lead`. A chat's pass through its parser."""
    pieces, thoughts = [lead], []
    for step in steps:
        token_ids = [] if step.token_id is None else [step.token_id]
        output.token_ids += token_ids
        output.cumulative_logprob += step.log_prob or 0.0
        if token_ids and output.logprobs is not None:
            output.logprobs.append(step.top_logprobs or {})
        output.hidden_states = with_state(output.hidden_states, step)
        output.finish_reason, output.stop_reason = step.finish_reason, step.stop_reason
        if parser is None:
            pieces.append(step.text)
            continue
        calls = len(parser.tool_calls)
        pieces.append(parser.feed(step.text, token_ids, final=step.is_final))
        thoughts.append(parser.new_reasoning)
        output.tool_calls += parser.tool_calls[calls:]
        output.reasoning_tokens = parser.reasoning_tokens
        if step.finish_reason == "stop" and parser.tool_calls:
            output.finish_reason = "tool_calls"
    output.text_diff = "".join(pieces)
    # CPython appends in place to a string that nothing else holds, and otherwise copies it all.
    text, reasoning = output.text, output.reasoning_content or ""
    output.text, output.reasoning_content = "", None
    text += output.text_diff
    reasoning += "".join(thoughts)
    output.text, output.reasoning_content = text, reasoning or None
