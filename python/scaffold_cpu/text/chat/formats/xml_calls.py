"""The format of Qwen3.5 and Qwen3-Coder. Its strings are bare, so types come from the schema."""

import re
from collections.abc import Sequence
from contextlib import suppress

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
    parameters_of,
    separate_parameters,
    texts_of,
    to_json,
    type_of,
)

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")
_TAG = re.compile(rf"\n{_PARAMETER}([^<>\n]*)>|{_FUNCTION_END}\s*</tool_call>")


class TaggedXml(CallFormat):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

    start, end = "<tool_call>", "</tool_call>"
    markers = (start, end, _FUNCTION)
    between = "\n"

    def show(self, calls: Sequence[Function]) -> str:
        lines = []
        for call in calls:
            lines += [self.start, f"{_FUNCTION}{call['name']}>"]
            for key, value in call["arguments"].items():
                text = value if isinstance(value, str) else to_json(value)
                lines += [f"{_PARAMETER}{key}>", text, _PARAMETER_END]
            lines += [_FUNCTION_END, self.end]
        return "\n".join(lines)

    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        calls: list[FunctionCall] = []
        yield from reader.space()
        while not calls or (yield from reader.sees(_FUNCTION)):
            if (tool := use.find((yield from _read_tag(reader, _FUNCTION)))) is None:
                raise Mismatch
            parameters, members = parameters_of(tool, tool.variants), {}
            yield from reader.space()
            while not (yield from reader.skip(_FUNCTION_END)):
                key = yield from _read_tag(reader, _PARAMETER)
                value = yield from _read_value(reader)
                # Where an end tag is missing, a value swallows the next argument or the next call.
                swallowed = (found[1] in (None, *parameters) for found in _TAG.finditer(value))
                if key in members or any(swallowed):
                    raise Mismatch
                members[key] = _as_json(value, parameters.get(key))
            arguments = ", ".join(f"{to_json(key)}: {value}" for key, value in members.items())
            calls.append(FunctionCall(tool.name, f"{{{arguments}}}"))
            yield from reader.space()
        yield from reader.expect_or_end(self.end)
        return calls

    def enforce(self, lark: Lark, use: ToolUse) -> str:
        calls = [
            f"{lark_literal(f'{tool.name}>')} {_arguments(lark, tool, use)}" for tool in use.tools
        ]
        call = f"{lark.marker(_FUNCTION)} {lark.rule(' | '.join(calls))}"
        return f'"\\n" {call} "\\n" {lark_literal(_FUNCTION_END)} "\\n" {lark.marker(self.end)}'


def _read_tag(reader: Reader, opening: str) -> Reading[str]:
    yield from reader.expect(opening)
    name = yield from reader.run(_NAME)
    yield from reader.expect(">")
    return name.strip()


def _read_value(reader: Reader) -> Reading[str]:
    parts: list[str] = []
    while (yield from reader.pass_on(parts.append, until=_PARAMETER_END)):
        yield from reader.skip(_PARAMETER_END)
        space = yield from reader.space()
        if (yield from reader.sees(_PARAMETER)) or (yield from reader.sees(_FUNCTION_END)):
            return "".join(parts).removeprefix("\n").removesuffix("\n")
        parts += [_PARAMETER_END, space]  # Nothing is escaped, so a value may spell its end tag.
    raise Mismatch


def _as_json(text: str, parameter: Parameter | None) -> str:
    """A value that fits none of its types stays a string, for the tool to complain about."""
    types = None if parameter is None else parameter.types
    source = PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(Mismatch):
        kind = type_of(from_json(source))
        is_text = kind == "string" and (parameter is None or parameter.is_plain_text)
        if not is_text and (types is None or kind in types):
            return source
    return to_json(text)


def _arguments(lark: Lark, tool: Tool, use: ToolUse) -> str:
    """Each argument starts with a newline, and ends with its end tag."""
    opening = f'"\\n" {lark_literal(_PARAMETER)}'
    if not use.holds_to_schema(tool):
        return f"({opening} /[^<>\\n]+>\\n/ {_bare(lark, [ANY_TEXT])})*"

    def argument(name: str, parameter: Parameter) -> str:
        tag, value = lark_literal(f"{name}>\n"), _value(lark, parameter, exact=tool.strict)
        return f"({opening} {tag} {value}){'' if parameter.required else '?'}"

    return any_of(
        [" ".join(map(argument, each, each.values())) for each in separate_parameters(tool)]
    )


def _value(lark: Lark, parameter: Parameter, *, exact: bool) -> str:
    if parameter.is_plain_text:
        return _bare(lark, [texts_of(branch) for branch in parameter.branches])
    # A string with a pattern or a format is quoted too, since only JSON's grammar knows those.
    value = lark.json(parameter.schema, exact=exact)
    if parameter.branches == [{"type": "boolean"}]:
        value = f'({value} | "True" | "False")'
    return f'{value} "\\n" {lark_literal(_PARAMETER_END)}'


def _bare(lark: Lark, options: Sequence[str]) -> str:
    # One lexeme, since the greedy lexer would take the end tag for more of the text.
    text = lark.text_without(_PARAMETER_END, f"({' | '.join(options)})")
    ending = lark_literal(f"\n{_PARAMETER_END}")
    return lark.lexeme(f"{text} {ending}")
