"""Problems: what the model is shown and the reference answer, from the rows of a file."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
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

from .columns import (
    ANSWER_NAMES,
    WRONG_OPTION,
    answer_letters,
    by_name,
    column_name,
    literal,
    text_of,
    with_floats,
)
from .layout import ColumnMapping, DividedRow, Layout
from .tables import read_rows, rows_of_dicts

_log = logging.getLogger(__name__)

Problems = str | PathLike[str] | Iterable[Mapping[str, Any]]

# A reference with more words than this is a worked solution whose answer was not found.
_MOST_WORDS = 30
_IDENTIFIERS = ("id", "task_id", "entry_point")
_UNCLEAR_DATE = re.compile(r"(?:(?:0?[1-9]|1[0-2])[/.]){2}\d{4}")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([.\s']\d{3})+),\d+")
_SURE_COMMA = re.compile(r".*,(?:\d\d?|\d{4,})")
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
    # Each of these is a right answer.
    references: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    layout: Layout | None = field(default=None, kw_only=True, compare=False, repr=False)
    # If it asks for code: the snippets that must run after it. Its `answer` is that they pass.
    tests: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def visible(self) -> dict[str, Any]:
        """The columns that a method may see. Any other might give the answer away."""
        it = self.layout
        shown = {*_IDENTIFIERS, *((*it.question, *it.choices, *it.template) if it else ())}
        shown -= set(it.answer if it else ())
        # Of a right answer among distractors, the wrong ones would tell which it is.
        return {
            name: deepcopy(cell)
            for name, cell in self.row.items()
            if column_name(name) in shown and not WRONG_OPTION.fullmatch(column_name(name))
        }

    @property
    def asked(self) -> str:
        """All that the model is shown of it, without the template's own words."""
        others = (text for text in self.shown.values() if text not in self.question)
        return "\n".join([self.question, *others])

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
    source: Problems, *, encoding: str | None = None, **mapping: Any
) -> list[Problem]:
    """All of a file, or of rows as dicts, or else a `FileError`. See `ColumnMapping`."""
    layout, delimiter = ColumnMapping(**mapping), None
    name: Path | str = "the problems"
    if isinstance(source, str | PathLike):
        rows, delimiter = read_rows(name := Path(source), layout.is_header, encoding)
    else:
        rows = rows_of_dicts(name, source)
    if not rows:
        raise FileError(name, "there are no problems in it")
    table = layout.divide(name, rows)
    cells = [parts.answer for parts in table]
    if delimiter:
        if table[-1].question.casefold().rstrip(":") in ("total", "sum"):
            raise FileError(name, "this is a row of totals, not a problem", rows[-1].line)
        cells = _from_spreadsheet(name, [(p.row.line, p.answer) for p in table], delimiter)
    lists = [_accepted(parts, is_csv=bool(delimiter)) for parts in table]
    letters = _letters(name, {at: parts for at, parts in enumerate(table) if not lists[at]})
    problems = [
        _problem(name, parts, cells[at], letters.get(at), lists[at], layout)
        for at, parts in enumerate(table)
    ]
    _warn_of_doubtful_references(name, problems)
    return problems


def unseen_text(problems: Iterable[Problem]) -> list[str]:
    """The columns that hold words, are not shown to the model, and are not named for an answer."""
    cells = ((p.layout, *cell) for p in problems if not p.tests for cell in by_name(p.row).items())
    unseen = (n for it, n, value in cells if it and n in it.not_shown and " " in text_of(value))
    return [name for name in dict.fromkeys(unseen) if name not in ANSWER_NAMES]


def _accepted(parts: DividedRow, *, is_csv: bool) -> tuple[str, ...]:
    """The answers of a reference that lists several, each of which is right."""
    if parts.tests:
        return ()
    value = literal(parts.answer) if is_csv else parts.cells.get(parts.answer_column or "")
    if isinstance(value, Mapping):  # As TriviaQA and SQuAD give them.
        value = value.get("aliases") or "answer_start" in value and value.get("text")
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        return ()
    # Beside options, several letters are to be chosen together.
    is_choice = parts.options and value and all(re.fullmatch("[A-Z]", each) for each in value)
    return ("".join(sorted(value)),) if is_choice else tuple(filter(str.strip, value))


def _warn_of_doubtful_references(source: Path | str, problems: list[Problem]) -> None:
    def warn(doubtful: list[Problem], cause: str) -> None:
        if doubtful:
            first, cause = doubtful[0], cause.format(len(doubtful))
            _log.warning("%s", FileError(source, cause, first.line, first.item))

    warn(
        [each for each in problems if all(map(_is_unreduced, each.references))],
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
        "the question may be in more than one column: see --prompt-template",
    )


def _is_unreduced(answer: str) -> bool:
    is_long = len(re.findall(r"(?<!\S)[^\W\d]{2,}(?!\S)", answer)) > _MOST_WORDS
    return is_long and final_reference(answer) == answer and kind_of(answer) != "json"


def _letters(source: Path | str, table: Mapping[int, DividedRow]) -> dict[int, str | None]:
    """The right option's letter, by the row's position."""
    choices = {
        at: (parts.cells[parts.answer_column], parts.options)
        for at, parts in table.items()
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
        _log.warning("%s: a, b, ... are read as options; --choices-column none says not", source)
    return dict(zip(choices, letters, strict=True))


def _problem(
    source: Path | str,
    parts: DividedRow,
    cell: str,
    letter: str | None,
    accepted: tuple[str, ...],
    mapping: ColumnMapping,
) -> Problem:
    line, item, pairs = parts.row
    question, shown, layout = mapping.compose(parts)
    answer = letter or _final_answer(cell)
    if cell and not answer:
        raise FileError(source, f"nothing follows {FINAL_ANSWER_MARK}", line, item)
    if re.search("[\ud800-\udfff]", "".join((question, cell, *shown.values()))):
        raise FileError(source, "the problem holds half of a surrogate pair", line, item)
    # The plainest spelling of a price has lost its currency.
    references = accepted or (cell if cell and answer == plain_number(cell) else answer,)
    return Problem(
        question=question,
        answer=answer,
        solution=parts.tests.solution if parts.tests else letter or (*accepted, parts.answer)[0],
        line=line,
        item=item,
        row={name: with_floats(value) for name, value in pairs},
        shown=shown,
        bare=(parts.question, _last_answer(cell)),
        references=references,
        layout=layout,
        tests=parts.tests.all if parts.tests else (),
    )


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
    # Spreadsheets separate cells by semicolons where 2,5 means two and a half. Otherwise it is a
    # list, unless the column holds nothing but such numbers.
    numbers = [answer for _, answer in cells if re.fullmatch(r"[-+]?[\d.\s']+(,\d+)?", answer)]
    is_european = len(numbers) == len(cells) and any(map(_SURE_COMMA.fullmatch, numbers))
    commas = (delimiter == ";" or is_european) and _uses_decimal_commas(path, cells)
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
        _log.warning("%s, line %d: %s is read as a decimal, not a list", path, *clear)
    return clear is not None
