"""Puts a mark in place of parts of a text. If the text is JSON, it stays JSON."""

import json
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property, lru_cache

from policyloop.checks.credentials import REDACTED, Span

_ESCAPE = re.compile(r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])')
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?[0-9][0-9.eE+-]*')
_MARK = re.compile(re.escape(REDACTED))
_SPACE = re.compile(r"[\s\ufeff]*")
_VALIDATOR = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len, strict=False)  # it keeps nothing


class Unescaped:
    """A text with its JSON escapes read, and the way between places in the two."""

    def __init__(self, escaped: str) -> None:
        self._escaped = escaped
        self.text = _ESCAPE.sub(lambda escape: _character(escape[0]), escaped)

    def inwards(self, spans: Iterable[Span]) -> list[Span]:
        """Spans of the escaped text, as spans of `text`. An escape that a span only cuts into is left out of it."""
        return [(self._inner(start, round_up=True), self._inner(end, round_up=False)) for start, end in spans]

    def outwards(self, spans: Iterable[Span]) -> list[Span]:
        return [(self._outer(start), self._outer(end)) for start, end in spans]

    def _inner(self, index: int, *, round_up: bool) -> int:
        starts, ends, places = self._escapes
        last = bisect_left(starts, index) - 1
        if last < 0:
            return index
        if index < ends[last]:
            return places[last] + round_up
        return places[last] + 1 + index - ends[last]

    def _outer(self, index: int) -> int:
        _, ends, places = self._escapes
        last = bisect_left(places, index) - 1
        return index if last < 0 else ends[last] + index - places[last] - 1

    @cached_property
    def _escapes(self) -> "tuple[array[int], array[int], array[int]]":
        """Where each escape starts and ends, and where its character is in `text`."""
        starts, ends, places = array("q"), array("q"), array("q")
        saved = 0
        for escape in _ESCAPE.finditer(self._escaped):
            start, end = escape.span()
            starts.append(start)
            ends.append(end)
            places.append(start - saved)
            saved += end - start - 1
        return starts, ends, places


@lru_cache(maxsize=4096)
def _character(escape: str) -> str:
    return str(json.loads(f'"{escape}"'))


def hidden(text: str, spans: list[Span]) -> str:
    """No span may start or end inside an escape."""
    marks = [mark.span() for mark in _MARK.finditer(text)]  # a match within a mark leaves the mark as it is
    spans = _joined([*spans, *marks])
    return _in_json(text, spans) if _is_json(text) else _spliced(text, [(*span, REDACTED) for span in spans])


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined


def _spliced(text: str, edits: list[tuple[int, int, str]]) -> str:
    parts: list[str] = []
    position = 0
    for start, end, replacement in edits:
        parts += text[position:start], replacement
        position = end
    return "".join([*parts, text[position:]])


def _is_json(text: str) -> bool:
    """Whether it is an object, an array or a string, or several, as in JSON Lines."""
    position = _after_space(text, 0)
    while text.startswith(("{", "[", '"'), position):
        try:
            position = _after_space(text, _VALIDATOR.raw_decode(text, position)[1])
        except (ValueError, RecursionError):
            return False
    return position == len(text)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _in_json(text: str, spans: list[Span]) -> str:
    """Only what is within strings and numbers is hidden. A number becomes a string."""
    edits = []
    first = 0  # the first span that has not ended before this token
    for token in _STRING_OR_NUMBER.finditer(text):
        start, end = token.span()
        while first < len(spans) and spans[first][1] <= start:
            first += 1
        if first == len(spans):
            break
        if spans[first][0] >= end:
            continue
        if text[start] != '"':
            edits.append((start, end, f'"{REDACTED}"'))
            continue
        start, end = start + 1, end - 1
        touching = spans[first : bisect_left(spans, (end, 0), first)]
        inside = [(max(left, start) - start, min(right, end) - start) for left, right in touching]
        edits.append((start, end, _in_string(text[start:end], _joined(inside))))
    return _spliced(text, edits)


def _in_string(escaped: str, spans: list[Span]) -> str:
    """A string may hold JSON itself."""
    if escaped.startswith(("{", "[")) and spans != [(0, len(escaped))]:
        inner = Unescaped(escaped)
        if _is_json(inner.text):
            text = _in_json(inner.text, inner.inwards(spans))
            return json.dumps(text, ensure_ascii=escaped.isascii())[1:-1]
    return _spliced(escaped, [(*span, REDACTED) for span in spans])
