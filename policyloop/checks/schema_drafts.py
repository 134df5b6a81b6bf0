"""Restates a schema of an older draft in draft 2020-12, which is the only one that the API takes."""

import re

from policyloop.checks.content import Json
from policyloop.checks.schema_tree import rewritten

_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def in_current_draft(schema: Json) -> Json:
    """A schema that needs no change is returned as it is, with the draft that it declares."""
    current = rewritten(schema, _restated)
    if current == schema:
        return schema
    current.pop("$schema", None)
    return current


def _restated(given: Json) -> Json:
    # Some generators write an absent keyword as null.
    node = {key: value for key, value in given.items() if value is not None or key in ("default", "const")}

    if isinstance(node.get("items"), list):
        positions = node.pop("items")
        if positions:
            node["prefixItems"] = positions
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if isinstance(node.get("$ref"), str):
        node["$ref"] = re.sub(r"/items/(?=\d+(/|$))", "/prefixItems/", node["$ref"])

    for exclusive, inclusive in _BOUNDS.items():
        if isinstance(node.get(exclusive), bool):
            is_exclusive = node.pop(exclusive)
            if is_exclusive and inclusive in node:
                node[exclusive] = node.pop(inclusive)

    if isinstance(node.get("dependencies"), dict):
        for name, need in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(need, list) else "dependentSchemas"
            node[keyword] = {**node.get(keyword, {}), name: need}

    if isinstance(node.get("$id"), str) and node["$id"].startswith("#"):
        fragment = node.pop("$id")[1:]
        if re.fullmatch(r"[A-Za-z_][\w.-]*", fragment):
            node["$anchor"] = fragment
    return node
