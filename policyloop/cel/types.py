"""The types that the checker reasons with, and how Python annotations declare them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints


@dataclass(frozen=True, slots=True)
class Type:
    """A CEL type. It is also the value of `type(x)`."""

    kind: str
    parameters: tuple["Type", ...] = ()
    name: str = ""
    fields: Mapping[str, "Type"] | None = field(default=None, hash=False)  # of a struct or a record
    choices: tuple[str, ...] = ()  # all that an enumerated string can hold

    def __str__(self) -> str:
        if self.kind == "union":
            return " or ".join(map(str, self.parameters)) or "dyn"
        if self.parameters:
            return f"{self.kind}({', '.join(map(str, self.parameters))})"
        return self.name or self.kind


BOOL = Type("bool")
INT = Type("int")
UINT = Type("uint")
DOUBLE = Type("double")
STRING = Type("string")
BYTES = Type("bytes")
NULL = Type("null_type")
DURATION = Type("duration")
TIMESTAMP = Type("timestamp")
TYPE = Type("type")
DYN = Type("dyn")

NUMBERS = ("int", "uint", "double")
SCALARS: dict[object, Type] = {
    bool: BOOL,
    int: INT,
    float: DOUBLE,
    str: STRING,
    bytes: BYTES,
    type(None): NULL,
    timedelta: DURATION,
    datetime: TIMESTAMP,
}


class Struct:
    """A value that expressions read in place. They see only what is annotated `Annotated[T, "doc"]`."""

    __slots__ = ()


def list_of(element: Type) -> Type:
    return Type("list", (element,))


def map_of(key: Type, value: Type) -> Type:
    return Type("map", (key, value))


def record(name: str, fields: Mapping[str, Type]) -> Type:
    """A closed set of typed fields, held in a dict at run time."""
    return Type("map", name=name, fields=dict(fields))


def members(of: Type) -> tuple[Type, ...]:
    return of.parameters if of.kind == "union" else (of,)


def union(types: Iterable[Type]) -> Type:
    """The type of a value that is any one of these, such as an element of `[1, "a"]`."""
    merged: dict[tuple[str, str], Type] = {}
    for new in (member for each in types for member in members(each)):
        old = merged.setdefault((new.kind, new.name), new)
        if old is not new:
            parameters = tuple(map(union, zip(old.parameters, new.parameters, strict=True)))
            choices = old.choices if old.choices == new.choices else ()
            merged[new.kind, new.name] = Type(old.kind, parameters, old.name, old.fields, choices)
    if ("dyn", "") in merged:
        return DYN
    return merged.popitem()[1] if len(merged) == 1 else Type("union", tuple(merged.values()))


def parameters_of(container: Type) -> tuple[Type, ...]:
    """A list's element type, or a map's key and value types. A record counts as a map."""
    if container.kind == "map" and container.fields is not None:
        return STRING, union(container.fields.values())
    return container.parameters


def type_of(annotation: Any) -> Type:
    """The type that a Python annotation declares."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in SCALARS:
        return SCALARS[origin]
    if origin is Any or origin is object:
        return DYN
    if origin is Annotated:
        return type_of(arguments[0])
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return Type("string", choices=arguments)
    if origin is list:
        return list_of(*map(type_of, arguments or [Any]))
    if origin is dict:
        return map_of(*map(type_of, arguments or [Any, Any]))
    if isinstance(origin, type) and issubclass(origin, Struct):
        return Type("struct", name=origin.__name__, fields={name: kind for name, (kind, _) in fields(origin).items()})
    raise TypeError(f"{annotation!r} has no CEL type")


def fields(cls: type) -> Mapping[str, tuple[Type, str]]:
    """The type and description of each field that expressions can see."""
    return _declared_fields(cls)


@cache
def _declared_fields(cls: type) -> Mapping[str, tuple[Type, str]]:
    hints = get_type_hints(cls, include_extras=True)
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if isinstance(member, property | cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                hints[name] = get_type_hints(getter, include_extras=True).get("return", hints.get(name))
    return {
        name: (type_of(hint), get_args(hint)[1])
        for name, hint in hints.items()
        if get_origin(hint) is Annotated and isinstance(get_args(hint)[1], str)
    }
