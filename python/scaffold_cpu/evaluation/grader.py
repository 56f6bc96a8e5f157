"""How a run finds answers and judges them: by our rules, or by the user's functions."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from scaffold_cpu.answers import (
    KINDS,
    PASSED,
    CodeExtractor,
    Comparer,
    MathVerify,
    first_failure,
    has_math_verify,
    is_accepted,
    kind_of,
    program_in,
    require_monty,
    run_tests,
    spelt_json,
)
from scaffold_cpu.scaffolding import UsersFunction, source_digest, users_function
from scaffold_cpu.text import Split

from .problems import Problem

_log = logging.getLogger(__name__)

GRADER_NAMES = ("auto", *KINDS)


class Verdict(NamedTuple):
    answer: str
    correct: bool
    failure: str | None = None
    """The test that a program failed, and how."""


class Grader:
    """Threads may share it. A user's grader is called by one at a time."""

    def __init__(
        self,
        problems: Sequence[Problem],
        grader: UsersFunction = "auto",
        extractor: UsersFunction | None = None,
        *,
        marks_answers: bool = False,
    ) -> None:
        self._lock, self._function, extract = threading.Lock(), None, None
        self._kind = "number" if grader == "expression" else str(grader)
        self.settings: dict[str, Any] = {"grader": self._kind, "grader_source": None}
        """Results from before and after an edit of a user's function must not be mixed."""
        if not is_built_in(grader):
            self._kind, self._function = (
                "auto",
                self._load(grader, "grader", ("row", "text"), GRADER_NAMES),
            )
        if extractor is not None:
            extract = self._load(extractor, "extractor", ("text",))
        self.warns_of_votes = False
        self._math_verify = MathVerify(warn_if_missing=True)
        self.same_answer = Comparer(self._math_verify, as_words=self._kind == "word")
        kinds = {each.asked: self.kind(each) for each in problems if each.answer}
        if any(each.tests for each in problems):
            require_monty()
        self.extractor = CodeExtractor(kinds, marks_answers, extract)

    def kind(self, problem: Problem) -> str:
        if problem.tests:
            return "code"
        if self._kind != "auto" or not problem.answer:
            return self._kind
        return kind_of(problem.references[0], problem.asked)

    def grade(self, problem: Problem, text: Split) -> Verdict:
        if text.unfinished:
            return Verdict("", False)
        if problem.tests:
            code = self.extractor.function(text.reply) if self.extractor.function else text.reply
            failure = first_failure(run_tests(program_in(code or "", problem.asked), problem.tests))
            if not failure and not first_failure(run_tests("", problem.tests)):
                raise ValueError("its tests pass with no program at all, so they check nothing")
            return (
                Verdict(failure.status, False, failure.detail) if failure else Verdict(PASSED, True)
            )
        answer = self.extractor.find(text.reply, problem.asked)
        if self._function:
            with self._lock:
                return self._users_verdict(self._function(dict(problem.row), text.reply), answer)
        # A reply in JSON is held against the whole reference, even if that is a list of strings.
        is_json = self._kind == "json" or spelt_json(answer) and spelt_json(problem.answer)
        references = [problem.answer] if is_json else problem.references
        return Verdict(
            str(answer), is_accepted(answer, references, problem.asked, self.same_answer)
        )

    def digest(self, problem: Problem) -> str:
        """Of what decides a verdict, beyond the settings and the problem's fingerprint."""
        row = dict(problem.row) if self._function else None
        parts = [problem.references, self.kind(problem), row, has_math_verify(), *problem.tests]
        return source_digest(json.dumps(parts, default=str, skipkeys=True).encode())

    def close(self) -> None:
        self._math_verify.close()

    def _load(self, given: UsersFunction, role: str, *how: Any) -> Callable[..., Any]:
        function, settings = users_function(given, role, *how)
        self.settings |= settings
        return function

    def _users_verdict(self, outcome: Any, answer: Any) -> Verdict:
        correct = outcome
        if isinstance(outcome, tuple) and len(outcome) == 2:
            answer, correct = outcome
            if self.warns_of_votes and not self.extractor.function:
                self.warns_of_votes = False
                _log.warning("the vote does not use the grader's answers: give it an --extractor")
        if correct not in (True, False):
            raise ValueError(
                f"the grader {self.settings['grader']} gave {outcome!r:.60}: "
                "it must give True or False, or (answer, True or False)"
            )
        return Verdict("" if answer is None else str(answer), bool(correct))


def is_built_in(grader: UsersFunction) -> bool:
    return grader in (*GRADER_NAMES, "expression")
