"""Scorers that need no model: the tests that a question shows, and the user's own function."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from scaffold_cpu.answers import (
    PASSED,
    examples_in,
    first_failure,
    program_in,
    require_monty,
    run_program,
    run_tests,
)

from ..runtime.controller import InThread, Steps
from ..runtime.tracing.notes import note
from ..tasks.prompts import conversation_behind
from ..tasks.task import split_output
from .native_reward import NativeRewardController

# A changed input may be one on which a right program never ends.
_VARIANT_SECONDS = 0.25


class ExamplesController(NativeRewardController):
    """Scores a program by the share of its question's examples that it passes.

    Those that pass the most are grouped by their outputs on inputs like the examples', and each
    gains its group's share of the samples. A sample's first failure is noted in the trace.
    """

    def __init__(self) -> None:
        super().__init__()
        require_monty()

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        self.scores = None
        questions = [conversation_behind(task, "the scorer tests").question for task in tasks]
        replies = [split_output(task).reply for task in tasks]
        failures: list[str] = []
        yield InThread(lambda: failures.extend(self._run(questions, replies)))
        for task, failure in zip(tasks, failures, strict=False):
            note(failure, task=task)

    def _run(self, questions: list[str], replies: list[str]) -> list[str]:
        programs = list(map(program_in, replies, questions))
        examples = list(map(examples_in, questions))
        if not all(each.tests for each in examples):
            warnings.warn("a question shows no tests, so its samples go unchecked", stacklevel=1)
        # With no tests, a program must at least load.
        runs = [run_tests(p, e.tests or ("",)) for p, e in zip(programs, examples, strict=True)]
        shares = [sum(each.status == PASSED for each in run) / len(run) for run in runs]
        groups: dict[int, object] = {}
        for at, program in enumerate(programs):
            if program and shares[at] == max(shares) > 0:
                calls = tuple(f"repr({call})" for call in examples[at].calls)
                outputs = run_program(program, calls, _VARIANT_SECONDS)
                groups[at] = questions[at], *(o.status == PASSED and o.detail for o in outputs)
        sizes = Counter(groups.values())
        self.scores = [
            share + sizes[groups.get(at)] / len(shares) for at, share in enumerate(shares)
        ]
        return [f"{it.status}: {it.detail}" if it else "" for it in map(first_failure, runs)]


class FunctionController(NativeRewardController):
    """Scores by `function(row, text)`, which is called by one thread at a time."""

    _shared = ("function", "_lock")

    def __init__(self, function: Callable[[dict[str, Any], str], Any]) -> None:
        super().__init__()
        self.function, self._lock = function, threading.Lock()

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        self.scores = None
        yield InThread(lambda: setattr(self, "scores", list(map(self._score, tasks))))

    def _score(self, task: Any) -> float:
        conversation = conversation_behind(task, "a scorer of your own")
        row = {"question": conversation.question, **conversation.row}
        with self._lock:
            score = self.function(row, split_output(task).reply)
        if not isinstance(score, Real | np.bool_) or score != score:
            raise ValueError(f"the scorer gave {score!r:.60}: it must give a number")
        return float(score)
