"""Counting equal answers. A tool call is compared whole: its text has no answer to look for."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from json import dumps
from typing import Any
from zlib import crc32

from scaffold_cpu.text import PreparedChat

from .code import program_in
from .compare import Comparer, SameAnswer
from .extract import Extractor, ballot, extract_answer_from_boxed
from .spelling import read, spelt_json
from .units import WithUnit

# With more groups than this, an answer meets only those that share a key with it.
_FEW = 16


class Calls(str):
    """A ballot that equals only the same calls, in any order and any spelling of their JSON."""

    @classmethod
    def of(cls, calls: Iterable[Any]) -> "Calls":
        """From `ToolCall` objects, or their dicts."""
        return cls("; ".join(sorted(map(_spelt, calls))))


class CallExtractor(Extractor):
    """For the unparsed replies to a chat that offers tools."""

    def __init__(self, chat: PreparedChat) -> None:
        super().__init__()
        # A vote has taken the thinking off already.
        self._replies = chat.after_thinking()

    def __call__(self, reply: str, question: str = "") -> str | None:
        parser = self._replies.new_parser()
        parser.feed(reply, [], final=True)
        return Calls.of(parser.tool_calls) if parser.tool_calls else ballot(reply, question)


class CodeExtractor(Extractor):
    """Where a question's kind is code, a reply votes for its very program."""

    def __call__(self, reply: str, question: str = "") -> str | None:
        if self.function or self.kinds.get(question) != "code":
            return super().__call__(reply, question)
        program = program_in(reply, question)
        return program and Calls(f"program {crc32(ascii(program).encode()):08x}")

    def before_the_cut(self, reply: str) -> str:
        return reply if "code" in self.kinds.values() else super().before_the_cut(reply)


def _spelt(call: Any) -> str:
    function = call["function"] if isinstance(call, Mapping) else vars(call.function)
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else dumps(arguments, default=str)
    return f"{function['name']}({spelt_json(text) or text})"


def get_majority_result(
    results: Sequence[Any],
    result_extractor: Callable[[Any], Any] = lambda result: result,
    result_validator: Callable[[Any], bool] = lambda answer: True,
) -> tuple[int | None, Any]:
    """(index, answer) of the commonest valid answer, or (None, None) if there is none."""
    found = map(result_extractor, results)
    groups = tally(each if each is not None and result_validator(each) else None for each in found)
    return (groups[0].samples[0], groups[0].answer) if groups else (None, None)


def get_digit_majority_vote_result(results: Sequence[str]) -> tuple[int, str | None]:
    """(index, answer) of the commonest all-digit boxed answer, or (0, None) if there is none."""
    index, answer = get_majority_result(results, extract_answer_from_boxed, str.isdigit)
    return index or 0, answer


@dataclass
class AnswerGroup:
    answer: str
    # The indices of the samples that gave it.
    samples: list[int]
    votes: float


def tally(
    answers: Iterable[str | None],
    same_answer: SameAnswer = operator.eq,
    weights: Sequence[float] | None = None,
) -> list[AnswerGroup]:
    """Group equal answers, most votes first and the earliest first among ties. None abstains."""
    groups: list[AnswerGroup] = []
    # Comparing can be slow, so each spelling is placed once.
    placed: dict[Hashable, AnswerGroup] = {}
    by_key: defaultdict[Hashable, list[AnswerGroup]] = defaultdict(list)
    filed = 0
    for index, answer in enumerate(answers):
        if answer is None:
            continue
        # A user's `extract_answer` may give what cannot be hashed.
        spelling = (answer, getattr(answer, "unit", "")) if isinstance(answer, str) else index
        if (group := placed.get(spelling)) is None and not isinstance(answer, Calls):
            rivals = groups
            if isinstance(answer, str) and same_answer is operator.eq:
                rivals = []
            elif isinstance(answer, str) and isinstance(same_answer, Comparer) and groups[_FEW:]:
                for each in groups[filed:]:
                    for key in (
                        same_answer.keys(each.answer) if isinstance(each.answer, str) else ()
                    ):
                        by_key[key].append(each)
                filed, keys = len(groups), same_answer.keys(answer)
                found = (each for key in keys for each in by_key[key][-_FEW:])
                rivals = sorted(found, key=lambda each: each.samples[0])
            others = (each for each in rivals if not isinstance(each.answer, Calls))
            group = next((each for each in others if same_answer(each.answer, answer)), None)
        if group is None:
            groups.append(group := AnswerGroup(answer, [], 0))
        elif getattr(answer, "unit", "") and not getattr(group.answer, "unit", ""):
            group.answer = WithUnit.of(group.answer, read(answer).unit)  # No other may join now.
        placed[spelling] = group
        group.samples.append(index)
        group.votes += 1 if weights is None else weights[index]
    return sorted(groups, key=lambda group: -group.votes)


def may_be_slow(answers: Iterable[Any], same_answer: SameAnswer) -> bool:
    """Whether comparing them may wait for math-verify."""
    if not isinstance(same_answer, Comparer):
        return False
    texts = {each for each in answers if isinstance(each, str) and not isinstance(each, Calls)}
    return len(texts) > 1 and any(read(text).sort == "expression" for text in texts)


def short_labels(groups: Sequence[AnswerGroup]) -> list[str]:
    """`8` for the ballot `x=8 cm`, unless only its name or unit tells it from another group."""
    values = [g.answer if isinstance(g.answer, Calls) else read(g.answer).text for g in groups]
    counts = Counter(values)
    return [
        value if counts[value] == 1 else f"{g.answer} {read(g.answer).unit}".strip()
        for value, g in zip(values, groups, strict=True)
    ]
