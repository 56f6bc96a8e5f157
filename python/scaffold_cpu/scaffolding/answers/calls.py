"""Votes on tool calls. A call is compared whole: its text has no final answer to look for."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from json import dumps
from typing import Any

from scaffold_cpu.text.chat import PreparedChat
from scaffold_cpu.text.chat.reply import Thinking

from .extract import ExtractAnswer, ballot
from .json_values import spelt_json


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
    replies = replace(chat, format=replace(chat.format, thinking=Thinking.UNEXPECTED))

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
