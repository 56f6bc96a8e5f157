"""What a chat template does with tools. Its source can mislead, so small chats are rendered."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from scaffold_cpu._native import RequestError

from .formats import FORMATS, PYTHONIC
from .formats.base import CallFormat
from .parser import ReplyFormat, ReplyParser, ThinkingState
from .tools import read_tool_use

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]] | None
Render = Callable[[list[Message], Tools], str]

_NAME, _VALUES, _RESULT = "probe_tool", ("probe_one", "probe_two"), "probe_result"
_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"name": _NAME, "description": "Looks up a key.", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _TOOL}]
_QUESTION = {"role": "user", "content": "Look it up."}


class TemplateCapabilities:
    """What a template can show. Each is probed on first use, so a plain chat pays for none.

    Some templates act on the system message, or on whether there are tools, so both are given.
    """

    def __init__(
        self,
        render: Render,
        system: list[Message],
        *,
        offers_tools: bool,
        has_token: Callable[[str], bool],
    ) -> None:
        self._has_token = has_token
        self._render = render
        self._system = system
        self._tools = _TOOLS if offers_tools else None

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._try([*self._system, _QUESTION], _TOOLS)

    @cached_property
    def shows_system(self) -> bool:
        return _RESULT in self._try([{"role": "system", "content": _RESULT}, _QUESTION], None)

    @cached_property
    def shows_unions(self) -> bool:
        union = {"anyOf": [{"type": "string", "enum": [_VALUES[0]]}, {"type": "null"}]}
        function = _TOOL | {"parameters": _SCHEMA | {"properties": {"key": union}}}
        tools = [{"type": "function", "function": function}]
        return _VALUES[0] in self._try([*self._system, _QUESTION], tools)

    @cached_property
    def shows_calls(self) -> bool:
        return _VALUES[0] in self._try_calls(1, self._tools)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        text = self._try_calls(2, self._tools)
        return all(value in text for value in _VALUES)

    @cached_property
    def shows_results(self) -> bool:
        """Shown as a user's turn counts too: SmolLM3 learnt so, and tags make it repeat calls."""
        return _RESULT in self._try(_round(1), self._tools)

    @cached_property
    def format(self) -> CallFormat | None:
        """The format in which the template writes past calls, or else tells the model to."""
        text = self._try_calls(1, _TOOLS)
        if _VALUES[0] in text:
            return next((format for format in FORMATS if _is_written_in(format, text)), None)
        text = self._try([_QUESTION], _TOOLS)
        named = (f for f in FORMATS if f.markers and all(marker in text for marker in f.markers))
        # Some of LFM2's templates never mention the format that their models write.
        return next(named, PYTHONIC if self._has_token(PYTHONIC.start) else None)

    def _try_calls(self, count: int, tools: Tools) -> str:
        turns = _round(count)
        return self._try(turns, tools) or self._try([*turns[:2], _QUESTION], tools)

    def _try(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self._render(messages, tools)
        except RequestError:
            return ""


def _function(value: str) -> dict[str, Any]:
    return {"name": _NAME, "arguments": {"key": value}}


def _round(count: int) -> list[Message]:
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": _function(value)}
        for index, value in enumerate(_VALUES[:count])
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": _NAME, "content": _RESULT}
        for call in calls
    ]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _is_written_in(format: CallFormat, text: str) -> bool:
    if not format.start:
        return format.show([_function(_VALUES[0])]) in text
    use = read_tool_use(_TOOLS, "auto", True)
    parser = ReplyParser(ReplyFormat(thinking=ThinkingState.UNEXPECTED, calls=format, use=use))
    start = text.rfind(format.start, 0, text.rfind(_VALUES[0]))
    parser.feed(text[start:], [], final=True)
    return any(_VALUES[0] in call.function.arguments for call in parser.tool_calls)
