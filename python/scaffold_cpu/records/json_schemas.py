"""Follows a JSON Schema's references, and rewrites the keywords that llguidance lacks."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf"),
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "contentSchema")
# The values at which a keyword restricts nothing.
_IDLE_VALUES: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "not": [False],
    "deprecated": [False, True],
    "propertyNames": [True],
    "unevaluatedItems": [True, {}],
    "unevaluatedProperties": [True, {}],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
}
# A keyword here acts only beside one of its partners.
_PARTNERS = {
    "if": ("then", "else"),
    "then": ("if",),
    "else": ("if",),
    "minContains": ("contains",),
    "maxContains": ("contains",),
}
# These formats only say what a string is for, so any string fits them.
_FREE_FORMATS = ("path", "file-path", "directory-path", "password", "binary")
_HEX, _BASE64 = "[0-9a-fA-F]", "[A-Za-z0-9+/]"
_FORMAT_PATTERNS = {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
} | dict.fromkeys(("base64", "byte"), f"^({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?$")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_EXACT = 2**53 - 1
# References can form a loop, or double the branches at each level.
_MAX_STEPS = 256


def as_schema(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def target_of(reference: object, root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What a `$ref` points to, if that is within `root`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        named = {str(at): it for at, it in enumerate(target)} if type(target) is list else target
        target = as_schema(named).get(step.replace("~1", "/").replace("~0", "~"))
    return target if isinstance(target, Mapping) else None


def lenient(schema: Mapping[str, Any]) -> Schema:
    """The schema, with whatever cannot be enforced to be passed over instead of refused."""
    own = schema.get("x-guidance", {})
    return {**schema, "x-guidance": {"lenient": True, **own} if isinstance(own, dict) else own}


def make_enforceable(root: Schema) -> None:
    """Change a schema in place. Whatever fits it afterwards fitted it before."""
    for schema in list(_subschemas(root)):
        _drop_idle_keywords(schema)
        _narrow_bounds(schema)
        _spell_out_format(schema)
        _spell_out_names(schema, root)
        _tell_branches_apart(schema, root)


def _subschemas(root: Schema) -> Iterator[Schema]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(schema := pending.pop(), dict):
            yield schema
            for keyword, held in schema.items():
                if keyword in _HOLD_SCHEMAS:
                    pending += held if isinstance(held, list) else [held]
                elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(held, dict):
                    pending += held.values()


def _drop_idle_keywords(schema: Schema) -> None:
    for keyword, value in list(schema.items()):
        is_alone = keyword in _PARTNERS and schema.keys().isdisjoint(_PARTNERS[keyword])
        if is_alone or keyword == "contentSchema" or value in _IDLE_VALUES.get(keyword, ()):
            del schema[keyword]
    if schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)


def _narrow_bounds(schema: Schema) -> None:
    """llguidance takes only bounds that a float holds exactly, which those of int64 are not."""
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _EXACT:
            schema[keyword] = sign * _EXACT


def _spell_out_format(schema: Schema) -> None:
    if (format := schema.get("format")) in _FREE_FORMATS:
        del schema["format"]
    elif isinstance(format, str) and format in _FORMAT_PATTERNS and "pattern" not in schema:
        schema["pattern"] = _FORMAT_PATTERNS[schema.pop("format")]


def _spell_out_names(schema: Schema, root: Schema) -> None:
    """`propertyNames`, as pydantic writes it for the keys of a dict."""
    if not isinstance(names := _resolved(schema.get("propertyNames"), root), dict):
        return
    rule = {
        k: v for k, v in names.items() if k not in _ANNOTATIONS and (k, v) != ("type", "string")
    }
    if rule.get("format") in _FREE_FORMATS:
        del rule["format"]
    if rule:
        if len(rule) > 1 or "properties" in schema or "patternProperties" in schema:
            return
        values = schema.get("additionalProperties", True)
        if (listed := _listed_texts(rule)) is not None:
            schema["properties"] = dict.fromkeys(listed, values)
        elif isinstance(pattern := rule.get("pattern"), str):
            schema["patternProperties"] = {pattern: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _tell_branches_apart(schema: Schema, root: Schema) -> None:
    """A `oneOf` whose branches differ in a tag is an `anyOf`, once the tag must be written."""
    if not isinstance(options := schema.get("oneOf"), list) or "anyOf" in schema:
        return
    branches = [_objects_in(option, root) for option in options]
    if not branches or not all(branches):
        return
    match schema:
        case {"discriminator": {"propertyName": str(name)}}:
            candidates = [name]
        case _:
            candidates = list(islice(branches[0][0]["properties"], _MAX_STEPS))
    for name in candidates:
        if _is_tag(name, branches, root):
            for each in (each for branch in branches for each in branch):
                if name not in each.setdefault("required", []):
                    each["required"].append(name)
            schema["anyOf"] = schema.pop("oneOf")
            return


def _objects_in(option: object, root: Schema) -> list[Schema]:
    """The objects that a branch allows, through inner unions. None, if it allows anything else."""
    objects, pending = [], [option]
    for each in islice(pending, _MAX_STEPS):
        match schema := _resolved(each, root):
            case {"type": "object", "properties": dict()}:
                if not isinstance(schema.get("required", []), list):
                    return []
                objects.append(schema)
            case {"oneOf": list(inner)} | {"anyOf": list(inner)}:
                pending += inner[:_MAX_STEPS]
            case _:
                return []
    return objects if len(pending) <= _MAX_STEPS else []


def _is_tag(name: str, branches: list[list[Schema]], root: Schema) -> bool:
    owners: dict[object, int] = {}
    for number, branch in enumerate(branches):
        for each in branch:
            values = _listed(_resolved(each["properties"].get(name), root))
            if values is None or any(owners.setdefault(v, number) != number for v in values):
                return False
    return True


def _listed(schema: object) -> list[Any] | None:
    """All that a schema allows, if it lists that, and none of it is an array or an object."""
    match schema:
        case {"const": value}:
            values = [value]
        case {"enum": list(values)}:
            pass
        case _:
            return None
    return None if any(isinstance(value, list | dict) for value in values) else values


def _listed_texts(schema: Schema) -> list[str] | None:
    values = _listed(schema)
    return values if values and all(isinstance(value, str) for value in values) else None


def _resolved(schema: Any, root: Schema) -> Any:
    """The definition behind a plain reference, and any other schema as it is."""
    match schema:
        case {"$ref": str(path), **rest} if rest.keys() <= set(_ANNOTATIONS):
            return target_of(path, root)
    return schema
