"""Check a source against a declared shape: report every bad key and value, and keep the rest."""

from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from policyloop.cel.spelling import closest, suggest
from policyloop.policy.findings import Finding
from policyloop.policy.positions import Key
from policyloop.policy.source import Source

_EXPECTED = {
    "string_type": ("text", "put it in quotes"),
    "int_type": ("a whole number", "write it like 12, without quotes"),
    "float_type": ("a number", "write it like 0.50, without quotes or a unit"),
    "bool_type": ("true or false", "write it in lower case, without quotes"),
    "list_type": ("a list", 'write it like ["a", "b"], or with a [[double]] header for a list of tables'),
    "dict_type": ("a table", "write it like { key = value }, or under a [single] header"),
}


class Invalid(ValueError):
    """What a validator raises. `key` leads to the part at fault, within the value."""

    def __init__(self, message: str, help: str, *key: str, name: str = "bad-value") -> None:
        super().__init__(message)
        self.help, self.key, self.name = help, key, name


class Shape:
    """A `TypedDict` of optional keys, as the format of a file."""

    def __init__(self, declaration: type) -> None:
        self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(declaration)

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        return self._adapter.json_schema()

    def check(self, source: Source) -> tuple[dict[str, Any], list[Finding]]:
        """The valid part of the source's data, converted, and a finding for each part that was left out."""
        data = source.data
        findings: list[Finding] = []
        while True:
            try:
                return self._adapter.validate_python(data), findings
            except ValidationError as failure:
                data = deepcopy(data)
                for error in failure.errors(include_url=False):
                    findings.append(self._finding(source, error))
                    _leave_out(data, error["loc"])

    def _finding(self, source: Source, error: ErrorDetails) -> Finding:
        place, kind, context = source.at(*error["loc"]), error["type"], error.get("ctx", {})
        if kind == "extra_forbidden":
            help = self._instead_of(error["loc"], error["input"])
            return place.finding("unknown-key", "unknown key", help, on_key=True)
        if isinstance(invalid := context.get("error"), Invalid):
            on_key = invalid.name == "unknown-key"
            return place.at(*invalid.key).finding(invalid.name, str(invalid), invalid.help, on_key=on_key)
        if kind in _EXPECTED:
            expected, help = _EXPECTED[kind]
            return place.finding("bad-value", f"expected {expected}", help)
        if kind == "literal_error":
            help = suggest(str(error["input"]), map(str, self._node(error["loc"]).get("enum", ())))
            return place.finding("bad-value", f"expected {context['expected']}", help)
        empty = kind.endswith("too_short")
        message = "cannot be empty" if empty else error["msg"].replace("Input should", "must")
        return place.finding("bad-value", message, "change it, or leave the key out")

    def _instead_of(self, key: Key, value: object) -> str:
        name, known = str(key[-1]), self._node(key[:-1]).get("properties", {})
        if not closest(name, known, cutoff=0.8):
            if len(key) == 3 and isinstance(key[1], str) and isinstance(value, dict) and value.keys() & known:
                return f'a name with a dot goes in quotes, as in [{key[0]}."{key[1]}.{name}"]'
            top = self.json_schema["properties"]
            if name in top:
                return "move it to the top of the file, above the first [table]"
            for table in top:
                for inside, header in ((), f"[{table}]"), (("",), f"[{table}.NAME]"), ((0,), f"[[{table}]]"):
                    if name in self._node((table, *inside)).get("properties", ()):
                        return f"it belongs under {header}; here, " + suggest(name, known)
        return suggest(name, known)

    def _node(self, key: Key) -> dict[str, Any]:
        node = self.json_schema
        for part in key:
            other = node.get("items" if isinstance(part, int) else "additionalProperties")
            node = node.get("properties", {}).get(part, other if isinstance(other, dict) else {})
            if "$ref" in node:
                node = self.json_schema["$defs"][node["$ref"].rpartition("/")[2]]
        return node


def _leave_out(data: Any, key: Key) -> None:
    """Drop the innermost named key: a list goes whole, so that no item changes its index."""
    while isinstance(key[-1], int):
        key = key[:-1]
    with suppress(KeyError):  # Another error has taken it already.
        for part in key[:-1]:
            data = data[part]
        del data[key[-1]]
