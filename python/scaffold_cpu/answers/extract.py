"""Finding the final answer in a model's text: what it has marked, or else what its prose says."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from scaffold_cpu.text import split_thinking

from . import prose
from .spelling import json_spans, read, spelt_json

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]*[^\s${}.,])")
# An escaped brace is matched so that it can be skipped.
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# What may stand between the boxes of one answer, beside a word or mark that joins them.
_FILLER = re.compile(r"\\(?:q?quad|text|[()\[\],; ])|\b[A-Za-z](?:_\{?\w\}?)? ?=|[\s${}*]")
_JOINT = re.compile(r"[,;]?(?:and|or)|[,;，、和或]")
_LONGEST_GAP = 60
ExtractAnswer = Callable[[str], str | None]

FINAL_ANSWER_MARK = "####"
# `####` also starts a Markdown heading.
_HEADING = (
    r"\*{0,2}(?:(?i:step|part|case) [0-9]|"
    r"[0-9]{1,2}(?:[.):]\*{0,2} +[^\s0-9]| [A-Z][a-z]+ [A-Za-z])"
    r"|(?i:solution|explanation|conclusion|(?:final )?answer)[:* ]{0,4}$)"
)
_MARK = r"(?<!#)#{4,}[ \t]*"
# Models run on after this line, and no stop string can describe it.
FINISHED_ANSWER_LINE = rf"{_MARK}(?=[^\s#])(?!{_HEADING})"
_MARKED_LINE = re.compile(rf"{_MARK}(?:\n *)?(?=[^\s#])(?!{_HEADING})(.*)", re.MULTILINE)
_LEAD_IN = re.compile(r"^(?:the )?(?:final )?answer(?: is\b:?|:)", re.IGNORECASE)
_BOLD = re.compile(r"(?<!\S)\*\*([^*]+)\*\*")
_FENCE = re.compile(r"```(?:json)?")


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def extract_answer_from_boxed(string: str) -> str | None:
    """The content of the last `\\boxed{...}`; None if there is none, or it is never closed."""
    boxes = list(_BOX.finditer(string))
    return _content(string, boxes[-1].end(), len(string)) if boxes else None


def final_boxes(text: str) -> list[str]:
    """The last box that is closed and not empty, with those that "and" or a comma join to it.

    A model that repeats itself is often cut off inside a box, or quotes the prompt's empty one.
    """
    run: list[_Box] = []
    for box in _filled_boxes_backwards(text):
        if run and not _joined(box, text[box.end : run[-1].start], run[-1]):
            break
        run.append(box)
    return [box.content for box in reversed(run)] or _BARE_BOX.findall(text)[-1:]


def _filled_boxes_backwards(text: str) -> Iterator[_Box]:
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content = _content(text, box.end(), end) or ""
        if content.strip():
            yield _Box(box.start(), box.end() + len(content) + 1, content.strip())
        end = box.start()


def _joined(first: _Box, gap: str, second: _Box) -> bool:
    if len(gap) > _LONGEST_GAP:
        return False
    if joint := _FILLER.sub("", gap):
        return bool(_JOINT.fullmatch(joint))
    # With nothing between them, the second is a correction, unless it is of another variable.
    names = [box.content.rpartition("=")[0].strip() for box in (first, second)]
    return all(names) and names[0] != names[1]


def _content(text: str, start: int, end: int) -> str | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def extract_answer(text: str) -> str | None:
    """The final answer of the reply, whatever the thinking says. None if there is no reply.

    The answer is normalised, so that `$1,200.00` and `\\boxed{1200}` compare equal.
    """
    return read(ballot.find(split_thinking(text).reply)).text or None


@dataclass(frozen=True)
class Extractor:
    """Our own rules, as a vote's `extract_answer`. A vote also gives them its question."""

    kind: str = "auto"
    """What to look for where the reply does not mark its answer."""
    marks_answers: bool = False
    """Whether the prompt asked for a `####` line."""

    def __call__(self, reply: str, question: str = "") -> str | None:
        """What a reply votes for: as `extract_answer`, but `x = 3` keeps its name."""
        return read(self.find(reply, question)).named or None

    def find(self, reply: str, question: str = "") -> str:
        """The answer as it is written."""
        unfenced, kind = _FENCE.sub("", reply).strip(), self.kind
        if kind in ("auto", "json") and spelt_json(unfenced):
            return unfenced
        found = (
            marked_answer(reply, marks_answers=self.marks_answers)
            or (kind in ("auto", "json") and _last_json(reply, expected=kind == "json"))
            or prose.stated(reply, numeric=kind == "number")
            or prose.closing_formula(reply)
            or _unstated(reply, kind, question)
        )
        return found or " ".join(reply.casefold().split()).strip(" .!")


ballot = Extractor()


def extract_answer_with_regex(
    string: str, extract_regex: str = r"The final answer is (.+)$"
) -> str | None:
    """Group 1 of the first match, or None."""
    match = re.search(extract_regex, string)
    return match[1] if match else None


def marked_answer(text: str, *, marks_answers: bool = False) -> str:
    """What is boxed or follows `####`, or "". The mark comes first if the prompt asked for it."""
    boxed = boxed_answer(text)
    if boxed and not marks_answers:
        return boxed
    marks = list(_MARKED_LINE.finditer(text))
    end = len(text.rstrip())
    if not marks_answers and [mark[1].strip(". ") for mark in marks[:2]] == ["1", "2"]:
        return ""
    for mark in marks:
        line = _LEAD_IN.sub("", _BOLD.sub(r"\1", mark[1])).strip()
        if line and marks_answers:
            return boxed_answer(line) or line
        is_title = mark.end() < end and re.search(r" [A-Z]|( [a-z]+){3}", line)
        if not is_title and read(line).sort == "number":
            return line
    return boxed


def boxed_answer(text: str) -> str:
    """The last box, or the last boxes as a list. A value that is given twice counts once."""
    readings = ((read(box), box) for box in final_boxes(text))
    return ", ".join(
        {(each.name, each.values[:1] or each.text): box for each, box in readings}.values()
    )


def _last_json(text: str, *, expected: bool) -> str | None:
    """Unless JSON is `expected`, brackets count only where nothing else could be meant."""
    for start, end in reversed(json_spans(text)):
        value = text[start:end]
        has_text = '"' in value
        fenced = text[end : end + 8].lstrip().startswith("```")
        own_line = text[start - 1 : start] == "\n" and not text[end : end + 8].strip()
        if fenced or own_line or has_text and (expected or not re.search(r"\d", text[end:])):
            return value
        if not expected:
            return None
    spans = json_spans(text)
    return text[slice(*spans[-1])] if spans else None


def _unstated(reply: str, kind: str, question: str) -> str | None:
    if kind in ("auto", "letter") and (
        letter := prose.chosen_letter(reply, anywhere=kind == "letter")
    ):
        return letter
    if kind in ("auto", "letter", "word") and (
        words := prose.concluded_words(reply, expected=kind != "auto")
    ):
        return words
    if kind == "date" and (date := prose.last_date(reply)):
        return date
    is_word = kind == "word" and read(reply).sort == "word"
    return None if is_word else prose.last_value(reply, question)
