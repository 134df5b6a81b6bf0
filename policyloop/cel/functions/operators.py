"""Arithmetic, comparison, membership, indexing and size."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from policyloop.cel.errors import brief, fault
from policyloop.cel.functions.registry import FUNCTIONS, SHORT_TEXT, A, B, Run, Shortcut, costing, declare
from policyloop.cel.limits import CHARS_COMPARED_PER_STEP, Frame, reserve, spend
from policyloop.cel.types import BOOL, BYTES, DOUBLE, DURATION, INT, STRING, TIMESTAMP, UINT, list_of, map_of, union
from policyloop.cel.values import MISSING, UInt, equal, find, kind_of, no_such_key, to_double, to_utc


def int64(number: int) -> int:
    if -(2**63) <= number < 2**63:
        return number
    raise fault("overflow", f"{brief(number)} is out of range for an int", "work in `double`")


def uint64(number: int) -> UInt:
    if 0 <= number < 2**64:
        return UInt(number)
    raise fault("overflow", f"{brief(number)} is out of range for a uint", "work in `double`")


def quotient(a: int, b: int) -> int:
    """Division that truncates towards zero."""
    if b == 0:
        raise fault("division-by-zero", "division by zero", "test the divisor first")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _remainder(a: int, b: int) -> int:
    times = quotient(a, b)
    return a - b * (int64(times) if b == -1 else times)


def _divide_doubles(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _declare_arithmetic(symbol: str, on_integers: Run, on_doubles: Run | None) -> None:
    declare(symbol, (INT, INT), INT, lambda a, b: int64(on_integers(int64(a), int64(b))))
    declare(symbol, (UINT, UINT), UINT, costing(lambda a, b: uint64(on_integers(a, b))), metered=True)
    if on_doubles:
        declare(symbol, (DOUBLE, DOUBLE), DOUBLE, on_doubles)


_declare_arithmetic("+", operator.add, operator.add)
_declare_arithmetic("-", operator.sub, operator.sub)
_declare_arithmetic("*", operator.mul, operator.mul)
_declare_arithmetic("/", quotient, _divide_doubles)
_declare_arithmetic("%", _remainder, None)
declare("-", (INT,), INT, lambda a: int64(-a))
declare("-", (DOUBLE,), DOUBLE, operator.neg)
declare("!", (BOOL,), BOOL, operator.not_)


def char_width(*texts: str) -> int:
    """The most bytes that a character takes in a string made of these."""
    return 1 if all(map(str.isascii, texts)) else 4


def _concatenate(frame: Frame, a: Any, b: Any) -> Any:
    reserve(frame, (len(a) + len(b)) * (char_width(a, b) if isinstance(a, str) else 1))
    return a + b


def _concatenate_lists(frame: Frame, a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    reserve(frame, (len(a) + len(b)) * 8)
    return [*a, *b]


declare("+", (STRING, STRING), STRING, _concatenate, metered=True)
declare("+", (BYTES, BYTES), BYTES, _concatenate, metered=True)
declare("+", (list_of(A), list_of(B)), list_of(union([A, B])), _concatenate_lists, metered=True)


def _compare_natively(compare: Run, frame: Frame, constant: Any) -> Shortcut | None:
    """Python compares as CEL does, for strings and for the numbers that a double holds exactly."""
    if type(constant) in (int, float) and abs(constant) < 2**53:
        return Shortcut((int, float), compare, constant)
    if type(constant) in (str, bool):
        return Shortcut((type(constant),), compare, constant)
    return None


def _declare_ordering(symbol: str, compare: Run) -> None:
    for left, right in product((INT, UINT, DOUBLE), repeat=2):
        is_mixed = left != right and DOUBLE in (left, right)
        declare(
            symbol, (left, right), BOOL, (lambda a, b: compare(to_double(a), to_double(b))) if is_mixed else compare
        )
    for same in (BOOL, DURATION):
        declare(symbol, (same, same), BOOL, compare)
    for same in (STRING, BYTES):
        declare(symbol, (same, same), BOOL, costing(compare), metered=True)
    declare(symbol, (TIMESTAMP, TIMESTAMP), BOOL, costing(lambda a, b: compare(to_utc(a), to_utc(b))), metered=True)
    FUNCTIONS[symbol].shortcut = partial(_compare_natively, compare)


_declare_ordering("<", operator.lt)
_declare_ordering("<=", operator.le)
_declare_ordering(">", operator.gt)
_declare_ordering(">=", operator.ge)
declare("==", (A, A), BOOL, equal, metered=True)
declare("!=", (A, A), BOOL, lambda frame, a, b: not equal(frame, a, b), metered=True)
FUNCTIONS["=="].shortcut = partial(_compare_natively, operator.eq)
FUNCTIONS["!="].shortcut = partial(_compare_natively, operator.ne)


def _in_list(frame: Frame, value: Any, elements: Sequence[Any]) -> bool:
    if type(value) is str:
        spend(frame, len(elements) * (1 + len(value) // CHARS_COMPARED_PER_STEP) // 2)
        return value in elements
    spend(frame, 8)
    return any(equal(frame, value, element) for element in elements)


def is_among(value: object, choices: frozenset[object]) -> bool:
    return value in choices


def _in_constant(frame: Frame, elements: Any) -> Shortcut | None:
    if kind_of(elements) != "list":
        return None
    spend(frame, len(elements))
    for cls in (str, int):
        if all(type(element) is cls for element in elements):
            return Shortcut((cls,), is_among, frozenset(elements), 8 * SHORT_TEXT)
    return None


def _index_list(elements: Sequence[Any], index: float) -> Any:
    if 0 <= index < len(elements) and index == int(index):
        return elements[int(index)]
    message = f"a list of {len(elements)} has no index {brief(index)}"
    raise fault("bad-index", message, "indexes run from 0 to `size(list) - 1`")


def _index_map(frame: Frame, mapping: Any, key: object) -> Any:
    value = find(frame, mapping, key)
    if value is MISSING:
        raise no_such_key(key)
    return value


declare("in", (A, list_of(A)), BOOL, _in_list, metered=True)
declare(
    "in", (A, map_of(A, B)), BOOL, lambda frame, key, mapping: find(frame, mapping, key) is not MISSING, metered=True
)
FUNCTIONS["in"].shortcut = _in_constant
for _number in (INT, UINT, DOUBLE):
    declare("[]", (list_of(A), _number), A, _index_list)
declare("[]", (map_of(A, B), A), B, _index_map, metered=True)
for _sized in (STRING, BYTES, list_of(A), map_of(A, B)):
    declare("size .size", (_sized,), INT, len)
