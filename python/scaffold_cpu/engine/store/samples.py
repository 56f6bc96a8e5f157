"""Who reads which sample, and what the engine must do for them. No threads, and no file."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from scaffold_cpu._native import EngineError, Request
from scaffold_cpu.records import GenerationStep, PromptReport

from ..protocol import final_step
from .record import CACHE_FULL, RepeatableRequest, SampleRecord


@dataclass(eq=False)
class SharedSample:
    """However many requests ask for a sample at once, it is computed once."""

    key: bytes
    record: SampleRecord
    computing: Request | None = None
    """The inner engine's request for the rest of it."""
    is_cancelled: bool = False
    """Whether that request is."""
    failure: GenerationStep | None = None
    lacks_states: bool = False
    """It came from the file, so its hidden states are computed before anybody reads it."""
    prompt_states: int = 0
    """How many of those are the prompt's."""
    saving: bool = False
    """Nobody hears of its end until that is stored, so a kill cannot lose a finished sample."""
    cursors: dict["Cursor", None] = field(default_factory=dict)
    fresh: set[int] = field(default_factory=set)
    """The positions that were generated, and that nobody has read yet. The rest are replays."""

    def next_request(self, repeatable: RepeatableRequest, index: int) -> Request:
        """For what it lacks. From now on, it counts as being computed."""
        if self.lacks_states:
            self.computing, self.prompt_states = repeatable.states(index, self.record)
        else:
            self.computing = repeatable.rest(index, self.record)
        return self.computing

    def absorb(self, step: GenerationStep) -> bool:
        """Take in a computed step, and say whether the record should now be stored."""
        record = self.record
        if self.lacks_states:
            if step.prompt_hidden_states is not None:
                record.add_states(step.prompt_hidden_states, self.prompt_states)
                self.lacks_states = False
            elif step.error is not None and not self.is_cancelled:
                self.failure = step
            self.computing, self.is_cancelled = None, False
            return False
        if step.cached_tokens is not None:
            report = PromptReport.of(step)
            record.report, step = record.report or report, replace(step, **PromptReport()._asdict())
        if step.token_id is not None:
            self.fresh.add(len(record.steps))
        if not step.is_final:
            record.steps.append(step)
            record.ending = None
            return False
        was_cancelled, self.computing, self.is_cancelled = self.is_cancelled, None, False
        if step.error is not None:
            if was_cancelled:  # The engine shut down before our cancel arrived.
                return record.report is not None and step.error_kind == "engine"
            self.failure = step
            return False
        if step.finish_reason == "stop" or step.token_id is not None:
            record.ending = step
        return (step.finish_reason, step.stop_reason) != ("length", CACHE_FULL)


@dataclass(eq=False)
class Replay:
    """A repeatable request that is being served."""

    repeatable: RepeatableRequest
    wanted: float
    """How many steps its caller has asked for. It gets no more, so timing decides nothing."""
    runs_ahead: bool
    """The store fell short, so the engine computes without waiting for the caller."""
    cancelled: bool = False
    begun: bool = False
    """The first step, which tells of the prompt, is out."""
    cursors: dict["Cursor", None] = field(default_factory=dict)

    @property
    def id(self) -> int:
        return self.repeatable.request.id


@dataclass(eq=False)
class Cursor:
    """One request's place in one sample."""

    replay: Replay
    index: int
    sample: SharedSample
    position: int = 0
    last: GenerationStep | None = None
    """While it is being cut short: its last step, but for the text that is held back."""


class SampleTable:
    """Turns records into steps. `start` and `stop` reach the inner engine, and never call back."""

    def __init__(self, start: Callable[[Request], None], stop: Callable[[int], None]) -> None:
        self._start, self._stop = start, stop
        self.active: dict[bytes, SharedSample] = {}
        self.replays: dict[int, Replay] = {}
        self.owners: dict[int, SharedSample | Cursor] = {}
        """For each of our requests to the inner engine, what it computes or cuts short."""
        self.steps: list[GenerationStep] = []
        self.unfinished = self.replayed_tokens = 0

    def add(self, replay: Replay, samples: list[SharedSample]) -> None:
        self.replays[replay.id] = replay
        self.unfinished += len(samples)
        for index, sample in enumerate(samples):
            cursor = Cursor(replay, index, self._activate(sample))
            replay.cursors[cursor] = cursor.sample.cursors[cursor] = None
        self.serve_replay(replay)

    def serve_replay(self, replay: Replay) -> None:
        for cursor in list(replay.cursors):
            self._serve(cursor)

    def serve_sample(self, sample: SharedSample) -> None:
        for cursor in list(sample.cursors):
            self._serve(cursor)
        self._release(sample)

    def stop_computing(self, sample: SharedSample) -> None:
        if sample.computing is not None and not sample.is_cancelled:
            sample.is_cancelled = True
            self._stop(sample.computing.id)

    def finish_cut(self, cursor: Cursor, step: GenerationStep) -> None:
        """`step` has the text that was held back, and says why the sample ends."""
        last = cursor.last
        assert last is not None
        if step.error is None or last.token_id is None:
            thinking = len(last.text) + step.thinking if step.thinking else last.thinking
            last = replace(
                last, text=last.text + step.text, thinking=thinking, in_thinking=step.in_thinking
            )
            reasons: dict[str, Any] = {
                "finish_reason": step.finish_reason,
                "stop_reason": step.stop_reason,
            }
            step = last if last.is_final else replace(last, is_final=True, **reasons)
        self._finish(cursor, step)

    def fail_all(self, cause: str) -> None:
        for replay in list(self.replays.values()):
            # What was computed can still be read, as it could without a store.
            replay.wanted = math.inf
            self.serve_replay(replay)
            for cursor in list(replay.cursors):
                self._finish(cursor, final_step(replay.id, cursor.index, EngineError(cause)))

    def _activate(self, found: SharedSample) -> SharedSample:
        """Since it was looked up, it may have failed, or another thread may have started it."""
        usable = SharedSample(found.key, SampleRecord()) if found.failure else found
        if (sample := self.active.setdefault(found.key, usable)) is not found:
            self.stop_computing(found)
        return sample

    def _serve(self, cursor: Cursor) -> None:
        replay, sample = cursor.replay, cursor.sample
        repeatable, record = replay.repeatable, sample.record
        if sample.saving or cursor.last is not None or cursor not in replay.cursors:
            return
        if replay.cancelled:
            if cursor.position:
                return self._cut(cursor, final_step(replay.id, cursor.index), cursor.position)
            return self._finish(cursor, final_step(replay.id, cursor.index))
        if cursor.index and not replay.begun:
            return
        if sample.lacks_states:
            return self._wait_for_engine(cursor)
        end = min(len(record.steps), repeatable.budget - 1, replay.wanted)
        while cursor.position < end:
            self._emit(cursor, record.steps[cursor.position])
        if cursor.position >= replay.wanted:
            return
        if repeatable.budget == 0 and record.report is not None:
            self._finish(cursor, replace(final_step(replay.id, 0), finish_reason="length"))
        elif cursor.position < len(record.steps):
            self._cut(cursor, record.steps[cursor.position], repeatable.budget)
        elif record.ending is not None and repeatable.ends_with(record.ending, cursor.position):
            self._finish(cursor, record.ending)
        else:
            self._wait_for_engine(cursor)

    def _wait_for_engine(self, cursor: Cursor) -> None:
        replay, sample = cursor.replay, cursor.sample
        if sample.failure is not None:
            return self._finish(cursor, sample.failure)
        replay.runs_ahead = True
        if sample.computing is None:
            self._order(sample.next_request(replay.repeatable, cursor.index), sample)

    def _cut(self, cursor: Cursor, last: GenerationStep, length: int) -> None:
        cursor.last = last
        self._leave(cursor)
        self._order(cursor.replay.repeatable.cut(cursor.sample.record, length), cursor)

    def _order(self, request: Request, owner: SharedSample | Cursor) -> None:
        self.owners[request.id] = owner
        self._start(request)

    def _finish(self, cursor: Cursor, ending: GenerationStep) -> None:
        replay = cursor.replay
        if cursor not in replay.cursors:
            return
        del replay.cursors[cursor]
        self.unfinished -= 1
        if not replay.cursors:
            del self.replays[replay.id]
        self._leave(cursor)
        self._emit(cursor, ending)

    def _leave(self, cursor: Cursor) -> None:
        cursor.sample.cursors.pop(cursor, None)
        self._release(cursor.sample)

    def _release(self, sample: SharedSample) -> None:
        """Stop or forget a sample that nobody needs. One that is still being submitted stays."""
        if self.active.get(sample.key) is not sample:
            return
        if sample.computing is None:
            if sample.failure or not (sample.cursors or sample.saving):
                del self.active[sample.key]
        elif not any(cursor.replay.runs_ahead for cursor in sample.cursors):
            self.stop_computing(sample)

    def _emit(self, cursor: Cursor, step: GenerationStep) -> None:
        replay, sample = cursor.replay, cursor.sample
        # Copies, since each caller may write to its own scores, logits and states.
        own: dict[str, Any] = {
            name: copy.copy(getattr(step, name)) for name in ("top_logprobs", "hidden_state")
        }
        if not replay.begun and sample.record.report and step.finish_reason != "cancelled":
            cached, scores, logits, states = sample.record.report
            scores = scores and list(map(dict, scores))
            own |= PromptReport(cached, scores, copy.copy(logits), copy.copy(states))._asdict()
        self.steps.append(replace(step, request_id=replay.id, index=cursor.index, **own))
        if cursor.position in sample.fresh:
            sample.fresh.remove(cursor.position)
        else:
            self.replayed_tokens += step.token_id is not None
        cursor.position += 1
        if not replay.begun:
            replay.begun = True
            for other in list(replay.cursors):
                if other is not cursor:
                    self._serve(other)
