"""Whether two answers are the same. In doubt they are not."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from .math_verify_client import MathVerify
from .numerals import LONGEST_VALUE, close, date_in, same_time, times_in, without_fonts
from .spelling import Spelling, folded_words, has_prose, items_of, read
from .units import same_unit

SameAnswer = Callable[[str, str], bool]

# Matching the items of two lists in any order takes the square of their number.
_MOST_ITEMS = 32


@dataclass(frozen=True)
class Comparer:
    """Our own rules, as a vote's `same_answer`. Without `math_verify`, formulas are only text."""

    math_verify: MathVerify | None = None
    as_words: bool = False

    def __call__(self, first: str, second: str, *, any_order: bool = False) -> bool:
        if not (isinstance(first, str) and isinstance(second, str)):
            return first == second
        if self.as_words:
            return folded_words(without_fonts(first)) == folded_words(without_fonts(second))
        a, b = read(first), read(second)
        if not same_unit(a.unit, b.unit):
            return False
        if a.name and b.name and _tight(a.name) != _tight(b.name):
            # y = 2x and x = y/2 are one line, and y = 3 and x = 3 are two.
            return a.sort == b.sort == "expression" and self._same_formula(a.named, b.named)
        if a.values and b.values:
            count = 1 if len(a.values) == len(b.values) else 2
            return any(close(x, y) for x in a.values[:count] for y in b.values[:count])
        sorts = {a.sort, b.sort}
        if (
            a.text == b.text
            or sorts.isdisjoint(("number", "word"))
            and _tight(a.text) == _tight(b.text)
        ):
            return bool(a.text) or first == second != ""
        if not a.text or not b.text or max(len(a.text), len(b.text)) > LONGEST_VALUE:
            return False
        if "date" in sorts:
            return date_in(a.text) == date_in(b.text)
        if "time" in sorts:
            return same_time(a.text, b.text) or a.text.replace(":", "/") == b.text.replace(":", "/")
        if "json" in sorts and ("expression" not in sorts or '"' in a.text + b.text):
            return False  # Otherwise it may be an interval, as [0, 0.5] is.
        ours, theirs = items_of(a.text), items_of(b.text)
        if len(ours) > 1 or len(theirs) > 1:
            return self._same_list(a, b, ours, theirs, any_order)
        # `xy` may be a product, but `listen` is not one.
        if "expression" not in sorts or any(s.sort == "word" and has_prose(s.text) for s in (a, b)):
            return not (a.values or b.values) and folded_words(a.text) == folded_words(b.text)
        if is_equation(a) or is_equation(b):
            # An equation is never just its right-hand side.
            return "=" in a.named and "=" in b.named and self._same_formula(a.named, b.named)
        return self._same_formula(a.text, b.text)

    def keys(self, answer: str) -> set[Hashable]:
        """Equal answers share one of these, so a large vote need not compare every pair."""
        it = read(answer)
        if self.as_words or it.sort in ("letter", "json"):
            return {folded_words(without_fonts(answer) if self.as_words else it.text)}
        if it.sort in ("date", "time"):
            return {date_in(it.text) or it.text, *times_in(it.text)}
        if len(items := items_of(it.text)) > 1:
            return {folded_words(it.text), frozenset(k for item in items for k in self.keys(item))}
        sizes = [float(value) if abs(value) < 1e300 else 1e300 for value in it.values]
        if it.sort == "expression" and self.math_verify:
            sizes = self.math_verify.sizes(it.text)
        return {folded_words(it.text), *(f"{round(size, 4) + 0.0:.7g}" for size in sizes)}

    def _same_list(
        self, a: Spelling, b: Spelling, ours: list[str], theirs: list[str], any_order: bool
    ) -> bool:
        if len(ours) != len(theirs):
            if a.sort == b.sort == "word":
                return folded_words(a.text) == folded_words(b.text)
            whole = min(a.text, b.text, key=lambda text: len(items_of(text)))
            if re.search(r"\\pm|^\\?\{", whole):  # These stand for several values, in no order.
                return self._same_formula(a.named, b.named)
            if len(items_of(whole)) > 1 or whole[0] + whole[-1] not in ("()", "[]"):
                return False
            ours, theirs = (items_of(t[1:-1] if t == whole else t) for t in (a.text, b.text))
            return len(ours) == len(theirs) and all(map(self, ours, theirs))
        # Alternatives have no order, and names say which value is which.
        any_order |= bool(re.search(r"\bor\b", f"{a.text} {b.text}"))
        any_order |= all(read(item).name for item in ours + theirs)
        if not any_order or len(ours) > _MOST_ITEMS:
            return all(map(self, ours, theirs))
        for item in ours:
            if (match := next(filter(partial(self, item), theirs), None)) is None:
                return False
            theirs.remove(match)
        return True

    def _same_formula(self, a: str, b: str) -> bool:
        # math-verify would read only as far as a stray brace.
        is_whole = all(text.count("{") == text.count("}") for text in (a, b))
        return is_whole and self.math_verify is not None and self.math_verify.equivalent(a, b)


same_value = Comparer(MathVerify())


def is_equation(answer: Spelling) -> bool:
    return answer.sort == "expression" and bool(re.search(r"(?<![<>!])=", answer.text))


def _tight(text: str) -> str:
    """Without the spaces, escapes and braces round one character that change nothing in LaTeX."""
    text = re.sub(r"(?<!\d) | (?!\d)|\\(?=[{}])", "", text)
    return re.sub(r"(?<=[_^])\{(\w)\}", r"\1", text)
