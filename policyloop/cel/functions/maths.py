"""`math.*`, as cel-go has it. Where that takes only a double, an int is taken too, since JSON may give either."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from policyloop.cel.errors import fault
from policyloop.cel.functions.lists import NUMBER, extreme
from policyloop.cel.functions.operators import int64
from policyloop.cel.functions.registry import Run, declare
from policyloop.cel.limits import Frame
from policyloop.cel.types import BOOL, DOUBLE, DYN, INT, NUMBERS, UINT, list_of
from policyloop.cel.values import UInt, kind_of, mismatch, to_double

_NUMBERS = (INT, UINT, DOUBLE)
_ALL_BITS = 2**64 - 1


def _of_list(pick: Run, frame: Frame, numbers: Sequence[Any]) -> Any:
    picked = extreme(pick, frame, numbers)
    if kind_of(picked) not in NUMBERS:
        raise mismatch("a number", picked)
    return picked


def _of_arguments(pick: Run, frame: Frame, *numbers: float) -> Any:
    return extreme(pick, frame, numbers)


def _rounded(to_whole: Run, number: float) -> float:
    number = to_double(number)
    return math.copysign(to_whole(number), number) if math.isfinite(number) else number


def _half_away_from_zero(number: float) -> int:
    return math.trunc(number) + math.trunc(2 * math.modf(number)[0])


def _sign(number: Any) -> Any:
    return number if number != number else type(number)((number > 0) - (number < 0))


def _sqrt(number: float) -> float:
    return math.sqrt(to_double(number)) if number >= 0 else math.nan


def _on_double(test: Run, number: float) -> Any:
    return test(to_double(number))


def _on_bits(run: Run, first: int, *others: int) -> int:
    """Work on the 64 bits of an int or a uint, and give the same type back."""
    is_unsigned = type(first) is UInt
    bits: int = run((first if is_unsigned else int64(first)) & _ALL_BITS, *others) & _ALL_BITS
    if is_unsigned:
        return UInt(bits)
    return bits - 2**64 if bits >= 2**63 else bits


def _shift(shift: Run, bits: int, places: int) -> Any:
    if places < 0:
        raise fault("bad-index", "a shift cannot be negative", "shift the other way")
    return shift(bits, min(places, 64))


for _name, _pick in (("least", min), ("greatest", max)):
    _declare = partial(declare, f"math.{_name}", metered=True, doc=f"The {_name} of a list, or of several numbers.")
    for _type in _NUMBERS:
        _declare((_type,), _type, partial(_of_arguments, _pick))
        _declare((list_of(_type),), _type, partial(_of_list, _pick))
    _declare((list_of(NUMBER),), DYN, partial(_of_list, _pick))
    for _type, _other in product(_NUMBERS, repeat=2):
        _declare((_type, _other), _type if _type == _other else DYN, partial(_of_arguments, _pick))

for _type, _abs in ((INT, lambda number: int64(abs(number))), (UINT, lambda number: number), (DOUBLE, abs)):
    declare("math.abs", (_type,), _type, _abs, doc="The number without its sign.")
    declare("math.sign", (_type,), _type, _sign, doc="-1, 0 or 1, in the number's type.")
    for _name, _to_whole, _doc in (
        ("ceil", math.ceil, "Rounds up, to a double."),
        ("floor", math.floor, "Rounds down, to a double."),
        ("trunc", math.trunc, "Rounds towards zero, to a double."),
        ("round", _half_away_from_zero, "Rounds to the nearest, and a half away from zero, to a double."),
    ):
        declare(f"math.{_name}", (_type,), DOUBLE, partial(_rounded, _to_whole), doc=_doc)
    declare("math.sqrt", (_type,), DOUBLE, _sqrt, doc="The square root; NaN below zero.")
    declare("math.isNaN", (_type,), BOOL, partial(_on_double, math.isnan), doc="It is NaN.")
    declare("math.isInf", (_type,), BOOL, partial(_on_double, math.isinf), doc="It is infinite.")
    declare("math.isFinite", (_type,), BOOL, partial(_on_double, math.isfinite), doc="It is neither.")

for _type in (INT, UINT):
    for _name, _run in (("And", operator.and_), ("Or", operator.or_), ("Xor", operator.xor)):
        declare(f"math.bit{_name}", (_type, _type), _type, partial(_on_bits, _run), doc=f"Bitwise {_name.lower()}.")
    declare("math.bitNot", (_type,), _type, partial(_on_bits, operator.invert), doc="Flips every bit.")
    for _name, _run in (("Left", operator.lshift), ("Right", operator.rshift)):
        _doc = f"Shifts {_name.lower()}, and fills with zeros."
        declare(f"math.bitShift{_name}", (_type, INT), _type, partial(_on_bits, partial(_shift, _run)), doc=_doc)
