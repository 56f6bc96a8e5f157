"""Finding the final answer in a model's text: what it has marked, or else what its prose says."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scaffold_cpu.text import split_thinking

from . import prose
from .compare import Comparer
from .numerals import without_fonts
from .questions import allows_any_order, kind_asked, lettered_options
from .spelling import items_of, json_spans, read, spelt_json
from .units import WithUnit

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]*[^\s${}.,])")
# An escaped brace is matched so that it can be skipped.
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# What may stand between the boxes of one answer, beside a word or mark that joins them.
_FILLER = re.compile(r"\\(?:q?quad|text|[()\[\],; ])|\b[A-Za-z](?:_\{?\w\}?)? ?=|[\s${}*]")
_JOINT = re.compile(r"[,;]?(?:and|or)|[,;，、和或]")
_LONGEST_GAP = 60
# A row of closing brackets may be the answer, with braces among them.
_ONLY_CLOSERS = re.compile(r"[\])>} ]*(?=\})")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)+)</answer>", re.DOTALL | re.IGNORECASE)
# A longer reply to an open question has only fragments to find.
_SHORT_REPLY = 80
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
    if (closers := _ONLY_CLOSERS.match(text, start, end)) and closers[0]:
        return closers[0]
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


@dataclass(frozen=True, eq=False)
class Extractor:
    """How votes and grades alike find a reply's answer. It never sees a reference."""

    kinds: Mapping[str, str] = field(default_factory=dict)
    """By question, what to look for where a reply does not mark its answer."""
    marks_answers: bool = False
    """Whether the prompt asked for a `####` line."""
    function: ExtractAnswer | None = None
    """The user's, in place of our rules."""

    def __call__(self, reply: str, question: str = "") -> str | None:
        """What a reply votes for: as `extract_answer`, but `x = 3` keeps its name."""
        answer = self.find(reply, question)
        if self.function:
            return answer or None
        it = read(answer)
        items = [it.named]
        if it.sort in ("expression", "word") and allows_any_order(question):
            items = sorted(items_of(it.named), key=lambda item: (read(item).values, item))
        return WithUnit.of(", ".join(items), it.unit) or None

    def find(self, reply: str, question: str = "") -> str:
        """The answer as it is written, but for an option, which is its letter."""
        if self.function:
            found = self.function(reply)
            return as_option("" if found is None else str(found), question)
        unfenced, kind = _FENCE.sub("", reply).strip(), self.kinds.get(question)
        if spelt_json(unfenced) and (kind in (None, "json") or unfenced.startswith("[")):
            return unfenced
        kind = kind or kind_asked(question)
        reply = (tagged := _tagged(reply)) or reply
        found = marked_answer(reply, marks_answers=self.marks_answers)
        # Tags may hold a whole sentence, which is read as a reply is.
        is_sentence = kind != "word" and len(tagged.split()) > 3 and read(tagged).sort == "word"
        found = found or ("" if is_sentence or prose.stated(tagged) else tagged)
        if kind == "prose" and len(reply) > _SHORT_REPLY:
            return found
        found = (
            found
            or (kind in ("auto", "json") and _last_json(reply, expected=kind == "json"))
            or prose.stated(reply, kind)
            or prose.closing_formula(reply)
            or _unstated(reply, "auto" if kind == "prose" else kind, question)
            or " ".join(reply.casefold().split()).strip(" .!")
        )
        found = as_option(found, question)
        return prose.opening_verdict(found) or found

    def before_the_cut(self, reply: str) -> str:
        """Of a reply that was cut off, the part that gives an answer, if it got that far."""
        if self.function or boxed_answer(reply) or _tagged(reply):
            return reply
        whole = prose.whole_sentences(reply)
        is_given = marked_answer(whole, marks_answers=self.marks_answers) or prose.stated(whole)
        return whole if is_given else ""


ballot = Extractor()


def _tagged(reply: str) -> str:
    """What the last `<answer>` tags hold, unless they only quote the prompt's."""
    return next((each.strip() for each in _TAGGED.findall(reply)[::-1] if each.strip(".… \n")), "")


def as_option(answer: str, question: str) -> str:
    """The letter of the option that `answer` names or spells, or the letters of several."""
    options = lettered_options(question)
    if not options or (it := read(answer)).text in options:
        return it.text if options else answer
    fits = [letter for letter, text in options.items() if Comparer(as_words=True)(text, answer)]
    if len(fits) != 1 or it.sort != "word":
        fits = [letter for letter, text in options.items() if Comparer()(text, answer)]
    if len(fits) == 1:
        return fits[0]
    letters = re.sub(r"[(),、 ]|\band\b", "", without_fonts(answer))
    if len(letters) == 1 and letters.upper() in options:
        return letters.upper()
    # In "AC, B" each item answers a question of its own.
    is_one_choice = "," not in answer or not re.search("[A-Z]{2}", answer)
    if is_one_choice and len(set(letters) & options.keys()) == len(letters) > 1:
        return "".join(sorted(letters)) if allows_any_order(question) else letters
    return answer


def extract_answer_with_regex(
    string: str, extract_regex: str = r"The final answer is (.+)$"
) -> str | None:
    """Group 1 of the first match, or None."""
    match = re.search(extract_regex, string)
    return match[1] if match else None


def marked_answer(text: str, *, marks_answers: bool = False) -> str:
    """What is boxed or follows `####`, or "". The mark comes first if the prompt asked for it."""
    if (boxed := boxed_answer(text)) and not read(boxed).unit and f"{boxed}}}" in text:
        boxed = prose.with_unit(boxed, "", text.rpartition(f"{boxed}}}")[2])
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
