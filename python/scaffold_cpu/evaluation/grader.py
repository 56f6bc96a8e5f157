"""How a run finds answers and judges them: by our rules, or by the user's functions."""

import inspect
import json
import logging
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from scaffold_cpu.answers import (
    KINDS,
    Comparer,
    Extractor,
    MathVerify,
    has_math_verify,
    is_accepted,
    kind_of,
    spelt_json,
)
from scaffold_cpu.scaffolding import load_function, source_digest
from scaffold_cpu.text import Split

from .problems import Problem

_log = logging.getLogger(__name__)

GRADER_NAMES = ("auto", *KINDS)
UsersFunction = str | Callable[..., Any]


class Verdict(NamedTuple):
    answer: str
    correct: bool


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
            self._kind, self._function = "auto", self._load("grader", grader, "row", "text")
        if extractor is not None:
            extract = self._load("extractor", extractor, "text")
        self.warns_of_votes = False
        self._math_verify = MathVerify(warn_if_missing=True)
        self.same_answer = Comparer(self._math_verify, as_words=self._kind == "word")
        kinds = {each.asked: self.kind(each) for each in problems if each.answer}
        self.extractor = Extractor(kinds, marks_answers, extract)

    def kind(self, problem: Problem) -> str:
        if self._kind != "auto" or not problem.answer:
            return self._kind
        return kind_of(problem.references[0], problem.asked)

    def grade(self, problem: Problem, text: Split) -> Verdict:
        if text.unfinished:
            return Verdict("", False)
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
        parts = [problem.references, self.kind(problem), row, has_math_verify()]
        return source_digest(json.dumps(parts, default=str, skipkeys=True).encode())

    def close(self) -> None:
        self._math_verify.close()

    def _load(self, role: str, given: UsersFunction, *parameters: str) -> Callable[..., Any]:
        if callable(given):
            inner = given.func if isinstance(given, partial) else given
            owner = inner if hasattr(inner, "__qualname__") else type(inner)
            name = f"{owner.__module__}:{owner.__qualname__}"
            function, digest = given, source_digest(_description(given, set()).encode()) or None
        else:
            others = GRADER_NAMES if role == "grader" else ["file.py:function"]
            name, (function, digest) = (
                given,
                load_function(given, role, [*others, "module:function"]),
            )
        self.settings |= {role: name, f"{role}_source": digest}
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError as error:
            call = f"{role}({', '.join(parameters)})"
            raise ValueError(f"cannot call {name} as {call}: {error}") from None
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


def _description(value: Any, seen: set[int]) -> str:
    """A function's source, with the constants and the helpers of its module that it uses."""
    if isinstance(value, str | bytes | int | float | re.Pattern | None):
        return repr(value)
    if isinstance(value, tuple):
        return str([_description(each, seen) for each in value])
    if isinstance(value, partial):
        bound = json.dumps([value.args, value.keywords], default=lambda _: "", skipkeys=True)
        return _description(value.func, seen) + bound
    if not callable(value) or id(value) in seen:
        return ""  # Mutable values are left out: they may be logs or caches.
    seen.add(id(value))
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(value if hasattr(value, "__qualname__") else type(value))
    if not inspect.isfunction(value):
        return source
    codes, names = [value.__code__], set[str]()
    for code in codes:  # A comprehension has code of its own.
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    used = [value.__globals__.get(name) for name in sorted(names)]
    own = [
        each
        for each in used
        if not callable(each) or getattr(each, "__module__", None) == value.__module__
    ]
    closed = inspect.getclosurevars(value).nonlocals.values()
    return source + _description((*own, *closed, value.__defaults__), seen)
