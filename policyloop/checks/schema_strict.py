"""What the API's strict mode refuses in a schema, and what it counts against a request's limits."""

import re
from collections.abc import Iterator
from typing import Any

from policyloop.checks.content import Json
from policyloop.checks.schema_mismatches import Path
from policyloop.checks.schema_tree import nodes, resolve
from policyloop.checks.violation import field_path

# For all of a request's strict tools together.
LIMITS = {"strict tools": 20, "optional fields": 24, "fields with a union type": 16}

_REFUSED = {"oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_REFUSED |= {"minLength", "maxLength", "maxItems", "uniqueItems", "contains", "prefixItems"}
_TYPING = {"type", "$ref", "anyOf", "allOf", "oneOf", "enum", "const"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_REFUSED_IN_PATTERN = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # lookarounds, backreferences and word boundaries


def strict_problems(schema: Json) -> list[str]:
    """What strict mode would refuse in a schema, each as "what at where"."""
    visited: set[int] = set()

    def visit(node: Any, path: Path, entered: frozenset[int]) -> Iterator[str]:
        place = field_path(path) or "the top level"
        if node is True:
            yield f"a value of any type at {place}"
        if id(node) in entered:
            yield f"recursion at {place}"
        if not isinstance(node, dict) or id(node) in visited:
            return
        visited.add(id(node))
        entered |= {id(node)}
        yield from (f"{problem} at {place}" for problem in _own_problems(node))
        children = [(child, (*path, name)) for name, child in node.get("properties", {}).items()]
        children += [(child, (*path, 0)) for child in (node.get("items"), *node.get("prefixItems", ()))]
        children += [(child, path) for keyword in ("anyOf", "allOf", "oneOf") for child in node.get(keyword, ())]
        if "$ref" in node and (target := resolve(schema, node["$ref"])):
            children.append((target, path))
        for child, child_path in children:
            yield from visit(child, child_path, entered)

    return list(visit(schema, (), frozenset()))


def _own_problems(node: Json) -> Iterator[str]:
    yield from sorted(node.keys() & _REFUSED)
    if node.get("minItems", 0) > 1:
        yield "minItems above 1"
    if ("object" in node.get("type", ()) or "properties" in node) and node.get("additionalProperties") is not False:
        yield "an object that is not closed"
    if not node.keys() & _TYPING:
        yield "a value of any type"
    if "anyOf" in node and node.keys() & {"type", "properties"}:
        yield "anyOf beside a type"
    if "format" in node and node["format"] not in _FORMATS:
        yield f"the format {node['format']}"
    if _REFUSED_IN_PATTERN.search(node.get("pattern", "")):
        yield "a pattern with a lookaround, a backreference or a word boundary"
    if any(isinstance(option, dict | list) for option in (*node.get("enum", ()), node.get("const"))):
        yield "an object or an array among the allowed values"


def strict_counts(schema: Json) -> dict[str, int]:
    """What one strict tool takes of each of the `LIMITS`."""
    optional = unions = 0
    for node in nodes(schema):
        for name, field in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += isinstance(field, dict) and ("anyOf" in field or isinstance(field.get("type"), list))
    return dict(zip(LIMITS, (1, optional, unions), strict=True))
