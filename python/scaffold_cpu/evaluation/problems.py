"""Problems: what the model is shown and the reference answer, from the rows of a file."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from scaffold_cpu.answers import (
    FINAL_ANSWER_MARK,
    boxed_answer,
    extract_answer_from_boxed,
    final_reference,
    kind_of,
    plain_number,
    spelt_json,
)
from scaffold_cpu.records import FileError

from .columns import answer_letters, with_floats
from .layout import ColumnMapping, DividedRow
from .tables import Row, read_rows

_log = logging.getLogger(__name__)

# A reference with more words than this is a worked solution whose answer was not found.
_MOST_WORDS = 30
_UNCLEAR_DATE = re.compile(r"(?:(?:0?[1-9]|1[0-2])[/.]){2}\d{4}")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([.\s']\d{3})+),\d+")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d+(\.\d+)?\)|[\d,.]+-")
_ONE_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Problem:
    # The whole problem: its story, question and lettered options, less what the template shows.
    question: str
    # The final answer alone, with a number in its plainest spelling, or an option's letter.
    answer: str
    # The whole answer cell, which is what a shot shows to the model.
    solution: str
    line: int
    # Its position from 1, if it is in a JSON array.
    item: int | None = None
    # Every column, under the file's own names.
    row: Mapping[str, Any] = field(default_factory=dict, kw_only=True, compare=False)
    # The text of each other column that the prompt template shows, by its name in lower case.
    shown: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False)
    # The question cell and the last box, where the problem is more than those.
    bare: tuple[str, str] | None = field(default=None, kw_only=True, compare=False, repr=False)

    @property
    def fingerprint(self) -> str:
        """Identifies the problem however its file was saved."""
        return _digest(self.question, self.answer, *sorted(self.shown.items()))

    @property
    def released_fingerprint(self) -> str:
        """Its fingerprint in a results file of version 1."""
        return _digest(*self.bare or (self.question, self.answer))

    @property
    def seed_key(self) -> int:
        """Differs between any two problems, or those with one answer would share their luck."""
        if not self.shown and (self.bare is None or self.bare[0] == self.question):
            # A plain question keeps the samples that it had in version 1.
            return int(self.released_fingerprint, 16)
        return int(_digest(self.question, *sorted(self.shown.items())), 16)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def read_problems(
    path: str | PathLike[str],
    *,
    answer_column: str | None = None,
    template: str | None = None,
    needs_answer: bool = True,
) -> list[Problem]:
    """Read a JSONL, JSON or CSV file whole, or raise `FileError`.

    `template` is the prompt template, whose columns are not also put into the question.
    """
    layout = ColumnMapping(answer_column, template, needs_answer)
    return _problems(Path(path), *read_rows(Path(path), layout.is_header), layout)


def problems_from_rows(
    rows: Iterable[Mapping[str, Any]],
    *,
    answer_column: str | None = None,
    template: str | None = None,
    needs_answer: bool = True,
) -> list[Problem]:
    """As `read_problems`, for dicts."""
    table = []
    for item, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise FileError("the problems", f"expected a dict, not {row!r:.40}", item=item)
        # A DataFrame gives NumPy's arrays and scalars.
        cells = [(name, v.tolist() if hasattr(v, "tolist") else v) for name, v in row.items()]
        table.append(Row(0, item, cells))
    return _problems(
        "the problems", table, None, ColumnMapping(answer_column, template, needs_answer)
    )


def _problems(
    source: Path | str, rows: list[Row], delimiter: str | None, layout: ColumnMapping
) -> list[Problem]:
    if not rows:
        raise FileError(source, "there are no problems in it")
    table = layout.divide(source, rows)
    cells = [parts.answer for parts in table]
    if delimiter:
        if table[-1].question.casefold().rstrip(":") in ("total", "sum"):
            raise FileError(source, "this is a row of totals, not a problem", rows[-1].line)
        cells = _from_spreadsheet(source, [(p.row.line, p.answer) for p in table], delimiter)
    letters = _letters(source, table)
    problems = [
        _problem(source, parts, cell, letters.get(at), layout)
        for at, (parts, cell) in enumerate(zip(table, cells, strict=True))
    ]
    layout.check_template(source, table)
    layout.warn_of_unseen_columns(source, table)
    _warn_of_doubtful_references(source, problems)
    return problems


def _warn_of_doubtful_references(source: Path | str, problems: list[Problem]) -> None:
    def warn(doubtful: list[Problem], cause: str) -> None:
        if doubtful:
            first, cause = doubtful[0], cause.format(len(doubtful))
            _log.warning("%s", FileError(source, cause, first.line, first.item))

    warn(
        [each for each in problems if _is_unreduced(each.answer)],
        "no final answer was found in {} of the references, so a reply must match all of one; "
        "box the answer, or use --answer-column or --grader",
    )
    warn(
        [each for each in problems if _UNCLEAR_DATE.fullmatch(each.answer)],
        "{} of the references are dates whose month is unclear, so a reply must spell them alike; "
        "write them as 2024-05-03",
    )
    answers: dict[tuple[str, ...], str] = {}
    warn(
        [
            p
            for p in problems
            if answers.setdefault((p.question, *p.shown.values()), p.answer) != p.answer
        ],
        "{} of the problems look to the model like an earlier one that has another answer; "
        "if a column tells them apart, put it in --prompt-template",
    )


def _is_unreduced(answer: str) -> bool:
    is_long = len(re.findall(r"(?<!\S)[^\W\d]{2,}(?!\S)", answer)) > _MOST_WORDS
    return is_long and final_reference(answer) == answer and kind_of(answer) != "json"


def _letters(source: Path | str, table: list[DividedRow]) -> dict[int, str | None]:
    """The right option's letter, by the row's position."""
    choices = {
        at: (parts.cells[parts.answer_column], parts.options)
        for at, parts in enumerate(table)
        if parts.options and parts.answer_column
    }
    letters = answer_letters(
        list(choices.values()), lambda text: _log.warning("%s: %s", source, text)
    )
    unnamed = [table[at] for at, letter in zip(choices, letters, strict=True) if not letter]
    if unnamed and not any(letters) and unnamed[0].options and unnamed[0].options.columns[0] == "a":
        # No answer names one, so the columns a, b, ... hold the problem's values, not options.
        for parts in unnamed:
            parts.options = None
    elif unnamed:
        cause = f"{len(unnamed)} of the answers name no option, and are graded as they stand"
        _log.warning("%s", FileError(source, cause, unnamed[0].row.line, unnamed[0].row.item))
    elif choices and all(o.columns[0] == "a" and str(a).isdecimal() for a, o in choices.values()):
        _log.warning(
            "%s: the columns a, b, ... are read as options; if they are not, rename them", source
        )
    return dict(zip(choices, letters, strict=True))


def _problem(
    source: Path | str, parts: DividedRow, cell: str, letter: str | None, layout: ColumnMapping
) -> Problem:
    line, item, pairs = parts.row
    question, shown = layout.compose(parts)
    answer = letter or _final_answer(cell)
    if cell and not answer:
        raise FileError(source, f"nothing follows {FINAL_ANSWER_MARK}", line, item)
    if re.search("[\ud800-\udfff]", "".join((question, cell, *shown.values()))):
        raise FileError(source, "the problem holds half of a surrogate pair", line, item)
    row = {name: with_floats(value) for name, value in pairs}
    bare = (parts.question, _last_answer(cell))
    solution = letter or parts.answer
    return Problem(question, answer, solution, line, item, row=row, shown=shown, bare=bare)


def _final_answer(cell: str) -> str:
    """As `_last_answer`, but an answer in several boxes, or one that is JSON, stays whole."""
    if spelt_json(cell):
        return cell
    _, mark, rest = cell.rpartition(FINAL_ANSWER_MARK)
    is_heading = bool(mark) and "\n" in rest.strip()
    last = (is_heading or not mark) and extract_answer_from_boxed(cell)
    if last and ((whole := boxed_answer(cell)) != last.strip() or is_heading):
        return whole or last
    return _last_answer(cell)


def _last_answer(cell: str) -> str:
    """What follows the last `####`, or else the last box, or else the cell."""
    if FINAL_ANSWER_MARK in cell:
        return plain_number(cell.rpartition(FINAL_ANSWER_MARK)[2].strip())
    return plain_number(extract_answer_from_boxed(cell) or cell)


def _from_spreadsheet(
    path: Path | str, cells: Sequence[tuple[int, str]], delimiter: str
) -> list[str]:
    """A CSV's (line, answer) cells, with decimal points. Refuses numbers of unclear meaning."""
    for line, answer in cells:
        if _ACCOUNTANTS_NEGATIVE.fullmatch(answer):
            fix = "write {0} or -{0}".format(answer.strip("()-"))
            raise FileError(path, f"the answer {answer} is ambiguous; {fix}", line)
    # Spreadsheets separate cells by semicolons where 2,5 means two and a half.
    commas = delimiter == ";" and _uses_decimal_commas(path, cells)
    return [
        re.sub(r"[.\s']", "", answer).replace(",", ".")
        if commas and _DECIMAL_COMMA.fullmatch(answer)
        else answer
        for _, answer in cells
    ]


def _uses_decimal_commas(path: Path | str, cells: Sequence[tuple[int, str]]) -> bool:
    unclear = {line: answer for line, answer in cells if _ONE_GROUP.fullmatch(answer)}
    commas = (cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell[1]))
    clear = next((cell for cell in commas if cell[0] not in unclear), None)
    for line, answer in unclear.items():
        if clear:
            fix = f"write {re.sub('[.,]', '', answer)} or {answer.replace('.', ',')}0"
            raise FileError(path, f"the answer {answer} is ambiguous; {fix}", line)
        if "," in answer:
            _log.warning("%s, line %d: %s is read as %s", path, line, answer, plain_number(answer))
    if clear:
        _log.warning("%s, line %d: %s is read as a decimal", path, *clear)
    return clear is not None
