"""A tool's input schema in the form that the API takes. Inputs are still checked against the whole of the original."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from policyloop.checks import schema_decimals
from policyloop.checks.content import Json
from policyloop.checks.schema import InputSchema
from policyloop.checks.schema_strict import LIMITS, strict_counts, strict_problems
from policyloop.checks.schema_tree import nodes, rewritten, with_targets_in_defs
from policyloop.policy import PolicyError

_UNIONS = ("oneOf", "anyOf", "allOf")


class Compiled(NamedTuple):
    sent: Json
    checker: InputSchema
    defaults: Json | None  # the schema for `filled`, if that could change an input


@lru_cache(maxsize=4096)
def compiled(text: str, is_typed: bool) -> Compiled:
    """Raises ValueError for a bad schema. One that `is_typed` came from a function, and has its decimals marked."""
    checker = InputSchema(json.loads(text, parse_constant=lambda name: None))  # a default of infinity cannot be sent
    marked = checker.schema if is_typed else schema_decimals.with_marks(checker.schema)
    has_decimals = any(schema_decimals.MARK in node for node in nodes(marked))
    has_defaults = re.search(r'"default": (?!null)', text)

    sent = schema_decimals.without_marks(checker.schema)
    if checker.aliases or sent.keys() & _UNIONS:
        sent = _without_root_unions(checker.aliases.in_schema(with_targets_in_defs(sent)))
    if "type" not in sent:
        sent = {"type": "object", **sent}
    return Compiled(sent, checker, marked if has_decimals or has_defaults else None)


def _without_root_unions(schema: Json) -> Json:
    """The API refuses them there. The model is shown the fields of every branch."""
    sent = {key: value for key, value in schema.items() if key not in _UNIONS}
    for branch in (branch for union in _UNIONS for branch in schema.get(union, ())):
        if isinstance(branch, dict) and "properties" in branch:
            sent["properties"] = {**branch["properties"], **sent.get("properties", {})}
    return sent


def as_strict(definition: Json) -> Json:
    """Raises `PolicyError` if strict mode could not give the tool every input that it takes."""
    schema = definition["input_schema"]
    if strict_problems(schema):
        schema = _loosened(schema)
    if problems := strict_problems(schema):
        raise PolicyError(f"tools.{definition['name']}.strict cannot be honoured: {'; '.join(problems)}")
    return {**definition, "input_schema": schema, "strict": True}


def _loosened(schema: Json) -> Json:
    """With what strict mode refuses moved into descriptions, or as it is if that cannot be done."""
    from anthropic import transform_schema

    if any(map(_is_map, nodes(schema))):  # it would be closed, and so always empty
        return schema
    with suppress(ValueError, TypeError):  # a value of any type
        sent = transform_schema(rewritten(with_targets_in_defs(schema), _tuple_as_list))
        for name, field in sent.get("properties", {}).items():  # rules see defaults, so a letter must show them
            default = schema["properties"][name].get("default")
            if default is not None and "$ref" not in field:
                field["default"] = default
        return sent
    return schema


def _is_map(node: Json) -> bool:
    others = node.get("additionalProperties", "properties" not in node)
    return "object" in node.get("type", ()) and (others is not False or bool(node.get("patternProperties")))


def _tuple_as_list(node: Json) -> Json:
    if "prefixItems" in node:
        kinds = [*node["prefixItems"], *([node["items"]] if node.get("items") else [])]
        distinct = [kind for index, kind in enumerate(kinds) if kind not in kinds[:index]]
        node["items"] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    return node


def check_strict_limits(definitions: list[Json]) -> None:
    """Raises `PolicyError` if the strict tools together pass one of the API's limits."""
    counts = {each["name"]: strict_counts(each.get("input_schema", {})) for each in definitions if each.get("strict")}
    for what, limit in LIMITS.items() if counts else ():
        shares = {name: count[what] for name, count in counts.items() if count[what]}
        if (total := sum(shares.values())) > limit:
            largest_first = sorted(shares, key=lambda name: -shares[name])
            listing = ", ".join(name if shares[name] == 1 else f"{name} ({shares[name]})" for name in largest_first)
            raise PolicyError(
                f"there are {total} {what}, and in strict mode the API allows {limit} in a request."
                f" Drop `strict` from some of these tools: {listing}"
            )
