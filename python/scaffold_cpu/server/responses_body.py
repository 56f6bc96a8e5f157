"""The body of the Responses route, and the chat that it stands for."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from scaffold_cpu.text import EFFORTS

from .bodies import (
    ChatBody,
    ConversationFields,
    Items,
    JsonSchema,
    Objects,
    ResponseFormat,
    StreamOptions,
    Strict,
    Verbosity,
    parse_body,
    refusal,
)
from .wire import is_json

_LOGPROBS = "message.output_text.logprobs"
_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_NO_HOSTED_TOOLS = (
    "this server runs no hosted tools, so the type must be function, custom or namespace"
)
_OWN_FIELDS = {"function": "parameters", "custom": "format", "namespace": "tools"}
# The settings that a response repeats.
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_logprobs", "top_p", "truncation"),
}
_Message = dict[str, Any]

NO_STATE = "this server keeps no state, so send the whole conversation as input"
_ROLES = ("system", "developer", "user", "assistant")


class _Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Strict):
    format: _Format = _Format.model_validate({"type": "text"})
    verbosity: Verbosity | None = None


class _Reasoning(Strict):
    effort: str | None = None
    # Hints: the reasoning is given in full, and the template decides how much of the past it shows.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: Literal["standard"] = "standard"


class _ClientTool(Strict):
    """One that the client runs: a function, a `custom` tool that takes text, or a group of them."""

    type: Literal["function", "custom", "namespace"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "Items[_ClientTool] | None" = None
    # The client's tool results are to fit this schema, so we have nothing to enforce.
    output_schema: Any = None
    defer_loading: Literal[False] = False
    allowed_callers: Items[Literal["direct"]] | None = None
    async_: Literal[False] = Field(False, alias="async")

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted(cls, tool: Any) -> Any:
        if isinstance(tool, dict):
            if (kind := tool.get("type")) not in tuple(_OWN_FIELDS):
                raise refusal("tools", f"{_NO_HOSTED_TOOLS}, not {kind!r}")
            for owner, name in _OWN_FIELDS.items():
                if owner != kind and tool.get(name) is not None:
                    raise refusal("tools", f"{name} goes with the type {owner!r}")
        return tool

    def for_chat(self, name: str, namespace: "_ClientTool | None") -> dict[str, Any]:
        function = self.model_dump(include={"parameters", "strict"}, exclude_none=True)
        # A namespace is described once, with its first tool.
        first = namespace if namespace and namespace.tools and namespace.tools[0] is self else None
        about = [first.description if first else None, self.description]
        if self.type == "custom":
            text = {"input": {"type": "string"}}
            function["parameters"] = {"type": "object", "properties": text, "required": ["input"]}
            if grammar := (self.format or {}).get("definition"):
                about.append(f"Its input must follow this grammar:\n{grammar}")
        described = {"description": "\n".join(filter(None, about))} if any(about) else {}
        return {"type": "function", "function": {"name": name, **described, **function}}


def _full_name(name: str, namespace: object) -> str:
    """A chat's tools have no groups, and two groups may each have a tool of one name."""
    return f"{namespace}__{name}" if namespace else name


class ResponsesBody(ConversationFields):
    input: str | Objects
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[_ClientTool] = []
    tool_choice: str | dict[str, Any] = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Items[str] = []
    stream_options: StreamOptions = StreamOptions()
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = {}
    # This limit is on hosted tools, of which we have none.
    max_tool_calls: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name in _NEED_STATE:
            if body.get(name):
                raise refusal(name, f"is not supported: {NO_STATE}")
        return {name: value for name, value in body.items() if name not in _NEED_STATE}

    @model_validator(mode="after")
    def _check(self) -> "ResponsesBody":
        if self.reasoning.effort not in (None, *EFFORTS):
            raise refusal("reasoning.effort", f"must be one of {', '.join(EFFORTS)}")
        if (
            self.text.format.type != "json_schema"
            and "schema_" in self.text.format.model_fields_set
        ):
            raise refusal("text.format", 'a schema goes with the type "json_schema"')
        for name, value in self.echoed().items():
            if not is_json(value):
                raise refusal(name, "holds a number that is not finite")
        return self

    def callable_tools(self) -> Iterator[tuple[str, _ClientTool, _ClientTool | None]]:
        """Each one's name in the chat, itself, and its namespace."""
        for outer in self.tools:
            for tool in outer.tools or () if outer.type == "namespace" else [outer]:
                if tool.type == "namespace":
                    raise refusal("tools", "a namespace cannot hold another")
                group = None if tool is outer else outer
                yield _full_name(tool.name, group and group.name), tool, group

    def as_chat(self) -> ChatBody:
        items = self.input
        messages = _as_messages(
            [{"role": "user", "content": items}] if isinstance(items, str) else items
        )
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise refusal("input", "has no message")
        format = self.text.format
        fields = dict(
            **{name: getattr(self, name) for name in ConversationFields.model_fields},
            messages=messages,
            max_completion_tokens=self.max_output_tokens,
            logprobs=_LOGPROBS in self.include or self.top_logprobs > 0,
            tools=[tool.for_chat(name, group) for name, tool, group in self.callable_tools()]
            or None,
            tool_choice=_choice_for_chat(self.tool_choice),
            reasoning_effort=self.reasoning.effort,
            response_format=ResponseFormat(
                type=format.type, json_schema=format if format.type == "json_schema" else None
            ),
        )
        return parse_body(ChatBody, fields)

    def echoed(self) -> dict[str, Any]:
        echoed = self.model_dump(include=_ECHOED, by_alias=True)
        echoed["tools"] = list(map(_as_given, self.tools))
        if self.text.format.type != "json_schema":
            echoed["text"]["format"] = {"type": self.text.format.type}
        return echoed


def _as_given(tool: _ClientTool) -> dict[str, Any]:
    always = dict.fromkeys(("parameters", "strict") if tool.type == "function" else ())
    return always | tool.model_dump(by_alias=True, exclude_unset=True)


def _choice_for_chat(choice: object) -> Any:
    match choice:
        case str():
            return choice
        case {"type": "function" | "custom", "name": str(name), **rest}:
            return {
                "type": "function",
                "function": {"name": _full_name(name, rest.get("namespace"))},
            }
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_choice_for_chat(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    raise refusal(
        "tool_choice",
        f"must name a function, or be allowed_tools with a mode and tools: {_NO_HOSTED_TOOLS}",
    )


def _as_messages(items: list[dict[str, Any]]) -> list[_Message]:
    """The reasoning, text and calls of one reply are separate items, but one message."""
    messages: list[_Message] = []
    for position, item in enumerate(items):
        where = f"input.{position}"
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message" if item.get("role") not in _ROLES:
                raise refusal(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
            case "message":
                content = _content(item.get("content"), f"{where}.content")
                if item["role"] == "assistant":
                    _reply_without(messages, "content")["content"] = content
                else:
                    messages.append({"role": item["role"], "content": content})
            case "reasoning":
                # Another server's reasoning may have only a summary, or nothing that can be read.
                parts = _content(item.get("content") or item.get("summary") or [], where)
                text = parts if isinstance(parts, str) else "\n\n".join(p["text"] for p in parts)
                if text:
                    reply = _reply_without(messages, "reasoning_content", "content", "tool_calls")
                    reply["reasoning_content"] = text
            case "function_call" | "custom_tool_call" as kind:
                function = {
                    "name": _full_name(_text(item, "name", where), item.get("namespace")),
                    "arguments": _text(item, "arguments", where)
                    if kind == "function_call"
                    else json.dumps({"input": _text(item, "input", where)}),
                }
                call = {"id": _text(item, "call_id", where), "function": function}
                _reply_without(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                output = item.get("output")
                content = _content("" if output is None else output, f"{where}.output")
                call_id = _text(item, "call_id", where)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case "item_reference" if "id" in item:
                raise refusal(where, f"an item cannot be named by its id: {NO_STATE}")
            case _:
                raise refusal(
                    where,
                    "must be a message, reasoning, a function_call, a custom call or an output",
                )
    return messages


def _reply_without(messages: list[_Message], *keys: str) -> _Message:
    """The assistant's message at the end. A new one is begun if that has any of the keys."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or not last.keys().isdisjoint(keys):
        messages.append({"role": "assistant"})
    return messages[-1]


def _content(content: object, where: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise refusal(where, "must be a string or a list of text parts")
    return [{"type": "text", "text": _part_text(part, where)} for part in content]


def _part_text(part: object, where: str) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
    raise refusal(where, "only text parts are supported, not images, audio or files")


def _text(item: dict[str, Any], key: str, where: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise refusal(f"{where}.{key}", "must be a string")
    return value
