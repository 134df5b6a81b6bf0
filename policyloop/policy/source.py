"""A TOML file read within limits, which can point at any of its keys."""

import json
import re
import tomllib
import unicodedata
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from policyloop.policy import positions
from policyloop.policy.findings import Finding, PolicyError, Severity
from policyloop.policy.positions import Entry, Key, Span

MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 32

_TOML_ERROR = re.compile(r"(.*?)(?: \(at (?:line (\d+), column (\d+)|end of document)\))?", re.DOTALL)
_TOML_HELP = {
    "Invalid value": 'text and durations go in quotes, as in "5s"; booleans are true and false',
    "Expected newline": 'text and durations go in quotes, as in "5s"; put CEL that holds " in \'single quotes\'',
    "Unescaped": "put text that holds backslashes in 'single quotes'",
    "Expected ']'": 'a name with other than letters, digits, - and _ goes in quotes, as in [tools."get_*"]',
    "Cannot": "a key or a table can be given only once in a file",
}


class Source:
    """A parsed TOML text. Raises `PolicyError` if it is not valid or passes a limit."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        _check_size(len(self.text), file)
        if (offset := positions.too_deep(self.text, MAX_DEPTH)) is not None:
            message = f"nested deeper than the limit of {MAX_DEPTH} levels"
            raise PolicyError([self.finding(Span(offset, offset), "too-deep", message, "flatten it")])
        try:
            self.data: dict[str, Any] = tomllib.loads(self.text)
        except ValueError as error:
            raise PolicyError([self._syntax_error(str(error))]) from None

    @classmethod
    def read(cls, path: str | Path, file: str | None = None) -> "Source":
        """Read the file at `path`; findings call it `file`, by default the path as given."""
        file = file or str(path)
        try:
            with Path(path).open("rb") as stream:
                content = stream.read(MAX_BYTES + 1)
            _check_size(len(content), file)
            return cls(content.decode(), file)
        except OSError as error:
            problem = Finding("unreadable-file", f"cannot be read: {error.strerror}", file, help="check the path")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            problem = Finding("unreadable-file", "is not UTF-8 text", file, line, help="save it as UTF-8")
        raise PolicyError([problem])

    def at(self, *key: str | int) -> "Place":
        return Place(self, key)

    def finding(
        self, span: Span, name: str, message: str, help: str = "", severity: Severity = "error", key: Key = ()
    ) -> Finding:
        line = self.line_of(span.start)
        column, text = span.start - self._line_starts[line - 1] + 1, self._lines[line - 1]
        length = max(1, min(span.end - span.start, len(text) + 1 - column))
        return Finding(name, message, self.file, line, column, length, dotted(key), help, text, severity)

    def line_of(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    @cached_property
    def entries(self) -> dict[Key, Entry]:
        return positions.scan(self.text)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self._lines)]

    def _syntax_error(self, error: str) -> Finding:
        match = _TOML_ERROR.fullmatch(error)
        assert match
        message, line, column = match.groups()
        offset = self._line_starts[int(line) - 1] + int(column) - 1 if line else len(self.text.rstrip())
        helps = (help for start, help in _TOML_HELP.items() if message.startswith(start))
        help = next(helps, "look for an unclosed quote or bracket here or just before")
        if not (char := self.text[offset : offset + 1]).isascii():  # As pasted from a document or a chat.
            help = f"this is {unicodedata.name(char, ascii(char))}: retype it in plain ASCII, or put it in quotes"
        return self.finding(Span(offset, offset), "toml-syntax", message[0].lower() + message[1:], help)


@dataclass(frozen=True, slots=True)
class Place:
    """A key of a source. One that is not there stands for the nearest table that is."""

    source: Source
    key: Key

    @property
    def file(self) -> str:
        return self.source.file

    @property
    def line(self) -> int:
        return self.source.line_of(self._entry.key.start)

    def at(self, *key: str | int) -> "Place":
        return Place(self.source, (*self.key, *key))

    def finding(
        self,
        name: str,
        message: str,
        help: str = "",
        *,
        severity: Severity = "error",
        on_key: bool = False,
        within: tuple[int, int] | None = None,
    ) -> Finding:
        """A finding on the value; or on the key; or on an (offset, length) `within` a string value."""
        span = self._entry.key if on_key else self._entry.value
        if within:
            span = positions.within_string(self.source.text, span, *within)
        return self.source.finding(span, name, message, help, severity, self.key)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def _entry(self) -> Entry:
        known = (self.source.entries.get(self.key[:size]) for size in range(len(self.key), 0, -1))
        return next(filter(None, known), Entry(Span(0, 0), Span(0, 0)))


def dotted(key: Key) -> str:
    """A key as TOML would write it, with `[n]` for an array's item."""
    text = ""
    for part in key:
        if isinstance(part, int):
            text += f"[{part}]"
        else:
            text += "." + (part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part, ensure_ascii=False))
    return text.removeprefix(".")


def _check_size(size: int, file: str) -> None:
    if size > MAX_BYTES:
        message = f"is larger than the limit of {MAX_BYTES // 2**20} MiB"
        raise PolicyError([Finding("too-large", message, file, help="split it into several files")])
