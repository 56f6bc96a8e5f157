"""Numbers as people write them, and the dates and times that look like arithmetic but are not."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

# A longer answer is only compared as text, so that time stays linear in its length.
LONGEST_VALUE = 1000

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![0-9A-Za-zα-ω)\]}}])-\\?[$€£¥₹]?)?           # the "-" of "5-3" is no sign
    (?P<digits>
        (?:[0-9]{{1,3}}(?:,[0-9]{{3}}){{1,99}}(?![0-9])
          |[0-9]{{1,2}}(?:,[0-9]{{2}}){{1,9}},[0-9]{{3}}(?![0-9])   # 12,34,567
          |[0-9]+
        )(?:\.[0-9]+)?
        |(?<![0-9A-Za-z.])\.[0-9]+
    )
    (?:[eE](?P<exponent>[-+]?[0-9]{{1,3}})(?![0-9])
      |\ ?(?:\\times|\\cdot|[x×*·])\ ?10(?:\^|\*\*)[{{(]?(?P<power>[-+]?[0-9]{{1,3}})(?![0-9])[}})]?
      |\ (?P<scale>{"|".join(_SCALES)})\b
      |(?:\ (?P<numerator>[0-9]{{1,3}}))?\.?/(?P<denominator>[0-9]+(?:\.[0-9]+)?)
    )?
    """,
    re.VERBOSE,
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,\s'])\d{3}(\1\d{3})*(\.\d+)?")
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_SPACED_GROUPS = re.compile(r"-?[1-9][0-9]{0,2}(?: [0-9]{3})+(?![0-9/])")
_FRACTION = re.compile(r"\\frac ?(?:\{(-?[0-9.]+)\}|([0-9])) ?(?:\{([0-9.]+)\}|([0-9]))")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")

# Any word of three letters may name what is counted. A shorter one may be a variable.
_SHORT_UNIT = (
    r"[ckmn]m|[km]g|m[lL]|ft|in|yd|mi|lb|oz|hr|ms|sq|cc|Hz|eV|[kmMG][WJNV]|m/s|m(?=\^\{?[23])"
)
_UNIT = re.compile(
    rf"""
    \ ?\((?:\ ?[^\W\d]{{2}}[^()]*|[%mgsL€£]?)\)                    # 14 (kites)
    |\ ?(?:\^\{{?\\circ\}}?|°|\\degree)\ ?[CF]?
    |(?:st|nd|rd|th|\ ?[%€£¥₹])(?:\ [a-z ]+)?
    |(?:\ ?(?:{_SHORT_UNIT})\b|\ [^\W\d]{{3}}|\ ?[\u3040-\u9fff])
        (?:[^\W\d]|[ ./'-]|\^\{{?-?[1-4]\}}?)*
    """,
    re.VERBOSE,
)
_TYPESET_UNIT = re.compile(r"(?:[ /]|\\cdot|\\(?:text\w*|mathrm|mbox) ?\{[^{}\d]*\}(?:\^\S+)?)+")
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:hundred|thousand|[a-z]+illion|dozen|and|or|hal[fv]|third|quarter|fourth|fifth|tenth"
    r"|factorial|sqrt|root|pi|sin|cos|tan|log|plus|minus|[ap]\.?m)(?:e?s|ths?)?\b"
    r"|^ ?(?:squared|cubed|[ei]$)|[万亿千百]",
    re.IGNORECASE,
)
_MARKS = {"−": "-", "–": "-", "负": "-", "٫": ".", "٬": ",", "，": "，", "\u202f": " ", "\xa0": " "}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_MONTHS = (
    *("jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?"),
    *("aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"),
)
# In lower case, "may" and "march" are more often verbs.
_MONTH = rf"(?=[A-Z])(?i:{'|'.join(_MONTHS)})\b\.?"
_DAY = r"[0-9]{1,2}(?![0-9])(?:st|nd|rd|th)?"
DATE = re.compile(
    rf"""(?<![0-9A-Za-z])(?:
    [0-9]{{4}}(?P<mark>[-/.])[01]?[0-9](?P=mark)[0-3]?[0-9]
    |[0-3]?[0-9](?P<other>[-/.])[0-3]?[0-9](?P=other)[0-9]{{4}}
    |[0-9]{{4}}年[0-9]{{1,2}}月[0-9]{{1,2}}日
    |(?:{_MONTH}\ {_DAY}|{_DAY}\ (?:of\ )?{_MONTH})(?:,?\ [0-9]{{4}})?
    |{_MONTH},?\ [0-9]{{4}}
    )(?![0-9])""",
    re.VERBOSE,
)
# This pattern also reads a ratio, such as 3:4.
TIME = re.compile(
    r"(?<![0-9:.])(?=[0-9]{1,4}(?::[0-9]| ?[ap]\.?m\b))"
    r"(?P<parts>[0-9]{1,4}(?::[0-9]{1,4}){0,3})(?: ?(?P<half>[ap])\.?m\b\.?)?",
    re.IGNORECASE,
)


def ascii_digits(text: str) -> str:
    """The text with the digits and signs of every script as ASCII, and `10⁻³` as `10^{-3}`."""
    text = text.replace("{,}", ",")
    if text.isascii():
        return text
    text = re.sub(r"(?<=\d)[\u2009\u202f\xa0](?=\d{3}(?!\d))", "", text)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda up: f"^{{{up[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(\d?)([¼-¾⅐-⅞])", _vulgar_fraction, text)
    return re.sub(r"[^\x00-\x7f](\d?)", _folded, text)


def _vulgar_fraction(found: re.Match[str]) -> str:
    fraction = unicodedata.normalize("NFKC", found[2]).replace("\N{FRACTION SLASH}", "/")
    return f"{found[1]} {fraction}".lstrip()


def _folded(found: re.Match[str]) -> str:
    if found[0] == "负":
        return "负"  # This sign for "minus" is part of a word where no digit follows.
    return "".join(map(_ascii, found[0]))


def _ascii(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    is_wide = "\uff01" <= character <= "\uff5e"
    return _MARKS.get(character, unicodedata.normalize("NFKC", character) if is_wide else character)


def without_fonts(text: str) -> str:
    return " ".join(_FONT.sub(r" \1 ", text).split())


def plain_number(text: str) -> str:
    """Spell `$1,250.50` as `1250.5`. Anything that is not a number is returned as it is.

    Problems' fingerprints depend on this spelling.
    """
    # Only full-width forms are folded: folding everything would turn 2² into 22.
    number = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    number = re.sub(r"^([-+]?)\\?[$€£]\s*", r"\1", number.replace("\u2212", "-"))
    if number.endswith(("€", "£")):
        number = number[:-1].rstrip()
    if _GROUPED.fullmatch(number):
        number = re.sub(r"[,\s']", "", number)
    if not _DECIMAL.fullmatch(number):
        return text
    digits = f"{Decimal(number):f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def spelt_number(answer: str) -> str | None:
    """`1200` or `3/4`, if the answer is one number and perhaps its unit."""
    return number_and_unit(answer)[0]


def number_and_unit(answer: str) -> tuple[str | None, str]:
    for text in (answer, without_fonts(answer)):
        text = re.sub(r"^\+|^[€£¥₹] ?|^(-?)\((-?[0-9./]+)\)$", r"\1\2", text)
        text = _FRACTION.sub(lambda part: f" {part[1] or part[2]}/{part[3] or part[4]}", text)
        text = re.sub(r"^(-?) *", r"\1", text.replace("  ", " ")).replace("--", "")
        text = re.sub(r"^(-?)10\^", r"\g<1>1*10^", text)
        if groups := _SPACED_GROUPS.match(text):
            text = groups[0].replace(" ", "") + text[groups.end() :]
        if (number := NUMBER.match(text)) and _is_unit(text[number.end() :]):
            return _spelt(number), without_fonts(text[number.end() :])
    return None, ""


def _is_unit(text: str) -> bool:
    plain = re.sub(" (?=[/^])|(?<=/) ", "", without_fonts(text).replace("~", "").strip())
    if _CHANGES_THE_VALUE.search(plain):
        return False
    return not text or bool(_UNIT.fullmatch(text) or _TYPESET_UNIT.fullmatch(text))


def _spelt(number: re.Match[str]) -> str | None:
    digits = number["digits"].replace(",", "")
    exponent = number["exponent"] or number["power"] or _SCALES.get(number["scale"], 0)
    spelling = plain_number(f"{digits}e{exponent}")
    if below := number["denominator"]:
        if number["numerator"]:
            if not (digits + below).isdigit():
                return None
            spelling = str(int(digits) * int(below) + int(number["numerator"]))
        spelling += f"/{plain_number(below)}"
    return f"-{spelling}" if number["minus"] and spelling != "0" else spelling


def value_of(spelling: str) -> Fraction | None:
    """The value of what `spelt_number` gave. None if it divides by zero."""
    above, _, below = spelling.partition("/")
    divisor = Fraction(Decimal(below or 1))
    return Fraction(Decimal(above)) / divisor if divisor else None


def close(a: Fraction, b: Fraction) -> bool:
    """Equal to six decimals, as 0.333333 and 1/3 are, and to five digits, however small."""
    return a == b or abs(a - b) <= min(Fraction(5, 10**7), abs(a) / 10**5, abs(b) / 10**5)


def date_in(answer: str) -> tuple[int | str, ...] | None:
    """(year, month, day), with 0 for what is not given, if the whole answer is a date."""
    answer = re.sub(r"(?<![0-9a-z])(?!of\b)[a-z]", lambda first: first[0].upper(), answer)
    if not DATE.fullmatch(answer):
        return None
    numbers = [int(digits) for digits in re.findall("[0-9]+", answer)]
    if len(numbers) < 3:
        month = next(n for n, name in enumerate(_MONTHS, 1) if re.search(name, answer.lower()))
        year, day = max(numbers), min(numbers)
        return (year if year > 99 else 0, month, day if day <= 99 else 0)
    first, second, year = numbers
    if first > 99:
        return tuple(numbers)
    if min(first, second) <= 12 < max(first, second) or first == second:
        return (year, min(first, second), max(first, second))
    # Either of the two may be the month, so this equals only a date that is written alike.
    return ("as written", *numbers)


def times_in(answer: str) -> frozenset[tuple[int, ...]]:
    """The readings of a time or a ratio. `3:30 pm` is 15:30, and 3:30 with its unit left out."""
    if not (time := TIME.fullmatch(re.sub(" ?: ?", ":", answer))):
        return frozenset()
    hour, *rest = map(int, time["parts"].split(":"))
    if not time["half"]:
        return frozenset({(hour, *rest)})
    of_the_day = hour % 12 + 12 * (time["half"].lower() == "p")
    return frozenset({(of_the_day, *(rest or [0])), (hour, *(rest or [0]))})


def same_time(a: str, b: str) -> bool:
    halves = {half.lower() for half in re.findall(r"(?i)([ap])\.?m", f"{a} {b}")}
    return len(halves) < 2 and bool(times_in(a) & times_in(b))
