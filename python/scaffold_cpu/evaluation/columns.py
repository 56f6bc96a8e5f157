"""What the columns of a problem file mean, with multiple choice in its published shapes."""

import ast
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from scaffold_cpu.answers import lettered_options

Cells = Mapping[str, Any]

# Both lists are in order of preference.
QUESTION_NAMES: tuple[str, ...] = (
    *("question", "problem", "question_text", "prompt", "query", "instruction"),
    *("input", "inputs", "content", "ctx", "goal", "sentence"),
)
ANSWER_NAMES: tuple[str, ...] = (
    *("answer", "final_answer", "answerkey", "answer_key", "correct_answer", "correct answer"),
    *("expected_answer", "target", "ground_truth", "gold", "label", "correct", "expected"),
    *("reference", "solution", "output", "answers", "golden_answers"),
)
# What a question may be about, in the order in which it is shown.
STORY_NAMES = ("context", "passage", "article", "paragraph", "story", "premise", "body", "table")
_LATEX_ARGUMENTS = r"(?:\\[A-Za-z]+|[_^])(?:\{(?!(?:question|problem)\})[^{}]*\})+"
_PLACEHOLDER = re.compile(rf"{_LATEX_ARGUMENTS}|\{{([^{{}}\n]+)\}}")
# A shell passes \n as two characters. LaTeX commands such as \neq stay as they are.
_TYPED_NEWLINE = re.compile(r"\\n(?!(?:e|eq|eg|u|ot|otin|abla|mid)\b)")
WHOLE_PROBLEM = ("question", "problem")
_LIST_NAMES = ("choices", "options", "answer_choices", "endings", "candidates")
_ONE_A_COLUMN = (
    *("", "option", "option_", "option ", "choice", "choice_", "choice "),
    *("answer", "op", "sol"),
)
WRONG_OPTION = re.compile(r"(?:distractor|incorrect[ _]answer)[ _]?\d")
_STRING = re.compile(r"""(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)(\s+(?=['"]))?""")
_LABELLED = re.compile(r"\(?([A-Za-z]) ?(?:\)|[.:] )\s*(.*)", re.DOTALL)


@lru_cache(maxsize=1024)
def column_name(column: Any) -> str:
    return str(column).replace("\ufeff", "").strip().strip('"').casefold()


def by_name(row: Mapping[str, Any]) -> dict[str, Any]:
    return {column_name(column): value for column, value in row.items()}


def with_floats(value: Any) -> Any:
    """With the numbers that `json.loads` gives, in place of exact ones."""
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, Mapping):
        return {key: with_floats(each) for key, each in value.items()}
    return [with_floats(each) for each in value] if isinstance(value, list) else value


def text_of(value: Any) -> str:
    if isinstance(value, bool | Mapping | list | tuple):
        return json.dumps(with_floats(value), ensure_ascii=False, default=str)
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def first_of(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    present = set(names)
    return next((name for name in wanted if name in present), None)


def with_newlines(template: str) -> str:
    return _TYPED_NEWLINE.sub("\n", template)


def placeholders(template: str) -> list[re.Match[str]]:
    """The `{name}`s of a template. The braces of `\\boxed{answer}` are LaTeX's."""
    return [found for found in _PLACEHOLDER.finditer(template) if found[1]]


@dataclass(frozen=True)
class Choices:
    columns: tuple[str, ...]
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """What the file calls them, if anything."""

    def lettered(self) -> str:
        return "\n".join(
            f"{a}. {text}" for a, text in zip(ascii_uppercase, self.texts, strict=False)
        )

    def are_in(self, question: str) -> bool:
        """Whether the question lists them already."""
        lettered = zip(ascii_uppercase, self.texts, strict=False)
        return all(re.search(rf"\b{a}[.):]", question) and text in question for a, text in lettered)


def options_in(cells: Cells, question: str, chosen: Sequence[str] = ()) -> Choices | None:
    """`chosen` is the user's word: a column with a list, or a column for each option."""
    if len(chosen) > 1:
        return _in_columns(cells, chosen)
    lists = {name: cells.get(name) for name in chosen or _LIST_NAMES}
    if isinstance(nested := cells.get("question"), Mapping) and not chosen:
        lists["question"] = nested.get("choices")
    for name, value in lists.items():
        if value is None:
            continue
        labels, texts = _labels_and_texts(value)
        if 1 < len(texts) <= len(ascii_uppercase):
            return Choices((name,), tuple(texts), tuple(labels))
    return None if chosen else _one_a_column(cells) or _right_among_wrong(cells, question)


def _labels_and_texts(value: Any) -> tuple[list[str], list[str]]:
    if isinstance(value, str):
        lines = value.strip().splitlines()
        is_lettered = _LABELLED.match(value.lstrip())
        value = literal(value) or is_lettered and [*lettered_options(value).values()] or lines
    if isinstance(value, Mapping):
        if isinstance(value.get("text"), list):
            return list(map(text_of, value.get("label") or ())), list(map(text_of, value["text"]))
        if all(len(str(label)) == 1 for label in value):
            return list(map(str, value)), list(map(text_of, value.values()))
    if not isinstance(value, list | tuple):
        return [], []
    if all(isinstance(each, Mapping) and "text" in each for each in value):
        return [text_of(e.get("label")) for e in value], [text_of(e["text"]) for e in value]
    texts = list(map(text_of, value))
    labelled = [found for text in texts if (found := _LABELLED.fullmatch(text))]
    if "".join(found[1].lower() for found in labelled) == ascii_lowercase[: len(texts)]:
        texts = [found[2] for found in labelled]
    return [], texts


def literal(cell: str) -> Any:
    """The list or dict that a cell spells as JSON or Python does, if any."""
    if cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # NumPy, and so pandas, writes no commas, and Python would join the strings.
            listed = _STRING.sub(lambda each: each[0] + "," * bool(each[1]), cell.strip())
            return ast.literal_eval(listed)
    return None


def _one_a_column(cells: Cells) -> Choices | None:
    for prefix in _ONE_A_COLUMN:
        for labels in (ascii_lowercase, "0123456789", "123456789")[: 3 if prefix else 1]:
            columns = list(takewhile(cells.__contains__, (prefix + label for label in labels)))
            if found := _in_columns(cells, columns, labels):
                return found
    return None


def _in_columns(cells: Cells, columns: Sequence[str], labels: str = "") -> Choices | None:
    """An empty cell keeps its place, unless no option follows it."""
    texts = [text_of(cells.get(name)) for name in columns]
    count = max((at + 1 for at, text in enumerate(texts) if text), default=0)
    if sum(map(bool, texts)) < 2:
        return None
    return Choices(tuple(columns[:count]), tuple(texts[:count]), tuple(labels[:count]))


def _right_among_wrong(cells: Cells, question: str) -> Choices | None:
    wrong = [name for name in cells if WRONG_OPTION.fullmatch(name)]
    right = [name for name in cells if re.fullmatch(r"correct[ _]answer", name)][:1]
    if not wrong or not right:
        return None
    # By a hash, so that the right one has no fixed place, and every run has the same order.
    texts = [text for name in right + wrong if (text := text_of(cells[name]))]
    texts.sort(key=lambda text: hashlib.sha256(ascii((question, text)).encode()).digest())
    return Choices(tuple(wrong), tuple(texts))


def _position(wanted: str, among: Sequence[str]) -> int | None:
    folded = [each.casefold() for each in among]
    if wanted in among:
        return among.index(wanted)
    return folded.index(wanted.casefold()) if wanted.casefold() in folded else None


def _by_label(answer: str, options: Choices) -> int | None:
    labels = options.labels if any(options.labels) else list(ascii_uppercase[: len(options.texts)])
    labelled = _LABELLED.fullmatch(answer)
    return _position(labelled[1] if labelled else answer.rstrip("."), labels)


def _counted_from(first: int) -> Callable[[str, Choices], int | None]:
    def position(answer: str, options: Choices) -> int | None:
        numbers = [str(first + n) for n in range(len(options.texts))]
        return _position(answer.removesuffix(".0"), numbers)

    return position


_READINGS: dict[str, Callable[[str, Choices], int | None]] = {
    "labels": _by_label,
    "the options' text": lambda answer, options: _position(answer, options.texts),
    "positions from 0": _counted_from(0),
    "positions from 1": _counted_from(1),
}


def answer_letters(
    rows: Sequence[tuple[Any, Choices]], warn: Callable[[str], None]
) -> list[str | None]:
    """The letter of each (answer, options), or None where the answer names no option.

    A 2 may be a position from 0 or from 1, or an option's text, so the whole file decides.
    """
    names = list(_READINGS)
    if all(isinstance(answer, int | Decimal) for answer, _ in rows):
        names.append(names.pop(1))
    found = {name: [_READINGS[name](text_of(a), options) for a, options in rows] for name in names}
    best = min(names, key=lambda name: found[name].count(None))
    positions = found[best]
    if None in positions:
        # A few rows may be faulty. If over a tenth fail, the others fit only by chance.
        if best.startswith("positions") and positions.count(None) * 10 > len(rows):
            positions = [None] * len(rows)
        named = zip(positions, found["labels"], found["the options' text"], strict=True)
        positions = [next((at for at in each if at is not None), None) for each in named]
    elif best != "labels":
        rivals = (n for n in names if None not in found[n] and found[n] != positions)
        if rival := next(rivals, None):
            warn(f"the answers are read as {best}, but could be {rival}; write letters to be sure")
    return [None if at is None else ascii_uppercase[at] for at in positions]
