"""Whether two answers are the same, and whether a reply gives the reference answer."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from .extract import Extractor, marked_answer
from .math_verify_client import MathVerify
from .numerals import LONGEST_VALUE, close, date_in, same_time, without_fonts
from .prose import stated
from .spelling import Spelling, folded_words, has_prose, items_of, read

SameAnswer = Callable[[str, str], bool]

# Matching the items of two lists takes the square of their number.
_MOST_ITEMS = 24
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]*")
_SHARED = MathVerify()
KINDS = ("number", "letter", "word", "date", "json")
_KIND_OF_SORT = {"expression": "number", "time": "number"}


def same_value(a: str, b: str) -> bool:
    """Whether two answers have one value. LaTeX goes to math-verify, if that is installed."""
    return a == b or isinstance(a, str) and isinstance(b, str) and equal(a, b, _SHARED.equivalent)


def equal(reference: str, answer: str, same_latex: SameAnswer, *, as_words: bool = False) -> bool:
    if as_words:
        return folded_words(without_fonts(reference)) == folded_words(without_fonts(answer))
    # Most of a large vote's comparisons end here.
    if _WHOLE_NUMBER.fullmatch(reference) and _WHOLE_NUMBER.fullmatch(answer):
        return reference == answer
    a, b = read(reference), read(answer)
    if a.name and b.name and _tight(a.name) != _tight(b.name):
        # y = 2x and x = y/2 are one line, and y = 3 and x = 3 are two.
        return a.sort == b.sort == "expression" and same_latex(a.named, b.named)
    if a.text == b.text:
        return bool(a.text)
    if a.values and b.values:
        both_percentages = len(a.values) == len(b.values) == 2
        ours = a.values[:1] if both_percentages else a.values
        return any(close(x, y) for x in ours for y in b.values[: 1 if both_percentages else 2])
    sorts = {a.sort, b.sort}
    if not a.text or not b.text or max(len(a.text), len(b.text)) > LONGEST_VALUE:
        return False
    if "date" in sorts:
        return date_in(a.text) == date_in(b.text)
    if "time" in sorts:
        return same_time(a.text, b.text) or a.text.replace(":", "/") == b.text.replace(":", "/")
    if "json" in sorts:
        # [0, 0.5] is an interval too.
        is_latex = "expression" in sorts and '"' not in a.text + b.text
        return is_latex and _same_formula(a, b, same_latex)
    if "expression" not in sorts or "word" in sorts and _is_prose(a, b):
        return not (a.values or b.values) and folded_words(a.text) == folded_words(b.text)
    return _same_formula(a, b, same_latex)


def _is_prose(a: Spelling, b: Spelling) -> bool:
    """`xy` may be a product, but `listen` is not one."""
    return any(each.sort == "word" and has_prose(each.text) for each in (a, b))


def _same_formula(a: Spelling, b: Spelling, same_latex: SameAnswer) -> bool:
    if _tight(a.text) == _tight(b.text) and not (a.values or b.values):
        return True
    ours, theirs = items_of(a.text), items_of(b.text)
    if 1 < len(ours) == len(theirs) <= _MOST_ITEMS:
        for item in ours:
            match = next((other for other in theirs if equal(item, other, same_latex)), None)
            if match is None:
                return False
            theirs.remove(match)
        return True
    if (a.values and len(theirs) > 1) or (b.values and len(ours) > 1):
        return False
    if is_equation(a) or is_equation(b):
        # An equation is never just its right-hand side.
        both = all("=" in each.named for each in (a, b))
        return (both or len(ours) != len(theirs)) and same_latex(a.named, b.named)
    return same_latex(a.text, b.text)


def is_equation(answer: Spelling) -> bool:
    return answer.sort == "expression" and bool(re.search(r"(?<![<>!])=", answer.text))


def _tight(text: str) -> str:
    """Without the spaces, and the braces round one character, that change nothing in LaTeX."""
    return re.sub(r"(?<=[_^])\{(\w)\}", r"\1", text.replace(" ", ""))


class Verdict(NamedTuple):
    answer: str
    """What was found in the reply."""
    correct: bool


def final_reference(reference: str) -> str:
    """The answer of a reference that is still a worked solution."""
    if read(reference).sort == "json":
        return reference
    return marked_answer(reference) or stated(reference, numeric=False) or reference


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
