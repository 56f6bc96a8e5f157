"""Which cells of a row are the problem, which is its answer, and what the model is shown."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold_cpu.records import FileError

from . import columns
from .columns import Choices, column_name, first_of, options_in, text_of
from .tables import Row

_log = logging.getLogger(__name__)

NOTHING_TO_SHOW = "the prompt template must contain {question}, or another of the columns"


@dataclass
class DividedRow:
    row: Row
    cells: dict[str, Any]
    question_column: str | None
    answer_column: str | None
    question: str
    answer: str
    options: Choices | None


class ColumnMapping:
    """What the user asked for: an answer column, and the columns of a prompt template."""

    def __init__(self, answer_column: str | None, template: str | None, needs_answer: bool) -> None:
        self._answer_column = answer_column
        self._answer_names = (
            (column_name(answer_column),) if answer_column else columns.ANSWER_NAMES
        )
        self._needs_answer = needs_answer or bool(answer_column)
        found = columns.placeholders(columns.with_newlines(template or "{question}"))
        self.placeholders = list(dict.fromkeys(column_name(each[1]) for each in found))
        self.shows_question = any(name in self.placeholders for name in columns.WHOLE_PROBLEM)

    def is_header(self, header: Iterable[str]) -> bool:
        names = set(header)
        asks = first_of((*columns.QUESTION_NAMES, *self.placeholders), names)
        return bool(asks and (first_of(self._answer_names, names) or not self._needs_answer))

    def divide(self, source: Path | str, rows: list[Row]) -> list[DividedRow]:
        # Some files have a column that is named for the answer, and empty in every row.
        filled = {
            column_name(name) for row in rows for name, cell in row.cells if cell not in (None, "")
        }
        return [self._parts(source, row, filled) for row in rows]

    def compose(self, parts: DividedRow) -> tuple[str, dict[str, str]]:
        """What `{question}` stands for, and the text of the template's other columns."""
        shown = {name: text_of(parts.cells[name]) for name in self._shown(parts)}
        before, after = self._story(parts)
        options = parts.options
        if options and len(options.columns) == 1 and options.columns[0] in shown:
            shown[options.columns[0]] = options.lettered()
        pieces = [text_of(parts.cells[name]) for name in before]
        pieces = [story for story in pieces if story not in parts.question]
        pieces += [parts.question, *(text_of(parts.cells[name]) for name in after)]
        if options and not shown.keys() & options.columns and not options.are_in(parts.question):
            pieces.append(options.lettered())
        return "\n".join(filter(None, pieces)) or "\n".join(shown.values()), shown

    def check_template(self, source: Path | str, table: list[DividedRow]) -> None:
        for parts in table:
            if not self.shows_question and not self._shown(parts):
                raise FileError(source, NOTHING_TO_SHOW, parts.row.line, parts.row.item)
        for name in self.placeholders:
            lacking = [parts.row for parts in table if name not in self._shown(parts)]
            if name in columns.WHOLE_PROBLEM or not lacking:
                continue
            if len(lacking) < len(table):
                cause = f"the prompt template shows the column {name}, which is missing here"
                raise FileError(source, cause, lacking[0].line, lacking[0].item)
            if re.fullmatch(r"[^\W\d]\w{2,}", name):
                why = "holds the reference" if name == table[0].answer_column else "is not there"
                _log.warning("%s: {%s} stays as it is, since that column %s", source, name, why)

    def warn_of_unseen_columns(self, source: Path | str, table: list[DividedRow]) -> None:
        unseen, needed = defaultdict(list), set()
        for parts in table:
            shown = self._shown(parts)
            options = parts.options.columns if parts.options else ()
            before, after = self._story(parts)
            own = {parts.question_column, *before, *after, *options}
            needed |= own
            seen = {parts.answer_column, *shown, *(own if self.shows_question else ())}
            if set(shown) & set(options):
                seen -= set(options) - set(shown)
            for name, value in parts.cells.items():
                if name not in seen and (name in own or not _repeats(value, parts.question)):
                    unseen[name].append(value)
        names = [
            name
            for name, values in unseen.items()
            if name in needed or columns.seems_part_of_the_problem(name, values)
        ]
        if names:
            _log.warning(
                "%s: the model is not shown %s; if it should be, put {%s} in --prompt-template",
                source,
                ", ".join(f"{name!r:.40}" for name in names),
                names[0][:40],
            )

    def _shown(self, parts: DividedRow) -> list[str]:
        # The reference is never shown: in a template, `{answer}` says where the model's should go.
        hidden = (parts.answer_column, *columns.WHOLE_PROBLEM)
        return [name for name in self.placeholders if name in parts.cells and name not in hidden]

    def _story(self, parts: DividedRow) -> tuple[list[str], list[str]]:
        """The columns that go before the question, and after it."""
        free = parts.cells.keys() - {parts.answer_column, *self._shown(parts)}
        before = [name for name in columns.story_columns(parts.cells) if name in free]
        has_input = parts.question_column == "instruction" and "input" in free
        return before, ["input"] if has_input else []

    def _parts(self, source: Path | str, row: Row, filled: set[str]) -> DividedRow:
        def refuse(cause: str) -> FileError:
            return FileError(source, cause, row.line, row.item)

        names = [column_name(name) for name, _ in row.cells]
        cells = {name: cell for name, (_, cell) in zip(names, row.cells, strict=True)}
        if not self.is_header(names):
            raise refuse(self._missing_columns(names))
        answer = first_of(self._answer_names, filled & cells.keys())
        answer = answer or first_of(self._answer_names, names)
        question = first_of(columns.QUESTION_NAMES, cells.keys() - {answer})
        if self.shows_question and not question:
            raise refuse(self._missing_columns(names))
        for name in (question, answer, *self.placeholders):
            if name and names.count(name) > 1:
                raise refuse(f"more than one column is named {name}")

        asked, given = cells.get(question or ""), cells.get(answer or "")
        asked = asked.get("stem", asked) if isinstance(asked, Mapping) else asked
        if answer == "final_answer" and isinstance(given, list):
            given = ", ".join(map(text_of, given))
        if isinstance(asked, Mapping | list | bool) or _is_no_number(asked):
            raise refuse(f"the {question} must be text or a number")
        if _is_no_number(given):
            raise refuse(f"the {answer} must be text, a number or JSON, not {given}")
        for name, value in ((question, asked), (answer if self._needs_answer else None, given)):
            if name and not text_of(value):
                raise refuse(f"the {name} is empty")
        options = options_in(
            {name: cell for name, cell in cells.items() if name != answer or "correct" in name}
        )
        return DividedRow(row, cells, question, answer, text_of(asked), text_of(given), options)

    def _missing_columns(self, names: list[str]) -> str:
        found = ", ".join(f"{name:.30}" for name in names[:12])
        answer = self._answer_column or "answer"
        return (
            f"expected columns named question (or problem) and {answer}, but found {found!r}; "
            "--prompt-template and --answer-column can name others"
        )


def _repeats(value: Any, question: str) -> bool:
    """Whether a cell is the question again, with or without its story."""
    text = text_of(value)
    return len(question) > 20 and question in text or len(text) > 20 and text in question


def _is_no_number(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
