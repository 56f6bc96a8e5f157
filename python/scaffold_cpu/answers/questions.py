"""What a question says about its answer: the options, the kind, and whether order counts."""

import re
from collections.abc import Mapping
from functools import lru_cache
from string import ascii_uppercase

from .spelling import numbers_in

_LABEL = r"\(?([A-Za-z]) ?(?:\)|[.:] )"
# Labels that begin lines are tried first, since an option may hold an initial such as "A. Lind".
_LABELS = (re.compile(rf"^[ \t]*{_LABEL}", re.MULTILINE), re.compile(rf"(?<!\S){_LABEL}"))
_ALL_SOLUTIONS = re.compile(
    r"\b(?:(?:find|determine|compute|list|enter|give|name|select|choose|what are) (?:all|every)"
    r"|(?:possible|what|which) values|solutions|roots|zeroe?s|factors of|divisors)\b"
    r"|\bsolve\b[^=.,]*=[^=]*$",
    re.IGNORECASE,
)
_AN_ORDER = re.compile(
    r"\b(?:order(?! to)|sort|rank|arrange|respectively|alphabetical\w*|\w+wards?"
    r"|(?:\w+est|least) (?:to \w+st|first))\b",
    re.IGNORECASE,
)
_OPENING, _CLOSING = 100, 400
_QUANTITY = re.compile(
    r"\bhow (?:many|much|long|far|old|fast|tall|high)\b|\b(?:calculate|compute)\b"
    r"|\b(?:what is|what's|find) the (?:total|sum|number|cost|price)\b",
    re.IGNORECASE,
)
_OPEN = re.compile(
    r"\W*(?:please |(?:can|could) you )*(?:why|explain|describe|discuss|summari[sz]e"
    r"|suggest|how (?:do|does|did|can|should|to)|(?:write|tell)(?: me)? (?:an?|about)"
    r"|what (?:causes|happens|(?:is|are) the differences?))\s",
    re.IGNORECASE,
)


@lru_cache(maxsize=256)
def lettered_options(text: str) -> Mapping[str, str]:
    """By letter, the last run of `A. ...`, `(B) ...` or `c) ...`. The last ends with its line."""
    for pattern in _LABELS:
        runs: list[list[re.Match[str]]] = [[]]
        for label in pattern.finditer(text):
            if label[1] in "Aa":
                runs.append([label])
            elif ord(label[1].upper()) - ord("A") == len(runs[-1]):
                runs[-1].append(label)
        if run := next((run for run in reversed(runs) if len(run) > 1), None):
            ends = [*(label.start() for label in run[1:]), f"{text}\n".find("\n", run[-1].end())]
            texts = (text[a.end() : b].strip(" ,;\n") for a, b in zip(run, ends, strict=True))
            return dict(zip(ascii_uppercase, texts, strict=False))
    return {}


def allows_any_order(question: str) -> bool:
    """Whether it says so, or asks for all solutions and speaks of no order."""
    # In the middle of a long text, such words are part of its story.
    ends = question[:_OPENING], question[-_CLOSING:]
    asks_for_all = any(map(_ALL_SOLUTIONS.search, ends)) and not any(map(_AN_ORDER.search, ends))
    return asks_for_all or "any order" in question.casefold()


@lru_cache(maxsize=256)
def kind_asked(question: str) -> str:
    """`number`, `prose` if there is no short answer to find, or else `auto`."""
    closing = re.split(r"(?<=[.?!])\s+", question.strip())[-1]
    if lettered_options(question):
        return "auto"
    if _QUANTITY.search(closing):
        return "number"
    is_open = _OPEN.match(question) or _OPEN.match(closing)
    return "prose" if is_open and len(numbers_in(question)) < 2 else "auto"
