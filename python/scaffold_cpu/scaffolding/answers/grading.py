"""Whether a reply gives the reference answer."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from . import prose
from .compare import SameAnswer, equal, is_equation
from .extract import Extractor, marked_answer
from .spelling import read

KINDS = ("number", "letter", "word", "date", "json")
_KIND_OF_SORT = {"expression": "number", "time": "number"}


class Verdict(NamedTuple):
    answer: str
    """What was found in the reply."""
    correct: bool


def final_reference(reference: str) -> str:
    """The answer of a reference that is still a worked solution."""
    if read(reference).sort == "json":
        return reference
    return marked_answer(reference) or prose.stated(reference, numeric=False) or reference


def kind_of(reference: str) -> str:
    sort = read(reference).sort
    return _KIND_OF_SORT.get(sort, sort)


def grade(
    reference: str,
    reply: str,
    same_latex: SameAnswer,
    *,
    kind: str = "auto",
    marks_answers: bool = False,
    question: str = "",
    options: Sequence[str] = (),
) -> Verdict:
    """`options` are those of a multiple-choice problem, whose reference is a letter."""
    reference = final_reference(reference)
    extractor = Extractor(kind_of(reference) if kind == "auto" else kind, marks_answers)
    answer = extractor.find(reply, question)
    if kind == "word":
        return Verdict(answer, equal(reference, answer, same_latex, as_words=True))
    if options and read(reference).sort == "letter":
        answer = _letter_of(answer, options, same_latex)
    value = answer if is_equation(read(reference)) else _asked_for(answer, question)
    return Verdict(answer, equal(reference, value, same_latex))


def _letter_of(answer: str, options: Sequence[str], same_latex: SameAnswer) -> str:
    """A model may answer with the option in place of its letter."""
    lettered = dict(zip(ascii_uppercase, options, strict=False))
    if read(answer).sort == "letter" and read(answer).text in lettered:
        return read(answer).text
    if len(answer) == 1 and answer.upper() in lettered and answer not in options:
        return answer.upper()
    fits = [
        letter
        for letter, text in lettered.items()
        if equal(text, answer, same_latex, as_words=True)
    ]
    if len(fits) != 1 or read(answer).sort != "word":
        fits = [letter for letter, text in lettered.items() if equal(text, answer, same_latex)]
    return fits[0] if len(fits) == 1 else answer


def _asked_for(answer: str, question: str) -> str:
    """The 7 of `a + b = 7`, if the question asks for `a + b`."""
    if not is_equation(reading := read(answer)):
        return answer
    left, *_, right = reading.text.split("=")
    asked = re.escape(left.replace(" ", "")) + r"(?![-+*/^=<>]|\\[lg]e)"
    return right if re.search(asked, question.replace(" ", "")) else answer
