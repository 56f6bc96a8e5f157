"""Which cells of a row are the problem, which is its answer, and what the model is shown."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from scaffold_cpu.answers import PASSED
from scaffold_cpu.records import FileError

from . import columns
from .code_problems import TEST_NAMES, CodeTests, is_published_code, tests_in
from .columns import WHOLE_PROBLEM, Choices, column_name, first_of, options_in, text_of
from .tables import Row

_log = logging.getLogger(__name__)

NOTHING_TO_SHOW = "the prompt template must contain {question}, or another of the columns"


@dataclass(frozen=True)
class Layout:
    """A row's columns, by what becomes of them."""

    question: tuple[str, ...]
    choices: tuple[str, ...]
    answer: tuple[str, ...]
    template: tuple[str, ...]
    not_shown: tuple[str, ...]


@dataclass
class DividedRow:
    row: Row
    cells: dict[str, Any]
    question_column: str | None
    answer_column: str | None
    question: str
    answer: str
    options: Choices | None
    tests: CodeTests | None = None


@dataclass(frozen=True)
class ColumnMapping:
    """What the user said about the columns. Where they said nothing, the names decide."""

    question_column: str | None = None
    choices_column: str | None = None
    answer_column: str | None = None
    template: str | None = None
    needs_answer: bool = True
    is_code: bool | None = False
    """None leaves it to each row's columns."""

    @cached_property
    def placeholders(self) -> list[str]:
        found = columns.placeholders(columns.with_newlines(self.template or "{question}"))
        return list(dict.fromkeys(column_name(each[1]) for each in found))

    @cached_property
    def _shows_question(self) -> bool:
        return any(name in self.placeholders for name in WHOLE_PROBLEM)

    def _has_tests(self, names: Collection[str]) -> bool:
        if self.is_code is None:
            has_answer = self.answer_column or first_of(
                columns.ANSWER_NAMES, {*names} - {"solution"}
            )
            return is_published_code(names) and not has_answer
        return self.is_code

    def _names(self, names: Collection[str]) -> tuple[Sequence[str], Sequence[str]]:
        """Those that the question's column may have, and the answer's, in a row with `names`."""
        question, answer = self.question_column, self.answer_column
        questions, answers = columns.QUESTION_NAMES, columns.ANSWER_NAMES
        if self._has_tests(names):
            questions, answers = (*questions, "text"), (*TEST_NAMES, "answer")
        return (
            [column_name(question)] if question else questions,
            [column_name(answer)] if answer else answers,
        )

    def is_header(self, header: Iterable[str]) -> bool:
        questions, answers = self._names(names := set(header))
        has_answer = first_of(answers, names) or not (self.needs_answer or self.answer_column)
        return bool(has_answer and first_of((*questions, *self.placeholders), names))

    def divide(self, source: Path | str, rows: list[Row]) -> list[DividedRow]:
        # Some files have a column that is named for the answer, and empty in every row.
        filled = {
            column_name(name) for row in rows for name, cell in row.cells if cell not in (None, "")
        }
        table = [self._parts(source, row, filled) for row in rows]
        if self.choices_column not in (None, "none") and not any(each.options for each in table):
            raise FileError(source, f"no row has options in --choices-column {self.choices_column}")
        self._check_template(source, table)
        return table

    def compose(self, parts: DividedRow) -> tuple[str, dict[str, str], Layout]:
        """What `{question}` stands for, and the text of the template's other columns."""
        shown = {name: text_of(parts.cells[name]) for name in self._shown(parts)}
        free = parts.cells.keys() - {parts.answer_column, parts.question_column, *shown}
        story = [n for n in columns.STORY_NAMES if n in free and isinstance(parts.cells[n], str)]
        after = ["input"] if parts.question_column == "instruction" and "input" in free else []
        pieces = [text for n in story if (text := text_of(parts.cells[n])) not in parts.question]
        pieces += [parts.question, *(text_of(parts.cells[name]) for name in after)]
        choices = (options := parts.options) and options.columns or ()
        if options and len(choices) == 1 and choices[0] in shown:
            shown[choices[0]] = options.lettered()
        if options and not shown.keys() & choices and not options.are_in(parts.question):
            pieces.append(options.lettered())
        question = (*story, parts.question_column or "", *after) if self._shows_question else ()
        choices = choices if self._shows_question and not shown.keys() & choices else ()
        rest = parts.cells.keys() - {*question, *choices, *shown, parts.answer_column}
        unseen = sorted(name for name in rest if parts.cells[name] not in (None, "", []))
        answer = (parts.answer_column,) if parts.answer_column else ()
        layout = Layout(question, choices, answer, tuple(shown), tuple(unseen))
        return "\n".join(filter(None, pieces)) or "\n".join(shown.values()), shown, layout

    def _check_template(self, source: Path | str, table: list[DividedRow]) -> None:
        for parts in table:
            if not self._shows_question and not self._shown(parts):
                raise FileError(source, NOTHING_TO_SHOW, parts.row.line, parts.row.item)
        for name in self.placeholders:
            lacking = [parts.row for parts in table if name not in self._shown(parts)]
            if name in WHOLE_PROBLEM or not lacking:
                continue
            if len(lacking) < len(table):
                cause = f"the prompt template shows the column {name}, which is missing here"
                raise FileError(source, cause, lacking[0].line, lacking[0].item)
            if (start := re.split(r"[\[.!:]", name)[0]) != name and start in table[0].cells:
                raise FileError(source, f"a template takes whole columns, so not {{{name}}}")
            if re.fullmatch(r"[^\W\d]\w{2,}", name):
                why = "holds the reference" if name == table[0].answer_column else "is not there"
                _log.warning("%s: {%s} stays as it is, since that column %s", source, name, why)

    def _shown(self, parts: DividedRow) -> list[str]:
        # The reference is never shown: in a template, `{answer}` says where the model's should go.
        hidden = (parts.answer_column, *WHOLE_PROBLEM)
        return [name for name in self.placeholders if name in parts.cells and name not in hidden]

    def _parts(self, source: Path | str, row: Row, filled: set[str]) -> DividedRow:
        def refuse(cause: str) -> FileError:
            return FileError(source, cause, row.line, row.item)

        questions, answers = self._names(names := [column_name(name) for name, _ in row.cells])
        cells = {name: cell for name, (_, cell) in zip(names, row.cells, strict=True)}
        answer = first_of(answers, filled & cells.keys()) or first_of(answers, names)
        question = first_of(questions, cells.keys() - {answer})
        if not self.is_header(names) or not question and self._shows_question:
            found = ", ".join(f"{name:.30}" for name in names[:12])
            raise refuse(
                f"expected columns named {questions[0]} and {answers[0]}, but found {found!r}; "
                "--question-column and --answer-column can name others"
                + (", and --grader code runs tests" if first_of(TEST_NAMES, names) else "")
            )
        for name in (question, answer, *self.placeholders):
            if name and names.count(name) > 1:
                raise refuse(f"more than one column is named {name}")

        asked, given = cells.get(question or ""), cells.get(answer or "")
        asked = asked.get("stem", asked) if isinstance(asked, Mapping) else asked
        if answer == "final_answer" and isinstance(given, list):
            given = cells[answer] = ", ".join(map(text_of, given))
        if isinstance(asked, Mapping | list | bool) or _is_no_number(asked):
            raise refuse(f"the {question} must be text or a number")
        if _is_no_number(given):
            raise refuse(f"the {answer} must be text, a number or JSON, not {given}")
        for name, value in ((question, asked), (answer if self.needs_answer else None, given)):
            if name and not text_of(value):
                raise refuse(f"the {name} is empty")
        if answer and self._has_tests(names):
            try:
                tests = tests_in(cells, answer, text_of(asked))
            except ValueError as error:
                raise refuse(f"{answer}: {error}") from None
            whole = "\n".join(filter(None, [text_of(asked), tests.shown]))
            return DividedRow(row, cells, question, answer, whole, PASSED, None, tests)
        others = {name: cell for name, cell in cells.items() if name != answer or "correct" in name}
        chosen = [column_name(name) for name in (self.choices_column or "").split(",") if name]
        if chosen != ["none"] and (missing := set(chosen) - filled):
            raise refuse(f"--choices-column names {min(missing)}, but no row has that")
        options = options_in(others, text_of(asked), chosen)
        return DividedRow(row, cells, question, answer, text_of(asked), text_of(given), options)


def _is_no_number(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
