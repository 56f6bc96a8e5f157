"""Constraints on the form of an output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

from scaffold_cpu._native import RequestError

from .json_schemas import make_enforceable

# A longer schema is not rewritten, since the engine is going to refuse its size.
_LONGEST_REWRITTEN = 1 << 20


@dataclass(frozen=True, kw_only=True)
class GuidedDecodingParams:
    """What the whole of an output must match. Give exactly one field."""

    json: Any = None
    """A JSON schema, as a dict or as text, or a pydantic model's class."""
    json_object: bool = False
    """Any JSON object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """A context-free grammar, in llguidance's dialect of Lark."""

    def __post_init__(self) -> None:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        given = [name for name, value in values.items() if value is not None and value is not False]
        if len(given) != 1:
            raise RequestError(
                f"guided_decoding needs exactly one of {', '.join(values)}; "
                f"got {' and '.join(given) or 'none'}"
            )
        for name in ("regex", "grammar"):
            if not isinstance(values[name], str | None):
                raise RequestError(f"guided_decoding: {name} must be a string")
        if self.choice is not None and not (
            isinstance(self.choice, list | tuple)
            and self.choice
            and all(isinstance(choice, str) for choice in self.choice)
        ):
            raise RequestError("guided_decoding: choice must be a non-empty list of strings")


def json_schema(guide: GuidedDecodingParams) -> dict[str, Any] | None:
    """The guide's schema as a dict, or None if it does not ask for JSON."""
    if guide.json_object:
        return {"type": "object"}
    schema = guide.json
    if schema is None:
        return None
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = json.loads(_schema_of_model(schema))
    elif hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"guided_decoding: json is not JSON: {error}") from None
    if not isinstance(schema, Mapping):
        raise RequestError(
            "guided_decoding: json must be a JSON schema (an object) or a pydantic model, "
            f"not {type(schema).__name__}"
        )
    return dict(schema)


def schema_text(schema: Mapping[str, Any]) -> str:
    """The schema as the engine is to get it."""
    try:
        text = _compact(dict(schema))
        return _enforceable(text) if len(text) <= _LONGEST_REWRITTEN else text
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"guided_decoding: the schema is not JSON: {error}") from None


def plain_form(guide: GuidedDecodingParams) -> dict[str, Any]:
    """The guide as plain data with one key, which is how the engine and the server take it."""
    if (schema := json_schema(guide)) is not None:
        return {"json": schema_text(schema)}
    if guide.choice is not None:
        return {"choice": list(guide.choice)}
    return {"grammar": guide.grammar} if guide.regex is None else {"regex": guide.regex}


# The two caches are for a batch, whose prompts often share a guide.
@lru_cache(maxsize=16)
def _schema_of_model(model: Any) -> str:
    return json.dumps(model.model_json_schema())


@lru_cache(maxsize=16)
def _enforceable(text: str) -> str:
    schema = json.loads(text)
    make_enforceable(schema)
    return _compact(schema)


def _compact(schema: dict[str, Any]) -> str:
    return json.dumps(schema, allow_nan=False, separators=(",", ":"))
