"""Walks and rewrites the schemas within a JSON Schema."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from policyloop.checks.content import Json

# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_HOLDERS = {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "additionalProperties"}
_HOLDERS |= {"unevaluatedProperties", "propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_TABLES = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}


def nodes(schema: Any) -> Iterator[Json]:
    """A schema and every schema within it. Data, such as a default, is not looked into."""
    if isinstance(schema, list):
        for each in schema:
            yield from nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLDERS:
                yield from nodes(value)
            elif keyword in _TABLES and isinstance(value, dict):
                yield from nodes(list(value.values()))


def rewritten(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy with `change` applied to each schema within, innermost first. `change` may edit the copy that it gets."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(each) for each in node]
        return rewritten(node, change) if isinstance(node, dict) else node

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDERS:
            copy[keyword] = visit(value)
        elif keyword in _TABLES and isinstance(value, dict):
            copy[keyword] = {name: visit(each) for name, each in value.items()}
    return change(copy)


def with_targets_in_defs(schema: Json) -> Json:
    """A copy whose references all point into `$defs`, so that its other parts can be renamed or left out."""
    defs = dict(schema.get("$defs", {}))
    moved: dict[str, str] = {}
    for node in nodes(schema):
        reference = node.get("$ref", "")
        is_in_place = reference.rpartition("/")[0] == "#/$defs"
        if reference.startswith("#/") and not is_in_place and reference not in moved:
            name = f"part{len(defs)}"
            while name in defs:
                name += "_"
            defs[name], moved[reference] = resolve(schema, reference), f"#/$defs/{name}"

    def repoint(node: Json) -> Json:
        return {**node, "$ref": moved[node["$ref"]]} if node.get("$ref") in moved else node

    kept = {keyword: value for keyword, value in schema.items() if keyword != "definitions"}
    return rewritten({**kept, "$defs": defs}, repoint) if moved else schema


def part_at(schema: Any, steps: Iterable[str | int]) -> dict[str, Any]:
    """The part of a schema at a path, or {}."""
    try:
        for step in steps:
            schema = schema[int(step) if isinstance(schema, list) else str(step)]
    except (LookupError, TypeError, ValueError):
        return {}
    return schema if isinstance(schema, dict) else {}


def resolve(schema: dict[str, Any], ref: str) -> dict[str, Any]:
    start, *steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(ref).split("/"))
    return part_at(schema, steps) if start == "#" else {}
