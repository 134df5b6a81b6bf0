"""Fills a schema's defaults into an input and reads its decimals, so that rules see what the tool will use."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from policyloop.checks.schema_decimals import MARK, number_in
from policyloop.checks.schema_tree import resolve


def filled(value: Any, node: Any, root: dict[str, Any]) -> Any:
    """A null default stays out, so that `has()` still tells whether an optional field was given."""
    if isinstance(value, str):
        number = number_in(value)
        is_decimal = number is not None and any(MARK in part for part in _parts(node, value, root, 0))
        return number if is_decimal else value
    if not isinstance(value, dict | list):
        return value
    parts = list(_parts(node, value, root, 0))
    if isinstance(value, list):
        items = next((part["items"] for part in parts if "items" in part), None)
        positions = next((part["prefixItems"] for part in parts if "prefixItems" in part), ())
        if items is None and not positions:
            return value
        return [filled(item, each, root) for item, each in zip(value, chain(positions, repeat(items)), strict=False)]
    fields = {name: each for part in parts for name, each in _fields(part)}
    others = next((part["additionalProperties"] for part in parts if "additionalProperties" in part), None)
    given = {name: filled(item, fields.get(name, others), root) for name, item in value.items()}
    defaults = ((name, _default(each, root)) for name, each in fields.items() if name not in value)
    return {**{name: default for name, default in defaults if default is not None}, **given}


def _default(field: dict[str, Any], root: dict[str, Any]) -> Any:
    default = field.get("default")
    return filled(default, field, root) if isinstance(default, str) else default


def _parts(node: Any, value: Any, root: dict[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    """The schemas that certainly describe a value. Of a union, that is its branch only if just one can."""
    if not isinstance(node, dict) or depth > 8:
        return
    yield node
    inner = [resolve(root, node["$ref"])] if "$ref" in node else []
    for each in (*inner, *node.get("allOf", ())):
        yield from _parts(each, value, root, depth + 1)
    branches = [list(_parts(each, value, root, depth + 1)) for each in (*node.get("anyOf", ()), *node.get("oneOf", ()))]
    if len(possible := [parts for parts in branches if all(_may_fit(part, value) for part in parts)]) == 1:
        yield from possible[0]


def _may_fit(node: dict[str, Any], value: Any) -> bool:
    if isinstance(value, str):
        return "string" in node.get("type", "string")
    if isinstance(value, list):
        return "array" in node.get("type", "array")
    tags = ((value.get(name, each["const"]), each["const"]) for name, each in _fields(node) if "const" in each)
    return "object" in node.get("type", "object") and all(given == wanted for given, wanted in tags)


def _fields(node: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, each) for name, each in node.get("properties", {}).items() if isinstance(each, dict))


def required_fields(value: Any, node: Any, root: dict[str, Any]) -> tuple[set[str], dict[str, Any]]:
    """The fields that a schema requires of a value, and the schema of each field. An array's items are under ""."""
    required: set[str] = set()
    children: dict[str, Any] = {}
    for part in _parts(node, value, root, 0):
        required.update(part.get("required", ()))
        children.update(_fields(part))
        if "items" in part:
            children[""] = part["items"]
    return required, children
