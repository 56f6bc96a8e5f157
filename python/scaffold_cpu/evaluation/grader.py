"""The grader of a run: one of the built-in kinds, or the user's function."""

import inspect
import json
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from scaffold_cpu.answers import KINDS, Extractor, MathVerify, Verdict, equal, grade
from scaffold_cpu.scaffolding import load_function, source_digest

from .columns import by_name, options_in, question_in

GRADER_NAMES = ("auto", *KINDS)
GradeFunction = Callable[[Mapping[str, Any], str], Any]


class Grader:
    """Threads may share it. A user's function is called by one at a time.

    That function gets the row and the reply, and gives whether it is right, or (answer, right).
    """

    def __init__(self, name: str | GradeFunction = "auto", *, marks_answers: bool = False) -> None:
        self._marks_answers = marks_answers
        self._math_verify = MathVerify(warn_if_missing=True)
        self._lock = threading.Lock()
        self._kind, self._digest = "auto", None
        self._function: GradeFunction | None = None
        if callable(name):
            inner = name.func if isinstance(name, partial) else name
            owner = inner if hasattr(inner, "__qualname__") else type(inner)
            self._name = f"{owner.__module__}:{owner.__qualname__}"
            self._function, self._digest = name, source_digest(_description(name, set()).encode())
        elif name in (*GRADER_NAMES, "expression"):
            self._name = self._kind = "number" if name == "expression" else name
        else:
            self._name = name
            self._function, self._digest = load_function(
                name, "grader", [*GRADER_NAMES, "module:function"]
            )
        if self._function:
            try:
                inspect.signature(self._function).bind({}, "")
            except TypeError as error:
                raise ValueError(
                    f"cannot call {self._name} as grader(row, text): {error}"
                ) from None

    @property
    def needs_reference(self) -> bool:
        """A user's function may grade by any columns, or by none."""
        return self._function is None

    def grade(
        self, row: Mapping[str, Any], reference: str, text: str, question: str = ""
    ) -> Verdict:
        """`text` is the reply, without the thinking. `question` is the whole problem."""
        if self._function:
            with self._lock:
                outcome = self._function(dict(row), text)
            return self._users_verdict(outcome, text, question)
        cells = by_name(row)
        return grade(
            reference,
            text,
            self._math_verify.equivalent,
            kind=self._kind,
            marks_answers=self._marks_answers,
            question=question or question_in(cells),
            options=options.texts if (options := options_in(cells)) else (),
        )

    @property
    def ballot(self) -> Extractor:
        """What a reply votes for. A vote never sees the reference."""
        return Extractor(self._kind, self._marks_answers)

    def same_answer(self, a: str, b: str) -> bool:
        return a == b or equal(a, b, self._math_verify.equivalent, as_words=self._kind == "word")

    def settings(self) -> dict[str, Any]:
        """Results from before and after an edit of a user's function must not be mixed."""
        return {"grader": self._name, "grader_source": self._digest}

    def close(self) -> None:
        self._math_verify.close()

    def _users_verdict(self, outcome: Any, text: str, question: str) -> Verdict:
        is_pair = isinstance(outcome, tuple) and len(outcome) == 2
        answer, correct = outcome if is_pair else (None, outcome)
        if correct not in (True, False):
            raise ValueError(
                f"the grader {self._name} gave {outcome!r:.60}: "
                "it must give True or False, or (answer, True or False)"
            )
        if not is_pair:
            answer = self.ballot.find(text, question)
        return Verdict("" if answer is None else str(answer), bool(correct))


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
