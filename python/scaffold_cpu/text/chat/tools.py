"""Reads the tools of a request, and which of them the reply may or must call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from scaffold_cpu._native import RequestError

from .schemas import Schema, has_a_place_for, variants_of

ToolChoice = str | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool

    @cached_property
    def variants(self) -> list[Schema]:
        return variants_of(self.parameters)

    def takes(self, names: Iterable[str]) -> bool:
        return all(any(has_a_place_for(name, each) for each in self.variants) for name in names)


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    tools: list[Tool]
    """Those that the reply may call."""
    required: bool
    parallel: bool
    guided: bool = False
    """The other choice is an answer in a fixed form, so the calls are to have one too."""

    def find(self, name: object) -> Tool | None:
        return next((tool for tool in self.tools if tool.name == name), None)

    def holds_to_schema(self, tool: Tool) -> bool:
        """Whether a grammar, if there is one, restricts the tool's arguments."""
        return tool.strict or self.required or self.guided


def read_tool_use(
    definitions: Sequence[Mapping[str, Any]] | None, choice: ToolChoice | None, parallel: bool
) -> ToolUse:
    if not isinstance(definitions, list | tuple | None):
        raise RequestError("tools must be a list of JSON schemas")
    tools: dict[str, Tool] = {}
    for position, definition in enumerate(definitions or ()):
        tool = _read_tool(definition, f"tools[{position}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"two tools are named {tool.name!r}")

    match choice:
        case "none":
            return ToolUse(tools=[], required=False, parallel=parallel)
        case None | "auto":
            return ToolUse(tools=list(tools.values()), required=False, parallel=parallel)
        case "required":
            if not tools:
                raise RequestError('tool_choice is "required", but there are no tools')
            return ToolUse(tools=list(tools.values()), required=True, parallel=parallel)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            named = {tool.name: tool for tool in (_named_tool(each, tools) for each in allowed)}
            if mode == "required" and not named:
                raise RequestError("tool_choice requires a call, but allows no tools")
            return ToolUse(tools=[*named.values()], required=mode == "required", parallel=parallel)
    return ToolUse(tools=[_named_tool(choice, tools)], required=True, parallel=False)


def tools_to_show(
    definitions: Sequence[Mapping[str, Any]] | None, use: ToolUse
) -> Sequence[Mapping[str, Any]] | None:
    """A small model that is shown a tool calls it, unless a grammar stands in the way."""
    if use.required:
        return definitions
    allowed = {tool.name for tool in use.tools}
    return [each for each in definitions or () if each["function"]["name"] in allowed] or None


def _named_tool(choice: object, tools: Mapping[str, Tool]) -> Tool:
    match choice:
        case {"function": {"name": str(name)}}:
            if name not in tools:
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
            return tools[name]
    raise RequestError(
        'tool_choice must be "auto", "none", "required", '
        '{"type": "function", "function": {"name": ...}}, or allowed_tools with a mode and tools'
    )


def _read_tool(definition: object, where: str) -> Tool:
    match definition:
        case {"type": "function", "function": {"name": str(name)} as function} if name:
            parameters = function.get("parameters") or {"properties": {}}
            if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
                raise RequestError(f"{where}: parameters must be the JSON schema of an object")
            return Tool(name=name, parameters=parameters, strict=bool(function.get("strict")))
    raise RequestError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}')
