"""The formats whose arguments are a JSON object."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from scaffold_cpu._native import lark_literal
from scaffold_cpu.records import FunctionCall

from ..lark import Lark
from ..reader import Mismatch, Reader, Reading
from ..schemas import DEFINITIONS, Schema, takes_others, variants_of
from ..tools import Tool, ToolUse
from .base import CallFormat, Function, from_json, to_json

_COMBINATORS = ("allOf", "anyOf", "oneOf", "$ref", "if")
_SEPARATORS = re.compile(r"[;\s]*")
_WORD = re.compile(r"[^\[{\n]*")
_ADDRESS = re.compile(r"[^\s<]*")
_NEXT_PART = re.compile(r"[^\s,:]")


class TaggedJson(CallFormat):
    """Hermes: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    start, end = markers = ("<tool_call>", "</tool_call>")
    between = "\n"

    def show(self, calls: Sequence[Function]) -> str:
        return "\n".join(f"{self.start}\n{to_json(_object(call))}\n{self.end}" for call in calls)

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        calls: list[FunctionCall] = []
        yield from reader.space()
        while not calls or (yield from reader.peek()) in ("{", "["):
            calls += _calls_in((yield from reader.json()), use)
            yield from reader.run(_SEPARATORS)
        yield from reader.expect_or_end(self.end)
        return calls

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        return f'"\\n"? {_any_object(lark, use)} "\\n"? {lark.marker(self.end)}'


class BareJson(CallFormat):
    """Llama 3: the reply is `{"name": ..., "parameters": {...}}`, perhaps after a tag."""

    start, markers = "", ()

    def show(self, calls: Sequence[Function]) -> str:
        return "; ".join(to_json(_object(call, "parameters")) for call in calls)

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        yield from reader.skip("<|python_tag|>")
        yield from reader.space()
        calls = _calls_in((yield from reader.json()), use)
        yield from reader.run(_SEPARATORS)
        return calls

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        return _any_object(lark, use, "parameters")


class JsonList(CallFormat):
    """Granite 3, and Mistral until 2025: a marker, then `[{"name": ..., "arguments": {...}}]`."""

    def __init__(self, start: str, misspelt_start: str | None = None) -> None:
        self.start, self.misspelt_start, self.markers = start, misspelt_start, (start,)

    def show(self, calls: Sequence[Function]) -> str:
        return self.start + to_json([_object(call) for call in calls])

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        yield from reader.space()
        return _calls_in((yield from reader.json()), use)

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        call = _any_object(lark, use)
        more = f'(", " {call})*' if use.parallel else ""
        return f'" "? "[" {call} {more} "]"'


class NameThenJson(CallFormat):
    """Mistral: `[TOOL_CALLS]name[ARGS]{...}`. Some models put an id of their own after the name."""

    start, call_id, arguments = markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    between = ""

    def show(self, calls: Sequence[Function]) -> str:
        return "".join(
            f"{self.start}{call['name']}{self.arguments}{to_json(call['arguments'])}"
            for call in calls
        )

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        name = (yield from reader.run(_WORD)).strip()
        if use.find(name) is None:
            raise Mismatch
        if (yield from reader.skip(self.call_id)):
            yield from reader.run(_WORD)
        yield from reader.skip(self.arguments)
        yield from reader.space()
        return [_call(name, (yield from reader.json()), use)]

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        middle = f"({lark.marker(self.call_id)} /[a-zA-Z0-9]{{9}}/)? {lark.marker(self.arguments)}"
        calls = (f"{lark_literal(t.name)} {middle} {_arguments(lark, t, use)}" for t in use.tools)
        return lark.rule(" | ".join(calls))


class Addressed(CallFormat):
    """Harmony: a message `to=functions.name`, with the rest of its header, and then `{...}`."""

    lead, start, body = "<|channel|>commentary ", "to=functions.", "<|message|>"
    markers = (start, "<|constrain|>", body)

    def show(self, calls: Sequence[Function]) -> str:
        return "\n".join(
            f"{self.start}{call['name']}{self.body}{to_json(call['arguments'])}" for call in calls
        )

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        name = yield from reader.run(_ADDRESS)
        if use.find(name) is None:
            raise Mismatch
        yield from reader.pass_on(lambda _: None, until=self.body)
        yield from reader.expect(self.body)
        yield from reader.space()
        return [_call(name, (yield from reader.json()), use)]

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        headers = (lark.marker(f"{tool.name} <|constrain|>json{self.body}") for tool in use.tools)
        arguments = (_arguments(lark, tool, use) for tool in use.tools)
        return lark.rule(" | ".join(map("{} {}".format, headers, arguments)))


def _object(call: Function, key: str = "arguments") -> dict[str, Any]:
    return {"name": call["name"], key: call["arguments"]}


def _calls_in(source: str, use: ToolUse) -> list[FunctionCall]:
    """The calls in one object or a list of them."""
    is_list = isinstance(from_json(source), list)
    calls = []
    for item in _parts(source) if is_list else [source]:
        if not item.startswith("{"):
            raise Mismatch
        parts = list(_parts(item))
        members = dict(zip(map(from_json, parts[::2]), parts[1::2], strict=True))
        # Models mix up the two keys, and some quote the object as OpenAI's protocol does.
        arguments = members.get("arguments", members.get("parameters", "{}"))
        if arguments.startswith('"'):
            arguments = from_json(arguments).strip()
        calls.append(_call(from_json(members.get("name", "")), arguments, use))
    if not calls:
        raise Mismatch
    return calls


def _call(name: Any, arguments: str, use: ToolUse) -> FunctionCall:
    if use.find(name) is None or not isinstance(from_json(arguments), dict):
        raise Mismatch
    return FunctionCall(name, arguments)


def _parts(source: str) -> Iterator[str]:
    """A valid array's items, or object's keys and values, as written: rewriting rounds numbers."""
    decoder, end = json.JSONDecoder(), 1
    while part := _NEXT_PART.search(source, end, len(source) - 1):
        try:
            end = decoder.raw_decode(source, part.start())[1]
        except RecursionError:
            raise Mismatch from None
        yield source[part.start() : end]


def _any_object(lark: Lark, use: ToolUse, key: str = "arguments") -> str:
    options = []
    for tool in use.tools:
        # Cut as JSON is cut into lexemes. The lexer is greedy, so one long literal would
        # shut out an answer in JSON that starts in the same way.
        head = ["{", '"name"', ": ", to_json(tool.name), ", ", to_json(key), ": "]
        options.append(f'{" ".join(map(lark_literal, head))} {_arguments(lark, tool, use)} "}}"')
    return lark.rule(" | ".join(options))


def _arguments(lark: Lark, tool: Tool, use: ToolUse) -> str:
    if not use.holds_to_schema(tool):
        return lark.json({"type": "object"})
    schema = {"type": "object", **tool.parameters}
    if not any(keyword in schema for keyword in _COMBINATORS):
        schema = _closed(schema)
    elif not tool.strict:
        definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
        schema = definitions | {"anyOf": [_closed({"type": "object", **v}) for v in tool.variants]}
    return lark.json(schema, exact=tool.strict)


def _closed(schema: Schema) -> Schema:
    """A schema allows properties that it does not list, but a function takes no such arguments."""
    (variant,) = variants_of(schema)
    if takes_others(variant) or "additionalProperties" in schema:
        return schema
    unlisted = dict.fromkeys(variant.get("required", ()), True)
    properties = {**variant["properties"], **unlisted, **variant["properties"]}
    return schema | {"properties": properties, "additionalProperties": False}
