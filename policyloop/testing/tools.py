"""What the API refuses among a request's tool definitions."""

import re
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from policyloop.checks.content import Json
from policyloop.checks.schema_strict import strict_problems

_NAME = "^[a-zA-Z0-9_-]{1,64}$"
_PROPERTY = "^[a-zA-Z0-9_.-]{1,64}$"
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_TYPING_KEYWORDS = {"type", "$ref", "anyOf", "allOf", "oneOf", "enum", "const"}
_MAX_STRICT_TOOLS, _MAX_OPTIONAL, _MAX_UNIONS = 20, 24, 16


def tool_problems(request: Json) -> Iterator[str]:
    tools = request.get("tools") or []
    names = [tool["name"] for tool in tools if "name" in tool]  # a toolset has none
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    for index, tool in enumerate(tools):
        path, schema = f"tools.{index}.custom", tool.get("input_schema")
        if "name" in tool and not re.fullmatch(_NAME, tool["name"]):
            yield f"{path}.name: String should match pattern '{_NAME}'"
        if schema is None:
            continue
        yield from (f"{path}.input_schema{problem}" for problem in _schema_problems(schema))
        if tool.get("strict"):
            yield from (f"{path}: strict mode does not support {what}" for what in _not_strict(schema))
    yield from _count_problems([tool.get("input_schema", {}) for tool in tools if tool.get("strict")])


def _schema_problems(schema: Json) -> Iterator[str]:
    if schema.keys() & {"oneOf", "anyOf", "allOf"}:
        yield ": input_schema does not support oneOf, allOf, or anyOf at the top level"
    # Whatever draft a schema declares, it is read as 2020-12.
    if not jsonschema_rs.meta.is_valid({key: value for key, value in schema.items() if key != "$schema"}):
        yield ": JSON schema is invalid. It must match JSON Schema draft 2020-12"
    elif not all(re.fullmatch(_PROPERTY, name) for node in _nodes(schema) for name in node.get("properties", ())):
        yield f".properties: Property keys should match pattern '{_PROPERTY}'"


def _not_strict(schema: Json) -> Iterator[str]:
    yield from strict_problems(schema)
    for node in _nodes(schema):
        if node.get("uniqueItems"):
            yield "uniqueItems"
        if "format" in node and node["format"] not in _STRICT_FORMATS:
            yield f"the format '{node['format']}'"
        if not node.keys() & _TYPING_KEYWORDS:
            yield "a schema with no type"


def _count_problems(schemas: list[Json]) -> Iterator[str]:
    """These limits hold for all of a request's strict tools together."""
    if len(schemas) > _MAX_STRICT_TOOLS:
        yield f"Too many strict tools ({len(schemas)}). The maximum number supported is {_MAX_STRICT_TOOLS}."
    optional = unions = 0
    for node in _nodes(schemas):
        for name, field in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += isinstance(field, dict) and ("anyOf" in field or isinstance(field.get("type"), list))
    if optional > _MAX_OPTIONAL:
        yield f"Schemas contains too many optional parameters ({optional}) (limit: {_MAX_OPTIONAL})."
    if unions > _MAX_UNIONS:
        yield f"Schemas contains too many parameters with union types ({unions}) (limit: {_MAX_UNIONS})."


def _nodes(schema: Any) -> Iterator[Json]:
    """A schema, or each in a list, and all the schemas within."""
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            yield from _nodes(list(schema.get(keyword, {}).values()))
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"):
            yield from _nodes(schema.get(keyword))
