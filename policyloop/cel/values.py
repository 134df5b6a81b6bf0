"""Plain Python values, seen as CEL sees them: their kinds, equality, fields and keys."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.limits import CHARS_COMPARED_PER_STEP, CHARS_SCANNED_PER_STEP, Frame, spend
from policyloop.cel.types import NUMBERS, SCALARS, Struct, Type, fields


class UInt(int):
    """An unsigned int, while it is inside an evaluation."""

    __slots__ = ()


KEY_KINDS = ("string", "int", "uint", "bool")
MISSING: Any = object()
TYPE_NAMES = {
    **{kind: Type(kind) for kind in (*KEY_KINDS, "double", "bytes", "list", "map", "null_type", "type")},
    "google.protobuf.Duration": Type("duration"),
    "google.protobuf.Timestamp": Type("timestamp"),
}
_KINDS: dict[Any, str] = {
    UInt: "uint",
    **{cls: scalar.kind for cls, scalar in SCALARS.items()},
    list: "list",
    tuple: "list",
    Struct: "struct",
    Mapping: "map",
    Type: "type",
}
# The only attributes that an expression can reach, for each Struct class met so far.
VISIBLE: dict[type, frozenset[str]] = {}


@cache
def class_kind(cls: type) -> str:
    for base, kind in _KINDS.items():
        if issubclass(cls, base):
            if kind == "struct":
                VISIBLE[cls] = frozenset(fields(cls))
            return kind
    raise fault("bad-value", f"a Python {cls.__name__} is not a CEL value", "pass plain values, as JSON gives them")


def kind_of(value: object) -> str:
    cls: type = type(value)
    return class_kind(cls)


def mismatch(wanted: str, value: object) -> CelError:
    return fault("type-mismatch", f"expected {wanted}, found {kind_of(value)}", "test it first with `type(x)`")


def no_such_key(key: object) -> CelError:
    return fault("no-such-key", f"no such key: {brief(key)}", "test for it first with `has(a.b)` or `key in a`")


def to_double(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def to_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def equal(frame: Frame, a: Any, b: Any) -> bool:
    kind, other = kind_of(a), kind_of(b)
    spend(frame, 6 + len(a) // CHARS_COMPARED_PER_STEP if kind in ("string", "bytes") else 6)
    if kind != other:
        if kind not in NUMBERS or other not in NUMBERS:
            return False
        return to_double(a) == to_double(b) if "double" in (kind, other) else bool(a == b)
    if kind == "list":
        spend(frame, 10)
        return len(a) == len(b) and all(equal(frame, x, y) for x, y in zip(a, b, strict=True))
    if kind == "map":
        spend(frame, 10)
        return len(a) == len(b) and all(
            (found := find(frame, b, key)) is not MISSING and equal(frame, value, found) for key, value in a.items()
        )
    if kind == "struct":
        names = VISIBLE[type(a)]
        return names == VISIBLE[type(b)] and all(equal(frame, getattr(a, n), getattr(b, n)) for n in sorted(names))
    return bool(to_utc(a) == to_utc(b) if kind == "timestamp" else a == b)


class _ExactKey:
    """Finds 0, 1, false or true in a dict, where Python holds `True` and `1` to be the same key."""

    def __init__(self, key: object) -> None:
        self.key = key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self.key == other and isinstance(self.key, bool) == isinstance(other, bool)


def find(frame: Frame, mapping: Mapping[Any, Any], key: Any) -> Any:
    """The value under a key, or MISSING."""
    kind = kind_of(key)
    spend(frame, 4 + len(key) // CHARS_COMPARED_PER_STEP if kind == "string" else 12)
    if kind not in KEY_KINDS and kind != "double":
        raise mismatch("a string, a number or a bool as a key", key)
    return mapping.get(_ExactKey(key) if key in (0, 1) else key, MISSING)


def select(value: Any, name: str) -> Any:
    kind = kind_of(value)
    if kind not in ("map", "struct"):
        raise mismatch(f"a map with the key {brief(name)}", value)
    if name not in (value if kind == "map" else VISIBLE[type(value)]):
        raise no_such_key(name)
    return value[name] if kind == "map" else getattr(value, name)


def has(value: Any, name: str) -> bool:
    """A map has the keys that it holds. A struct, like a protobuf message, has the fields that are not empty.

    A list has none, so that one test serves a JSON result that is an object on failure and an array on success.
    """
    kind = kind_of(value)
    return name in value if kind == "map" else kind != "list" and bool(select(value, name))


def export(frame: Frame, value: Any) -> Any:
    """A result as plain Python values, in containers that belong to the caller."""
    kind = kind_of(value)
    spend(frame, 8 + len(value) // CHARS_SCANNED_PER_STEP if kind in ("string", "bytes") else 8)
    match kind:
        case "string":
            return str.__str__(value)
        case "int" | "uint":
            return int(value)
        case "double":
            return float(value)
        case "list":
            return [export(frame, element) for element in value]
        case "map":
            return {export(frame, key): export(frame, element) for key, element in value.items()}
        case "struct":
            return {name: export(frame, getattr(value, name)) for name in fields(type(value))}
        case "type":
            return f"google.protobuf.{value.kind.title()}" if value.kind in ("duration", "timestamp") else str(value)
    return value


def conforms(value: Any, expected: Type) -> bool:
    """Whether an exported value is of a type."""
    kind = kind_of(value)
    if expected.kind != kind:
        exported_as = {"dyn": kind, "uint": "int", "struct": "map"}
        return exported_as.get(expected.kind) == kind
    if not expected.parameters:
        return not expected.choices or value in expected.choices
    columns = (value, value.values()) if kind == "map" else (value,)
    return all(conforms(x, wanted) for column, wanted in zip(columns, expected.parameters, strict=True) for x in column)
