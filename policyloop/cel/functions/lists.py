"""The list and set functions of Kubernetes and cel-go."""

import operator
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from policyloop.cel.errors import brief, fault
from policyloop.cel.functions.operators import int64, uint64
from policyloop.cel.functions.registry import FUNCTIONS, A, Run, declare
from policyloop.cel.limits import CHARS_COMPARED_PER_STEP, Frame, reserve, spend
from policyloop.cel.types import (
    BOOL,
    BYTES,
    DOUBLE,
    DURATION,
    DYN,
    INT,
    NUMBERS,
    STRING,
    TIMESTAMP,
    UINT,
    list_of,
    union,
)
from policyloop.cel.values import UInt, class_kind, equal, kind_of, to_double, to_utc

NUMBER = union([INT, UINT, DOUBLE])  # A list from JSON mixes ints and doubles.
_ORDERED = (INT, UINT, DOUBLE, BOOL, STRING, BYTES, DURATION, TIMESTAMP)


def _kinds(frame: Frame, elements: Sequence[Any]) -> set[str]:
    spend(frame, 10 + len(elements))
    return set(map(class_kind, set(map(type, elements))))


def _sum(zero: Any, frame: Frame, elements: Sequence[Any]) -> Any:
    kinds = _kinds(frame, elements)
    if not kinds:
        return zero
    if kinds == {"duration"}:
        add = FUNCTIONS["+"].resolve(frame, timedelta(), timedelta()).run
        return reduce(partial(add, frame), elements)
    if not kinds.issubset(NUMBERS):
        message = f"cannot add up a list of {' and '.join(sorted(kinds))}"
        raise fault("type-mismatch", message, "convert each item, as with `.map(x, double(x))`")
    if "double" in kinds:
        return reduce(operator.add, map(to_double, elements))  # `sum` rounds differently from Python 3.12 on.
    return uint64(sum(elements)) if kinds == {"uint"} else int64(sum(elements))


def _sort_key(frame: Frame, elements: Sequence[Any]) -> Run | None:
    """What makes Python order these as CEL does. An error if CEL cannot order them."""
    kinds = _kinds(frame, elements)
    if "double" in kinds and any(element != element for element in elements):
        raise fault("type-mismatch", "NaN cannot be ordered", "leave it out, with `math.isNaN`")
    if kinds.issubset(NUMBERS):
        return None
    if len(kinds) > 1 or kinds.isdisjoint(each.kind for each in _ORDERED):
        message = f"cannot order a list of {' and '.join(sorted(kinds))}"
        raise fault("type-mismatch", message, "give it numbers, strings or times, of one kind")
    if kinds & {"string", "bytes"}:
        spend(frame, sum(map(len, elements)) // CHARS_COMPARED_PER_STEP)
    return to_utc if "timestamp" in kinds else None


def extreme(pick: Run, frame: Frame, elements: Sequence[Any]) -> Any:
    if not elements:
        raise fault("empty-list", "an empty list has no least or greatest item", "test `size(list) > 0` first")
    return pick(elements, key=_sort_key(frame, elements))


def _sort(frame: Frame, elements: Sequence[Any]) -> list[Any]:
    spend(frame, len(elements) * len(elements).bit_length() // 4)
    return sorted(elements, key=_sort_key(frame, elements))


def _is_sorted(frame: Frame, elements: Sequence[Any]) -> bool:
    key = _sort_key(frame, elements)
    return all(a <= b for a, b in pairwise(map(key, elements) if key else elements))


def _first_equal(frame: Frame, value: Any, numbered: Iterable[tuple[int, Any]]) -> int:
    return next((index for index, element in numbered if equal(frame, value, element)), -1)


def _index_of(frame: Frame, elements: Sequence[Any], value: Any) -> int:
    return _first_equal(frame, value, enumerate(elements))


def _last_index_of(frame: Frame, elements: Sequence[Any], value: Any) -> int:
    return _first_equal(frame, value, ((index, elements[index]) for index in reversed(range(len(elements)))))


def _slice(frame: Frame, elements: Sequence[Any], start: int, end: int) -> Sequence[Any]:
    if not 0 <= start <= end <= len(elements):
        message = f"a list of {len(elements)} has no slice from {brief(start)} to {brief(end)}"
        raise fault("bad-index", message, "keep 0 <= start <= end <= size(list)")
    reserve(frame, 8 * (end - start))
    return elements[start:end]


def _reverse(frame: Frame, elements: Sequence[Any]) -> Sequence[Any]:
    reserve(frame, 8 * len(elements))
    return elements[::-1]


def _flatten(frame: Frame, elements: Sequence[Any], depth: int = 1) -> list[Any]:
    if depth < 0:
        raise fault("bad-index", "a depth cannot be negative", "give 0 or more")
    spend(frame, 6 + 2 * len(elements))
    flat = []
    for element in elements:
        if depth > 0 and kind_of(element) == "list":
            flat += _flatten(frame, element, depth - 1)
        else:
            flat.append(element)
    return flat


def _range(frame: Frame, size: int) -> list[int]:
    reserve(frame, 40 * max(size, 0))
    return list(range(size))


class _Set:
    """Values under CEL's equality. Each is compared only with those that share its hash, so a set is built quickly."""

    def __init__(self, frame: Frame, elements: Sequence[Any] = ()) -> None:
        self.frame = frame
        self.groups: dict[object, list[Any]] = {}
        for element in elements:
            self.groups.setdefault(self.group(element), []).append(element)

    def group(self, value: Any) -> object:
        """Something hashable that equal values share."""
        kind = kind_of(value)
        spend(self.frame, 6)
        if kind in NUMBERS:
            return to_double(value)
        if kind == "list":
            return tuple(map(self.group, value))
        if kind == "map":
            return frozenset((self.group(key), self.group(item)) for key, item in value.items())
        if kind == "timestamp":
            return to_utc(value)
        return kind if kind == "struct" else value

    def has(self, value: Any) -> bool:
        return any(equal(self.frame, value, other) for other in self.groups.get(self.group(value), ()))

    def add(self, value: Any) -> None:
        self.groups.setdefault(self.group(value), []).append(value)


def _distinct(frame: Frame, elements: Sequence[Any]) -> list[Any]:
    seen, kept = _Set(frame), []
    for element in elements:
        if not seen.has(element):
            seen.add(element)
            kept.append(element)
    return kept


def _contains(frame: Frame, whole: Sequence[Any], part: Sequence[Any]) -> bool:
    return all(map(_Set(frame, whole).has, part))


def _intersects(frame: Frame, a: Sequence[Any], b: Sequence[Any]) -> bool:
    return any(map(_Set(frame, a).has, b))


def _equivalent(frame: Frame, a: Sequence[Any], b: Sequence[Any]) -> bool:
    return _contains(frame, a, b) and _contains(frame, b, a)


_declare = partial(declare, metered=True)
for _element, _zero in ((INT, 0), (UINT, UInt(0)), (DOUBLE, 0.0), (DURATION, timedelta()), (NUMBER, 0)):
    _result = DYN if _element is NUMBER else _element
    _doc = "The total of numbers or of durations; zero for an empty list. Ints and doubles may be mixed."
    _declare(".sum", (list_of(_element),), _result, partial(_sum, _zero), doc=_doc)
FUNCTIONS[".sum"].by_element = True
for _element in (*_ORDERED, NUMBER):
    _list, _result = list_of(_element), DYN if _element is NUMBER else _element
    _declare(".min", (_list,), _result, partial(extreme, min), doc="The least item. An empty list is an error.")
    _declare(".max", (_list,), _result, partial(extreme, max), doc="The greatest item. An empty list is an error.")
    _declare(".sort", (_list,), _list, _sort, doc="The items, least first.")
    _declare(".isSorted", (_list,), BOOL, _is_sorted, doc="No item is less than the one before it.")

_LIST = list_of(A)
_declare(".indexOf", (_LIST, A), INT, _index_of, doc="The index of the first equal item, or -1.")
_declare(".lastIndexOf", (_LIST, A), INT, _last_index_of, doc="The index of the last equal item, or -1.")
_declare(".slice", (_LIST, INT, INT), _LIST, _slice, doc="The items from one index up to, but not at, the other.")
_declare(".reverse", (_LIST,), _LIST, _reverse, doc="The items, last first.")
_declare(".distinct", (_LIST,), _LIST, _distinct, doc="The items, each only where it first stands.")
_declare(".flatten", (_LIST,), list_of(DYN), _flatten, doc="The list with each list in it replaced by its items.")
_declare(".flatten", (_LIST, INT), list_of(DYN), _flatten, doc="The same, to this depth.")
_declare("lists.range", (INT,), list_of(INT), _range, doc="The ints from 0 up to, but not at, this one.")
_declare("sets.contains", (_LIST, _LIST), BOOL, _contains, doc="Every item of the second list is in the first.")
_declare("sets.intersects", (_LIST, _LIST), BOOL, _intersects, doc="Some item is in both.")
_declare("sets.equivalent", (_LIST, _LIST), BOOL, _equivalent, doc="Each has every item of the other.")
