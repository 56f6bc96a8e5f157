"""Counting equal answers. A tool call is compared whole: its text has no answer to look for."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from json import dumps
from typing import Any

from scaffold_cpu.text import PreparedChat

from .compare import SameAnswer
from .extract import ExtractAnswer, ballot, extract_answer_from_boxed
from .spelling import read, spelt_json


class Calls(str):
    """A ballot that equals only the same calls, in any order and any spelling of their JSON."""

    @classmethod
    def of(cls, calls: Iterable[Any]) -> "Calls":
        """From `ToolCall` objects, or their dicts."""
        return cls("; ".join(sorted(map(_spelt, calls))))


def ballot_for(chat: PreparedChat, question: str) -> ExtractAnswer | None:
    """The `extract_answer` for the unparsed replies to a chat. None if it offers no tools."""
    if not chat.format.use.tools:
        return None
    # A vote has taken the thinking off already.
    replies = chat.after_thinking()

    def extract_answer(reply: str) -> str | None:
        parser = replies.new_parser()
        parser.feed(reply, [], final=True)
        return Calls.of(parser.tool_calls) if parser.tool_calls else ballot(reply, question)

    return extract_answer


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
    placed: dict[str, AnswerGroup] = {}
    for index, answer in enumerate(answers):
        if answer is None:
            continue
        # A user's `extract_answer` may give what cannot be hashed.
        group = placed.get(answer) if isinstance(answer, str) else None
        if group is None and not isinstance(answer, Calls):
            others = (each for each in groups if not isinstance(each.answer, Calls))
            group = next((each for each in others if same_answer(each.answer, answer)), None)
        if group is None:
            groups.append(group := AnswerGroup(answer, [], 0))
        if isinstance(answer, str):
            placed[answer] = group
        group.samples.append(index)
        group.votes += 1 if weights is None else weights[index]
    return sorted(groups, key=lambda group: -group.votes)


def short_labels(groups: Sequence[AnswerGroup]) -> list[str]:
    """`8` for the ballot `x=8`, unless only the name tells it from another group."""
    values = [g.answer if isinstance(g.answer, Calls) else read(g.answer).text for g in groups]
    counts = Counter(values)
    return [v if counts[v] == 1 else g.answer for v, g in zip(values, groups, strict=True)]
