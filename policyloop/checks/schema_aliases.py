"""Gives the model an alias for each field whose name the API refuses, such as `$filter`.

Rules and tools see only the real names.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from policyloop.checks.content import Json
from policyloop.checks.schema_tree import nodes, resolve, rewritten

_MAX_CHARS = 64
_REFUSED_CHARACTER = re.compile(r"[^a-zA-Z0-9_.-]")


class Aliases:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        names = dict.fromkeys(name for node in nodes(schema) for name in node.get("properties", ()))
        self._aliases: dict[str, str] = {}
        self._names: dict[str, str] = {}
        for name in names:
            stem = alias = _REFUSED_CHARACTER.sub("_", name)[:_MAX_CHARS] or "_"
            if stem == name:
                continue
            number = 1
            while alias in names or alias in self._names:
                number += 1
                alias = f"{stem[: _MAX_CHARS - 8]}_{number}"
            self._aliases[name], self._names[alias] = alias, name

    def __bool__(self) -> bool:
        return bool(self._aliases)

    def in_schema(self, schema: Json) -> Json:
        return rewritten(schema, self._in_node)

    def in_input(self, input: Any) -> Any:
        """An input as the model is to write it."""
        return self._renamed(input, [self._schema], self._aliases)

    def undone(self, input: Any) -> Any:
        """An input with the real names. One that has them already is left alone."""
        return self._renamed(input, [self._schema], self._names)

    def _in_node(self, node: Json) -> Json:
        if "properties" in node:
            fields = node["properties"].items()
            node["properties"] = {self._aliases.get(name, name): self._described(name, each) for name, each in fields}
        if "required" in node:
            node["required"] = [self._aliases.get(name, name) for name in node["required"]]
        return node

    def _described(self, name: str, field: Any) -> Any:
        """The tool's description and its errors use the real name, so the model must know it."""
        if name not in self._aliases or not isinstance(field, dict):
            return field
        return {**field, "description": f"The field `{name}`. {field.get('description', '')}".strip()}

    def _renamed(self, value: Any, schemas: list[Any], renames: Mapping[str, str]) -> Any:
        """A key is renamed only where the schema has such a field, so the keys of a free-form map stay."""
        if not schemas or not isinstance(value, dict | list):
            return value
        parts = list(self._parts(schemas))
        if isinstance(value, list):
            return [self._renamed(item, _item_schemas(parts, index), renames) for index, item in enumerate(value)]
        declared = {name for part in parts for name in part.get("properties", ())}
        result = {}
        for key, item in value.items():
            name = self._names.get(key, str(key))
            new_key = renames.get(key, key)
            if name not in declared or new_key in value:
                name = new_key = key
            result[new_key] = self._renamed(item, _field_schemas(parts, name), renames)
        return result

    def _parts(self, schemas: list[Any]) -> Iterator[Json]:
        """Every schema that may describe a value that one of these does."""
        pending, seen = list(schemas), set()
        for node in pending:
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [branch for union in ("allOf", "anyOf", "oneOf") for branch in node.get(union, ())]
                pending += [node.get("then"), node.get("else"), *node.get("dependentSchemas", {}).values()]
                if "$ref" in node:
                    pending.append(resolve(self._schema, node["$ref"]))


def _item_schemas(parts: list[Json], index: int) -> list[Any]:
    found = []
    for part in parts:
        positions = part.get("prefixItems", ())
        found.append(positions[index] if index < len(positions) else part.get("items"))
    return list(filter(None, found))


def _field_schemas(parts: list[Json], name: str) -> list[Any]:
    found = []
    for part in parts:
        if name in part.get("properties", ()):
            found.append(part["properties"][name])
        else:
            found += [part.get("additionalProperties"), *part.get("patternProperties", {}).values()]
    return list(filter(None, found))
