"""The answer of a reply that neither boxes nor marks it."""

import re
from collections.abc import Iterator
from itertools import takewhile

from .numerals import DATE, NUMBER, TIME, ascii_digits, spelt_number
from .spelling import has_prose, items_of, numbers_in, read
from .units import KNOWN_UNIT, WithUnit

# How far around a word or number its sentence is read.
_REACH = 300
_LONGEST_STATEMENT = 4000

_STATEMENT = re.compile(
    r"(?:\banswer(?: to (?:the|this|your) (?:question|problem))?|\b(?:correct|best|right) "
    r"(?:option|choice))[*\"]{0,2}(?: (?:is|would be|should be|must be)\b\*{0,2} ?:?| ?:)"
    r"|答案 ?[是为:]:?|答えは|故选:?",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bSt)(?<!\bMrs)(?<!\b[ap]\.m)(?<!\\)[.!?](?=\s|$)|[\n。]"
)
_AFTERTHOUGHT = re.compile(r",? (?:because|since|which|as|so|but|where|when|with|i\.e)\b")
_REASON = re.compile(r",? because\b|, (?:since|which|as|so|but|where|when|with|i\.e)\b")
_CLAUSE = re.compile(r", (?=[a-z]{2})(?!and|or)")
_HEDGE = re.compile(r"^(?:(?:about|approximately|exactly|therefore|thus|simply|indeed),? )+")
_LETTER_FIRST = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-Ja-j])\)(?![-+*/^(\w])"
    r"|([A-J])(?=[.):]|$|,? [(\-–]|, [a-z]| is ))"
    r"(?!,? (?:and|or) )"
)
_LETTER_NAMED = re.compile(
    r"\b(?i:option|choice|choose|pick|select|is) \(?([A-J])(?![\w'])(?! [a-z]+\b(?<! is))"
    r"|\(([A-J])\)(?= is (?:the )?(?:correct|right|best))|\b([A-J]) is (?:the )?(?:correct|right)"
)
_RULED_OUT = re.compile(r"\)? is (?:not|incorrect|wrong|false)")
_STEP_NUMBER = re.compile(
    r"\b(?:Step|STEP|step|Part|Case) [0-9]{1,2}\b[:.]?|^[ #*]{0,9}[0-9]{1,2}[.)](?=\*{0,2} +\S)",
    re.MULTILINE,
)
_EQUALS = re.compile(r"(?:=|equals)[ *\\$]*$")
_SCRIPT = re.compile(r"(?:[\^_][{(]?-?|[A-Za-z])$")
_OPENS_MATH = re.compile(r"(?s:.*)(?:(?<!\\)\$|\\[(\[])")
_CLOSES_MATH = re.compile(r"(?<!\\)\$(?![0-9])|\\[)\]]")
_CLOSING_MATH = re.compile(
    r"(?:\b(?:is|are|get|equals|gives|obtain)|=):? "
    r"(?:\${1,2}([^$]+)\${1,2}|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]])\.?$"
)
_TERM = r"(?:\\[A-Za-z]+|sqrt|(?<![A-Za-z])[A-Za-z](?![A-Za-z])|[0-9(){}^_√π]|\.(?=[0-9]))+"
_FORMULA = re.compile(rf"-?{_TERM}(?: ?(?:[-+*/]|\\times|\\cdot) ?{_TERM})*")
_SYMBOLIC = re.compile(r"\\[A-Za-z]|sqrt|[√π]|[0-9)]\^|(?<![A-Za-z])[abinxyz](?![A-Za-z])")
_CALCULATION = re.compile(r"[0-9] ?[+*×÷=] ?\$?[0-9]|[0-9] [-/x] \$?[0-9]|= ?\\?\$?-?[0-9]")

_PROPER = r"(?!(?:The|This|That|It|There|Here|He|She|They|We|I|So|What|Step|A)\b)[A-ZÀ-Þ][\w'’-]*"
_PROPER_NAME = rf"{_PROPER}(?:\.? (?:of |de |da |van )?{_PROPER}){{0,4}}"
_IS_NAME = re.compile(rf"\b(?:is|was|are|were|be|by|called):? (?:indeed |the )?\"?({_PROPER_NAME})")
_NAME_IS = re.compile(rf"^(?:[A-Z][a-z]+, |So )?({_PROPER_NAME}) (?:is|was) (?:indeed )?the\b")
_IS_WORDS = re.compile(r"\b(?:is|are) (?:an? |the )?([^\W\d]+(?: [^\W\d]+)?)$")
_CONCLUDES = re.compile(r"(?:So|Thus|Therefore|Hence|In total|In all)\b|.*\b(?:is|are) \$?[0-9]")
_YES_OR_NO = re.compile(r"\W{0,9}(yes|no|true|false)\W{0,2}(?:[,.!\n]|$)", re.IGNORECASE)
_VERDICT_FIRST = re.compile(r"(?i)(yes|no|true|false)(?:[.!:](?:\s+\S+){3}|(,)(?: [^\s,]+){2})")


def opening_verdict(text: str) -> str | None:
    """The "Yes" of a text that goes on to say why."""
    found = _VERDICT_FIRST.match(text)
    return found[1] if found and not (found[2] and _is_list(text)) else None


def _is_list(text: str) -> bool:
    """Short items of one sort, and not an answer with a remark."""
    items = items_of(text.strip("[]"))
    lengths = {len(item.split()) for item in items}
    is_even = len(lengths) == len({read(item).sort for item in items}) == 1
    return max(lengths) < 4 and (len(items) > 2 or len(items) == 2 and is_even)


def whole_sentences(text: str) -> str:
    ends = (end.end() for end in _SENTENCE_END.finditer(text + "0"))
    return text[: max(ends, default=0)]


def stated(text: str, kind: str = "auto") -> str | None:
    """What follows the last "the answer is" or "Answer:", if that is an answer and no more."""
    text, numeric = ascii_digits(text), kind == "number"
    last_digit = max(map(text.rfind, "0123456789"))
    for lead in reversed(list(_STATEMENT.finditer(text))[-8:]):
        rest = text[lead.end() : lead.end() + _LONGEST_STATEMENT].replace("**", "").lstrip()
        rest = re.sub(r"^(\\\[|\$\$)\s*(.*)\s*", r"\1\2", rest)
        if '"' in lead[0]:  # It is a key in JSON.
            rest = re.split(r'\s*\}\s*$|,\s*"', rest)[0]
        if not numeric and (letter := _LETTER_FIRST.match(rest.replace("$", "").split("\n")[0])):
            return (letter[1] or letter[2]).upper()
        sentence = _SENTENCE_END.split(rest)[0].strip()
        answer = _HEDGE.sub("", sentence).removesuffix("です")
        if not _is_list(answer):
            answer = (_REASON if kind == "word" else _AFTERTHOUGHT).split(answer)[0]
            answer = answer if _is_list(answer) else _CLAUSE.split(answer)[0]
        numbers_follow = last_digit > lead.end() + len(sentence) + 4
        # "Answer:" may also open the working.
        if not answer or answer.endswith(":") or numbers_follow and _CALCULATION.search(answer):
            continue
        reading = read(answer)
        if reading.sort != "word" and (reading.sort != "expression" or not has_prose(answer)):
            return answer
        if kind == "word" and not numbers_follow:
            return _name_in(answer) or answer
        if (first := NUMBER.match(answer.lstrip("$"))) and re.match(
            r" (?!and|or)[a-z(]{2}(?!\w* (?:and )?[0-9])[^=]*$", answer.lstrip("$")[first.end() :]
        ):
            return with_unit(first[0], answer[:1], answer.lstrip("$")[first.end() :])
        is_final = answer.istitle() or not numbers_follow and not re.search("[0-9]", answer)
        if not numeric and reading.sort == "word" and is_final:
            return _name_in(answer) or answer
    return None


def closing_formula(text: str) -> str | None:
    """The `$...$` that the text ends with."""
    found = _CLOSING_MATH.search(" ".join(text[-_REACH:].split()))
    return _value_of(found[1] or found[2]) if found else None


def _value_of(formula: str) -> str | None:
    """An equation in variables whole, and of other working its result."""
    left, _, right = formula.rpartition("=")
    if has_prose(formula) or "$" in formula.replace("\\$", "") or not right.strip():
        return None
    is_equation = re.search(r"(?<![A-Za-z\\])[a-z](?![a-z])", left) and "\\\\" not in left
    return (formula if is_equation else right).strip()


def last_value(text: str, question: str = "") -> str | None:
    """The closing number, or the whole formula, date or time that it is a part of."""
    text = _STEP_NUMBER.sub("", ascii_digits(text))
    numbers = list(NUMBER.finditer(text))
    # The 2 of m^2 or CO2 is no number of its own.
    free = [n for n in numbers if not _SCRIPT.search(text[max(0, n.start() - 3) : n.start()])]
    if not numbers:
        return None
    number = _closing_number(text, free, question) if free else numbers[-1]
    start = max(0, number.start() - _REACH)
    before, after = text[start : number.start()], text[number.end() : number.end() + _REACH]
    if len(number[0]) > _REACH:
        return number[0]
    around = before + number[0] + after
    for pattern in (DATE, TIME):
        if whole := _covering(pattern, around, len(before)):
            return whole
    if (opening := _OPENS_MATH.match(before)) and (closing := _CLOSES_MATH.search(after)):
        inside = before[opening.end() :] + number[0] + after[: closing.start()]
        if value := _value_of(inside):
            return with_unit(value, "", after[closing.start() :])
    formula = _covering(_FORMULA, around, len(before) + len(number[0]) - 1) or ""
    if _SYMBOLIC.search(formula) and len(formula) > len(number[0]):
        return _balanced(formula)
    return with_unit(number[0] + "%" * after.startswith("%"), before[-1:], after)


def with_unit(number: str, before: str, after: str) -> str:
    """The number, with the currency that stands `before` it and the unit that follows it."""
    currency = before if before in "$€£¥₹" and not after.startswith("$") else ""
    unit = KNOWN_UNIT.match(re.sub(r"^(?:[*$]|\\\))+", "", after[:_REACH]))
    return WithUnit.of(number, currency + (unit[0] if unit else ""))


def _closing_number(text: str, numbers: list[re.Match[str]], question: str) -> re.Match[str]:
    """The last one, unless it only repeats the question, as the 7 of "84 eggs in 7 boxes" does."""
    last, given = numbers[-1], numbers_in(question)
    start = max(0, last.start() - _REACH)
    start = max(
        (end.end() for end in _SENTENCE_END.finditer(text, start, last.start() + 1)), default=start
    )
    for number in takewhile(lambda each: each.start() >= start, reversed(numbers)):
        # The result of a sum may equal a number of the question by chance.
        if _EQUALS.search(text, start, number.start()) or spelt_number(number[0]) not in given:
            return number
    return last


def _covering(pattern: re.Pattern[str], text: str, at: int) -> str | None:
    return next(
        (each[0] for each in pattern.finditer(text) if each.start() <= at < each.end()), None
    )


def _balanced(formula: str) -> str:
    """Without a bracket that belongs to the sentence."""
    extra = formula.count("(") - formula.count(")")
    return (
        formula.removeprefix("(") if extra > 0 else formula.removesuffix(")") if extra else formula
    )


def chosen_letter(text: str, *, anywhere: bool) -> str | None:
    """The option that the reply consists of, opens with, or names as its choice."""
    lines = [line.strip() for line in text.replace("**", "").splitlines() if line.strip()]
    opening = [found for line in lines if (found := _LETTER_FIRST.match(line))]
    named = [
        found
        for line in (lines if anywhere else lines[-1:])
        for found in _LETTER_NAMED.finditer(line)
        if not _RULED_OUT.match(line, found.end())
    ]
    if named:
        return next(filter(None, named[-1].groups()))
    # Several such lines are a list of the options, and a small letter heads a part of the working.
    if len(opening) == 1 and opening[0].string in (lines[0], lines[-1]):
        letter = opening[0][1] or opening[0][2]
        if anywhere or letter.isupper() and not _CALCULATION.search(text):
            return letter.upper()
    return None


def concluded_words(text: str, *, expected: bool) -> str | None:
    """The yes, no or name that a reply comes to. Unless words are `expected`, a sum wins."""
    if not expected and _CALCULATION.search(text):
        return None
    sentences = list(_sentences(text))
    if not sentences:
        return None
    last = sentences[-1]
    if not expected and re.search(r"\d", last) and _CONCLUDES.match(last) and not _name_in(last):
        return None
    if verdict := _YES_OR_NO.match(text.lstrip()) or _YES_OR_NO.match(last):
        return verdict[1]
    if name := _name_in(last) or next(filter(None, map(_name_in, sentences)), None):
        return name
    if (expected or last_value(text) is None) and (words := _IS_WORDS.search(last)):
        return words[1]
    names = re.findall(_PROPER_NAME, re.sub(r"^(?:So|Thus|Therefore|Hence)\b", "", last))
    if expected and len(names) == 1 and re.search(rf"{re.escape(names[0])} (?:has|had|will)", last):
        return str(names[0])
    # A name may stand alone under the working.
    is_name = re.fullmatch(_PROPER_NAME, last) and (expected or len(sentences) > 1)
    return last if is_name and not spelt_number(last) else None


def _sentences(text: str) -> Iterator[str]:
    for sentence in _SENTENCE_END.split(_STEP_NUMBER.sub("", text.replace("**", ""))):
        if sentence := " ".join(sentence[:_REACH].split()).strip("#-: "):
            yield sentence


def _name_in(sentence: str) -> str | None:
    found = _IS_NAME.search(sentence) or _NAME_IS.search(sentence)
    # "is March 5" and "is Rs 40" go on to a number.
    return found[1] if found and not re.match(r"\.? ?\d", sentence[found.end(1) :]) else None


def last_date(text: str) -> str | None:
    dates = [found[0] for found in DATE.finditer(ascii_digits(text))]
    return dates[-1] if dates else None
