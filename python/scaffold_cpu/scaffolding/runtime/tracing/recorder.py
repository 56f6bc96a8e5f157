"""Takes down a request's branches, tasks and notes as they happen, on the runtime's loop."""

import asyncio
import time
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaffold_cpu.records import plain
from scaffold_cpu.text import Split

from ...tasks.task import is_open_stream, split_output
from .prefixes import SharedTexts
from .snapshots import (
    TOTALS,
    Ids,
    TokenCount,
    fingerprints,
    ids_of,
    input_of,
    logprobs_of,
    messages_of,
    said,
    text_of,
)

Ballot = tuple[Any, int]
current_branch: ContextVar[tuple["Recorder", "BranchSpan"] | None] = ContextVar(
    "current_branch", default=None
)


@dataclass(kw_only=True)
class Span:
    id: int
    start: float
    end: float | None = None
    status: str = "running"
    error: str | None = None

    def close(self, now: float, error: BaseException | None) -> None:
        self.end = now
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            self.status = "cancelled"
        elif error is not None:
            self.status, self.error = "failed", _describe(error)
        else:
            self.status = "done"


@dataclass(kw_only=True)
class BranchSpan(Span):
    parent: int | None
    path: tuple[int, ...]
    controller: str | None = None
    # How many calls of `process` are running in it, one inside another.
    depth: int = 0


@dataclass(kw_only=True)
class TaskSpan(Span):
    branch: int
    type: str
    worker: str | None
    # Its index among the request's prompts of text, or among those of token ids.
    prompt: int
    prompt_is_ids: bool
    # Kept only while there are ids to decode.
    tokenizer: Any = None
    yields: int = 0
    seed: int | None = None
    # It was given to a model to be judged, and wrote nothing.
    scoring: bool = False
    output: str | Ids = ""
    output_ids: Ids | None = None
    logprobs: list[float] | list[dict[str, float]] | None = None
    split: Split = Split("")
    finish_reason: str | None = None
    tokens: dict[str, int] = field(default_factory=dict)
    score: float | None = None
    pruned: bool = False
    # What it voted for, and the number of the group that agrees.
    ballot: Ballot | None = None


class SampleMark(NamedTuple):
    """One attempt at the request's answer."""

    span: TaskSpan | None
    """The task that wrote it, or its last step."""
    branch: tuple[int, ...]
    split: Split
    finish_reason: str | None
    tokens: int
    ballot: Ballot | None = None
    score: float | None = None
    is_winner: bool = False


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {plain(error)}"


class Recorder:
    def __init__(self, prompt: Any, seed: int | None) -> None:
        self._began = time.perf_counter()
        self.prompt, self.seed = prompt, seed
        self.controller: object = None
        """The request's own. `samples` are those that it has marked, if any."""
        self.samples: list[SampleMark] | None = None
        self.request = Span(id=0, start=0.0)
        self.output: SampleMark | None = None
        self.metadata: Any = None
        self.branches: list[BranchSpan] = []
        self.tasks: list[TaskSpan] = []
        self.notes: list[dict[str, Any]] = []
        self.texts: SharedTexts[str] = SharedTexts()
        self.id_lists: SharedTexts[Ids] = SharedTexts()
        self._streams: dict[int, _Use] = {}
        # Which span a task stands for: the object's last, or those that wrote the same text.
        self._last: dict[int, tuple[weakref.ref[Any], TaskSpan]] = {}
        self._by_text: dict[Hashable, list[TaskSpan]] = defaultdict(list)

    def now(self) -> float:
        return round(time.perf_counter() - self._began, 4)

    @contextmanager
    def branch(self, path: tuple[int, ...]) -> Iterator[None]:
        """Each branch must run in a context of its own."""
        recorder, outer = current_branch.get() or (None, None)
        parent = outer.id if outer and recorder is self else None
        span = BranchSpan(id=len(self.branches), start=self.now(), parent=parent, path=path)
        self.branches.append(span)
        current_branch.set((self, span))
        try:
            yield
        except BaseException as error:
            span.close(self.now(), error)
            raise
        span.close(self.now(), None)

    @contextmanager
    def task(self, task: Any) -> Iterator[TaskSpan | None]:
        """One yield. Of a stream's, only the first and the last look at its text."""
        use = self._streams.pop(id(task), None)
        if use is None and getattr(task, "end_flag", False) and self._last_span(task):
            yield None  # The stream has ended, so this yield does nothing.
            return
        use = use or self._open(task)
        use.span.yields += 1
        try:
            yield use.span
        except BaseException as error:
            use.error = use.error or error
            raise
        finally:
            if is_open_stream(task):
                self._streams[id(task)] = use
            else:
                self._close(use)

    def spans_of(self, task: Any) -> list[TaskSpan]:
        """The uses that wrote what `task` now holds. It may be a copy, or several steps joined."""
        last = self._last_span(task)
        if last and (last.end is None or last.output is getattr(task, "output_str", None)):
            return [last]
        known = (self._by_text.get(key) for key in fingerprints(task))
        return next(filter(None, known), [last] if last else [])

    def total(self, name: str) -> int:
        return sum(span.tokens.get(name, 0) for span in self.tasks)

    def finish(self, output: Any, error: BaseException | None) -> None:
        for use in self._streams.values():
            self._close(use)
        if error is None:
            if text_of(output, "text") is not None:
                reason, ids = text_of(output, "finish_reason"), ids_of(output, "token_ids") or ()
                self.output = SampleMark(None, (), split_output(output), reason, len(ids))
            self.metadata = plain(getattr(output, "metadata", None))
        self._streams, self._last, self._by_text = {}, {}, defaultdict(list)
        self.controller = None
        self.request.close(self.now(), error)

    def _last_span(self, task: Any) -> TaskSpan | None:
        reference, span = self._last.get(id(task), (None, None))
        return span if reference is not None and reference() is task else None

    def _open(self, task: Any) -> "_Use":
        prompt, tag = input_of(task), getattr(task, "worker_tag", None)
        current = current_branch.get()
        span = TaskSpan(
            id=len(self.tasks),
            start=self.now(),
            branch=current[1].id if current else 0,
            type=type(task).__name__,
            worker=None if tag is None else str(plain(tag)),
            prompt=self.texts.add(prompt) if isinstance(prompt, str) else self.id_lists.add(prompt),
            prompt_is_ids=not isinstance(prompt, str),
            seed=plain(getattr(task, "seed", None)),
        )
        use = _Use(task, span, self.spans_of(task) if text_of(task, "output_str") else [])
        self.tasks.append(span)
        self.remember(task, span)
        return use

    def _close(self, use: "_Use") -> None:
        use.read_task()
        span = use.span
        if span.scoring and use.earlier:
            # A later score for this task belongs to the span that wrote the judged text.
            self.remember(use.task, use.earlier[-1])
            if not span.prompt_is_ids:
                judged = "".join(self.texts.pieces(span.prompt)) + (use.text_before or "")
                span.prompt = self.texts.add(judged)
        elif span.output or span.output_ids:
            for key in fingerprints(use.task):
                self._by_text[key].append(span)
        if span.logprobs is None:
            span.output_ids = None
            if not span.prompt_is_ids and isinstance(span.output, str):
                span.tokenizer = None
        span.close(self.now(), use.error)
        if span.status == "done" and getattr(use.task, "cancel_flag", False):
            span.status = "cancelled"

    def remember(self, task: Any, span: TaskSpan) -> None:
        """From now on, what is said of `task` is said of `span`."""
        with suppress(TypeError):  # What was yielded is no task. The runtime will refuse it.
            self._last[id(task)] = weakref.ref(task), span


class _Use:
    """A task at work. What it held before tells this use's output from that of an earlier one."""

    def __init__(self, task: Any, span: TaskSpan, earlier: list[TaskSpan]) -> None:
        self.task, self.span, self.earlier = task, span, earlier
        self.error: BaseException | None = None
        self.text_before = text_of(task, "output_str")
        self._ids_before = getattr(task, "output_tokens", None)
        self._count = TokenCount(task)
        self._messages = len(messages_of(task) or ())

    def read_task(self) -> None:
        task, span = self.task, self.span
        text = text_of(task, "output_str")
        same_ids = getattr(task, "output_tokens", None) is self._ids_before
        unchanged = same_ids and text is self.text_before
        ids = None if unchanged else ids_of(task, "output_tokens")
        span.tokens = {name: self._count.added(name) for name in TOTALS}
        generated = span.tokens["generated_tokens"] = self._count.generated()
        # A server may count its tokens without listing them.
        received = 0 if unchanged and self.error else generated if ids is None else len(ids)
        if received < generated:
            span.tokens["discarded_tokens"] = generated - received
        if not generated and getattr(task, "context_logits", None) is not None:
            span.scoring = unchanged or not text
        if span.scoring or (unchanged and self.error is not None):
            return
        if (used_seed := getattr(task, "used_seed", None)) is not None:
            span.seed = plain(used_seed)
        span.finish_reason = text_of(task, "finish_reason")
        if replies := (messages_of(task) or [])[self._messages :]:
            span.output = said(replies[-1])
        else:
            span.output = text if text is not None else ids or text_of(task, "result_str") or ""
        span.split = span.split if text is None else split_output(task)
        span.output_ids, span.logprobs = ids, logprobs_of(task, ids)
