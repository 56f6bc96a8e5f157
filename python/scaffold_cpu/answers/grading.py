"""Whether an answer is one that a problem accepts."""

import re
from collections.abc import Sequence

from .compare import Comparer, is_equation
from .extract import as_option, marked_answer
from .prose import opening_verdict, stated
from .questions import allows_any_order, lettered_options
from .spelling import has_prose, read

KINDS = ("number", "letter", "word", "date", "json", "code")
_KIND_OF_SORT = {"expression": "number", "time": "number"}


def final_reference(reference: str) -> str:
    """The answer of a reference that is still a worked solution."""
    if read(reference).sort == "json":
        return reference
    found = marked_answer(reference) or opening_verdict(reference)
    return found or stated(reference) or reference


def kind_of(reference: str, question: str = "") -> str:
    it = read(as_option(final_reference(reference), question))
    # Prose may hold a dash or a bracket, which does not make it a formula.
    is_prose = it.sort == "expression" and has_prose(it.text) and not it.unit
    return "word" if is_prose else _KIND_OF_SORT.get(it.sort, it.sort)


def is_accepted(answer: str, references: Sequence[str], question: str, same: Comparer) -> bool:
    """`answer` is what an `Extractor` found."""
    options, any_order = lettered_options(question), allows_any_order(question)
    # Beside "9 seasons", a bare "9" does not let in another unit.
    with_units = {read(each).values for each in references if read(each).unit} - {()}
    for whole in references:
        if not read(whole).unit and read(whole).values in with_units:
            continue
        reference = as_option(final_reference(whole), question)
        if answer not in options:
            # An option may be a formula, which the reply spells in another way.
            reference = options.get(reference, reference)
        value = answer if is_equation(read(reference)) else _asked_for(answer, question)
        if same(reference, value, any_order=any_order) or same(whole, answer):
            return True
    return False


def _asked_for(answer: str, question: str) -> str:
    """The 7 of `a + b = 7`, if the question asks for `a + b`."""
    if not is_equation(reading := read(answer)):
        return answer
    left, *_, right = reading.text.split("=")
    asked = re.escape(left.replace(" ", "")) + r"(?![-+*/^=<>]|\\[lg]e)"
    return right if re.search(asked, question.replace(" ", "")) else answer
