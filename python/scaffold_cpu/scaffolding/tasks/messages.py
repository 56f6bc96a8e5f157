"""The messages and tool descriptions of a `ChatTask`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RoleMessage:
    role: str
    content: str | None

    def to_dict(self) -> dict[str, Any]:
        """The message as chat templates and OpenAI-style servers take it."""
        return {"role": self.role, "content": self.content}


@dataclass
class SystemMessage(RoleMessage):
    role: str = field(default="system", init=False)


@dataclass
class UserMessage(RoleMessage):
    role: str = field(default="user", init=False)


@dataclass
class AssistantMessage(RoleMessage):
    role: str = field(default="assistant", init=False)
    reasoning: str | None = None
    reasoning_content: str | None = None
    # Objects with `id`, `function.name` and `function.arguments`, or their dict form.
    tool_calls: list[Any] | None = None
    finish_reason: str | None = None

    def to_dict(self) -> dict[str, Any]:
        message = super().to_dict()
        if reasoning := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [_tool_call_dict(call) for call in self.tool_calls]
        return message


@dataclass
class ToolMessage(RoleMessage):
    role: str = field(default="tool", init=False)
    tool_call_id: str
    # What the tool's process printed. The model is not shown these.
    trace_stdout: str | None = field(default=None, kw_only=True)
    trace_stderr: str | None = field(default=None, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "tool_call_id": self.tool_call_id}


@dataclass
class ToolDescription:
    name: str
    description: str
    # The JSON schema of each argument, by name.
    parameters: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError("use OpenAIToolDescription, or define to_dict in a subclass")


@dataclass
class OpenAIToolDescription(ToolDescription):
    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": {
                "name": self.name,
                "description": self.description,
                "parameters": {"type": "object", "properties": self.parameters},
            },
        }


def as_dict(item: Any) -> dict[str, Any]:
    """A message or a tool description, whether it was given as an object or as a dict."""
    return dict(item if isinstance(item, Mapping) else item.to_dict())


def _tool_call_dict(call: Any) -> dict[str, Any]:
    if isinstance(call, Mapping):
        return dict(call)
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}
