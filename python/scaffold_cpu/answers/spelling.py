"""One spelling for an answer, and the sort of thing that it is."""

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

from .numerals import (
    LONGEST_VALUE,
    NUMBER,
    ascii_digits,
    date_in,
    number_and_unit,
    spelt_number,
    times_in,
    value_of,
    without_fonts,
)
from .units import WithUnit

Sort = Literal["number", "letter", "word", "date", "time", "json", "expression"]

# A line break is matched so that its second backslash starts nothing.
_DECORATION = re.compile(
    r"(\\\\)|\\[!()\[\]]|\\?\$|\\(?:left|right|displaystyle)(?![a-z])|(\\[,;: ]|~|\\q?quad)"
)
_WRAPPED = re.compile(r"(\*{1,2}|`|\"|')(.+)\1")
_SPACED_OPERATOR = re.compile(r" ?([-+*/=^]) ?")
_LETTER = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-Za-z])\)|([A-Z])[.):]?)"
    r"|(?:(?i:option|choice) )?(?:\(([A-J])\)[.:]? |([A-J])(?:[.:] |\) ?))(?!and\b|or\b|[A-Z]\.).+"
)
_NAME = re.compile(
    r"(?:\\?[^\W\d]+(?: [^\W\d]{2,})*|\\(?:angle|triangle) ?[A-Z]+)"
    r"(?:_\{?\w+\}?|[0-9])?'*(?:\([\w, .-]+\))?"
)
_COMMAND = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end|operatorname) ?\{[^{}]*\}|\\[A-Za-z]+")
_FUNCTION = re.compile(r"\b(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|inf)\b")
_WORDS = re.compile(r"(?:[^\x00-\x7f]|[A-Za-z0-9 ,.:;'\"!?&]|(?<=\w\w)[-/](?=\w\w)| \(|\)(?= |$))+")
_ARTICLE = re.compile(r"^(?:the|an?) (?=\w\w)")
_SMALL_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six"),
    *("seven", "eight", "nine", "ten", "eleven", "twelve"),
)
# A lone `$` is money, and a pair encloses a formula.
_CURRENCY = re.compile(r"\\\$|[€£¥₹]|^[^$]*\$(?=[^$]*$)")
# The unit of a formula: a word, typeset or not, or the letters after a lone number, as in "5 m".
_TRAILING_UNIT = re.compile(
    r"(?<=[\d})])(?: ?\\(?:text|mathrm|mbox) ?\{[^{}\d]*\}\S*|(?: [a-z]{3,})+|°|\^\{?\\circ\}?)$"
    r"|(?<=\d)(?: [A-Za-z]{1,2}|m)(?:/[a-z]+)?$"
)
_BRACKET = re.compile(r'[\[\]{}"]')
_REST_OF_STRING = re.compile(r'(?:[^"\\\n]|\\.)*"?')


@dataclass(frozen=True)
class Spelling:
    sort: Sort
    text: str
    """The spelling, without the name."""
    name: str = ""
    """The `x` of `x = 8`."""
    values: tuple[Fraction, ...] = ()
    """A number's value. A percentage has two, since a reference may give either."""
    unit: str = ""

    @property
    def named(self) -> str:
        return f"{self.name}={self.text}" if self.name else self.text


def read(answer: str) -> Spelling:
    if isinstance(answer, WithUnit) and answer.unit:
        it = read(str(answer))
        values = (*it.values, it.values[0] / 100) if it.values and "%" in answer.unit else it.values
        return replace(it, values=values[:2], unit=answer.unit)
    if len(answer) <= LONGEST_VALUE:
        it, currency = _read(answer), _CURRENCY.search(answer)
        return replace(it, unit=f"{currency[0][-1]} {it.unit}") if currency and it.values else it
    if whole := spelt_json(answer):
        return Spelling("json", whole)
    return Spelling("word", " ".join(answer.split()))


@lru_cache(maxsize=4096)
def _read(answer: str) -> Spelling:
    if whole := spelt_json(answer):
        return Spelling("json", whole)
    text = _undecorated(answer)
    *left, right = (side.strip() for side in re.split(r"(?<![<>!])=|\\approx|≈", text))
    if left and right and not any(len(items_of(side)) > 1 for side in (*left[1:], right)):
        first = without_fonts(left[0])
        is_name = bool(_NAME.fullmatch(first))
        if is_name or not re.search(r"[A-Za-z]", _COMMAND.sub("", first)) and spelt_number(right):
            value = _unnamed(right)
            # A word is only a label, but `x = 3` and `y = 3` are different lines.
            name = first if is_name and not has_prose(first) else ""
            return replace(value, name=name)
    return _unnamed(text)


def _undecorated(answer: str) -> str:
    text = _DECORATION.sub(lambda mark: mark[1] or (" " if mark[2] else ""), ascii_digits(answer))
    text = re.sub(r"\\[dt]frac", r"\\frac", " ".join(text.replace("\\%", "%").split()))
    text = text.rstrip(".。, ")
    wrapped = _WRAPPED.fullmatch(text)
    return wrapped[2].rstrip(". ") if wrapped and wrapped[1] not in wrapped[2] else text


def _unnamed(text: str) -> Spelling:
    plain = without_fonts(text).rstrip(".")
    if date_in(plain):
        return Spelling("date", plain)
    if times_in(plain):
        return Spelling("time", plain)
    if plain.casefold() in _SMALL_NUMBERS:
        text = str(_SMALL_NUMBERS.index(plain.casefold()))
    tight = _SPACED_OPERATOR.sub(r"\1", text)
    number, unit = number_and_unit(tight)
    if number and (value := value_of(number)) is not None:
        unit = unit.replace("percent", "%")
        return Spelling("number", number, "", (value, value / 100)[: 1 + ("%" in unit)], unit)
    if letter := _LETTER.fullmatch(plain):
        return Spelling("letter", next(filter(None, letter.groups())).upper())
    if whole := spelt_json(plain):
        return Spelling("json", whole)
    if _is_words(plain):
        return Spelling("word", plain)
    last = _TRAILING_UNIT.search(tight)
    if (
        last
        and len(items_of(tight)) == 1
        and (len(last[0]) > 3 or spelt_number(tight[: last.start()]))
    ):
        unit = without_fonts(last[0])
    return Spelling("expression", tight, unit=unit)


def _is_words(text: str) -> bool:
    if not _WORDS.fullmatch(text) or re.search("[√π∞×÷±≤≥∪]", text):
        return False
    if text[0].isdigit():
        return has_prose(text.partition(" ")[2])
    return bool(re.search(r"[^\W\d_]\w|[\u3040-\u9fff]", _FUNCTION.sub("", text)))


def numbers_in(text: str) -> set[str | None]:
    """As `spelt_number` spells them, those in words too."""
    words = set(re.findall("[a-z]+", text.casefold()))
    in_digits = {spelt_number(found[0]) for found in NUMBER.finditer(ascii_digits(text))}
    return in_digits | {str(value) for value, word in enumerate(_SMALL_NUMBERS) if word in words}


def has_prose(text: str) -> bool:
    """Whether there is a word in it that a formula would not have."""
    bare = _FUNCTION.sub("", _COMMAND.sub(" ", text))
    return bool(
        re.search(
            r"(?<![0-9A-Za-z])(?!and\b)[A-Za-z][a-z]{2}|\bis\b|[\u0400-\u1fff\u3040-\ud7af]", bare
        )
    )


def folded_words(text: str) -> str:
    """Without case, spaces, punctuation or a leading article."""
    text = _ARTICLE.sub("", unicodedata.normalize("NFKC", text).casefold())
    text = {"true": "yes", "false": "no"}.get(text, text)
    # Between digits, a mark is part of the value.
    text = re.sub(r"(?<=\d)\W+(?=\d)", "~", text)
    return "".join(each for each in text if unicodedata.category(each)[0] not in "PZ") or text


def items_of(text: str) -> list[str]:
    """The parts of `-3, 8` or `x = 1 or x = 2`. Brackets hold their content together."""
    if spelt_number(text):
        return [text]
    text = re.sub(r",? ?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b)", ", ", text)
    items, depth, start = [], 0, 0
    for mark in re.finditer(r"[(\[{]|[)\]}]|[,;，]", text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 and mark[0] in ",;，":
            items.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*items, text[start:].strip()]


def spelt_json(text: str) -> str | None:
    """One spelling for an object or array, whatever its spacing and the order of its keys."""
    text = text.strip()
    if text.startswith("\\{"):
        text = text.replace("\\{", "{").replace("\\}", "}")
    if not text.startswith(("{", "[")):
        return None
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> Any:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def json_spans(text: str) -> list[tuple[int, int]]:
    """Where the outermost objects and arrays start and end."""
    spans: list[tuple[int, int]] = []
    opened: list[int] = []
    at = 0
    while mark := _BRACKET.search(text, at):
        at = mark.end()
        if mark[0] in "[{":
            opened.append(mark.start())
        elif opened and mark[0] == '"':
            rest = _REST_OF_STRING.match(text, at)
            at = rest.end() if rest else at
        elif opened:
            start = opened.pop()
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, at))
    return [(start, end) for start, end in spans if spelt_json(text[start:end])]
