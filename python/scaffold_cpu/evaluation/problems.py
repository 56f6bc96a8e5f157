"""Problems: a question and its reference answer, from the rows of a file."""

import hashlib
import json
import logging
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from scaffold_cpu.scaffolding import extract_answer_from_boxed

from .errors import FileError
from .tables import Row, read_rows

_log = logging.getLogger(__name__)

FINAL_ANSWER_MARK = "####"

_QUESTION_COLUMNS = ("question", "problem")
_ANSWER_COLUMNS = ("answer",)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,\s'])\d{3}(\1\d{3})*(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([.\s']\d{3})+),\d+")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\((\d+(?:\.\d+)?)\)|([\d,.]+)-")
_ONE_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


@dataclass(frozen=True)
class Problem:
    question: str
    # The final answer alone, with a number in its plainest spelling.
    answer: str
    # The whole answer cell, which is what a shot shows to the model.
    solution: str
    line: int

    @property
    def fingerprint(self) -> str:
        """Identifies the problem however its file was saved."""
        return hashlib.sha256(json.dumps([self.question, self.answer]).encode()).hexdigest()[:16]


def read_problems(path: Path) -> list[Problem]:
    """Read a JSONL, JSON or CSV file whole, or raise `FileError`."""
    rows = read_rows(path, _is_header)
    if not rows:
        raise FileError(path, "there are no problems in it")
    cells = [
        (row, _cell(path, row, _QUESTION_COLUMNS), _cell(path, row, _ANSWER_COLUMNS))
        for row in rows
    ]
    last_row, last_question, _ = cells[-1]
    if last_row.delimiter and last_question.casefold().rstrip(":") in ("total", "sum"):
        raise FileError(path, "this is a row of totals, not a problem", line=last_row.line)
    decimal_commas = _uses_decimal_commas(path, [(row, solution) for row, _, solution in cells])
    return [
        Problem(question, _final_answer(path, row, solution, decimal_commas), solution, row.line)
        for row, question, solution in cells
    ]


def _plain_number(text: str) -> str:
    """Spell `$1,250.50` as `1250.5`. Anything that is not a number is returned as it is."""
    # Only full-width forms are folded: folding everything would turn 2² into 22.
    number = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    number = re.sub(r"^([-+]?)\\?[$€£]\s*|\s*[€£]$", r"\1", number.replace("\u2212", "-"))
    if _GROUPED.fullmatch(number):
        number = re.sub(r"[,\s']", "", number)
    if not _NUMBER.fullmatch(number):
        return text
    digits = f"{Decimal(number):f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _is_header(names: list[str]) -> bool:
    return any(name in names for name in _QUESTION_COLUMNS) and any(
        name in names for name in _ANSWER_COLUMNS
    )


def _cell(path: Path, row: Row, columns: tuple[str, ...]) -> str:
    names = [name for name, _ in row.cells]
    if not _is_header(names):
        found = ", ".join(f"{name:.30}" for name in names[:8])
        cause = f"expected columns named question (or problem) and answer, but found {found!r}"
        raise FileError(path, cause, line=row.line)
    column = next(name for name in columns if name in names)
    if names.count(column) > 1:
        raise FileError(path, f"more than one column is named {column}", line=row.line)
    value = dict(row.cells)[column]
    if value is not None and not isinstance(value, str | Decimal):
        raise FileError(path, f"the {column} must be text or a number", line=row.line)
    text = "" if value is None else str(value).replace("\r\n", "\n").strip()
    if not text:
        raise FileError(path, f"the {column} is empty", line=row.line)
    if re.search("[\ud800-\udfff]", text):
        raise FileError(path, f"the {column} holds half of a surrogate pair", line=row.line)
    return text


def _uses_decimal_commas(path: Path, answers: list[tuple[Row, str]]) -> bool:
    """Spreadsheets separate cells by semicolons where 2,5 means two and a half."""
    if answers[0][0].delimiter != ";":
        return False
    clear = [
        (row, answer)
        for row, answer in answers
        if _DECIMAL_COMMA.fullmatch(answer) and not _ONE_GROUP.fullmatch(answer)
    ]
    for row, answer in answers:
        if clear and _ONE_GROUP.fullmatch(answer):
            whole, decimal = re.sub("[.,]", "", answer), answer.replace(".", ",") + "0"
            cause = f"the answer {answer} is ambiguous; write {whole} or {decimal}"
            raise FileError(path, cause, line=row.line)
        if "," in answer and _ONE_GROUP.fullmatch(answer):
            _log.warning(
                "%s, line %d: %s is read as %s", path, row.line, answer, _plain_number(answer)
            )
    if clear:
        row, answer = clear[0]
        _log.warning("%s, line %d: the comma in %s is read as a point", path, row.line, answer)
    return bool(clear)


def _final_answer(path: Path, row: Row, solution: str, decimal_commas: bool) -> str:
    if row.delimiter and (negative := _ACCOUNTANTS_NEGATIVE.fullmatch(solution)):
        digits = negative[1] or negative[2]
        cause = f"the answer {solution} is ambiguous; write {digits} or -{digits}"
        raise FileError(path, cause, line=row.line)
    if FINAL_ANSWER_MARK in solution:
        answer = solution.rpartition(FINAL_ANSWER_MARK)[2].strip()
    elif decimal_commas and _DECIMAL_COMMA.fullmatch(solution):
        answer = re.sub(r"[.\s']", "", solution).replace(",", ".")
    else:
        answer = extract_answer_from_boxed(solution) or solution
    if not answer:
        raise FileError(path, f"nothing follows {FINAL_ANSWER_MARK} in the answer", line=row.line)
    return _plain_number(answer)
