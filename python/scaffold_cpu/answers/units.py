"""Units and directions. They are never converted, but two that are stated must agree."""

import re

# Each entry gives the spellings of one unit. Any other word is a unit too, with one spelling.
_LENGTHS = (
    "metre meter m, kilometre kilometer km, centimetre centimeter cm, millimetre millimeter mm, "
    "inch in, foot feet ft, yard yd, mile mi"
)
_OTHERS = (
    "second sec s, minute min, hour hr h, day, week, month, year yr, gram g, kilogram kilo kg, "
    "milligram mg, ounce oz, pound lb gbp £, litre liter l, millilitre milliliter ml, "
    "dollar usd $, cent ¢, euro eur €, percent %, degree deg circ °, celsius c, fahrenheit f, "
    "yen ¥, rupee ₹, square squared sq 2, cubic cubed 3, north, south, east, west, northeast, "
    "northwest, southeast, southwest, clockwise, anticlockwise counterclockwise, increase, decrease"
)
_NAMES = [entry.split() for entry in f"{_LENGTHS}, {_OTHERS}".split(", ")]
_KNOWN = "|".join(name for names in _NAMES for name in names if name.isalpha() and name != "in")
# In prose the word after a number can be anything, so only a known one is its unit.
KNOWN_UNIT = re.compile(
    rf"(?: ?(?:per |/|to the )?(?:(?:{_KNOWN}|mph)(?:e?s)?(?![\w-])"
    r"|[kmMG]?(?:[WJNV]|Hz|Pa)\b|[%°¢€£]|\^\{?[23]\}?))+"
)
_NOT_THE_UNIT = re.compile(r"^(?:st|nd|rd|th)\b|\b(?:in|of|on|for|at) \w.*|\b(?:to|the|total)\b")
_SPELT_OUT = {"mph": "mi/h", "kph": "km/h", "kmh": "km/h", "cc": "cm^3", "people": "person"}
_PER = re.compile(r"\b(?:per|an?|each|every)\b|/")


class WithUnit(str):
    """An answer whose unit is kept beside its text, since users' hooks expect the bare value."""

    unit = ""

    @classmethod
    def of(cls, text: str, unit: str) -> "WithUnit":
        answer = cls(text)
        answer.unit = unit.strip()
        return answer


def _stem(word: str) -> str:
    return re.sub(r"(?<=\w\w)(?:ie|e|y)?s?$", "", word, count=1)


_UNIT_OF = {_stem(name): names[0] for names in _NAMES for name in names}


def _parts(unit: str) -> set[str]:
    """`km/h` and `kilometres an hour` are both {kilometre, /hour}."""
    unit = re.sub(r"\bM(?=[A-Z][a-z]?\b)", "mega", unit).casefold()
    unit = re.sub(r"(?<=th|er|ti)[- ](?=east|west|clock)", "", unit)
    unit = re.sub(r"[a-z]+", lambda word: _SPELT_OUT.get(word[0], word[0]), unit)
    unit = re.sub(r"(\w+)\^\{?-", r"/\1^", _NOT_THE_UNIT.sub("", unit).replace("\\cdot", " "))
    return {
        "/" * bool(below) + _UNIT_OF.get(_stem(word), _stem(word))
        for below, side in enumerate(_PER.split(unit.replace("per cent", "%")))
        for word in re.findall(r"[^\W\d]+|[2-4$€£¢¥₹%°]", side)
    }


def same_unit(a: str, b: str) -> bool:
    """One may say more, as "km north" does of "km". But a length is no area, volume or speed."""
    if a == b or not (a and b):
        return True
    fewer, more = sorted((_parts(a), _parts(b)), key=len)
    if not any(all("/" in part for part in each) for each in (fewer, more)) and not fewer <= more:
        return False
    rates = sorted(({part for part in each if "/" in part} for each in (fewer, more)), key=len)
    is_length = any(entry.split()[0] in fewer for entry in _LENGTHS.split(", "))
    has_dimension = any(part in ("square", "cubic") or "/" in part for part in more - fewer)
    return rates[0] <= rates[1] and not (is_length and has_dimension)
