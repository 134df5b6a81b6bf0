"""Streams the JSON values of a file: one document, JSON Lines, or the items of an array, in flat memory."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from policyloop.checks.schema import too_deep

MAX_CHARS = 128 * 2**20
MAX_DEPTH = 200
_CHUNK = 2**18
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `errors="surrogateescape"` makes of bytes that are not UTF-8
_MESSAGE = re.compile(r'\{\s*"(role|content)"')
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_decode = json.JSONDecoder().raw_decode


class Values:
    """Yields each value with its line. A bad one is a `ValueError`, and reading goes on at the next."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text, self._at, self._line, self._indent = "", 0, 1, ""

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while True:
            try:
                if not (char := self._next_char()):
                    break
                if char == "]" and in_array:
                    in_array, end = False, self._at + 1
                elif char == "[" and not in_array and self._holds_records():
                    in_array, end = True, self._at + 1
                else:
                    value, end = self._value(0)
                    yield self._line, value
                self._move(end)
            except ValueError as error:
                yield self._line, error
                if not self._skip():
                    return
        if in_array:
            yield self._line, ValueError("the file ends before its array does")

    def _next_char(self) -> str:
        while True:
            gap = self._gap(self._at)
            _, newline, indent = self._text[self._at : gap].rpartition("\n")
            self._indent = indent.strip("\ufeff") if newline else self._indent
            if gap < len(self._text) or not self._read():
                self._move(gap)
                return self._text[gap : gap + 1]

    def _holds_records(self) -> bool:
        """Whether the array that starts here holds histories or letters, and is not itself a history."""
        while (start := self._gap(self._at + 1)) == len(self._text) and self._read():
            pass
        if self._text.startswith("]", start):
            return True
        offset = start - self._at
        try:
            first, _ = self._value(offset)
        except ValueError:  # it can be passed over only if it has lines of its own
            start = self._at + offset
            return "\n" in self._text[self._at : start] and not _MESSAGE.match(self._text, start)
        return isinstance(first, list) or (isinstance(first, dict) and "role" not in first)

    def _value(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                value, end = _decode(self._text, self._at + offset)
                break
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                if _UNDECODED.match(self._text, error.pos):
                    raise ValueError("is not UTF-8 text") from None
                if self._text.find("\n", error.pos) >= 0 or not self._read():  # or else the rest may mend it
                    place = f" (line {line})" if line != self._line else ""
                    raise ValueError(f"is not valid JSON: {error.msg.removesuffix(' at')}{place}") from None
        if not self._text.isascii() and _UNDECODED.search(self._text, self._at, end):
            raise ValueError("is not UTF-8 text")
        brackets = sum(self._text.count(opener, self._at, end) for opener in "[{")
        if brackets > MAX_DEPTH and too_deep(value, MAX_DEPTH):
            raise ValueError(_TOO_DEEP)
        return value, end

    def _skip(self) -> bool:
        """Go to the next line that opens a value as far in as the bad one did."""
        opening = re.compile(rf"\n{re.escape(self._indent)}\ufeff?(?=[\[{{])")
        while not (found := opening.search(self._text, self._at)):
            self._move(max(self._at, len(self._text) - len(self._indent) - 2))
            if not self._read():
                return False
        self._move(found.end())
        return True

    def _gap(self, start: int) -> int:
        match = _BETWEEN.match(self._text, start)
        assert match
        return match.end()

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        unread = len(self._text) - self._at
        if unread >= MAX_CHARS:
            raise ValueError(f"is larger than the limit of {MAX_CHARS // 2**20} MiB for one conversation")
        if more := self._stream.read(min(max(_CHUNK, unread), MAX_CHARS - unread)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
