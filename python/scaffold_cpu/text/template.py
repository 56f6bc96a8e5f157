"""Renders chat templates in jinja2's sandbox, in the dialect that transformers defines."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from scaffold_cpu._native import RequestError

# Marks where an unfinished message ends. Its trailing space shows whether the template trims.
_CUT_MARK = "SCAFFOLD_CPU_MESSAGE_ENDS_HERE "


def render(
    source: str,
    conversation: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None,
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: Mapping[str, Any],
) -> str:
    messages = plain_messages(conversation)
    if tools is not None:
        _check_tools(tools)
    if continue_final_message:
        if add_generation_prompt:
            raise RequestError("continue_final_message excludes add_generation_prompt")
        messages[-1]["content"] = (messages[-1].get("content") or "") + _CUT_MARK
    context = {
        "documents": None,
        **variables,
        "messages": messages,
        "tools": tools,
        "add_generation_prompt": add_generation_prompt,
    }
    try:
        text = _compile(source).render(context)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError(f"the chat template failed: {error}") from error
    return _cut_at_mark(text) if continue_final_message else text


def plain_messages(conversation: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copy the messages, with every content as the single string that templates expect."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError("messages must be a non-empty list of dicts with a role and a content")
    messages = []
    for position, message in enumerate(conversation):
        name = f"messages[{position}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"{name} must be a dict with a role")
        content = message.get("content")
        if isinstance(content, list | tuple):
            message = {**message, "content": _joined([_part_text(part, name) for part in content])}
        elif content is None and message["role"] == "tool":
            message = {**message, "content": ""}  # The tool returned nothing.
        elif content is None and isinstance(message.get("refusal"), str):
            message = {**message, "content": message["refusal"]}
        elif not isinstance(content, str) and (content is not None or _needs_content(message)):
            raise RequestError(f"{name}: content must be a string or a list of text parts")
        messages.append(dict(message))
    return messages


def _needs_content(message: Mapping[str, Any]) -> bool:
    # An assistant's turn may be nothing but tool calls.
    return bool(message["role"] != "assistant")


def _joined(parts: list[str]) -> str:
    """A line break goes between two parts that would otherwise run into each other."""
    pieces: list[str] = []
    for part in filter(None, parts):
        touches = pieces and not pieces[-1][-1].isspace() and not part[0].isspace()
        pieces.append(f"\n{part}" if touches else part)
    return "".join(pieces)


def _part_text(part: object, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise RequestError(f'{name}: each content part must be {{"type": "text", "text": ...}}')


def _check_tools(tools: object) -> None:
    if not isinstance(tools, list | tuple) or not all(isinstance(t, Mapping) for t in tools):
        raise RequestError("tools must be a list of JSON schemas")


def _cut_at_mark(text: str) -> str:
    position = text.rfind(_CUT_MARK.strip())
    if position < 0:
        raise RequestError("continue_final_message: the chat template drops the final message")
    keeps_spaces = text.startswith(_CUT_MARK, position)
    return text[:position] if keeps_spaces else text[:position].rstrip()


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    # jinja2's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def strftime_now(layout: str, date: str | None = None) -> str:
    """What templates call for today's date, or for another that stands in for it."""
    now = datetime.now() if date is None else datetime.fromisoformat(date)

    def unpadded(code: re.Match[str]) -> str:
        return now.strftime(f"%{code[1]}").lstrip("0 ") or "0" if code[1] else code[0]

    # Windows refuses codes such as %-d.
    return now.strftime(re.sub(r"%%|%-(\w)", unpadded, layout))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = strftime_now
    return environment.from_string(source)
