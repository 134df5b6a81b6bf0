"""`int`, `uint`, `double`, `string`, `bytes`, `bool`, `type` and `dyn`."""

import re
from typing import Any

from policyloop.cel.errors import CelError, brief, fault
from policyloop.cel.functions.operators import int64, uint64
from policyloop.cel.functions.registry import A, costing, declare
from policyloop.cel.types import BOOL, BYTES, DOUBLE, DYN, INT, STRING, TYPE, UINT, Type
from policyloop.cel.values import kind_of, to_double

# Python's own readers also take spaces, underscores and the digits of other scripts.
_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,20})")
_DOUBLE = re.compile(r"[+-]?((\d++\.?\d*+|\.\d++)(e[+-]?\d++)?|inf|infinity|nan)", re.ASCII | re.IGNORECASE)
_BOOLS = dict.fromkeys(("1", "t", "true", "TRUE", "True"), True) | dict.fromkeys(
    ("0", "f", "false", "FALSE", "False"), False
)


def _unconvertible(value: object, target: str) -> CelError:
    return fault("bad-conversion", f"cannot convert {brief(value)} to {target}", "test the value first")


def _read_integer(text: str) -> int:
    if match := _INTEGER.fullmatch(text):
        return int(match[1] + match[2])
    raise _unconvertible(text, "an integer")


def _read_double(text: str) -> float:
    if _DOUBLE.fullmatch(text):
        return float(text)
    raise _unconvertible(text, "a double")


def _read_bool(text: str) -> bool:
    if text in _BOOLS:
        return _BOOLS[text]
    raise _unconvertible(text, "a bool")


def _double_to_int(number: float) -> int:
    if -(2.0**63) < number < 2.0**63:
        return int(number)
    raise _unconvertible(number, "an int")


def _double_to_uint(number: float) -> int:
    if 0 <= number < 2.0**64:
        return uint64(int(number))
    raise _unconvertible(number, "a uint")


def _spell_integer(number: int) -> str:
    if number.bit_length() > 512:
        raise _unconvertible(number, "a string")
    return str(int(number))


def _spell_double(number: float) -> str:
    """The fewest digits that read back the same, with an exponent from a million up, as other runtimes write it."""
    shortest = repr(float(number)).removesuffix(".0")
    if not 1e6 <= abs(number) < 1e16:
        return shortest
    digits = shortest.replace(".", "").strip("-0")
    return f"{number:.{len(digits) - 1}e}"


def _transcode(value: str | bytes) -> str | bytes:
    try:
        return value.encode() if isinstance(value, str) else value.decode()
    except UnicodeError:
        raise _unconvertible(value, "UTF-8") from None


def _type(value: Any) -> Type:
    kind = kind_of(value)
    return Type(kind, name=type(value).__name__ if kind == "struct" else "")


for _same in (BOOL, UINT, DOUBLE, STRING, BYTES):
    declare(_same.kind, (_same,), _same, lambda value: value)
for _integer in (INT, UINT):
    declare("int", (_integer,), INT, lambda number: int64(int(number)))
    declare("double", (_integer,), DOUBLE, to_double)
    declare("string", (_integer,), STRING, costing(_spell_integer), metered=True)
declare("int", (BOOL,), INT, int)
declare("int", (DOUBLE,), INT, _double_to_int)
declare("int", (STRING,), INT, costing(lambda text: int64(_read_integer(text)), 12, 1), metered=True)
declare("uint", (INT,), UINT, uint64)
declare("uint", (DOUBLE,), UINT, _double_to_uint)
declare("uint", (STRING,), UINT, costing(lambda text: uint64(_read_integer(text)), 12, 1), metered=True)
declare("double", (STRING,), DOUBLE, costing(_read_double, 12, 4), metered=True)
declare("bool", (STRING,), BOOL, costing(_read_bool), metered=True)
declare("string", (BOOL,), STRING, lambda value: "true" if value else "false")
declare("string", (DOUBLE,), STRING, costing(_spell_double, 16), metered=True)
declare("string", (BYTES,), STRING, costing(_transcode, chars_per_step=16), metered=True)
declare("bytes", (STRING,), BYTES, costing(_transcode, chars_per_step=16), metered=True)
declare("type", (A,), TYPE, costing(_type, 16, 2**63), metered=True)
declare("dyn", (A,), DYN, lambda value: value)
