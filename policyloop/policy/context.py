"""The values that a host passes to each run, and their check against what the policy declares."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from policyloop import cel
from policyloop.cel.spelling import closest
from policyloop.policy.findings import PolicyError

TYPES: dict[str, type | tuple[type, ...]] = {
    "bool": bool,
    "int": int,
    "double": float,
    "string": str,
    "list": (list, tuple),
    "map": Mapping,
}
# What Python and JSON Schema call them.
SYNONYMS = {
    "boolean": "bool",
    "integer": "int",
    "float": "double",
    "number": "double",
    "str": "string",
    "array": "list",
    "dict": "map",
    "object": "map",
}


@dataclass(frozen=True, slots=True)
class ContextValue:
    """A value with no default is required."""

    type: str
    default: Any = None

    @property
    def cel_type(self) -> cel.Type:
        containers = {"list": cel.list_of(cel.DYN), "map": cel.map_of(cel.STRING, cel.DYN)}
        return containers.get(self.type, cel.Type(self.type))


def type_name(value: object) -> str:
    return next((name for name, kind in TYPES.items() if isinstance(value, kind)), type(value).__name__)


def widen(value: Any, wanted: str) -> Any:
    """A whole number serves where a double is wanted."""
    return float(value) if (type_name(value), wanted) == ("int", "double") else value


def read_pairs(pairs: Iterable[str], declared: Mapping[str, ContextValue]) -> dict[str, Any]:
    """`--context KEY=VALUE` options, each read as its declared type."""
    context: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise PolicyError(f"--context takes KEY=VALUE, not {pair}")
        kind = declared[key].type if key in declared else "string"
        try:
            context[key] = text if kind == "string" else json.loads(text.lower() if kind == "bool" else text)
        except ValueError:
            raise PolicyError(f"--context {key} must be of type {kind}, written as JSON, not {text}") from None
    return context


def check_context(declared: Mapping[str, ContextValue], given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise PolicyError(f"context must be a mapping, not {type_name(given)}")
    values, problems = dict(given or {}), []
    absent = [name for name in declared if name not in values]
    for name in values:
        # A misspelt key would leave its default silently in force.
        if absent and name not in declared and (meant := closest(str(name), absent, cutoff=0.75)):
            problems.append(f"context.{name} is not declared by the policy: did you mean `{meant}`?")
    for name, wanted in declared.items():
        value = values[name] = widen(values.get(name, wanted.default), wanted.type)
        if value is None and name in absent:
            problems.append(f"context.{name} is required: pass a value of type {wanted.type}")
        elif type_name(value) != wanted.type:
            problems.append(f"context.{name} must be of type {wanted.type}, not {type_name(value)}")
    if problems:
        raise PolicyError("\n".join(problems))
    return values
