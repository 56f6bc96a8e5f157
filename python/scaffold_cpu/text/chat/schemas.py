"""A tool's parameters, read from the whole of its schema: through references and combinators."""

from collections.abc import Mapping
from typing import Any

from scaffold_cpu._native import RequestError

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties")
# References can double a schema at each level, and combinators its variants.
_MAX_NODES, _MAX_DEPTH, _MAX_VARIANTS = 20_000, 64, 256


def as_schema(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def target_of(reference: object, root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What a `$ref` points to, if that is within `root`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = as_schema(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target if isinstance(target, Mapping) else None


def inlined(root: Mapping[str, Any], *, types_unions: bool) -> Schema:
    """For a template to show. Most look only at `type`, `enum`, `properties` and `items`."""
    nodes, is_recursive = 0, False

    def walk(schema: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal nodes, is_recursive
        if (nodes := nodes + 1) > _MAX_NODES or depth > _MAX_DEPTH:
            raise RequestError(
                f"a tool's parameters may have {_MAX_NODES} schemas, {_MAX_DEPTH} deep, "
                "once their references are written out"
            )
        if isinstance(schema, list | tuple):
            return [walk(each, within, depth + 1) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        if (target := target_of(reference := schema.get("$ref"), root)) is not None:
            if reference in within:
                is_recursive = True
                return {"type": target.get("type", "object"), **schema}
            own = {key: value for key, value in schema.items() if key != "$ref"}
            return walk({**target, **own}, (*within, str(reference)), depth + 1)
        result = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        for key, held in result.items():
            if key in _HOLD_SCHEMAS:
                result[key] = walk(held, within, depth + 1)
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(held, Mapping):
                result[key] = {name: walk(each, within, depth + 1) for name, each in held.items()}
        return _with_a_type(result) if types_unions else result

    result = walk(root, ("#",), 0)
    return dict(result) | {key: root[key] for key in DEFINITIONS if is_recursive and key in root}


def _with_a_type(schema: Schema) -> Schema:
    """A union, told in the keywords that every template knows."""
    key = next((k for k in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(k), list)), None)
    options = [as_schema(each) for each in schema[key]] if key else []
    if not (real := [each for each in options if each.get("type") != "null"]):
        return schema
    own = {name: value for name, value in schema.items() if name != key}
    own |= {"nullable": True} if len(real) < len(options) else {}
    if len(real) == 1 and "properties" not in own:
        return {**real[0], **own}
    if variants := [each for each in variants_of(schema) if "properties" in each]:
        properties = {name: _with_a_type(each) for name, each in properties_of(variants).items()}
        return own | {"type": "object", "properties": properties, "required": required_in(variants)}
    values = [each.get("enum", [each["const"]] if "const" in each else None) for each in real]
    if all(isinstance(each, list) for each in values):
        return {**real[0], "type": real[0].get("type", "string"), **own, "enum": sum(values, [])}
    kinds = " or ".join(dict.fromkeys(str(each.get("type", "any value")) for each in real))
    description = f"{own.get('description', '')} ({kinds})".strip()
    return {"type": "string", **real[0], **own, "description": description}


def variants_of(root: Mapping[str, Any]) -> list[Schema]:
    """The plain objects of which the arguments must be one."""
    variants: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [root])]
    for _ in range(_MAX_NODES):
        if not pending or len(variants) + len(pending) > _MAX_VARIANTS:
            break
        so_far, parts = pending.pop()
        if not parts:
            variants.append(so_far)
            continue
        part, rest = as_schema(parts[0]), parts[1:]
        rest += part["allOf"] if isinstance(part.get("allOf"), list) else []
        rest += [target] if (target := target_of(part.get("$ref"), root)) else []
        options = part.get("anyOf") or part.get("oneOf")
        endings = [[each] for each in options] if isinstance(options, list) else [[]]
        if part.get("type") in (None, "object") or isinstance(part["type"], list):
            pending += [(_joined(so_far, part), rest + ending) for ending in reversed(endings)]
    # Of a schema that cannot be followed to its end, nothing is known.
    return variants if variants and not pending else [{}]


def _joined(first: Schema, second: Mapping[str, Any]) -> Schema:
    on_others = ("additionalProperties", "patternProperties")
    joined = first | {key: second[key] for key in on_others if key in second}
    if isinstance(required := second.get("required"), list):
        joined["required"] = [*first.get("required", ()), *(n for n in required if type(n) is str)]
    if isinstance(properties := second.get("properties"), Mapping):
        known = first.get("properties", {})
        joined["properties"] = known | {
            name: {**as_schema(known.get(name)), **own} if isinstance(own, Mapping) else own
            for name, own in properties.items()
        }
    return joined


def properties_of(variants: list[Schema]) -> dict[str, Any]:
    """The schema of each parameter that any variant declares or requires."""
    found: dict[str, list[Any]] = {}
    for variant in variants:
        implied = dict.fromkeys(variant.get("required", ()), variant.get("additionalProperties"))
        declared = variant.get("properties", {})
        for name, own in {**declared, **implied, **declared}.items():
            if own is not False and as_schema(own) not in found.setdefault(name, []):
                found[name].append(as_schema(own))
    return {name: dict(own[0]) if len(own) == 1 else {"anyOf": own} for name, own in found.items()}


def required_in(variants: list[Schema]) -> list[str]:
    first, *others = (variant.get("required", []) for variant in variants)
    return [name for name in first if all(name in other for other in others)]


def takes_others(variant: Schema) -> bool:
    """JSON Schema's default is yes, but a function takes only the parameters that it lists."""
    others = variant.get("additionalProperties", "properties" not in variant)
    return others is not False or bool(variant.get("patternProperties"))


def has_a_place_for(names: set[str], variant: Schema) -> bool:
    declared = variant.get("properties", {})
    if any(declared.get(name) is False for name in names):
        return False
    return takes_others(variant) or names <= {*declared, *variant.get("required", ())}
