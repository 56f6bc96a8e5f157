"""The formats that write a tool's name, and then its arguments by keyword in brackets.

Their values are written nearly as JSON is: as Python's literals, or as Gemma 4's.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from scaffold_cpu._native import lark_literal
from scaffold_cpu.records import FunctionCall

from ..lark import ANY_TEXT, Lark, any_of
from ..reader import Mismatch, Reader, Reading
from ..tools import Tool, ToolUse
from .base import (
    PYTHON_WORDS,
    CallFormat,
    Function,
    Parameter,
    from_json,
    separate_parameters,
    texts_of,
    to_json,
)

GEMMA_QUOTE = '<|"|>'

_MAX_DEPTH = 100
_SCALAR = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"""[^:=,(){}\[\]<"'\n]*""")
_UNQUOTED = re.compile(r"""[^"'\\]*""")
_AFTER_VALUE = (",", ":", ")", "]", "}")
_FLOAT = re.compile(r"[+-]?(\d+\.\d*|\.\d+)([eE][+-]?\d+)?")
# JSON's own escapes, Python's for a code point, and whatever else JSON writes in another way.
_ESCAPES = re.compile(
    r"""(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\(x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})"""
    r"""|\\'|["\\\x00-\x1f]"""
)
_NAME = re.compile(r"[^({<\n]*")


def read_members(reader: Reader, equals: str, closing: str, depth: int = 0) -> Reading[str]:
    """Keys and values, from after the opening bracket, as a JSON object."""
    members: dict[str, str] = {}
    while (yield from has_more(reader, closing, is_first=not members)):
        key = (yield from _read_string(reader)) or to_json((yield from reader.run(_KEY)).strip())
        yield from reader.space()
        yield from reader.expect(equals)
        if key in members:
            raise Mismatch
        members[key] = yield from _read_value(reader, depth + 1)
    return "{" + ", ".join(f"{key}: {value}" for key, value in members.items()) + "}"


def has_more(reader: Reader, closing: str, *, is_first: bool) -> Reading[bool]:
    """Go on to a list's next item, or past its end."""
    yield from reader.space()
    is_separated = is_first or (yield from reader.skip(","))
    yield from reader.space()
    if (yield from reader.skip(closing)):
        return False
    if not is_separated:
        raise Mismatch
    return True


def _read_value(reader: Reader, depth: int) -> Reading[str]:
    """As JSON. Numbers stay as they are written."""
    if depth > _MAX_DEPTH:
        raise Mismatch
    yield from reader.space()
    if string := (yield from _read_string(reader)):
        return string
    if (yield from reader.skip("{")):
        return (yield from read_members(reader, ":", "}", depth))
    for opening, closing in ("[]", "()"):
        if (yield from reader.skip(opening)):
            items: list[str] = []
            while (yield from has_more(reader, closing, is_first=not items)):
                items.append((yield from _read_value(reader, depth + 1)))
            return f"[{', '.join(items)}]"
    word = yield from reader.run(_SCALAR)
    try:
        from_json(word := PYTHON_WORDS.get(word, word))
    except Mismatch:
        if not _FLOAT.fullmatch(word):
            raise
        return to_json(float(word))
    return word


def _read_string(reader: Reader) -> Reading[str | None]:
    """As JSON, if a string comes next."""
    parts: list[str] = []
    if (yield from reader.skip(GEMMA_QUOTE)):
        yield from reader.pass_on(parts.append, until=GEMMA_QUOTE)
        yield from reader.expect(GEMMA_QUOTE)
        return to_json("".join(parts))
    if (quote := (yield from reader.peek())) not in ("'", '"'):
        return None
    if (yield from reader.sees(quote * 3)):
        quote *= 3
    yield from reader.skip(quote)
    while True:
        parts.append((yield from reader.run(_UNQUOTED)))
        if not (mark := (yield from reader.peek())):
            raise Mismatch
        if (yield from reader.sees(quote)) and not (
            len(quote) == 3 and (yield from reader.sees(mark * 4))
        ):
            mark = quote
        yield from reader.skip(mark)
        if mark == "\\":
            mark += yield from reader.peek()
            yield from reader.skip(mark[1:])
        elif mark == quote:
            # Templates escape nothing, so models may not: only a quote in its place ends a string.
            mark += yield from reader.space()
            if (yield from reader.peek()) in _AFTER_VALUE:
                return '"' + _ESCAPES.sub(_in_json, "".join(parts)) + '"'
        parts.append(mark)


def _in_json(escape: re.Match[str]) -> str:
    return escape[1] or to_json(chr(int(escape[2][1:], 16)) if escape[2] else escape[0][-1])[1:-1]


class _Keywords(CallFormat):
    end: str
    opening: str
    equals: str
    comma: str
    closing: str

    @abstractmethod
    def _show_value(self, value: Any) -> str: ...

    @abstractmethod
    def _enforce_value(self, lark: Lark, parameter: Parameter, *, exact: bool) -> str:
        """JSON is read wherever a value is, so it serves for whatever only its grammar knows."""

    def _order(self, names: list[str]) -> list[str]:
        return names

    def _show_call(self, call: Function) -> str:
        arguments = self._show_members(call["arguments"])
        return f"{call['name']}{self.opening}{arguments}{self.closing}"

    def _show_members(self, members: Mapping[str, Any]) -> str:
        keys = (key if _SCALAR.fullmatch(key) else self._show_value(key) for key in members)
        values = map(self._show_value, members.values())
        return self.comma.join(map(self.equals.join, zip(keys, values, strict=True)))

    def _read_call(self, reader: Reader, use: ToolUse) -> Reading[FunctionCall]:
        if (tool := use.find((yield from reader.run(_NAME)).strip())) is None:
            raise Mismatch
        yield from reader.expect(self.opening)
        arguments = yield from read_members(reader, self.equals, self.closing)
        from_json(arguments)
        return FunctionCall(tool.name, arguments)

    def _enforce_call(self, lark: Lark, use: ToolUse) -> str:
        calls = (
            f"{lark_literal(tool.name + self.opening)} {self._enforce_arguments(lark, tool, use)}"
            for tool in use.tools
        )
        return f"{lark.rule(' | '.join(calls))} {lark_literal(self.closing)}"

    def _enforce_arguments(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        comma = lark_literal(self.comma)
        if not use.holds_to_schema(tool):
            text = self._enforce_value(lark, Parameter({"type": "string"}, False), exact=False)
            member = lark.rule(f"/[\\w-]+{self.equals}/ ({text} | {lark.json({})})")
            return f"({member} ({comma} {member})*)?"
        return any_of(
            [self._enforce_variant(lark, tool, each) for each in separate_parameters(tool)]
        )

    def _enforce_variant(self, lark: Lark, tool: Tool, parameters: dict[str, Parameter]) -> str:
        # From the last to the first: what may come if nothing has been written yet, and otherwise.
        comma, at_first, later = lark_literal(self.comma), "", ""
        for name in reversed(self._order(list(parameters))):
            value = self._enforce_value(lark, parameters[name], exact=tool.strict)
            member = lark.rule(f"{lark_literal(name + self.equals)} ({value})")
            if parameters[name].required:
                at_first, later = f"{member} {later}", lark.rule(f"{comma} {member} {later}")
            else:
                at_first = lark.rule(f"{member} {later} | {at_first}" if at_first else f"{member}?")
                later = lark.rule(f"({comma} {member})? {later}")
        return at_first


class Pythonic(_Keywords):
    """LFM2: `<|tool_call_start|>[name(key="text", n=3), ...]<|tool_call_end|>`."""

    start, end = markers = ("<|tool_call_start|>", "<|tool_call_end|>")
    opening, equals, comma, closing = "(", "=", ", ", ")"

    def show(self, calls: Sequence[Function]) -> str:
        return f"{self.start}[{', '.join(map(self._show_call, calls))}]{self.end}"

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        calls: list[FunctionCall] = []
        yield from reader.space()
        yield from reader.expect("[")
        while (yield from has_more(reader, "]", is_first=not calls)):
            calls.append((yield from self._read_call(reader, use)))
        yield from reader.space()
        yield from reader.expect_or_end(self.end)
        return calls

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        call = self._enforce_call(lark, use)
        more = f'(", " {call})*' if use.parallel else ""
        return f'"[" {call} {more} "]" {lark.marker(self.end)}'

    def _show_value(self, value: Any) -> str:
        return str(value) if isinstance(value, bool | None) else to_json(value)

    def _enforce_value(self, lark: Lark, parameter: Parameter, *, exact: bool) -> str:
        own = {"boolean": '"True" | "False"', "null": '"None"', "string": r"/'[^'\\\n]*'/"}
        spellings = [own[kind] for kind in own if {"type": kind} in parameter.branches]
        return " | ".join([lark.json(parameter.schema, exact=exact), *spellings])


class Braced(_Keywords):
    """Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,n:3}<tool_call|>`."""

    start, end, _ = markers = ("<|tool_call>", "<tool_call|>", GEMMA_QUOTE)
    between = ""
    opening, equals, comma, closing = "{", ":", ",", "}"

    def show(self, calls: Sequence[Function]) -> str:
        return "".join(f"{self.start}call:{self._show_call(call)}{self.end}" for call in calls)

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        yield from reader.space()
        yield from reader.expect("call:")
        call = yield from self._read_call(reader, use)
        yield from reader.space()
        yield from reader.expect_or_end(self.end)
        return [call]

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        return f'"call:" {self._enforce_call(lark, use)} {lark.marker(self.end)}'

    def _order(self, names: list[str]) -> list[str]:
        # As the template shows them.
        return sorted(names, key=str.lower)

    def _show_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{self._show_members(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._show_value, value))}]"
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else to_json(value)

    def _enforce_value(self, lark: Lark, parameter: Parameter, *, exact: bool) -> str:
        if parameter.is_plain_text:
            return " | ".join(_quoted(lark, branch) for branch in parameter.branches)
        if parameter.branches == [{"type": "array", "items": {"type": "string"}}]:
            item = lark.rule(lark.quoted(GEMMA_QUOTE, ANY_TEXT, may_be_empty=True))
            return f'"[" ({item} ("," {item})*)? "]"'
        return lark.json(parameter.schema, exact=exact)


def _quoted(lark: Lark, branch: Mapping[str, Any]) -> str:
    values = branch.get("enum", [None] if branch.get("type") == "null" else None)
    if values is None:
        return lark.quoted(GEMMA_QUOTE, texts_of(branch), may_be_empty=not branch.get("minLength"))
    return " | ".join(
        '"null"' if value is None else lark.marker(GEMMA_QUOTE + value + GEMMA_QUOTE)
        for value in values
    )
