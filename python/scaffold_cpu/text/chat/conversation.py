"""Brings a conversation in OpenAI's form into the form that a chat template can show."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import count, pairwise, product, takewhile
from typing import Any

from scaffold_cpu._native import RequestError
from scaffold_cpu.records import ToolCall, as_schema

from ..control_tokens import new_mark
from ..template import plain_messages
from .capabilities import Message, Render, TemplateCapabilities, Tools
from .formats import HERMES
from .formats.base import Function, to_json
from .schemas import inlined

RESULT_TAGS = ("<tool_response>", "</tool_response>")
TOOLS_TAGS = ("<tools>", "</tools>")

_EXAMPLE = {"name": "the tool's name", "arguments": {"an argument": "its value"}}
_AFTER_RESULTS = "I have the result."


def for_template(conversation: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Templates want text as every content, and a call's arguments as an object."""
    messages = plain_messages(conversation)
    for position, message in enumerate(messages):
        message["content"] = message.get("content") or ""
        if message["role"] == "developer":
            message["role"] = "system"
        if message.get("reasoning_content") is None and isinstance(message.get("reasoning"), str):
            message["reasoning_content"] = message["reasoning"]
        # Some templates take the mere presence of this key for a call.
        if calls := message.pop("tool_calls", None):
            where = f"messages[{position}].tool_calls"
            if not isinstance(calls, list | tuple):
                raise RequestError(f"{where} must be a list")
            message["tool_calls"] = [_past_call(call, where) for call in calls]
        # gpt-oss's template reads it under this name.
        if message.get("reasoning_content"):
            message.setdefault("thinking", message["reasoning_content"])
    return messages


def shown_whole(
    render: Render, turns: list[Message], tools: Tools, capabilities: TemplateCapabilities
) -> str:
    """The prompt, from the form nearest to `turns` in which the template shows every text."""
    if tools:
        types_unions = capabilities.shows_tools and not capabilities.shows_unions
        tools = [_with_inlined_schema(tool, types_unions) for tool in tools]
    # A text could be escaped or trimmed, or occur elsewhere, so a mark at its end is looked for.
    mark = new_mark()
    marked = [
        turn | {"content": f"{turn['content']}{mark}{at}x"} if turn["content"].strip() else turn
        for at, turn in enumerate(turns)
    ]
    wanted = {at for at, turn in enumerate(turns) if marked[at] is not turn}
    refusal: RequestError | None = None
    tried: list[tuple[list[Message], Tools]] = []
    for form in product(_PREAMBLE_FORMS, _SYSTEM_FORMS, (0, 1, 2)):
        if (attempt := _in_form(marked, tools, capabilities, *form)) in tried:
            continue
        tried.append(attempt)
        try:
            text = render(*attempt)
        except RequestError as error:
            refusal = refusal or error
            continue
        if not (lost := wanted - set(map(int, re.findall(rf"{mark}(\d+)[xX]", text)))):
            return render(*_in_form(turns, tools, capabilities, *form))
        role = turns[min(lost)]["role"]
        refusal = refusal or RequestError(
            f"messages[{min(lost)}]: the chat template leaves out this {role} message"
        )
    raise RequestError(re.sub(rf"{mark}\d+x", "", str(refusal)))


def _in_form(
    turns: list[Message],
    tools: Tools,
    capabilities: TemplateCapabilities,
    place_preamble: Callable[[Message], list[Message]] | None,
    place_system: Callable[[list[Message]], list[Message]],
    strictness: int,
) -> tuple[list[Message], Tools]:
    placed: list[Message] = []
    for turn, results in _rounds(turns):
        has_preamble = "tool_calls" in turn and turn["content"]
        placed += place_preamble(turn) if place_preamble and has_preamble else filter(None, [turn])
        placed += _in_order_of_calls(results, turn.get("tool_calls", ()))
    turns, tools = _supply_what_is_dropped(placed, tools, capabilities, place_preamble is None)
    turns = place_system(turns)
    if strictness and tools:
        tools = [_for_a_fussy_template(tool) for tool in tools]
    return _in_strict_form(turns) if strictness == 2 else turns, tools


def _in_order_of_calls(results: list[Message], calls: Sequence[Message]) -> list[Message]:
    """Most templates show no ids. A result with no known id takes the first place that is free."""
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    known = [places.get(str(result.get("tool_call_id"))) for result in results]
    taken = set(known)
    free = (place for place in count() if place not in taken)
    if len(places) < len(calls):  # Without distinct ids, the order is all that there is.
        return results
    keys = [next(free) if place is None else place for place in known]
    return [results[at] for at in sorted(range(len(results)), key=keys.__getitem__)]


def _with_one_system_turn(turns: list[Message]) -> list[Message]:
    """Those at the start become one, and later ones the user's words."""
    first = [turn["content"] for turn in takewhile(lambda turn: turn["role"] == "system", turns)]
    opening = [turns[0] | {"content": "\n\n".join(filter(None, first))}] if first else []
    return opening + _with_no_system_turn(turns[len(first) :])


def _with_no_system_turn(turns: list[Message]) -> list[Message]:
    """Its text opens the user's next message, or else is a message of the user's."""
    moved: list[Message] = []
    for before, turn in pairwise([{"role": None}, *turns]):
        if before["role"] == "system" and turn["role"] in ("system", "user"):
            turn = turn | {"content": f"{moved.pop()['content']}\n\n{turn['content']}"}
        moved.append(turn | {"role": "user"} if turn["role"] == "system" else turn)
    return moved


def _preamble_in_thinking(turn: Message) -> list[Message]:
    """gpt-oss's template has one place for all that came before a call."""
    thinking = turn.get("thinking")
    return [
        turn | {"content": "", "thinking": f"{thinking}\n\n{turn['content']}"} if thinking else turn
    ]


def _preamble_apart(turn: Message) -> list[Message]:
    return [{"role": turn["role"], "content": turn["content"]}, turn | {"content": ""}]


_SYSTEM_FORMS = (list, _with_one_system_turn, _with_no_system_turn)
# What may become of the text before a call, which many templates leave out. With None, the
# calls and their results become text too.
_PREAMBLE_FORMS = (lambda turn: [turn], _preamble_in_thinking, _preamble_apart, None)


def _supply_what_is_dropped(
    turns: list[Message], tools: Tools, capabilities: TemplateCapabilities, as_text: bool
) -> tuple[list[Message], Tools]:
    """Write into the turns whatever the template would not show. Gives the tools left to it."""
    if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
        # A template may print any role that it is given, though its model has never seen it.
        knows_tools = not as_text and (capabilities.shows_tools or capabilities.format is not None)
        if not (knows_tools and capabilities.shows_calls):
            turns = [_with_calls_as_text(turn, tools, capabilities) for turn in turns]
        elif not capabilities.shows_parallel_calls:
            turns = _one_call_a_turn(turns)
        if not (knows_tools and capabilities.shows_results):
            turns = _with_results_as_text(turns, tools)
    if tools and not capabilities.shows_tools:
        return _with_tools_as_text(turns, tools, capabilities), None
    return turns, tools


def _with_inlined_schema(tool: Mapping[str, Any], types_unions: bool) -> Mapping[str, Any]:
    function = as_schema(tool.get("function"))
    if not isinstance(parameters := function.get("parameters"), Mapping):
        return tool
    schema = inlined(parameters, types_unions=types_unions)
    return {**tool, "function": {**function, "parameters": schema}}


def _for_a_fussy_template(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some fail without a description, or on an enum's default that is no string."""
    function = {"description": "", **as_schema(tool.get("function"))}
    schema = as_schema(function.get("parameters"))
    if properties := dict(as_schema(schema.get("properties"))):
        for name, own in properties.items():
            if "enum" in as_schema(own) and not isinstance(own.get("default", ""), str):
                properties[name] = {**own, "default": to_json(own["default"])}
        function["parameters"] = {**schema, "properties": properties}
    return {**tool, "function": function}


def _in_strict_form(turns: list[Message]) -> list[Message]:
    """For a template that insists on alternating roles, on no empty turn, or on Mistral's ids."""
    strict: list[Message] = []
    contents: list[list[str]] = []
    for turn in map(_with_short_ids, turns):
        role, last = turn["role"], strict[-1] if strict else {"role": None}
        if role == "assistant" and not turn["content"] and "tool_calls" not in turn:
            continue
        if role == last["role"] != "tool" and "tool_calls" not in last:
            last |= turn
            contents[-1].append(turn["content"])
            continue
        if role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            strict.append({"role": "assistant"})
            contents.append([_AFTER_RESULTS])
        strict.append(turn)
        contents.append([turn["content"]])
    texts = ("\n\n".join(filter(None, parts)) for parts in contents)
    return [turn | {"content": text} for turn, text in zip(strict, texts, strict=True)]


def _past_call(call: Any, where: str) -> dict[str, Any]:
    match asdict(call) if isinstance(call, ToolCall) else call:
        case {"function": {"name": str()} as function} as fields:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(ValueError, RecursionError):
                    arguments = json.loads(arguments)
            # What another model wrote need not be an object, but templates take nothing else.
            arguments = arguments if isinstance(arguments, Mapping) else {"input": arguments}
            return {"type": "function", **fields, "function": {**function, "arguments": arguments}}
    raise RequestError(f"{where}: each call needs a function with a name")


def _with_calls_as_text(turn: Message, tools: Tools, capabilities: TemplateCapabilities) -> Message:
    turn = dict(turn)
    if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
        # With no tool on offer, past calls are told in prose: small models copy any tags.
        shown = [(capabilities.format or HERMES).show(calls)] if tools else map(_call_prose, calls)
        turn["content"] = "\n".join(filter(None, [turn["content"], *shown]))
    return turn


def _call_prose(call: Function) -> str:
    return f"I will use the tool {call['name']}, with {to_json(call['arguments'])}."


def _with_results_as_text(turns: list[Message], tools: Tools) -> list[Message]:
    prose = ("The tool's result is: ", "\nNow answer my question.")
    before, after = (f"{RESULT_TAGS[0]}\n", f"\n{RESULT_TAGS[1]}") if tools else prose
    written = []
    for turn, results in _rounds(turns):
        written += [turn] if turn else []
        # Several results share a turn, since many templates insist that the roles alternate.
        if text := "\n".join(before + result["content"] + after for result in results):
            written.append({"role": "user", "content": text})
    return written


def _with_tools_as_text(
    turns: list[Message], tools: Sequence[Mapping[str, Any]], capabilities: TemplateCapabilities
) -> list[Message]:
    format = capabilities.format or HERMES
    manner = " as JSON" if format is HERMES else ""
    lines = [
        TOOLS_TAGS[0],
        *(to_json(tool["function"]) for tool in tools),
        TOOLS_TAGS[1],
        f"To use one of these tools, write its name and arguments{manner}, like this:",
        format.show([_EXAMPLE]),
        "Its result will come back to you. If you need no tool, just answer.",
    ]
    if turns[0]["role"] == "system":
        lines, turns = [turns[0]["content"], "", *lines], turns[1:]
    if capabilities.shows_system or not turns:
        return [{"role": "system", "content": "\n".join(lines)}, *turns]
    return _with_no_system_turn([{"role": "system", "content": "\n".join(lines)}, *turns])


def _one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Each call is followed by its own result: the one with its id, or else the next."""
    split = []
    for turn, results in _rounds(turns):
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            split += [turn, *results] if turn else results
            continue
        places = {str(call.get("id")): place for place, call in enumerate(calls) if "id" in call}
        own: list[list[Message]] = [[] for _ in calls]
        for place, result in enumerate(results):
            own[places.get(str(result.get("tool_call_id")), min(place, len(own) - 1))] += [result]
        for call, its_results in zip(calls, own, strict=True):
            split += [turn | {"tool_calls": [call]}, *its_results]
            turn = {"role": turn["role"], "content": ""}
    return split


def _rounds(turns: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each turn, with the results that follow it. The first stands for no turn."""
    rounds: list[tuple[Message, list[Message]]] = [({}, [])]
    for turn in turns:
        if turn["role"] == "tool":
            rounds[-1][1].append(turn)
        else:
            rounds.append((turn, []))
    return rounds


def _with_short_ids(turn: Message) -> Message:
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short_id(turn.get("tool_call_id"))}
    calls = [call | {"id": _short_id(call.get("id"))} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else dict(turn)


def _short_id(given: object) -> str:
    if isinstance(given, str) and len(given) == 9:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
