"""A tool's parameters, read from the whole of its schema: through references and combinators."""

import re
from collections.abc import Mapping
from functools import cache
from itertools import chain, islice, product
from typing import Any

from scaffold_cpu.records import as_schema, target_of

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties")
# References can double a schema at each level, and combinators its variants.
_MOST_GROWTH, _MAX_DEPTH, _MAX_STEPS, _MAX_VARIANTS = 16, 64, 2000, 256


def inlined(root: Mapping[str, Any], *, types_unions: bool) -> Schema:
    """For a template to show. Most look only at `type`, `enum`, `properties` and `items`.

    A reference that leads back to itself, or would make the schema grow too much, stays.
    """
    allowance = _MOST_GROWTH * len(repr(root))
    size_of = cache(lambda reference: len(repr(target_of(reference, root))))

    def walk(schema: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal allowance
        if isinstance(schema, list | tuple):
            return [walk(each, within, depth + 1) for each in schema]
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return schema
        if (target := target_of(reference := schema.get("$ref"), root)) is not None:
            if reference in within or allowance < 0:
                return {"type": target.get("type", "object"), **schema}
            allowance -= size_of(reference)
            own = {key: value for key, value in schema.items() if key != "$ref"}
            return walk({**target, **own}, (*within, str(reference)), depth + 1)
        result = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        for key, held in result.items():
            if key in _HOLD_SCHEMAS:
                result[key] = walk(held, within, depth + 1)
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(held, Mapping):
                result[key] = {name: walk(each, within, depth + 1) for name, each in held.items()}
        return _with_a_type(result) if types_unions else result

    result: Schema = walk(root, ("#",), 0)
    return result | {
        key: root[key] for key in DEFINITIONS if key in root and "$ref" in repr(result)
    }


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
    if "properties" in own or all("properties" in each for each in real):
        variants = variants_of(schema)
        if properties := properties_of(variants):
            told = {name: _with_a_type(each) for name, each in properties.items()}
            return own | {"type": "object", "properties": told, "required": required_in(variants)}
    values: Any = [each.get("enum", [each["const"]] if "const" in each else None) for each in real]
    if all(isinstance(each, list) for each in values):
        return {"type": real[0].get("type", "string"), **own, "enum": list(chain(*values))}
    # Without quotes or backslashes, which an outer union would double.
    others = re.sub(r"""["'\\]""", "", repr(real[1:])[1:-1])
    description = f"{own.get('description', '')} (or else {others})".strip()
    return {"type": "string", **real[0], **own, "description": description}


def variants_of(root: Mapping[str, Any]) -> list[Schema]:
    """The plain objects of which the arguments must be one."""
    variants: list[Schema] = []
    # What is known of a variant, the parts that it has yet to take in, and the references taken.
    pending: list[tuple[Schema, list[Any], set[str]]] = [({}, [root], {"#"})]
    for _ in range(_MAX_STEPS):
        if not pending or len(variants) + len(pending) > _MAX_VARIANTS:
            break
        so_far, parts, taken = pending.pop()
        if not parts:
            variants.append(so_far)
            continue
        part, rest = as_schema(parts[0]), parts[1:_MAX_STEPS]
        rest += part["allOf"] if isinstance(part.get("allOf"), list) else []
        if (target := target_of(ref := part.get("$ref"), root)) and ref not in taken:
            rest, taken = [*rest, target], taken | {str(ref)}
        unions = [part[key] for key in ("anyOf", "oneOf") if isinstance(part.get(key), list)]
        unions += [[part.get("then"), part.get("else")]] if "if" in part else []
        if part.get("type") in (None, "object") or isinstance(part["type"], list):
            joined, endings = _joined(so_far, part), [*islice(product(*unions), _MAX_VARIANTS + 1)]
            pending += [(joined, [*rest, *ending], taken) for ending in reversed(endings)]
    # Of a schema that cannot be followed to its end, nothing is known.
    return variants if variants and not pending else [{}]


def _joined(first: Schema, second: Mapping[str, Any]) -> Schema:
    on_others = ("additionalProperties", "patternProperties", "unevaluatedProperties")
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
    first, *others = (dict.fromkeys(variant.get("required", ())) for variant in variants)
    return [name for name in first if all(name in other for other in others)]


def takes_others(variant: Schema) -> bool:
    """JSON Schema's default is yes, but a function takes only the parameters that it lists."""
    others = variant.get("unevaluatedProperties", "properties" not in variant)
    others = variant.get("additionalProperties", others)
    return others is not False or bool(variant.get("patternProperties"))


def has_a_place_for(name: str, variant: Schema) -> bool:
    if (own := variant.get("properties", {}).get(name)) is not None:
        return own is not False
    return takes_others(variant) or name in variant.get("required", ())
