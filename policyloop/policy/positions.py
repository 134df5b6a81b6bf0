"""Where each key and value of a TOML text stands. `tomllib` says what the text means; this only says where."""

import re
import tomllib
from collections.abc import Iterator
from typing import NamedTuple

Key = tuple[str | int, ...]

# An unclosed string runs to its line's or the text's end, so that scanning any text takes linear time.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'''
    r"""|'''(?:[^']++|'(?!''))*+'{0,5}"""
    r"""|"(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?"""
    r"""|\#[^\n]*+|[][{}=,.\n]|[^][{}=,.\#"' \t\n]++""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"(?P<fold>(?:\\[ \t]*\n[ \t\n]*)*)(?:\\(?:u.{4}|U.{8}|x..|.)|.)", re.DOTALL)


class Span(NamedTuple):
    start: int
    end: int


class Entry(NamedTuple):
    """A table with a header has its name for a value, and an array's item has its value for a key."""

    key: Span
    value: Span


def comments(text: str) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(text) if token[0][0] == "#")


def too_deep(text: str, limit: int) -> int | None:
    """The offset at which brackets or a dotted key first pass `limit` levels. The text need not be valid."""
    depth = dots = 0
    for token in _TOKEN.finditer(text):
        mark = token[0][0]
        if mark == ".":
            dots += 1
        elif mark in "[]{}=,\n":
            depth, dots = depth + (mark in "[{") - (mark in "]}"), 0
        if depth + dots > limit:
            return token.start()
    return None


def scan(text: str) -> dict[Key, Entry]:
    """The place of every key and array item of valid TOML."""
    return _Scanner(text).document()


def within_string(text: str, value: Span, offset: int, length: int) -> Span:
    """The place in `text` of some characters of the string at `value`, which may be written with escapes."""
    quotes = 3 if text.startswith(('"""', "'''"), value.start) else 1
    first, last = value.start + quotes, value.end - quotes
    first += quotes == 3 and text[first] == "\n"
    if text[value.start] == "'" or text.find("\\", first, last) < 0:
        return Span(min(first + offset, last), min(first + offset + length, last))
    start = end = last
    for index, char in enumerate(_ESCAPE.finditer(text, first, last + 1)):
        if index == offset:
            start = char.end("fold")
        if index >= offset + max(length, 1) - 1:
            end = min(char.end(), last)
            break
    return Span(start, end)


class _Scanner:
    def __init__(self, text: str) -> None:
        self.tokens = (token for token in _TOKEN.finditer(text + "\n\n") if token[0][0] != "#")
        self.next = next(self.tokens)
        self.entries: dict[Key, Entry] = {}
        self.last_item: dict[Key, int] = {}

    def take(self) -> re.Match[str]:
        token, self.next = self.next, next(self.tokens)
        return token

    def document(self) -> dict[Key, Entry]:
        table: Key = ()
        while self.next.end() < len(self.next.string):
            if self.next[0] == "\n":
                self.take()
            elif self.next[0] == "[":
                table = self.header()
            else:
                self.pair(table)
        return self.entries

    def header(self) -> Key:
        self.take()
        is_array = self.next[0] == "[" and self.take()
        key, span = self.key(())
        if is_array:
            self.take()
            index = self.last_item[key] = self.last_item.get(key, -1) + 1
            key = (*key, index)
        self.entries[key] = Entry(span, span)
        return key

    def key(self, key: Key) -> tuple[Key, Span]:
        """Read a dotted key, and the `=` or `]` after it."""
        while True:
            token = self.take()
            name, span = token[0], Span(*token.span())
            if name[0] in "\"'":
                name = tomllib.loads(f"k={name}")["k"] if "\\" in name else name[1:-1]
            key = (*key, self.last_item[key], name) if key in self.last_item else (*key, name)
            self.entries.setdefault(key, Entry(span, span))
            if self.take()[0] != ".":
                return key, span

    def pair(self, table: Key) -> None:
        key, span = self.key(table)
        self.entries[key] = Entry(span, self.value(key))

    def value(self, key: Key) -> Span:
        first = last = self.take()
        if first[0] not in ("[", "{"):
            while self.next[0] not in ",]}\n":
                last = self.take()
            return Span(first.start(), last.end())
        index = 0
        while self.next[0] not in "]}":
            if self.next[0] in ",\n":
                self.take()
            elif first[0] == "{":
                self.pair(key)
            else:
                span = self.value((*key, index))
                self.entries[(*key, index)] = Entry(span, span)
                index += 1
        return Span(first.start(), self.take().end())
