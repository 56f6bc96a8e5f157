"""What describes a call format, and what a tool's schema says of each of its parameters."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

from scaffold_cpu._native import RequestError, lark_literal
from scaffold_cpu.records import FunctionCall, as_schema, target_of

from ..lark import Lark
from ..reader import Mismatch, Reader, Reading
from ..schemas import DEFINITIONS, Schema, properties_of, required_in
from ..tools import Tool, ToolUse

# Templates print past arguments with Python's `str`, and models follow them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

Function = Mapping[str, Any]
"""A past call: its `name`, and its `arguments` as a value."""
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", *DEFINITIONS)
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
# References can form a loop, or double the branches at each level.
_MAX_STEPS = 256
# These tie arguments to each other, and each argument has a grammar of its own.
_JOINT_KEYWORDS = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "dependencies"),
    *("dependentRequired", "dependentSchemas", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames"),
)


class CallFormat(ABC):
    """How calls are shown, read and enforced. They come in blocks of one call or more."""

    start: str
    """Opens a block, anywhere in a reply. If it is empty, the calls open the reply."""
    lead: str = ""
    """What a grammar has the model write in front of `start`."""
    misspelt_start: str | None = None
    """What some models write instead of `start`, at the beginning of a reply."""
    between: str | None = None
    """What separates two blocks, if a reply may have several."""
    markers: tuple[str, ...]
    """The fixed texts that tell this format from others. Any of them may be a special token."""

    @abstractmethod
    def show(self, calls: Sequence[Function]) -> str:
        """The calls of one turn, as the model would have written them."""

    @abstractmethod
    def read(self, reader: Reader, use: ToolUse) -> Reading[list[FunctionCall]]:
        """One block, from after `start`. Anything but calls of these tools is a `Mismatch`."""

    @abstractmethod
    def enforce(self, lark: Lark, use: ToolUse) -> str:
        """The grammar of one block, from after `start`."""


def to_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"tools and their calls must be JSON: {error}") from None


def from_json(text: str) -> Any:
    try:
        text.encode()  # An escape may have given half of a surrogate pair.
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        raise Mismatch from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


@dataclass(frozen=True)
class Parameter:
    schema: Mapping[str, Any]
    """With the tool's definitions, so that it stands alone."""
    required: bool

    @cached_property
    def branches(self) -> list[dict[str, Any]]:
        """Its alternatives, each with one type at most, and no annotations."""
        branches, pending = [], [self.schema]
        for schema in islice(pending, _MAX_STEPS):
            rest = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
            if "const" in rest and "enum" not in rest:
                rest["enum"] = [rest.pop("const")]
            if alternatives := list(self._alternatives(rest)):
                pending += alternatives
            else:
                branches.append(rest)
        return branches if len(pending) <= _MAX_STEPS else [{}]

    @cached_property
    def types(self) -> set[str] | None:
        """Those of `type_of` that it allows, or None if the schema does not tell."""
        types: set[str] = set()
        for branch in self.branches:
            if isinstance(branch.get("enum"), list):
                types.update(map(type_of, branch["enum"]))
            elif isinstance(kind := branch.get("type"), str):
                types.add("number" if kind == "integer" else kind)
            else:
                return None
        return types

    @cached_property
    def is_plain_text(self) -> bool:
        """Whether it is a string, or else null, with at most a length or a list of values."""
        return "string" in (self.types or ()) and all(map(_is_plain_text, self.branches))

    def _alternatives(self, schema: dict[str, Any]) -> Iterator[Mapping[str, Any]]:
        match schema:
            case {"type": list(kinds), **rest} if "enum" not in rest:
                yield from ({**rest, "type": kind} for kind in kinds)
            case {"anyOf": list(options), **rest} | {"allOf": [_] as options, **rest}:
                yield from ({**rest, **as_schema(option)} for option in options)
            case {"oneOf": list(options), **rest}:
                # The keyword is kept, so that the branch is not taken for plain text.
                yield from ({**rest, **as_schema(option), "oneOf": None} for option in options)
            case {"$ref": str(path), **rest}:
                if target := target_of(path, self.schema):
                    yield {**target, **rest}


def parameters_of(tool: Tool, variants: list[Schema]) -> dict[str, Parameter]:
    definitions = {key: tool.parameters[key] for key in DEFINITIONS if key in tool.parameters}
    required = set(required_in(variants))
    return {
        name: Parameter(definitions | own, name in required)
        for name, own in properties_of(variants).items()
    }


def separate_parameters(tool: Tool) -> list[dict[str, Parameter]]:
    """Those of each variant, for a format that enforces each argument by itself."""
    if tool.strict and (joint := [key for key in _JOINT_KEYWORDS if key in tool.parameters]):
        raise RequestError(
            f"the tool {tool.name!r}: {joint[0]} cannot be enforced at the top of its parameters, "
            "in this model's format of calls"
        )
    return [parameters_of(tool, [variant]) for variant in tool.variants]


def texts_of(branch: Mapping[str, Any]) -> str:
    """The lexeme of what one branch of a plain text allows, without quotes."""
    if "enum" in branch:
        return " | ".join(lark_literal("null" if v is None else v) for v in branch["enum"])
    if branch["type"] == "null":
        return '"null"'
    return f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/"


def type_of(value: object) -> str:
    """JSON's name for it. Integers count as numbers."""
    return "null" if value is None else _TYPES.get(type(value), "object")


def _is_plain_text(branch: dict[str, Any]) -> bool:
    match branch:
        case {"enum": [_, *_] as values, **rest}:
            return rest.keys() <= {"type"} and all(isinstance(v, str | None) for v in values)
        case {"type": "string" | "null", **rest}:
            lengths = ("minLength", "maxLength")
            return all(key in lengths and type(value) is int for key, value in rest.items())
    return False
